"""Private parts of autograd and of its profiler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.autograd.function import BackwardCFunction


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


def has_own_backward(tensor: torch.Tensor) -> bool:
    """Whether Python code of the user's takes part in the gradient of this activation."""
    if not tensor.requires_grad or tensor.is_leaf:
        return False
    return isinstance(tensor.grad_fn, BackwardCFunction) or bool(tensor._backward_hooks)
