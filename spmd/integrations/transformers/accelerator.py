"""The trainer's `Accelerator`, which wraps nothing in DDP and counts batches in place of ranks.

Ranks that share a batch are one process to it. Inside the step, so are ranks that join theirs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

import spmd
from spmd.integrations.common import Groups, Ranks, make_groups
from spmd.integrations.transformers.step import refuse_backward


class CompiledOptimizer(AcceleratedOptimizer):
    """The trainer's loop calls `step` itself, with no method in between to override."""

    compiled_update: Callable[[], None] | None = None

    def step(self, closure: Any = None) -> None:
        is_traced = torch.compiler.is_compiling()
        if is_traced and self.scaler is None:  # see `SpmdAccelerator.backward`
            self.optimizer.step(closure)
        elif is_traced or self.compiled_update is None or closure is not None:
            super().step(closure)
        else:
            self.compiled_update()


class SpmdAccelerator(Accelerator):
    real_rows_in_step: float  # `real_rows`, as an input of the program

    def follow(self, mode: spmd.ParallelMode) -> None:
        self.groups = make_groups(mode) if self.state.num_processes > 1 else Groups()
        if self.groups.data.size < self.state.num_processes:  # it would deal rows out to all ranks
            self.dataloader_config.dispatch_batches = False

    @property
    def _processes(self) -> Ranks:
        return self.groups.step if torch.compiler.is_compiling() else self.groups.data

    @property
    def num_processes(self) -> int:
        return self._processes.size

    @property
    def process_index(self) -> int:
        return self._processes.rank

    @property
    def device(self) -> torch.device:
        device = super().device  # a move to "cpu:0" would copy a tensor that is on the CPU
        return torch.device("cpu") if device.type == "cpu" else device

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if any(each.is_meta for each in model.parameters()):  # the first step places those
            device_placement = False
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        optimizer = super().prepare_optimizer(optimizer, device_placement)
        optimizer.__class__ = CompiledOptimizer
        return optimizer

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        seed: Any = data_loader.worker_init_fn
        if getattr(seed, "func", None) is seed_worker:  # a collator may draw random numbers
            data_loader.worker_init_fn = functools.partial(seed, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            refuse_backward()
        # Accelerate's own reads its gradient state, which changes with each epoch and evaluation.
        (loss if self.scaler is None else self.scaler.scale(loss)).backward(**kwargs)

    def gather(self, tensor: Any) -> Any:
        size, _, group = self._processes
        if group is None or size == 1:
            return super().gather(tensor) if size > 1 else tensor

        def gather(each: Tensor) -> Tensor:
            rows = torch.atleast_1d(each).contiguous()
            gathered = [torch.empty_like(rows) for _ in range(size)]
            dist.all_gather(gathered, rows, group)
            return torch.cat(gathered)

        return recursively_apply(gather, tensor, error_on_other_type=True)

    def sum_over_joined(self, count: Any) -> Any:
        """From the count of this rank's batch to that of the batch which the step sees."""
        if len(self.groups.joined) == 1:
            return count
        counts = self.gather(torch.as_tensor(count, device=self.device))
        return sum(counts[index] for index in self.groups.joined)

    @property
    def real_rows(self) -> float:
        """Of the ranks' present batches. An epoch's last ones are filled up with repeats."""
        state = self.gradient_state
        return (
            float(state.remainder) if state.end_of_dataloader and state.remainder > 0 else math.inf
        )

    def _without_repeats(self, rows: Tensor) -> Tensor:
        count = self.real_rows_in_step
        return rows[: int(count)] if rows.ndim and count < len(rows) else rows

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        # Objects are gathered from all ranks.
        if use_gather_object and not self.groups.is_first_copy:
            input_data = []
        if torch.compiler.is_compiling() and not use_gather_object:
            # Accelerate would ask its list of loaders, which changes with each epoch.
            return recursively_apply(self._without_repeats, self.gather(input_data))
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        size, _, group = self._processes

        def reduce(each: Tensor) -> Tensor:
            total, op = each.clone(), dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM
            if size > 1:
                dist.all_reduce(total, op, group)
            return total.div_(size) if reduction == "mean" and size > 1 else total

        return recursively_apply(reduce, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self.num_processes == 1:
            return tensor
        return super().pad_across_processes(tensor, *args, **kwargs)
