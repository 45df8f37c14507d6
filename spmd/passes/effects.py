"""Works out which nodes a pass may move, merge or drop.

A captured graph is functional, but users' transformations may add in-place ops and calls to any
Python function. Such a call may change or keep whatever it is given, so those values are
*volatile*, and every node that touches one stays as it is.
"""

from __future__ import annotations

import operator
from collections import defaultdict

import torch
from torch import fx

from spmd import collectives, ir
from spmd._torch.distributed import FUNCTIONAL_NAMESPACE, POINT_TO_POINT
from spmd._torch.nodes import OpOverload, is_view, mutates, returns_nothing

_PURE_NAMESPACES = {"aten", "prims", "spmd"}
_SIZES = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)


def is_runtime_call(node: fx.Node) -> bool:
    """Whether a pass added this call. It stays in place, and does nothing unforeseen."""
    return "runtime" in node.meta


def is_collective(node: fx.Node) -> bool:
    """Whether the node is a functional collective, or the wait for one."""
    op = node.target
    return isinstance(op, OpOverload) and (
        op in collectives.COLLECTIVES or op.namespace == FUNCTIONAL_NAMESPACE
    )


def _is_size(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None)
    return module in ("_operator", "math", "torch") and isinstance(node.meta.get("val"), _SIZES)


def _is_opaque(node: fx.Node) -> bool:
    if not node.op.startswith("call") or is_runtime_call(node):
        return False
    if isinstance(node.target, OpOverload):
        return mutates(node.target)
    return node.target is not operator.getitem and not _is_size(node)


def _is_pure(node: fx.Node) -> bool:
    if node.op != "call_function" or _is_opaque(node):
        return False
    op = node.target
    if not isinstance(op, OpOverload):
        return True
    if is_collective(node):
        return op.name() not in POINT_TO_POINT
    return op.namespace in _PURE_NAMESPACES and not returns_nothing(op) and not _draws(node)


def _draws(node: fx.Node) -> bool:
    assert isinstance(node.target, OpOverload)
    return torch.Tag.nondeterministic_seeded in node.target.tags


class Effects:
    """The aliases and side effects in a graph, as it stood when this was made."""

    def __init__(self, graph: fx.Graph) -> None:
        self._roots: dict[fx.Node, frozenset[fx.Node]] = {}
        self._readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            for root in {root for arg in node.all_input_nodes for root in self.roots(arg)}:
                self._readers[root].append(node)
            self.roots(node)
        self.write_backs = [node for node in graph.nodes if self._is_write_back(node)]
        plain = set(self.write_backs)
        self._volatile = {
            root
            for node in graph.nodes
            if _is_opaque(node) and node not in plain
            for each in (node, *node.all_input_nodes)
            for root in self.roots(each)
        }
        self.write_backs = [node for node in self.write_backs if not self.touches_volatile(node)]

    def roots(self, node: fx.Node) -> frozenset[fx.Node]:
        """The nodes whose memory this node's value may share."""
        if node not in self._roots:
            self._roots[node] = self._find_roots(node)
        return self._roots[node]

    def _find_roots(self, node: fx.Node) -> frozenset[fx.Node]:
        inputs = node.all_input_nodes
        if isinstance(node.meta.get("val"), _SIZES):
            return frozenset()
        if ir.is_write(node) or is_view(node.target) or node.target is collectives.wait:
            return self.roots(inputs[0])
        if node.target is operator.getitem and inputs:
            source = inputs[0]
            if is_view(source.target) or _is_opaque(source) or source.target is operator.getitem:
                return self.roots(source)
        if _is_opaque(node):
            return frozenset([node]).union(*map(self.roots, inputs))
        return frozenset([node])

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that take this value or an alias of it."""
        return [reader for root in self.roots(node) for reader in self._readers[root]]

    def is_returned(self, node: fx.Node) -> bool:
        return any(reader.op == "output" for reader in self.readers(node))

    def _is_write_back(self, node: fx.Node) -> bool:
        """Whether the node stores into an input that nothing reads afterwards."""
        if not ir.is_write(node) or node.users:
            return False
        return all(root.op == "placeholder" for root in self.roots(node)) and not any(
            reader > node and reader.op != "output" and not is_runtime_call(reader)
            for reader in self.readers(node)
        )

    def touches_volatile(self, node: fx.Node) -> bool:
        return bool(self._volatile) and any(
            not self._volatile.isdisjoint(self.roots(each))
            for each in (node, *node.all_input_nodes)
        )

    def is_free(self, node: fx.Node) -> bool:
        """Whether the node gives the same value wherever it runs before the write-backs."""
        return _is_pure(node) and not self.touches_volatile(node)


def move_write_backs_last(graph: fx.Graph, effects: Effects) -> fx.Node:
    """Put the write-backs after all compute. Gives the first node that is no longer compute."""
    end = next(node for node in graph.nodes if node.op == "output" or "after_writes" in node.meta)
    for write in effects.write_backs:
        end.prepend(write)
    return effects.write_backs[0] if effects.write_backs else end


def drop_dead_nodes(graph: fx.Graph) -> None:
    """Erase pure nodes that nothing uses. Collectives stay: other ranks may use theirs."""
    for node in reversed(graph.nodes):
        if not node.users and _is_pure(node) and not is_collective(node):
            graph.erase_node(node)
