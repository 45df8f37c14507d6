"""A compiled `Trainer` saves, resumes and exports."""

import os
import signal
from functools import partial

import peft
import pytest
import torch

import spmd
from tests.integrations import trainers
from tests.integrations.trainers import assert_same, check, run, trainer
from tests.pool import Pool

SAVING = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}


def resume(checkpoint):
    return lambda trainer: trainer.train(resume_from_checkpoint=checkpoint) and None


def without_totals(outcome):
    """The last entry is about one call of `train`."""
    return outcome | {"logs": outcome["logs"][:-1]}


def on_meta(folder):
    with torch.device("meta"):
        model = trainers.Tiny(trainers.TinyConfig())
    model = spmd.load_pretrained(model, folder).to("cpu", torch.float64)
    assert model.lm_head.weight.is_meta
    return model


def test_killed_and_resumed_equals_unbroken(ranks, tmp_path):
    """The kill comes in the third save, over another run's checkpoint of that step."""
    model = partial(trainers.tiny, dropout=0.5)
    build = partial(trainer, model=model, rows=16, **SAVING)

    def sharded(build, **options):
        return run(build, parallel_mode=spmd.DataParallel("fully_shard"), **options)

    def die_in_a_save(trainer):
        save = trainer._save_optimizer_and_scheduler

        def dying(folder):
            if trainer.state.global_step == 3:
                trainer.accelerator.wait_for_everyone()
                os.kill(os.getpid(), signal.SIGKILL)
            save(folder)

        trainer._save_optimizer_and_scheduler = dying
        trainer.train()

    def doomed():
        run(partial(build, tmp_path / "killed", model=partial(model, seed=2), max_steps=3))
        sharded(partial(build, tmp_path / "killed"), use=die_in_a_save)

    def job():
        expected = sharded(partial(build, tmp_path / "unbroken"))
        restarted = partial(build, tmp_path / "killed", model=partial(model, seed=1))
        actual = sharded(partial(restarted, save_total_limit=1), use=resume(True))
        assert_same(without_totals(actual), without_totals(expected), tol=1e-12)

    with pytest.raises(EOFError):
        Pool(2).run(doomed, deadline=120)
    assert (tmp_path / "killed" / "checkpoint-3" / "model.safetensors").is_file()
    (tmp_path / "killed" / "checkpoint-4").mkdir()
    (tmp_path / "killed" / "checkpoint-4" / "trainer_state.json").write_text('{"epo')
    ranks(2).run(job)
    assert os.listdir(tmp_path / "killed") == ["checkpoint-4"]


def test_a_meta_model_trains_and_resumes_across_modes_and_sizes(ranks, tmp_path):
    def build(name, batch=2, **options):
        options = {"rows": 12, "per_device_train_batch_size": batch} | SAVING | options
        return partial(trainer, tmp_path / name, **options)

    def job():
        expected = run(build("ddp"))
        meta = partial(on_meta, tmp_path / "ddp" / "checkpoint-3")
        first = resume(str(tmp_path / "ddp" / "checkpoint-1"))
        mode = spmd.DataParallel("fully_shard")
        actual = run(build("sharded", model=meta), use=first, parallel_mode=mode)
        assert_same(without_totals(actual), without_totals(expected))
        second = resume(str(tmp_path / "sharded" / "checkpoint-2"))
        actual = run(build("cut", 4, model=meta), use=second, parallel_mode=spmd.PipelineParallel())
        assert_same(without_totals(actual), without_totals(expected))
        return expected

    expected = ranks(2).run(job)[0]
    exported = trainers.Tiny.from_pretrained(tmp_path / "cut" / "checkpoint-3")
    assert_same(exported.state_dict(), expected["weights"])
    second = resume(str(tmp_path / "sharded" / "checkpoint-2"))
    assert_same(run(build("alone", 4), use=second, backend="eager")["weights"], expected["weights"])
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):  # it would lose the state
        run(build("plain", 4), use=second)


def test_ranks_that_resume_with_one_batch_take_the_same_random_numbers(ranks, tmp_path):
    def job():
        options = SAVING | {"optim": "sgd", "max_steps": 2}
        build = partial(trainer, tmp_path, given={"data_collator": trainers.masked}, **options)
        run(build)
        first = resume(str(tmp_path / "checkpoint-1"))
        use = lambda trainer: first(trainer) or torch.rand(()).item()  # noqa: E731
        return run(build, use=use, parallel_mode=spmd.TensorParallel())["returned"]

    assert len(set(ranks(2).run(job))) == 1


def first_is_best(folder, **options):
    scores = iter(range(9))
    given = {"compute_metrics": lambda _: {"score": -next(scores)}}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "rows": 8}
    options |= SAVING | best | {"optim": "sgd", "eval_strategy": "steps", "save_total_limit": 1}
    return trainer(folder, given=given, label_names=["labels"], **options)


def test_the_best_model_is_loaded_and_exported(ranks, tmp_path):
    def use(trainer):
        trainer.train()
        assert trainer.state.best_global_step == 1
        trainer.save_model(str(tmp_path / "final"))

    def job():
        build = partial(first_is_best, tmp_path)
        return check(build, spmd.DataParallel("fully_shard"), use=use)["weights"]

    expected = ranks(2).run(job)[0]
    assert_same(trainers.Tiny.from_pretrained(tmp_path / "final").state_dict(), expected)


def test_lora_on_a_meta_model(ranks, tmp_path):
    trainers.tiny().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["up"], modules_to_save=["lm_head"])

    def build():
        model = peft.get_peft_model(on_meta(tmp_path / "base"), config)
        built = first_is_best(tmp_path, model=lambda: model)
        assert model.blocks[0].down.weight.is_meta
        return built

    def use(trainer):
        trainer.train()
        trainer.save_model(str(tmp_path / "final"))

    def job():
        return run(build, use=use, parallel_mode=spmd.DataParallel("fully_shard"))["weights"]

    trained = ranks(2).run(job)[0]
    assert all(value.any() for key, value in trained.items() if "lora_B" in key)
    for name in ("final", "checkpoint-1"):
        loaded = peft.PeftModel.from_pretrained(trainers.tiny(), tmp_path / name)
        assert_same(loaded.state_dict(), trained, tol=0)
