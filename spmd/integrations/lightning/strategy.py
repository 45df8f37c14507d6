"""The strategy: Lightning's DDP strategy for launching and collectives, with spmd in DDP's place.

Lightning's closure runs `training_step`, `zero_grad` and `backward`, inside the optimizer's step if
one is due. Here the first does all of that as one program, and the others find their work done.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.loops.optimization.closure import AbstractClosure
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torchmetrics import Metric

import spmd
from spmd.integrations.common import Groups, is_sharded, make_groups, with_default_mode
from spmd.integrations.lightning import logs, ranks, step
from spmd.integrations.lightning.hooks import call_as_forward, replaced
from spmd.integrations.lightning.ranks import Meeting
from spmd.integrations.versions import require_attributes

_NEEDS = [
    *("setup", "setup_distributed", "_configure_launcher", "distributed_sampler_kwargs"),
    *("training_step", "backward", "optimizer_step", "on_train_batch_start", "on_exception"),
    *("lightning_module_state_dict", "save_checkpoint", "load_checkpoint"),
]


class SpmdStrategy(DDPStrategy):
    """Trains through `spmd.compile(**options)`. The default mode, `DataParallel()`, equals DDP.

    `process_group_backend` and `timeout` are as for Lightning's `DDPStrategy`.
    """

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta = dist.constants.default_pg_timeout,
        **options: Any,
    ) -> None:
        require_attributes("lightning", "2.6", DDPStrategy, _NEEDS)
        require_attributes("lightning", "2.6", AbstractClosure, ["consume_result"])
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)
        options = with_default_mode(options)
        self.compiled_step = spmd.compile(**options)(step.training_step)
        self.parallel_mode: spmd.ParallelMode = options["parallel_mode"]
        self._patience = timeout.total_seconds()
        self._groups: Groups | None = None
        self._metrics: dict[str, Metric] = {}
        self._batch_idx = 0
        self._has_trained = False  # since the ranks last had the same buffers
        self._update: dict[str, Any] | None = None  # the arguments of an update that is due
        self._done_hooks = contextlib.ExitStack()
        self._until_teardown = contextlib.ExitStack()

    @property
    def _module(self) -> Any:
        return self.lightning_module

    # Starting and ending

    def _configure_launcher(self) -> None:
        if self.num_nodes * self.num_processes > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if self.world_size > 1:
            super().setup_distributed()
        elif self.parallel_mode.mesh is not None and dist.get_world_size() > 1:
            raise ValueError(
                f"The job has {dist.get_world_size()} ranks, but the trainer has one device.\n"
                "  Give Trainer `devices` and `num_nodes` to match the launcher's."
            )

    def setup(self, trainer: Trainer) -> None:
        mode, model = self.parallel_mode, self._module
        require_attributes("lightning", "2.6", self, ["_layer_sync"])
        require_attributes("lightning", "2.6", model, ["_current_fx_name"])
        require_attributes("lightning", "2.6", trainer.fit_loop, ["_skip_backward", "batch_idx"])
        if self._layer_sync and len(mode.joined_ranks) < mode.data_size:
            raise ValueError(
                "`sync_batchnorm` cannot be used with a mode in which each rank runs alone.\n"
                "  Use parallel_mode=spmd.DTensorExpandMode(), whose batch norm sees all batches."
            )
        Strategy.setup(self, trainer)
        self._groups = self._groups or (make_groups(mode) if self.world_size > 1 else Groups())
        self._metrics = {n: each for n, each in model.named_modules() if isinstance(each, Metric)}
        for metric in self._metrics.values():
            require_attributes("torchmetrics", "1.9", metric, ["_forward_cache", "_computed"])
        for metric in self._metrics.values() if self._groups.step.group is not None else ():
            if metric.process_group is None:
                self._until_teardown.enter_context(
                    replaced(metric, "process_group", self._groups.data.group)
                )
        if self.world_size > 1:
            callbacks, first, last = trainer.callbacks, ranks.AfterBatches(), ranks.AfterHooks()  # type: ignore[attr-defined]
            callbacks[:] = [first, *callbacks, last]
            for each in (first, last):
                self._until_teardown.callback(callbacks.remove, each)
            # The first step does so too, but validation may come before it.
            self._take_first_ranks([*model.named_parameters(), *model.named_buffers()])

    def _setup_model(self, model: nn.Module) -> Any:
        return model

    @property
    def _is_sharded(self) -> bool:
        return any(map(is_sharded, self._module.parameters()))

    def _take_first_ranks(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._has_trained = False
        self.meet(Meeting.BUFFERS)
        ignored = getattr(self._module, "_ddp_params_and_buffers_to_ignore", ())
        for name, tensor in tensors:
            if name not in ignored and not is_sharded(tensor):
                first = tensor.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(first, 0)
                tensor.data.copy_(first)

    def on_exception(self, exception: BaseException) -> None:
        if self._module is not None:  # moving unreduced gradients would wait for the other ranks
            self._module.zero_grad()

    def teardown(self) -> None:
        self._done_hooks.close()
        self._until_teardown.close()
        states = (state for each in self.optimizers for state in each.state.values())
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        if self._module is None or not (self._is_sharded or any(map(is_sharded, values))):
            super().teardown()
            return
        # Lightning would also move the state to the CPU, but shards stay where their mesh is.
        for part in ("cluster_environment", "precision_plugin", "accelerator", "checkpoint_io"):
            getattr(self, part).teardown()

    # Training

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        mode = self.parallel_mode
        return {"num_replicas": mode.data_size, "rank": mode.data_rank}

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._batch_idx, self._has_trained = batch_idx, self.world_size > 1

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        # Any closure but Lightning's own may do more between the backward pass and the update.
        if not hasattr(closure, "consume_result") or isinstance(optimizer, LBFGS):
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        with replaced(self, "_update", kwargs):
            return closure()

    def training_step(self, batch: Any, *batch_idx: Any) -> Any:
        model, trainer = self._module, self._module.trainer
        learns = model.automatic_optimization and not trainer.fit_loop._skip_backward
        zeroes = learns and self._batch_idx % trainer.accumulate_grad_batches == 0
        counts = [metric.update_count for metric in self._metrics.values()]
        with logs.lists_set_aside(self._metrics):
            output, calls = self.compiled_step(
                model, self.optimizers, batch, batch_idx, zeroes, learns, self._update
            )
        assert self._groups is not None
        if len(self._groups.joined) > 1:
            for metric, count in zip(self._metrics.values(), counts, strict=True):
                # Its sums are those of the joined batch, where a list would have the rank's rows.
                has_sums = not any(isinstance(s, list) for s in metric.metric_state.values())
                if has_sums and metric.update_count != count:
                    metric.process_group = self._groups.step.group
        logs.replay(model, calls, self._groups.step.group)
        if zeroes:
            self._skip_zero_grad()
        return output

    def _skip_zero_grad(self) -> None:
        """The step has run these hooks, and Lightning calls them next."""
        model, stack = self._module, self._done_hooks
        for owner in (*model.trainer.callbacks, model):
            stack.enter_context(replaced(owner, "on_before_zero_grad", lambda *_: None))
        stack.enter_context(replaced(model, "optimizer_zero_grad", lambda *_: stack.close()))

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return super().backward(closure_loss, *args, **kwargs)
        if not self._module.automatic_optimization:
            raise spmd.SpmdError(
                "manual_backward was called outside training_step, where no gradient would be "
                "reduced.\n  Call it in training_step."
            )
        return closure_loss

    # Evaluation

    def validation_step(self, *args: Any) -> Any:
        return self._evaluate(super().validation_step, args)

    def test_step(self, *args: Any) -> Any:
        return self._evaluate(super().test_step, args)

    def predict_step(self, *args: Any) -> Any:
        return self._evaluate(super().predict_step, args)

    def _evaluate(self, method: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._has_trained:  # as under DDP, also where a callback has swapped in an average
            self._take_first_ranks(self._module.named_buffers())
        if self._is_sharded:
            self.reduce_boolean_decision(True, all=False)
        return call_as_forward(self._module, method, *args)

    def serve_other_ranks(self) -> None:
        """A call of a sharded model takes all ranks, so this one joins in until all are done."""
        while self._is_sharded and self.reduce_boolean_decision(False, all=False):
            with replaced(self._module, "forward", lambda: None):
                self._module()

    # Collectives

    def meet(self, meeting: Meeting) -> None:
        if self.world_size > 1 and dist.is_initialized() and not torch.compiler.is_compiling():
            ranks.meet(meeting, self.root_device, self._patience)

    def on_validation_end(self) -> None:
        self.meet(Meeting.HOOKS)

    on_train_end = on_test_end = on_predict_end = on_validation_end

    def barrier(self, name: str | None = None) -> None:
        self.meet(Meeting.SAVE if name == "Trainer.save_checkpoint" else Meeting.BARRIER)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self.meet(Meeting.BROADCAST)
        return super().broadcast(obj, src)

    def _group(self, group: Any) -> Any:
        """By default each batch counts once, however many ranks have it."""
        if group is not None and group is not dist.group.WORLD:
            return group
        self.meet(Meeting.REDUCTION)
        groups = self._groups or Groups()
        return (groups.step if torch.compiler.is_compiling() else groups.data).group

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.world_size == 1:
            return tensor
        group = self._group(group)
        if (size := dist.get_world_size(group)) == 1:
            return tensor
        is_mean = reduce_op in ("mean", "avg")
        op = "sum" if is_mean else reduce_op
        dist.all_reduce(
            tensor, getattr(dist.ReduceOp, op.upper()) if type(op) is str else op, group
        )
        return tensor.copy_(tensor / size) if is_mean else tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1 or dist.get_world_size(group := self._group(group)) == 1:
            return (tensor if sync_grads else tensor.detach())[None]
        return super().all_gather(tensor, group or dist.group.WORLD, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.world_size == 1:
            return bool(decision)
        self.meet(Meeting.DECISION)
        count = torch.tensor(int(decision), device=self.root_device)
        dist.all_reduce(count)
        return bool(count == self.world_size if all else count)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state, first = self._module.state_dict(), dict[int, Tensor]()
        for key, parameter in self._module.named_parameters(remove_duplicate=False):
            if key in state and is_sharded(parameter):  # so that a tied one is gathered once
                state[key] = first.setdefault(id(parameter), state[key])
        return state

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        gathered: dict[int, Tensor | None] = {}

        def gather(tensor: Any) -> Tensor | None:
            if id(tensor) not in gathered:
                whole = tensor.full_tensor()
                gathered[id(tensor)] = whole.cpu() if self.is_global_zero else None
            return gathered[id(tensor)]

        super().save_checkpoint(_map_sharded(gather, checkpoint), filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        return super().load_checkpoint(checkpoint_path, weights_only is not False)


def _map_sharded(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Leaves `value` as it is, since an optimizer's `state_dict` has the optimizer's own dicts."""
    if isinstance(value, dict):
        value = copy.copy(value)
        value.update({key: _map_sharded(fn, item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_map_sharded(fn, item) for item in value)
    return fn(value) if is_sharded(value) else value
