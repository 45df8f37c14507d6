"""Predicts the bytes of tensors alive at each node of a graph. It needs only the fake values."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch.ops import CAST, OpOverload, is_view, mutates
from spmd._torch.shapes import largest
from spmd._torch.tracing import is_seeded
from spmd.backends import target_of
from spmd.backends.nodes import reshape_copies
from spmd.backends.segments import SegmentCall
from spmd.ir import collectives
from spmd.ir.blocks import block
from spmd.ir.effects import in_flight
from spmd.ir.nodes import phase, tensors_in, transfer_of
from spmd.ir.sizes import expression

aten = torch.ops.aten

KINDS = ("parameters", "optimizer state", "gradients", "activations", "communication", "other")
_KIND_OF = {
    ir.Role.PARAMETER: "parameters",
    ir.Role.OPTIMIZER: "optimizer state",
    ir.Role.GRADIENT: "gradients",
}
_INLINED = {CAST, aten.clone.default, aten.reshape.default, aten.full.default}
_END = 2**62  # a step after all others
_LIBRARY_WORDS = ("mm", "convolution", "attention", "linalg", "sort", "topk", "rnn", "cumsum")


class Segments(Protocol):
    """Measures compiled segments."""

    def rise(self, call: SegmentCall, dying: Sequence[bool]) -> int:
        """How far memory rises in a compiled segment, which may free the `dying` inputs."""

    def can_run(self, call: SegmentCall) -> bool: ...


@dataclass
class Memory:
    """Bytes in use on this rank. Each list has an entry for each of `nodes`."""

    nodes: list[fx.Node]  # in the order that they run; a compiled segment is its first node
    before: list[int]
    peaks: list[int]
    after: list[int]
    kinds: dict[str, list[int]]  # `peaks`, split by `KINDS`
    rooms: dict[Any, int]  # the buffers that the step's programs pool, by device and key
    resident: int  # state, workspaces and pooled buffers, which do not follow the batch's sizes
    unbounded: list[fx.Node]  # these have sizes that depend on data, and count as nothing
    sizes: dict[sympy.Expr, int] = field(repr=False)  # symbolic lengths, with their traced values

    @property
    def peak(self) -> int:
        return max(self.peaks)

    @property
    def pooled(self) -> int:
        return sum(self.rooms.values())

    def at_peak(self) -> dict[str, int]:
        index = self.peaks.index(self.peak)
        return {kind: curve[index] for kind, curve in self.kinds.items()}

    def peak_for(self, symbols: Mapping[sympy.Expr, int]) -> float:
        """A bound on the peak with other sizes: all grows as the fastest-growing tensor does."""
        ratios = (expr.xreplace(symbols) / max(traced, 1) for expr, traced in self.sizes.items())
        growth = max((float(ratio) for ratio in ratios if ratio.is_number), default=1)
        return self.resident + (self.peak - self.resident) * max(growth, 1)


@dataclass(eq=False)
class _Allocation:
    nbytes: int
    kind: str
    maker: fx.Node
    first: int | None = None
    last: int = -1


def tensor_bytes(value: Tensor) -> int:
    """With symbolic sizes as they were traced."""
    return (largest(value.numel()) or 0) * value.dtype.itemsize


def output_bytes(node: fx.Node) -> int:
    return sum(map(tensor_bytes, tensors_in(node.meta.get("val"))))


def copies(node: fx.Node) -> bool:
    """Whether an op that may return a view has to copy."""
    source, value = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    if not isinstance(source, Tensor) or not isinstance(value, Tensor):
        return False
    if (source.dtype, source.device) != (value.dtype, value.device):
        return node.target is not aten.view.dtype
    return node.target is aten.reshape.default and reshape_copies(node)


def is_alias(node: fx.Node) -> bool:
    """Whether the node's value lies in the memory of its first input."""
    op = node.target
    if not isinstance(op, OpOverload) or not node.all_input_nodes:
        return False
    if op is collectives.wait or mutates(op):
        return True
    return is_view(op) and not copies(node)


def alias_root(node: fx.Node) -> fx.Node:
    """The node in whose memory this one's value lies."""
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node


def casts_parameter(node: fx.Node) -> bool:
    is_cast = node.target is CAST and phase(node) != "update"
    return is_cast and ir.role_of(node.all_input_nodes[0]) is ir.Role.PARAMETER


