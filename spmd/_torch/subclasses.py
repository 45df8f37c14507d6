"""Private parts of torch that a tensor subclass needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

T = TypeVar("T", bound=Tensor)

no_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_dispatch = torch._C._DisableTorchDispatch


def as_subclass(tensor: Tensor, cls: type[T]) -> T:
    """Unlike `Tensor.as_subclass`, this has no autograd history."""
    return Tensor._make_subclass(cls, tensor)


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of an ATen op writes to."""
    written = [
        args[index] if index < len(args) else kwargs.get(each.name)
        for index, each in enumerate(op._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]
