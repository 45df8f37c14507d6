"""Code that is marked with `torch.compiler.disable`."""

import itertools
import random
from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd
from tests import oracle
from tests.oracle import MODES, Counting, assert_same, check, randn, regression, snapshot
from tests.runtime.test_unused import against_ddp

disable = torch.compiler.disable
Stats = namedtuple("Stats", "largest label")


class Wild(nn.Module):
    """Follows many values, and writes to its buffers and attributes."""

    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(7, 7), nn.BatchNorm1d(7, affine=False)
        self.calls, self.medians, self.penalty = 0, [], None

    @disable
    def forward(self, x):
        self.calls += 1
        self.medians.append(float(np.median(x.detach().numpy())))
        for sign in x.sum(0).sign().tolist():
            x = x.tanh() * 1.5 if sign > 0 else x.sin()
        x = self.norm(self.inner(x) * self.gain)
        self.penalty = x.pow(4).mean()
        return x, Stats(x.max().item(), "wild")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wild, self.last = nn.Linear(6, 7), Wild(), nn.Linear(7, 3)

    def forward(self, x):
        x = self.first(x)
        self.wild.gain = x.detach().abs().mean()
        x, stats = self.wild(x)
        return self.last(x), stats


def build():
    torch.manual_seed(0)
    return oracle.with_sgd(Model().double(), momentum=0)


def train(model, opt, x, y, update):
    out, stats = model(x)
    loss = F.mse_loss(out, y) + model.wild.penalty
    loss.backward()
    if update:
        opt.step()
        opt.zero_grad()
    return loss, stats, model.wild.calls


def accumulating(call, rank):
    return *regression(call, rank), call % 2 == 1


@pytest.mark.parametrize("name", ["replicate", "fully_shard", "default"])
def test_a_marked_forward_equals_the_plain_one(ranks, name):
    def job():
        medians, backend = [], Counting()

        def between(call, model, opt):
            medians.append(list(model.wild.medians))

        check(
            train,
            build,
            accumulating,
            mode=MODES[name](),
            calls=6,
            between=between,
            backend=backend,
        )
        assert_same(medians[-2], medians[-1])
        assert len(medians[-1]) == 6 and backend.count <= 3

    ranks(2).run(job, deadline=60)


def test_tensor_and_pipeline_groups_take_one_ranks_results(ranks):
    def job():
        for mode in (spmd.TensorParallel(), spmd.PipelineParallel(microbatches=1)):
            check(train, build, lambda *at: (*regression(*at), True), mode=mode, calls=2)

    ranks(2).run(job, deadline=60)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    @disable
    def body(self, x, kept):
        for index in np.flatnonzero(kept.numpy()):
            x = checkpoint(self.layers[index], x, use_reentrant=False).tanh()
        return x

    def forward(self, x, kept):
        return self.body(x, kept).square().mean()


def test_a_parameter_that_it_leaves_out_gets_no_gradient(ranks):
    def batch(call, rank):
        kept = [[[1, 0, 0], [1, 1, 0]], [[0, 0, 1], [0, 0, 1]]][call % 2][rank]
        return {"x": randn(2 * call + rank, 4, 3), "kept": torch.tensor(kept)}

    def job():
        against_ddp(Dropping().double(), batch, "fully_shard", calls=2)

    ranks(2).run(job, deadline=60)


def test_draws_autocast_and_checkpointing():
    @disable
    def noisy(layer, rng, x):
        rounds = rng.randint(1, 3) + int(x.detach().float().numpy().sum() > 0)
        for _ in range(rounds):
            x = F.dropout(layer(x), 0.3)
        return x

    @disable
    def masked(layer, x):
        return F.dropout(layer(x), 0.3) * float(x.detach().float().numpy().max())

    def step(layer, opt, rng, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = noisy(layer[0], rng, x)
            x = checkpoint(lambda x: masked(layer[1], x).sin(), x, use_reentrant=False)
        x.float().sum().backward()
        opt.step()
        opt.zero_grad()
        return x

    def run(step):
        torch.manual_seed(0)
        layer, opt = oracle.with_sgd(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), momentum=0)
        rng = random.Random(0)
        results = [step(layer, opt, rng, randn(call, 5, 4).float()) for call in range(3)]
        return snapshot([results, layer, rng.random(), torch.rand(1)])

    assert_same(run(spmd.compile(backend="eager")(step)), run(step), 1e-6)


