"""The private settings of the default process group."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store as default_store

__all__ = ["default_store", "group_timeout"]


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """The timeout that the group was made with; the longest, if its back ends differ."""
    options = [getattr(group._get_backend(kind), "options", None) for kind in group._device_types]
    found = [each._timeout for each in options if each is not None]
    return max(found, default=dist.constants.default_pg_timeout)
