"""Races spmd against DDP, ZeRO and FSDP2: `python -m benchmarks.race`. It starts its own ranks."""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._inductor.utils import clear_caches

from benchmarks import memory, report
from benchmarks.contenders import CONTENDERS, Trainer
from benchmarks.ranks import launch
from benchmarks.workloads import UNSEEN, WORKLOADS, Batch, Workload

MODELS = WORKLOADS | UNSEEN
WARM_UP = 3  # DDP rebuilds its buckets in its second step
LOSS_TOLERANCE = 1e-3


def over_ranks(values: list[float], op: Any = dist.ReduceOp.MAX) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def warm_up(name: str, workload: Workload, batches: list[Batch]) -> tuple[Trainer, dict[str, Any]]:
    dist.barrier()
    start = time.perf_counter()
    trainer = CONTENDERS[name](workload)
    losses = [trainer(batch) for batch in batches[:2]]
    (seconds,) = over_ranks([time.perf_counter() - start])
    losses += [trainer(batch) for batch in batches[2:]]
    return trainer, {"second_step_seconds": seconds, "losses": losses, "seconds": []}


def take_turns(trainers: dict[str, Trainer], batches: list[Batch], rows: dict[str, Any]) -> None:
    """One step of each contender for each batch, in an order that changes from round to round."""
    order = random.Random(0)
    for batch in batches:
        for name in order.sample(list(trainers), len(trainers)):
            dist.barrier()
            start = time.perf_counter()
            rows[name]["losses"].append(trainers[name](batch))
            rows[name]["seconds"].append(time.perf_counter() - start)


def weigh(trainers: dict[str, Trainer], name: str, batch: Batch) -> list[float]:
    """Removes a contender. Its peak is the most in use during a step, less what outlives it."""
    state = trainers[name].state_bytes()
    memory.settled()
    peak = memory.peak_during(lambda: trainers[name](batch))
    del trainers[name]
    return over_ranks([peak - memory.settled(), state])


def check_losses(workload: Workload, rows: dict[str, Any]) -> None:
    """All must have trained alike, except where they are meant to differ."""
    exempt = {"local", "floor", "own_floor"}
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in workload.model().modules()):
        exempt.add("default")  # it normalises over the global batch
    names = [name for name in rows if name not in exempt]
    for name in names[1:]:
        mine, theirs = rows[name]["losses"], rows[names[0]]["losses"]
        pairs = list(zip(mine, theirs, strict=True))[: workload.comparable_steps]
        error = max(abs(a / b - 1) for a, b in pairs)
        if not math.isfinite(sum(mine) + sum(theirs)) or error > LOSS_TOLERANCE:
            raise SystemExit(f"The losses of {name} and {names[0]} differ:\n{mine}\n{theirs}")


def race(name: str, args: argparse.Namespace, scratch: str) -> dict[str, Any]:
    workload = MODELS[name]
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = [workload.batch(step * size + rank) for step in range(WARM_UP + args.steps)]
    trainers, rows = {}, {}
    torch.compiler.reset()
    for contender in args.contenders:
        if args.cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/{name}-{contender}"
            clear_caches()
        if rank == 0:
            print(f"{name}: preparing {contender}", flush=True)
        trainers[contender], rows[contender] = warm_up(contender, workload, batches[:WARM_UP])
    take_turns(trainers, batches[WARM_UP:], rows)
    for contender, row in rows.items():
        row["seconds"] = over_ranks(row["seconds"])
        row["losses"] = [loss / size for loss in over_ranks(row["losses"], dist.ReduceOp.SUM)]
        row["peak_bytes"], row["state_bytes"] = map(int, weigh(trainers, contender, batches[0]))
    if rank == 0:
        print(f"\n{report.workload_table(name, rows)}\n", flush=True)
    return rows


def run_rank(args: argparse.Namespace, scratch: str) -> None:
    rank = dist.get_rank()
    # Whoever compiled first would otherwise pay for Inductor's imports and precompiled header.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    cache = "empty for each contender" if args.cold else "as found (--cold empties it)"
    setup = {"torch": torch.__version__, "machine": platform.machine(), "cpus": os.cpu_count()}
    setup |= {"ranks": args.ranks, "cache": cache}
    results = {}
    for name in args.workloads:
        results[name] = race(name, args, scratch)
        if rank == 0:  # after each workload, so that an interrupted race leaves its figures
            summary = {"setup": setup, "speedups": report.speedups(results), "results": results}
            args.json.write_text(json.dumps(summary, indent=1))
    if rank == 0:
        print(f"{report.speedup_table(results)}\n\nInductor's cache: {cache}")
        print(f"Wrote {args.json}", flush=True)
    dist.barrier()
    for name, rows in results.items():
        check_losses(MODELS[name], rows)


def main(run: Callable[..., None] = run_rank) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=MODELS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--ranks", type=int, default=2, help="processes of one thread each")
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each contender")
    parser.add_argument("--cold", action="store_true", help="an empty cache for each contender")
    parser.add_argument("--json", type=Path, default=Path("race.json"), help="the file to write")
    args = parser.parse_args()
    if args.ranks < 1 or args.steps < 2:
        parser.error("--ranks must be at least 1, and --steps at least 2")
    if not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    args.contenders = list(dict.fromkeys(args.contenders))
    launch(run, args, args.ranks)


if __name__ == "__main__":
    main()
