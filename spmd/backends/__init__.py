"""Back ends turn the final graph into something to call. Targets describe the hardware."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd._torch.tracing import graph_module
from spmd.backends.cpu import CpuTarget
from spmd.backends.cuda import CudaTarget
from spmd.backends.head import run_head
from spmd.backends.inductor import Inductor
from spmd.backends.target import Target
from spmd.comm.transports import Transport
from spmd.ir import copy_graph
from spmd.ir.head import Head
from spmd.ir.nodes import device_of

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

TARGETS: dict[str, type[Target]] = {"cpu": CpuTarget, "cuda": CudaTarget}  # by device type


def target_for(device: torch.device) -> Target:
    return TARGETS.get(device.type, Target)(device)


def target_of(graph: fx.Graph) -> Target:
    """That of the device on which a step was traced. Any step may have scalars on the host."""
    return target_for(device_of(graph.find_nodes(op="placeholder")))


def transport_for(group: str, device: torch.device) -> Transport:
    """By the tensors' own device, since a step on a GPU may also sum a scalar on the host."""
    return target_for(device).transport(group)


@torch.library.impl("spmd::head", "CompositeExplicitAutograd")
def _head(*args: Any) -> list[torch.Tensor]:
    return run_head(Head(*args), target_for(args[0].device))


@torch.library.impl("spmd::grouped_mm", "CompositeExplicitAutograd")
def _grouped_mm(left: torch.Tensor, *args: Any) -> torch.Tensor:
    return target_for(left.device).multiply_groups(left, *args)


def eager(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Runs the graph op by op, with the kernels that its target has chosen."""
    if not any("kernel" in node.meta for node in gm.graph.nodes):
        return gm.forward
    graph = copy_graph(gm.graph)
    for node in graph.nodes:
        node.target = node.meta.get("kernel", node.target)
    return graph_module(graph, gm).forward


def uncompiled(backend: Backend) -> Backend:
    """Runs graphs op by op, but updates with `backend`'s kernels so that replicas round alike."""
    run: Any = functools.partial(eager)
    run.compile_kernel = getattr(backend, "compile_kernel", None)
    run.updates_as = backend
    return run


def fuses(backend: Backend) -> bool:
    return isinstance(getattr(backend, "inner", backend), Inductor)


def fuses_updates(backend: Backend) -> bool:
    return fuses(getattr(backend, "updates_as", backend))


def dumper(backend: Backend, gm: fx.GraphModule) -> Callable[[str, fx.GraphModule], Any] | None:
    """What writes each stage of a new program, if the back end asks for it. `gm` is the first."""
    begin = getattr(backend, "begin_dump", None)
    return begin(gm) if begin else None


def resolve(backend: str | Backend) -> Backend:
    """The back end that `compile(backend=...)` names. Each step resolves its own."""
    if callable(backend):
        return backend
    choices = '"inductor", "eager" or a function (gm, example_inputs) -> callable'
    if not isinstance(backend, str):
        raise TypeError(f"backend must be {choices}, not {type(backend).__name__}.")
    named: dict[str, Backend] = {"inductor": Inductor(), "eager": eager}
    if backend not in named:
        raise ValueError(f"backend must be {choices}, not {backend!r}.")
    return named[backend]
