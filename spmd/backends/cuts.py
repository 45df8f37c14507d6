"""Cuts a graph into segments, so that what repeats in a model gives equal segments."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from networkx.utils import UnionFind
from torch import fx

from spmd._torch.ops import is_aten, mutates
from spmd.backends.nodes import NodeKind, NodeTable, draws_random
from spmd.ir import is_write
from spmd.ir.blocks import block, repeated_blocks
from spmd.ir.nodes import group_by

Segment = list[fx.Node]

_BLOCK_NODES = 48  # a smaller module, such as a layer of an `nn.Sequential`, is fused with the next


def cut(graph: fx.Graph, nodes: NodeTable) -> Iterator[fx.Node | Segment]:
    """The eager nodes and the segments of compute between them, in the order to run them."""
    places = _block_and_phase(graph)
    work = [node for node in graph.nodes if nodes.kind[node] in (NodeKind.COMPUTE, NodeKind.EAGER)]
    run: Segment = []
    draws: set[fx.Node] = set()
    for node in _with_results_next(work):
        if _is_free_draw(node, nodes, draws):
            draws.add(node)
            yield node  # ahead of the open segment, which so stays whole
            continue
        if run and (nodes.kind[node] is NodeKind.EAGER or places[node] != places[run[0]]):
            for piece in _independent_parts(run, nodes) if places[run[0]][1] == "update" else [run]:
                yield from _without_aliasing(piece, nodes)
            run = []
        if nodes.kind[node] is NodeKind.EAGER:  # the output is, so the last run ends too
            yield node
        else:
            run.append(node)


def _is_free_draw(node: fx.Node, nodes: NodeTable, draws: set[fx.Node]) -> bool:
    """Whether the node is a random draw, or the empty tensor for one, that reads no other value."""
    if not is_aten(node.target) or mutates(node.target) or node.meta.get("eager"):
        return False
    is_empty = node.target is torch.ops.aten.empty.memory_format
    return (draws_random(node) or is_empty) and draws.issuperset(nodes.reads(node))


def _is_result(node: fx.Node) -> bool:
    """Whether the node picks one result of an op that has several."""
    source = node.args[0] if node.target is operator.getitem else None
    return (
        isinstance(source, fx.Node)
        and len(node.all_input_nodes) == 1
        and isinstance(source.meta.get("val"), tuple | list)
    )


def _with_results_next(work: list[fx.Node]) -> Iterator[fx.Node]:
    """The nodes with each op's results right after it, so that no tuple crosses a cut."""
    waiting = set(work)

    def emit(node: fx.Node) -> Iterator[fx.Node]:
        if node in waiting:
            waiting.remove(node)
            yield node
            for user in filter(_is_result, node.users):
                yield from emit(user)

    for node in work:
        yield from emit(node)


def _block_and_phase(graph: fx.Graph) -> dict[fx.Node, tuple[str, str]]:
    """Each node's repeated block and phase. Outside blocks, forward and backward fuse."""
    modules = Counter(node.meta["origin"].module for node in graph.nodes if "origin" in node.meta)
    repeated = repeated_blocks(modules, _BLOCK_NODES)
    blocks = {module: block(module, repeated) for module in modules}
    places: dict[fx.Node, tuple[str, str]] = {}
    place = ("", "")
    for node in graph.nodes:
        if _is_result(node):
            places[node] = places[node.all_input_nodes[0]]
            continue
        if origin := node.meta.get("origin"):
            fused = not blocks[origin.module] and origin.phase != "update"
            place = (blocks[origin.module], "" if fused else origin.phase)
        places[node] = place
    # A block goes on through a module that is not its own, such as one that all blocks share.
    runs = [(key, list(run)) for key, run in itertools.groupby(places, places.__getitem__)]
    for (before, _), (between, run), (after, _) in zip(runs, runs[1:], runs[2:], strict=False):
        if between == ("", "") and before == after and before[0]:
            places.update(dict.fromkeys(run, before))
    return places


def _is_scalar(node: fx.Node) -> bool:
    value = node.meta["val"]
    return not isinstance(value, tuple | list) and (
        not isinstance(value, torch.Tensor) or value.dim() == 0
    )


def _independent_parts(run: Segment, nodes: NodeTable) -> list[Segment]:
    """Splits an update into its independent parts, which repeat for tensors of one shape.

    Scalar maths gets parts of its own: inlined in a loop, it would be done for every element.
    """
    stages: dict[fx.Node, int] = {}  # even for scalar maths, odd for the rest
    parts = UnionFind()
    last_write: dict[fx.Node, fx.Node] = {}
    readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)

    for node in run:
        reads = nodes.reads(node)
        roots = [nodes.root[source] for source in reads]
        before = [source for source in reads if source in stages]
        before += [last_write[root] for root in roots if root in last_write]
        for root in roots:
            readers[root].append(node)
        if is_write(node):
            before += [reader for reader in readers.pop(roots[0]) if reader is not node]
            last_write[roots[0]] = node
        bulk = not all(map(_is_scalar, node.all_input_nodes or [node]))
        stage = max((stages[other] for other in before), default=0)
        stages[node] = stage + (stage + bulk) % 2
        parts.union(node, *(other for other in before if stages[other] == stages[node]))
    return list(group_by(sorted(run, key=stages.__getitem__), parts.__getitem__).values())


def _without_aliasing(run: Segment, nodes: NodeTable) -> Iterator[fx.Node | Segment]:
    """Cuts wherever a segment would write memory that it also reaches by another name.

    Inductor takes its inputs to be disjoint, and would order their reads and writes freely.
    """
    segment: Segment = []
    made: set[fx.Node] = set()
    names: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    written: set[fx.Node] = set()

    def admit(node: fx.Node) -> bool:
        reads = nodes.reads(node)
        if is_write(node):
            if nodes.root[node] in made or reads[0] in made:
                return False
            written.add(nodes.root[node])
        for source in reads:
            if source not in made:
                names[nodes.root[source]].add(source)
        roots = (nodes.root[source] for source in reads)
        return all(len(names[root]) <= 1 for root in roots if root in written)

    for node in run:
        if not admit(node):
            if segment:
                yield segment
            segment, made, names, written = [], set(), defaultdict(set), set()
            if not admit(node):
                yield node
                names, written = defaultdict(set), set()
                continue
        segment.append(node)
        made.add(node)
    if segment:
        yield segment
