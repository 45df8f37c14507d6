"""Helpers for people who rewrite the graph."""

from __future__ import annotations

from torch import fx

__all__ = ["get_output_node"]


def get_output_node(graph: fx.Graph) -> fx.Node:
    """The graph's output node."""
    for node in graph.find_nodes(op="output"):
        return node
    raise ValueError("The graph has no output node. Add one with graph.output(...).")
