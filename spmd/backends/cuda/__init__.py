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


def _dense(matrix: Tensor) -> Tensor:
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
        if has_kernel and self.multiplies_groups(left.dtype) and left.numel() and right.numel():
            if right.dim() == 3:
                left, right = (
                    _dense(left),
                    _dense(right.mT).mT if right.stride(1) == 1 else _dense(right),
                )
            else:
                left, right = _dense(left.mT).mT, _dense(right)
            widths = left.shape[right.dim() == 3], *right.shape[1:]
            if not any(width % 8 for width in widths):  # it wants rows that start at 16 bytes
                return torch.nn.functional.grouped_mm(left, right, offs=ends)
        return super().multiply_groups(left, right, ends, host_ends)

    def offload_store(self, folder: Path | None) -> Store:
        return PinnedStore(self.device)
