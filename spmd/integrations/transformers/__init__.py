"""`compile_trainer`, for transformers' `Trainer` and its subclasses."""

from __future__ import annotations

import functools
import os
from typing import Any, TypeVar

from accelerate import Accelerator
from torch import nn
from transformers import Trainer

import spmd
from spmd.integrations.transformers.accelerator import SpmdAccelerator
from spmd.integrations.transformers.checkpoints import Checkpoints
from spmd.integrations.transformers.training import Training
from spmd.integrations.versions import require_attributes

__all__ = ["compile_trainer"]

T = TypeVar("T")

_TRAINER_NEEDS = [
    *(
        "_wrap_model",
        "_prepare_for_training",
        "_prepare_inputs",
        "_clip_grad_norm",
        "_get_grad_norm",
    ),
    *("loss_is_scaled_for_ga", "_get_num_items_in_batch", "_get_train_sampler"),
    *("get_total_train_batch_size", "store_flos"),
    *("_save", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
    *("_load_from_checkpoint", "_load_best_model"),
]
_ACCELERATOR_NEEDS = ["prepare_model", "prepare_optimizer", "prepare_data_loader"]


def compile_trainer(trainer: T, **options: Any) -> T:
    """Makes the trainer train through `spmd.compile(**options)`, and returns it.

    Call it on every rank. The default `parallel_mode` is `spmd.DataParallel()`, which equals DDP.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"`trainer` must be a transformers.Trainer, not {trainer!r}.")
    if isinstance(trainer, Training):
        raise ValueError("This trainer is compiled already. Pass all options to the first call.")
    require_attributes("transformers", "5.27", Trainer, _TRAINER_NEEDS)
    require_attributes("accelerate", "1.16", Accelerator, _ACCELERATOR_NEEDS)
    if options.get("parallel_mode") is None:
        options["parallel_mode"] = spmd.DataParallel()
    decorator, mode = spmd.compile(**options), options["parallel_mode"]
    _refuse_conflicts(trainer, mode)

    _extend(trainer.accelerator, Accelerator, SpmdAccelerator)
    trainer.accelerator.follow(mode)
    trainer.gather_function = functools.partial(  # it was bound to the former class's method
        trainer.accelerator.gather_for_metrics, **getattr(trainer.gather_function, "keywords", {})
    )
    _extend(trainer, Trainer, Checkpoints, Training)
    trainer.compile_with(decorator)  # type: ignore[attr-defined]
    return trainer


def _extend(target: Any, base: type, *layers: type) -> None:
    """Puts the layers between the object's class and `base`, where `super()` reaches them."""
    cls = type(target)
    bases = layers if cls is base else (cls, *layers)
    target.__class__ = type(cls.__name__, bases, {"__module__": cls.__module__})


def _refuse_conflicts(trainer: Any, mode: spmd.ParallelMode) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    sharded = 'pass parallel_mode=spmd.DataParallel("fully_shard") to compile_trainer'
    split = "pass parallel_mode=spmd.TensorParallel(), or another mode, to compile_trainer"
    conflicts = [
        (args.fsdp or trainer.is_fsdp_enabled, "`fsdp`", f"Remove it, and {sharded}."),
        (
            args.deepspeed or trainer.is_deepspeed_enabled,
            "`deepspeed`",
            f"Remove it, and {sharded}.",
        ),
        (
            args.torch_compile or accelerator.state.dynamo_plugin.backend != "NO",
            "`torch_compile`",
            "Remove it, and any `torch_compile_backend` or `_mode`: spmd compiles the whole step.",
        ),
        (accelerator.parallelism_config, "`parallelism_config`", f"Remove it, and {split}."),
        (
            trainer.is_model_parallel or trainer.is_distributed_loading_by_transformers,
            "A model that `device_map` or `distributed_config` has spread over devices",
            f"Load it with spmd.load_pretrained, and {split}.",
        ),
        (
            isinstance(trainer.model, nn.DataParallel | nn.parallel.DistributedDataParallel),
            f"A model in {type(trainer.model).__name__}",
            "Give the trainer the plain model.",
        ),
        (
            args.optim.endswith(("lomo", "_layerwise")),
            f"`optim={args.optim.value!r}`, which updates during the backward pass,",
            f"Choose another optimizer. To save memory, {sharded}.",
        ),
        (
            args.n_gpu > 1,
            f"One process with {args.n_gpu} GPUs",
            f"Start it with torchrun --nproc-per-node {args.n_gpu}, or set CUDA_VISIBLE_DEVICES=0.",
        ),
        (
            int(os.environ.get("WORLD_SIZE", 1)) > args.world_size,
            "A job of several ranks, in which each trainer runs alone,",
            "On CPUs, pass use_cpu=True to TrainingArguments.",
        ),
    ]
    for is_given, what, fix in conflicts:
        if is_given:
            raise ValueError(f"{what} cannot be used with compile_trainer.\n  {fix}")
    if accelerator.dispatch_batches and mode.data_size < args.world_size:
        raise ValueError(
            f"`dispatch_batches` gives each rank other rows, but under {mode!r} ranks share their "
            "batch.\n  Remove it from `accelerator_config`."
        )
