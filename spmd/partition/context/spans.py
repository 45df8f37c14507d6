"""Slices, pads and joins along a shared sequence, such as the shift between logits and labels.

Each of the op's tensors is a span of the longest one, and a rank holds what falls in its share of
that. So no token has to move.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from spmd.ir.extents import Extent, extent, total
from spmd.partition.call import Call
from spmd.partition.context.tokens import even_shard, is_at_least
from spmd.partition.placement import REPLICATE, Placement, Shard
from spmd.partition.rule import Choice

SPANNING = frozenset(["slice", "slice_backward", "slice_scatter", "constant_pad_nd", "cat"])


def starts_of(call: Call, dim: int) -> dict[int, Extent] | None:
    """Where each tensor starts along `dim`, by its place among the operands and then the result.

    None unless the op cuts or joins along that dimension.
    """
    if call.name not in SPANNING:
        return None
    shapes, like = (*call.input_shapes, *call.output_shapes), call.outputs[0]
    assert like is not None
    if call.name == "constant_pad_nd":
        pads = [extent(each) for each in call["pad"][2 * (like.ndim - 1 - dim) :][:2]]
        return {0: pads[0], 1: 0} if any(each != 0 for each in pads) else None
    if call["dim"] % like.ndim != dim:
        return None
    if call.name == "cat":  # which skips an empty vector, whatever the others' shapes
        parts = [i for i, shape in enumerate(call.input_shapes) if len(shape) == like.ndim]
        starts = {i: total(shapes[each][dim] for each in parts if each < i) for i in parts}
        return starts | {len(call.inputs): 0}
    piece = int(call.name != "slice_backward")
    whole = shapes[1 - piece][dim]
    if extent(call["step"]) != 1 or shapes[piece][dim] in (0, whole):
        return None
    start = 0 if call["start"] is None else extent(call["start"])
    if not is_at_least(start, 0, like):
        start = total([start, whole]) if is_at_least(whole, -start, like) else 0
    return dict.fromkeys(range(len(shapes)), 0) | {piece: start}


def span_choice(call: Call, place: int, shard: Shard) -> Choice | None:
    """How the op runs, given the shard that the tensor at that place has or should have."""
    if shard.blocks != 1 or (starts := starts_of(call, shard.dim)) is None:
        return None
    values: Any = (*call.inputs, *call.outputs)
    lengths = {i: extent(values[i].shape[shard.dim]) for i in starts}
    like, longest = values[-1], place
    for i, length in lengths.items():
        longest = longest if is_at_least(lengths[longest], length, like) else i
    shared = shard if longest == place else even_shard(values[longest], shard.dim, len(shard.sizes))
    if shared is None:
        return None
    borders = [total([starts[longest], end]) for end in itertools.accumulate(shared.sizes[:-1])]

    def placed(i: int) -> Placement:
        if i not in starts or i == longest:
            return shared if i == longest else REPLICATE
        ends = [total([border, -starts[i]]) for border in borders]
        ends = [end if is_at_least(end, 1, like) else 0 for end in ends]
        ends = [end if is_at_least(lengths[i], end + 1, like) else lengths[i] for end in ends]
        pairs = itertools.pairwise([0, *ends, lengths[i]])
        return replace(shared, sizes=tuple(total([end, -start]) for start, end in pairs))

    *inputs, output = map(placed, range(len(values)))
    return Choice(inputs, [output])


def span_arguments(call: Call, placements: list[Any], rank: int) -> dict[str, Any]:
    """The bounds within this rank's shards."""
    result = placements[-1]
    if call.name == "cat" or not isinstance(result, Shard):
        return {}
    if (starts := starts_of(call, result.dim)) is None:
        return {}
    source = int(call.name == "slice_scatter")
    given, made = placements[source].sizes[rank], result.sizes[rank]
    ours, theirs = (
        total([starts[i], *placements[i].sizes[:rank]]) for i in (source, len(placements) - 1)
    )
    before = total([ours, -theirs]) if 0 not in (given, made) else -given
    if call.name == "slice":
        return {"start": -before, "end": total([made, -before])}
    if call.name != "constant_pad_nd":
        return {"start": before, "end": total([before, given])}
    pads, at = list(call.arguments["pad"]), 2 * (len(call.output_shapes[0]) - 1 - result.dim)
    pads[at : at + 2] = before, total([made, -given, -before])
    return {"pad": pads}
