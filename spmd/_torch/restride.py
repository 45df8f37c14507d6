"""Views that are made without the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Takes sizes, strides and a change of offset. It checks nothing, and autograd is not told.
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = (
    torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
)
is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
