"""Ranks that must have something in common get an error, whenever they start to differ in it."""

import random
import shutil
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd
from spmd.comm import checksums
from tests import oracle

ONE_DEVICE = {
    "default": spmd.DTensorExpandMode,
    "tensor": spmd.TensorParallel,
    "pipeline": lambda: spmd.PipelineParallel(microbatches=2),
}


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)), nn.Dropout(0.5), nn.Linear(6, 3))
    return oracle.with_sgd(model.double().eval(), momentum=0)


def descend(model, opt, x, y):
    nn.functional.mse_loss(model(x), y).backward()
    opt.step()
    opt.zero_grad()


def compiled(mode, step=descend):
    return spmd.compile(parallel_mode=mode, backend="eager")(step)


def refused(match, step, objects, *batch):
    before = oracle.snapshot(objects)
    with pytest.raises(spmd.RankError, match=match):
        step(*objects, *batch)
    oracle.assert_same(oracle.snapshot(objects), before, 0)


@pytest.mark.parametrize("mode", ONE_DEVICE)
def test_ranks_that_freeze_different_layers_or_take_other_branches(ranks, mode):
    def job():
        rank, batch = dist.get_rank(), oracle.regression(0, 0)
        step, (model, opt) = compiled(ONE_DEVICE[mode]()), layers()
        for _ in ("at the start", "later"):
            model[1].bias.requires_grad_(rank == 0)
            with pytest.raises(spmd.RankError, match=r"rank 1"):
                step(model, opt, *batch)
            model.requires_grad_()
            step(model, opt, *batch)
        bias = opt.param_groups[0]["params"].pop() if rank else None
        refused("rank 1", step, (model, opt), *batch)
        opt.param_groups[0]["params"] += [bias] if rank else []
        model[3] = nn.Tanh() if rank else nn.Sigmoid()
        refused("rank 1", step, (model, opt), *batch)

    ranks(2).run(job)


@pytest.mark.parametrize("mode", ["tensor", "pipeline"])
def test_large_batches_are_compared_on_every_call(ranks, mode):
    def job():
        step, objects = compiled(ONE_DEVICE[mode]()), layers()
        x, y = oracle.regression(0, 0, rows=8192)
        for _ in range(6):
            step(*objects, x, y)
        refused("x of .* checksum", step, objects, x.roll(dist.get_rank(), 0), y)

    ranks(2).run(job)


@pytest.mark.parametrize("mode", ONE_DEVICE)
def test_a_mask_that_the_step_reaches_is_compared_however_it_is_written(ranks, mode):
    def job():
        rank, batch = dist.get_rank(), oracle.regression(0, 0)
        mask, total, objects = torch.ones(6), torch.zeros(()), layers()
        objects[0].scale = torch.ones(6)

        def masked(model, opt, x, y):
            total.add_(1)
            descend(model, opt, x * mask * model.scale * total, y)

        step = compiled(ONE_DEVICE[mode](), masked)
        tensors = {"mask": mask.numpy(), "scale": objects[0].scale.data, "total": total}
        for name, tensor in tensors.items():
            for _ in range(2):
                step(*objects, *batch)
            tensor[...] = 2 + rank
            refused(f"(?s)other values on rank 1.*{name}", step, objects, *batch)
            tensor[...] = 2

    ranks(2).run(job)


def test_each_rank_may_have_the_script_under_another_name(ranks):
    def job():
        def scaled(model, opt, x, y):
            return oracle.train(model, opt, x * 0.5 if random.random() < 2 else x, y)

        random.seed(0)
        with tempfile.NamedTemporaryFile("w", suffix=".py") as copy:
            shutil.copyfile(__file__, copy.name)
            scaled.__code__ = scaled.__code__.replace(co_filename=copy.name)
            oracle.check(scaled, mode=spmd.DTensorExpandMode(), calls=2)

    ranks(2).run(job)


def test_a_buffer_that_one_rank_changes_is_noticed_in_the_default_mode(ranks):
    def job():
        step, batch = compiled(spmd.DTensorExpandMode()), oracle.regression(0, 0)
        objects = oracle.with_sgd(nn.Sequential(nn.BatchNorm1d(6).double(), oracle.mlp()))
        for _ in range(3):
            step(*objects, *batch)
        objects[0][0].running_mean += dist.get_rank()
        refused("running_mean", step, objects, *batch)

    ranks(2).run(job)


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_under_data_parallel_only_what_goes_into_the_update_is_compared(ranks, style):
    def job():
        rank, mask, own = dist.get_rank(), torch.ones(3, 7), oracle.randn(dist.get_rank(), 6)

        def prune(model, opt, x, y, limit=1.0):
            oracle.train(model, opt, x * own, y)
            with torch.no_grad():
                model[2].weight.mul_(mask).clamp_(max=limit)

        oracle.check(prune, mode=spmd.DataParallel(style), calls=2)
        step, objects = compiled(spmd.DataParallel(style), prune), oracle.with_sgd(momentum=0)
        batch = oracle.regression(0, rank)
        for _ in range(2):
            step(*objects, *batch)
        refused("drift apart", step, objects, *batch, 1.0 + rank)
        mask.data[0, 0] = rank
        refused("(?s)mask.*drift apart", step, objects, *batch)

    ranks(2).run(job)


def test_a_tensor_that_is_placed_as_one_must_be_one(ranks):
    def job():
        mode, own = spmd.DataParallel(), oracle.randn(dist.get_rank(), 4)
        step = compiled(mode, lambda x: x.sum())
        refused("x of", step, (), spmd.override_placements(own.clone(), [Shard(0)]))
        refused("x of", step, (), DTensor.from_local(own, mode.mesh, [Replicate()]))
        step(DTensor.from_local(own, mode.mesh, [Shard(0)]))

    ranks(2).run(job)


def test_a_devices_checksum_is_read_at_the_next_call_or_before_a_save(ranks):
    def job():
        rank, (x, y) = dist.get_rank(), oracle.regression(0, 0)
        step, objects = compiled(spmd.TensorParallel()), layers()
        other = compiled(spmd.DataParallel(), lambda x: x + 1)
        with (
            mock.patch.object(checksums, "is_on_host", return_value=False),
            tempfile.TemporaryDirectory() as folder,
        ):
            other(x)
            for then in (
                lambda: step(*objects, x, y),
                lambda: other(x),
                lambda: spmd.save(folder, {"model": objects[0]}),
            ):
                for _ in range(2):
                    step(*objects, x, y)
                with mock.patch.object(checksums, "compare_pending", side_effect=AssertionError):
                    step(*objects, x + 1, y)
                    step(*objects, x + rank, y)
                with pytest.raises(spmd.RankError, match="last step, x had other values on rank 1"):
                    then()

    ranks(2).run(job)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.bool, torch.complex64])
def test_a_devices_checksum_tells_order_and_sign_but_not_layout(dtype):
    def checksum(tensor):
        return checksums.PendingChecksum("x", tensor, []).read()

    x = oracle.randn(0, 64, 513).relu().to(dtype)
    others = [x.roll(1, 0), x.roll(1, 1), x.flip(0), ~x if dtype == torch.bool else -x]
    assert len({checksum(each) for each in (x, *others)}) == 5
    assert checksum(x) == checksum(x.T.contiguous().T)
    assert checksum(x[3:4, 1]) == checksum(x[3, 1].clone())
