"""Sharding rules, which are data in the manner of einsum, and the placements that they allow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch

from spmd.ir.extents import Shape, quotient
from spmd.partition.call import Call
from spmd.partition.placement import (
    REPLICATE,
    STATIONARY,
    STATISTICS,
    SUM,
    Partial,
    Placement,
    Shard,
)

# A factor for each dimension of a tensor, with None for a dimension that the op needs whole.
Factors: TypeAlias = Sequence[Hashable | None]


class Choice(NamedTuple):
    """A way to run an op along one axis: a placement for each operand and each output."""

    inputs: Sequence[Placement]
    outputs: Sequence[Placement]


# Factors that only a STATIONARY shard may divide.
ENTRIES = "entries"  # of a dimension that indices point into
INTERLEAVED = "interleaved"  # of one whose parts alternate, as gate and up features may


class Lookup(NamedTuple):
    """The operands of an op that reads or adds at positions along the factor `ENTRIES`."""

    indices: int
    added: int | None = None  # None if the op reads


class Offset(NamedTuple):
    """For an op that cuts or joins along `dim`: where its piece starts in the whole."""

    dim: int
    start: int = 0


@dataclass(frozen=True)
class Rule:
    """Dimensions with the same factor are split together, in proportion to their lengths.

    When a factor is split, operands without it are replicated and outputs without it are partial.
    A dimension of length 1 has no factor, which covers broadcasting.
    """

    inputs: Sequence[Factors]
    outputs: Sequence[Factors | None]  # None for one that only the backward op reads, as it is
    # Sets of operands in which the op is linear: if those are partial sums, so are the outputs.
    linear_in: Sequence[int | tuple[int, ...]] = ()
    moves: bool = False  # it only moves their elements, so it keeps any kind of partial value
    combine: Partial = SUM
    addends: tuple[int, ...] = ()  # added to the output, so by one rank only if that is partial
    needs_elements: bool = False  # its kernel refuses an empty shard
    reshapes: bool = False  # the split follows from the two shapes instead of from factors
    positions: Mapping[int, int] = field(default_factory=dict)  # operands that count along a dim
    shape_argument: str | None = None  # the argument that gives the output's shape
    # Other arguments to change on a shard, given the local shapes of the operands.
    local_arguments: Callable[[list[Shape]], dict[str, Any]] | None = None
    local_op: Any = None
    lookup: Lookup | None = None
    offset: Offset | None = None
    multiple: int = 1  # of which each shard's length must be one

    def from_input(self, call: Call, operand: int, shard: Shard) -> Choice | None:
        """How the op runs if that operand is split so."""
        if self.reshapes:
            moved = shard.reshaped(call.input_shapes[0], call.output_shapes[0])
            return None if moved is None else Choice([shard], [moved])
        return self._spread(call, self.inputs[operand], call.input_shapes[operand], shard)

    def from_output(self, call: Call, shard: Shard, output: int = 0) -> Choice | None:
        """How the op runs if that output is to be split so."""
        if self.reshapes:
            moved = shard.reshaped(call.output_shapes[0], call.input_shapes[0])
            return None if moved is None else Choice([moved], [shard])
        return self._spread(call, self.outputs[output] or (), call.output_shapes[output], shard)

    def by_blocks(self, call: Call, shape: Shape, shard: Shard) -> Choice | None:
        """How the op runs if it moves whole blocks of that shard, as of a fused weight's output."""
        if self.offset is None or self.offset.dim != shard.dim or shard.kind is not STATIONARY:
            return None
        block = quotient(shape[shard.dim], shard.blocks)
        if quotient(self.offset.start, block) is None:
            return None
        placements: list[Placement] = []
        for each in (*call.input_shapes, *call.output_shapes):
            blocks = quotient(each[shard.dim], block) if len(each) == len(shape) else None
            if not blocks:
                return None
            placements.append(replace(shard, blocks=blocks))
        return Choice(placements[: len(call.inputs)], placements[len(call.inputs) :])

    def keeping(self, call: Call, operand: int, partial: Partial) -> list[Choice]:
        """The ways to run the op that leave that partial operand unreduced."""
        if partial == STATISTICS or (partial != SUM and not self.moves):
            return []
        source = call.inputs[operand]
        assert source is not None
        if any(out is not None and _rounds(source.dtype, out.dtype) for out in call.outputs):
            return []
        outputs = [REPLICATE if out is None else partial for out in call.outputs]
        groups = [(group,) if isinstance(group, int) else group for group in self.linear_in]
        return [
            Choice([partial if i in group else REPLICATE for i in range(len(call.inputs))], outputs)
            for group in groups
            if operand in group and all(_can_be_partial(call, i) for i in group)
        ]

    def _spread(self, call: Call, factors: Factors, shape: Shape, shard: Shard) -> Choice | None:
        factor = factors[shard.dim] if factors else None
        if factor is None or shape[shard.dim] in (0, 1):
            return None
        if self.needs_elements and 0 in shard.sizes:
            return None
        if factor in (ENTRIES, INTERLEAVED) and (
            shard.kind is not STATIONARY or shard.blocks != 1 or 0 in shard.sizes
        ):
            return None
        if self.multiple > 1 and any(
            quotient(size * shard.blocks, self.multiple) is None for size in shard.sizes
        ):
            return None
        block = quotient(shape[shard.dim], shard.blocks)

        def place(factors: Factors, shape: Shape, otherwise: Placement) -> Placement | None:
            for dim, (each, size) in enumerate(zip(factors, shape, strict=False)):
                if each == factor and size != 1:
                    new = quotient(size, shard.blocks)
                    return None if new is None else shard.moved(dim, block, new)
            return otherwise

        outputs = [
            REPLICATE if each is None or value is None else place(each, shape, self.combine)
            for each, value, shape in zip(
                self.outputs, call.outputs, call.output_shapes, strict=True
            )
        ]
        summed = outputs[:1] == [SUM]
        inputs = [
            place(each, shape, SUM if summed and i in self.addends else REPLICATE)
            for i, (each, shape) in enumerate(zip(self.inputs, call.input_shapes, strict=True))
        ]
        if None in inputs or None in outputs:
            return None
        if summed and call.outputs[0] is not None and call.outputs[0].dtype == torch.bool:
            return None
        return Choice(inputs, outputs)  # type: ignore[arg-type]


