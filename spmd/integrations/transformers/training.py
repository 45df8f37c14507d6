"""The trainer's step, compiled.

The trainer's loop calls `training_step`, clips, and steps the optimizer. Where nothing looks at the
model in between, the first call does all three as one program, and the others find their work done.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import BatchRebalanceSampler

import spmd

# What the loop runs between the backward pass and `zero_grad`.
_BEFORE_CLIPPING = (
    *("training_step", "_clip_grad_norm", "_get_grad_norm"),
    *("_run_epoch", "_inner_training_loop"),
)
_AROUND_UPDATE = "on_pre_optimizer_step", "on_optimizer_step"


def _overrides(target: Any, name: str, base: type) -> list[Any]:
    """The definitions of a method that come before that of `base`."""
    classes = type(target).__mro__
    found = (vars(each).get(name) for each in (target, *classes[: classes.index(base)]))
    return [each for each in found if each is not None]


def _calls_backward(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and "backward" in code.co_names


class Training(Trainer):
    accelerator: Any
    optimizer: Any

    def compile_with(self, decorator: Callable[..., Any]) -> None:
        self._decorator = decorator
        self._own_step = None
        self._grad_norm: Tensor | None = None  # from a step that has clipped already
        self._has_updated = self._has_run_backward = False
        self._compile()
        self.model_wrapped = self.model
        # Overrides of `training_step` run as plain Python, unless one has a backward pass.
        step = self.training_step
        if any(map(_calls_backward, _overrides(self, "training_step", Training))):
            self._own_step, step = step, functools.partial(Training.training_step, self)
        vars(self)["training_step"] = functools.partial(self._checked_step, step)

    def _compile(self) -> None:
        def train_step(
            model: nn.Module,
            optimizer: Any,  # tells spmd that gradients may stay unreduced until the update
            inputs: Any = None,
            num_items: Any = None,
            batches: float = 1.0,
            clip: bool = False,
            update: bool = False,
        ) -> tuple[Tensor | None, Tensor | None]:
            loss = norm = None
            if inputs is not None and self._own_step is not None:
                loss = self._own_step(model, inputs, num_items)
            elif inputs is not None:
                loss = self._backward(model, inputs, num_items, batches)
            if clip:
                limit = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
                norm = self.accelerator.clip_grad_norm_(model.parameters(), limit)
            if update:
                (optimizer if self.accelerator.scaler is None else self.optimizer).step()
                if inputs is not None:
                    model.zero_grad()
            return loss, norm

        self.compiled_step, self._compiled_model = self._decorator(train_step), self.model

    def _run(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        return self.compiled_step(model, optimizer, *args, **kwargs)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        if not training:
            return model
        if model is not self._compiled_model:  # from `model_init`: old programs hold the last one
            self._compile()
        if self.args.ddp_broadcast_buffers is False:
            vars(model)["_ddp_params_and_buffers_to_ignore"] = [n for n, _ in model.named_buffers()]
        self._grad_norm, self._has_updated = None, False
        return model

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self.optimizer.compiled_update = self._update
        # As under DDP, evaluation and callbacks see rank 0's weights before the first step too.
        for each in self.model.parameters() if self.args.world_size > 1 else ():
            if not (each.is_meta or hasattr(each, "full_tensor")):
                dist.broadcast(each.data, 0)
        return prepared

    def _checked_step(self, step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._has_run_backward = False
        loss = step(*args, **kwargs)
        if not self._has_run_backward and any(p.grad is not None for p in self.model.parameters()):
            raise spmd.SpmdError(
                f"{type(self).__name__}.training_step made gradients outside the compiled step, "
                "where they are not reduced.\n  Call `backward` in that method's own body, or call "
                "super().training_step."
            )
        return loss

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        if torch.compiler.is_compiling():  # under an override that is traced
            batches = self.current_gradient_accumulation_steps
            return self._backward(model, self._prepare_inputs(inputs), num_items_in_batch, batches)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if self._own_step is None:
            inputs = self._prepare_inputs(inputs)
        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            clear_device_cache()
        if num_items_in_batch is not None and not self.args.average_tokens_across_devices:
            num_items_in_batch = self.accelerator.sum_over_joined(num_items_in_batch)
        clip = self.is_in_train and self.accelerator.sync_gradients and self._may_clip_early()
        update = clip and self._may_update_early()
        loss, self._grad_norm = self._run(
            *(model, inputs, num_items_in_batch),
            float(self.current_gradient_accumulation_steps),  # a float is never a constant
            clip=clip,
            update=update,
            last_train_step=update and self.state.global_step + 1 >= self.state.max_steps,
        )
        self._has_run_backward, self._has_updated = True, update
        return loss

    def _backward(self, model: nn.Module, inputs: Any, num_items: Any, batches: float) -> Tensor:
        with self.compute_loss_context_manager():
            loss: Any = self.compute_loss(model, inputs, num_items_in_batch=num_items)
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_counted = self.model_accepts_loss_kwargs and num_items is not None
            is_scaled = is_counted or self.compute_loss_func is not None
        if not is_scaled:
            loss = loss / batches
        self.accelerator.backward(loss)
        return loss.detach()

    def _may_clip_early(self) -> bool:
        """Whether nothing can see the gradients first. TRL's overrides only time the step."""
        names = _BEFORE_CLIPPING[self._own_step is not None :]
        found = (each for name in names for each in _overrides(self, name, Training))
        return all(
            getattr(each, "func", None) == self._checked_step
            or getattr(each, "__module__", "").startswith("trl.")
            for each in found
        )

    def _may_update_early(self) -> bool:
        hooks = (
            (getattr(callback, name), getattr(TrainerCallback, name))
            for callback in self.callback_handler.callbacks
            for name in _AROUND_UPDATE
        )
        return all(getattr(hook, "__func__", None) is idle for hook, idle in hooks)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        norm, self._grad_norm = self._grad_norm, None
        return self._run(model, clip=True)[1] if norm is None else norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return Training._clip_grad_norm(self, model) if grad_norm is None else grad_norm

    def _update(self) -> None:
        if not self._has_updated:
            self._run(self.model, update=True)
        self._has_updated = False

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
