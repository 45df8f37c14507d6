"""Which parameters are matrices, and what splitting each of their dimensions does to a product."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from spmd import ir
from spmd.ir.extents import shape_of
from spmd.partition.axis import LayerSplit
from spmd.partition.call import Call, origin
from spmd.partition.placement import STATIONARY, SUM, Shard
from spmd.partition.plan import ShardedCall
from spmd.partition.rule import Rule


class Use(NamedTuple):
    """A product with a matrix that is split along one dimension."""

    node: fx.Node
    split: LayerSplit  # "rowwise" if the product sums over that dimension
    is_lookup: bool


class Weights:
    """The parameters of a graph, as its forward pass uses them."""

    def __init__(self, graph: fx.Graph) -> None:
        inputs = ir.inputs(graph)
        self.parameters = [n for n, source in inputs.items() if source.role is ir.Role.PARAMETER]
        self.weighted = set(self.parameters)  # the floating values that stem from parameters
        self._activations = {
            n for n, s in inputs.items() if s.role >= ir.Role.ARGUMENT and _ndim(n)
        }
        self._calls: dict[fx.Node, ShardedCall] = {}
        for node in filter(is_forward, graph.nodes):
            sources = node.all_input_nodes
            if not self.weighted.isdisjoint(sources) and _is_floating(node.meta.get("val")):
                self.weighted.add(node)
            if not self._activations.isdisjoint(sources) and _ndim(node) != 0:
                self._activations.add(node)

    def call(self, node: fx.Node) -> ShardedCall:
        if node not in self._calls:
            self._calls[node] = ShardedCall(node)
        return self._calls[node]

    def readers(self, value: fx.Node) -> Iterator[tuple[ShardedCall, int]]:
        """Each op of the forward pass that reads the value, and as which operand."""
        for user in filter(is_forward, value.users):
            call = self.call(user)
            yield from ((call, i) for i in call.read if call.operands[i] is value)

    def is_activation(self, value: fx.Node) -> bool:
        """Whether it stems from the step's arguments, and not from the model alone."""
        return value in self._activations

    def is_weight(self, value: fx.Node) -> bool:
        """Whether it is made of parameters alone, or is those of them that each token picked."""
        while self.is_activation(value) and is_forward(value):
            rule = self.call(value).rule
            if rule is None or not rule.moves:
                return False
            value = value.all_input_nodes[0]
        return value in self.weighted and not self.is_activation(value) and bool(_ndim(value))

    @functools.cached_property
    def matrices(self) -> dict[fx.Node, dict[int, list[Use]]]:
        """The uses of each dimension of each parameter that enters a product."""
        found = {}
        for node in self.parameters:
            shape = shape_of(node.meta["val"])
            if len(shape) < 2 or not all(type(size) is int for size in shape):
                continue
            uses = {
                dim: list(self._uses(node, Shard(dim, (size,), kind=STATIONARY)))
                for dim, size in enumerate(shape)
            }
            if any(uses.values()):
                found[node] = {dim: each for dim, each in uses.items() if each}
        return found

    def largest_product(self) -> int:
        """The elements of the largest matrix that is no table. Of a stack, one counts."""
        sizes = (
            math.prod(sorted(node.meta["val"].shape)[-2:])
            for node, uses in self.matrices.items()
            if not all(use.is_lookup for each in uses.values() for use in each)
        )
        return max(sizes, default=0)

    def _uses(self, matrix: fx.Node, whole: Shard) -> Iterator[Use]:
        pending, seen = [(matrix, whole)], set()
        while pending:
            value, shard = pending.pop()
            for call, i in self.readers(value):
                rule = call.rule
                if rule is None or (call.node, i) in seen:
                    continue
                seen.add((call.node, i))
                choice = rule.from_input(call, i, shard)
                if rule.offset and rule.offset.dim == shard.dim:  # a part of a fused one
                    length = call.output_shapes[0][shard.dim]
                    pending.append((call.node, Shard(shard.dim, (length,), kind=shard.kind)))
                elif choice is None:
                    continue
                elif multiplies(call, rule, i):
                    split: LayerSplit = "rowwise" if choice.outputs[0] == SUM else "colwise"
                    yield Use(call.node, split, rule.lookup is not None)
                elif self.is_weight(call.node) and isinstance(choice.outputs[0], Shard):
                    pending.append((call.node, choice.outputs[0]))


def multiplies(call: Call, rule: Rule, operand: int) -> bool:
    """Whether the operand is a factor of a matrix product, or an embedding's table."""
    if call.name == "embedding":
        return operand == 0
    if call.name == "convolution":
        return operand == 1
    if operand in rule.addends or rule.moves or rule.lookup:
        return False
    made = {factor for factors in rule.outputs for factor in factors or ()}
    others = {f for i, factors in enumerate(rule.inputs) if i != operand for f in factors}
    return any(f is not None and f in others and f not in made for f in rule.inputs[operand])


def is_forward(node: fx.Node) -> bool:
    return node.op == "call_function" and origin(node).phase == "forward" and not ir.is_write(node)


def _ndim(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    if isinstance(value, list | tuple):
        return None
    return value.ndim if isinstance(value, torch.Tensor) else 0


def _is_floating(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_floating, value))
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
