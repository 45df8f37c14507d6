"""A graph's copies, inputs, writes and markers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

from spmd.ir.meta import Input, Role


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """New nodes, each with a shallow copy of its `meta`."""
    copy = fx.Graph()
    nodes: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        nodes[node] = copy.node_copy(node, nodes.__getitem__)
    return copy


class Subgraph(NamedTuple):
    """Some nodes of a graph, as a graph of their own."""

    graph: fx.Graph
    inputs: list[fx.Node]  # nodes of the whole graph, as the outputs are
    outputs: list[fx.Node]


def extract(
    nodes: Iterable[fx.Node], inputs: Iterable[fx.Node], outputs: list[fx.Node]
) -> Subgraph:
    """Copies the nodes. The copy takes `inputs` first, and then whatever else the nodes read."""
    members, graph, copies = dict.fromkeys(nodes), fx.Graph(), {}
    read = [arg for node in members for arg in node.all_input_nodes]
    inputs = [node for node in dict.fromkeys([*inputs, *read, *outputs]) if node not in members]
    for node in inputs:
        copy = copies[node] = graph.placeholder(node.name)
        copy.target = copy.name
        copy.meta = {key: node.meta[key] for key in ("val", "input") if key in node.meta}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return Subgraph(graph, inputs, outputs)


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="placeholder", sort=True)


def inputs(graph: fx.Graph, *roles: Role) -> dict[fx.Node, Input]:
    """Those that have one of the roles, or all if none is given."""
    nodes = (node for node in placeholders(graph) if not roles or role_of(node) in roles)
    return {node: node.meta["input"] for node in nodes}


def role_of(node: fx.Node) -> Role | None:
    """None unless the node is an input."""
    return node.meta["input"].role if "input" in node.meta else None


def is_write(node: fx.Node) -> bool:
    """Whether the node stores a new value in an input."""
    return node.target is torch.ops.aten.copy_.default


def _marker(name: str) -> torch.library.CustomOpDef:
    def identity(value: torch.Tensor) -> torch.Tensor:
        return value.clone()

    op = torch.library.custom_op(f"spmd::{name}", identity, mutates_args=())
    op.register_fake(identity)
    return op


# Markers are identities on one device. The partitioner gives them their meaning, and removes them.
_MARKERS = _marker("read_grad"), _marker("sync_buffer")
read_grad = torch.ops.spmd.read_grad.default  # the step reads a `.grad`, so it must be whole here
sync_buffer = torch.ops.spmd.sync_buffer.default  # a forward pass starts, with rank 0's buffer


def is_marker(node: fx.Node) -> bool:
    return node.target in (read_grad, sync_buffer)
