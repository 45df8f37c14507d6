"""Races spmd against DDP and FSDP2: `python -m benchmarks.race`. It starts its own ranks.

The results go to a JSON file after each workload. Those of other workloads in it are kept.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import random
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import IS_NULL_GPU, Job, prepare_processes
from benchmarks.workloads import (
    LARGE,
    MIXTURES,
    REAL,
    SMALL,
    UNSEEN,
    WORKLOADS,
    Workload,
    check_losses,
)

DEFAULT_WORKLOADS = {"cpu": [*REAL, *MIXTURES, "llama", *UNSEEN], "cuda": list(LARGE)}
START_UP = 2  # the steps that compile. The optimizer's state is made in the first.


def usual_contenders(workload: Workload, ranks: int) -> list[str]:
    if ranks == 1:
        return ["local", "local_compiled", "replicate"]
    if workload.is_mostly_experts:
        return ["fsdp2", "fsdp2_compiled", "expert"]
    names = ["ddp_tuned", "ddp_compiled", "fsdp2", "fsdp2_compiled", "replicate", "fully_shard"]
    if workload.device == "cpu":
        names += ["replicate_gloo", *["ddp_channels_last"] * workload.has_convolutions]
    # DDP's ranks compare their models, and the null GPU carries no values.
    return [name for name in names if not (IS_NULL_GPU and name.startswith("ddp"))]


def race(name: str, workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    """On CPUs, whose speed drifts, the contenders take turns. A GPU has room for one at a time."""
    names = args.contenders or usual_contenders(workload, args.ranks)
    rows: dict[str, Any] = {}
    for group in [names] if workload.device == "cpu" else [[each] for each in names]:
        with contextlib.ExitStack() as stack:
            jobs = {}
            for contender in group:
                print(f"{name}: preparing {contender}", flush=True)
                cache = stack.enter_context(tempfile.TemporaryDirectory()) if args.cold else None
                jobs[contender] = stack.enter_context(Job(contender, workload, args.ranks, cache))
                seconds, losses = jobs[contender].train(START_UP)
                rows[contender] = {"start_seconds": seconds, "losses": losses, "seconds": []}
            take_turns(jobs, rows, args.rounds, steps_in_turn(name, workload))
            for contender, job in jobs.items():
                rows[contender]["peak_bytes"], rows[contender]["state_bytes"] = job.weigh()
    return rows


def steps_in_turn(name: str, workload: Workload) -> int:
    """Short steps are timed several at once, since the first finds the caches cold."""
    return 4 if workload.device == "cuda" or name in SMALL else 1


def take_turns(jobs: dict[str, Job], rows: dict[str, Any], rounds: int, steps: int) -> None:
    """The order changes from round to round."""
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            seconds, losses = jobs[name].train(steps)
            rows[name]["losses"] += losses
            rows[name]["seconds"].append(seconds / steps)


def describe(args: argparse.Namespace) -> dict[str, Any]:
    """Results are comparable only if all this is equal."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    processor = found[1] if found else platform.processor()
    hardware = f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} CPUs"
    if args.device == "cuda":
        hardware = report.NULL_GPU if IS_NULL_GPU else torch.cuda.get_device_name()
    setup = {"device": args.device, "hardware": hardware, "torch": torch.__version__}
    return setup | {"ranks": args.ranks, "precision": args.precision, "cold": args.cold}


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Any]]:
    """The arguments, and the race that they add to."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=DEFAULT_WORKLOADS, default="cpu")
    add("--precision", choices=["float32", "bfloat16"], help="the second, autocast, on GPUs")
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--ranks", type=int, help="2 processes of one thread each, or one for each GPU")
    add("--rounds", type=int, default=5, help="timed turns of each contender")
    add("--cold", action="store_true", help="an empty cache for each contender")
    add("--json", type=Path, default=Path("race.json"), help="the file to write, or to add to")
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if args.device == "cuda" else None
    args.ranks = args.ranks if args.ranks is not None else gpus or 2
    args.precision = args.precision or ("float32" if gpus is None else "bfloat16")
    args.workloads = list(dict.fromkeys(args.workloads or DEFAULT_WORKLOADS[args.device]))
    args.contenders = list(dict.fromkeys(args.contenders or ()))
    if args.ranks < 1 or args.rounds < 2:
        parser.error("--ranks must be at least 1, and --rounds at least 2")
    if gpus is not None and gpus < args.ranks:
        parser.error(f"--device cuda needs a GPU for each rank, and torch finds {gpus}")
    if args.ranks > 1 and {"local", "local_compiled"} & set(args.contenders):
        parser.error("local and local_compiled train on one device: pass --ranks 1")
    if not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    summary = {"setup": describe(args), "results": {}}
    if args.json.exists():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            earlier = json.loads(args.json.read_bytes())
            if earlier["setup"] == summary["setup"]:
                return args, summary | {"results": dict(earlier["results"])}
        parser.error(f"--json: {args.json} is no race with {summary['setup']}. Name another file.")
    return args, summary


def main() -> None:
    args, summary = parse_arguments()
    prepare_processes(builds_header=args.cold)
    autocast = torch.bfloat16 if args.precision == "bfloat16" else None
    is_null = summary["setup"]["hardware"] == report.NULL_GPU
    for name in args.workloads:
        workload = dataclasses.replace(WORKLOADS[name], device=args.device, autocast=autocast)
        rows = race(name, workload, args)
        if is_null:  # only its memory is a GPU's
            rows = {
                contender: {key: value for key, value in row.items() if key.endswith("_bytes")}
                for contender, row in rows.items()
            }
        print(f"\n{report.workload_table(name, rows)}\n", flush=True)
        if not is_null:
            check_losses(workload, rows)
        summary["results"][name] = rows
        args.json.write_text(json.dumps(summary, indent=1))
    print(f"{report.tables(summary)}\n\nWrote {args.json}")


if __name__ == "__main__":
    main()
