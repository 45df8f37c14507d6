"""The ways to train that the benchmark compares. Each peer has its best known settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import spmd
from benchmarks.floor import floor, own_floor
from benchmarks.workloads import Batch, Workload, train_step

RATE = 1e-4
# Inductor's switch to channels-last slows ResNet down on some CPUs, so DDP races both ways.
INDUCTOR = {"layout_optimization": False}


@dataclass
class Trainer:
    model: Any
    opt: torch.optim.Optimizer
    step: Callable[..., Tensor] = train_step

    def __call__(self, batch: Batch) -> float:
        return self.step(self.model, self.opt, batch).item()

    def state_bytes(self) -> int:
        """The parameters and optimizer state that this rank keeps."""
        states = getattr(self.opt, "optim", self.opt).state.values()
        tensors = [*self.model.parameters(), *(v for state in states for v in state.values())]
        return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)


def local(workload: Workload) -> Trainer:
    model = workload.model()
    return Trainer(model, AdamW(model.parameters(), RATE, fused=True))


def ddp(workload: Workload) -> Trainer:
    model = DistributedDataParallel(workload.model())
    return Trainer(model, AdamW(model.parameters(), RATE))


def ddp_tuned(workload: Workload) -> Trainer:
    model = DistributedDataParallel(workload.model(), gradient_as_bucket_view=True)
    return Trainer(model, AdamW(model.parameters(), RATE, fused=True))


def ddp_compiled(workload: Workload, channels_last: bool = False) -> Trainer:
    tuned = ddp_tuned(workload)
    options = {"layout_optimization": channels_last}
    return Trainer(torch.compile(tuned.model, options=options), tuned.opt)


def zero(workload: Workload) -> Trainer:
    model = DistributedDataParallel(workload.model(), gradient_as_bucket_view=True)
    return Trainer(model, ZeroRedundancyOptimizer(model.parameters(), AdamW, lr=RATE, fused=True))


def fsdp2(workload: Workload, compiled: bool = False) -> Trainer:
    model = workload.model()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    blocks: list[nn.Module] = [m for m in model.modules() if type(m).__name__ == workload.block]
    for block in blocks:
        if compiled:
            block.compile(options=INDUCTOR, dynamic=False)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return Trainer(model, AdamW(model.parameters(), RATE, fused=True))


def ours(workload: Workload, style: str | None) -> Trainer:
    def step(model: nn.Module, opt: torch.optim.Optimizer, batch: Batch) -> Tensor:
        return train_step(model, opt, batch)

    model = workload.model()
    mode = spmd.DataParallel(style) if style else None
    return Trainer(model, AdamW(model.parameters(), RATE), spmd.compile(parallel_mode=mode)(step))


CONTENDERS: dict[str, Callable[[Workload], Any]] = {
    "floor": floor,
    "own_floor": own_floor,
    "local": local,
    "ddp": ddp,
    "ddp_tuned": ddp_tuned,
    "ddp_compiled": ddp_compiled,
    "ddp_channels_last": functools.partial(ddp_compiled, channels_last=True),
    "zero": zero,
    "fsdp2": fsdp2,
    "fsdp2_compiled": functools.partial(fsdp2, compiled=True),
    "replicate": functools.partial(ours, style="replicate"),
    "shard_update": functools.partial(ours, style="shard_update"),
    "fully_shard": functools.partial(ours, style="fully_shard"),
    "default": functools.partial(ours, style=None),
}
