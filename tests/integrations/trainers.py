"""Compares a compiled trainer with the same trainer under DDP, or on one device."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState

import spmd
from spmd.integrations.transformers import compile_trainer
from tests import oracle

_TIMINGS = "runtime", "_per_second", "_time"


@contextlib.contextmanager
def launched(alone=False):
    """A trainer takes this process for a rank under torchrun, or with `alone` for the only one."""
    rank, size = oracle.rank_and_size()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ, OMP_NUM_THREADS="1"))
        if size > 1 and not alone:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **defaults | options)


def llama(seed=0, layers=1, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes | options)
    return transformers.LlamaForCausalLM(config).double()


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, 32, (n,), generator=generator)} for n in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    mask = ids != 0
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def outcome(trainer):
    """The weights, and the logs without their timings."""
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(_TIMINGS)}
        for entry in trainer.state.log_history
    ]
    return {"weights": spmd.full_state_dict(trainer.model), "logs": logs}


def run(build, *, alone=False, use=lambda trainer: trainer.train() and None, **options):
    """The `outcome` of `use(build())`, with what it returned. With options, it is compiled."""
    with launched(alone):
        trainer = build()
        trainer.remove_callback(transformers.PrinterCallback)
        if options:
            compile_trainer(trainer, **{"backend": "eager"} | options)
        returned = use(trainer)
        if dist.is_initialized():
            dist.barrier()
        return outcome(trainer) | {"returned": returned}


def assert_same(actual, expected, tol=1e-6):
    """transformers computes losses and norms in float32, even for a float64 model."""
    torch.testing.assert_close(actual, expected, rtol=10 * tol, atol=tol)


def check(build, *modes, alone=False, tol=1e-6, use=None):
    """In each mode the trainer equals its plain run: under DDP, or with `alone` on one device."""
    extra = {"use": use} if use else {}
    expected = run(build, alone=alone, **extra)
    for mode in modes:
        assert_same(run(build, parallel_mode=mode, **extra), expected, tol)
    return expected
