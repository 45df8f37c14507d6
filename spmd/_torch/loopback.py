"""Process groups whose ranks are threads of this process."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed.distributed_c10d import _world


@contextlib.contextmanager
def thread_group(store: dist.Store, rank: int, size: int) -> Iterator[str]:
    """Gives the name of one thread's end of a gloo group over the loopback interface."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=30)
    name: Any = f"loopback-{uuid.uuid4().hex}"
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))
    group._set_default_backend(kind)
    group._set_group_name(name)
    tables: list[tuple[Any, Any]] = [
        (_world.pg_map, ("gloo", store)),
        (_world.pg_backend_config, "cpu:gloo"),
        (_world.pg_group_ranks, {each: each for each in range(size)}),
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
