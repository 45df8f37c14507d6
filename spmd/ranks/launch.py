"""Starts the process group for a program that has not."""

from __future__ import annotations

import atexit
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from spmd.ranks.control import channel, close_channel
from spmd.ranks.transport import meet


def ensure_process_group() -> bool:
    """Starts the default group under a launcher such as torchrun. Returns whether there is one."""
    if dist.is_initialized():
        return True
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return False
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
    seconds = dist.constants.default_pg_timeout.total_seconds()
    store, rank, size = next(dist.rendezvous("env://"))
    store = meet(store, rank, size, "Starting the job", seconds)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_shut_down, weakref.ref(dist.group.WORLD), os.getpid())
    channel().exchange("Starting the job", [])  # from here on, a rank that ends is seen at once
    return True


def _shut_down(started: weakref.ref[Any], pid: int) -> None:
    group = dist.group.WORLD
    if pid == os.getpid() and group is not None and group is started():
        close_channel()
        dist.destroy_process_group()
