"""Process groups whose ranks are threads of this process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spmd._torch.distributed import resolve_group
from spmd._torch.fake_groups import fake_group


@contextlib.contextmanager
def thread_group(
    store: dist.Store, rank: int, size: int, seconds: float, shares_memory: bool
) -> Iterator[str]:
    """Gives the name of one thread's end of a gloo group over the loopback interface."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=seconds)
    with fake_group(range(size), rank, "gloo", shares_memory) as name:
        group, kind = resolve_group(name), dist.ProcessGroup.BackendType.GLOO
        group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))
        group._set_default_backend(kind)
        group._set_group_name(name)  # type: ignore[arg-type]
        yield name
