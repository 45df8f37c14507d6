"""A call takes effect on every rank, or leaves all as it was."""

import logging
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import spmd
from spmd.comm import Channel
from spmd.ir import collectives
from tests import oracle
from tests.oracle import assert_same, snapshot
from tests.pool import Pool

MODES = {
    **oracle.MODES,
    "tensor": spmd.TensorParallel,
    "pipeline": lambda: spmd.PipelineParallel(microbatches=1),
}


@torch.library.custom_op("commit_tests::tripwire", mutates_args=())
def tripwire(x: torch.Tensor, rank: torch.Tensor, backward: bool) -> torch.Tensor:
    """Fails on one rank, as running out of memory might."""
    if not backward and rank == oracle.rank_and_size()[0]:
        raise MemoryError("tripped")
    return x.clone()


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[1])
    ctx.is_armed = inputs[2]


def _backward(ctx, grad):
    return tripwire(grad, *ctx.saved_tensors, False) if ctx.is_armed else grad, None, None


tripwire.register_fake(lambda x, rank, backward: torch.empty_like(x))
tripwire.register_autograd(_backward, setup_context=_keep)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def build():
    torch.manual_seed(0)
    layers = nn.Embedding(9, 4), Block(), nn.BatchNorm1d(4), Block(), nn.Linear(4, 3)
    return oracle.with_sgd(nn.Sequential(*layers).double())


def batch(call, rank):
    generator = torch.Generator().manual_seed(10 * call + rank)
    return [torch.randint(count, (4,), generator=generator) for count in (9, 3)]


def train(model, opt, ids, labels, rank, update=True, backward=False):
    F.cross_entropy(tripwire(model(ids), rank, backward), labels).backward()
    if update:
        opt.step()
        opt.zero_grad()


def state(model, opt):
    return snapshot([model, opt, torch.get_rng_state()])


@pytest.mark.parametrize("shared", ["0", "1"])
def test_a_failure_on_one_rank_changes_nothing_on_any_and_training_goes_on(shared):
    def job(name):
        os.environ["SPMD_SHARED_MEMORY"] = shared
        mode, nobody = MODES[name](), torch.tensor(-1)
        failing, steady = (spmd.compile(parallel_mode=mode, backend="eager")(train) for _ in "ab")
        ours, theirs = build(), build()
        for call in range(5):
            (ids, labels), update = batch(call, mode.data_rank), call % 2 == 1
            options = update, call == 3
            if call:
                before = state(*ours)
                with pytest.raises(MemoryError, match="tripped"):
                    failing(*ours, ids, labels, torch.tensor(1), *options)
                with pytest.raises(IndexError, match="out of bounds"):
                    is_bad = mode.data_rank == mode.data_size - 1
                    failing(*ours, ids, labels - 7 * is_bad, nobody, *options)
                assert_same(state(*ours), before, 0)
            failing(*ours, ids, labels, nobody, *options)
            steady(*theirs, ids, labels, nobody, *options)
        grads = ([p.grad for p in model.parameters()] for model, _ in (ours, theirs))
        assert_same(*map(snapshot, grads), 0)
        assert_same(state(*ours), state(*theirs), 0)

    pool = Pool(2)
    try:
        for name in MODES:
            pool.run(job, name, deadline=90)
    finally:
        pool.close()


def test_a_failed_call_keeps_the_gradients_of_earlier_ones_as_the_plain_step_does():
    step, ours, theirs = spmd.compile(backend="eager")(train), build(), build()
    for call in range(3):
        ids, labels = batch(call, 0)
        for function, objects in (step, ours), (train, theirs):
            function(*objects, ids, labels, torch.tensor(-1), False)
            objects[0].eval()  # or the plain step's failed forward pass would change statistics
            with pytest.raises(IndexError):
                function(*objects, ids, labels + 3, torch.tensor(-1), False)
            with pytest.raises(MemoryError):
                function(*objects, ids, labels, torch.tensor(0), False)
            objects[0].train()
    assert_same(*([p.grad for p in model.parameters()] for model, _ in (ours, theirs)))


def test_a_failed_call_leaves_the_generator_where_it_was():
    @spmd.compile(backend="eager")
    def step(x, rank):
        return tripwire(F.dropout(x), rank, False)

    before = torch.get_rng_state()
    with pytest.raises(MemoryError):
        step(torch.ones(8), torch.tensor(0))
    assert torch.equal(torch.get_rng_state(), before)


def _fail_before_a_wait():
    def wait_last(gm, context):
        for node in gm.graph.find_nodes(op="call_function", target=collectives.wait):
            min(node.users).prepend(node)

    @spmd.compile(parallel_mode=spmd.DataParallel(), backend="eager", passes=[wait_last])
    def step(x, rank):
        total = x * 2
        dist.all_reduce(total)
        return tripwire(x, rank, False) + total

    unwaited = torch._C._distributed_c10d._get_work_registry_size
    before = unwaited()
    with pytest.raises(MemoryError):
        step(torch.ones(2), torch.tensor(1))
    assert unwaited() == before
    assert step(torch.ones(2), torch.tensor(-1)).tolist() == [5, 5]


def test_a_failure_between_a_start_and_its_wait_leaves_no_collective_behind(ranks):
    ranks(2).run(_fail_before_a_wait, deadline=60)


