"""The table of sharding rules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from spmd._torch.ops import OpOverload, overloads, schema
from spmd.errors import PartitionError
from spmd.partition.call import Call, tensor_parameters, user_line
from spmd.partition.rule import Builder, Rule, parse
from spmd.partition.rules import (
    attention,
    elementwise,
    indexing,
    layers,
    linalg,
    reductions,
    routing,
    shapes,
)

# By the name of an ATen op, for all of its overloads.
RULES: dict[str, Builder] = {
    **elementwise.RULES,
    **shapes.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **layers.RULES,
    **linalg.RULES,
}
_OTHERS = layers.LIBRARY_RULES | attention.RULES | routing.RULES  # by qualified name
_REGISTERED: dict[OpOverload, Builder] = {}
_TERM = re.compile(r"\*|[A-Za-z_]*(\.\.\.)?[A-Za-z_]*")


def builder_for(op: Any) -> Builder | None:
    if op in _REGISTERED:
        return _REGISTERED[op]
    if not isinstance(op, OpOverload):
        return None
    if op.namespace != "aten":
        return _OTHERS.get(op.name())
    named = RULES.get(op.overloadpacket.__name__)
    return named or (elementwise.pointwise() if torch.Tag.pointwise in op.tags else None)


def rule_for(call: Call) -> Rule | None:
    builder = builder_for(call.op)
    return builder and builder(call)


def follows_from_signature(call: Call) -> bool:
    """Whether the rule depends on nothing but the op, its constants and its operands' `val`s.

    Those for indexing look at how the indices were made.
    """
    return bool(call.name) and "indices" not in call.arguments


def takes_shape_only(call: Call) -> bool:
    """Whether the op makes a tensor of its first operand's shape, without reading it."""
    return call.name in elementwise.LIKE or (call.name == "bernoulli" and "p" in call.arguments)


def unread_operands(call: Call) -> tuple[int, ...]:
    """The operands whose elements the op ignores, so that they never have to move."""
    if takes_shape_only(call) or call.name in shapes.NEW or call.name == "sym_size":
        return (0,)
    if call.name.startswith("nll_loss") and "total_weight" in call.arguments:
        return () if call["reduction"] == elementwise.MEAN else (4,)
    return ()


def register_rule(
    op: Any, formula: str, *, linear_in: Sequence[int | tuple[int, ...]] = ()
) -> None:
    """Says how a custom op may be sharded, as in `register_rule(op, "mk,kn->mn")`.

    `formula` has a term for each tensor that `op` takes and returns. Dimensions with the same
    letter are split together, and an output that lacks the letter is summed over the ranks. `_`
    is a dimension that must stay whole, and `...` stands for any number that can be split.
    `linear_in` lists the tensors in which the op is linear, with a tuple for joint linearity.
    """
    ops = overloads(op)
    if not ops:
        raise TypeError(f"`op` must be a custom op or one of torch.ops, not {op!r}.")
    if not isinstance(formula, str):
        raise TypeError(f'`formula` must be text such as "mk,kn->mn", not {formula!r}.')
    formula = formula.replace(" ", "")
    sides = [side.split(",") for side in formula.split("->")]
    if len(sides) != 2 or not all(_is_term(term) for side in sides for term in side):
        raise ValueError(
            f'`formula` must look like "mk,kn->mn", no letter twice in a term, not {formula!r}.'
        )
    for each in ops:
        counts = len(tensor_parameters(each)), len(schema(each).returns)
        has_lists = re.search(r"Tensor\??\[\]", str(schema(each)))
        if not has_lists and counts != tuple(map(len, sides)):
            raise ValueError(
                f"`formula` is {formula!r}, but {each} takes {counts[0]} tensors and returns "
                f"{counts[1]}. Give one term for each."
            )
    groups = tuple(linear_in) if isinstance(linear_in, Sequence) else (None,)
    members = [i for group in groups for i in (group if isinstance(group, tuple) else (group,))]
    if not all(i in range(len(sides[0])) for i in members):
        raise ValueError(
            f"`linear_in` must list positions among the {len(sides[0])} tensors that the op takes, "
            f"not {linear_in!r}."
        )

    def build(call: Call) -> Rule:
        try:
            return Rule(*parse(formula, call), linear_in=groups)  # type: ignore[arg-type]
        except ValueError as error:
            raise PartitionError(
                f"The rule {formula!r} does not fit a call of {call.op}: {error}."
                f"{user_line(call.node)}"
            ) from None

    _REGISTERED.update(dict.fromkeys(ops, build))


def _is_term(term: str) -> bool:
    letters = [letter for letter in term if letter.isalpha()]
    return bool(_TERM.fullmatch(term)) and len(set(letters)) == len(letters)