def test_a_failed_call_undoes_its_writes():
    model, counts, log = nn.BatchNorm1d(2), np.zeros(2), []

    @disable
    def tally(x):
        counts[int(x.numpy().sum() > 0)] += 1
        log.append(f"sum {x.sum():.1f}")
        return model(x), x.numpy().copy(), random.random()

    @disable
    def total(array):
        return torch.tensor(array.sum())

    @spmd.compile(backend="eager")
    def step(x):
        out, array, _ = tally(x)
        assert out.isfinite().all()
        return total(array), array

    def state():
        return snapshot([model, counts.tolist(), log, random.getstate()[1][-1]])

    for call in range(3):
        found, array = step(x := randn(call, 3, 2).float())
        assert np.array_equal(array, x.numpy()) and found == array.sum()
    assert (counts.sum(), len(log), model.num_batches_tracked) == (3, 3, 3)
    before = state()
    with pytest.raises(AssertionError):
        step(x + torch.inf)
    assert_same(state(), before)


def test_a_numpy_number_keeps_its_item():
    mean, x = disable(lambda x: x.numpy().mean()), torch.arange(4.0)

    def step(x):
        return [x * mean(x).item(), (2 * mean(x)).item()]

    assert_same(spmd.compile(backend="eager")(step)(x), step(x))
    with pytest.raises(AttributeError, match="NumPy number from marked code"):
        spmd.compile(backend="eager")(lambda x: mean(x).astype(int))(x)


def test_a_drawn_numpy_integer_is_an_index_in_and_outside_marked_code():
    pick, x = disable(lambda x, i: x * x.numpy().tolist()[i]), torch.arange(4.0)

    def step(x, rng):
        return pick(x, rng.integers(4)) + [1, 2][rng.integers(2)]

    runs = [(f, np.random.default_rng(0)) for f in (spmd.compile(backend="eager")(step), step)]
    assert_same(*([f(x, rng) for _ in range(3)] for f, rng in runs))


def test_sizes_follow_the_inputs_and_others_are_checked():
    pick, backend = disable(lambda x: (x.numpy().sum() * x.flatten(0, 1), x[x > 1.5])), Counting()
    step = spmd.compile(backend=backend)(lambda x: [each.sum(-1) for each in pick(x)])
    for length in (4, 5, 7, 8):
        x = torch.ones(2, length, 3)
        assert_same(step(x), [each.sum(-1) for each in pick(x)])
    assert backend.count == 2
    assert_same(step(x * 2), [each.sum(-1) for each in pick(x * 2)])


def test_every_way_to_mark_and_what_stays_traced():
    class Scale(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu_()) * x.detach().numpy().std()

    def norms(model):
        return [float(np.linalg.norm(p.grad.numpy())) for p in model.parameters()]

    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(6, 6), disable(Scale(6, 6)), Scale(6, 6), Scale(6, 3)]
        layers[2].forward = disable(layers[2].forward, recursive=False)
        return oracle.with_sgd(nn.ModuleList(layers).double(), momentum=0)

    traceable, seen = disable(lambda x: x.cos()), []

    def step(model, opt, x, y):
        x = model[0](x)
        out = disable(model[3])(model[2](model[1](x)))
        (F.mse_loss(traceable(out), y) + x.sum()).backward()
        found = disable(norms)(model)
        opt.step()
        opt.zero_grad()
        return found

    check(step, build, calls=2, gm_transformation=lambda gm: seen.append(gm.code) or gm)
    assert "aten.cos" in seen[-1] and seen[-1].count("spmd_eager") == 7


@disable
def remember(bank, table, metrics, x):
    bank.append(torch.tensor(x.numpy()))
    for each in bank:
        each.mul_(0.5)
    table[0] += x.numpy().sum()
    metrics["sum"].append(float(table[0]))


