"""The trainer's step, compiled.

The trainer's loop calls `training_step`, clips, and steps the optimizer. Where nothing looks at the
model in between, the first call does all three as one program, and the others find their work done.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

import spmd
from spmd.integrations import trl

# What the loop runs between the backward pass and `zero_grad`.
_BEFORE_CLIPPING = "_clip_grad_norm", "_get_grad_norm", "_run_epoch", "_inner_training_loop"
_AROUND_UPDATE = "on_pre_optimizer_step", "on_optimizer_step"
_LONGEST = "max_length_q", "max_length_k"


def _overrides(trainer: Trainer, name: str) -> list[Any]:
    """The definitions of a method that come before ours and the `Trainer`'s own."""
    classes = type(trainer).__mro__
    found = (vars(each).get(name) for each in (trainer, *classes[: classes.index(Trainer)]))
    return [each for each in found if each is not None and not _is_from(each, "spmd.")]


def _is_from(method: Any, *packages: str) -> bool:
    return (getattr(method, "__module__", None) or "").startswith(packages)


def _is_overridden(trainer: Trainer, *names: str) -> bool:
    """TRL's overrides do not count: they leave gradients and weights alone."""
    return any(not _is_from(each, "trl.") for name in names for each in _overrides(trainer, name))


def _calls_backward(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and "backward" in code.co_names


def _split_off_longest(inputs: Any) -> tuple[Any, float | None]:
    """A packed batch without its longest sequence's length, and that length."""
    longest = inputs.get(_LONGEST[0]) if type(inputs) is dict else None
    if type(longest) is not int or inputs.get(_LONGEST[1]) != longest:
        return inputs, None
    return {key: each for key, each in inputs.items() if key not in _LONGEST}, float(longest)


def refuse_backward(*_: Any) -> None:
    raise spmd.SpmdError(
        "A backward pass ran outside the trainer's compiled step, where its gradients would not be "
        "reduced.\n  Call `backward` in the body of `training_step` itself, which is then traced, "
        "or compute the whole loss in `compute_loss`."
    )


class TrainerStep:
    def __init__(self, trainer: Any, decorator: Callable[..., Any]) -> None:
        self._trainer, self._decorator = trainer, decorator
        self._model: nn.Module | None = None
        self._hooks = contextlib.ExitStack()
        self._is_watching = False
        # Overrides of `training_step` run as plain Python, unless one has its own backward pass.
        self._outermost = trainer.training_step
        self._is_traced = any(map(_calls_backward, _overrides(trainer, "training_step")))
        self._has_own_python = not self._is_traced and _is_overridden(trainer, "training_step")
        self.start()

    def start(self) -> None:
        trainer = self._trainer
        self._norm: Tensor | None = None  # from a call that has clipped already
        self._has_updated = False
        if trainer.model is not self._model:  # with `model_init`, old programs hold the last one
            trl.prepare(trainer)
            self._model, trainer.compiled_step = trainer.model, self._decorator(self.train_step)

    def train_step(
        self,
        model: nn.Module,
        optimizer: Any,  # also tells spmd that gradients may stay unreduced until the update
        clip: bool,
        update: bool,
        inputs: Any = None,
        num_items: Any = None,
        batches: float = 1.0,
        real_rows: float = math.inf,
        longest: float | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        trainer, loss, norm = self._trainer, None, None
        trainer.accelerator.real_rows_in_step = real_rows
        if longest is not None:
            inputs = inputs | dict.fromkeys(_LONGEST, round(longest))
        if inputs is not None and self._is_traced:
            loss = self._outermost(model, inputs, num_items)
        elif inputs is not None:
            loss = self._backward(model, inputs, num_items, batches)
        if clip:
            limit = trainer.args.max_grad_norm if trainer.args.max_grad_norm > 0 else math.inf
            norm = trainer.accelerator.clip_grad_norm_(model.parameters(), limit)
        if update:
            optimizer.step()
            if inputs is not None:
                model.zero_grad()
        return loss, norm

    def _backward(self, model: nn.Module, inputs: Any, num_items: Any, batches: float) -> Tensor:
        trainer = self._trainer
        with trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(model, inputs, num_items_in_batch=num_items)
        is_scaled = trainer.loss_is_scaled_for_ga
        if is_scaled is None:
            is_counted = trainer.model_accepts_loss_kwargs and num_items is not None
            is_scaled = is_counted or trainer.compute_loss_func is not None
        if not is_scaled:
            loss = loss / batches
        trainer.accelerator.backward(loss)
        return loss.detach()

    def _run(self, model: nn.Module, clip: bool, update: bool, **batch: Any) -> Any:
        trainer = self._trainer
        is_last = update and trainer.state.global_step + 1 == trainer.state.max_steps
        batch["real_rows"] = trainer.accelerator.real_rows
        with trl.traceable():
            return trainer.compiled_step(
                model, trainer.optimizer, clip, update, **batch, last_train_step=is_last
            )

    def outer_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """What the loop calls as `training_step`."""
        if self._is_traced:
            return self.inner_step(*args, **kwargs)
        self._watch(self._has_own_python)
        try:
            return self._outermost(*args, **kwargs)
        finally:
            self._watch(False)

    def _watch(self, is_watching: bool) -> None:
        """Has a backward pass in an override's plain Python raise."""
        self._is_watching = is_watching
        self._hooks.close()
        for each in self._trainer.model.parameters() if is_watching else ():
            if each.requires_grad and type(each) is nn.Parameter:  # a sharded one raises by itself
                self._hooks.enter_context(each.register_post_accumulate_grad_hook(refuse_backward))

    def inner_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """What overrides reach as `super().training_step`."""
        trainer, args, count = self._trainer, self._trainer.args, num_items_in_batch
        batches = getattr(trainer, "current_gradient_accumulation_steps", 1)
        if torch.compiler.is_compiling():
            return self._backward(model, trainer._prepare_inputs(inputs), count, batches)
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        if not self._is_traced:
            inputs = trainer._prepare_inputs(inputs)
        every = args.torch_empty_cache_steps
        if every is not None and trainer.state.global_step % every == 0:
            clear_device_cache()
        if count is not None and not args.average_tokens_across_devices:
            count = trainer.accelerator.sum_over_joined(count)
        clip = trainer.is_in_train and trainer.accelerator.sync_gradients and self._may_clip()
        update = clip and self._may_update()
        was_watching = self._is_watching
        self._watch(False)
        try:
            # A float is an input of the program, where an int would first be a constant.
            inputs, longest = _split_off_longest(inputs)
            numbers = {"num_items": count, "batches": float(batches), "longest": longest}
            loss, self._norm = self._run(model, clip, update, inputs=inputs, **numbers)
        finally:
            self._watch(was_watching)
        self._has_updated = update
        return loss

    def _may_clip(self) -> bool:
        trainer = self._trainer
        is_replaced = trainer.training_step != self.outer_step
        return not (
            self._has_own_python or is_replaced or _is_overridden(trainer, *_BEFORE_CLIPPING)
        )

    def _may_update(self) -> bool:
        return all(
            getattr(getattr(callback, name), "__func__", None) is getattr(TrainerCallback, name)
            for callback in self._trainer.callback_handler.callbacks
            for name in _AROUND_UPDATE
        )

    def clip(self, model: nn.Module) -> Tensor:
        """The gradients' norm before clipping."""
        norm, self._norm = self._norm, None
        return self._run(model, clip=True, update=False)[1] if norm is None else norm

    def update(self) -> None:
        if not self._has_updated:
            self._run(self._trainer.model, clip=False, update=True)
        self._has_updated = False
