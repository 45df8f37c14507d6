"""A contender's ranks, in processes of their own that train when they are told to.

So no contender gains or loses by what another has done to the heap, or to the compiler's caches.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import memory
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import Workload

IS_NULL_GPU = hasattr(ctypes.CDLL(None), "null_launches")  # the tests' stand-in, which runs nothing

Server = Callable[[Connection, str, Workload], None]

_PROCESSES = multiprocessing.get_context("forkserver")
# Imported once, in a process that does nothing else and that each rank is forked from.
_PRELOADED = ["benchmarks.jobs", "torch._inductor.compile_fx", "transformers.modeling_utils"]


def prepare_processes(builds_header: bool) -> None:
    """Whoever compiled first on a new machine would otherwise pay for Inductor's C++ header."""
    os.environ["OMP_NUM_THREADS"] = "1"
    # Otherwise an import that looks for a GPU starts CUDA, which does not survive the fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    _PROCESSES.set_forkserver_preload(_PRELOADED)
    if builds_header:
        first = _PROCESSES.Process(target=_build_header)
        first.start()
        first.join()


def _build_header() -> None:
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))


class Job:
    """`cache` is a folder for Inductor, in place of the usual one. `serve` answers the requests
    on a rank, for a contender that has a loop of its own."""

    def __init__(
        self,
        contender: str,
        workload: Workload,
        ranks: int,
        cache: str | None = None,
        serve: Server | None = None,
    ) -> None:
        self._name, self._scratch = contender, tempfile.TemporaryDirectory()
        self._pipes, self._processes = list[Connection](), list[Any]()
        for rank in range(ranks):
            ours, theirs = _PROCESSES.Pipe()
            place = f"file://{self._scratch.name}/store", rank, ranks
            process = _PROCESSES.Process(
                target=_start, args=(serve or _serve, theirs, contender, workload, cache, *place)
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._scratch.cleanup()

    def train(self, steps: int) -> tuple[float, list[float]]:
        """The slowest rank's seconds for that many steps, and each one's mean loss."""
        seconds, losses = zip(*self._ask("train", steps), strict=True)
        return max(seconds), [sum(each) / len(each) for each in zip(*losses, strict=True)]

    def weigh(self) -> tuple[int, int]:
        """The fullest rank's peak during a step, and its parameters and optimizer state."""
        peaks, states = zip(*self._ask("weigh"), strict=True)
        return max(peaks), max(states)

    def _ask(self, *request: Any) -> list[Any]:
        answers: dict[Any, Any] = {}
        try:
            for pipe in self._pipes:
                pipe.send(request)
            while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
                answers |= {pipe: pipe.recv() for pipe in wait(waiting)}  # type: ignore[union-attr]
        except (EOFError, ConnectionError):
            raise SystemExit(f"A rank of {self._name} has failed.") from None
        return [answers[pipe] for pipe in self._pipes]


class _Rank:
    def __init__(self, contender: str, workload: Workload) -> None:
        self._workload, self._steps = workload, 0
        self._trainer = CONTENDERS[contender](workload)

    def train(self, steps: int) -> tuple[float, list[float]]:
        """No loss is read until the end, so the host may run ahead of a GPU."""
        trainer, rank, size = self._trainer, dist.get_rank(), dist.get_world_size()
        seeds = [(self._steps + step) * size + rank for step in range(steps)]
        batches, self._steps = list(map(self._workload.batch, seeds)), self._steps + steps
        device = torch.get_device_module(self._workload.device)
        dist.barrier()
        device.synchronize()
        start = time.perf_counter()
        losses = [trainer.step(trainer.model, trainer.opt, batch) for batch in batches]
        device.synchronize()
        return time.perf_counter() - start, [loss.item() for loss in losses]

    def weigh(self) -> tuple[int, int]:
        """On the CPU the trainer is deleted, and what outlives it does not count."""
        state = self._trainer.state_bytes()
        if self._workload.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.train(1)
            return torch.cuda.max_memory_allocated(), state
        memory.settled()
        peak = memory.peak_during(lambda: self.train(1))
        del self._trainer
        return peak - memory.settled(), state


def _start(
    serve: Server,
    pipe: Connection,
    contender: str,
    workload: Workload,
    cache: str | None,
    store: str,
    rank: int,
    ranks: int,
) -> None:
    if cache is not None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if workload.device == "cuda" else None
    if device is not None:
        torch.cuda.set_device(device)
    backend = "gloo" if device is None else "nccl"
    dist.init_process_group(backend, store, rank=rank, world_size=ranks, device_id=device)
    serve(pipe, contender, workload)


def _serve(pipe: Connection, contender: str, workload: Workload) -> None:
    server = _Rank(contender, workload)
    while True:
        method, *args = pipe.recv()
        pipe.send(getattr(server, method)(*args))
