"""Estimates any layout from the summaries of a few that each split the step in one way."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spmd.comm.transports import nccl
from spmd.cost.model import CostModel, Group
from spmd.ir.blocks import block, block_or_module
from spmd.pipelining.cuts import balance
from spmd.planning.layouts import Layout
from spmd.planning.recompute import recomputed, stage_savings
from spmd.planning.summary import (
    ACTIVATIONS,
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    Bytes,
    Collective,
    GraphSummary,
    Ladder,
    ProgramSummary,
    Span,
    bytes_of,
)
from spmd.planning.timeline import simulate_graph

_BUCKET = 8 * 2**20
_TENSORS_IN_BLOCK = 4  # about, of those that hold most of its bytes


@dataclass(eq=False)
class Estimate:
    layout: Layout
    seconds: float
    peak: Bytes
    recomputes: bool = False
    mean_share: float = 1  # the mean call's time over that of the call that updates
    is_compiled: bool = False  # so its figures are those of the program

    @property
    def peak_bytes(self) -> int:
        return int(self.peak.sum())


class _Stage(NamedTuple):
    """A stage of a pipeline, with one microbatch of the summary's rows."""

    seconds: float
    saved: int  # the bytes of activations between the two passes
    peak: int
    blocks: list[str]


class Split(NamedTuple):
    """What expert or context parallelism adds to a step, as seen on a few ranks."""

    size: int
    exchanges: list[tuple[Span, Collective]]  # of activations
    weights: dict[str, int]  # the parameters that are not whole, each with its first size
    ladders: dict[str, Ladder]  # rows that have travelled cannot be made again
    saved: dict[str, int]  # by each block, with those rows

    @staticmethod
    def of(summary: ProgramSummary) -> Split:
        (group,), (stage,) = summary.mesh, summary.stages
        graph = stage.tasks[0].graph
        found = [(graph.spans[c.span], c) for c in graph.collectives if c.purpose == "activation"]
        parts = (s for s in stage.state if s.role == "parameter" and s.placement != "replicated")
        weights, arrived = (
            {each.name: each.shape[0] for each in parts},
            graph.saved_bytes(COMMUNICATION),
        )
        saved = {name: nbytes + arrived[name] for name, nbytes in graph.saved_bytes().items()}
        return Split(group.size, found, weights, summary.ladders, saved)