def is_library_op(node: fx.Node) -> bool:
    """Whether the op has a kernel of its own under any back end."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
        return op is not operator.getitem
    is_named = any(word in op.overloadpacket.__name__ for word in _LIBRARY_WORDS)
    return is_seeded(op) or (is_named and torch.Tag.pointwise not in op.tags)  # not lgamma


def inlined_values(graph: fx.Graph) -> set[fx.Node]:
    """The values that a fusing back end is likely never to store."""
    run: dict[fx.Node, Any] = {}
    cuts = 0
    for node in graph.nodes:
        is_call = node.op != "call_function" or node.target in collectives.LOWERED
        cuts += is_call or bool(node.meta.get("eager"))
        origin = node.meta.get("origin")
        inside = block(origin.module) if origin else ""
        run[node] = cuts, inside, inside and origin.phase

    def stays(node: fx.Node, where: Any) -> bool:
        return all(
            stays(user, where)
            if is_view(user.target) and is_alias(user)
            else run[user] == where and not is_library_op(user)
            for user in node.users
        )

    return {
        node
        for node in graph.nodes
        if isinstance(node.target, OpOverload)
        and (node.target in _INLINED or torch.Tag.pointwise in node.target.tags)
        and not is_alias(node)
        and stays(node, run[node])
    }


class _Allocations:
    """The memory that each node's value keeps alive."""

    def __init__(
        self, graph: fx.Graph, inlined: Collection[fx.Node], offloaded: Collection[str | int]
    ) -> None:
        self.of: dict[fx.Node, list[_Allocation]] = {}
        self.made_by: dict[fx.Node, list[_Allocation]] = {}
        self.unbounded: list[fx.Node] = []
        self.sizes: dict[sympy.Expr, int] = {}
        starts: dict[Any, fx.Node] = {}
        for node in graph.nodes:
            source = node.all_input_nodes[0] if node.all_input_nodes else node
            if (transfer := transfer_of(node)) is not None:
                starts.setdefault(transfer, node)
            if node.op == "placeholder":
                info = node.meta.get("input")
                is_here = info is None or info.name not in offloaded
                self.of[node] = self._new(node, node) if is_here else []
            elif "holds" in node.meta:  # gradients that arrive for a deferred update
                self.of[node] = []
                self.made_by[node] = [_Allocation(node.meta["holds"], "gradients", node, last=_END)]
            elif "reuses" in node.meta:  # a call wrote it over one of its arguments
                self.of[node] = self.of[source.all_input_nodes[node.meta["reuses"]]]
            elif "lives_in" in node.meta or "elsewhere" in node.meta or "runtime" in node.meta:
                self.of[node] = []
            elif node.op.startswith("call") and "val" not in node.meta:
                # A Python function may return its input, or something new of that size.
                given = list({a: 0 for arg in node.all_input_nodes for a in self.of[arg]})
                size = max((each.nbytes for each in given), default=0)
                self.made_by[node] = [_Allocation(size, "activations", node)]
                self.of[node] = given + self.made_by[node]
            elif node in inlined:
                self.of[node] = list({a: 0 for arg in node.all_input_nodes for a in self.of[arg]})
            elif is_alias(node):
                self.of[node] = self.of[source]
            elif node.target is operator.getitem and "runtime" in source.meta:
                # What arrives while compute goes on is allocated when it sets out.
                self.of[node] = self._new(node, starts.get(transfer_of(source), source))
            elif node.target is operator.getitem and source is not node:
                self.of[node] = self._item(source, node.args[1])
            else:
                self.of[node] = self._new(node, node)

    def _item(self, source: fx.Node, index: Any) -> list[_Allocation]:
        values = source.meta.get("val")
        if source not in self.made_by or not isinstance(values, list | tuple):
            return self.of[source]
        if not isinstance(index, int):
            return self.of[source]
        first = len(list(tensors_in(values[:index])))
        return self.of[source][first : first + len(list(tensors_in(values[index])))]

    def _new(self, node: fx.Node, maker: fx.Node) -> list[_Allocation]:
        if "input" in node.meta:
            kind = _KIND_OF.get(node.meta["input"].role, "other")
        elif node.meta.get("purpose") == "parameter":
            kind = "communication"
        elif "of_parameter" in node.meta or casts_parameter(node):
            kind = "parameters"
        elif "slot" in node.meta or "accumulates" in node.meta or phase(node) == "update":
            kind = "gradients"
        else:
            kind = "activations"
        made = []
        for value in tensors_in(node.meta.get("val")):
            numel = largest(length := value.numel())
            if numel is None:
                self.unbounded.append(node)
            elif isinstance(length, torch.SymInt):
                self.sizes[expression(length)] = numel
            made.append(_Allocation((numel or 0) * value.dtype.itemsize, kind, maker))
        self.made_by.setdefault(maker, []).extend(made)
        return made


def _known_workspace(node: fx.Node) -> int | None:
    """The temporaries of spmd's own calls."""
    if node.target is collectives.all_gather:
        return output_bytes(node) * (1 if node.args[1] == 0 else 2)
    if node.target in (collectives.reduce_scatter, collectives.all_to_all):
        return 2 * output_bytes(node.all_input_nodes[0])
    return node.meta.get("workspace", 0 if "runtime" in node.meta else None)


def _updates(step: fx.Node | SegmentCall) -> bool:
    node = step.segment[0] if isinstance(step, SegmentCall) else step
    return phase(node) == "update" or "elementwise" in node.meta


