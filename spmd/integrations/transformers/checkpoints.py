"""The trainer's checkpoints. They are its own, but for an optimizer whose state is sharded."""

from __future__ import annotations

import contextlib
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import spmd
from spmd.integrations.common import is_sharded, wait_in_spmd

# A plain `Trainer` takes a folder with "optimizer" in its name for saved state. So it fails on such
# a checkpoint, where it would otherwise go on with a fresh optimizer.
SHARDS = "optimizer-shards"


def _lacks_values(tensors: Iterable[Any]) -> bool:
    return any(is_sharded(each) or getattr(each, "is_meta", False) for each in tensors)


def _is_whole(checkpoint: str) -> bool:
    """The trainer writes its state last, and a kill may cut that file short too."""
    try:
        json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, json.JSONDecodeError):
        return False
    return True


def _leave_out_base_weights(model: Any, state: dict[str, Any], *_: Any) -> None:
    """peft saves its adapters, and may save embeddings, biases and whatever else is trained."""
    ends = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    kept = {id(each) for module in ends if module is not None for each in module.parameters()}
    for key, each in model.named_parameters(remove_duplicate=False):
        is_adapter = not model.peft_config.keys().isdisjoint(key.split("."))
        if each.ndim > 1 and not (each.requires_grad or is_adapter or id(each) in kept):
            state.pop(key, None)


def _load_weights(model: nn.Module, folder: str) -> bool:
    """Unlike `load_state_dict`, this fills a meta model, and knows the names in the files."""
    is_saved = any(Path(folder, n).is_file() for n in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    if not is_saved or getattr(model, "is_quantized", False):
        return False
    dtypes = {key: each.dtype for key, each in model.named_parameters()}
    spmd.load_pretrained(model, folder, strict=False)
    for key, each in model.named_parameters():
        if each.dtype != dtypes.get(key, each.dtype):  # it widens what the class keeps in float32
            each.data = each.data.to(dtypes[key])
    return True


def _load_whole(optimizer: torch.optim.Optimizer, path: Path, device: torch.device) -> None:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    optimizer.load_state_dict(saved)
    # That moved the state to its parameter's device, which may be meta until the first step.
    for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], old["params"], strict=True):
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if type(value) is torch.Tensor and value.is_meta:
                    state[key] = saved["state"][index][key].to(device, value.dtype)


class Checkpoints(Trainer):
    optimizer: Any
    lr_scheduler: Any
    accelerator: Any
    model: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:  # the newest may be from a job that was killed in it
            whole = list(filter(_is_whole, sort_checkpoints(str(self.args.output_dir))))
            resume_from_checkpoint = whole[-1] if whole else True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.should_save:  # an earlier run's would mark a mix of both runs' files as whole
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            Path(self._get_output_dir(trial), name, TRAINER_STATE_NAME).unlink(missing_ok=True)
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # rank 0 now marks it as whole, and deletes old ones

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Ranks that now share a batch, and its collator's random numbers, may not have before."""
        super()._load_rng_state(checkpoint)
        size, index = self.accelerator.num_processes, self.accelerator.process_index
        if checkpoint is not None and size < self.args.world_size:
            ours = random.getstate(), np.random.get_state(), torch.get_rng_state()
            python, numpy, cpu = gather_object([ours] * self.accelerator.groups.is_first_copy)[
                index
            ]
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        model: nn.Module = self.model
        if state_dict is None and _lacks_values(model.parameters()):
            with contextlib.ExitStack() as stack:
                if getattr(model, "peft_config", None):
                    stack.enter_context(
                        model.register_state_dict_post_hook(_leave_out_base_weights)
                    )
                state_dict = spmd.full_state_dict(model, rank0_only=not self.args.save_on_each_node)
        # Saving notes the model's class and dtype in its config, on which the programs depend.
        settings = getattr(getattr(model, "config", None), "__dict__", {})
        before = dict(settings)
        super()._save(output_dir, state_dict)
        settings.update(before)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not _load_weights(self.model, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        # Rank 0 may still be writing it, or reading shards for the last log.
        wait_in_spmd(self.args.ddp_timeout)
        if not _load_weights(self.model, str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = self.optimizer.optimizer
        values = (value for state in optimizer.state.values() for value in state.values())
        if not _lacks_values(values):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        Path(output_dir).mkdir(parents=True, exist_ok=True)  # rank 0 may not have got that far
        spmd.save(Path(output_dir, SHARDS), {"optimizer": optimizer})
        if self.args.should_save:
            Path(output_dir, OPTIMIZER_NAME).unlink(missing_ok=True)  # an earlier run's
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, SCHEDULER_NAME).is_file():
            return
        optimizer, whole = self.optimizer.optimizer, Path(checkpoint, OPTIMIZER_NAME)
        if whole.is_file():
            _load_whole(optimizer, whole, self.accelerator.device)
        elif Path(checkpoint, SHARDS).is_dir():
            spmd.load(Path(checkpoint, SHARDS), {"optimizer": optimizer}, random_state=False)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        state = torch.load(Path(checkpoint, SCHEDULER_NAME), map_location="cpu", weights_only=True)
        self.lr_scheduler.load_state_dict(state)
