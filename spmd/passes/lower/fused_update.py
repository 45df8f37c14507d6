"""Fuses the per-tensor arithmetic of any optimizer into a few multi-tensor kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from sympy.utilities.iterables import connected_components
from torch import fx

from spmd.ir.effects import Effects, drop_dead_nodes, move_write_backs_last
from spmd.ir.nodes import ancestors, erase, group_by, insert_call, static_value
from spmd.passes.context import Context
from spmd.passes.lower.elementwise_chains import Chain, Operand, is_elementwise
from spmd.passes.lower.multi_tensor_apply import ChainKernel, Update, call_arguments
from spmd.passes.lower.update_gathers import gather_order

_WORTH_A_KERNEL = 2**16  # elements, for a chain that is like no other


class _Sink(NamedTuple):
    """An elementwise value that is stored in an input, or returned."""

    value: fx.Node
    destination: Operand | fx.Node
    write: fx.Node | None = None


def _sinks(graph: fx.Graph, effects: Effects, inner: set[fx.Node]) -> list[_Sink]:
    sinks = []
    for write in effects.write_backs:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if value in inner and (old := static_value(target)) is not None:
            operand, new = Operand.of(target), value.meta["val"]
            whole = operand.node.op == "placeholder" and operand.node.meta["val"].is_contiguous()
            if whole and (old.shape, old.device) == (new.shape, new.device):
                sinks.append(_Sink(value, operand, write))
    for value in graph.output_node().all_input_nodes:
        if value in inner and value.meta["val"].is_contiguous():
            sinks.append(_Sink(value, value))
    return sinks


def _cone(value: fx.Node, inner: set[fx.Node]) -> set[fx.Node]:
    """The inner nodes that lead to a value, and what they read."""
    found = ancestors([value], inner.__contains__)
    return {*found, *(arg for node in found for arg in node.all_input_nodes)}


def _safe(sinks: list[_Sink], effects: Effects, inner: set[fx.Node]) -> list[_Sink]:
    """Drop the writes to inputs whose old value is still read, under another name, by then."""
    late = {node for sink in sinks for node in _cone(sink.value, inner)} - inner
    read: dict[fx.Node, set[Operand | None]] = {}
    for node in late:
        for root in effects.roots(node):
            read.setdefault(root, set()).add(Operand.of(node) if node.meta["val"].dim() else None)
    for write in effects.write_backs:
        for source in write.all_input_nodes[1:]:
            for root in effects.roots(source):
                read.setdefault(root, set()).add(None)
    return [
        sink
        for sink in sinks
        if not isinstance(sink.destination, Operand)
        or read.get(sink.destination.node, set()) <= {sink.destination}
    ]


def _components(sinks: list[_Sink], inner: set[fx.Node]) -> list[list[_Sink]]:
    """Sinks that share arithmetic, or read what another writes, must be done together."""
    written = {sink.destination for sink in sinks}
    first: dict[Any, int] = {}
    edges = set()
    for index, sink in enumerate(sinks):
        cone = _cone(sink.value, inner)
        operands = {Operand.of(node) for node in cone - inner} & written
        shared = (sink.destination, *operands, *(cone & inner))
        edges |= {(first.setdefault(each, index), index) for each in shared}
    components = sorted(map(sorted, connected_components((range(len(sinks)), edges))))
    return [[sinks[index] for index in each] for each in components]


def fuse_update(gm: fx.GraphModule, context: Context) -> None:
    """Replace alike elementwise chains that end in write-backs or outputs with one kernel.

    The kernel runs after all other compute, and works out again what that also needs.
    """
    graph = gm.graph
    effects = Effects(graph)
    inner = {node for node in graph.nodes if is_elementwise(node, effects)}
    sinks = _safe(_sinks(graph, effects, inner), effects, inner)
    parts = {
        Chain([s.value for s in part], [s.destination for s in part], inner): part
        for part in _components(sinks, inner)
    }
    kernels: dict[Chain, ChainKernel] = {}
    for alike in group_by(parts, lambda chain: chain.key).values():
        if len(alike) > 1 or parts[alike[0]][0].value.meta["val"].numel() >= _WORTH_A_KERNEL:
            kernels |= dict.fromkeys(alike, ChainKernel(alike[0]))
    turns = gather_order(graph)

    def call_of(chain: Chain) -> tuple[int, ChainKernel, Hashable]:
        stored = [s.destination.node for s in parts[chain] if isinstance(s.destination, Operand)]
        turn = min((turns[node] for node in stored if node in turns), default=0)
        return turn, kernels[chain], tuple(chain.scalars)

    end = move_write_backs_last(graph, effects)  # those that remain must follow the kernels' reads
    output, replaced = graph.output_node(), dict[fx.Node, fx.Node]()
    for chains in group_by(sorted(kernels, key=lambda c: call_of(c)[0]), call_of).values():
        new = [each for chain in chains for each in chain.vectors if isinstance(each, fx.Node)]
        update, args = Update(kernels[chains[0]], chains), call_arguments(chains)
        _, items = insert_call(gm, "update", update, args, new, end, writes=True, **update.meta)
        replaced.update(zip(new, items, strict=True))
    output.args = fx.map_arg(output.args, lambda node: replaced.get(node, node))
    erase([sink.write for chain in kernels for sink in parts[chain] if sink.write is not None])
    drop_dead_nodes(graph)
