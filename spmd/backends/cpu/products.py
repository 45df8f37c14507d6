"""Chooses the kernel for each large matrix product.

- On AMD's processors with AVX-512, MKL does not use it, and `products.cpp` does. With AVX2 the
  two are close, but ours adds a bias for nothing.
- That kernel also leaves out rows of zeros, as the gradients of padding and of ignored labels are.
- Where the processor has no bfloat16, torch's products in it are slower than those in float32.
"""

from __future__ import annotations

import ctypes
import itertools
from typing import Any

import torch
from torch import Tensor, fx, nn

from spmd._torch.settings import has_narrow_cpu_products
from spmd._torch.shapes import largest
from spmd.backends.cpu import native
from spmd.backends.target import Target
from spmd.ir.nodes import calls_of, phase
from spmd.ir.rewriting import has_values

aten = torch.ops.aten

_LEAST_SIDE = 32  # below this, packing the operands costs more than it saves
_LEAST_WORK = 2**24  # multiplications that hide a call's Python time, where MKL is far slower
_LEAST_CLOSE_WORK, _LEAST_CLOSE_SIDE = 2**26, 96  # the limits where MKL is about as fast
_LEAST_WIDENED_WORK = 2**18
_WIDENED_SIDE = 1024  # of the blocks that are cast to float32, which so take little memory
_MOST_THREADS = 8  # each packs a whole operand for itself
_PLAIN = (Tensor, nn.Parameter)


def _least_skipped() -> float:
    """The share of a product that must be zeros for our kernel to be the faster."""
    return 0 if native.processor().is_amd else 1 / 4


def _is_widened(dtype: torch.dtype, work: int) -> bool:
    cpu = native.processor()
    is_missing = dtype is torch.bfloat16 and cpu.lanes > 0 and not cpu.has_bfloat16
    return is_missing and work >= _LEAST_WIDENED_WORK


def _suits_kernel(dtype: torch.dtype, count: int, m: int, n: int, k: int) -> bool:
    cpu, side, work = native.processor(), min(m, n, k), count * m * n * k
    if dtype is not torch.float32 or not cpu.lanes:
        return False
    if cpu.is_amd and cpu.lanes == 16:
        is_large = side >= _LEAST_SIDE and work >= _LEAST_WORK
    else:
        is_large = side >= _LEAST_CLOSE_SIDE and work >= _LEAST_CLOSE_WORK and count == 1
    return is_large and torch.get_num_threads() <= _MOST_THREADS and not has_narrow_cpu_products()


def write_product(out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
    if not try_product(out, add, left, right):
        Target(out.device).multiply(out, add, left, right)


def try_product(
    out: Tensor, add: bool, left: Tensor, right: Tensor, bias: Tensor | None = None
) -> bool:
    """Writes `left @ right` to `out`, or adds it, unless torch's kernel is the better one.

    The operands are matrices or batches of them. A bias goes only with a new contiguous matrix.
    """
    *batch, m, k = left.shape
    n, count = right.shape[-1], batch[0] if batch else 1
    is_widened = _is_widened(left.dtype, count * m * n * k)
    if not (is_widened or _suits_kernel(left.dtype, count, m, n, k)):
        return False
    if (right.shape, out.shape, right.dtype) != ((*batch, k, n), (*batch, m, n), left.dtype):
        return False  # for torch to refuse
    if bias is not None and (bias.shape, bias.stride(), bias.dtype) != ((n,), (1,), left.dtype):
        return False
    if not all(type(each) in _PLAIN and each.is_cpu for each in (out, left, right)):
        return False
    if is_widened:
        _run_widened(out, add, left, right, bias)
        return True
    return out.dtype is left.dtype and _run_kernel(out, add, left, right, bias)


def _run_widened(out: Tensor, add: bool, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    """Sums in float32 and rounds once, as the bfloat16 kernels do."""

    def blocks(size: int) -> list[slice]:
        return [slice(start, start + _WIDENED_SIDE) for start in range(0, size, _WIDENED_SIDE)]

    for rows, columns in itertools.product(*map(blocks, out.shape[-2:])):
        part = out[..., rows, columns]
        total = torch.zeros_like(part, dtype=torch.float32)
        if add or bias is not None:
            total += part if bias is None else bias[columns]
        for depth in blocks(left.shape[-1]):
            operands = left[..., rows, depth].float(), right[..., depth, columns].float()
            write_product(total, True, *operands)
        part.copy_(total)


def _run_kernel(out: Tensor, add: bool, left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    if out.stride(-1) != 1:
        return out.stride(-2) == 1 and _run_kernel(out.mT, add, right.mT, left.mT, None)
    operands = []
    for matrix in (left, right, out):
        strides = matrix.stride()
        if 1 not in strides[-2:] or matrix.is_neg():
            return False
        operands += [matrix.data_ptr(), strides[0], *strides[-2:]]
    if (library := native.library("products", native.processor().lanes)) is None:
        return False
    sizes = *(1, *out.shape)[-3:], left.shape[-1], torch.get_num_threads()
    call = native.record(*operands, 0 if bias is None else bias.data_ptr(), add, *sizes)
    return bool(library.multiply(call, ctypes.c_double(_least_skipped())))


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    out = _new_product(left, right)
    if try_product(out, False, left, right, bias):
        return out
    if bias is not None:
        return torch.addmm(bias, left, right, out=out)
    return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out=out)


def _new_product(*operands: Tensor) -> Tensor:
    left, right = operands[-2:]
    return left.new_empty((*left.shape[:-1], right.shape[-1]))


_MULTIPLY = native.kernel_op("multiply(Tensor a, Tensor b) -> Tensor", _multiply, _new_product)
_MULTIPLY_ADD = native.kernel_op(
    "multiply_add(Tensor bias, Tensor a, Tensor b) -> Tensor",
    lambda bias, left, right: _multiply(left, right, bias),
    _new_product,
)
_KERNELS = {
    aten.mm.default: _MULTIPLY,
    aten.bmm.default: _MULTIPLY,
    aten.addmm.default: _MULTIPLY_ADD,
}


def choose_product_kernels(gm: fx.GraphModule, context: Any) -> None:
    """The update's products stay torch's, since replicas must round them alike."""
    for op, kernel in _KERNELS.items():
        for node in calls_of(gm.graph, op):
            if phase(node) in ("forward", "backward") and _may_gain(node):
                node.meta["kernel"] = kernel


def _may_gain(node: fx.Node) -> bool:
    """Whether our kernel may be faster at the traced sizes. Each call then goes by its own."""
    if node.kwargs or not has_values(node):
        return False
    left, result = node.args[-2].meta["val"], node.meta["val"]  # type: ignore[union-attr]
    sizes = [largest(size) or 0 for size in (*result.shape, left.shape[-1])]
    count, m, n, k = [1, *sizes][-4:]
    if _is_widened(result.dtype, count * m * n * k):
        return True
    may_have_zeros = phase(node) == "backward"
    return (may_have_zeros or not _least_skipped()) and _suits_kernel(result.dtype, count, m, n, k)
