"""The target of NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from spmd.backends.cuda import dropout  # noqa: F401 (it registers its kernel)
from spmd.backends.cuda.attention import choose_attention_kernels
from spmd.backends.cuda.graphs import capture, syncs_refused
from spmd.backends.cuda.multi_tensor import multi_tensor_kernel
from spmd.backends.cuda.offload import PinnedStore
from spmd.backends.target import DeviceGraph, MultiTensor, Target
from spmd.state.offload_store import Store


def _dense(matrix: Tensor, by_columns: bool) -> Tensor:
    if by_columns:
        return _dense(matrix.mT, False).mT
    is_fit = matrix.is_contiguous() and not matrix.data_ptr() % 16
    return matrix if is_fit else matrix.clone(memory_format=torch.contiguous_format)


class CudaTarget(Target):
    rewrites = (choose_attention_kernels,)
    library_bytes = 33 * 2**20  # cuBLAS's and cuBLASLt's workspaces on an H100; less on older GPUs
    has_graphs = True

    def record(
        self, function: Callable[..., Any], allocate: Callable[[], list[Any]], beside: Any
    ) -> tuple[DeviceGraph, Any]:
        with torch.cuda.device(self.device):
            return capture(function, allocate, beside)

    def syncs_refused(self) -> AbstractContextManager[None]:
        return syncs_refused()

    def multi_tensor_kernel(self, gm: fx.GraphModule) -> MultiTensor | None:
        return multi_tensor_kernel(gm)

    def multiply(self, out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
        if out.dtype is left.dtype or out.dim() != 2:
            super().multiply(out, add, left, right)
        else:  # cuBLAS adds its float32 sums to `out` as they are
            torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)

    def multiplies_groups(self, dtype: torch.dtype) -> bool:
        return dtype is torch.bfloat16

    def multiply_groups(
        self, left: Tensor, right: Tensor, ends: Tensor, host_ends: Tensor | None = None
    ) -> Tensor:
        """Only Hopper and Blackwell have a kernel. On other GPUs, torch reads `ends` each time."""
        has_kernel = torch.cuda.get_device_capability(self.device)[0] in (9, 10)
        widths = left.shape[right.dim() == 3], *right.shape[1:]
        is_aligned = not any(width % 8 for width in widths)  # its rows start at 16 bytes
        fits = self.multiplies_groups(left.dtype) and is_aligned and left.numel() and right.numel()
        if not fits or not (has_kernel or host_ends is None):
            return super().multiply_groups(left, right, ends, host_ends)
        left = _dense(left, by_columns=right.dim() == 2)
        right = _dense(right, by_columns=right.dim() == 3 and right.stride(1) == 1)
        return torch.nn.functional.grouped_mm(left, right, offs=ends)

    def offload_store(self, folder: Path | None) -> Store:
        return PinnedStore(self.device)
