"""Triton's kernel classes, and torch's analysis of what a kernel writes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch._library.triton import set_wrap_triton_enabled


def kernel_classes() -> Iterator[type]:
    """Those that have a `run` of their own. torch has imported Triton, if it is installed."""
    todo = [jit.KernelInterface] if (jit := sys.modules.get("triton.runtime.jit")) else []
    while todo:
        cls = todo.pop()
        todo += cls.__subclasses__()
        if cls.__module__.startswith("triton.") and "run" in vars(cls):
            yield cls


def unwrapped_kernels() -> contextlib.AbstractContextManager[None]:
    """Has `torch.library.wrap_triton` give the kernel itself."""
    return set_wrap_triton_enabled(False)


def written_parameters(function: Any, arguments: dict[str, Any]) -> set[str]:
    """By the kernel's Triton IR. It names every tensor where that cannot be had or followed."""
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    was_disabled, wrap.log.disabled = wrap.log.disabled, True  # or it logs a traceback
    try:
        if hasattr(wrap, "identify_mutated_tensors"):  # its name in older releases
            return set(wrap.identify_mutated_tensors(function, dict(arguments), {}))
        accesses = wrap.identify_accessed_tensors(function, dict(arguments), {})
        return {each.name for each in accesses.read_writes.writes}
    finally:
        wrap.log.disabled = was_disabled
