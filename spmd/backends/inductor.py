"""The Inductor back end: compiles each distinct segment of a graph once."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import logging
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
from torch import Tensor, fx

from spmd._torch.inductor import Kernel, cache_folder, compile_graph, has_cpp_compiler, settings_key
from spmd.backends.routed import outline_routed
from spmd.backends.segments import CompilationUnit, split
from spmd.ir.head import head, head_values
from spmd.ir.nodes import calls_of
from spmd.ir.strides import propagate_strides

logger = logging.getLogger("spmd")

_LOCK_SECONDS = 120  # seconds to wait for another process's compile before doing it as well


class Inductor:
    """A back end for one step. The step's programs share the segments that they have in common."""

    def __init__(self) -> None:
        self._kernels: dict[str, Kernel | None] = {}
        self._has_compiler: bool | None = None

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if not self._is_available():
            return gm.forward
        start = time.perf_counter()
        propagate_strides(gm.graph, {})
        for node in calls_of(gm.graph, head):
            if kernel := node.meta.get("kernel"):
                kernel.compile(head_values(node), functools.partial(_compile, label="the loss"))
        routed = outline_routed(gm)
        outer, units = split(gm)
        units += routed
        for unit in units:
            unit.kernel = self._kernels.get(_key(unit))
        new = [unit for unit in units if _key(unit) not in self._kernels]
        for unit in _with_compile_locks(new):
            unit.kernel = _compile(unit.gm, unit.inputs, unit.label)
        self._kernels.update({_key(unit): unit.kernel for unit in new if _is_static(unit)})
        logger.info(
            "Inductor compiled a program in %.1f s: %d segments, %d distinct, %d new",
            time.perf_counter() - start,
            sum(unit.uses for unit in units),
            len(units),
            len(new),
        )
        return outer.forward

    def compile_kernel(self, gm: fx.GraphModule) -> Callable[..., Sequence[Tensor]]:
        """Compiles a graph whole, for disjoint contiguous inputs that the caller vouches for."""
        inputs = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder", sort=True)]
        # From torch 2.14, generated code takes a symbolic length only from an input of its own.
        graph = copy.deepcopy(gm.graph)
        with graph.inserting_before(next(iter(graph.nodes))):
            graph.placeholder("length")
        sized, inputs = fx.GraphModule(gm, graph), [inputs[0].shape[0], *inputs]
        if not self._is_available():
            return gm.forward
        kernel = _compile(sized, inputs, "a flat kernel", checked=False)
        return (lambda *tensors: kernel([tensors[0].numel(), *tensors])) if kernel else gm.forward

    def _is_available(self) -> bool:
        if self._has_compiler is None:
            self._has_compiler = has_cpp_compiler()
            if not self._has_compiler:
                warnings.warn(
                    "spmd found no C++ compiler, so the step runs without Inductor, more slowly. "
                    'Install g++ or set CXX; or pass backend="eager" to silence this.',
                    stacklevel=2,
                )
        return self._has_compiler


def _key(unit: CompilationUnit) -> str:
    return hashlib.sha256(f"{settings_key()}{unit.key}".encode()).hexdigest()


def _lock_name(unit: CompilationUnit) -> str:
    """Equal for ranks on different GPUs, which share Triton's binaries."""
    key = re.sub(r"(?<=cuda:)\d+|(?<='cuda', index=)\d+", "", unit.key)
    return hashlib.sha256(f"{settings_key()}{key}".encode()).hexdigest()


def _is_static(unit: CompilationUnit) -> bool:
    """A symbolic kernel holds only under the guards that it left with its program."""
    return all(isinstance(value, Tensor) for value in unit.inputs)


def _with_compile_locks(units: list[CompilationUnit]) -> Iterator[CompilationUnit]:
    """Each unit, under a lock on the machine. Those that another rank is compiling come last.

    By then they are in Inductor's cache, so the ranks share the work without a message.
    """
    postponed = []
    for unit in units:
        try:
            lock = filelock.FileLock(os.path.join(cache_folder("locks"), _lock_name(unit)))
            lock.acquire(timeout=0)
        except filelock.Timeout:
            postponed.append((unit, lock))
            continue
        except OSError:  # the cache cannot be written, and raising would strand the other ranks
            yield unit
            continue
        try:
            yield unit
        finally:
            lock.release()
    for unit, lock in postponed:
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=_LOCK_SECONDS):
            pass
        yield unit


def _compile(
    gm: fx.GraphModule, inputs: list[Any], label: str, checked: bool = True
) -> Kernel | None:
    start = time.perf_counter()
    graph = copy.deepcopy(gm.graph)
    for node in graph.nodes:
        node.meta = {}
    try:
        kernel = compile_graph(fx.GraphModule(gm, graph), inputs, checked)
    except Exception as error:  # raising on one rank would strand the others
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"Inductor could not compile a part of {label}, which will run eagerly: {reason}",
            stacklevel=2,
        )
        logger.debug("the graph:\n%s", gm.code, exc_info=True)
        return None
    logger.debug("Inductor compiled a part of %s in %.1f s", label, time.perf_counter() - start)
    return kernel
