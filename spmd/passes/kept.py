"""Gathered parameters that stay from one call to the next, until their shards change."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from spmd._torch.distributed import resolve_group
from spmd.passes.gathers import AllGather

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class KeptGather(AllGather):
    """A gather that is left out if its memory still holds the result."""

    def __init__(self, *args: Any, key: Hashable, is_written: bool) -> None:
        super().__init__(*args)
        self.results.key = key
        self.is_current = False
        self._is_written = is_written  # by this program, so the next call need not even compare

    def holds(self, shards: Sequence[Tensor]) -> bool:
        """Whether this rank's rows are the shards, bit for bit. That sees any kind of write."""
        bits = _BITS[self.dtype.itemsize]
        return all(
            torch.equal(split.shard(whole, self.rank).view(bits), shard.to(self.dtype).view(bits))
            for split, whole, shard in zip(self.splits, super().finish(), shards, strict=True)
        )

    def start(self, shards: list[Tensor]) -> None:
        if not self.is_current:
            self.results.home.is_filled = False
            super().start(shards)

    def finish(self) -> list[Tensor]:
        wholes = super().finish()
        self.results.home.is_filled = not self._is_written
        return wholes


class CheckKept:
    """Finds, in one small collective, the gathers of a group that no rank needs to repeat."""

    def __init__(self, gathers: Sequence[KeptGather]) -> None:
        self._gathers = gathers

    def __call__(self, shards: Sequence[Sequence[Tensor]]) -> None:
        filled = [gather.results.home.is_filled for gather in self._gathers]
        stale = [
            not (is_filled and gather.holds(own))
            for gather, is_filled, own in zip(self._gathers, filled, shards, strict=True)
        ]
        if any(filled):  # equal on all ranks, unlike `stale`
            counts = torch.tensor(stale, dtype=torch.int32, device=self._gathers[0].device)
            resolve_group(self._gathers[0].group).allreduce([counts]).wait()
            stale = counts.tolist()
        for gather, is_stale in zip(self._gathers, stale, strict=True):
            gather.is_current = not is_stale
