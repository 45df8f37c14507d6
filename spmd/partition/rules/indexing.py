"""Rules for ops that read or write elements chosen by a tensor."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx

from spmd.ir.extents import Extent, product, shape_of
from spmd.partition.call import Call
from spmd.partition.rule import ENTRIES, Builder, Factors, Lookup, Rule, rule
from spmd.partition.rules.shapes import dims_of, except_for

_KEEP_ELEMENTS = ("unsqueeze", "squeeze", "reshape", "view", "slice", "expand", "alias", "_to_copy")


def _counts_to(index: fx.Node, size: Extent) -> bool:
    """Whether the index is `arange(size)` along one dimension, as in `x[arange(len(x)), i]`."""
    call = Call(index)
    while size in call.output_shapes[0] and product(call.output_shapes[0]) == size:
        if call.outputs[0] is None or call.outputs[0].dtype not in (torch.int32, torch.int64):
            return False
        if call.name not in _KEEP_ELEMENTS:
            starts_at_0 = call.arguments.get("start", 0) == 0
            return call.name == "arange" and starts_at_0 and call.arguments.get("step", 1) == 1
        call = Call(call.operands[0])
    return False


def _advanced(
    call: Call, split_indices: bool
) -> tuple[Factors, list[Factors], Factors, dict[int, int]]:
    """The factors of `x`, of each index and of `x[indices]`, and the indices that only count."""
    shape, indices = call.input_shapes[0], call.arguments["indices"]
    shapes = {d: call.input_shapes[d + 1] for d, index in enumerate(indices) if index is not None}
    source: list[Hashable | None] = [*except_for(shapes, len(shape))]
    positions = {}
    for dim, each in shapes.items():
        if shape[dim] != 1 and _counts_to(indices[dim], shape[dim]):
            counted = each.index(shape[dim])
            if counted - len(each) not in source:
                source[dim], positions[dim + 1] = counted - len(each), counted
    ndim = max(map(len, shapes.values()))
    picked = [f if split_indices or f in source else None for f in range(-ndim, 0)]
    kept = [dim for dim in range(len(shape)) if dim not in shapes]
    first = min(shapes) if max(shapes) - min(shapes) < len(shapes) else 0
    each_index: list[Factors] = [
        picked[ndim - len(shapes.get(d, ())) :] for d in range(len(indices))
    ]
    return source, each_index, [*kept[:first], *picked, *kept[first:]], positions


def _has_mask(call: Call) -> bool:
    return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in call["indices"])


def _index(call: Call) -> Rule | None:
    if _has_mask(call):
        return None
    source, indices, result, positions = _advanced(call, True)
    return Rule([source, *indices], [result], (0,), moves=True, positions=positions)


def _index_put(call: Call) -> Rule | None:
    values, last = call.input_shapes[-1], len(call.inputs) - 1
    if _has_mask(call):
        *skipped, mask = call["indices"]
        if product(values) != 1 or any(index is not None for index in skipped):
            return None
        factors = range(len(call.input_shapes[0]))
        masked = range(len(skipped), len(skipped) + mask.ndim)
        return Rule([factors, *[()] * len(skipped), masked, ()], [factors])
    source, indices, result, positions = _advanced(call, call["accumulate"])
    # Values are broadcast, and may have extra leading dimensions of length 1.
    spread = [*[None] * len(values), *result][len(result) :]
    inputs = [source, *indices, spread]
    return Rule(inputs, [source], ((0, last),), addends=(0,), positions=positions)


def _lined_up(call: Call, dim: set[int]) -> list[Hashable | None]:
    """Factors for the dimensions, `dim` aside, along which all tensors have one length."""
    tensors = [shape_of(value) for value in call.inputs if value is not None]
    sizes = enumerate(zip(*tensors, strict=False))
    return [d if d not in dim and len(set(each)) == 1 else None for d, each in sizes]


def _gather(call: Call) -> Rule:
    dim = dims_of(call["dim"], len(call.input_shapes[0]))
    source = _lined_up(call, dim)
    index = ["i" if d in dim else factor for d, factor in enumerate(source)]
    return Rule([_pointed_into(source, dim), index], [index], (0,), moves=True, lookup=Lookup(1))


def _pointed_into(factors: Factors, dim: set[int]) -> Factors:
    return [ENTRIES if d in dim else factor for d, factor in enumerate(factors)]


def _scatter(call: Call) -> Rule:
    dim = dims_of(call["dim"], len(call.input_shapes[0]))
    target = _lined_up(call, dim)
    if call.name == "scatter_add":
        fits = call.input_shapes[1] == call.input_shapes[2]
        index = ["i" if d in dim and fits else factor for d, factor in enumerate(target)]
        whole = _pointed_into(target, dim) if fits else target
        return Rule([whole, index, index], [whole], ((0, 2),), addends=(0,), lookup=Lookup(1, 2))
    is_linear = len(call.inputs) == 3 and "reduce" not in call.arguments
    return Rule([target] * len(call.inputs), [target], ((0, 2),) if is_linear else ())


def _by_slices(call: Call) -> Rule | None:
    ndim = len(call.input_shapes[0])
    if ndim == 0:
        return None
    dim = dims_of(call["dim"], ndim)
    whole = except_for(dim, ndim)
    slices = ["i" if factor is None else factor for factor in whole]
    if call.name == "index_select":
        return Rule([whole, ["i"]], [slices], (0,), moves=True)
    if call.name == "index_add":
        return Rule([whole, ["i"], slices], [whole], ((0, 2),), addends=(0,))
    if call.name == "index_copy":
        return Rule([whole, (), whole], [whole], ((0, 2),))
    return Rule([whole, (), ()][: len(call.inputs)], [whole])


def _embedding(call: Call) -> Rule:
    rows = range(len(call.input_shapes[1]))
    return Rule([[ENTRIES, "e"], rows], [[*rows, "e"]], (0,), lookup=Lookup(1))


def _embedding_backward(call: Call) -> Rule | None:
    if call["scale_grad_by_freq"]:  # it counts each index over the whole batch
        features = [*[None] * len(call.input_shapes[1]), "e"]
        return Rule([features, ()], [[None, "e"]], (0,))
    rows = range(len(call.input_shapes[1]))
    return Rule([[*rows, "e"], rows], [[ENTRIES, "e"]], (0,), lookup=Lookup(1, 0))


def _search(call: Call) -> Rule | None:
    """Looks each element of one tensor up in the whole of another."""
    return rule("...,*->...")(call) if len(call.inputs) == 2 else None


def _search_sorted(call: Call) -> Rule | None:
    """One sorted sequence serves all the values, or each row of values has its own."""
    if len(call.inputs) < 3:  # of a number
        return None
    is_shared = len(call.input_shapes[0]) == 1
    return rule("_,...,_->..." if is_shared else "..._,...k,..._->...k")(call)


RULES: dict[str, Builder] = {
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], _index_put),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], _scatter),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_fill"], _by_slices),
    **dict.fromkeys(["bucketize", "isin"], _search),
    "searchsorted": _search_sorted,
    "gather": _gather,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "multinomial": rule("..._->..._"),
}
