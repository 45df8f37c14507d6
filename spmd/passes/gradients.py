"""Reduces gradients in buckets, while the backward pass goes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from spmd import collectives
from spmd._torch.memory import copy_all
from spmd.passes.blocks import block, stretch_numbers, stretches
from spmd.passes.context import Context
from spmd.passes.effects import Effects, drop_dead_nodes, is_collective
from spmd.passes.exchanges import Split
from spmd.passes.nodes import erase, finished, insert_call, nbytes, only_user, phase, static_value
from spmd.passes.reductions import AllReduce, ReduceScatter
from spmd.passes.terms import DIRECT_BYTES, Term, split_terms, write_value

_HELD_BYTES = 2**21
_FRAGMENTING_BYTES = 2**26


@dataclass
class _Gradient:
    """A chain of collectives, one for each mesh dimension, on one gradient."""

    chain: list[fx.Node]  # with their waits
    split: Split
    groups: list[str]
    terms: list[Term] = field(default_factory=list)

    @property
    def source(self) -> fx.Node:
        return self.chain[0].all_input_nodes[0]


@dataclass
class _Bucket:
    members: list[_Gradient]
    deadline: fx.Node  # its first collective in the old graph, where results must be ready
    nbytes: int = 0
    cut_short: bool = False  # it filled up within a stretch


def _is_sum(node: fx.Node | None, effects: Effects) -> bool:
    return (
        node is not None
        and node.target is collectives.all_reduce
        and node.meta.get("purpose") == "gradient"
        and node.args[1:2] == ("sum",)
        and finished(node) is not None
        and effects.is_free(node)
    )


def _find(graph: fx.Graph, effects: Effects) -> list[_Gradient]:
    found, taken = [], set()
    for node in graph.nodes:
        if node.meta.get("purpose") != "gradient" or node in taken or node.kwargs:
            continue
        value = static_value(node.args[0])
        if value is None or value.is_complex():
            continue
        args: Any = node.args
        if _is_sum(node, effects):
            gradient = _Gradient([node, *node.users], Split(tuple(value.shape)), [args[2]])
        elif node.target is collectives.reduce_scatter and args[1] == 0 and effects.is_free(node):
            gradient = _Gradient([node], Split(tuple(value.shape), tuple(args[2])), [args[4]])
        else:
            continue
        while _is_sum(then := only_user(gradient.chain[-1]), effects):
            assert then is not None
            gradient.chain += [then, *then.users]
            gradient.groups.append(str(then.args[2]))
        taken.update(gradient.chain)
        found.append(gradient)
    return found


def _lift(node: fx.Node, effects: Effects) -> None:
    """Move what prepares a gradient at the optimizer, such as a cast, to where it can first run."""
    if phase(node) != "update" or is_collective(node) or not effects.is_free(node):
        return
    for arg in node.all_input_nodes:
        if len(arg.users) == 1:
            _lift(arg, effects)
    latest = max(node.all_input_nodes, default=None)
    if latest is not None and phase(latest) == "backward":
        latest.append(node)
        node.meta["origin"] = latest.meta["origin"]


def _computed(terms: Sequence[Term]) -> list[fx.Node]:
    return [term.node for term in terms if term.node.op.startswith("call")]


def order_gradients(gm: fx.GraphModule, context: Context) -> None:
    """Note in `meta["ready"]` the stretch in which each gradient becomes whole.

    This runs before the compute passes, whose choices may follow a rank's own batch shapes.
    """
    effects = Effects(gm.graph)
    gradients = _find(gm.graph, effects)
    for gradient in gradients:
        _lift(gradient.source, effects)
    number = stretch_numbers(stretches(gm.graph))
    for gradient in gradients:
        nodes = _computed(split_terms(gradient.source, effects))
        gradient.chain[0].meta["ready"] = max((number[node] for node in nodes), default=0)


def _group(gradients: list[_Gradient], context: Context, sharded_model: bool) -> list[_Bucket]:
    total = sum(nbytes(gradient.source) for gradient in gradients)
    # Each bucket makes the ranks wait for each other, which is worth it only where memory is short.
    least = 2**20 if sharded_model or context.memory_budget is not None else 8 * 2**20
    enough = context.bucket_bytes or min(max(total // 16, least), 16 * 2**20)

    def ready(gradient: _Gradient) -> int:
        return int(gradient.chain[0].meta.get("ready", 0))

    buckets: list[_Bucket] = []
    filling: dict[Any, _Bucket] = {}
    # Within a stretch, later parameters tend to get their gradients first.
    for gradient in sorted(reversed(gradients), key=ready):
        first, value = gradient.chain[0], gradient.source.meta["val"]
        kind = first.target, tuple(gradient.groups), value.dtype, value.device
        bucket = filling.get(kind)
        if bucket is not None:
            members = [*bucket.members, gradient]
            deadline = min(bucket.deadline, first)
            checked = members if deadline is first else [gradient]
            if any(node >= deadline for each in checked for node in _computed(each.terms)):
                bucket = None  # one result is needed before another gradient exists
            elif ready(gradient) != ready(bucket.members[-1]):
                bucket = bucket if bucket.nbytes < enough else None
            elif bucket.nbytes >= max(total // 4, 8 * enough):
                bucket.cut_short, bucket = True, None
        if bucket is None:
            bucket = filling[kind] = _Bucket([], first)
            buckets.append(bucket)
        bucket.members.append(gradient)
        bucket.deadline = min(bucket.deadline, first)
        bucket.nbytes += nbytes(gradient.source)
    for bucket in buckets:
        # Alike tensors lie together, so that the update treats them as one.
        bucket.members.sort(key=lambda gradient: gradient.split.numel)
    return buckets


class Fill:
    """Computes terms of gradients into their slots."""

    def __init__(
        self, exchange: AllReduce | ReduceScatter, terms: Sequence[tuple[int, bool, Term]]
    ) -> None:
        self._exchange = exchange
        self._layout = [(slot, term.shape, term.strides) for slot, _, term in terms]
        self._writes = [(term.write, add) for _, add, term in terms]
        self._copied = [i for i, how in enumerate(self._writes) if how == (write_value, False)]
        self._others = [i for i, how in enumerate(self._writes) if how != (write_value, False)]
        self._slots: list[Tensor] | None = None
        self._outs: list[Tensor] = []

    def __call__(self, *args: Sequence[Any]) -> None:
        if self._slots is not self._exchange.slots:
            slots = self._slots = self._exchange.slots
            self._outs = [slots[i].as_strided(shape, strides) for i, shape, strides in self._layout]
        copy_all([self._outs[i] for i in self._copied], [args[i][0] for i in self._copied])
        for index in self._others:
            write, add = self._writes[index]
            write(self._outs[index], add, *args[index])


def _is_urgent(term: Term) -> bool:
    """Whether to write the term at the end of its stretch, and not with the rest of its bucket.

    That frees its operands, but cuts the compiled code, which only a block's end does anyway.
    """
    if not term.node.op.startswith("call") or nbytes(term.node) < DIRECT_BYTES:
        return False
    if "origin" in term.node.meta and block(term.node.meta["origin"].module):
        return True
    held = [arg for arg in term.args if isinstance(arg, fx.Node)]
    return any(static_value(arg) is None for arg in held) or sum(map(nbytes, held)) >= _HELD_BYTES


def _fills(
    bucket: _Bucket, ends: dict[fx.Node, fx.Node]
) -> dict[fx.Node, list[tuple[int, bool, Term]]]:
    """The bucket's terms as (slot, whether to add, term), under the node that they go before."""
    terms = [(slot, term) for slot, each in enumerate(bucket.members) for term in each.terms]
    latest = max(_computed([term for _, term in terms]), default=None)
    last = bucket.deadline
    if latest is not None:
        last = min(last, latest.next if bucket.cut_short else ends[latest])
    fills: dict[fx.Node, list[tuple[int, bool, Term]]] = {}
    written = set()

    def place(term: Term) -> fx.Node:
        return min(ends[term.node], last) if _is_urgent(term) else last

    for slot, term in sorted(terms, key=lambda pair: (place(pair[1]), pair[1].node)):
        fills.setdefault(place(term), []).append((slot, slot in written, term))
        written.add(slot)
    return fills


