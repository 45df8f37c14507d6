"""The kernels of the collectives that take rows to their experts' ranks, and back."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from spmd._torch.distributed import functional, resolve_group
from spmd.ir.collectives import resized, wait


def read_counts(counts: Tensor) -> Tensor:
    """The one place at which the host waits for a routing."""
    return counts.cpu()


@torch.library.impl("spmd::exchange_counts", "default")
def _(ends: Tensor, ranks: int, group: str) -> Tensor:
    counts = ends.new_zeros(2, ranks * -(-len(ends) // ranks))
    counts[0, : len(ends)] = ends
    counts[0, 1 : len(ends)] -= ends[:-1]
    dist.all_to_all_single(counts[1], counts[0], group=resolve_group(group))
    return read_counts(counts.view(2, ranks, -1))


def _start(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return functional.all_to_all_single(rows[: sum(sent)].contiguous(), received, sent, group)


@torch.library.impl("spmd::send_rows", "default")
def _(rows: Tensor, counts: Tensor, group: str) -> Tensor:
    sent, received = counts.sum(2).tolist()
    return _start(rows, sent, received, group)


@torch.library.impl("spmd::return_rows", "default")
def _(rows: Tensor, counts: Tensor, length: int, group: str) -> Tensor:
    sent, received = counts.sum(2).tolist()
    back = _start(rows, received, sent, group)
    if len(back) == length:
        return back
    # Rows whose id is past the last expert have stayed, and get zeros.
    return torch.cat([wait(back), resized(back, 0, length - len(back)).zero_()])
