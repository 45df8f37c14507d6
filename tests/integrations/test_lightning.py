"""`SpmdStrategy` equals Lightning's own DDP, or its one device where batches are shared."""

import argparse
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

import spmd
from spmd.integrations.lightning import SpmdStrategy
from tests.integrations.lightning_modules import (
    Classifier,
    Gan,
    Regression,
    contained,
    loader,
    result,
    strategy,
    trainer,
)
from tests.oracle import assert_same, snapshot


def _equals_ddp(optimizer, style, options):
    """Each rank has three batches, and one has a batch more to predict."""
    runs, ours = [], strategy(style)
    for each in (strategy(), ours):
        model, fitted = Classifier(optimizer), trainer(each, **options)
        fitted.fit(model, loader(), loader(8))
        tested = fitted.test(model, loader(8), verbose=False)
        runs.append([result(fitted), tested, fitted.predict(model, loader(9))])
    assert_same(*snapshot(runs[::-1]))
    assert len(ours.programs) <= (4 if "accumulate_grad_batches" in options else 1)
    assert hasattr(model.net[0].weight, "full_tensor") == (style == "fully_shard")


@pytest.mark.parametrize(
    "optimizer, style, options",
    [
        ("sgd", "fully_shard", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}),
        ("sgd", "replicate", {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
    ],
)
def test_a_run_equals_its_ddp_run(ranks, optimizer, style, options):
    ranks(2).run(contained, _equals_ddp, optimizer, style, options, deadline=60)


def _precisions():
    def scaled():  # the second step overflows, and is skipped
        options = {"growth_factor": 2.0**30, "backoff_factor": 2.0**-30, "growth_interval": 1}
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0, **options))

    cases = [
        (scaled, "replicate"),
        (lambda: MixedPrecision("bf16-mixed", "cpu"), "fully_shard"),
        (lambda: HalfPrecision("bf16-true"), "fully_shard"),
    ]
    for plugin, style in cases:
        runs = []
        for each in (strategy(style), strategy()):
            model, fitted = Regression(), trainer(each, [plugin()], max_epochs=1)
            fitted.fit(model, loader())
            runs.append(snapshot([model, fitted.precision_plugin.state_dict()]))
        assert_same(*runs, 1e-6)


def test_precisions_equal_their_ddp_runs(ranks):
    ranks(2).run(contained, _precisions, deadline=60)


def _stop_in_third_epoch(trainer, model, *_):
    if trainer.current_epoch == 2:
        raise InterruptedError


def _resumes(folder):
    def fit(style, name, start=None, *callbacks):
        saver = ModelCheckpoint(folder / name, monitor="val", save_top_k=3, save_last=True)
        fitted = trainer(strategy(style), max_epochs=3, callbacks=[saver, *callbacks])
        fitted.fit(Classifier("adamw").double(), loader(16), loader(8), ckpt_path=start)
        rows = [row for row in fitted.logger.rows if row["at"] >= 4]
        return snapshot([fitted.lightning_module, fitted.optimizers, fitted.global_step, rows])

    unbroken, last = fit(None, "ddp"), folder / "ours" / "last.ckpt"
    stopper = LambdaCallback(on_train_batch_end=_stop_in_third_epoch)
    with pytest.raises(InterruptedError):
        fit("fully_shard", "ours", folder / "ddp" / "epoch=0-step=2.ckpt", stopper)
    loaded = map(Classifier.load_from_checkpoint, [last, folder / "ddp" / "epoch=1-step=4.ckpt"])
    assert_same(*snapshot(list(loaded)))
    assert_same(fit("replicate", "ours", last), unbroken)


def test_a_stopped_run_resumes_and_so_does_one_of_ddp(ranks, tmp_path):
    ranks(2).run(contained, _resumes, tmp_path, deadline=60)


def _manual(path):
    def save_alone(trainer, *_):
        if trainer.is_global_zero:
            trainer.save_checkpoint(path)

    runs, ours = [], strategy("fully_shard")
    for each, hook in ((strategy(), None), (ours, save_alone)):
        callbacks = [LambdaCallback(on_train_batch_end=hook)]
        fitted = trainer(each, callbacks=callbacks, enable_checkpointing=False)
        fitted.fit(Gan(), loader(16))
        runs.append(result(fitted))
    assert_same(*runs[::-1])
    assert_same(snapshot(torch.load(path)["state_dict"]), runs[0][0])
    assert len(ours.programs) <= 3
    with pytest.raises(spmd.RankError, match="rank 0 is reducing"):
        ours.reduce(torch.ones(())) if fitted.is_global_zero else ours.barrier()


def test_manual_optimization_equals_its_ddp_run_and_rank_0_may_save_alone(ranks, tmp_path):
    ranks(2).run(contained, _manual, tmp_path / "alone", deadline=60)


def _fit_without_norm(mode, rows, path):
    batches = loader(16, rows)
    if mode is None:  # in the order that Lightning gives to ranks
        sampler = DistributedSampler(batches.dataset, 1, 0)
        batches = DataLoader(batches.dataset, rows, sampler=sampler)
    fitted = trainer(strategy(mode()) if mode else "auto", max_epochs=1)
    fitted.fit(Classifier(norm=False), batches, loader(8, rows))
    fitted.save_checkpoint(path)
    saved = torch.load(path)
    return snapshot([saved["state_dict"], saved["optimizer_states"], fitted.logger.rows])


@pytest.mark.parametrize(
    "mode, rows",
    [(spmd.TensorParallel, 4), (spmd.PipelineParallel, 4), (spmd.DTensorExpandMode, 2)],
)
def test_other_modes_equal_one_device(ranks, mode, rows, tmp_path):
    ours, _ = ranks(2).run(contained, _fit_without_norm, mode, rows, tmp_path / "ours", deadline=60)
    assert_same(ours, contained(_fit_without_norm, None, 4, tmp_path / "plain"))


def test_bad_input(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="parallel_mode"):
        SpmdStrategy(parallel_mode="fully_shard")
    torch.save({"state_dict": argparse.Namespace()}, tmp_path / "code.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        SpmdStrategy().load_checkpoint(tmp_path / "code.ckpt")
    fitted = trainer(SpmdStrategy())
    with monkeypatch.context() as patch:
        patch.delattr(type(fitted.fit_loop), "_skip_backward")
        with pytest.raises(spmd.SpmdError, match=r"_skip_backward, which lightning 2\.\d+"):
            contained(fitted.fit, Classifier(), loader())
    monkeypatch.delattr(DDPStrategy, "setup_distributed")
    with pytest.raises(
        spmd.SpmdError, match=r"setup_distributed, which lightning 2\.\d+\.\d+ lacks"
    ):
        SpmdStrategy()
