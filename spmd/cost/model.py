"""The cost model: an op's seconds, a collective's seconds and a graph's memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from spmd import ir
from spmd._torch.distributed import resolve_group
from spmd.cost.hardware import Hardware, reference
from spmd.cost.memory import (
    Memory,
    inlined_values,
    is_alias,
    is_library_op,
    output_bytes,
    predict_memory,
)
from spmd.cost.op_benchmark import OpBenchmark, Trial, loop_trial
from spmd.cost.work import products, work_of
from spmd.ir.nodes import device_of, phase

aten = torch.ops.aten

# On a CPU these take longer than their bytes do, so fusing them saves only a part.
_TRANSCENDENTAL = {aten.exp, aten.log, aten.erf, aten.tanh, aten.sigmoid, aten.sin, aten.cos}
_TRANSCENDENTAL |= {aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward}
_TRANSCENDENTAL |= {aten._softmax, aten._log_softmax, aten._log_softmax_backward_data}
_MOST_BYTES, _MOST_SECONDS = 2**26, 0.05  # of an op that a plan for this machine runs
_UPDATE_PASSES = 8  # clipping and AdamW read or write this many values for each of a parameter's


@dataclass(frozen=True)
class Group:
    """A process group's place in the job."""

    name: str
    size: int
    stride: int  # between its ranks

    @staticmethod
    def of(group: str, name: str = "other") -> Group:
        ranks = dist.get_process_group_ranks(resolve_group(group))
        return Group(name, len(ranks), ranks[1] - ranks[0] if len(ranks) > 1 else 1)


@dataclass(frozen=True)
class CostCurve:
    """The seconds that a collective takes, as a function of its bytes."""

    latency: float
    seconds_per_byte: float

    def __call__(self, nbytes: float) -> float:
        return self.latency + nbytes * self.seconds_per_byte


def ring(kind: str, ranks: int) -> tuple[int, float]:
    """How many latencies a collective takes, and which share of its bytes each rank sends."""
    if kind in ("send", "recv"):
        return 1, kind == "send"
    times = 2 if kind == "all_reduce" else 1
    share = 1 if kind == "broadcast" else times * (ranks - 1) / ranks
    return times * math.ceil(math.log2(ranks)), share


