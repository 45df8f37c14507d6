"""Names parts of a step in `torch.profiler`, at next to no cost while that is off."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.autograd import profiler

_NOTHING = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    if profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"spmd::{name}")
    return _NOTHING