def for_rows(factors: Factors | None) -> Factors:
    """The factors as a split of the batch sees them."""
    return [None if each in (ENTRIES, INTERLEAVED) else each for each in factors or ()]


def _rounds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a conversion fails to distribute over a sum."""
    return source != target and not (target.is_floating_point or target.is_complex)


def _can_be_partial(call: Call, operand: int) -> bool:
    """A number that every rank adds would count once for each rank, unless it is zero."""
    return call.inputs[operand] is not None or call.operands[operand] in (None, 0)


def parse(formula: str, call: Call) -> tuple[list[Factors], list[Factors | None]]:
    """Reads a formula such as "...k,kn->...n", with a term for each operand and each output.

    `_` is a dimension with no factor, and `...` any number of dimensions, matched from the right.
    The term `*` is a tensor that needs no placement, such as a kernel's random seed.
    """
    left, right = (side.split(",") for side in formula.split("->"))
    inputs = [_term(*pair) or () for pair in zip(left, call.inputs, strict=True)]
    return inputs, [_term(*pair) for pair in zip(right, call.outputs, strict=True)]


def _term(term: str, value: torch.Tensor | None) -> Factors | None:
    if term == "*" or value is None:
        return None
    head, dots, tail = term.partition("...")
    spare = value.ndim - len(head) - len(tail)
    if spare > 0 and not dots:
        raise ValueError(
            f"the term {term!r} is too short for a tensor with {value.ndim} dimensions"
        )
    # A tensor with fewer dimensions than its term is broadcast: it has the last ones.
    factors = [*head, *range(-spare, 0), *tail][max(0, -spare) :]
    return [None if factor == "_" else factor for factor in factors]


Builder: TypeAlias = Callable[[Call], Rule | None]


def rule(formula: str, **options: Any) -> Builder:
    return lambda call: Rule(*parse(formula, call), **options)


def needing_elements(builder: Builder) -> Builder:
    def build(call: Call) -> Rule | None:
        built = builder(call)
        return built and replace(built, needs_elements=True)

    return build
