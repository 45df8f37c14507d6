"""Runs identical collectives once."""

from __future__ import annotations

from torch import fx

from spmd.collectives import COLLECTIVES


def dedup_collectives(gm: fx.GraphModule) -> None:
    seen: dict[str, fx.Node] = {}
    for node in list(gm.graph.nodes):
        if node.target in COLLECTIVES:
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                gm.graph.erase_node(node)
    gm.recompile()