def _keeps_shards(graph: fx.Graph, gradients: list[_Gradient], effects: Effects) -> bool:
    """Whether a sharded model's gradients get lasting memory, which cannot fragment the heap.

    That memory is left to the activations, unless it is large and they are small.
    """
    if (shards := sum(nbytes(each.chain[-1]) for each in gradients)) < _FRAGMENTING_BYTES:
        return False
    saved = {
        root
        for node in graph.nodes
        if phase(node) == "backward"
        for arg in node.all_input_nodes
        for root in effects.roots(arg)
        if phase(root) == "forward" and root.op != "placeholder" and not is_collective(root)
    }
    if any(static_value(node) is None for node in saved):
        return False
    return 4 * sum(map(nbytes, saved)) < shards


def bucket_gradients(gm: fx.GraphModule, context: Context) -> None:
    """Replace the gradients' collectives with a few that start at the ends of blocks."""
    graph = gm.graph
    effects = Effects(graph)
    gradients = _find(graph, effects)
    for gradient in gradients:
        gradient.terms = split_terms(gradient.source, effects)
    ends = {
        node: stretch[-1] if stretch[-1].op == "output" else stretch[-1].next
        for stretch in stretches(graph)
        for node in stretch
    }
    sharded_model = any(node.meta.get("purpose") == "parameter" for node in graph.nodes)
    lease_results = not sharded_model or (
        context.memory_budget is None  # or recomputing more could raise the peak
        and _keeps_shards(graph, gradients, effects)
    )

    def call(before: fx.Node, name: str, *args: Any, **meta: Any) -> tuple[fx.Node, list[fx.Node]]:
        with graph.inserting_before(before):
            return insert_call(gm, f"bucket_{name}", *args, **meta)

    buckets = _group(gradients, context, sharded_model)
    plans = [(bucket, _fills(bucket, ends)) for bucket in buckets]
    started = []
    for bucket, fills in plans:
        first = bucket.members[0]
        splits = [member.split for member in bucket.members]
        common = splits, first.source.meta["val"], first.groups[0], context.message_bytes
        exchange: AllReduce | ReduceScatter
        if first.split.rows:
            exchange = ReduceScatter(*common, lease_results=lease_results)
            held = [exchange.terms, exchange.scratch, exchange.packed]
        else:
            # The last one takes memory that the activations have left, unless a budget counts it.
            leased = bucket is not buckets[-1] or context.memory_budget is not None
            exchange = AllReduce(*common, lease_scratch=leased)
            held = [exchange.terms, exchange.scratch]
        exchange.then = first.groups[1:]
        kept = [] if exchange.results is None else [exchange.results]
        for place, terms in fills.items():
            args = tuple(tuple(term.args) for _, _, term in terms)
            call(place, "fill", Fill(exchange, terms), args, leases=[exchange.terms])
        start, _ = call(max(fills), "start", exchange.start, leases=held + kept, exchange=exchange)
        start.meta["origins"] = [each.terms[-1].node.meta.get("origin") for each in bucket.members]
        start.meta["workspace"] = exchange.unleased_bytes
        started.append((start, bucket, exchange, held, kept))

    started.sort(key=lambda each: each[0])
    for index, (_, bucket, exchange, held, _) in enumerate(started):
        # A bucket has the next one's compute in which to arrive. Then its memory is reused.
        place = bucket.deadline
        if index + 1 < len(started):
            place = min(place, started[index + 1][0].next)
        call(place, "advance", exchange.advance, leases=held)
    # Results that are due together are all under way before the first is waited for.
    for index, (_, bucket, exchange, _, kept) in enumerate(started):
        results = [member.chain[-1] for member in bucket.members]
        place = bucket.deadline
        _, items = call(place, "finish", exchange.finish, (), results, leases=kept)
        for slot, (result, item) in enumerate(zip(results, items, strict=True)):
            item.meta["slot"] = index, slot
            if kept:
                item.meta["lives_in"] = kept[0]
            result.replace_all_uses_with(item)
    erase([node for gradient in gradients for node in gradient.chain])
    drop_dead_nodes(graph)
