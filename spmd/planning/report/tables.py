"""The rows that the text and the page share. Those of repeated blocks fold into one."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from spmd.cost.memory import KINDS
from spmd.planning.summary import Bytes
from spmd.runtime.tuning import format_bytes

Facts = dict[str, Any]
Table = tuple[list[str], list[list[str]]]  # the heads, and the rows
_INDEX = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.|$)")
_REMEDIES = {
    "parameters": "Sharding over more ranks, or a narrower dtype, makes the parameters smaller.",
    "optimizer state": "Sharding over more ranks, or a leaner optimizer, makes that state smaller.",
    "gradients": "Sharding over more ranks, or freezing parameters, makes the gradients smaller.",
    "activations": "Fewer rows, shorter sequences or recomputation make the activations smaller.",
    "communication": "Tensor parallelism makes the blocks that are gathered and reduced smaller.",
    "other": "Smaller batches and buffers would help.",
}


def shortfall(peak: Bytes) -> str:
    """What a peak is made of, and what shrinks its largest part."""
    parts = sorted(zip(KINDS, peak.tolist(), strict=True), key=lambda item: -item[1])
    listed = ", ".join(f"{kind} {format_bytes(nbytes)}" for kind, nbytes in parts if nbytes > 0)
    return f"At its peak: {listed}. {_REMEDIES[parts[0][0]]}"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 + (seconds < 0.01)}f} ms"


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    if len(runs) > 4:
        return f"{runs[0][0]},{runs[1][0]},...,{runs[-1][1]}"
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


def _folded(
    entries: Iterable[Facts], key: str, rest: Callable[[Facts], Hashable]
) -> Iterator[tuple[str, list[Facts]]]:
    """Groups the entries that differ only in their block's number, under a name for them all."""
    groups: dict[Hashable, list[Facts]] = {}
    for entry in entries:
        groups.setdefault((tuple(_INDEX.split(entry[key], 1)), rest(entry)), []).append(entry)
    for members in groups.values():
        names = list(dict.fromkeys(each[key] for each in members))
        if len(names) == 1:
            yield names[0], members
        else:
            numbers = [int(_INDEX.findall(name)[0]) for name in names]
            yield _INDEX.sub(f"[{_ranges(numbers)}]", names[0], 1), members


def parameter_table(facts: Facts) -> Table:
    fields = "dtype", "placement", "optimizer_placement", "bytes"
    rows = []
    for name, members in _folded(
        facts["parameters"], "name", lambda each: (*each["shape"], *map(each.get, fields))
    ):
        first, place = members[0], members[0]["placement"]
        if len(facts["stages"]) > 1:
            place += f", stage {_ranges(each['stage'] for each in members)}"
        shape = f"{first['dtype']}{first['shape']}"
        state = first["optimizer_placement"] or "none"
        rows.append([name, str(len(members)), shape, place, state, format_bytes(first["bytes"])])
    return ["Parameter", "Count", "Shape", "Placement", "Optimizer state", "Each holds"], rows


def collective_table(facts: Facts) -> Table:
    """The largest totals come first."""
    fields = "kind", "dtype", "group", "phase", "purpose", "bytes", "source"
    groups = _folded(facts["collectives"], "module", lambda each: tuple(map(each.get, fields)))
    rows = []
    for name, members in sorted(groups, key=lambda group: -len(group[1]) * group[1][0]["bytes"]):
        first = members[0]
        sizes = str(len(members)), format_bytes(first["bytes"]), first["dtype"]
        group = f"{first['group']} ({first['group_size']})"
        rows.append([first["kind"], *sizes, group, first["phase"], name, first["source"]])
    heads = ["Collective", "Count", "Each", "Dtype", "Group", "Phase", "Module", "Line"]
    width = len(heads) - (not any(row[-1] for row in rows))
    return heads[:width], [row[:width] for row in rows]


def summary(facts: Facts) -> list[tuple[str, str]]:
    stage, hardware = facts["stages"][facts["stage"]], facts["hardware"]
    shares = [
        f"{name} {stage[key] / (facts['predicted_seconds'] or 1):.0%}"
        for name, key in (
            ("compute", "compute_seconds"),
            ("waiting for messages", "waiting_seconds"),
            *[("pipeline bubble", "bubble_seconds")] * (len(facts["stages"]) > 1),
        )
    ]
    time = f"{format_seconds(facts['predicted_seconds'])} predicted: {', '.join(shares)}"
    if "step_seconds" not in facts["predicted"]:
        time = f"{format_seconds(facts['step_seconds'])} measured; {time}"
    kinds = facts["memory"]["at_peak"].items()
    parts = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(n)}" for kind, n in kinds if n > 0)
    where = f" on stage {facts['stage']}" * (len(facts["stages"]) > 1)
    sent = sum(each["sent_bytes"] for each in facts["collectives"])
    speed = f"{facts['utilisation']:.0%} of the devices' full rate, predicted"
    if tokens := facts["tokens_per_second"]:
        each = tokens / facts["world_size"]
        speed = f"{tokens:,.0f} tokens a second, or {each:,.0f} for each rank, at {speed}"
    lines = [
        ("Mode", facts["mode"]),
        ("Mesh", " x ".join(f"{d['size']} {d['name']}" for d in facts["mesh"]) or "one rank"),
        ("Hardware", f"{hardware['name']}, from {hardware['source']}"),
        ("Step time", time),
        ("Speed", speed),
        ("Peak memory", f"{format_bytes(facts['peak_bytes'])} predicted{where}: {parts}"),
    ]
    if facts["over_bytes"]:
        over = f"over {format_bytes(facts['limit_bytes'])} by {format_bytes(facts['over_bytes'])}"
        lines.append(("Does not fit", f"It is {over}. {facts['advice']}"))
    stages = sorted(facts["compile_seconds"].items(), key=lambda item: -item[1])
    recompiles = [f"call {each['call']}: {each['reason']}" for each in facts["recompiles"]]
    state = f"{format_bytes(facts['state_bytes'])} on this rank"
    return [
        *lines,
        ("State", f"{state}, of a model with {facts['parameter_count']:,} parameters"),
        (
            "Messages",
            f"{len(facts['collectives']):,}, in which this rank sends {format_bytes(sent)}",
        ),
        *[("Recomputation", "some activations are made again")] * facts["recomputes"],
        ("Replicated ops", ", ".join(facts["fallbacks"]) or "none"),
        ("Recompiles", "; ".join(recompiles[-5:]) or "none"),
        ("Compile time", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in stages)),
        *(("Note", note) for note in facts["notes"]),
    ]


def layout_table(facts: Facts) -> Table:
    heads = ["Step", "Peak", "Data", "Sharded", "Pipeline", "Expert", "Context", "Tensor"]
    rows = [
        [
            format_seconds(each["step_seconds"]),
            format_bytes(each["peak_bytes"]),
            str(layout.data),
            f"{layout.shards * layout.expert * layout.context} {layout.style}"
            if layout.style != "replicate"
            else "no",
            f"{layout.stages} x {layout.microbatches}" if layout.stages > 1 else "no",
            *(str(n) if n > 1 else "no" for n in (layout.expert, layout.context, layout.tensor)),
            "yes" if each["recomputes"] else "no",
            "compiled" if each["compiled"] else "estimated",
            each["python"],
        ]
        for each, layout in zip(facts["layouts"], facts["_layouts"], strict=True)
    ]
    return [*heads, "Recompute", "Figures", "Python"], rows


def title(facts: Facts) -> str:
    ranks = facts["world_size"]
    return f"{facts['step']} on {ranks:,} rank{'s' * (ranks > 1)}"
