"""Makes the whole batch's values from those of the microbatches."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.tensors import add_all
from spmd.backends import target_for
from spmd.ir.blocks import span_ends
from spmd.ir.effects import Effects, drop_dead_nodes
from spmd.ir.nodes import insert_call, nbytes, static_value
from spmd.passes.lower.gradient_terms import DIRECT_BYTES, Term, split_terms, write_value
from spmd.pipelining.messages import Sizes, concrete_size
from spmd.pipelining.microbatches import Combine


class Totals:
    """What one call has added up so far."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}

    def take(self, key: Hashable, how: Combine, sizes: Sizes) -> Tensor:
        value = self.values.pop(key)
        if how.kind != "rows":
            return value
        blocks, dim = concrete_size(how.blocks, sizes), how.dim
        parts = [part.unflatten(dim, (blocks, part.shape[dim] // blocks)) for part in value]
        return torch.cat(parts, dim + 1).flatten(dim, dim + 1)


class _Accumulate:
    """Takes in one microbatch's value, of any kind or shape."""

    def __init__(self, totals: Totals, members: list[tuple[Hashable, Combine]]) -> None:
        self._totals, self._members = totals, members

    def __call__(self, *parts: Tensor) -> None:
        values = self._totals.values
        for (key, how), part in zip(self._members, parts, strict=True):
            if how.kind == "rows":
                values.setdefault(key, []).append(part)
            elif key not in values:
                values[key] = part.clone(memory_format=torch.contiguous_format)
            elif how.kind == "sum":
                values[key].add_(part)
            elif how.kind == "norm":
                values[key] = torch.linalg.vector_norm(
                    torch.stack([values[key], part]), how.order, 0
                )
            else:
                values[key] = (torch.maximum if how.kind == "max" else torch.minimum)(
                    values[key], part
                )


class _AddTerms:
    """Computes terms straight into their totals, as a matrix product can."""

    def __init__(self, totals: Totals, terms: list[tuple[Hashable, Tensor, Term]]) -> None:
        self._totals = totals
        self._terms = [
            (key, (like.shape, like.dtype, like.device), term.shape, term.strides, term.write)
            for key, like, term in terms
        ]

    def __call__(self, *args: Sequence[Any]) -> None:
        values, outs, added = self._totals.values, [], []
        for (key, like, shape, strides, write), given in zip(self._terms, args, strict=True):
            is_started = key in values
            if not is_started:
                values[key] = torch.empty(like[0], dtype=like[1], device=like[2])
            out = values[key].as_strided(shape, strides)
            if is_started and write is write_value:
                outs.append(out)
                added.append(given[0])
            else:
                write(out, is_started, *given)
        add_all(outs, added)


def add_to_totals(gm: fx.GraphModule, totals: Totals, combined: Mapping[Any, Combine]) -> None:
    """Replaces the last outputs with calls at the ends of blocks, which cut no compiled code."""
    graph, output = gm.graph, gm.graph.output_node()
    values: Any = output.args[0]
    count = len(values) - len(combined)
    effects, ends = Effects(graph), span_ends(graph)
    added: dict[fx.Node, list[tuple[Hashable, Tensor, Term]]] = {}
    others = {}
    for (key, how), value in zip(combined.items(), values[count:], strict=True):
        if how.kind not in ("sum", "only") or (like := static_value(value)) is None:
            others[key, how] = value
            continue
        for term in split_terms(value, effects, target_for(like.device)):
            is_large = term.node.op != "placeholder" and nbytes(value) >= DIRECT_BYTES
            added.setdefault(ends[term.node] if is_large else output, []).append((key, like, term))
    for place, terms in added.items():
        with graph.inserting_before(place):
            args, ops = tuple(tuple(t.args) for *_, t in terms), [(t.op, True) for *_, t in terms]
            insert_call(gm, "add", _AddTerms(totals, terms), args, terms=ops)
    if others:
        with graph.inserting_before(output):
            insert_call(gm, "gather", _Accumulate(totals, list(others)), tuple(others.values()))
    output.args = (values[:count],)
    drop_dead_nodes(graph)
