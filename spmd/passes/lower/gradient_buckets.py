"""Reduces gradients in buckets, while the backward pass goes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import fx

from spmd.ir import collectives
from spmd.ir.blocks import block, span_ends, span_numbers
from spmd.ir.collectives import BucketedCollective, advance, fill, start
from spmd.ir.effects import Effects, drop_dead_nodes, is_collective
from spmd.ir.nodes import (
    calls_of,
    dtype_and_device,
    erase,
    even_bytes,
    finished,
    insert_finish,
    insert_lowered,
    nbytes,
    only_user,
    phase,
    static_value,
)
from spmd.ir.rewriting import emitter, move_dim_first
from spmd.passes.context import Context
from spmd.passes.lower.gradient_terms import DIRECT_BYTES, Term, split_terms

_HELD_BYTES = 2**21
_FRAGMENTING_BYTES = 2**26


@dataclass
class _Gradient:
    """A chain of collectives, one for each mesh dimension, on one gradient."""

    chain: list[fx.Node]  # with their waits
    groups: list[str]
    rows: tuple[int, ...] = ()  # of each rank, if it is scattered
    terms: list[Term] = field(default_factory=list)

    @property
    def source(self) -> fx.Node:
        return self.chain[0].all_input_nodes[0]

    @property
    def nbytes(self) -> int:
        return even_bytes(self.chain[0])


@dataclass
class _Bucket:
    members: list[_Gradient]
    deadline: fx.Node  # its first collective in the old graph, where results must be ready
    nbytes: int = 0
    cut_short: bool = False  # it filled up within a span


def _is_sum(node: fx.Node, effects: Effects) -> bool:
    if node.target is not collectives.all_reduce or node.meta.get("purpose") != "gradient":
        return False
    return node.args[1:2] == ("sum",) and finished(node) is not None and effects.is_free(node)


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
            gradient = _Gradient([node, *node.users], [args[2]])
        elif is_gradient_scatter(node) and args[1] == 0 and effects.is_free(node):
            gradient = _Gradient([node], [args[4]], tuple(args[2]))
        else:
            continue
        while (then := only_user(gradient.chain[-1])) and _is_sum(then, effects):
            gradient.chain += [then, *then.users]
            gradient.groups.append(str(then.args[2]))
        taken.update(gradient.chain)
        found.append(gradient)
    return found


def scatter_by_rows(gm: fx.GraphModule, context: Context) -> None:
    """Makes each gradient's first scatter one of rows, which is all that a bucket can take."""
    scatters = list(filter(is_gradient_scatter, calls_of(gm.graph, collectives.reduce_scatter)))
    for node in [each for each in scatters if not is_gradient_scatter(each.all_input_nodes[0])]:
        whole, dim = cast(tuple[fx.Node, int], node.args[:2])
        if dim and static_value(whole) is not None:
            rows = emitter(node)(torch.ops.aten.permute.default, whole, move_dim_first(node, dim))
            node.args = rows, 0, *node.args[2:]


def is_gradient_scatter(node: fx.Node) -> bool:
    return node.target is collectives.reduce_scatter and node.meta.get("purpose") == "gradient"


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
    """Note in `meta["ready"]` the span in which each gradient becomes whole.

    This runs before the compute passes, whose choices may follow a rank's own batch shapes.
    """
    effects = Effects(gm.graph)
    gradients = _find(gm.graph, effects)
    for gradient in gradients:
        _lift(gradient.source, effects)
    number = span_numbers(gm.graph)
    for gradient in gradients:
        nodes = _computed(split_terms(gradient.source, effects, context.target))
        gradient.chain[0].meta["ready"] = max((number[node] for node in nodes), default=0)


def _group(gradients: list[_Gradient], context: Context, sharded_model: bool) -> list[_Bucket]:
    total = sum(gradient.nbytes for gradient in gradients)
    # Each bucket makes the ranks wait for each other, which is worth it only where memory is short.
    has_budget = context.memory_budget is not None
    least = 2**20 if sharded_model or has_budget else 8 * 2**20
    transport = context.transport(gradients[0].groups[0], gradients[0].source.meta["val"].device)
    chosen = context.choices.bucket_bytes or context.bucket_bytes
    enough = chosen or transport.bucket_bytes(total, least, has_budget)

    def ready(gradient: _Gradient) -> int:
        return int(gradient.chain[0].meta.get("ready", 0))

    buckets: list[_Bucket] = []
    filling: dict[Any, _Bucket] = {}
    # Within a span, later parameters tend to get their gradients first.
    for gradient in sorted(reversed(gradients), key=ready):
        first = gradient.chain[0]
        kind = first.target, tuple(gradient.groups), dtype_and_device(gradient.source)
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
        bucket.nbytes += gradient.nbytes
    for bucket in buckets:
        # Alike tensors lie together, so that the update treats them as one.
        bucket.members.sort(key=lambda gradient: gradient.nbytes)
    return buckets


