"""Turns the race's measurements into ratios and tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.workloads import SMALL, UNSEEN, WORKLOADS

# For each contender: seconds, losses, start_seconds, peak_bytes, state_bytes.
Rows = dict[str, dict[str, Any]]
Results = dict[str, Rows]  # by workload

MEAN = "geometric mean"
NULL_GPU = "null GPU"

# A peer is the fastest of its variants, on each workload.
PEERS = {
    "DDP": ("ddp", "ddp_tuned", "ddp_compiled", "ddp_channels_last", "zero"),
    "FSDP2": ("fsdp2", "fsdp2_compiled"),
    "one device": ("local", "local_compiled"),
}
PAIRS = [
    *((ours, "DDP") for ours in ("replicate", "replicate_gloo", "shard_update", "default")),
    ("fully_shard", "FSDP2"),
    ("expert", "FSDP2"),
    ("replicate", "one device"),
]


def label(name: str) -> str:
    return name + " (small batch)" * (name in SMALL) + " (unseen)" * (name in UNSEEN)


def _counts(name: str) -> bool:
    """Means are of the workloads with real batches that the targets were set for."""
    return name not in SMALL and name not in UNSEEN


def _speedup(rows: Rows, ours: str, peer: str) -> float | None:
    """The median over rounds of two turns taken moments apart, so that drift treats both alike."""
    times = {name: row["seconds"] for name, row in rows.items() if "seconds" in row}
    ratios = (
        statistics.median(b / a for a, b in zip(times[ours], times[variant], strict=True))
        for variant in PEERS[peer]
        if ours in times and variant in times
    )
    return min(ratios, default=None)


def speedups(results: Results) -> dict[str, dict[str, float]]:
    """How many times faster we are than each peer: real batches, their mean, and then the rest."""
    found = {}
    for ours, peer in PAIRS:
        ratios = {name: x for name, rows in results.items() if (x := _speedup(rows, ours, peer))}
        real = {name: ratio for name, ratio in ratios.items() if _counts(name)}
        mean = {MEAN: statistics.geometric_mean(real.values())} if real else {}
        if ratios:
            rest = {label(name): ratio for name, ratio in ratios.items() if name not in real}
            found[f"{ours} over {peer}"] = real | mean | rest
    return found


def _speed_targets(setup: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """The least mean, and the least ratio for any workload."""
    if setup["device"] == "cuda":
        return {"replicate over one device": (1.1, 1)}
    if setup["precision"] == "bfloat16":
        return {"replicate over DDP": (1.1, 1)}
    mean = 1.5 if "AMD" in setup["hardware"] else 1.25
    return {
        "replicate over DDP": (mean, 1.1),
        "replicate_gloo over DDP": (1.2, 1),
        "fully_shard over FSDP2": (mean, 0),
        "expert over FSDP2": (1.4, 0),
    }


def targets(race: dict[str, Any]) -> Iterator[tuple[str, str, str, bool]]:
    """Each target that was measured: its name, the aim, the result, and whether it is met."""
    results = {name: rows for name, rows in race["results"].items() if _counts(name)}
    found = speedups(results)
    for pair, (mean, least) in _speed_targets(race["setup"]).items():
        if ratios := found.get(pair):
            lowest = min(ratios, key=ratios.__getitem__)
            aim = f"{mean}x" + f", none under {least}x" * bool(least)
            result = f"{ratios[MEAN]:.2f}x, lowest {ratios[lowest]:.2f}x ({lowest})"
            yield pair, aim, result, ratios[MEAN] >= mean and ratios[lowest] >= least

    large = [name for name in results if name in WORKLOADS and WORKLOADS[name].has_large_vocabulary]
    shares = [("peak_bytes", "peak with a large vocabulary", large, 0.5)]
    shares += [("start_seconds", "cold start", list(results), 1.0)] * race["setup"]["cold"]
    for key, title, names, most in shares:
        pairs = {
            name: [results[name].get(each, {}).get(key) for each in ("replicate", "ddp_compiled")]
            for name in names
        }
        if ratios := {name: pair[0] / pair[1] for name, pair in pairs.items() if all(pair)}:
            highest = max(ratios, key=ratios.__getitem__)
            aim, result = f"at most {most} of compiled DDP's", f"{ratios[highest]:.2f} ({highest})"
            yield f"replicate's {title}", aim, result, ratios[highest] <= most


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _grid(title: str, rows: dict[str, dict[str, Any]], cell: Callable[[Any], str]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [
        [name, *(cell(row[c]) if c in row else "" for c in columns)] for name, row in rows.items()
    ]
    return _table([[title, *columns], *lines]) if rows else ""


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {}
    if "seconds" in row:
        seconds = row["seconds"]
        cells["median ms"] = f"{1e3 * statistics.median(seconds):.0f}"
        cells["range"] = f"{1e3 * min(seconds):.0f}-{1e3 * max(seconds):.0f}"
        cells["start, s"] = f"{row['start_seconds']:.0f}"
    cells["peak MiB"] = f"{row['peak_bytes'] / 2**20:.0f}" if row["peak_bytes"] else "unknown"
    return cells | {"state MiB": f"{row['state_bytes'] / 2**20:.0f}"}


def workload_table(name: str, rows: Rows) -> str:
    return _grid(label(name), {contender: _cells(row) for contender, row in rows.items()}, str)


def tables(race: dict[str, Any]) -> str:
    setup, by_contender = race["setup"], dict[str, dict[str, Any]]()
    for name, rows in race["results"].items():
        for contender, row in rows.items():
            by_contender.setdefault(contender, {})[label(name)] = _cells(row)
    aims = [[*words, "yes" if is_met else "no"] for *words, is_met in targets(race)]
    parts = [
        "{hardware}, ranks: {ranks}, {precision}, torch {torch}".format(**setup),
        _table([["Target", "Aim", "Result", "Met"], *aims]) if aims else "",
    ]
    if setup["hardware"] == NULL_GPU:
        parts.append("The null GPU computes nothing, so there are no times and no losses.")
        parts.append(_grid("Peak MiB", by_contender, "{0[peak MiB]}".format))
    else:
        parts.append(_grid("Speed-up", speedups(race["results"]), "{:.2f}".format))
        parts.append(
            _grid("Median ms / peak MiB", by_contender, "{0[median ms]} / {0[peak MiB]}".format)
        )
    return "\n\n".join(filter(None, parts))
