"""Times a process group's links, with the calls that a step makes."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from spmd import collectives
from spmd._torch.loopback import thread_group
from spmd.passes.context import Context
from spmd.passes.costs import collective_call
from spmd.planning.hardware import Level, Link

_TINY = 256
# Bytes, with how often each is timed. A stall counts most in a short call, so those are many.
_OWN = (_TINY, 32), (2 * 2**20, 12)
_EXCHANGED = (_TINY, 12), (8 * 2**20, 6)


def _mean_seconds(call: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """Compute comes between the calls, as in a step, where it puts the transport to sleep.

    A step pays for the calls that the scheduler stalls, which a median would leave out, or take
    for the rule. Only the slowest is dropped.
    """
    square, runs = torch.ones(256, 256, dtype=torch.float32, device=device), []
    for _ in range(1 + repeats):  # the first brings the ranks into step
        torch.mm(square, square)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        runs.append(time.perf_counter() - start)
    return statistics.fmean(sorted(runs[1:])[:-1])


def time_group(group: str, device: torch.device) -> list[float]:
    """This rank's seconds for a sum of each size, by each route. Collective over the group."""

    def own(nbytes: int) -> Callable[[], Any]:
        term = torch.zeros(nbytes // 4, dtype=torch.float32, device=device)
        return lambda: collectives.wait(collectives.all_reduce(term, "sum", group))

    def exchanged(nbytes: int) -> Callable[[], Any]:
        scatter, gather = (
            collective_call(kind, group, device, nbytes, Context.message_bytes)
            for kind in ("reduce_scatter", "all_gather")
        )
        return lambda: (scatter(), gather())

    return [
        _mean_seconds(route(nbytes), device, repeats)
        for route, sizes in ((own, _OWN), (exchanged, _EXCHANGED))
        for nbytes, repeats in sizes
    ]


def fitted(ranks: int | None, size: int, seconds: list[float]) -> Level:
    """The level on which the cost model gives a group of `size` the times of `time_group`."""

    def link(nbytes: int, short: float, long: float) -> Link:
        sent = 2 * nbytes * (size - 1) / size
        return Link(sent / max(long - short, long / 4), short / (2 * math.ceil(math.log2(size))))

    own = link(_OWN[-1][0], *seconds[:2])
    return Level(ranks, own, link(_EXCHANGED[-1][0], *seconds[2:]))


def loopback() -> Level:
    """Two threads stand for two ranks of this machine."""
    store, finished = dist.HashStore(), threading.Barrier(2, timeout=30)

    def play(rank: int) -> list[float]:
        with thread_group(store, rank, 2) as group:
            seconds = time_group(group, torch.device("cpu"))
            finished.wait()  # an end must outlast the other's last wait
        return seconds

    with ThreadPoolExecutor(2) as threads:
        return fitted(
            None, 2, list(map(statistics.fmean, zip(*threads.map(play, range(2)), strict=True)))
        )
