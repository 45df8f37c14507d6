"""Rules for ops that make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from spmd.ir.extents import Shape, extent
from spmd.ir.nodes import permutation
from spmd.partition.call import Call
from spmd.partition.rule import INTERLEAVED, Builder, Factors, Offset, Rule, rule
from spmd.partition.rules.elementwise import pointwise

aten = torch.ops.aten
_MOVES: dict[str, Any] = {"linear_in": (0,), "moves": True}


def dims_of(dims: Any, ndim: int) -> set[int]:
    """The dimensions meant by a `dim` argument. None and an empty list mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    return {dim % ndim for dim in dims} if ndim else set()


def except_for(dims: Collection[int], ndim: int) -> Factors:
    return [None if dim in dims else dim for dim in range(ndim)]


def without(dims: Collection[int], ndim: int) -> Factors:
    return [dim for dim in range(ndim) if dim not in dims]


def _same_rank(call: Call, dims: Collection[int], **options: Any) -> Rule:
    """Tensors of the first output's rank share all factors but `dims`, and the rest have none."""
    ndim = len(call.output_shapes[0])
    factors = except_for(dims, ndim)
    inputs = [factors if len(shape) == ndim else () for shape in call.input_shapes]
    return Rule(inputs, [factors] * len(call.outputs), **options)


def along(argument: str = "dim", **options: Any) -> Builder:
    """An op that works along the dimensions that `argument` names, and keeps the rank."""
    return lambda call: _same_rank(
        call, dims_of(call[argument], len(call.output_shapes[0])), **options
    )


def _factory(call: Call) -> Rule:
    outputs = [range(len(call.output_shapes[0]))]
    return Rule([()] * len(call.inputs), outputs, shape_argument="size")


def _reshape(call: Call) -> Rule | None:
    name = next((name for name in ("shape", "size") if name in call.arguments), None)
    if name is None:  # a view as another dtype
        return rule("..._->..._")(call)
    return Rule([()], [()], reshapes=True, shape_argument=name, **_MOVES)


def _squeeze(call: Call) -> Rule:
    shape = call.input_shapes[0]
    named = () if call.get("dim") == [] else dims_of(call.get("dim"), len(shape))
    dims = sorted(dim for dim in named if shape[dim] == 1)
    # A shard may have length 1 where the whole tensor does not.
    return Rule(
        [range(len(shape))],
        [without(dims, len(shape))],
        local_op=aten.squeeze.dims,
        local_arguments=lambda shapes: {"dim": dims},
        **_MOVES,
    )


def _stack(call: Call) -> Rule:
    ndim = len(call.output_shapes[0])
    dims, count = dims_of(call["dim"], ndim), len(call.inputs)
    linear_in = (tuple(range(count)),)
    return Rule([without(dims, ndim)] * count, [except_for(dims, ndim)], linear_in, moves=True)


def _select(call: Call) -> Rule:
    ndim = len(call.input_shapes[0])
    dims = dims_of(call["dim"], ndim)
    return Rule([except_for(dims, ndim)], [without(dims, ndim)] * len(call.outputs), **_MOVES)


def _unselect(call: Call) -> Rule:
    ndim = len(call.output_shapes[0])
    dims = dims_of(call["dim"], ndim)
    piece, whole = without(dims, ndim), except_for(dims, ndim)
    if call.name == "select_scatter":
        return Rule([whole, piece], [whole], ((0, 1),))
    return Rule([piece], [whole], (0,), shape_argument="input_sizes")


def _permute(call: Call) -> Rule:
    return Rule([range(len(call.input_shapes[0]))], [permutation(call.node)], **_MOVES)


def _resized(**options: Any) -> Builder:
    """An op that acts only on the dimensions whose lengths it changes."""

    def build(call: Call) -> Rule:
        shapes = zip(*call.input_shapes, *call.output_shapes, strict=True)
        return _same_rank(
            call, [d for d, sizes in enumerate(shapes) if len(set(sizes)) > 1], **options
        )

    return build


