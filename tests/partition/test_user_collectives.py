"""Collectives that a DDP script left in the step."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
import torch.nn.functional as F
from torch import nn

import spmd
from tests import oracle
from tests.oracle import assert_same, randn, snapshot
from tests.runtime.test_unused import against_ddp

DEADLINE = 60


def compiled(step, mode=None):
    return spmd.compile(parallel_mode=mode or spmd.DataParallel(), backend="eager")(step)


def gathered(x, group=None):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group=group)
    return torch.stack(parts)


def every_collective(x):
    rank, rows = dist.get_rank(), len(x)
    found = [gathered(x.T), x.new_empty(2 * rows, 3)]
    work = dist.all_gather_into_tensor(found[-1], x, async_op=True)
    work.wait()
    assert work.is_completed()
    for factor in (2, 3):  # the other rank passes the same zeros twice
        found.append(x * factor if rank else x.new_zeros(rows, 3))
        dist.broadcast(found[-1], 1)
    dist.reduce(total := x.clone(), 1)
    dist.barrier()
    found += [total * rank, torch.empty_like(x), torch.empty_like(x), (x > 0).int()]
    dist.reduce_scatter(found[-3], [x, x * 2], dist.ReduceOp.MAX)
    dist.reduce_scatter_tensor(found[-2], torch.cat([x, x + 1]))
    dist.all_reduce(found[-1], dist.ReduceOp.BOR, async_op=True).get_future().wait()
    found += [x.new_empty(2, 3), x.new_empty([2, 6][rank], 3), torch.empty_like(x)]
    dist.all_to_all_single(found[-3], x[:2])
    dist.all_to_all_single(found[-2], x[:4], [[1, 1], [3, 3]][rank], [1, 3])
    dist.scatter(found[-1], [x, -x] if rank else None, 1)
    parts = None if rank else [torch.empty_like(x), torch.empty_like(x)]
    dist.gather(x, parts)
    leaf = x.clone().requires_grad_()
    results = [*dist_nn.all_gather(leaf), dist_nn.all_reduce(leaf), dist_nn.broadcast(leaf, 0)]
    results.append(dist_nn.reduce_scatter(torch.empty_like(x), [leaf, leaf * 2]))
    results.append(dist_nn.all_to_all_single(x.new_empty(4, 3), leaf[:4]))
    loss = sum((each * (i + rank)).sin().sum() for i, each in enumerate(results))
    return found, parts, loss, torch.autograd.grad(loss, leaf)


def uneven(x):
    """NCCL takes these, and gloo does not."""
    rank, whole, swapped = dist.get_rank(), x.new_zeros(3), x.new_zeros(2, 2)
    dist.all_gather(list(whole.split([1, 2])), x[: rank + 1])
    dist.all_to_all(list(swapped[:, : rank + 1]), list(x.split([1, 2])))
    dist.reduce_scatter(part := x.new_empty(rank + 1), list(x.split([1, 2])))
    return whole.tolist(), swapped.tolist(), part.tolist()


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_every_collective_is_as_in_the_plain_step(ranks, style):
    def job():
        warnings.simplefilter("ignore", FutureWarning)
        rank, step = dist.get_rank(), compiled(every_collective, spmd.DataParallel(style))
        for call, rows in enumerate([4, 4, 5, 6]):
            x = randn(2 * call + rank, rows, 3)
            assert_same(snapshot(step(x)), snapshot(every_collective(x)))
        assert (
            compiled(uneven)(torch.arange(1, 4) * 10**rank)
            == [
                ([1, 10, 20], [[1, 0], [10, 0]], [11]),
                ([1, 10, 20], [[2, 3], [20, 30]], [22, 33]),
            ][rank]
        )

    ranks(2).run(job, deadline=DEADLINE)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, a, b, pictures=False):
        a, b = self.layers[0](a), self.layers[1](b)
        b = self.layers[2](b.tanh()) if pictures else b
        logits = a @ torch.cat(dist_nn.all_gather(b)).T
        return F.cross_entropy(logits, torch.arange(len(a)) + dist.get_rank() * len(a))


def pairs(call, rank):
    a, b = randn(2 * call + rank, 2, 4, 6)
    return {"a": a, "b": b, "pictures": call < 2 or rank == 1}


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_a_contrastive_loss_equals_ddp(ranks, style):
    def job():
        warnings.simplefilter("ignore", FutureWarning)
        against_ddp(Contrastive().double(), pairs, style, calls=4, every=2)

    ranks(2).run(job, deadline=DEADLINE)


def test_ranks_that_do_not_fit_raise_and_go_on(ranks):
    def step(x, labels, weight):
        loss = F.cross_entropy(x * weight, labels * (weight.sum() > 0))
        if (x * weight).sum() > 100:
            dist.barrier()
        return gathered(x[x[:, 0] * weight[0] > 0]), gathered(x), gathered(loss)

    def objects(x):
        dist.all_gather_object([None, None], x.shape)

    def job():
        rank, weight = dist.get_rank(), nn.Parameter(torch.ones(3))
        run, x, labels = compiled(step), torch.ones(4, 3) + rank, torch.zeros(4, dtype=torch.long)
        fewer = torch.cat([x[:3], -x[3:]])
        for args, error, message in [
            ((x, labels), None, None),
            ((x, labels + 7 * rank), IndexError, None),
            ((x * (1 + 20 * rank), labels), spmd.RankError, "communicate otherwise"),
            ((fewer if rank else x, labels), spmd.RankError, "sends 12 elements: all_gather at"),
            ((fewer, labels), None, None),
            ((x[: 3 + rank], labels[: 3 + rank]), spmd.RankError, "pad the tensors"),
            ((x * 20, labels), None, None),
        ]:
            if error is None:
                assert_same(snapshot(run(*args, weight)), snapshot(step(*args, weight)), 1e-6)
                continue
            with pytest.raises(error, match=message):
                run(*args, weight)
        run = compiled(gathered)
        for rows in (2, 3, 4):
            run(x[:rows])
        with pytest.raises(spmd.RankError, match="expects 12"):  # the same program on both
            run(x[: 3 + rank])
        with pytest.raises(spmd.TraceError, match=r"(?s)all_gather_object.*in objects"):
            compiled(objects)(x)

    ranks(2).run(job, deadline=DEADLINE)


def summed(value, op=dist.ReduceOp.SUM, group=None):
    dist.all_reduce(value := value.detach().clone(), op, group)
    return value


functional_gather = getattr(funcol, "all_gather_single", funcol.all_gather_tensor)  # its old name


def with_metrics(model, opt, x, y):
    out = model(x)
    loss = F.mse_loss(out, y)
    loss.backward()
    opt.step()
    opt.zero_grad()
    dist.barrier()
    errors, count = (out - y).detach().abs(), (y > 0).sum()
    return [
        *(summed(loss) / 2, summed(count), summed(errors.max(), dist.ReduceOp.MAX).item()),
        gathered(errors.sum()).sum() / gathered(count).sum(),
        *(gathered(loss.detach()).mean(), gathered(errors).mean(), gathered(y > 0).sum()),
        functional_gather(errors, 0, dist.group.WORLD).max(),
    ]


def test_metrics_in_the_other_modes(ranks):
    """They equal DDP's on the ranks' own batches, whether those are joined or the same."""

    def job():
        warnings.simplefilter("error", UserWarning)
        for mode in (spmd.DTensorExpandMode(), spmd.TensorParallel(), spmd.PipelineParallel()):
            ours, theirs, step = oracle.with_sgd(), oracle.with_sgd(), compiled(with_metrics, mode)
            wrapped = nn.parallel.DistributedDataParallel(theirs[0])
            for call in range(3):
                batch = oracle.regression(call, mode.data_rank)
                expected = with_metrics(wrapped, theirs[1], *batch)
                assert_same(snapshot(step(*ours, *batch)), snapshot(expected))

    ranks(2).run(job, deadline=DEADLINE)


def test_what_has_no_right_meaning_is_refused(ranks):
    joined = {
        "several times": lambda x: x @ gathered(x).flatten(0, 1).T,
        "is then scaled": lambda x: x.sum() * 2 / summed((x > 0).sum()),
        "a sum or a mean": lambda x: summed(x.mean() * len(x)),
        "may be a sum": lambda x: summed(torch.tensor(len(x))),
        "not a rank's own": lambda x: summed(x, dist.ReduceOp.MAX),
        "different results": lambda x: dist.all_to_all_single(torch.empty_like(x), x),
    }

    def job():
        for why, step in joined.items():
            with pytest.raises(spmd.PartitionError, match=rf"(?s){why}.*:\d+ in "):
                compiled(step, spmd.DTensorExpandMode())(torch.ones(2, 4))
        with pytest.raises(spmd.PartitionError, match=why):
            compiled(step, spmd.TensorParallel())(torch.ones(2, 4))

    ranks(2).run(job, deadline=DEADLINE)


def test_a_hybrid_counts_each_row_once(ranks):
    def count(x, group):
        return summed((x > 0).sum(), group=group), gathered(x.sum(), group).sum()

    def job():
        mode = spmd.Hybrid(spmd.DataParallel(), spmd.DTensorExpandMode(size=2))
        step, x = compiled(count, mode), torch.ones(2, 4)
        for group, expected in (
            (None, 32),
            (mode.mesh.get_group(0), 32),
            (mode.mesh.get_group(1), 16),
        ):
            assert step(x, group) == (expected, expected)

    ranks(4).run(job, deadline=90)