def predict_memory(
    gm: fx.GraphModule,
    *,
    fused: bool = False,
    extras: Callable[[fx.Node], tuple[int, int]] | None = None,
    segments: Segments | None = None,
    offloaded: Collection[str | int] = (),
    creates_state: bool = False,
) -> Memory:
    """The memory over one run of `gm`, at any stage of the passes.

    `extras` returns the bytes that an op holds for a while, and those that stay with its result.
    `fused` guesses what Inductor will not store; once it has compiled `gm`, `segments` measures it.
    If the graph `creates_state`, that counts from the start, as it will in every later step.
    """
    graph = gm.graph
    steps: list[fx.Node | SegmentCall] = list(graph.nodes)
    if segments is not None and "parts" in gm.meta:
        fused, steps = False, [*ir.placeholders(graph), *graph.find_nodes(op="get_attr")]
        for part in gm.meta["parts"]:
            is_opaque = isinstance(part, SegmentCall) and not segments.can_run(part)
            steps += part.segment if is_opaque else [part]
    held = _Allocations(graph, inlined_values(graph) if fused else (), offloaded)

    waited = {last: first.all_input_nodes for first, last in in_flight(graph)}
    for index, step in enumerate(steps):
        if isinstance(step, SegmentCall):
            members, read = set(step.segment), step.sources
            made = [a for node in step.results for a in held.of[node] if a.maker in members]
        else:
            made, read = held.made_by.get(step, []), step.all_input_nodes + waited.get(step, [])
        for each in made:
            each.first, each.last = index, max(each.last, index)
        for each in (a for node in read for a in held.of[node]):
            each.last = index
            if each.kind == "activations" and _updates(step):
                each.kind = "gradients"  # one that no collective has passed
    for node in (*ir.placeholders(graph), *graph.find_nodes(op="get_attr")):
        for each in held.of[node]:
            each.first, each.last = -1, _END
    output = graph.output_node()
    values: Any = output.args[0]
    for value, result in zip(values, output.meta.get("results", ()), strict=False):
        for each in held.of.get(value, ()) if isinstance(value, fx.Node) else ():
            each.kind = _KIND_OF.get(result.role, each.kind)
            each.last = _END
            if creates_state and result.role is ir.Role.OPTIMIZER:
                each.first = -1

    workspace: dict[fx.Node, int] = {}
    for node in (step for step in steps if isinstance(step, fx.Node)):
        if (known := _known_workspace(node)) is not None:
            workspace[node] = known
        elif extras is not None and held.made_by.get(node) and (not fused or is_library_op(node)):
            workspace[node], surplus = extras(node)
            held.made_by[node][0].nbytes += surplus
    return _curves(graph, steps, held, workspace, segments)


def _curves(
    graph: fx.Graph,
    steps: list[fx.Node | SegmentCall],
    held: _Allocations,
    workspace: Mapping[fx.Node, int],
    segments: Segments | None,
) -> Memory:
    count, library_bytes = len(steps), target_of(graph).library_bytes
    rooms = collectives.arena_sizes(b for node in graph.nodes for b in collectives.buffers(node))
    changes = {kind: [0] * (count + 2) for kind in KINDS}
    changes["communication"][0], changes["other"][0] = sum(rooms.values()), library_bytes
    resident = sum(rooms.values()) + library_bytes
    born, freed = [0] * (count + 1), [0] * (count + 1)
    for each in (a for made in held.made_by.values() for a in made if a.first is not None):
        assert each.first is not None
        each.last = min(each.last, count)
        changes[each.kind][max(each.first, 0)] += each.nbytes
        changes[each.kind][each.last + 1] -= each.nbytes
        born[each.first] += each.nbytes  # what was always there goes to the spare last entry
        freed[each.last] += each.nbytes
        resident += each.nbytes if each.first < 0 and each.kind != "other" else 0
    kinds = {kind: list(itertools.accumulate(each))[:count] for kind, each in changes.items()}
    alive = [sum(column) for column in zip(*kinds.values(), strict=True)]
    before = [total - new for total, new in zip(alive, born, strict=False)]
    after = [total - gone for total, gone in zip(alive, freed, strict=False)]

    peaks = []
    for index, step in enumerate(steps):
        if isinstance(step, SegmentCall):
            assert segments is not None
            owners = [a for node in step.sources for a in held.of[node]]
            dying = [
                any(
                    a.last == index and a.nbytes == output_bytes(node) and owners.count(a) == 1
                    for a in held.of[node]
                )
                for node in step.sources
            ]
            peaks.append(before[index] + segments.rise(step, dying))
        else:
            peaks.append(alive[index] + workspace.get(step, 0))
        kinds["activations"][index] += peaks[-1] - alive[index]
    nodes = [step.segment[0] if isinstance(step, SegmentCall) else step for step in steps]
    return Memory(nodes, before, peaks, after, kinds, rooms, resident, held.unbounded, held.sizes)
