"""The trainer's methods that lead to the compiled step, and those that count ranks."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import BatchRebalanceSampler

from spmd.integrations.common import wait_in_spmd
from spmd.integrations.transformers.step import TrainerStep


def _meet(trainer: Training) -> None:
    """A rank that waits in one of the trainer's collectives cannot send its shards to one whose
    callback reads a weight alone, as for a log. So after callbacks the ranks wait in spmd."""
    if vars(trainer).get("_meets"):
        wait_in_spmd(trainer.args.ddp_timeout)


class Training(Trainer):
    accelerator: Any
    optimizer: Any
    spmd_step: TrainerStep

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        return self.model

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        if self.args.ddp_broadcast_buffers is False:
            model._ddp_params_and_buffers_to_ignore = [name for name, _ in model.named_buffers()]
        prepared = super()._prepare_for_training(*args, **kwargs)
        # As under DDP, evaluation and callbacks see rank 0's weights before the first step too.
        for each in model.parameters() if self.args.world_size > 1 else ():
            if type(each) is nn.Parameter and not each.is_meta:
                dist.broadcast(each.data, 0)
        self.spmd_step.start()
        self.optimizer.compiled_update = self.spmd_step.update
        modules = {type(each).__module__ for each in self.callback_handler.callbacks}
        has_own = bool(modules - {TrainerCallback.__module__})  # one rank alone may have added it
        self._meets = self.args.world_size > 1 and any(gather_object([has_own]))
        return prepared

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        _meet(self)
        super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        _meet(self)
        super()._maybe_log_save_evaluate(*args, **kwargs)
        _meet(self)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        _meet(self)
        return super()._evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        output = super()._finalize_training(*args, **kwargs)
        _meet(self)
        return output

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        return self.spmd_step.inner_step(model, inputs, num_items_in_batch)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self.spmd_step.clip(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self.spmd_step.clip(model) if grad_norm is None else grad_norm

    def get_total_train_batch_size(self, args: Any) -> int:
        total = super().get_total_train_batch_size(args)
        return total * self.accelerator.num_processes // args.world_size

    def store_flos(self) -> None:
        self.current_flos *= self.accelerator.groups.is_first_copy  # it is summed over all ranks
        super().store_flos()

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if not isinstance(sampler, BatchRebalanceSampler):
            return sampler
        size, rank, _ = self.accelerator.groups.data
        rows = sampler.effective_batch_size * size // sampler.dp_size
        return BatchRebalanceSampler(
            sampler.lengths, rows, size, sampler.grad_accum, rank=rank, drop_last=sampler.drop_last
        )
