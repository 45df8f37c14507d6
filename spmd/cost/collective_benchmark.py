"""Times collectives on a process group, with the calls that a step makes."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from spmd._torch.distributed import functional
from spmd.backends import transport_for
from spmd.comm.arena import Arena
from spmd.comm.transports import Transport, requests
from spmd.cost.hardware import Level, Link
from spmd.cost.model import CostCurve, ring
from spmd.cost.op_benchmark import time_call
from spmd.ir import collectives
from spmd.ir.collectives import BucketedCollective

Route = Callable[[int], Callable[[], Any]]  # makes a collective of that many bytes

_TINY = 256
_SIZES = 2**21, 2**23, 2**21  # for each of a level's links


def _time_route(route: Route, device: torch.device, nbytes: int, repeats: int) -> list[float]:
    """This rank's seconds for a tiny message, which is timed more often, and for a long one.

    Compute comes between the calls, as in a step, where it puts the transport to sleep. A step pays
    for the calls that the scheduler stalls, so the mean counts. Only the slowest call is dropped.
    """
    square, means = torch.ones(128, 128, dtype=torch.float32, device=device), []
    for size, count in ((_TINY, 2 * repeats), (nbytes, repeats)):
        call, runs = route(size), []
        for _ in range(1 + count):  # the first brings the ranks into step
            for _ in range(8):
                torch.mm(square, square)
            runs.append(time_call(call, device)[1])
        means.append(statistics.fmean(sorted(runs[1:])[:-1]))
    return means


def fit_curve(nbytes: int, short: float, long: float) -> CostCurve:
    """The line through a route's two times. It rises, even if stalls made them alike."""
    return CostCurve(short, max(long - short, long / 4) / nbytes)


def time_collective(kind: str, group: str, device: torch.device, nbytes: int) -> list[float]:
    """The two times of one kind of collective. Collective over the group."""
    route = functools.partial(collective_call, kind, transport_for(group, device), device)
    return _time_route(route, device, nbytes, 4)


def time_links(transport: Transport, device: torch.device) -> list[float]:
    """The two times of a sum by each of a `Level`'s links. Collective over the group."""

    def own(nbytes: int) -> Callable[[], Any]:
        term = torch.zeros(nbytes // 4, dtype=torch.float32, device=device)
        return lambda: collectives.wait(collectives.all_reduce(term, "sum", transport.group))

    def exchanged(nbytes: int) -> Callable[[], Any]:
        scatter = collective_call("reduce_scatter", transport, device, nbytes)
        gather = collective_call("all_gather", transport, device, nbytes)
        return lambda: (scatter(), gather())

    def direct(nbytes: int) -> Callable[[], Any]:
        term = torch.zeros(nbytes // 4, dtype=torch.float32, device=device)
        return lambda: transport.direct_sum(term)

    routes = [own, exchanged, direct] if transport.sums_directly(ndim=1) else [own, exchanged]
    trials = zip(routes, _SIZES, (14, 6, 8), strict=False)  # the back end's own calls stall most
    return [seconds for route, *each in trials for seconds in _time_route(route, device, *each)]


def fit_level(ranks: int | None, size: int, everyone: Iterable[list[float]]) -> Level:
    """The level on which the cost model gives a group of `size` the times of `time_links`."""
    seconds = list(map(statistics.fmean, zip(*everyone, strict=True)))
    rounds, share = ring("all_reduce", size)
    curves = map(fit_curve, _SIZES, seconds[::2], seconds[1::2])
    return Level(ranks, *(Link(share / c.seconds_per_byte, c.latency / rounds) for c in curves))


def collective_call(
    kind: str, transport: Transport, device: torch.device, nbytes: int
) -> Callable[[], Any]:
    """A collective as the step would run it. Kinds with no form here cost as an all-reduce."""
    rows, group = max(nbytes // 4 // transport.size, 1), transport.group
    shapes = [(rows * transport.size,)]
    if kind == "broadcast":
        value = torch.zeros(shapes[0], dtype=torch.float32, device=device)
        return lambda: Transport(group).blocking(kind, 0, value)
    if kind == "all_to_all":
        sent, parts = (
            torch.zeros(shapes[0], dtype=torch.float32, device=device),
            [rows] * transport.size,
        )
        return lambda: collectives.wait(functional.all_to_all_single(sent, parts, parts, group))
    c = BucketedCollective("all_reduce", "gradient", group, torch.float32, device, shapes)
    shards = []
    if kind.startswith("all_gather"):
        c = replace(c, kind="all_gather", purpose="parameter", rows=[(rows,) * transport.size])
        shards = [torch.zeros(rows, dtype=c.dtype, device=device)]
    elif kind.startswith("reduce_scatter"):
        c = replace(c, kind="reduce_scatter", rows=[(rows,) * transport.size])
    c, total = transport.with_buffers(c), 0
    for buffer in filter(None, dict.fromkeys((c.source, c.result, c.scratch))):
        buffer.offset, total = total, total + buffer.nbytes
    arena, request = Arena(total, device, transport.shares_memory), requests.bind(c, transport)
    arena.memory.zero_()
    request.attach({(device, None): arena})

    def run() -> None:
        request.start(shards)
        request.finish()

    return run
