"""The trainer's methods that lead to the compiled step, and those that count ranks."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import BatchRebalanceSampler

from spmd.integrations.transformers.step import TrainerStep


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
        return prepared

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
        self.current_flos *= self.accelerator.is_first_copy  # it is summed over all ranks
        super().store_flos()

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if not isinstance(sampler, BatchRebalanceSampler):
            return sampler
        size, rank, _ = self.accelerator.data_ranks
        rows = sampler.effective_batch_size * size // sampler.dp_size
        return BatchRebalanceSampler(
            sampler.lengths, rows, size, sampler.grad_accum, rank=rank, drop_last=sampler.drop_last
        )
