"""Works out which nodes a pass may move, merge or drop.

A captured graph is functional, but users' transformations may add in-place ops and calls to any
Python function. Such a call may change or keep whatever it is given, so those values are
*volatile*, and every node that touches one stays as it is.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd import ir
from spmd._torch.distributed import POINT_TO_POINT
from spmd._torch.ops import OpOverload, is_view, mutates, returns_nothing
from spmd._torch.tracing import is_seeded
from spmd.ir import collectives

_PURE_NAMESPACES = {"aten", "prims", "spmd"}
_SIZES = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Op(NamedTuple):
    is_collective: bool
    mutates: bool
    aliases: bool  # its result may share its first argument's memory
    is_pure: bool


@functools.cache
def _facts(op: OpOverload) -> _Op:
    communicates = collectives.is_functional(op)
    if communicates:
        is_pure = op.name() not in POINT_TO_POINT
    else:
        is_pure = op.namespace in _PURE_NAMESPACES and not returns_nothing(op) and not is_seeded(op)
    aliases = is_view(op) or op is collectives.wait or op is torch.ops.aten.copy_.default
    return _Op(communicates, mutates(op), aliases, is_pure)


def is_collective(node: fx.Node) -> bool:
    """Whether the node is a functional collective, or the wait for one."""
    return isinstance(node.target, OpOverload) and _facts(node.target).is_collective


def _is_size(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None)
    return module in ("_operator", "math", "torch") and isinstance(node.meta.get("val"), _SIZES)


def _is_opaque(node: fx.Node) -> bool:
    if not node.op.startswith("call") or "runtime" in node.meta:
        return False
    if isinstance(node.target, OpOverload):
        return _facts(node.target).mutates
    return node.target is not operator.getitem and not _is_size(node)


def _is_pure(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        facts = _facts(node.target)
        is_users = "called_as" in node.meta  # what one rank could merge or move, others may not
        return facts.is_pure and not is_users and (not facts.mutates or "runtime" in node.meta)
    is_function = node.op == "call_function" and node.target not in collectives.LOWERED
    return is_function and not _is_opaque(node)


def _makes_its_own(target: Any) -> bool:
    """Whether any node with this target has memory of its own, and changes no other."""
    return isinstance(target, OpOverload) and not (_facts(target).aliases or _facts(target).mutates)


class Effects:
    """The aliases and side effects in a graph, as it stood when this was made.

    Most passes make one, so it looks closely only at the nodes that may alias or write.
    """

    def __init__(self, graph: fx.Graph) -> None:
        nodes = list(graph.nodes)
        self.position = dict(zip(nodes, itertools.count()))
        self._users = [tuple(node.users) for node in nodes]
        self._roots: dict[fx.Node, frozenset[fx.Node]] = {}
        self._aliases: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        targets = {id(node.target): node.target for node in nodes if node.op != "placeholder"}
        unusual = {key for key, target in targets.items() if not _makes_its_own(target)}
        opaque = []
        for node in [node for node in nodes if id(node.target) in unusual]:
            for root in self.roots(node):
                self._aliases[root].append(node)
            if _is_opaque(node):
                opaque.append(node)
        write_backs = dict.fromkeys(filter(self._is_write_back, opaque))
        self.opaque = [node for node in opaque if node not in write_backs]
        self._volatile = {root for node in self.opaque for root in self._touched(node)}
        self.write_backs = [node for node in write_backs if not self.touches_volatile(node)]

    def roots(self, node: fx.Node) -> frozenset[fx.Node]:
        """The nodes whose memory this node's value may share."""
        if (roots := self._roots.get(node)) is None:
            roots = self._roots[node] = self._find_roots(node)
        return roots

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose memory this node reads."""
        return [root for arg in node.all_input_nodes for root in self.roots(arg)]

    def _find_roots(self, node: fx.Node) -> frozenset[fx.Node]:
        if isinstance(node.meta.get("val"), _SIZES):
            return frozenset()
        if node.op == "placeholder":
            return frozenset((node,))
        op, inputs = node.target, node.all_input_nodes
        if isinstance(op, OpOverload) and _facts(op).aliases:
            return self.roots(inputs[0])
        if op is operator.getitem and inputs:
            source = inputs[0]
            if is_view(source.target) or _is_opaque(source) or source.target is operator.getitem:
                return self.roots(source)
        if _is_opaque(node):
            return frozenset((node,)).union(*map(self.roots, inputs))
        return frozenset((node,))

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that take this value or an alias of it, in order."""
        position, roots = self.position, self.roots(node)
        names = [each for root in roots for each in (root, *self._aliases.get(root, ()))]
        users = {user for name in names if name in position for user in self._users[position[name]]}
        return sorted(users, key=position.__getitem__)

    def is_returned(self, node: fx.Node) -> bool:
        return any(reader.op == "output" for reader in self.readers(node))

    def _is_write_back(self, node: fx.Node) -> bool:
        """Whether the node stores into an input that nothing reads afterwards."""
        if not ir.is_write(node) or node.users:
            return False
        here = self.position[node]
        later = (reader for reader in self.readers(node) if self.position[reader] > here)
        is_input = all(root.op == "placeholder" for root in self.roots(node))
        return is_input and all(each.op == "output" or "runtime" in each.meta for each in later)

    def _touched(self, node: fx.Node) -> list[fx.Node]:
        return [*self.roots(node), *self.sources(node)]

    def touches_volatile(self, node: fx.Node) -> bool:
        return bool(self._volatile) and not self._volatile.isdisjoint(self._touched(node))

    def is_free(self, node: fx.Node) -> bool:
        """Whether the node gives the same value wherever it runs before the write-backs."""
        return _is_pure(node) and not self.touches_volatile(node)