class CostModel:
    """Prices work by the hardware's table. If that describes this machine, small ops are timed.

    `fused` says whether the back end fuses pointwise ops. In a running job, which `is_live`, every
    op that has room is timed, and the table only prices the rest.
    """

    def __init__(self, hardware: Hardware, fused: bool = False, is_live: bool = False) -> None:
        self.hardware, self.fused, self.is_live = hardware, fused, is_live
        self.benchmark = OpBenchmark() if is_live else OpBenchmark(_MOST_BYTES, _MOST_BYTES)

    @staticmethod
    def measuring(device: torch.device) -> CostModel:
        return CostModel(reference(device.type), is_live=True)

    def op_seconds(
        self, nodes: Iterable[fx.Node], inlined: Collection[fx.Node] = ()
    ) -> dict[fx.Node, float]:
        """The seconds of each node's own compute. Collectives have none."""
        parts = {node: [node, *products(node)] for node in nodes}
        trials = {part: self._trial(part) for each in parts.values() for part in each}
        self.benchmark.run(filter(None, trials.values()))

        def seconds(node: fx.Node) -> float:
            timed = self.benchmark.seconds(trial) if (trial := trials[node]) else 0.0
            if node in inlined:  # it moves nothing, and still does its arithmetic
                return timed and max(timed - self._by_table(node), 0.0)
            return timed or self._by_table(node)

        return {node: sum(map(seconds, each)) for node, each in parts.items()}

    def ideal_seconds(self, node: fx.Node) -> float:
        """What the node's floating-point operations take at the device's full rate."""
        works = (work_of(each, True, True) for each in (node, *products(node)))
        return sum(work.flops / self.hardware.rate(work.dtype) for work in works if work.flops)

    def copy_seconds(self, nbytes: float) -> float:
        """The seconds in which a kernel reads or writes that many bytes."""
        return nbytes / (self.hardware.memory_bandwidth * self.hardware.efficiency)

    def curve(self, kind: str, group: Group, purpose: str = "") -> CostCurve:
        """The slowest level that the group crosses sets the pace."""
        network, bandwidth, latency, inner = self.hardware.network, math.inf, 0.0, 1
        for level in network if group.size > 1 else ():
            if inner < group.size * group.stride and (
                level is network[-1] or group.stride < (level.ranks or math.inf)
            ):
                # Members behind one crossing share the load between their links.
                links = 1 if kind in ("send", "recv") else max(inner // group.stride, 1)
                link = level.link_for(kind, purpose)
                bandwidth, latency = min(bandwidth, link.bandwidth * links), link.latency
            inner = level.ranks or inner
        rounds, share = ring(kind, group.size)
        return CostCurve(rounds * latency, share / (bandwidth * self.hardware.efficiency))

    def collective_seconds(
        self, kind: str, nbytes: float, group: Group, purpose: str = ""
    ) -> float:
        return self.curve(kind, group, purpose)(nbytes)

    def handshake_seconds(self, ranks: int) -> float:
        """The seconds in which all ranks tell each other a few numbers."""
        return self.curve("all_reduce", Group("world", ranks, 1)).latency / 2

    def memory(self, gm: fx.GraphModule, **options: Any) -> Memory:
        """`predict_memory`, with the temporaries of the ops and segments that may be run."""
        segments = self.benchmark if self.is_live else None
        return predict_memory(gm, extras=self._extras, segments=segments, **options)

    def _extras(self, node: fx.Node) -> tuple[int, int]:
        return self.benchmark.extras(node) if self.is_live or self._may_run(node) else (0, 0)

    def _by_table(self, node: fx.Node) -> float:
        hardware = self.hardware
        work = work_of(node, self.fused, is_cached=hardware.device_type == "cpu")
        seconds = self.copy_seconds(work.nbytes)
        if work.flops:
            seconds = max(seconds, work.flops / (hardware.rate(work.dtype) * hardware.efficiency))
        is_dispatched = hardware.is_here and not self.fused and is_alias(node)  # even a view
        return max(work.launches, is_dispatched) * hardware.op_latency + seconds

    def _may_run(self, node: fx.Node) -> bool:
        is_quick = self.hardware.is_here and self._by_table(node) <= _MOST_SECONDS
        return (is_quick or self.is_live) and self.benchmark.has_room(node.all_input_nodes, [node])

    def _trial(self, node: fx.Node) -> Trial | None:
        """What to run, unless the table prices the node: it does all that the back end fuses."""
        if loop := node.meta.get("elementwise"):
            return loop_trial(loop) if self.hardware.is_here and not self.fused else None
        is_slow = getattr(node.target, "overloadpacket", None) in _TRANSCENDENTAL
        is_timed = not self.fused or is_slow or is_library_op(node)
        return self.benchmark.trial(node) if is_timed and self._may_run(node) else None


def stage_weights(graph: fx.Graph) -> dict[fx.Node, int]:
    """The picoseconds of each op before the update, and of each trained parameter's update.

    They come from a fixed table, so that all ranks and all runs cut a pipeline alike.
    """
    model = CostModel(reference(device_of(graph.nodes).type), fused=True)
    computed = (n for n in graph.nodes if n.op == "call_function" and phase(n) != "update")
    seconds = model.op_seconds(computed, inlined_values(graph))
    for node, info in ir.inputs(graph).items():
        if info.role is ir.Role.PARAMETER and "update" in map(phase, node.users):
            seconds[node] = model.copy_seconds(_UPDATE_PASSES * output_bytes(node))
    return {node: round(each * 1e12) for node, each in seconds.items()}
