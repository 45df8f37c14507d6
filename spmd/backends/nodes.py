"""What a node is to the Inductor back end: a size, a view, compute, or eager."""

from __future__ import annotations

import enum
import operator
from typing import Any

import sympy
import torch
from torch import fx

from spmd._torch.ops import (
    WRONGLY_DECOMPOSED,
    aliased_arguments,
    given_arguments,
    is_aten,
    is_kernel,
    mutates,
)
from spmd._torch.shapes import largest
from spmd._torch.tracing import is_seeded
from spmd.ir import is_write
from spmd.ir.sizes import SizeNodes, expression

aten = torch.ops.aten

# These read the layout of their input, which only eager execution keeps exactly.
_STRIDED = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


class NodeKind(enum.Enum):
    INPUT = enum.auto()  # a placeholder or an attribute
    SIZE = enum.auto()  # made again from its symbols wherever it is needed
    CONSTANT = enum.auto()  # a number, made again wherever it is needed
    VIEW = enum.auto()  # made again from its base wherever it is needed
    COMPUTE = enum.auto()
    EAGER = enum.auto()


def symbols(value: Any) -> set[sympy.Symbol]:
    """The symbols in a fake value's sizes and strides."""
    if isinstance(value, torch.Tensor):
        return symbols((*value.shape, *value.stride()))
    if isinstance(value, tuple | list):
        return {symbol for item in value for symbol in symbols(item)}
    return expression(value).free_symbols if isinstance(value, torch.SymInt) else set()


def draws_random(node: fx.Node) -> bool:
    """Whether an ATen op takes from the generator's stream, and so must keep its turn."""
    if not is_seeded(node.target):
        return False
    return given_arguments(node).get("dropout_p") != 0  # attention always carries the tag


def reshape_copies(node: fx.Node) -> bool:
    """Whether a reshape has to copy. With symbolic sizes it is a guess, from those as traced."""
    source, value = node.all_input_nodes[0].meta["val"], node.meta["val"]
    old, strides, new = (
        [1 if (n := largest(size)) is None else n for size in sizes]
        for sizes in (source.shape, source.stride(), value.shape)
    )
    try:
        torch.empty_strided(old, strides, device="meta").view(new)
    except RuntimeError:
        return True
    return False


class NodeTable:
    """The kind of each node of a graph, and which nodes may share memory."""

    def __init__(self, graph: fx.Graph) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        self.symbols = {
            expression(value): node
            for node in reversed(placeholders)
            if isinstance(value := node.meta.get("val"), torch.SymInt)
            and expression(value).is_Symbol
        }
        scratch = fx.Graph()
        for node in self.symbols.values():
            scratch.node_copy(node)
        self._sizes = SizeNodes(scratch)
        self._buildable: dict[sympy.Expr, bool] = {}
        self.kind: dict[fx.Node, NodeKind] = {}
        self.root: dict[fx.Node, fx.Node] = {}  # the first node of those that may share its memory
        self._written = {node.args[0] for node in graph.nodes if is_write(node)}
        self._known = {node: self._is_known(node.meta.get("val")) for node in graph.nodes}
        for node in graph.nodes:
            self.kind[node] = self._classify(node)
            aliased = node.all_input_nodes if self.kind[node] is NodeKind.VIEW else []
            aliased = aliased or aliased_arguments(node)
            self.root[node] = self.root[aliased[0]] if aliased else node

    def _is_known(self, value: Any) -> bool:
        """Whether the value is a dense tensor or a size, and the inputs tell all its sizes."""
        if isinstance(value, torch.Tensor):
            dense = value.layout is torch.strided and not value.is_complex()
            return dense and self._is_known((*value.shape, *value.stride()))
        if isinstance(value, tuple | list):
            return all(item is None or self._is_known(item) for item in value)
        if isinstance(value, torch.SymInt):
            expr = expression(value)
            if expr not in self._buildable:
                try:
                    self._sizes(value)
                    self._buildable[expr] = True
                except KeyError:
                    self._buildable[expr] = False
            return self._buildable[expr]
        return type(value) is int

    def _classify(self, node: fx.Node) -> NodeKind:
        if node.op in ("placeholder", "get_attr"):
            symbolic = isinstance(node.meta.get("val"), torch.SymInt) and self._known[node]
            return NodeKind.SIZE if symbolic else NodeKind.INPUT
        if node.op != "call_function" or node.meta.get("eager") or not self._known[node]:
            return NodeKind.EAGER
        target: Any = node.target
        sources = node.all_input_nodes
        if isinstance(node.meta["val"], int | torch.SymInt):
            measures = target in (aten.sym_size.int, aten.sym_numel.default)
            arithmetic = getattr(target, "__module__", "") in ("_operator", "torch") and all(
                self.kind[source] is NodeKind.SIZE for source in sources
            )
            return NodeKind.SIZE if measures or arithmetic else NodeKind.EAGER
        if target is operator.getitem:
            whole = sources[0]
            indexes = isinstance(whole.meta.get("val"), tuple | list) and len(sources) == 1
            inherits = indexes and self.kind[whole] in (NodeKind.VIEW, NodeKind.COMPUTE)
            return self.kind[whole] if inherits else NodeKind.EAGER
        if (
            not is_kernel(target)
            or target.overloadpacket in _STRIDED
            or target in WRONGLY_DECOMPOSED
        ):
            return NodeKind.EAGER
        if not all(self._can_read(source) for source in sources):
            return NodeKind.EAGER
        if draws_random(node) or torch.Tag.data_dependent_output in target.tags:
            return NodeKind.EAGER
        if mutates(target):
            return NodeKind.COMPUTE if is_write(node) else NodeKind.EAGER
        if target is aten.full.default and not node.args[0] and not sources:
            read_only = (
                is_aten(user.target) and not aliased_arguments(user) for user in node.users
            )
            return NodeKind.CONSTANT if all(read_only) else NodeKind.COMPUTE
        if target is aten.reshape.default:
            return NodeKind.COMPUTE if reshape_copies(node) else NodeKind.VIEW
        # `to` and `contiguous` are declared as views, and may copy.
        composite = target.overloadpacket in (aten.to, aten.contiguous)
        return NodeKind.VIEW if target.is_view and not composite else NodeKind.COMPUTE

    def _can_read(self, source: fx.Node) -> bool:
        if self.kind[source] is NodeKind.SIZE:
            return True
        return self._known[source] and isinstance(source.meta["val"], torch.Tensor)

    def base(self, node: fx.Node) -> fx.Node:
        """The value that a segment takes in order to read this one."""
        while is_write(node) or self.is_remade(node):
            node = node.args[0]  # type: ignore[assignment]
        return node

    def is_remade(self, node: fx.Node) -> bool:
        """A view that is written is passed whole: only then does Inductor write it in place."""
        return self.kind[node] is NodeKind.VIEW and node not in self._written

    def reads(self, node: fx.Node) -> list[fx.Node]:
        """The bases of the tensors that a node uses."""
        return [
            self.base(source)
            for source in node.all_input_nodes
            if self.kind[source] not in (NodeKind.SIZE, NodeKind.CONSTANT)
        ]
