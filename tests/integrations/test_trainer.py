"""`compile_trainer` gives the weights and logs of the plain `Trainer`."""

from transformers import Trainer

import spmd
from tests.integrations import trainers


def test_it_equals_ddp(ranks, tmp_path):
    def job():
        def build():
            args = trainers.arguments(tmp_path, optim="adamw_torch_fused", learning_rate=0.01)
            return Trainer(trainers.llama(), args, trainers.padded, trainers.texts(14))

        trainers.check(build, spmd.DataParallel("fully_shard"))

    ranks(2).run(job)
