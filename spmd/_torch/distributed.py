"""Private parts of torch.distributed."""

import torch
import torch.distributed._functional_collectives
from torch.distributed.distributed_c10d import _resolve_process_group as resolve_group

functional = torch.ops._c10d_functional  # all_reduce, broadcast, wait_tensor and the rest

__all__ = ["functional", "resolve_group"]
