"""The layouts that a search considers, and the modes that they stand for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from spmd.modes import (
    ContextParallel,
    DTensorExpandMode,
    ExpertParallel,
    Hybrid,
    PipelineParallel,
    TensorParallel,
)
from spmd.modes.base import StrategyMode

_MOST_MICROBATCHES = 32  # for each stage; the bubble is then 3% of the step
_COUNTS_TRIED = 3  # of microbatches: the highest, which have the least bubble and memory


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


@dataclass(frozen=True)
class Layout:
    """The mesh is replicas x shards x stages x expert x context x tensor, the last innermost."""

    replicas: int
    shards: int
    style: str  # of the shards, and along `expert` and `context`
    stages: int = 1
    microbatches: int = 1
    tensor: int = 1
    sequence_parallel: bool = False
    context: int = 1
    expert: int = 1

    @property
    def data(self) -> int:
        return self.replicas * self.shards * self.expert

    @property
    def group(self) -> int:
        """How many ranks pass one batch."""
        return self.stages * self.context * self.tensor

    @property
    def groups(self) -> list[list[int]]:
        """The ranks that pass each batch, in the order that batches are joined."""
        shape = self.replicas * self.shards, self.stages, self.expert, -1
        mesh = torch.arange(self.data * self.group, device="cpu").view(shape)
        return mesh.transpose(1, 2).reshape(self.data, self.group).tolist()

    @property
    def leaves_unreduced(self) -> bool:
        """Whether an accumulating call keeps whole gradients that are still to be reduced."""
        return self.data * self.context > 1 and self.style != "fully_shard"

    def _members(self) -> list[tuple[Any, dict[str, Any]]]:
        style = {} if self.style == "replicate" else {"parallel_style": self.style}
        sequence = {"sequence_parallel": True} if self.sequence_parallel else {}
        members: list[tuple[Any, dict[str, Any]]] = [
            (DTensorExpandMode, {"size": self.replicas}),
            (DTensorExpandMode, {**style, "size": self.shards}),
            (PipelineParallel, {"size": self.stages, "microbatches": self.microbatches}),
            (ExpertParallel, {"size": self.expert, **style}),
            (ContextParallel, {"size": self.context, **style}),
            (TensorParallel, {"size": self.tensor, **sequence}),
        ]
        return [each for each in members if each[1]["size"] > 1] or members[:1]

    def modes(self) -> list[StrategyMode]:
        return [kind(**options) for kind, options in self._members()]

    def mode(self) -> StrategyMode:
        modes = self.modes()
        return modes[0] if len(modes) == 1 else Hybrid(*modes)

    def code(self, budget: int | None = None, param_dtype: Any = None) -> str:
        """The line of Python that selects it."""
        calls = [
            f"spmd.{kind.__name__}({', '.join(f'{k}={v!r}' for k, v in options.items())})"
            for kind, options in self._members()
        ]
        mode = calls[0] if len(calls) == 1 else f"spmd.Hybrid({', '.join(calls)})"
        limit = "" if budget is None else f", memory_budget={budget:_}"
        dtype = "" if param_dtype is None else f", param_dtype={param_dtype}"
        return f"@spmd.compile(parallel_mode={mode}{limit}{dtype})".replace("'", '"')


class Choices(NamedTuple):
    """The ways in which a step can be split."""

    tensors: Sequence[tuple[int, bool]]  # each degree, and whether it shares out the sequence
    most_stages: int = 1
    most_context: int = 1
    experts: int = 1


def layouts(ranks: int, rows: int, choices: Choices, node_size: int | None) -> Iterator[Layout]:
    """Those in which `rows` in all go evenly to the batches, or go to all ranks."""
    sizes = divisors(ranks)
    contexts = [each for each in sizes if each <= choices.most_context]
    pipelines = [each for each in sizes if each <= choices.most_stages]
    for (tensor, is_sequence), context, stages in itertools.product(
        choices.tensors, contexts, pipelines
    ):
        data, rest = divmod(ranks, tensor * context * stages)
        if rest or (rows % data and (data != ranks or rows < data)):
            continue
        counts = [m for m in divisors(rows // data) if 1 < m <= _MOST_MICROBATCHES * stages]
        counts = counts[-_COUNTS_TRIED:]
        for expert in _expert_sizes(data, choices.experts, node_size or ranks):
            outer, inner = data // expert, expert * context
            for shards, style in _styles(outer, inner, ranks // outer, node_size):
                for count in counts if stages > 1 else [1]:
                    rest_of_mesh = stages, count, tensor, is_sequence, context, expert
                    yield Layout(outer // shards, shards, style, *rest_of_mesh)


def _expert_sizes(data: int, experts: int, node_size: int) -> list[int]:
    """Groups of less than a machine hold more experts, and send their tokens no faster."""
    sizes = [each for each in divisors(data) if each <= experts]
    return sorted({1, *(each for each in sizes if each >= min(node_size, sizes[-1]))})


def _styles(
    outer: int, inner: int, stride: int, node_size: int | None
) -> Iterator[tuple[int, str]]:
    """Shards on all ranks, or within one machine or eight with copies of them beyond."""
    yield 1, "replicate"
    near = [max(size // stride, 1) for size in (node_size or 0, 8 * (node_size or 0)) if size]
    for shards in sorted(s for s in {outer, *near} if s * inner > 1 and outer % s == 0):
        yield from ((shards, style) for style in ("shard_update", "fully_shard"))
