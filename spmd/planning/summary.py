"""A program reduced to what a report needs: its compute, communication, memory and state."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from spmd.cost.memory import KINDS
from spmd.cost.model import Group

Bytes = Any  # an array with an entry for each of `KINDS`
PARAMETERS, OPTIMIZER, GRADIENTS, ACTIVATIONS, COMMUNICATION, OTHER = range(len(KINDS))
Ladder = list[tuple[float, int]]  # ways to recompute a block, in turn: seconds, and bytes freed


def bytes_of(kind: int, nbytes: float) -> Bytes:
    vector = np.zeros(len(KINDS), dtype=np.int64)
    vector[kind] = nbytes
    return vector


@dataclass(frozen=True)
class Span:
    """The compute of one block or module in one phase, with the memory during and after it."""

    phase: str
    block: str
    seconds: float
    peak: Bytes
    after: Bytes
    ideal: float = 0  # its products' seconds at the device's full rate, without recomputation

    def plus(self, nbytes: Bytes, **changes: Any) -> Span:
        return replace(self, peak=self.peak + nbytes, after=self.after + nbytes, **changes)


@dataclass(frozen=True)
class Collective:
    """A collective, or a message between stages. At 2.5, the third span is half done."""

    kind: str
    group: Group
    nbytes: int  # of the whole tensors, gathered or not yet scattered
    purpose: str
    phase: str
    source: str = ""
    start: float = 0
    needed: float = 0
    span: int = 0  # the one that causes it
    parts: Mapping[str, int] = field(default_factory=dict)  # its bytes, by their block
    held: int = 0  # lasting memory for its result
    in_flight: int = 0  # the bytes of a bucket's source and scratch
    key: Hashable = None  # a message's, the same at both ends
    dtype: str = ""

    @property
    def block(self) -> str:
        return max(self.parts, key=self.parts.__getitem__, default="")


@dataclass(frozen=True)
class GraphSummary:
    """One run of a graph."""

    before: Bytes = field(default_factory=lambda: bytes_of(OTHER, 0))
    spans: list[Span] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)

    @functools.cached_property
    def peak(self) -> Bytes:
        return max((span.peak for span in self.spans), key=np.sum, default=self.before)

    def saved_bytes(self, kind: int = ACTIVATIONS) -> dict[str, int]:
        """The activations that each block's forward pass leaves behind."""
        changes = np.diff([self.before, *(span.after for span in self.spans)], axis=0)
        pairs = zip(self.spans, changes[:, kind].tolist(), strict=True)
        return {span.block: nbytes for span, nbytes in pairs if span.phase == "forward"}

    def plus(self, nbytes: Bytes) -> GraphSummary:
        """With that much more memory in use throughout."""
        spans = [span.plus(nbytes) for span in self.spans]
        return GraphSummary(self.before + nbytes, spans, self.collectives)

    def accumulating(self, nbytes: int, are_unreduced: bool) -> GraphSummary:
        """With that many bytes of earlier calls' gradients, which stay until the call succeeds.

        A call that reduces nothing ends its backward pass with new totals beside those.
        """
        graph = self.plus(held := bytes_of(GRADIENTS, nbytes))
        ends = [i for i, span in enumerate(graph.spans) if span.phase == "backward"][-1:]
        for i in ends * are_unreduced:
            graph.spans[i] = replace(graph.spans[i], peak=graph.spans[i].peak + held)
        return graph


@dataclass
class Task:
    """A graph's run in a stage's schedule. `base` is the memory that is held beside it."""

    graph: GraphSummary
    base: Bytes
    kind: str = ""
    microbatch: int | None = None
    receives: list[Collective] = field(default_factory=list)
    sends: list[Collective] = field(default_factory=list)


@dataclass(frozen=True)
class StateTensor:
    """A tensor of the user's state. `nbytes` is what the rank holds of it."""

    name: str
    role: str  # "parameter", "buffer" or "optimizer"
    owner: str  # the parameter that optimizer state belongs to; otherwise the name
    shape: tuple[int, ...]
    dtype: str
    placement: str
    nbytes: int
    is_count: bool = False  # every stage of a pipeline holds it


@dataclass
class Stage:
    """The first rank of a pipeline's stage, or of a job without one. It has the largest shards."""

    tasks: list[Task]
    state: list[StateTensor]

    @property
    def peak(self) -> Bytes:
        return max((task.base + task.graph.peak for task in self.tasks), key=np.sum)


@dataclass
class ProgramSummary:
    mesh: list[Group]
    stages: list[Stage]
    fallbacks: list[str]
    tokens: int = 0  # of all ranks, in one call
    ladders: dict[str, Ladder] = field(default_factory=dict)
    recomputes: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def peak(self) -> Bytes:
        return max((stage.peak for stage in self.stages), key=np.sum)
