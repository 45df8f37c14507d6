"""Triton kernels as users write them, and layers that launch them."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction


@contextlib.contextmanager
def interpreted():
    """Launches go to Triton's interpreter, which takes CPU tensors and computes values."""

    def run(self, *args, **kwargs):
        return InterpretedFunction(self.fn).run(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield


@triton.jit
def scale_rows(x, x_row, x_column, w, out, out_row, n, factor, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    value = tl.load(x + row * x_row + at * x_column, at < n) * tl.load(w + at, at < n)
    tl.store(out + row * out_row + at, value * factor, at < n)


def _scaled(x, w, out, factor):
    rows, n = x.shape
    block = triton.next_power_of_2(n)
    scale_rows[(rows,)](x, *x.stride(), w, out, out.stride(0), n, factor, BLOCK=block)
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, factor):
        ctx.save_for_backward(x, w)
        ctx.factor = factor
        wide = x.new_zeros(x.shape[0], x.shape[1] + 2)
        _scaled(x, w, wide[:, 1:-1], factor)
        return wide

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        grad = grad[:, 1:-1].clone()
        of_w = (grad * x).sum(0) * ctx.factor
        return _scaled(grad, w, grad, ctx.factor), of_w, None


def _no_timing(call, quantiles):
    return [1.0] * len(quantiles)


@triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 64)], [], do_bench=_no_timing)
@triton.heuristics({"HAS_COUNT": lambda given: given["count"] is not None})
@triton.jit
def square(x, out, count, n, BLOCK: tl.constexpr, HAS_COUNT: tl.constexpr):
    """Leaves its derivative in `x`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(out + at, value * value, at < n)
    tl.store(x + at, 2 * value, at < n)
    if HAS_COUNT:
        tl.atomic_add(count, 1)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        out, n = torch.empty_like(x), x.numel()
        square[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, count, n=n)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@torch.library.triton_op("tests::scaled", mutates_args=())
def scaled(x: Tensor, w: Tensor) -> Tensor:
    out, (rows, n) = x.new_empty(x.shape), x.shape
    torch.library.wrap_triton(scale_rows)[(rows,)](x, *x.stride(), w, out, n, n, 1, BLOCK=8)
    return out


scaled.register_autograd(
    lambda ctx, grad: (scaled(grad, ctx.saved_tensors[0]), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(6, 8), nn.Linear(6, 3)
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("fixed", torch.randn(6))
        self.to(dtype)
        self.register_buffer("count", torch.zeros(1, dtype=torch.int32))

    def forward(self, x):
        factor = (x > 0).sum().item() % 2 + 1  # a number that the trace does not know
        x = Scale.apply(self.first(x)[:, ::2], self.weight, factor)
        return self.last(scaled(Square.apply(x.tanh() * 1, self.count), self.fixed))