def test_a_failure_with_an_update_deferred_loses_no_update(ranks):
    def job():
        mode, ours, theirs = spmd.DataParallel("shard_update"), build(), build()
        failing = spmd.compile(parallel_mode=mode, backend="eager", passes=["defer_updates"])(train)
        steady = spmd.compile(parallel_mode=mode, backend="eager")(train)
        for call in range(4):
            data = batch(call, mode.data_rank)
            with pytest.raises(MemoryError):
                failing(*ours, *data, torch.tensor(call % 2))
            failing(*ours, *data, torch.tensor(-1), last_train_step=call == 3)
        for call in range(4):
            steady(*theirs, *batch(call, mode.data_rank), torch.tensor(-1))
        assert_same(state(*ours), state(*theirs))

    ranks(2).run(job, deadline=60)


USES = {
    "cross_entropy": lambda x, i: F.cross_entropy(x, i, reduction="sum"),
    "per_pixel": lambda x, i: F.cross_entropy(x.t()[None, :, None], i[None, None]),
    "embedding": lambda x, i: F.embedding(i, x.t()).sum(),
    "gather": lambda x, i: x.gather(1, i[:, None]).sum(),
    "index_select": lambda x, i: x.index_select(1, i).sum(),
    "index": lambda x, i: x[torch.arange(len(i)), i].sum(),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 0.0).sum(),
    "one_hot": lambda x, i: (F.one_hot(i, 3) * x).sum(),
    "margin": lambda x, i: F.multi_margin_loss(x, i),
    "probability": lambda x, i: F.binary_cross_entropy(x[:, 0].sigmoid(), i.double() / 2),
    "computed": lambda x, i: x.gather(1, (i + (x.sum(1) > 99))[:, None]).sum(),
}


@pytest.mark.parametrize("use", USES)
def test_a_label_or_index_is_refused_just_where_the_plain_step_refuses_it(use):
    def train(model, opt, x, index):
        USES[use](model(x), index).backward()
        opt.step()
        opt.zero_grad()

    def lenient(gm, example_inputs):
        """Stands for compiled kernels: no op but the checks may be the one that raises."""

        def run(*args):
            try:
                return gm.forward(*args)
            except (IndexError, RuntimeError) as error:
                assert "the range is" in str(error)
                raise

        return run

    step, ours, theirs = spmd.compile(backend=lenient)(train), oracle.with_sgd(), oracle.with_sgd()
    for last in (1, -1, 3, -100, -4, 2):
        args = oracle.randn(0, 4, 6), torch.tensor([0, 1, 2, last])
        try:
            train(*theirs, *args)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error), match="out of bounds"):
                step(*ours, *args)
        else:
            step(*ours, *args)
        assert_same(snapshot(ours), snapshot(theirs))


def test_inductor_with_two_threads_raises_on_a_bad_label_in_a_loss_that_is_not_returned():
    def train(model, opt, x, labels):
        F.cross_entropy(model(x), labels).backward()
        opt.step()
        opt.zero_grad()

    step, ours, theirs = spmd.compile(train), oracle.with_sgd(), oracle.with_sgd()
    x, labels = oracle.randn(0, 4096, 6), torch.arange(4096) % 3
    torch.set_num_threads(2)
    try:
        for bad in (-1, 3, -1):
            step(*ours, x, labels)
            train(*theirs, x, labels)
            with pytest.raises(IndexError, match=f"{bad} is out of bounds"):
                step(*ours, x, labels.index_fill(0, torch.tensor(4000), bad))
    finally:
        torch.set_num_threads(1)
    assert_same(snapshot(ours), snapshot(theirs))


@pytest.mark.parametrize("shared", ["0", "1"])
def test_a_failure_that_cannot_be_undone_ends_every_rank_at_once(shared):
    def job():
        os.environ["SPMD_SHARED_MEMORY"] = shared
        mode, objects = spmd.DataParallel("fully_shard"), build()
        step = spmd.compile(None, lambda gm: lambda *args: gm(*args), mode, backend="eager")(train)
        step(*objects, *batch(0, 0), torch.tensor(-1))
        with pytest.raises(MemoryError if dist.get_rank() else spmd.RankError, match="tripped"):
            step(*objects, *batch(0, 0), torch.tensor(1))
        with pytest.raises(spmd.RankError, match=r"failed on rank 1 .* must restart"):
            step(*objects, *batch(0, 0), torch.tensor(-1))

    pool = Pool(2)
    try:
        pool.run(job, deadline=60)
    finally:
        pool.close()


def test_a_long_wait_is_logged_with_the_missing_rank_and_the_call(ranks):
    def job():
        lines, log = [], logging.getLogger("spmd")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("spmd.comm.watchdog.PATIENCE_SECONDS", 1.2)
            patch.setattr(log, "warning", lambda text, *args: lines.append(text % args))
            control = Channel(dist.group.WORLD)
            control.exchange("step", [])
            time.sleep(3 * (dist.get_rank() == 2))
            control.exchange("train_step", [])
        return lines

    *waiting, missing, _ = ranks(4).run(job, deadline=60)
    assert all(lines[-1].endswith("in train_step for rank 2.") for lines in waiting), waiting
    assert not missing
