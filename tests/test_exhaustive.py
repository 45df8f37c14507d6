"""Whole tables of models, modes and optimizers, and jobs of 8 ranks. Each takes 5 steps or so."""

import functools

import pytest

import spmd
from spmd import ContextParallel, DataParallel, ExpertParallel, Hybrid, PipelineParallel
from spmd.planning.layouts import Layout
from tests import oracle, zoo
from tests.integrations import test_trl
from tests.modes import mixtures, test_context
from tests.planning.test_layouts import pools_and_is_planned

pytestmark = pytest.mark.exhaustive

OPTIMIZERS = {"sgd": oracle.with_sgd, "adamw": mixtures.with_adamw}
STYLES = {2: "fully_shard", 3: "replicate", 4: "shard_update"}
FAMILIES = {"Llama": "left", "Qwen3": "plain", "Gemma3": "packed", "Bert": "right", "T5": "right"}


def check_mixture(name, optimizer, mode, **changes):
    build = mixtures.in_turn(name, OPTIMIZERS[optimizer], **changes)
    oracle.check(mixtures.train, build, mixtures.tokens, mode=mode, tol=mixtures.TOLERANCE)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", mixtures.CONFIGS)
@pytest.mark.parametrize("size", STYLES)
def test_mixtures_under_expert_parallel(ranks, size, name, optimizer):
    ranks(size).run(check_mixture, name, optimizer, ExpertParallel(parallel_style=STYLES[size]))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", STYLES)
def test_language_models_under_context_parallel(ranks, size, family, optimizer):
    def job():
        options = {"mode": ContextParallel(parallel_style=STYLES[size]), "tol": 1e-6}
        options["config"] = test_context.WINDOWS if family == "Gemma3" else None
        test_context.check_model(family, FAMILIES[family], OPTIMIZERS[optimizer], **options)

    ranks(size).run(job)


def test_pipeline_by_expert_by_context(ranks):
    mode = Hybrid(PipelineParallel(2, microbatches=2), ExpertParallel(2), ContextParallel(2))
    ranks(8).run(check_mixture, "deepseek_v3", "sgd", mode, num_hidden_layers=2)


def test_pipeline_by_data_by_tensor(ranks):
    def job():
        data = DataParallel("fully_shard", size=2)
        oracle.check(
            zoo.train_step,
            lambda: oracle.with_sgd(zoo.build("Llama")),
            lambda call, rank: (zoo.batch("Llama", 10 * call + rank),),
            mode=Hybrid(PipelineParallel(2), data, spmd.TensorParallel(2)),
            tol=zoo.ZOO["Llama"].tolerance,
        )

    ranks(8).run(job)


@pytest.mark.parametrize("split", ["expert", "context"])
@pytest.mark.parametrize("size, style", [(2, "replicate"), (2, "fully_shard"), (4, "shard_update")])
def test_plans_equal_their_runs(ranks, size, style, split):
    ranks(size).run(pools_and_is_planned, Layout(1, 1, style, **{split: size}))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl_equals_ddp_and_resumes(ranks, tmp_path, kind, style, optimizer):
    def job():
        from tests.integrations import trainers, trl_runs

        settings = test_trl.EVEN | {"save_strategy": "steps", "save_steps": 2}
        settings |= test_trl.ADAMW if optimizer == "adamw" else {}
        unbroken, _ = test_trl.compare(kind, tmp_path, DataParallel(style), **settings)

        def resume(trainer):
            trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))

        build = functools.partial(trl_runs.build, kind, tmp_path, **settings)
        resumed = trainers.run(build, use=resume, **test_trl.Heads().options(DataParallel(style)))
        trainers.assert_same(resumed["weights"], unbroken["weights"], tol=1e-9)

    ranks(2).run(job)
