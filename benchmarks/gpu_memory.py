"""Peak GPU memory of Llama 3 8B under "fully_shard", beside eager FSDP2 with bfloat16 parameters.

    python -m tests.cuda.nullgpu python -m benchmarks.gpu_memory
    python -m tests.cuda.nullgpu torchrun --standalone --nproc-per-node 8 -m benchmarks.gpu_memory

Without torchrun one process stands for rank 0 of `--ranks`, and its collectives do nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import spmd
from benchmarks.configs import CONFIGS
from benchmarks.ranks import say, say_row
from spmd._torch.distributed import fake_world
from spmd.comm import control, transports

CPU = torch.device("cpu")


def llama(layers: int) -> nn.Module:
    config = CONFIGS["llama3-8b"]()
    config.num_hidden_layers = layers
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def train_step(model: nn.Module, opt: torch.optim.Optimizer, ids: Tensor, update: bool) -> Tensor:
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    if update:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
    return loss.detach()


def with_fsdp2(model: Any, mesh: DeviceMesh, args: argparse.Namespace) -> Callable[..., Tensor]:
    """It reduces in bfloat16, and each accumulating call reduces too: both take least memory."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.to_empty(device="cuda")
    return train_step


def with_spmd(model: Any, mesh: DeviceMesh, args: argparse.Namespace) -> Callable[..., Tensor]:
    model.to_empty(device="cuda")  # the first call shards it
    mode = spmd.DataParallel("fully_shard", mesh=mesh)
    return spmd.compile(parallel_mode=mode, backend=args.backend, param_dtype=torch.bfloat16)(
        train_step
    )


def peaks(prepare: Any, args: argparse.Namespace) -> list[int]:
    """The most bytes allocated, from the empty model on, for each number of calls to an update."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, model, found = torch.cuda.memory_allocated(), llama(args.layers), []
    step = prepare(model, init_device_mesh("cuda", (dist.get_world_size(),)), args)
    opt = torch.optim.AdamW(model.parameters())
    ids = torch.zeros(1, args.tokens, dtype=torch.long, device="cuda")
    step(model, opt, ids, True)  # the optimizer gets its state
    for calls in args.accumulate:
        for call in range(calls):
            step(model, opt, ids, call == calls - 1)
        found.append(torch.cuda.max_memory_allocated() - before)
        torch.cuda.reset_peak_memory_stats()
    return found


class _Echo(control.Channel):
    """The other ranks, which do not exist, have what this one has."""

    def gather(self, *args: Any, **kwargs: Any) -> list[Any]:
        return super().gather(*args, **kwargs) * dist.get_world_size()


@contextlib.contextmanager
def job(ranks: int) -> Iterator[None]:
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl")
        yield
        dist.destroy_process_group()
        return
    # The buffers are NCCL's, on the fake groups.
    alone, nccl = _Echo(), functools.partial(transports.NcclTransport, device=CPU)
    with (
        fake_world(ranks),
        mock.patch.object(control, "Channel", lambda group: alone),
        mock.patch.object(transports, "Transport", nccl),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=8192, help="of each rank")
    parser.add_argument("--accumulate", type=int, nargs="+", default=[1, 2], metavar="CALLS")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    args = parser.parse_args()
    os.environ["NULLGPU_GIB"] = "140"  # as an H200. FSDP2 runs out of an H100's 80
    with job(args.ranks):
        theirs, ours = peaks(with_fsdp2, args), peaks(with_spmd, args)
        say("| Calls for each update | FSDP2, GiB | spmd, GiB | Ratio |\n|---|---|---|---|")
        for calls, fsdp2, own in zip(args.accumulate, theirs, ours, strict=True):
            say_row(calls, f"{fsdp2 / 2**30:.2f}", f"{own / 2**30:.2f}", f"{own / fsdp2:.2f}")


if __name__ == "__main__":
    main()
