"""Autocast for the ops that capture records in place of torch's, which it does not know."""

from __future__ import annotations

from typing import Any

import torch


def autocast(x: Any, dtype: torch.dtype | None = None) -> Any:
    """A tensor or None, as an op in low precision gets it. `dtype` replaces autocast's own."""
    if x is None or not x.is_floating_point() or x.dtype is torch.float64:
        return x
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(dtype or torch.get_autocast_dtype(kind)) if is_on else x
