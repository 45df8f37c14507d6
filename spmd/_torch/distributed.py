"""Private parts of torch.distributed."""

import torch
import torch.distributed._functional_collectives
from torch.distributed.distributed_c10d import ProcessGroup, _resolve_process_group

functional = torch.ops._c10d_functional  # all_reduce, broadcast, wait_tensor and the rest
FUNCTIONAL_NAMESPACE = "_c10d_functional"
POINT_TO_POINT = {f"{FUNCTIONAL_NAMESPACE}::{op}" for op in ("isend", "irecv", "batch_p2p_ops")}


def resolve_group(name: str) -> ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]