def in_flight(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node | None]]:
    """Each start that goes on reading its operands, with its wait if one follows.

    Those are collectives with no buffers of their own, and copies to and from the offload store.
    """
    pairs: list[tuple[fx.Node, fx.Node | None]] = [
        (node, next((user for user in node.users if user.target is collectives.wait), None))
        for op in collectives.READ_IN_FLIGHT
        for node in graph.find_nodes(op="call_function", target=op)
    ]
    calls = graph.find_nodes(op="call_module", sort=True)
    ends = {id(node.meta["transfer"]): node for node in calls if "transfer" in node.meta}
    for node in calls:
        if "starts" in node.meta:
            end = ends[id(node.meta["transfer"])]
            pairs.append((node, None if end is node else end))
    return pairs


def buffer_lifetimes(effects: Effects) -> dict[collectives.BufferAllocation, tuple[int, int]]:
    """The positions of the first node that needs each buffer in an arena, and of the last."""
    uses = defaultdict(list)
    for node, index in effects.position.items():
        for buffer in collectives.buffers(node):
            uses[buffer].append(index)
        if "lives_in" in node.meta:
            uses[node.meta["lives_in"]] += map(effects.position.__getitem__, effects.readers(node))
    for first, last in in_flight(next(iter(effects.position)).graph):
        for root in effects.sources(first):
            if "lives_in" in root.meta and last is not None:
                uses[root.meta["lives_in"]].append(effects.position[last])
    return {buffer: (min(at), max(at)) for buffer, at in uses.items() if buffer.key is None}


def move_write_backs_last(graph: fx.Graph, effects: Effects) -> fx.Node:
    """Put the write-backs after all compute. Gives the first node that is no longer compute."""
    starts = graph.find_nodes(op="call_function", target=collectives.start)
    end = next((node for node in starts if "writes" in node.meta), graph.output_node())
    for write in effects.write_backs:
        end.prepend(write)
    return effects.write_backs[0] if effects.write_backs else end


def drop_dead_nodes(graph: fx.Graph) -> None:
    """Erase pure nodes that nothing uses. Collectives stay: other ranks may use theirs."""
    for node in reversed(graph.nodes):
        if not node.users and _is_pure(node) and not is_collective(node):
            graph.erase_node(node)
