"""Private ways to watch torch's allocators, and to bound symbolic sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import sympy
import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[list[int]]:
    """Gives a list that, at the end, has the size of each allocation (+) and release (-) in turn.

    It sees the calling thread alone, which must not be under another profiler.
    """
    changes: list[int] = []
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    for event in (event for events in threads for event in events):
        if event.kind() == "memory_alloc":
            on_cpu = device.type == "cpu"
            changes.append(event.cpu_memory_usage() if on_cpu else event.cuda_memory_usage())


def largest(size: int | torch.SymInt) -> int | None:
    """The size as it was traced. If it depends on data, its upper bound, or None without one."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    shapes = size.node.shape_env
    traced = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
    bound = shapes.bound_sympy(size.node.expr.xreplace(traced)).upper
    return int(bound) if isinstance(bound, sympy.Integer) and bound < 2**48 else None
