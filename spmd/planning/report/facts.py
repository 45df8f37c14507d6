"""Turns a program's summary into the plain data of a report.

Keys that start with an underscore are only drawn from, and are left out of the JSON.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from spmd.cost.memory import KINDS
from spmd.cost.model import CostModel, ring
from spmd.modes import ParallelMode
from spmd.planning.report.tables import shortfall
from spmd.planning.summary import ProgramSummary, Stage
from spmd.planning.timeline import Run, Timeline, simulate
from spmd.runtime.history import Build
from spmd.runtime.step import Step

_MOST_BARS = 600  # in one lane of the timeline; beyond that, neighbours merge
_MOST_POINTS = 600


def facts(
    summary: ProgramSummary,
    costs: CostModel,
    step: Step,
    mode: ParallelMode,
    builds: Sequence[Build],
    limit: int | None,
    measured: float | None = None,
) -> dict[str, Any]:
    times, hardware = simulate(summary, costs), costs.hardware
    peaks = [stage.peak for stage in summary.stages]
    fullest = max(range(len(peaks)), key=lambda index: peaks[index].sum())
    peak, kinds = int(peaks[fullest].sum()), [kind.replace(" ", "_") for kind in KINDS]
    curve = map(list, zip(*_curve(times.stages[fullest]), strict=True))
    stages = [_stage(*each, times) for each in zip(summary.stages, times.stages, strict=True)]
    parameters = list(_parameters(summary.stages))
    seconds: Counter[str] = Counter()
    for build in builds:
        seconds.update(build.seconds)
    predicted = ["peak_bytes", "over_bytes", "memory", "stages", "predicted_seconds", "layouts"]
    predicted += ["tokens_per_second", "utilisation"]
    spans = (span for stage in summary.stages for task in stage.tasks for span in task.graph.spans)
    ideal, whole = sum(span.ideal for span in spans) / len(stages), times.seconds or math.inf
    over = max(peak - limit, 0) if limit else 0
    return {
        "step": step._name,
        "mode": repr(mode),
        "world_size": math.prod(group.size for group in summary.mesh),
        "mesh": [{"name": group.name, "size": group.size} for group in summary.mesh],
        "hardware": {"name": hardware.name, "source": hardware.source},
        "predicted": predicted + ["step_seconds"] * (measured is None),
        "step_seconds": times.seconds if measured is None else measured,
        "predicted_seconds": times.seconds,
        "tokens_per_second": summary.tokens / whole if summary.tokens else None,
        "utilisation": ideal / whole,
        "stage": fullest,
        "peak_bytes": peak,
        "state_bytes": stages[fullest]["state_bytes"],
        "limit_bytes": limit,
        "over_bytes": over,
        "advice": shortfall(peaks[fullest]) if over else None,
        "recomputes": summary.recomputes,
        "memory": {
            "at_peak": dict(zip(kinds, peaks[fullest].tolist(), strict=True)),
            "curve": dict(zip(["seconds", *kinds], curve, strict=True)),
        },
        "parameter_count": sum(math.prod(each["shape"]) for each in parameters),
        "parameters": parameters,
        "collectives": list(_collectives(times.stages[fullest])),
        "stages": stages,
        "fallbacks": list(map(str, summary.fallbacks)),
        "recompiles": [
            {"call": each.call, "reason": each.reason} for each in builds if each.reason
        ],
        "compile_seconds": dict(seconds),
        "notes": list(summary.notes),
        "layouts": [],
        "_layouts": [],  # the `Layout` of each
        "_lanes": [_lanes(runs, costs, times.seconds) for runs in times.stages],
    }


def _stage(stage: Stage, runs: Sequence[Run], timeline: Timeline) -> dict[str, Any]:
    busy = sum(span.seconds for task in stage.tasks for span in task.graph.spans)
    inside = timeline.handshakes + sum(run.times.seconds for run in runs)
    return {
        "peak_bytes": int(stage.peak.sum()),
        "state_bytes": sum(each.nbytes for each in stage.state),
        "compute_seconds": busy,
        "waiting_seconds": max(inside - busy, 0.0),
        "bubble_seconds": max(timeline.seconds - inside, 0.0),
    }


def _parameters(stages: Sequence[Stage]) -> Iterator[dict[str, Any]]:
    for index, stage in enumerate(stages):
        state_bytes: Counter[str] = Counter()
        placements = {}
        for each in stage.state:
            if each.role == "optimizer":
                state_bytes[each.owner] += each.nbytes
                if not each.is_count:
                    placements[each.owner] = each.placement
        for each in (each for each in stage.state if each.role == "parameter"):
            yield {
                "name": each.name,
                "shape": list(each.shape),
                "dtype": each.dtype.removeprefix("torch."),
                "placement": each.placement,
                "stage": index,
                "bytes": each.nbytes,
                "optimizer_placement": placements.get(each.name),
                "optimizer_bytes": state_bytes[each.name],
            }


def _collectives(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    for task, _, _ in runs:
        blocks = [span.block for span in task.graph.spans] or [""]
        for each in (*task.receives, *task.graph.collectives, *task.sends):
            yield {
                "kind": each.kind,
                "dtype": each.dtype,
                "bytes": int(each.nbytes),
                "sent_bytes": round(each.nbytes * ring(each.kind, each.group.size)[1]),
                "group": each.group.name,
                "group_size": each.group.size,
                "phase": each.phase,
                "purpose": each.purpose,
                "module": blocks[-1 if each.kind == "send" else 0] if each.key else each.block,
                "source": each.source,
            }


def _curve(runs: Sequence[Run]) -> list[list[float]]:
    """Rows of a time and the bytes of each kind. Of points that merge, the highest is kept."""
    points = [(0.0, runs[0].task.base + runs[0].task.graph.before)]
    for task, begun, times in runs:
        for index, (start, end) in {span: bar for *bar, span in times.compute}.items():
            points.append((begun + (start + end) / 2, task.base + task.graph.spans[index].peak))
            points.append((begun + end, task.base + task.graph.spans[index].after))
    width = -(-len(points) // _MOST_POINTS)
    parts = (points[first : first + width] for first in range(0, len(points), width))
    kept = [*(max(part, key=lambda point: point[1].sum()) for part in parts), points[-1]]
    return [[float(time), *(max(int(n), 0) for n in vector)] for time, vector in kept]


def _lanes(runs: Sequence[Run], costs: CostModel, seconds: float) -> tuple[Any, Any]:
    """The bars of a stage's compute, and of its communication."""
    compute, messages = list[list[Any]](), list[list[Any]]()
    for task, begun, times in runs:
        for start, end, index in times.compute:
            span = task.graph.spans[index]
            name = span.block if task.microbatch is None else f"{task.kind} {task.microbatch}"
            compute.append([begun + start, begun + end, span.phase, name])
        ends = (costs.collective_seconds("send", each.nbytes, each.group) for each in task.sends)
        bars = times.collectives + [(times.seconds, times.seconds + end) for end in ends]
        for each, (start, end) in zip(task.graph.collectives + task.sends, bars, strict=True):
            messages.append([begun + start, begun + end, each.kind, each.group.name])
    return _merged(compute, seconds), _merged(sorted(messages), seconds)


def _merged(bars: list[list[Any]], seconds: float) -> list[list[Any]]:
    """A bar is a start, an end, a kind and a name. Merged ones keep their total length."""
    bars = [bar for bar in bars if bar[1] > bar[0]]
    if len(bars) <= _MOST_BARS:
        return bars
    merged: list[list[Any]] = []
    for start, end, kind, name in bars:
        if merged and start - merged[-1][0] < seconds / _MOST_BARS:
            merged[-1][1] += end - start
        else:
            merged.append([start, end, kind, name])
    return merged
