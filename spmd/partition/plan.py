"""The propagator's result: the placements that each op wants of its operands and gives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from spmd.partition.axis import Axis
from spmd.partition.call import Call
from spmd.partition.io_specs import IOSpecs, TensorSpec
from spmd.partition.placement import REPLICATE, Placement, Placements, consistent, with_placement
from spmd.partition.rule import Choice, Rule
from spmd.partition.rules import rule_for, unread_operands


class ShardedCall(Call):
    """An op, with the placements that it wants of each operand and gives each output."""

    wanted: list[Placements]
    produced: list[Placements]
    _twin: ShardedCall | None = None

    def follow(self, twin: ShardedCall) -> None:
        """Takes what depends only on the signature from an earlier call that has the same."""
        self._twin, self.read = twin, twin.read
        self.inputs, self.input_shapes = twin.inputs, twin.input_shapes
        self.outputs, self.output_shapes = twin.outputs, twin.output_shapes

    @functools.cached_property
    def rule(self) -> Rule | None:
        return self._twin.rule if self._twin else rule_for(self)

    @functools.cached_property
    def read(self) -> list[int]:
        """The operands that are tensors whose elements matter."""
        unread = unread_operands(self)
        return [i for i, x in enumerate(self.inputs) if x is not None and i not in unread]

    def replicated(self) -> Choice:
        """The choice that is always open: every rank runs the whole op."""
        return Choice([REPLICATE] * len(self.wanted), [REPLICATE] * len(self.produced))

    def fits(self, axis: int, choice: Choice, axes: Sequence[Axis]) -> bool:
        """Whether the choice goes with those made for the other axes."""
        if len(axes) == 1:
            return True
        shapes = (*self.input_shapes, *self.output_shapes)
        new = _along(axis, [*self.wanted, *self.produced], [*choice.inputs, *choice.outputs])
        return all(consistent(*pair, axes) for pair in zip(shapes, new, strict=True))

    def adopt(self, axis: int, choice: Choice) -> None:
        self.wanted = _along(axis, self.wanted, choice.inputs)
        self.produced = _along(axis, self.produced, choice.outputs)


def _along(axis: int, old: list[Placements], new: Sequence[Placement]) -> list[Placements]:
    return [with_placement(each, axis, one) for each, one in zip(old, new, strict=True)]


@dataclass
class ShardingPlan:
    graph: fx.Graph  # with global shapes
    io: IOSpecs
    calls: dict[fx.Node, ShardedCall] = field(default_factory=dict)  # not for placeholders or items
    outputs: list[TensorSpec] = field(default_factory=list)
    fallbacks: dict[str, fx.Node] = field(default_factory=dict)  # each op's first replicated call
    # The first op to gather a shared sequence, for each layer and line.
    whole_sequences: dict[tuple[str, str], fx.Node] = field(default_factory=dict)

    def produced(self, value: fx.Node) -> Placements:
        if value.op == "placeholder":
            return self.io.inputs[value].placements
        node, output = producer(value)
        produced = self.calls[node].produced
        return produced[output] if produced else self.io.replicated


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one output of an op that has several."""
    return node.target is operator.getitem


def producer(value: fx.Node) -> tuple[fx.Node, int]:
    """The op that makes the value, and which of its outputs that is."""
    return value.args if is_item(value) else (value, 0)  # type: ignore[return-value]


def results_of(node: fx.Node) -> Iterator[tuple[fx.Node, int]]:
    """The node that holds each of an op's outputs, with the output's index."""
    if isinstance(node.meta.get("val"), torch.Tensor):
        yield node, 0
    else:
        yield from ((user, producer(user)[1]) for user in node.users if is_item(user))
