"""`compile_trainer`, for transformers' `Trainer` and its subclasses."""

from __future__ import annotations

import functools
import os
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from transformers import Trainer

import spmd
from spmd.integrations.common import with_default_mode
from spmd.integrations.transformers.accelerator import SpmdAccelerator
from spmd.integrations.transformers.checkpoints import Checkpoints
from spmd.integrations.transformers.step import TrainerStep
from spmd.integrations.transformers.training import Training
from spmd.integrations.versions import require_attributes

__all__ = ["compile_trainer"]

T = TypeVar("T")

_TRAINER_NEEDS = [
    *(name for layer in (Training, Checkpoints) for name in vars(layer) if name[:2] != "__"),
    *("_prepare_inputs", "compute_loss_context_manager", "loss_is_scaled_for_ga"),
    "_get_output_dir",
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
    options = with_default_mode(options)
    decorator, mode = spmd.compile(**options), options["parallel_mode"]
    _refuse_conflicts(trainer, mode)

    _extend(trainer.accelerator, Accelerator, SpmdAccelerator)
    trainer.accelerator.follow(mode)
    trainer.gather_function = functools.partial(  # it was bound to the former class's method
        trainer.accelerator.gather_for_metrics, **getattr(trainer.gather_function, "keywords", {})
    )
    _extend(trainer, Trainer, Checkpoints, Training)
    step = TrainerStep(trainer, decorator)
    vars(trainer).update(spmd_step=step, training_step=step.outer_step)
    _reset_meta_adapters(trainer.model, trainer.accelerator.device)
    return trainer


def _extend(target: Any, base: type, *layers: type) -> None:
    """Puts the layers between the object's class and `base`, where `super()` reaches them."""
    cls = type(target)
    bases = layers if cls is base else (cls, *layers)
    target.__class__ = type(cls.__name__, bases, {"__module__": cls.__module__})


def _reset_meta_adapters(model: Any, device: torch.device) -> None:
    """peft moves a new adapter to its base layer's device, and on "meta" it loses its values."""
    for name, config in getattr(model, "peft_config", {}).items():
        kind = getattr(config, "init_lora_weights", None)
        if kind not in (True, "gaussian"):  # others need the base weights: the first step raises
            continue
        for layer in model.modules():
            if (
                name in getattr(layer, "lora_A", ())
                and layer.lora_A[name].weight.device.type == "meta"
            ):
                layer.lora_A[name].to_empty(device=device)
                layer.lora_B[name].to_empty(device=device)
                layer.reset_lora_parameters(name, kind)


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
    if hasattr(args, "steps_per_generation") and mode.data_size < args.world_size:
        raise ValueError(
            f"{type(trainer).__name__} generates on each rank, and compares the rewards of all "
            f"{args.world_size}, but under {mode!r} ranks share their batch.\n"
            f"  To split the model, {sharded}."
        )
    if accelerator.dispatch_batches and mode.data_size < args.world_size:
        raise ValueError(
            f"`dispatch_batches` gives each rank other rows, but under {mode!r} ranks share their "
            "batch.\n  Remove it from `accelerator_config`."
        )
