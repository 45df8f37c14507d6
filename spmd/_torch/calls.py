"""Sets torch's modes for a program, without the layers of Python that its own contexts have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

R = TypeVar("R")


def plainly(function: Callable[..., R], *args: Any) -> R:
    """Calls it outside inference mode and autocast, and with no gradients."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return plainly(function, *args)
    had_gradients = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        with torch._C._DisableAutocast():
            return function(*args)
    finally:
        torch._C._set_grad_enabled(had_gradients)
