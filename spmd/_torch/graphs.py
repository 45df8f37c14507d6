"""FX graphs that are quick to build and to check. A step's has tens of thousands of nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import fx


@functools.lru_cache(maxsize=4096)
def _stem(target_name: str) -> str:
    """What FX calls the first node of a function of that name."""
    graph = fx.Graph()
    return graph._graph_namespace.create_name(graph._target_to_str(target_name), None)


class Graph(fx.Graph):
    """Adds nodes several times faster than FX does, which searches arguments and parses names."""

    def create_node(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> fx.Node:
        is_usual = op == "call_function" and type(args) is tuple and name is None
        if not is_usual or not isinstance(kwargs or {}, dict) or not hasattr(target, "__name__"):
            return super().create_node(op, target, args, kwargs, name, type_expr)
        name = stem = _stem(target.__name__)
        names = self._graph_namespace
        while name in names._used_names:
            count = names._base_count[stem] = names._base_count.get(stem, 0) + 1
            name = f"{stem}_{count}"
        return self._add(name, op, target, args, kwargs or {}, type_expr)

    def node_copy(
        self, node: fx.Node, arg_transform: Callable[[fx.Node], Any] = lambda x: x
    ) -> fx.Node:
        if node.name in self._graph_namespace._used_names:
            return super().node_copy(node, arg_transform)
        args, kwargs = fx.map_arg((node.args, node.kwargs), arg_transform)
        copy = self._add(node.name, node.op, node.target, args, kwargs, node.type)
        copy.meta.update(node.meta)
        return copy

    def _add(self, name: str, op: str, target: Any, args: Any, kwargs: Any, kind: Any) -> fx.Node:
        node = fx.Node(self, name, op, target, args, kwargs, kind)
        for hook in getattr(self._owning_module, "_create_node_hooks", None) or ():
            hook(node)
        self._graph_namespace._used_names.add(name)
        self._graph_namespace._obj_to_name[node] = name
        self._insert(node)
        self._find_nodes_lookup_table.insert(node)
        self._len += 1
        return node


def is_ordered(graph: fx.Graph) -> bool:
    """Whether each node takes only earlier nodes of the graph. `lint` takes ten times as long."""
    seen: set[fx.Node] = set()
    has_all, add = seen.issuperset, seen.add
    for node in graph.nodes:
        if not has_all(node._input_nodes):
            return False
        add(node)
    return True
