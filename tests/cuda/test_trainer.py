"""A compiled `Trainer` on GPUs."""

import contextlib

import torch
import transformers

import spmd
from spmd.integrations.transformers import compile_trainer
from tests.cuda.harness import counting
from tests.integrations import trainers


class LastTwoSteps(transformers.TrainerCallback, contextlib.ExitStack):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == state.max_steps - 2:
            torch.cuda.synchronize()
            self.counts = self.enter_context(counting())

    def on_epoch_end(self, *_, **__):
        self.close()


def syncs(folder, mode=None, **options):
    counter = LastTwoSteps()
    options = {"use_cpu": False, "bf16": True, "optim": "adamw_torch_fused", "rows": 20} | options
    with trainers.launched():
        given, model = {"callbacks": [counter]}, lambda: trainers.tiny().float()
        trainer = trainers.trainer(folder, model=model, given=given, **options)
        if mode is None:  # DDP checks values as it starts, which the null GPU lacks
            trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
        else:
            compile_trainer(trainer, parallel_mode=mode, backend="eager")
        trainer.train()
    return counter.counts.syncs


def test_it_waits_for_the_device_no_more_than_by_itself(gpus, tmp_path):
    def job():
        modes = spmd.DataParallel(), spmd.DataParallel("fully_shard"), spmd.TensorParallel()
        own = syncs(tmp_path)
        return own, [syncs(tmp_path, mode) for mode in modes]

    for own, compiled in gpus(2).run(job):
        assert 0 < max(compiled) <= own
