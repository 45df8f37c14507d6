"""The records that an FX graph keeps for the sake of later edits."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.fx.graph import _Namespace


class _LazyNames:
    """Stands for a graph's names until an edit needs them."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_graph":
            raise AttributeError(name)
        if self._graph._graph_namespace is self:  # a caller may still hold this stand-in later
            names = self._graph._graph_namespace = _Namespace()
            for node in self._graph.nodes:
                names._used_names.add(node.name)
                names.associate_name_with_obj(node.name, node)
        return getattr(self._graph._graph_namespace, name)


def forget_erased_nodes(graph: fx.Graph) -> None:
    """Its names keep each node that it ever had, and its tables keep the room for them."""
    graph._graph_namespace = _LazyNames(graph)  # type: ignore[assignment]
    table = graph._find_nodes_lookup_table.table
    for key, nodes in table.items():
        table[key] = dict.fromkeys(list(nodes))
