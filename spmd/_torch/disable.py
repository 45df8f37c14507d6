"""Private parts of `torch.compiler.disable`."""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any

import torch
from torch._dynamo import eval_frame

MARKING = eval_frame.DisableContext, "__call__"
MARKING_CODE = os.path.dirname(eval_frame.__file__), os.path.dirname(torch.compiler.__file__)


def marked_cell(wrapper: Any) -> types.CellType | None:
    """Where what `disable` returned keeps the function. None if torch itself has marked that."""
    if type(wrapper) is not types.FunctionType or "_torchdynamo_disable" not in vars(wrapper):
        return None
    code = wrapper.__code__
    if code.co_name not in ("_fn", "nonrecursive_disable_wrapper") or "fn" not in code.co_freevars:
        return None  # another decorator has copied the attribute
    home: Any = sys.modules.get(wrapper.__module__)
    if str(wrapper.__module__).startswith("torch."):
        path = wrapper.__qualname__.split(".")
        if functools.reduce(lambda owner, name: getattr(owner, name, None), path, home) is wrapper:
            return None
    return wrapper.__closure__[code.co_freevars.index("fn")]  # type: ignore[index]
