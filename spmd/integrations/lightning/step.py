"""The work of one training batch, as the function that is compiled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.profilers import PassThroughProfiler
from torch import Tensor
from torch.optim import Optimizer

from spmd.integrations.lightning import logs
from spmd.integrations.lightning.hooks import call_as_forward, replaced


def training_step(
    model: LightningModule,
    optimizers: list[Optimizer],
    batch: Any,
    batch_idx: tuple[int, ...],
    zeroes: bool,
    learns: bool,
    update: dict[str, Any] | None,
) -> tuple[Any, list[logs.LogCall]]:
    """Returns what the model's `training_step` returns, and what it logs.

    `batch_idx` is empty if the model takes none. `update` has the arguments of the optimizer's
    step, if one is due.
    """
    trainer, outputs = model.trainer, []
    strategy = trainer.strategy

    @torch.enable_grad()
    def closure() -> Tensor | None:
        """As Lightning's own, which is made anew for each batch and holds it."""
        with strategy.precision_plugin.train_step_context():
            outputs.append(call_as_forward(model, model.training_step, batch, *batch_idx))
        loss = outputs[-1].get("loss") if isinstance(outputs[-1], Mapping) else outputs[-1]
        if zeroes:
            _zero_grad(model, optimizers[0])
        if not isinstance(loss, Tensor):
            return None
        loss = loss / trainer.accumulate_grad_batches
        if learns:
            with replaced(model, "_current_fx_name", "backward"):
                strategy.backward(loss, optimizers[0])
        return loss.detach()

    with logs.recording(model) as calls, replaced(trainer, "profiler", PassThroughProfiler()):
        if not model.automatic_optimization:
            with strategy.precision_plugin.train_step_context():
                outputs.append(model.training_step(batch, *batch_idx))
        elif update is None:
            closure()
        else:
            strategy.optimizer_step(optimizers[0], closure, **update)
    return outputs[-1], calls


def _zero_grad(model: LightningModule, optimizer: Optimizer) -> None:
    trainer: Any = model.trainer
    with replaced(model, "_current_fx_name", "on_before_zero_grad"):
        for callback in trainer.callbacks:
            callback.on_before_zero_grad(trainer, model, optimizer)
        model.on_before_zero_grad(optimizer)
    hook = model.optimizer_zero_grad
    if getattr(hook, "__func__", None) is LightningModule.optimizer_zero_grad:
        optimizer.zero_grad()  # a step that read the epoch would be traced again for the second
    else:
        with replaced(model, "_current_fx_name", "optimizer_zero_grad"):
            hook(trainer.current_epoch, trainer.fit_loop.batch_idx, optimizer)
