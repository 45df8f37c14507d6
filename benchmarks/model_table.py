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
from benchmarks.ranks import say_row

STEPS = 3
MODES = {
    "replicate": lambda: spmd.DataParallel("replicate"),
    "fully_shard": lambda: spmd.DataParallel("fully_shard"),
    "default": spmd.DTensorExpandMode,
}


def _train(model: Any, step: Any, batches: list[Any]) -> dict[str, torch.Tensor]:
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    return {f"loss {i}": step(model, opt, batch).detach() for i, batch in enumerate(batches)}


def _plain(name: str, is_joined: bool, batches: list[list[Any]]) -> dict[str, torch.Tensor]:
    """One device on the joined batches, or DDP on each rank's own."""
    model = zoo.build(name)
    if is_joined:
        whole = [{key: torch.cat([b[key] for b in step]) for key in step[0]} for step in batches]
        return _train(model, zoo.train_step, whole) | model.state_dict()
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    losses = _train(ddp, zoo.train_step, [step[dist.get_rank()] for step in batches])
    for buffer in model.buffers():  # rank 0's are the ones that are saved
        dist.broadcast(buffer, 0)
    return losses | model.state_dict()


def difference(name: str, mode_name: str) -> float:
    """The most that a loss, parameter or buffer differs from the plain step's, on any rank."""
    mode = MODES[mode_name]()
    ranks = range(mode.data_size)
    batches = [[zoo.batch(name, 10 * step + rank) for rank in ranks] for step in range(STEPS)]
    model = zoo.build(name)
    step = spmd.compile(parallel_mode=mode, backend="eager")(zoo.train_step)
    actual = _train(model, step, [each[mode.data_rank] for each in batches])
    actual |= spmd.full_state_dict(model)
    expected = _plain(name, mode_name == "default", batches)
    gaps = [(actual[key] - value).abs().max().double() for key, value in expected.items()]
    largest = torch.stack(gaps).max().nan_to_num(torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()


def _cell(name: str, mode_name: str) -> str:
    try:
        return f"{difference(name, mode_name):.0e}"
    except spmd.SpmdError as error:
        return type(error).__name__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.ZOO, default=list(zoo.ZOO))
    names = parser.parse_args().models
    dist.init_process_group("gloo")

    say_row("Model", *MODES)
    say_row(*["---"] * (1 + len(MODES)))
    for name in names:
        say_row(name, *(_cell(name, mode) for mode in MODES))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
