"""TRL's `SFTTrainer` on GPUs, in bfloat16."""

import torch

import spmd
from spmd.integrations.transformers import compile_trainer
from tests.cuda.harness import device_reads_as
from tests.cuda.test_trainer import LastTwoSteps
from tests.integrations import trainers, trl_runs


def syncs(folder, mode=None):
    counter, model = LastTwoSteps(), trl_runs.llama(vocabulary=4096, dtype=torch.float32)
    settings = {"use_cpu": False, "bf16": True, "optim": "adamw_torch_fused", "max_steps": 5}
    with trainers.launched():
        trainer = trl_runs.build(
            "SFT", folder, model=model, rows=20, pad_to_multiple_of=32, **settings
        )
        trainer.add_callback(counter)
        if mode is None:  # DDP checks values as it starts, which the null GPU lacks
            trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
        else:
            compile_trainer(trainer, parallel_mode=mode, backend="eager")
        trainer.train()
    return counter.counts.syncs


def test_it_waits_for_the_device_no_more_than_by_itself(gpus, tmp_path):
    """On the null GPU the plain trainer counts no token, so it reads fewer metrics than usual."""

    def job():
        own = syncs(tmp_path)
        with device_reads_as(1):
            return own, syncs(tmp_path, spmd.DataParallel("fully_shard"))

    for own, compiled in gpus(2).run(job):
        assert 0 < compiled <= own
