"""What each rank does with one architecture: trains it plain and compiled, and compares."""

from __future__ import annotations

import copy
import gc
import os
import traceback
import warnings
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers as hf
from torch import Tensor, nn

import spmd
from benchmarks.architectures import models
from tests import oracle

CALLS = 2
MODES = {
    "fully_shard": lambda: spmd.DataParallel("fully_shard"),
    "replicate": lambda: spmd.DataParallel("replicate"),
    "default": spmd.DTensorExpandMode,
    "tensor": spmd.TensorParallel,
    "pipeline": lambda: spmd.PipelineParallel(microbatches=2),
}
# From best to worst.
OUTCOMES = WORKS, REFUSED, WRONG, CRASHED, NO_STEP = (
    "works",
    "refused",
    "wrong",
    "crashed",
    "no plain step",
)

Batch = dict[str, Tensor]


class Result(NamedTuple):
    outcome: str
    reason: str = ""  # or what spmd warned of, if it works
    has_pictures: bool = False
    dtype: str = ""


def train_step(model: nn.Module, opt: torch.optim.Optimizer, batch: Batch) -> Tensor:
    """It does not clip, which would hide a factor that all gradients share."""
    loss = model(batch)
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def _train(step: Any, model: nn.Module, batches: list[Batch]) -> dict[str, Tensor]:
    opt, losses = torch.optim.SGD(model.parameters(), lr=0.01), {}
    for call, batch in enumerate(batches):
        torch.manual_seed(call)
        losses[f"loss {call}"] = step(model, opt, copy.deepcopy(batch)).detach()
    return losses


def _plain(model: nn.Module, mode: Any, batches: list[list[Batch]]) -> dict[str, Tensor]:
    """DDP on each rank's own batches, or one device on all of them."""
    if isinstance(mode, spmd.DataParallel):
        ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        losses = _train(train_step, ddp, [each[mode.data_rank] for each in batches])
    else:
        whole = [{key: torch.cat([b[key] for b in each]) for key in each[0]} for each in batches]
        losses = _train(train_step, model, whole)
    return losses | oracle.snapshot(model)


def difference(start: Batch, actual: Batch, expected: Batch) -> str | None:
    """Names a value that is off by over a thousandth of how far it moved, beyond rounding.

    A gradient that should be zero is all rounding, so the largest move gives a floor. transformers
    computes norms and losses in float32, even for a model in float64.
    """
    moves = {
        name: (value.double() - start[name].double()).nan_to_num().abs().max()
        for name, value in expected.items()
        if name in start and value.numel() and value.shape == start[name].shape
    }
    floor = 1e-6 * min(max(moves.values()), 1.0)
    for name, value in expected.items():
        if name not in actual or actual[name].shape != value.shape:
            return f"{name} is missing, or has another shape"
        rounding = 4 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        relative, absolute = (rounding, 1e-3 * moves[name] + floor) if name in moves else (2e-5, 0)
        ours, theirs = actual[name].double(), value.double()
        if not torch.allclose(ours, theirs, relative, float(absolute), equal_nan=True):
            return f"{name} is off by {(ours - theirs).abs().max():.1e}, limit {absolute:.1e}"
    return None


def train_both(name: str, mode_name: str) -> Result:
    mode = MODES[mode_name]()
    try:
        model, layout = models.build(name, layers=2 if mode_name == "pipeline" else 1)
        ranks = range(mode.data_size)
        batches = [[layout.batch(model.model, i, r) for r in ranks] for i in range(CALLS)]
        start = oracle.snapshot(model)
        expected = _plain(copy.deepcopy(model), mode, batches)
        if not all(expected[f"loss {call}"].isfinite() for call in range(CALLS)):
            raise FloatingPointError("a loss is not finite")
    except Exception as error:
        return Result(NO_STEP, f"{type(error).__name__}: {error}")
    facts = bool(layout.picture), str(next(model.parameters()).dtype)
    step = spmd.compile(parallel_mode=mode, backend="eager")(train_step)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = _train(step, model, [each[mode.data_rank] for each in batches])
        state = oracle.snapshot(model)
        actual |= oracle.over_stages(state) if mode_name == "pipeline" else state
    except spmd.SpmdError as error:
        return Result(REFUSED, f"{type(error).__name__}: {error}", *facts)
    except Exception:
        return Result(CRASHED, traceback.format_exc(), *facts)
    if reason := difference(start, actual, expected):
        return Result(WRONG, reason, *facts)
    return Result(WORKS, "\n".join(dict.fromkeys(oracle.user_warnings(caught))), *facts)


def compare(name: str, mode_name: str) -> Result:
    """Runs on both ranks of a pool."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some configs name a checkpoint or a kernel
    os.environ.pop("SPMD_VERIFY", None)  # as users run it
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    gc.disable()  # one collection at the end is far cheaper
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return train_both(name, mode_name)
    finally:
        gc.collect(0)
        gc.freeze()  # mostly modules, which no later collection need visit
        gc.enable()
