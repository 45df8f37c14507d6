"""Turns the race's measurements into ratios and tables."""

from __future__ import annotations

import statistics
from typing import Any

# For each workload and contender: seconds, losses, second_step_seconds, peak_bytes, state_bytes.
Results = dict[str, dict[str, dict[str, Any]]]

PAIRS = [
    ("replicate", "ddp"),
    ("replicate", "ddp_tuned"),
    ("replicate", "ddp_compiled"),
    ("replicate", "ddp_channels_last"),
    ("shard_update", "replicate"),
    ("shard_update", "ddp_tuned"),
    ("shard_update", "ddp_compiled"),
    ("shard_update", "zero"),
    ("fully_shard", "fsdp2"),
    ("fully_shard", "fsdp2_compiled"),
    ("default", "ddp_tuned"),
    ("floor", "replicate"),
    ("floor", "shard_update"),
    ("own_floor", "replicate"),
    ("own_floor", "shard_update"),
]


def speedups(results: Results) -> dict[str, dict[str, float]]:
    """How many times faster one contender is than another.

    Each ratio is the median over rounds of two steps taken moments apart, so that a machine whose
    speed drifts treats both alike.
    """
    found = {}
    for ours, peer in PAIRS:
        ratios = {
            workload: statistics.median(
                theirs / mine
                for mine, theirs in zip(rows[ours]["seconds"], rows[peer]["seconds"], strict=True)
            )
            for workload, rows in results.items()
            if ours in rows and peer in rows
        }
        if ratios:
            mean = statistics.geometric_mean(ratios.values())
            found[f"{ours} over {peer}"] = {**ratios, "geometric mean": mean}
    return found


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def workload_table(name: str, contenders: dict[str, dict[str, Any]]) -> str:
    rows = [[name, "median ms", "quartiles", "peak MiB", "state MiB", "second step, s"]]
    for contender, row in contenders.items():
        low, median, high = (1e3 * q for q in statistics.quantiles(row["seconds"], n=4))
        rows.append(
            [
                contender,
                f"{median:.0f}",
                f"{low:.0f}-{high:.0f}",
                f"{row['peak_bytes'] / 2**20:.0f}" if row["peak_bytes"] else "unknown",
                f"{row['state_bytes'] / 2**20:.1f}",
                f"{row['second_step_seconds']:.1f}",
            ]
        )
    return _table(rows)


def speedup_table(results: Results) -> str:
    columns = [*results, "geometric mean"]
    rows = [
        [pair, *(f"{ratios[column]:.2f}" for column in columns)]
        for pair, ratios in speedups(results).items()
    ]
    return _table([["speed-up", *columns], *rows]) if rows else ""
