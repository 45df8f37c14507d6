"""Draws a tensor group's dropout masks from a seed that stays on the GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from spmd._torch.inductor import has_cpp_compiler, load_module
from spmd.partition.rng import bernoulli_from_seed, shared_bernoulli

_BLOCK = 1024
_SOURCE = f"""
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["seed", "turn"])
def draw(out, seed, turn, p, numel):
    at = tl.program_id(0).to(tl.int64) * {_BLOCK} + tl.arange(0, {_BLOCK})
    noise = tl.rand(tl.load(seed), at + (turn.to(tl.int64) << 40))
    tl.store(out + at, (noise < p).to(tl.float32), at < numel)
"""


@functools.cache
def _kernel() -> Any:
    return load_module(_SOURCE).draw if has_cpp_compiler() else None  # Triton needs one too


def draw_mask(blank: Tensor, seed: Tensor, turn: int, p: float) -> Tensor:
    """Draws with Triton, since torch's generator would make the host wait for the seed."""
    if (kernel := _kernel()) is None:
        return bernoulli_from_seed(blank, seed, turn, p)
    mask = blank.new_empty(blank.shape, dtype=torch.uint8)
    with torch.cuda.device(mask.get_device()):
        kernel[(-(-mask.numel() // _BLOCK),)](mask, seed, turn, p, mask.numel())
    return mask.view(torch.bool).to(blank.dtype)


torch.library.register_kernel(shared_bernoulli, "cuda", draw_mask)