def _is_urgent(term: Term) -> bool:
    """Whether to write the term at the end of its span, and not with the rest of its bucket.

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
    read = {root for n in graph.nodes if phase(n) == "backward" for root in effects.sources(n)}
    saved = [
        n for n in read if phase(n) == "forward" and n.op != "placeholder" and not is_collective(n)
    ]
    is_static = all(static_value(node) is not None for node in saved)
    return is_static and 4 * sum(map(nbytes, saved)) < shards


def _collective(bucket: _Bucket, context: Context) -> BucketedCollective:
    (group, *then), like = bucket.members[0].groups, bucket.members[0].source.meta["val"]
    shapes = [tuple(each.source.meta["val"].shape) for each in bucket.members]
    rows = tuple(each.rows for each in bucket.members if each.rows)
    kind: Any = "reduce_scatter" if rows else "all_reduce"
    collective = BucketedCollective(
        kind, "gradient", group, like.dtype, like.device, shapes, rows, then=tuple(then)
    )
    return context.transport(group, like.device).with_buffers(collective)


def bucket_gradients(gm: fx.GraphModule, context: Context) -> None:
    """Replace the gradients' collectives with a few that start at the ends of blocks."""
    graph = gm.graph
    effects = Effects(graph)
    gradients = _find(graph, effects)
    for gradient in gradients:
        gradient.terms = split_terms(gradient.source, effects, context.target)
    ends = span_ends(graph)
    sharded_model = any(node.meta.get("purpose") == "parameter" for node in graph.nodes)
    lasting_shards = not sharded_model or (
        context.memory_budget is None  # or recomputing more could raise the peak
        and _keeps_shards(graph, gradients, effects)
    )
    buckets = _group(gradients, context, sharded_model) if gradients else []
    plans = [(bucket, _fills(bucket, ends)) for bucket in buckets]
    started = []
    for bucket, fills in plans:
        collective = _collective(bucket, context)
        assert collective.result is not None and collective.scratch is not None
        if collective.rows:  # allocating shards late leaves their memory to the activations
            collective.result.in_arena = lasting_shards
        elif bucket is buckets[-1] and context.memory_budget is None:
            collective.scratch.in_arena = False  # it takes memory that the activations have left
        offsets = collective.offsets
        for place, terms in fills.items():
            layout = [(offsets[slot], t.shape, t.strides, t.op, add) for slot, add, t in terms]
            args = (tuple(term.args) for _, _, term in terms)
            node = insert_lowered(place, fill, *args, into=collective.source, layout=layout)
            node.meta["terms"] = [(term.op, add) for _, add, term in terms]
        node = insert_lowered(max(fills), start, [], collective=collective)
        node.meta["origins"] = [each.terms[-1].node.meta.get("origin") for each in bucket.members]
        node.meta["workspace"] = 0 if collective.scratch.in_arena else collective.scratch.nbytes
        started.append((node, bucket, collective))

    started.sort(key=lambda each: each[0])
    for index, (_, bucket, collective) in enumerate(started):
        # A bucket has the next one's compute in which to arrive. Then its memory is reused.
        following = [node.next for node, *_ in started[index + 1 : index + 2]]
        insert_lowered(min([bucket.deadline, *following]), advance, collective=collective)
    # Results that are due together are all under way before the first is waited for.
    for index, (_, bucket, collective) in enumerate(started):
        results = [member.chain[-1] for member in bucket.members]
        for slot, item in enumerate(insert_finish(bucket.deadline, collective, results)):
            item.meta["slot"] = index, slot
    erase([node for gradient in gradients for node in gradient.chain])
    drop_dead_nodes(graph)


def delay_waits(gm: fx.GraphModule, context: Context) -> None:
    """Give each reduce-scatter the compute of more buckets in which to arrive.

    One that has nothing to send ends at once, unless more were chosen, and so frees its memory.
    """
    later = context.choices.reductions_in_flight - 1
    found = {c: n for c, n in collectives.bucketed(gm.graph).items() if c.kind == "reduce_scatter"}
    waits = sorted(nodes[advance] for nodes in found.values())
    finishes = [nodes[collectives.finish] for nodes in found.values()]
    for index, wait in enumerate(waits if later else ()):
        places = waits[index + later : index + later + 1]
        min([*places, *(node for node in finishes if node > wait)]).prepend(wait)
    for collective, nodes in found.items():
        if not later and context.transport(collective.group, collective.device).shares_memory:
            nodes[start].append(nodes[advance])
