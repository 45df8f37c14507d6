"""Rewrites that let each stage do its share of the work without waiting."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir import collectives
from spmd.ir.extents import shape_of
from spmd.ir.nodes import argument, calls_of, group_by, insert_op, is_widening_cast, only_user
from spmd.pipelining.microbatches import combine

aten = torch.ops.aten
NORM = aten.linalg_vector_norm.default

_MOVES = {aten.t.default, aten.permute.default, aten.transpose.int, aten.reshape.default}
_MOVES |= {aten.clone.default}
_ENTRYWISE = {CAST, aten.pow.Tensor_Scalar, collectives.all_reduce, collectives.wait}


def _is_sum(node: Any) -> bool:
    is_combined = isinstance(node, fx.Node) and node.target is combine
    return is_combined and node.meta["combine"].kind in ("sum", "only") and len(node.users) == 1


def _takes_terms(node: fx.Node, turns: Mapping[fx.Node, int]) -> bool:
    """Whether the op gives the same if it runs on each microbatch's terms, and needs no message."""
    sums, val = node.all_input_nodes, node.meta.get("val")
    if not isinstance(val, torch.Tensor) or not val.ndim or not sums or not all(map(_is_sum, sums)):
        return False
    terms = [each.meta["val"] for each in sums]
    if node.target is CAST:
        return is_widening_cast(node) and val.is_floating_point() and terms[0].is_floating_point()
    if node.target is aten.add.Tensor:
        alike = len({(shape_of(each), each.dtype) for each in terms}) == 1
        return len(sums) == 2 and alike and turns[sums[0]] == turns[sums[1]]
    return node.target in _MOVES


def _scatters(graph: fx.Graph, owners: Collection[str]) -> set[fx.Node]:
    """Those gradients' reduce-scatters, with the way to a `reduce_dtype` and back."""
    found = set()
    for node in calls_of(graph, collectives.reduce_scatter):
        if node.meta.get("purpose") == "gradient" and node.meta.get("owner") in owners:
            found.add(node)
            if (term := node.all_input_nodes[0]).target is CAST:
                after = only_user(node)
                found |= {term, after} if after and after.target is aten.mul.Tensor else {term}
    return {node for node in found if len(node.all_input_nodes) == 1}


def merge_sums(graph: fx.Graph, turns: dict[fx.Node, int], scattered: Collection[str]) -> None:
    """Sums each gradient in its parameter's layout and dtype, with one total for all its uses.

    The `scattered` parameters' terms are reduced as soon as they are made, and summed as shards.
    """
    scatters = _scatters(graph, scattered)
    for node in list(graph.nodes):
        is_scatter = node in scatters and _is_sum(node.args[0])
        if is_scatter or (node.op == "call_function" and _takes_terms(node, turns)):
            first, *others = sums = node.all_input_nodes
            for each in sums:
                node.replace_input_with(each, each.all_input_nodes[0])
            node.replace_all_uses_with(first)
            if scatters:
                max(node.all_input_nodes).append(node)
            node.append(first)
            first.args, first.meta["val"] = (node,), node.meta["val"]
            node.meta.update(each=True, origin=first.meta["origin"])
            turns[node] = turns[first]
            for each in others:
                graph.erase_node(each)


def split_convolutions(graph: fx.Graph) -> None:
    """Computes a convolution's input gradient apart from those of its weight and bias."""
    for node in calls_of(graph, aten.convolution_backward.default):
        mask: Any = node.args[-1]
        if mask[0] and any(mask[1:]):
            with graph.inserting_after(node):
                rest = graph.node_copy(node)
            val = node.meta["val"]
            for each, kept in ((node, (True, False, False)), (rest, (False, *mask[1:]))):
                each.update_arg(len(each.args) - 1, list(kept))
                each.meta["val"] = tuple(v if k else None for v, k in zip(val, kept, strict=True))
            for item in [user for user in node.users if user.args[1]]:
                item.replace_input_with(node, rest)


def _path_to_norm(stack: fx.Node) -> list[fx.Node] | None:
    """The nodes from a stack of scalars to its norm, if those between work entry by entry."""
    path, node = [], only_user(stack)
    while node is not None and len(node.all_input_nodes) == 1:
        path.append(node)
        if node.target is NORM:
            order = argument(node, 1, "ord", 2)
            return path if order > 0 and not node.meta["val"].ndim else None
        node = only_user(node) if node.target in _ENTRYWISE else None
    return None


def split_norms(graph: fx.Graph, ranks: Mapping[fx.Node, int]) -> None:
    """Takes a norm of norms, as in clipping, on each rank first."""
    for stack in calls_of(graph, aten.stack.default):
        parts: Any = stack.args[0]
        groups = group_by(parts, ranks.get)
        if len(groups) < 2 or stack.meta["val"].ndim != 1 or not (path := _path_to_norm(stack)):
            continue
        total, norms = path[-1], []
        with graph.inserting_before(total):
            for members in groups.values():
                value: Any = members
                for node in (stack, *path):
                    copy = graph.node_copy(node)
                    copy.update_arg(0, value)
                    if node is not total:
                        copy.meta["val"] = node.meta["val"].new_empty(len(members))
                    value = copy
                norms.append(value)
            joined = insert_op(graph, aten.stack.default, (norms,), total)
            joined.meta["val"] = total.meta["val"].new_empty(len(norms))
        total.update_arg(0, joined)
        for node in reversed([stack, *path[:-1]]):
            graph.erase_node(node)
