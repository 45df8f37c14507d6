"""Compares a compiled trainer with the same trainer under DDP, or on one device."""

import contextlib
import functools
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


class TinyConfig(transformers.PreTrainedConfig):
    model_type = "tiny"
    dropout: float = 0.0
    vocab_size: int = 32


class Block(transformers.GradientCheckpointingLayer):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 16, bias=False), torch.nn.Linear(16, 8, bias=False)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


class Tiny(transformers.PreTrainedModel):
    """A language model that is quick to trace."""

    config: TinyConfig
    supports_gradient_checkpointing = True

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.lm_head = torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32)
        self.blocks = torch.nn.Sequential(Block(config.dropout), Block(config.dropout))
        self.post_init()
        self.loss_type = "ForCausalLM"

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        logits = self.lm_head(self.blocks(self.embed_tokens(input_ids)))
        size = self.config.vocab_size
        loss = None if labels is None else self.loss_function(logits, labels, size, **kwargs)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def tiny(seed=0, **options):
    torch.manual_seed(seed)
    return Tiny(TinyConfig(initializer_range=0.5, **options)).double()


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, 32, (n,), generator=generator)} for n in lengths]


def padded(rows, length=0):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    ids = torch.nn.functional.pad(ids, (0, max(length - ids.shape[1], 0)))
    mask = ids != 0
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def masked(rows):
    """Draws as many random numbers as the rows have tokens."""
    hidden = (row["input_ids"].where(torch.rand(len(row["input_ids"])) > 0.3, 1) for row in rows)
    return padded([{"input_ids": ids} for ids in hidden], length=12)


def trainer(folder, kind=transformers.Trainer, model=tiny, rows=12, given=None, **options):
    """One length, so one trace. `given` is for the trainer, and `options` for its arguments."""
    given = {
        "data_collator": functools.partial(padded, length=12),
        "train_dataset": texts(rows),
        "eval_dataset": texts(7, seed=1),
    } | (given or {})
    return kind(model(), arguments(folder, **options), **given)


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
