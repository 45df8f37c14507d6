"""Time to the second step, cold and warm, beside compiled DDP: `python -m benchmarks.compile_time`.

Each figure comes from new ranks, and is the slowest rank's time for its first two steps. The model
is built and the process group started before the clock starts. "Cold" is an empty
`TORCHINDUCTOR_CACHE_DIR`, and "warm" the folder that the cold run left. Inductor keeps its
precompiled header outside that folder, so no run builds it.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.contenders import CONTENDERS
from benchmarks.ranks import say, say_row
from benchmarks.workloads import WORKLOADS, Workload

PEER = "ddp_compiled"
STYLES = ("shard_update", "replicate", "fully_shard", "default")
RATIOS = ("peer", "warm", "depth")
SHALLOW, DEEP = 4, 32
LOSS_TOLERANCE = 1e-3
# Imported once, in a process that does nothing else and that each rank is forked from.
PRELOADED = [
    "benchmarks.contenders",
    *(f"transformers.models.{name}.modeling_{name}" for name in WORKLOADS),
]


def with_depth(workload: Workload, layers: int) -> Workload:
    def build() -> nn.Module:
        usual = workload.build()
        usual.config.num_hidden_layers = layers
        model = type(usual)(usual.config)
        model.loss_type = usual.loss_type
        return model

    return dataclasses.replace(workload, build=build)


def run_rank(rank: int, ranks: int, case: tuple[str, str, int], cache: str, scratch: str) -> None:
    name, contender, layers = case
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=ranks)
    workload = with_depth(WORKLOADS[name], layers) if layers else WORKLOADS[name]
    trainer = CONTENDERS[contender](workload)
    batches = [workload.batch(step * ranks + rank) for step in range(2)]
    dist.barrier()
    start = time.perf_counter()
    losses = [trainer(batch) for batch in batches]
    Path(scratch, f"{rank}.json").write_text(json.dumps([time.perf_counter() - start, losses]))
    dist.barrier()
    dist.destroy_process_group()


def measure(
    ranks: int, cache: str, name: str, contender: str, layers: int = 0
) -> tuple[float, list[float]]:
    """The seconds to the end of the second step, and both steps' losses over the ranks."""
    with tempfile.TemporaryDirectory() as scratch:
        args = ranks, (name, contender, layers), cache, scratch
        torch.multiprocessing.start_processes(run_rank, args, ranks, start_method="forkserver")
        rows = [json.loads(Path(scratch, f"{rank}.json").read_text()) for rank in range(ranks)]
    losses = [statistics.mean(each) for each in zip(*(row[1] for row in rows), strict=True)]
    return max(row[0] for row in rows), losses


def times(name: str, args: argparse.Namespace, scratch: str) -> dict[str, float]:
    """The seconds of each run that the chosen ratios need."""
    runs = {}
    if {"peer", "warm"} & set(args.ratios):
        runs["cold"] = measure(args.ranks, f"{scratch}/{name}", name, args.style)
    if "warm" in args.ratios:
        runs["warm"] = measure(args.ranks, f"{scratch}/{name}", name, args.style)
        if runs["warm"][1] != runs["cold"][1]:
            raise SystemExit(f"The losses of {name} differ between a cold and a warm cache: {runs}")
    if "peer" in args.ratios:
        runs["peer"] = measure(args.ranks, f"{scratch}/{name}-peer", name, PEER)
        pairs = zip(runs["peer"][1], runs["cold"][1], strict=True)
        # The default mode normalises over the global batch, unlike DDP.
        if args.style != "default" and any(abs(a / b - 1) > LOSS_TOLERANCE for a, b in pairs):
            raise SystemExit(f"The losses of {name} differ from those under DDP: {runs}")
    if "depth" in args.ratios and name in args.deep:
        for run, layers in (("shallow", SHALLOW), ("deep", DEEP)):
            runs[run] = measure(args.ranks, f"{scratch}/{name}-{run}", name, args.style, layers)
    return {run: seconds for run, (seconds, _) in runs.items()}


def build_header() -> None:
    """Whoever compiled first on a new machine would otherwise pay for it."""
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))


def main() -> None:
    deep = [name for name in WORKLOADS if name != "resnet"]  # whose blocks differ from each other
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ratios", nargs="+", choices=RATIOS, default=list(RATIOS))
    parser.add_argument(
        "--deep", nargs="+", choices=deep, default=deep, help="those to run at two depths"
    )
    parser.add_argument("--style", choices=STYLES, default=STYLES[0])
    parser.add_argument("--ranks", type=int, default=2, help="processes of one thread each")
    args = parser.parse_args()
    if args.ranks < 1:
        parser.error("--ranks must be at least 1")
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    first = context.Process(target=build_header)
    first.start()
    first.join()

    columns = {"peer": "DDP compiled, cold", "cold": "Cold", "warm": "Warm"}
    columns |= {"shallow": f"{SHALLOW} layers", "deep": f"{DEEP} layers"}
    ratios = {
        "Cold / DDP": ("cold", "peer"),
        "Warm / cold": ("warm", "cold"),
        f"{DEEP} / {SHALLOW} layers": ("deep", "shallow"),
    }
    say(f"Seconds to the end of the second step: {args.style} on {args.ranks} ranks\n")
    say_row("Workload", *columns.values(), *ratios)
    say_row(*["---"] * (1 + len(columns) + len(ratios)))
    found: dict[str, list[float]] = {title: [] for title in ratios}
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict.fromkeys(args.workloads):
            seconds = times(name, args, scratch)
            cells = [f"{seconds[run]:.1f}" if run in seconds else "" for run in columns]
            for title, (top, bottom) in ratios.items():
                is_measured = top in seconds and bottom in seconds
                found[title] += [seconds[top] / seconds[bottom]] if is_measured else []
                cells.append(f"{found[title][-1]:.2f}" if is_measured else "")
            say_row(name, *cells)
    means = [f"{statistics.geometric_mean(each):.2f}" if each else "" for each in found.values()]
    say_row("Geometric mean", *[""] * len(columns), *means)


if __name__ == "__main__":
    main()
