"""Private facts about a tensor's place in autograd's graph."""

from __future__ import annotations

import torch
from torch.autograd.function import BackwardCFunction


def has_own_backward(tensor: torch.Tensor) -> bool:
    """Whether Python code of the user's takes part in the gradient of this activation."""
    if not tensor.requires_grad or tensor.is_leaf:
        return False
    return isinstance(tensor.grad_fn, BackwardCFunction) or bool(tensor._backward_hooks)
