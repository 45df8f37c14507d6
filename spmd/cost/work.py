"""Counts what a node does, on any hardware: kernel launches, bytes and floating-point operations.

A runtime call describes itself in `meta["elementwise"]`, or in `meta["terms"]` if it writes
gradients: for each argument, the op that computes it (None to copy it) and whether it is added.
Any other call is taken to copy its arguments, unless it communicates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd._torch.ops import OpOverload, is_kernel
from spmd._torch.shapes import traced_size
from spmd.cost.memory import is_alias, output_bytes
from spmd.ir import collectives
from spmd.ir.attention import attention, attention_backward
from spmd.ir.head import Head, head, head_values
from spmd.ir.nodes import tensors_in, transfer_of
from spmd.ir.routing import ROUTED
from spmd.partition.call import Call, elements

aten = torch.ops.aten

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_grouped_mm": 0}
_PRODUCTS |= {"grouped_mm": 0, "expert_mm": 0}
# These read no more of their inputs than they write.
_SPARSE_READS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
_SPARSE_READS |= {"zeros_like", "ones_like", "empty_like", "full_like"}


class Work(NamedTuple):
    launches: int = 0
    nbytes: int = 0  # read and written
    flops: int = 0
    dtype: str = "float32"


@dataclass(frozen=True)
class ElementwiseLoop:
    """A kernel over vectors of `numel` elements, and scalars. Uncompiled, it runs in chunks."""

    gm: fx.GraphModule
    vectors: tuple[torch.dtype, ...]
    scalars: tuple[torch.dtype, ...]
    numel: int
    chunk: int
    device: torch.device


def flops(node: fx.Node) -> int:
    """Those of matrix products, convolutions and attention. Other ops count as none."""
    call = Call(node)
    name, inputs = call.name, call.inputs
    if name == "expert_outer" or (name.endswith("grouped_mm") and len(call.input_shapes[1]) == 2):
        return 2 * elements(inputs[0]) * _size(inputs[1], -1)  # each row is in one group's sum
    if name in _PRODUCTS:
        return 2 * elements(call.outputs[0]) * _size(inputs[_PRODUCTS[name]], -1)
    if call.op is head:
        return 2 * Head._make(node.args).products * elements(call["x"]) * _size(call["weight"], 0)
    if name == "addbmm":
        return 2 * elements(inputs[1]) * _size(inputs[2], -1)
    if name in ("convolution", "convolution_backward"):
        weight, is_forward = call["weight"], name == "convolution"
        result = call.outputs[0] if is_forward else inputs[0]
        swept = call["input"] if call["transposed"] else result
        count = 1 if is_forward else sum(call["output_mask"][:2])
        return count * 2 * elements(swept) * elements(weight) // _size(weight, 0)
    if name.startswith("_scaled_dot_product"):
        count = (5 if name.endswith("backward") else 2) * (1 if call.get("is_causal") else 2)
        return count * elements(call["query"]) * _size(call["key"], -2)
    if call.op in (attention, attention_backward):
        count = (4 if call.op is attention else 10) * elements(call["query"])
        return int(count * _keys_seen(call))
    return 0


def _keys_seen(call: Call) -> float:
    """By the average query."""
    queries, keys = _size(call["query"], -2), _size(call["key"], -2)
    start = 0 if call["start"] is None else traced_size(call["start"]) or 0

    def before(reach: int) -> float:
        """How many keys lie before the one that is so far from the query."""
        ends = (start + reach, start + reach + queries)
        low, high = (min(max(n, 0), keys) ** 2 / 2 + max(n - keys, 0) * keys for n in ends)
        return (high - low) / queries

    left, right = call["left"], call["right"]
    return max(
        (keys if right is None else before(right)) - (0 if left is None else before(-left)), 0
    )


def _size(value: Any, dim: int) -> int:
    return traced_size(value.shape[dim]) or 1


def mark_costly(graph: fx.Graph) -> None:
    """Sets `meta["costly"]` on the ops that are not worth running on several stages."""
    work = {node: flops(node) for node in graph.nodes if node.op == "call_function"}
    total = sum(work.values())
    for node, each in work.items():
        if each > total / 100:
            node.meta["costly"] = True


def work_of(node: fx.Node, fused: bool, is_cached: bool) -> Work:
    """Leaves out a call's `products`. `is_cached` says that a loop's chunks stay in a cache."""
    if loop := node.meta.get("elementwise"):
        ops = [each.target for each in loop.gm.graph.nodes if each.op == "call_function"]
        passes = len(loop.vectors) + ops.count(aten.copy_.default)
        passes += 0 if fused or is_cached else 3 * len(ops)  # two operands and a result
        return Work(len(node.all_input_nodes), passes * loop.numel * loop.vectors[0].itemsize)
    if "runtime" in node.meta:
        sizes = list(filter(None, _copied_bytes(node)))
        return Work(len(sizes), sum(sizes))
    op = node.target
    if op is head:
        return _head_work(node)
    if not isinstance(op, OpOverload) or collectives.is_functional(op):
        return Work()
    if op.namespace == "spmd" and not is_kernel(op) and op not in ROUTED:
        return Work()
    if is_alias(node) and op is not aten.copy_.default:
        return Work()
    read = [] if op.overloadpacket.__name__ in _SPARSE_READS else node.all_input_nodes
    nbytes, count = sum(map(output_bytes, [node, *read])), flops(node)
    first = next(tensors_in([each.meta.get("val") for each in read])) if count else None
    return Work(1, nbytes, count, str(getattr(first, "dtype", "")).removeprefix("torch."))


def _head_work(node: fx.Node) -> Work:
    """Each product, and the softmax between them, passes over the logits. No row is left out."""
    h = head_values(node)
    logits = _size(h.x, 0) * _size(h.weight, 0) * h.x.itemsize
    nbytes = sum(map(output_bytes, [node, *node.all_input_nodes])) + (h.products + 2) * logits
    return Work(h.products + 1, nbytes, flops(node), str(h.x.dtype).removeprefix("torch."))


def _terms(node: fx.Node) -> Iterator[tuple[Any, bool, Any]]:
    """Each argument of a call, with its op and whether it is added."""
    terms = node.meta.get("terms", [(None, False)] * len(node.args))
    return ((op, adds, args) for (op, adds), args in zip(terms, node.args, strict=True))


def _copied_bytes(node: fx.Node) -> Iterator[int]:
    if collectives.communicates(node) or transfer_of(node) is not None:
        return
    reused = {user.meta.get("reuses") for user in node.users}  # only a few rows of it are touched
    for index, (op, adds, args) in enumerate(_terms(node)):
        if index not in reused and op is not aten.mm.default:
            given = args if isinstance(args, Sequence) else [args]
            yield 2 * sum(output_bytes(each) for each in given if isinstance(each, fx.Node))
        if op is aten.embedding_dense_backward.default and not adds:  # the table is zeroed
            yield args[2] * args[0].meta["val"].shape[-1] * args[0].meta["val"].itemsize


def products(node: fx.Node) -> Iterator[fx.Node]:
    """The matrix products that a call computes straight into buckets or totals, as nodes."""
    for op, adds, args in _terms(node) if "terms" in node.meta else ():
        if op is aten.mm.default:
            left, right = (each.meta["val"] for each in args)
            graph, result = fx.Graph(), left.new_empty(left.shape[0], right.shape[1])
            values = [result, left, right] if adds else [left, right]
            operands = tuple(graph.placeholder("operand") for _ in values)
            product = graph.call_function(aten.addmm.default if adds else op, operands)
            for each, value in zip((*operands, product), (*values, result), strict=True):
                each.meta["val"] = value
            yield product
