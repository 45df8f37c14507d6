"""Decides which rank speaks for each tensor that several ranks have."""

from __future__ import annotations

import json
import zlib
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd.errors import CheckpointError, RankError
from spmd.ranks import Channel
from spmd.sharded.sources import Source

_ABSENT, _OWN, _SAME, _SHARDED = "-o=s"


class Held(NamedTuple):
    tensor: Tensor
    same_on_all: bool  # otherwise the lowest rank's values count, as with buffers
    source: Source | None = None  # for a meta tensor whose values are still in a file

    @property
    def flag(self) -> str:
        if self.tensor.is_meta:
            return _SAME if self.source else _ABSENT  # absent: another pipeline stage's
        if isinstance(self.tensor, DTensor):
            return _SHARDED
        return _SAME if self.same_on_all else _OWN


def holders(control: Channel, activity: str, tensors: dict[str, Held]) -> dict[str, list[int]]:
    """For each key, the ranks that have the values that count. For a DTensor, its shards."""
    keys = sorted(tensors)
    kinds = {key: f"{tensors[key].tensor.dtype}{list(tensors[key].tensor.shape)}" for key in keys}
    flags = "".join(tensors[key].flag for key in keys)
    rows = control.gather(activity, [zlib.crc32(json.dumps(kinds).encode()), flags])
    if odd := [rank for rank, row in enumerate(rows) if row[0] != rows[0][0]]:
        found = control.gather(activity, kinds if control.rank in (0, odd[0]) else None)
        first, other = found[0], found[odd[0]]
        key = next(key for key in first | other if first.get(key) != other.get(key))
        raise RankError(
            f"{activity} needs the same state on every rank, but {key} is "
            f"{first.get(key, 'missing')} on rank 0 and {other.get(key, 'missing')} on "
            f"rank {odd[0]}."
        )
    result = {}
    for key, column in zip(keys, zip(*(row[1] for row in rows), strict=True), strict=True):
        having = [rank for rank, flag in enumerate(column) if flag != _ABSENT]
        if not having:
            raise CheckpointError(
                f"{key} is on the meta device, so it has no values yet.\n"
                "  Run a step, or load weights, first."
            )
        flag = column[having[0]]
        if flag == _SHARDED and any(column[rank] != flag for rank in having):
            raise RankError(f"{key} is sharded on rank {having[0]}, but not on every rank.")
        result[key] = having[:1] if flag == _OWN else [r for r in having if column[r] == flag]
    return result
