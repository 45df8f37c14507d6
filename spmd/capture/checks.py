"""Turns torch's own checks of tensor values into ops that run on each call."""

from __future__ import annotations

import builtins
import contextlib
import os
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch import autograd, tracing
from spmd._torch.ops import assert_on_device
from spmd.capture.origins import TORCH, calling_frame, describe_line
from spmd.capture.python.patches import wrapped
from spmd.capture.python.scalars import Scalar, pinned

_VALIDATORS = {
    os.path.join(TORCH, "distributions", f) for f in ("distribution.py", "constraints.py")
}


@torch.library.custom_op("spmd::check", mutates_args=())
def _check(holds: Tensor, error: str, message: str, may_wait: bool) -> None:
    """Raises the builtin `error`. An accelerator asserts instead, unless the host may wait."""
    if not (holds.is_cpu or may_wait):
        assert_on_device(holds, message)
    elif not holds:
        raise getattr(builtins, error, RuntimeError)(message)


_check.register_fake(lambda *args: None)
check = fx.node.has_side_effect(torch.ops.spmd.check.default)


def check_all(_: Any, error: type[Exception], cond: Tensor, message: Any = None) -> None:
    """In place of the function behind `torch._check_tensor_all`, which transformers calls."""
    if cond.dtype is not torch.bool:
        raise TypeError(f"cond tensor must have dtype torch.bool, but got {cond.dtype}")
    code = getattr(message, "__code__", None)
    if code and not (code.co_names or code.co_freevars):  # any other may need the call's values
        message = message()
    text = message if type(message) is str else "A check of tensor values in the step failed."
    frame = calling_frame(TORCH)
    text += f"\n  {describe_line(frame.f_code, frame.f_lineno)}"
    check(cond.all(), error.__name__, text, False)


def check_number(original: Any, error: type[Exception], cond: Any, message: Any) -> None:
    """In place of the function behind `torch._check`, which takes no stand-in for a bool."""
    original(error, bool(cond) if type(cond) is Scalar else cond, message)


def gaussian_nll_loss(input: Tensor, target: Tensor, var: Any, **options: Any) -> Tensor:
    """In place of torch's, which tests its variances where no function mode sees it."""

    def has_any(original: Any, is_negative: Tensor) -> bool:
        check(~is_negative.any(), "ValueError", "var has negative entry/entries", False)
        return False

    with wrapped(torch, "any", has_any):
        given = {name: pinned(value) for name, value in options.items()}
        return torch.nn.functional.gaussian_nll_loss(input, target, pinned(var), **given)


def is_validation(holds: Tensor, caller: FrameType) -> bool:
    """Whether `torch.distributions` asks for this truth value. If so, it becomes a check."""
    if caller.f_code.co_filename not in _VALIDATORS:
        return False
    names = caller.f_locals
    what = f"parameter {names['param']}" if "param" in names else "value argument"
    constraint = names.get("constraint", names.get("support", names["self"]))
    message = f"Expected {what} of {type(names['self']).__name__} to satisfy {constraint!r}."
    check(holds, "ValueError", message, False)
    return True


class _NanChecks(tracing.DispatchMode):
    """In anomaly mode the autograd engine asks of each gradient `isnan().any().item()`."""

    def __init__(self) -> None:
        super().__init__()
        self._asked: Tensor | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is autograd.ITEM and args[0] is self._asked:
            return False
        if op is not autograd.IS_ANY_TRUE:
            return op(*args, **(kwargs or {}))
        self._asked = args[0].any()
        message = f"Function '{autograd.running_node_name()}' returned nan values in its output."
        check(~self._asked, "RuntimeError", message, True)
        return self._asked


def finds_nans() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def nan_checks() -> contextlib.AbstractContextManager[Any]:
    """For a backward pass."""
    return _NanChecks() if finds_nans() else contextlib.nullcontext()