def _slice(**options: Any) -> Builder:
    resized = _resized(**options)

    def build(call: Call) -> Rule | None:
        built, shapes = resized(call), (call.input_shapes[0], call.output_shapes[0])
        whole, piece = shapes if call.name == "slice" else shapes[::-1]
        dim, start, step = call["dim"] % len(whole), call["start"], call["step"]
        start = 0 if start is None else start
        is_fixed = all(type(each) is int for each in (start, step, whole[dim], piece[dim]))
        if built is None or not is_fixed or piece[dim] in (0, whole[dim]):
            return built
        if 0 <= start < step and piece[dim] * step == whole[dim]:
            factors = [INTERLEAVED if d == dim else d for d in range(len(whole))]
            return replace(built, inputs=[factors], outputs=[factors])
        if step != 1:
            return built
        first = range(whole[dim])[start:].start

        def bounds(local: list[Shape]) -> dict[str, Any]:
            mine, of = local[0][dim], shapes[0][dim]
            return {"start": first * mine // of, "end": (first + piece[dim]) * mine // of}

        return replace(built, offset=Offset(dim, first), local_arguments=bounds)

    return build


def _cat(call: Call) -> Rule:
    dims = dims_of(call["dim"], len(call.output_shapes[0]))
    linear_in = (tuple(range(len(call.inputs))),)
    return _same_rank(call, dims, linear_in=linear_in, moves=True, offset=Offset(*dims))


def _pad(call: Call) -> Rule:
    ndim, pads = len(call.input_shapes[0]), call["pad"]
    padded = {ndim - 1 - i // 2 for i, pad in enumerate(pads) if extent(pad) != 0}
    return _same_rank(call, padded, linear_in=(0,) if call.arguments["value"] == 0 else ())


def _repeat(call: Call) -> Rule:
    repeats = call["repeats"]
    factors = [dim if extent(count) == 1 else None for dim, count in enumerate(repeats)]
    return Rule([factors[len(factors) - len(call.input_shapes[0]) :]], [factors], **_MOVES)


def _unfold(call: Call) -> Rule | None:
    backward = call.name.endswith("backward")
    ndim = len((call.output_shapes if backward else call.input_shapes)[0])
    if ndim == 0:
        return None
    whole = except_for(dims_of(call["dim" if backward else "dimension"], ndim), ndim)
    if backward:
        return Rule([[*whole, None]], [whole], (0,), shape_argument="input_sizes")
    return Rule([whole], [[*whole, None]], **_MOVES)


def _diagonal(call: Call) -> Rule:
    backward = call.name.endswith("backward")
    ndim = len((call.output_shapes if backward else call.input_shapes)[0])
    dims = dims_of([call["dim1"], call["dim2"]], ndim)
    whole, diagonal = except_for(dims, ndim), [*without(dims, ndim), None]
    if backward:
        return Rule([diagonal], [whole], (0,), shape_argument="input_sizes")
    return Rule([whole], [diagonal], **_MOVES)


# These read only the type and device of their operand.
NEW = frozenset(["new_empty", "new_zeros", "new_ones", "new_full"])

RULES: dict[str, Builder] = {
    **dict.fromkeys(["empty", "zeros", "ones", "full", "rand", "randn", "randint"], _factory),
    **dict.fromkeys(sorted(NEW), _factory),
    **dict.fromkeys(["reshape", "view"], _reshape),
    **dict.fromkeys(["permute", "transpose", "t"], _permute),
    **dict.fromkeys(["unsqueeze", "stack"], _stack),
    **dict.fromkeys(["select", "unbind"], _select),
    **dict.fromkeys(["select_backward", "select_scatter"], _unselect),
    **dict.fromkeys(["split", "split_with_sizes", "unsafe_split"], along(**_MOVES)),
    **dict.fromkeys(["flip", "roll"], along("dims", **_MOVES)),
    **dict.fromkeys(["tril", "triu"], rule("...__->...__", linear_in=(0,))),
    **dict.fromkeys(["unfold", "unfold_backward"], _unfold),
    **dict.fromkeys(["diagonal", "diagonal_backward"], _diagonal),
    "expand": pointwise(**_MOVES),
    "squeeze": _squeeze,
    "slice": _slice(**_MOVES),
    "slice_backward": _slice(linear_in=(0,), shape_argument="input_sizes"),
    "slice_scatter": _resized(linear_in=((0, 1),)),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "repeat": _repeat,
}