class _Share(NamedTuple):
    """Parameters that are laid out alike."""

    weights: Mapping[str, int]  # by block, the bytes that a rank computes with
    shards: Group
    replicas: Group

    def reductions(self, nbytes: int) -> list[tuple[str, int, Group]]:
        steps = [
            ("reduce_scatter", nbytes, self.shards),
            ("all_reduce", nbytes // self.shards.size, self.replicas),
        ]
        return [step for step in steps if nbytes and step[2].size > 1]


class Estimator:
    """Activations, and the time of the two passes, are taken to grow with the rows.

    With several `calls` for each update, the time is their mean and the peak is their highest.
    """

    def __init__(
        self,
        summary: ProgramSummary,
        rows: int,
        costs: CostModel,
        calls: int,
        splits: Mapping[str, Split],
    ) -> None:
        self._calls, self._splits = calls, splits
        (stage,) = summary.stages
        self._graph, self._ladders = stage.tasks[0].graph, summary.ladders
        self._rows, self._costs, spans = rows, costs, self._graph.spans
        self._stages, self._shares = functools.cache(self._cut), functools.cache(self._divide)
        experts = splits["expert"].weights if "expert" in splits else {}
        self._saved = self._graph.saved_bytes()
        self._weights, self._states, self._experts = (Counter[str]() for _ in range(3))
        for each in stage.state:
            held = self._states if each.role == "optimizer" else self._weights
            unit = block_or_module(each.owner.rpartition(".")[0])
            held[unit] += each.nbytes * (each.role != "buffer")
            self._experts[unit] += each.nbytes * (each.name in experts)
        self.parameter_bytes = self._weights.total()
        self._gradients = max(int(span.peak[GRADIENTS]) for span in spans)
        self._trained = min(self._gradients / max(self.parameter_bytes, 1), 1)  # the rest is frozen
        most = max(int(span.peak[PARAMETERS]) for span in spans)
        self._casts = max(most / max(self._graph.before[PARAMETERS], 1) - 1, 0)  # for each byte
        self._gathered = 1 - self._casts if self._casts <= 0.5 else 1
        forward = (span.block for span in spans if span.phase == "forward")
        self._units = [name for name in dict.fromkeys(forward) if self._weights[name]]
        self.most_stages = sum(map(bool, map(block, self._units))) or max(len(self._units), 1)

    def estimate(self, layout: Layout, rows: int, limit: int) -> Estimate:
        """`rows` is that of one batch. Activations are recomputed if the limit calls for it."""
        scale = rows / layout.microbatches / self._rows / layout.context
        if layout.stages > 1:
            return self._pipeline(layout, scale, limit)
        whole = self._data_parallel(layout, scale)
        if self._calls > 1:
            whole = whole.accumulating(self.earlier_bytes(layout), layout.leaves_unreduced)
        graph = recomputed(whole, self._ladders_of(layout), limit, scale)
        seconds = last = simulate_graph(graph, self._costs).seconds
        if self._calls > 1:
            others = simulate_graph(_without_update(graph, layout), self._costs).seconds
            seconds = (seconds + (self._calls - 1) * others) / self._calls
        return Estimate(layout, seconds, graph.peak, graph is not whole, seconds / (last or 1))

    def _ladders_of(self, layout: Layout) -> dict[str, Ladder]:
        """A split's own, as they stop at what has travelled."""
        if layout.expert > 1:
            ladders, share = self._splits["expert"].ladders, 1 / layout.tensor
        elif layout.context > 1:
            split = self._splits["context"]
            ladders, share = split.ladders, split.size / layout.tensor
        else:
            return self._ladders
        return {
            name: [(seconds * share, int(nbytes * share) + 1) for seconds, nbytes in rungs]
            for name, rungs in ladders.items()
        }

    def _travelled(self, layout: Layout) -> Counter[str]:
        """What each block saves beyond its figure without expert or context parallelism."""
        found, ours = Counter[str](), self._saved
        shares = layout.tensor if layout.sequence_parallel else 1
        if layout.expert > 1:
            theirs = self._splits["expert"].saved
            found += Counter({n: theirs[n] // shares - ours[n] for n in +self._experts})
        if layout.context > 1:
            theirs, size = self._splits["context"].saved, self._splits["context"].size
            blocks = filter(block, ours.keys() & theirs.keys())
            found += +Counter({n: theirs[n] * size // shares - ours[n] for n in blocks})
        return found

    def earlier_bytes(self, layout: Layout) -> int:
        """Of the gradients that a rank holds between calls."""
        held = self._held(layout, self._weights, layout.style == "fully_shard")
        return int(held * self._trained) * (self._calls > 1)

    def _divide(self, layout: Layout) -> list[_Share]:
        """A rank's experts have no copies along `expert`."""

        def share(weights: Mapping[str, int], inner: int, name: str) -> _Share:
            shards = layout.shards * inner if layout.style != "replicate" else 1
            copies, ranks = layout.replicas * layout.shards * inner, layout.data * layout.group
            replicas = Group(f"data{name}", copies // shards, ranks * shards // copies)
            return _Share(weights, Group(f"shard{name}", shards, ranks // copies), replicas)

        if layout.expert == 1:
            return [share(self._weights, layout.context, "")]
        own = Counter({name: nbytes // layout.expert for name, nbytes in self._experts.items()})
        dense = share(self._weights - self._experts, layout.context * layout.expert, "")
        return [dense, share(own, layout.context, " of experts")]

    def _held(self, layout: Layout, blocks: Collection[str], is_sharded: bool) -> int:
        """The bytes of those blocks' parameters on one rank."""
        return sum(
            sum(each.weights[name] for name in blocks) // (each.shards.size if is_sharded else 1)
            for each in self._shares(layout)
        )

    def _buffers(self, layout: Layout, blocks: Collection[str]) -> int:
        """The arena: the buckets and gathered blocks that are under way together."""
        shares = [each for each in self._shares(layout) if each.shards.size > 1]
        sizes = [size for name in blocks if (size := sum(s.weights[name] for s in shares))]
        if not sizes:
            return 0
        usual, group = (
            max(int(statistics.median(sizes)), min(_BUCKET, sum(sizes) // 16)),
            shares[0].shards,
        )
        inner, span = self._costs.hardware.network[0], group.size * group.stride
        is_near = inner.sums is not None and span <= (inner.ranks or span)  # nothing starts early
        count = 4 if layout.style == "fully_shard" and not is_near else 2
        held = max(sum(sorted(sizes)[-2:]), usual * count)
        is_packed = usual // group.size < _TENSORS_IN_BLOCK * nccl.NcclTransport.message_bytes
        return held * (2 if is_packed and self._costs.hardware.backend == "nccl" else 1)

    def _data_parallel(self, layout: Layout, scale: float) -> GraphSummary:
        is_full, total = layout.style == "fully_shard", max(self.parameter_bytes, 1)
        share = self._held(layout, self._weights, True) / total
        factors = np.ones(len(self._graph.before))
        factors[[ACTIVATIONS, OPTIMIZER]] = scale, share
        factors[PARAMETERS] = self._held(layout, self._weights, is_full) / total
        factors[GRADIENTS] = 0 if layout.leaves_unreduced else share
        fixed = bytes_of(COMMUNICATION, self._buffers(layout, self._weights))
        fixed += bytes_of(GRADIENTS, 0 if factors[GRADIENTS] else self._gradients * share)

        def level(vector: Bytes) -> Bytes:
            return (vector * factors).astype(np.int64) + fixed

        spans, travelled, held = [], self._travelled(layout), bytes_of(ACTIVATIONS, 0)
        for span in self._graph.spans:
            seconds = span.seconds * (share if span.phase == "update" else scale)
            change = bytes_of(ACTIVATIONS, travelled[span.block])
            peak = held + change * (span.phase == "forward")
            held = peak - change * (span.phase == "backward")
            levels = level(span.peak + peak), level(span.after + held)
            spans.append(Span(span.phase, span.block, seconds, *levels))
        found = [
            replace(each, nbytes=int(each.nbytes * scale)) if each.purpose == "activation" else each
            for each in self._graph.collectives
        ]
        found += self._exchanges(layout, scale)
        found += (each for share in self._shares(layout) for each in self._of_state(layout, share))
        return GraphSummary(level(self._graph.before), spans, found)

    def _exchanges(self, layout: Layout, scale: float) -> Iterator[Collective]:
        """Tokens on their way to experts, and attention's operands. None overlaps compute."""
        places = {(span.phase, span.block): i for i, span in enumerate(self._graph.spans)}
        groups = (
            Group("context", layout.context, layout.tensor),
            Group("expert", layout.expert, layout.tensor * layout.context),
        )
        for group in (each for each in groups if each.size > 1):
            split = self._splits[group.name]
            for span, each in split.exchanges:
                nbytes, at = each.nbytes * scale, places.get((span.phase, span.block), 0)
                if group.name == "context":  # a swap carries a share, and the others all
                    nbytes *= split.size if each.kind == "all_to_all" else group.size
                    nbytes /= layout.tensor
                about = each.kind, group, int(nbytes), "activation", span.phase, ""
                yield Collective(*about, at + 0.5, at + 0.5, at)

    def _of_state(self, layout: Layout, share: _Share) -> Iterator[Collective]:
        """Gathers start one bucket ahead, and a reduction has the next bucket in which to end."""
        spans, shard = self._graph.spans, share.shards
        update = next((i for i, span in enumerate(spans) if span.phase == "update"), len(spans))
        is_full = layout.style == "fully_shard"
        enough = min(self.parameter_bytes // 16, _BUCKET) if is_full else _BUCKET
        enough = nccl.BUCKET_BYTES if self._costs.hardware.backend == "nccl" else enough
        previous = 0
        for phase in ("forward", "backward"):
            buckets: list[list[int]] = []  # first span, the span after the last, bytes
            for index, span in enumerate(spans):
                if span.phase == phase and (size := share.weights[span.block]):
                    if not buckets or buckets[-1][2] >= enough:
                        buckets.append([index, index, 0])
                    buckets[-1][1:] = index + 1, buckets[-1][2] + size
            for number, (first, end, size) in enumerate(buckets):
                if is_full and shard.size > 1 and (phase == "forward" or number >= 2):
                    sent = int(size * self._gathered)
                    yield Collective(
                        "all_gather", shard, sent, "parameter", "", "", previous, first
                    )
                previous = first
                following = buckets[number + 1][1] if number + 1 < len(buckets) else update
                for kind, nbytes, group in share.reductions(int(size * self._trained)):
                    if phase == "backward":
                        due = following if kind == "reduce_scatter" else update
                        yield Collective(kind, group, nbytes, "gradient", "", "", end, due)
        if layout.style == "shard_update" and shard.size > 1:
            sent = int(sum(share.weights.values()) * self._trained)
            yield Collective("all_gather", shard, sent, "update", "", "", update, np.inf)

    def _cut(self, count: int) -> list[_Stage]:
        """A span without parameters goes with the unit that ran before it in the forward pass."""
        spans, numbers = self._graph.spans, {name: i for i, name in enumerate(self._units)}
        seconds = np.array([span.seconds * (span.phase != "update") for span in spans])
        for each in self._graph.collectives:
            seconds[each.span] += self._costs.curve(each.kind, each.group, each.purpose)(
                each.nbytes
            )
        units, latest = [0], dict[str, int]()
        for span in spans:
            if span.phase == "forward":
                latest[span.block] = max(units[-1], numbers.get(span.block, 0))
            units.append(latest.get(span.block, units[-1]))
        weights = np.bincount(units[1:], seconds)
        homes = balance([int(each * 1e9) + 1 for each in weights], count)
        levels = [self._graph.before[ACTIVATIONS], *(span.after[ACTIVATIONS] for span in spans)]
        stages = []
        for stage in range(count):
            total, level, saved, peak = 0.0, 0, 0, 0
            for index, span in enumerate(spans):
                if homes[units[index + 1]] == stage and span.phase != "update":
                    total += seconds[index]
                    peak = max(peak, level + span.peak[ACTIVATIONS] - levels[index])
                    level += levels[index + 1] - levels[index]
                    saved = level if span.phase == "forward" else saved
            blocks = [name for name in self._weights if homes[numbers.get(name, 0)] == stage]
            stages.append(_Stage(total, saved, peak, blocks))
        return stages

    @functools.cached_property
    def _passed_bytes(self) -> int:
        """What a block keeps when all of it is recomputed is its input, which stages pass."""
        name = self._units[len(self._units) // 2]
        freed = sum(nbytes for _, nbytes in self._ladders.get(name, ()))
        return max(self._saved.get(name, 0) - freed, 0)

    def _pipeline(self, layout: Layout, scale: float, limit: int) -> Estimate:
        costs, count, spans = self._costs, layout.microbatches, self._graph.spans
        update = sum(span.seconds for span in spans if span.phase == "update")
        exchanging, is_full = dict[str, float](), layout.style == "fully_shard"
        for each in self._exchanges(layout, scale):
            seconds = costs.collective_seconds(each.kind, each.nbytes, each.group)
            exchanging[spans[each.span].block] = exchanging.get(spans[each.span].block, 0) + seconds
        all_ladders, travelled = self._ladders_of(layout), self._travelled(layout)
        turns, endings, peaks, recomputes = [], [], [], False
        for index, stage in enumerate(self._stages(layout.stages)):
            parameters, shards = (self._held(layout, stage.blocks, each) for each in (False, True))
            share = shards / max(sum(self._weights[name] for name in stage.blocks), 1)
            gradients, in_flight = (
                int(parameters * self._trained),
                min(count, layout.stages - index),
            )
            peak = bytes_of(ACTIVATIONS, ((in_flight - 1) * stage.saved + stage.peak) * scale)
            peak[ACTIVATIONS] += in_flight * scale * sum(travelled[name] for name in stage.blocks)
            # A stage holds all its parameters, as it computes with them, for the whole step.
            peak[PARAMETERS] = shards + parameters * self._gathered if is_full else parameters
            peak[PARAMETERS] += 0 if is_full else parameters * self._casts
            peak[OPTIMIZER] = sum(self._states[name] for name in stage.blocks) * share
            peak[GRADIENTS] = gradients + shards * self._trained * (
                layout.data * layout.context > 1
            )
            peak[GRADIENTS] += (
                (shards if is_full else parameters) * self._trained * (self._calls > 1)
            )
            peak[COMMUNICATION] = self._buffers(layout, stage.blocks)
            ladders = [all_ladders.get(name, []) for name in stage.blocks]
            saved = stage_savings(ladders, peak.sum() - limit, in_flight, scale)
            peak[ACTIVATIONS] -= in_flight * saved.nbytes - saved.block_bytes
            peaks.append(peak)
            recomputes |= saved.nbytes > 0
            # Each microbatch reads the weights, and adds to their gradients.
            turn = stage.seconds * scale + saved.seconds + costs.copy_seconds(2 * gradients)
            turns.append(turn + sum(exchanging.get(name, 0) for name in stage.blocks))
            ending = update * shards / self.parameter_bytes
            for part in self._shares(layout):
                nbytes = int(sum(part.weights[name] for name in stage.blocks) * self._trained)
                steps = [*part.reductions(nbytes), ("all_gather", nbytes, part.shards)]
                ending += sum(costs.collective_seconds(*each, "gradient") for each in steps)
            endings.append(ending)
        link = Group("pipeline", layout.stages, layout.tensor * layout.context * layout.expert)
        hop = costs.collective_seconds("send", self._passed_bytes * scale, link)
        hops = 2 * (layout.stages - 1) + (0 if costs.hardware.overlap else count)
        seconds = sum(turns) + (count - 1) * max(turns) + hops * hop
        mean, last = seconds + max(endings) / self._calls, seconds + max(endings)
        return Estimate(layout, mean, max(peaks, key=np.sum), recomputes, mean / (last or 1))


def _without_update(graph: GraphSummary, layout: Layout) -> GraphSummary:
    """A call that only accumulates."""
    once = ("update", "gradient") if layout.leaves_unreduced else ("update",)
    spans = [replace(s, seconds=0) if s.phase == "update" else s for s in graph.spans]
    return GraphSummary(
        graph.before, spans, [c for c in graph.collectives if c.purpose not in once]
    )
