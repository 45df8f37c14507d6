"""TRL's trainers, compiled, end with the weights and logs of their plain runs."""

import functools
import itertools

import pytest
import torch

import spmd
from spmd.ir.head import Head, head
from tests.oracle import Counting, randn

ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 0.01}
EVEN = {"pad_to_multiple_of": 24, "max_steps": 3}  # one length, which spares a trace


class Heads:
    """Fuses even a tiny head, and notes what its ops compute."""

    def __init__(self):
        self.found = []

    def __call__(self, gm, context):
        calls = gm.graph.find_nodes(op="call_function", target=head)
        self.found = [(set(h.results), set(h.extras)) for h in (Head(*n.args) for n in calls)]

    def options(self, mode, **others):
        passes = [spmd.passes.ChunkLogits(min_classes=16), self]
        return {"parallel_mode": mode, "passes": passes, **others}


def compare(kind, folder, mode, alone=False, layers=1, use=None, backend="eager", **arguments):
    """Returns the compiled run's outcome, and its heads."""
    from tests.integrations import trainers, trl_runs

    def build():
        return trl_runs.build(kind, folder, model=trl_runs.llama(layers=layers), **arguments)

    heads, run = Heads(), functools.partial(trainers.run, build, **{"use": use} if use else {})
    expected = run(alone=alone)
    actual = run(**heads.options(mode, backend=backend))
    trainers.assert_same(actual, expected)
    assert all(entry["grad_norm"] > 0 for entry in actual["logs"] if "grad_norm" in entry)
    return actual, heads.found


def test_sft_has_few_programs_and_one_head_and_resumes(ranks, tmp_path):
    """Each epoch ends with one real row, so Accelerate drops rank 1's metrics there."""

    def job():
        from tests.integrations import trainers, trl_runs

        settings = {"rows": 9, "max_steps": 10, "logging_steps": 2, **ADAMW}
        settings |= {"save_strategy": "steps", "save_steps": 9}
        backend, mode = Counting(), spmd.DataParallel("fully_shard")
        unbroken, heads = compare("SFT", tmp_path, mode, backend=backend, **settings)
        assert backend.count <= 3
        assert heads == [({"statistics", "x", "weight"}, {"argmax", "entropy"})]

        def resume(trainer):
            trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-9"))

        build = functools.partial(trl_runs.build, "SFT", tmp_path, **settings)
        resumed = trainers.run(build, use=resume, **Heads().options(mode))
        trainers.assert_same(resumed["weights"], unbroken["weights"], tol=1e-9)

    ranks(2).run(job)


def test_sft_with_lora_packs_without_padding(ranks, tmp_path):
    def job():
        backend = Counting()
        settings = {"packing": True, "padding_free": True, "max_length": 24, "rows": 40}
        mode = spmd.DataParallel("replicate")
        compare("SFT", tmp_path, mode, backend=backend, lora=True, max_steps=5, **settings)
        assert backend.count <= 3

    ranks(2).run(job)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [(spmd.TensorParallel, {}), (spmd.PipelineParallel, {"packing": True, "max_length": 24})],
)
def test_sft_equals_one_device(ranks, tmp_path, mode, settings):
    def job():
        compare("SFT", tmp_path, mode(), alone=True, layers=2, **EVEN, **settings)

    ranks(2).run(job)


@pytest.mark.parametrize(
    ("style", "settings"), [("fully_shard", {}), ("replicate", {"lora": True})]
)
def test_dpo(ranks, tmp_path, style, settings):
    def job():
        backend = Counting()
        mode = spmd.DataParallel(style)
        _, heads = compare("DPO", tmp_path, mode, backend=backend, **EVEN, **settings)
        assert backend.count == 1
        assert {"argmax", "entropy", "sum"} in [extras for _, extras in heads]

    ranks(2).run(job)


def test_grpo_generates_under_fully_shard_while_ranks_stop_apart(ranks, tmp_path):
    def job():
        def train(trainer):
            lengths, (score,) = [], trainer.reward_funcs

            def noting(completion_ids, **others):
                lengths.append(max(map(len, completion_ids)))
                return score(completion_ids, **others)

            trainer.reward_funcs = [noting]
            trainer.train()
            return lengths

        backend, mode = Counting(), spmd.DataParallel("fully_shard")
        settings = {"lora": True, "beta": 0.1, "temperature": 0.8, "max_completion_length": 24}
        settings["generation_kwargs"] = {"sequence_bias": [[[1], 2.0]]}  # so that texts end early
        outcome, heads = compare(
            "GRPO", tmp_path, mode, use=train, backend=backend, **EVEN, **settings
        )
        assert backend.count == 1 and heads
        return outcome["returned"]

    first, second = ranks(2).run(job, deadline=120)
    assert first[1:] != second[1:]


def test_grpo_refuses_ranks_that_share_a_batch(ranks, tmp_path):
    def job():
        from tests.integrations import trainers, trl_runs

        with trainers.launched(), pytest.raises(ValueError, match=r"(?s)GRPOTrainer.*fully_shard"):
            trainer = trl_runs.build("GRPO", tmp_path)
            trainers.compile_trainer(trainer, parallel_mode=spmd.TensorParallel())

    ranks(2).run(job)


def test_the_plain_head_is_trls_own():
    from trl.trainer import utils

    from spmd.integrations.trl import traceable

    def results(cap, has_bias, outputs, scored):
        leaves = [randn(0, 5, 4), randn(1, 9, 4), randn(2, 9)][: 2 + has_bias]
        leaves = [each.float().requires_grad_() for each in leaves]
        hidden, weight, bias, *_ = *leaves, None
        targets = torch.cat([(hidden @ weight.T).argmax(-1)[:3], torch.tensor([0, 8])])
        found = utils._ChunkedLogProbFunction.apply(
            hidden, weight, bias, targets, 0.7, 4, cap, 1.5, outputs, None, scored
        )
        return found, torch.autograd.grad(found[0].sum() + found[1].square().sum(), leaves)

    usual = "entropy", "mean_logits", "is_top1"
    wanted = [(usual, None), (("entropy", "log_sum_sq_probs"), None), (usual, torch.eye(5).long())]
    own = utils._ChunkedLogProbFunction
    for cap, has_bias, (outputs, scored) in itertools.product([None, 2.0], [False, True], wanted):
        expected = results(cap, has_bias, outputs, scored)
        with traceable():
            assert utils._ChunkedLogProbFunction is not own
            actual = results(cap, has_bias, outputs, scored)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert utils._ChunkedLogProbFunction is own


def test_a_version_that_lacks_the_head_is_named(tmp_path, monkeypatch):
    from tests.integrations import trainers, trl_runs

    with trainers.launched():
        trainer = trl_runs.build("SFT", tmp_path)
        monkeypatch.delattr("trl.trainer.utils._ChunkedLogProbFunction")
        with pytest.raises(spmd.SpmdError, match=r"which trl 1\.\d+\.\d+ lacks"):
            trainers.compile_trainer(trainer)
