"""Rewrites a graph's attention ops for the kernel that a target picks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd.backends.attention import Kernel, Saved
from spmd.ir.attention import Spec, attention_nodes, query_position, spec_of
from spmd.ir.rewriting import erase_unused, has_values, nodes_between, replace_results
from spmd.partition.decompose import record
from spmd.partition.emit import Emitter

aten = torch.ops.aten


def rewrite_attention(graph: fx.Graph, kernel: Kernel) -> None:
    """Replaces each attention op with the ops that `kernel` runs on fake tensors."""

    def run(args: Sequence[Any]) -> Sequence[Any]:
        spec, tensors = Spec(*args[-len(Spec._fields) :]), args[: -len(Spec._fields)]
        if len(tensors) == 3:
            return kernel(*tensors, spec, None)  # type: ignore[call-arg]
        return kernel(*tensors[1:4], spec, Saved(tensors[0], *tensors[4:]))  # type: ignore[call-arg]

    emitter = Emitter(graph)
    operands: dict[Any, Any] = {}
    for node in filter(has_values, attention_nodes(graph)):
        start, emitter.origin = node.prev, node.meta.get("origin", emitter.origin)
        with graph.inserting_before(node):
            results = record(emitter, run, node.args)
        made = nodes_between(start, node)
        for new in (each for each in made if each.target is node.target):
            new.meta = node.meta | new.meta
            if spec_of(new).kernel == "flash":  # widened copies are kept, in the originals' place
                at = query_position(node)
                key = node.args[at : at + 3], spec_of(node)
                for i, kept in enumerate(operands.setdefault(key, new.args[at : at + 3]), at):
                    new.update_arg(i, kept)
        _replace(node, results)
        for each in made:
            if not each.users and not isinstance(each.meta["val"], torch.SymInt):
                graph.erase_node(each)


def _replace(node: fx.Node, results: list[Any]) -> None:
    keep = spec_of(node).keep
    replace_results(node, results)
    if keep is not None and keep.target is aten.bernoulli.p and not keep.users:  # the kernel draws
        blank = keep.args[0]
        node.graph.erase_node(keep)
        erase_unused(blank)
