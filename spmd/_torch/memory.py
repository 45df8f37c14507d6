"""Private ways to reach a tensor's memory."""

from __future__ import annotations

import torch
from torch import Tensor


def tensor_at(address: int, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor over memory that it does not own, and so does not keep alive."""
    nbytes = numel * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor uses the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage`


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)


def add_all(destinations: list[Tensor], terms: list[Tensor]) -> None:
    if destinations:
        torch._foreach_add_(destinations, terms)
