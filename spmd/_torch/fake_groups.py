"""Process groups that have a size and a rank, and no other process."""

from __future__ import annotations

import contextlib
import sys
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed.distributed_c10d import _world

_PLANNED = "planned-"


def planned_sharing(name: str) -> bool | None:
    """Whether a fake group's ranks would share memory. None for a real group."""
    return name.startswith(f"{_PLANNED}near") if name.startswith(_PLANNED) else None


@contextlib.contextmanager
def fake_group(
    ranks: Sequence[int], rank: int, backend: str, shares_memory: bool = False
) -> Iterator[str]:
    """Gives the name of a group that passes for one of that back end. It cannot communicate."""
    name: Any = f"{_PLANNED}{'near' if shares_memory else 'far'}-{uuid.uuid4().hex}"
    store = dist.HashStore()
    group = dist.ProcessGroup(store, ranks.index(rank), len(ranks))
    tables: list[tuple[Any, Any]] = [
        (_world.pg_map, (backend, store)),
        (_world.pg_backend_config, f"cpu:{backend}"),
        (_world.pg_group_ranks, {each: index for index, each in enumerate(ranks)}),
    ]
    _register_process_group(name, group)
    for table, entry in tables:
        table[group] = entry
    try:
        yield name
    finally:
        for table, _ in tables:
            table.pop(group, None)
        _unregister_process_group(name)


@contextlib.contextmanager
def fake_world(size: int) -> Iterator[None]:
    """Makes this process rank 0 of that many, unless it is part of a real job."""
    if dist.is_initialized():
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook  # torch would go on putting the rank before each traceback
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook
