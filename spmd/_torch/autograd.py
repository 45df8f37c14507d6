"""Private parts of autograd and of its profiler."""

from __future__ import annotations

import contextlib
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import profiler
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint
from torch.utils.hooks import RemovableHandle

IS_ANY_TRUE, ITEM = torch.ops.aten._is_any_true.default, torch.ops.aten._local_scalar_dense.default
FUNCTION_BASE = torch.autograd.function._SingleLevelFunction  # every `apply` passes through it
R = TypeVar("R")
_NOTHING = contextlib.nullcontext()


def _inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from (constant, *_inner_code(constant))


# The functions that `register_multi_grad_hook` puts on each tensor, one for each of its modes.
MULTI_GRAD_HOOKS = {
    code
    for code in _inner_code(torch.autograd.graph.register_multi_grad_hook.__code__)
    if code.co_varnames[:1] == ("grad",)
}


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hides ops from `torch.profiler`, if it is running."""
    is_running = torch.autograd._profiler_enabled()
    if is_running:
        torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        if is_running:
            torch.autograd._enable_record_function(True)


def running_node_name() -> str:
    return torch._C._current_autograd_node().name()


def accumulating_node() -> Any:
    """The node that is storing a leaf's gradient, and so running that tensor's hooks, if any is."""
    node = torch._C._current_autograd_node()
    return node if node is not None and node.name().endswith("AccumulateGrad") else None


def has_own_backward(tensor: torch.Tensor) -> bool:
    """Whether Python code of the user's takes part in the gradient of this activation."""
    if not tensor.requires_grad or tensor.is_leaf:
        return False
    return isinstance(tensor.grad_fn, BackwardCFunction) or bool(tensor._backward_hooks)


class _Probe(torch.autograd.Function):
    """Leads to its inputs' nodes without running an op on them."""

    @staticmethod
    def forward(ctx: Any, *leaves: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def accumulators(leaves: Sequence[torch.Tensor]) -> list[Any]:
    """The `AccumulateGrad` node of each. It lives only as long as something holds it."""
    with torch.inference_mode(False), torch.enable_grad(), torch._C.DisableTorchFunction():
        probe = _Probe.apply(*leaves)
    return [node for node, _ in probe.grad_fn.next_functions] if leaves else []


def have_node_hooks(leaves: Sequence[torch.Tensor]) -> list[bool]:
    """Whether each one's `AccumulateGrad` node has Python hooks."""

    def has_hooks(register: Any) -> bool:
        with register(print) as handle:  # only a handle leads to the node's table
            return len(handle.hooks_dict_ref()) > 1

    handles = RemovableHandle.next_id
    nodes = accumulators(leaves)
    found = [has_hooks(node.register_hook) or has_hooks(node.register_prehook) for node in nodes]
    RemovableHandle.next_id = handles  # so that it tells only of others' hooks
    return found


def plainly(function: Callable[..., R], *args: Any) -> R:
    """Calls it outside inference mode and autocast, and with no gradients."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        return function(*args)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Has autograd record, even inside an op's kernel, where its caller may have hidden it."""
    keys, hide = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.inference_mode(False),
        hide(keys.AutogradFunctionality, False),
        hide(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """Names a part of a step in `torch.profiler`, at next to no cost while that is off."""
    if is_profiling():
        return torch.profiler.record_function(f"spmd::{name}")
    return _NOTHING


def close_checkpoints(error: BaseException) -> None:
    """Ends the `checkpoint` calls that an error has passed through.

    In torch 2.12 their hooks on saved tensors stay on for as long as the traceback lives.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if frame.f_globals is vars(checkpoint) and (suspended := frame.f_locals.get("gen")):
            suspended.close()