def test_writes_to_logs_and_large_arrays_happen_once():
    def step(bank, table, metrics, x):
        metrics["sum"].append(x.sum().item())
        remember(bank, table, metrics, x)

    def run(step):
        bank, table, metrics = [], np.zeros(2**18), defaultdict(list)
        for call in range(4):
            step(bank, table, metrics, randn(call, 2))
        return snapshot([bank, table[0].item(), metrics])

    assert_same(run(spmd.compile(backend="eager")(step)), run(step))


@disable
def picky(layer, x, kind):
    if (kind := kind.numpy().max()) == 1:
        raise ValueError("a bad batch")
    return layer(x), "rare" if kind else "usual"


@disable
def largest(model, kind):
    found = max(p.grad.numpy().max() for p in model.parameters())
    return float(found), "rare" if kind.numpy().max() == 3 else "usual"


def test_one_rank_alone_fails_or_meets_a_new_result(ranks):
    def step(model, opt, x, y, kind):
        loss = F.mse_loss(model[1:](picky(model[0], x, kind)[0]), y)
        loss.backward()
        with torch.no_grad():
            found = largest(model, kind)
        opt.step()
        opt.zero_grad()
        return loss, found

    def job():
        def build():
            return oracle.with_sgd(momentum=0)

        def batch(call, rank):
            return *regression(call, rank), torch.tensor([[2, 3, 0][call] * rank])

        mode, objects = MODES["fully_shard"](), build()
        compiled = spmd.compile(parallel_mode=mode, backend="eager")(step)
        with pytest.raises(ValueError, match="a bad batch"):
            compiled(*objects, *regression(0, 0), torch.tensor([mode.data_rank]))
        assert_same(snapshot(objects), snapshot(build()))
        check(step, build, batch, mode=mode, calls=3)

    ranks(2).run(job, deadline=60)


def test_views_that_a_write_would_join_are_refused():
    head = disable(lambda x: x[: x.numpy().size // 2])
    shift = disable(lambda a, b: a.add_(b.numpy().sum()) is None)

    def late(x):
        view = head(x)
        x.zero_()
        return view.sum()

    for step in (lambda x: head(x).zero_(), late, lambda x: shift(x[:1], x)):
        with pytest.raises(spmd.TraceError, match=r"(?s)view.*test_escapes.py:\d+ in .*clone"):
            spmd.compile(backend="eager")(step)(torch.ones(4))
    check(lambda x: head(x).sum() + x.mul_(2), list, lambda call, _: [randn(call, 4)], calls=2)


def refusals():
    @disable
    def summed(x):
        dist.broadcast(x := torch.tensor(x.numpy()), 0)
        return x

    @disable
    def learn(x):
        (x.requires_grad_() * x.detach().numpy().sum()).sum().backward()

    array, squared = disable(lambda x: x.numpy()), disable(lambda x: x * x * x.detach().numpy()[0])
    counter = itertools.count()
    advance = disable(lambda x: x + next(counter))

    @disable
    def hooked(x):
        x.register_hook(torch.neg)
        return x.detach().numpy().sum()

    cases = {
        "leaves a hook": lambda x: hooked(x.requires_grad_() * 2),
        "defined outside the step": lambda x: disable(lambda: x.numpy())(),
        "uses an iterator": lambda x: advance(x),
        "calls a collective": lambda x: summed(x),
        "Mark a smaller part": lambda x: learn(x),
        "object of type ndarray": lambda x: array(x).sum(),
        "create_graph": lambda x: torch.autograd.grad(
            squared(x.requires_grad_())[0], x, None, True, True
        ),
    }
    for message, step in cases.items():
        with pytest.raises(spmd.TraceError, match=message) as raised:
            spmd.compile(parallel_mode=spmd.DataParallel(), backend="eager")(step)(torch.ones(2))
        raised.match(r":\d+ in (<lambda>|learn)")


def test_what_it_cannot_do_names_the_line(ranks):
    ranks(2).run(refusals, deadline=60)
