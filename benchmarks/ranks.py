"""Starts a benchmark's ranks, and prints from the first."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

Work = Callable[[argparse.Namespace, str], object]


def launch(work: Work, args: argparse.Namespace, ranks: int) -> None:
    """Calls `work(args, scratch)` on new gloo ranks of one thread. They share that folder."""
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_run_rank, (ranks, work, args, scratch), nprocs=ranks)


def _run_rank(rank: int, ranks: int, work: Work, args: argparse.Namespace, scratch: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=ranks)
    work(args, scratch)
    dist.destroy_process_group()
    time.sleep(0.1)  # gloo's thread may still be freeing a tensor, which at exit would abort


def say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def say_row(*cells: object) -> None:
    """One row of a markdown table."""
    say(f"| {' | '.join(map(str, cells))} |")
