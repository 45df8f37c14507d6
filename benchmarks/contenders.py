"""The ways to train that the benchmark compares. Each peer has its best known settings."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import spmd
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


def _fused(model: nn.Module, workload: Workload) -> Trainer:
    return Trainer(model, AdamW(model.parameters(), RATE, fused=True), workload.step)


def _compiled(trainer: Trainer, workload: Workload, channels_last: bool = False) -> Trainer:
    options = {"layout_optimization": channels_last or workload.device != "cpu"}
    return Trainer(torch.compile(trainer.model, options=options), trainer.opt, trainer.step)


def _gathered_dtype(workload: Workload) -> torch.dtype | None:
    """On GPUs, sharded parameters are gathered and used in autocast's type."""
    return workload.autocast if workload.device == "cuda" else None


def local(workload: Workload) -> Trainer:
    return _fused(workload.model(), workload)


def ddp(workload: Workload) -> Trainer:
    model = DistributedDataParallel(workload.model())
    return Trainer(model, AdamW(model.parameters(), RATE), workload.step)


def ddp_tuned(workload: Workload) -> Trainer:
    return _fused(DistributedDataParallel(workload.model(), gradient_as_bucket_view=True), workload)


def zero(workload: Workload) -> Trainer:
    model = DistributedDataParallel(workload.model(), gradient_as_bucket_view=True)
    opt = ZeroRedundancyOptimizer(model.parameters(), AdamW, lr=RATE, fused=True)
    return Trainer(model, opt, workload.step)


def fsdp2(workload: Workload, compiled: bool = False) -> Trainer:
    model: Any = workload.model()
    mesh = init_device_mesh(workload.device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(_gathered_dtype(workload), reduce_dtype=torch.float32)
    options = INDUCTOR if workload.device == "cpu" else {}
    blocks: list[nn.Module] = [m for m in model.modules() if type(m).__name__ == workload.block]
    for block in blocks:
        if compiled:
            block.compile(options=options, dynamic=False)
        fully_shard(block, mesh=mesh, mp_policy=policy)
    if compiled and model.loss_type == "ForCausalLM":
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    return _fused(model, workload)


def ours(workload: Workload, style: str | None, experts: bool = False) -> Trainer:
    autocast, device = workload.autocast, workload.device

    def step(model: nn.Module, opt: torch.optim.Optimizer, batch: Batch) -> Tensor:
        return train_step(model, opt, batch, autocast, device)

    model = workload.model()
    kind = spmd.ExpertParallel if experts else spmd.DataParallel
    mode = kind(parallel_style=style) if style else None
    dtype = _gathered_dtype(workload) if style == "fully_shard" else None
    compiled = spmd.compile(parallel_mode=mode, param_dtype=dtype)(step)
    return Trainer(model, AdamW(model.parameters(), RATE), compiled)


def without_shared_memory(workload: Workload) -> Trainer:
    """As on ranks of different machines. The setting holds for the rest of the process."""
    os.environ["SPMD_SHARED_MEMORY"] = "0"
    return ours(workload, "replicate")


CONTENDERS: dict[str, Callable[[Workload], Trainer]] = {
    "local": local,
    "local_compiled": lambda workload: _compiled(local(workload), workload),
    "ddp": ddp,
    "ddp_tuned": ddp_tuned,
    "ddp_compiled": lambda workload: _compiled(ddp_tuned(workload), workload),
    "ddp_channels_last": lambda workload: _compiled(ddp_tuned(workload), workload, True),
    "zero": zero,
    "fsdp2": fsdp2,
    "fsdp2_compiled": functools.partial(fsdp2, compiled=True),
    "replicate": functools.partial(ours, style="replicate"),
    "replicate_gloo": without_shared_memory,
    "shard_update": functools.partial(ours, style="shard_update"),
    "fully_shard": functools.partial(ours, style="fully_shard"),
    "expert": functools.partial(ours, style="fully_shard", experts=True),
    "default": functools.partial(ours, style=None),
}
