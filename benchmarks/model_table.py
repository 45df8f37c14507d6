"""Prints which unmodified models train in which mode, and how closely they match the plain step.

torchrun --standalone --nproc-per-node 2 -m benchmarks.model_table
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import torch.distributed as dist

import spmd
from benchmarks import zoo

STEPS = 3
MODES = {
    "replicate": lambda: spmd.DataParallel("replicate"),
    "fully_shard": lambda: spmd.DataParallel("fully_shard"),
    "default": spmd.DTensorExpandMode,
}


def _trained(model: Any, step: Any, batches: list[Any]) -> None:
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        step(model, opt, batch)


def _plain(name: str, is_joined: bool, batches: list[list[Any]]) -> dict[str, torch.Tensor]:
    """One device on the joined batches, or DDP on each rank's own."""
    model = zoo.build(name)
    if is_joined:
        whole = [{key: torch.cat([b[key] for b in step]) for key in step[0]} for step in batches]
        _trained(model, zoo.train_step, whole)
    else:
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        _trained(ddp, zoo.train_step, [step[dist.get_rank()] for step in batches])
    return model.state_dict()


def cell(name: str, mode: spmd.ParallelMode) -> str:
    ranks = range(mode.data_size)
    batches = [[zoo.batch(name, 10 * step + rank) for rank in ranks] for step in range(STEPS)]
    model = zoo.build(name)
    step = spmd.compile(parallel_mode=mode, backend="eager")(zoo.train_step)
    try:
        _trained(model, step, [each[mode.data_rank] for each in batches])
    except spmd.SpmdError as error:
        return type(error).__name__
    actual = spmd.full_state_dict(model)
    expected = _plain(name, isinstance(mode, spmd.DTensorExpandMode), batches)
    return f"{max((actual[key] - value).abs().max().item() for key, value in expected.items()):.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.ZOO, default=list(zoo.ZOO))
    names = parser.parse_args().models
    dist.init_process_group("gloo")

    def show(*cells: str) -> None:
        if dist.get_rank() == 0:
            print(f"| {' | '.join(cells)} |", flush=True)

    show("Model", *MODES)
    show(*["---"] * (1 + len(MODES)))
    for name in names:
        show(name, *(cell(name, mode()) for mode in MODES.values()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
