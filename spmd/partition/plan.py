"""The placement that each op gives its outputs, and wants of its operands."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field

from torch import fx

from spmd.partition.call import Call
from spmd.partition.layout import Home, Layout
from spmd.partition.placement import Placements
from spmd.partition.rule import Rule
from spmd.partition.rules import rule_for, unread_operands


@dataclass
class Step:
    call: Call
    wanted: list[Placements]  # for each operand
    produced: list[Placements]  # for each output
    twin: Step | None = None  # an earlier step whose call has the same signature

    def follow(self, twin: Step) -> None:
        """Takes what follows from the signature from a step that has worked it out."""
        self.twin, self.read = twin, twin.read
        ours, theirs = self.call, twin.call
        ours.inputs, ours.input_shapes = theirs.inputs, theirs.input_shapes
        ours.outputs, ours.output_shapes = theirs.outputs, theirs.output_shapes

    @functools.cached_property
    def rule(self) -> Rule | None:
        return self.twin.rule if self.twin else rule_for(self.call)

    @functools.cached_property
    def read(self) -> list[int]:
        """The operands that are tensors whose elements matter."""
        unread = unread_operands(self.call)
        return [i for i, x in enumerate(self.call.inputs) if x is not None and i not in unread]


@dataclass
class Plan:
    graph: fx.Graph  # with global shapes
    layout: Layout
    steps: dict[fx.Node, Step] = field(default_factory=dict)  # not for placeholders or items
    outputs: list[Home] = field(default_factory=list)
    fallbacks: dict[str, fx.Node] = field(default_factory=dict)  # each op's first replicated call

    def produced(self, value: fx.Node) -> Placements:
        if value.op == "placeholder":
            return self.layout.inputs[value].placements
        if is_item(value):
            produced = self.steps[value.args[0]].produced  # type: ignore[index]
            return produced[value.args[1]]  # type: ignore[index]
        produced = self.steps[value].produced
        return produced[0] if produced else self.layout.replicated


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one output of an op that has several."""
    return node.target is operator.getitem
