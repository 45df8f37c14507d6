"""Steps whose Python follows a tensor's value or a random draw, against the plain step."""

import contextlib
import io
import logging
import math
import random
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd
from tests import oracle
from tests.oracle import assert_same, check, randn, snapshot

DATA_MODES = ["replicate", "fully_shard", "default"]
GROUP_MODES = {
    "tensor": spmd.TensorParallel,
    "pipeline": lambda: spmd.PipelineParallel(microbatches=2),
}
MODES = oracle.MODES | GROUP_MODES


def stack():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(2))
    return oracle.with_sgd(nn.Sequential(*blocks).double())


def spoiled(bad):
    """Batches with a NaN in the given calls, on the last rank alone. Every second call updates."""

    def batch(call, rank):
        x, y = randn(10 * call + rank, 4, 6), randn(10 * call + rank + 5, 4, 6)
        if call in bad and rank == bad[call]:
            y[1, 2] = math.nan
        return x, y, call % 2 == 1

    return batch


def skips_by_the_norm(model, opt, x, y, update):
    F.mse_loss(model(x), y).backward()
    if not update:
        return "accumulated"
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    if is_finite := bool(norm.isfinite()):
        opt.step()
    opt.zero_grad()
    return is_finite


def skips_by_the_loss(model, opt, x, y, update):
    loss = F.mse_loss(model(x), y)
    if math.isnan(loss.item()):
        opt.zero_grad()  # a run that wrongly expects this side must not lose the gradients
        return "skipped"
    loss.backward()
    if update:
        opt.step()
        opt.zero_grad()
    return "trained"


@pytest.mark.parametrize("mode", [*DATA_MODES, *GROUP_MODES])
def test_a_bad_batch_is_skipped(ranks, mode):
    def job():
        last = MODES[mode]().data_size - 1
        backend, batch = oracle.Counting(), spoiled({1: last, 4: 0, 8: last})
        check(skips_by_the_norm, stack, batch, mode=MODES[mode](), calls=12, backend=backend)
        assert mode == "pipeline" or backend.count == 5  # three kinds, and two before any state
        if mode not in ("replicate", "fully_shard"):
            batch = spoiled({0: last, 3: 0, 6: last, 9: last})
            check(skips_by_the_loss, stack, batch, mode=MODES[mode](), calls=12)

    ranks(2).run(job, deadline=90)


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_ranks_that_disagree_about_updating_all_raise_and_go_on(ranks, style):
    def job():
        mode, rank = spmd.DataParallel(style), dist.get_rank()
        step = spmd.compile(parallel_mode=mode, backend="eager")(skips_by_the_loss)
        ours, theirs = stack(), stack()
        plain = oracle._like_ddp(skips_by_the_loss, theirs)
        for call in range(6):
            x, y, _ = spoiled({0: 1, 3: 0, 4: 1})(call, rank)
            if call in (0, 3, 4):
                with pytest.raises(spmd.RankError, match="gradient norm"):
                    step(*ours, x, y, True)
            else:
                assert step(*ours, x, y, True) == plain(*theirs, x, y, True)
            assert_same(snapshot(ours), snapshot(theirs))

    ranks(2).run(job, deadline=60)


def noisy():
    torch.manual_seed(0)
    layers = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 6)
    return oracle.with_sgd(nn.Sequential(*layers).double())


def takes_sides(model, opt, x, y, update):
    """Each rank goes by its own activations, so they differ."""
    out = model(x)
    is_high = bool(out[0].sum() > 0)
    loss = F.mse_loss(F.dropout(out, 0.5), y) if is_high else (out - y).abs().mean()
    loss.backward()
    if update:
        opt.step()
        opt.zero_grad()
    return loss, is_high


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_a_call_that_is_run_again_leaves_random_state_gradients_and_buffers_right(ranks, style):
    def job():
        mode, rank = spmd.DataParallel(style), dist.get_rank()
        step = spmd.compile(parallel_mode=mode, backend="eager")(takes_sides)
        ours, theirs, sides = noisy(), noisy(), []
        plain = oracle._like_ddp(takes_sides, theirs)
        torch.manual_seed(rank)
        for call in range(14):
            batch, before = spoiled({})(call, rank), torch.get_rng_state()
            expected, after = plain(*theirs, *batch), torch.get_rng_state()
            torch.set_rng_state(before)
            assert_same(snapshot(step(*ours, *batch)), snapshot(expected))
            assert torch.equal(torch.get_rng_state(), after)
            assert_same(snapshot(ours), snapshot(theirs))
            sides.append(expected[1])
        return sides

    first, second = ranks(2).run(job, deadline=60)
    assert len(set(zip(first, second, strict=True))) == 4


def _counts(h, ids):
    return sum(part.sum() * i for i, part in enumerate(h.split(ids.bincount(minlength=2).tolist())))


def _in_range(h, ids):
    index = (h[:, 0] > 0).sum() * 3
    return h.index_select(0, index[None]).sum() if index < len(h) else h.mean()


def _largest(h, ids):
    chosen = h[:, 0][h[:, 0] > 0.3]
    return chosen.max() if chosen.numel() else h.sum()


def _inner(h):
    return h.sin() if h.sum() > 0 else h * h


READS = {
    "count": lambda h, ids: h.sum() / n if (n := ids.sum().item()) > 0 else h.square().sum(),
    "any": lambda h, ids: h[ids > 0].sum() if (ids > 0).any() else h.sum() * 2,
    "equal": lambda h, ids: h.sum() * (2 if torch.equal(ids, ids.flip(0)) else 3),
    "allclose": lambda h, ids: h.sum() * (2 if torch.allclose(h, h * 0, atol=0.8) else 3),
    "in": lambda h, ids: h.sum() * (2 if 1 in ids else 3),
    "max with a NaN": lambda h, ids: h.sum() * (2 if max(0.5, h[0, 0].sqrt().item()) < 0.7 else 3),
    "sizes": _counts,
    "range": lambda h, ids: sum((h[i].sum() for i in range(ids.sum())), h.mean()),
    "loop": lambda h, ids: sum((row.prod() for row in h[h[:, 0] > 0]), h.mean()),
    "argmax": lambda h, ids: [h.sum, h.mean, h.max, h.min][h[:, 1].argmax() % 4](),
    "guarded index": _in_range,
    "guarded maximum": _largest,
    "checkpoint": lambda h, ids: checkpoint(_inner, h, use_reentrant=False).sum(),
}


def reads(name):
    def step(model, opt, x, ids):
        loss = READS[name](model(x), ids)
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    return step


def with_ids(call, rank):
    ids = [[0, 0, 0, 0], [1, 0, 0, 1], [1, 1, 0, 1]][(call + rank * (call > 2)) % 3]
    return 3 * randn(10 * call + rank, 4, 6), torch.tensor(ids)


def small():
    return oracle.with_sgd(momentum=0, lr=0.01)


@pytest.mark.parametrize("name", READS)
def test_each_way_to_read_a_value(name):
    check(reads(name), small, with_ids, calls=8)


@pytest.mark.parametrize("mode", DATA_MODES)
def test_reads_on_two_ranks(ranks, mode):
    def job():
        warnings.simplefilter("ignore")  # the default mode gathers the batch for some
        for name in ("sizes", "guarded index"):
            check(reads(name), small, with_ids, mode=MODES[mode](), calls=5)

    ranks(2).run(job, deadline=90)


def test_a_wrong_side_is_undone_before_a_collective_whose_size_depends_on_data(ranks):
    def step(model, opt, x, y, update):
        hidden = model[0](x)
        chosen = (hidden[:, 0] * x[:, 0]).abs() > 0
        loss = (model[1](hidden[chosen]) if chosen.any() else model[1](hidden)).square().sum()
        loss.backward()
        opt.step()
        opt.zero_grad()
        return bool(chosen.any())

    def job():
        plan = {"1.0": "colwise", "1.2": "rowwise"}
        batch = lambda call, rank: (*(t * 9 * (call % 2) for t in spoiled({})(call, 0)[:2]), True)  # noqa: E731
        build = lambda: oracle.with_sgd(stack()[0], lr=1e-3, momentum=0)  # noqa: E731
        check(step, build, batch, mode=spmd.TensorParallel(plan=plan), calls=4)

    ranks(2).run(job, deadline=30)


def test_branches_with_a_budget_and_sizes_that_change(ranks):
    def batch(call, rank):
        x, y, _ = spoiled({3: 1})(call, rank)
        return x[: 2 + (call + rank) % 3], y[: 2 + (call + rank) % 3], True

    def job():
        build = lambda: oracle.with_sgd(stack()[0], momentum=0)  # noqa: E731
        options = {"mode": spmd.DataParallel("fully_shard"), "memory_budget": "1GiB"}
        check(skips_by_the_norm, build, batch, calls=5, **options)

    ranks(2).run(job, deadline=30)


def test_a_plan_takes_the_side_with_more_work():
    def collectives(step):
        report = spmd.plan(step, (*stack(), *spoiled({})(1, 0)), world_size=2, hardware="h100")
        return str(report)

    assert "gradient" in collectives(skips_by_the_loss)


def test_a_branch_on_the_batch_alone_runs_nothing_twice():
    runs = []

    def counting(gm, examples):
        return lambda *args: runs.append(1) or gm.forward(*args)

    check(reads("any"), small, with_ids, calls=7, backend=counting)
    assert len(runs) == 7


@pytest.mark.parametrize("mode", DATA_MODES)
def test_a_failed_assertion_raises_on_all_ranks_and_changes_nothing(ranks, mode):
    def step(model, opt, x, y, update):
        assert (x < 100).all(), f"a large input: {x.max().item():.0f}, {x.max() > 0}"
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, error_if_nonfinite=True)
        opt.step()
        opt.zero_grad()

    def job():
        compiled = spmd.compile(parallel_mode=MODES[mode](), backend="eager")(step)
        objects, rank = stack(), dist.get_rank()
        for call in range(2 if mode == "replicate" else 1):
            compiled(*objects, *spoiled({})(1, rank))
            before, (x, y, _) = snapshot(objects), spoiled({call: call})(call, rank)
            with pytest.raises(RuntimeError, match="non-finite"):
                compiled(*objects, x, y, True)
            with pytest.raises(AssertionError, match="a large input: 200, True"):
                compiled(*objects, x * 0 + 200 * rank, x, True)
            assert_same(snapshot(objects), before, 0)

    ranks(2).run(job, deadline=60)


def test_a_rank_that_exits_says_why_and_keeps_no_other_waiting(ranks):
    def step(model, opt, x, y, update):
        if not math.isfinite(loss := oracle.train(model, opt, x, y).item()):
            print(f"the loss is {loss}")
            sys.exit(3)

    def job():
        compiled = spmd.compile(parallel_mode=MODES["replicate"](), backend="eager")(step)
        objects, rank = stack(), dist.get_rank()
        before, expected = snapshot(objects), SystemExit if rank else spmd.RankError
        with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(expected, match="3"):
            compiled(*objects, *spoiled({0: 1})(0, rank))
        assert text.getvalue() == "the loss is nan\n" * rank
        assert_same(snapshot(objects), before, 0)
        compiled(*objects, *spoiled({})(1, rank))

    ranks(2).run(job, deadline=30)


def test_a_branch_that_raises_shows_real_values(caplog):
    def step(model, x):
        if (total := model(x).sum() * 0 + 2) > 1:
            logging.getLogger(__name__).error("%.1f is too much", total.item())
            raise ValueError(total, {"half": total.item() / 2})

    with pytest.raises(ValueError) as caught:
        spmd.compile(backend="eager")(step)(small()[0], randn(0, 4, 6))
    assert_same(list(caught.value.args), [torch.tensor(2.0).double(), {"half": 1.0}])
    assert caplog.messages == ["2.0 is too much"]


def test_ranks_that_would_update_differently_all_raise(ranks):
    def step(model, opt, x, y, update):
        (loss := F.mse_loss(model(x), y)).backward()
        for parameter in () if loss.isfinite() else model.parameters():
            parameter.grad.nan_to_num_()
        opt.step()

    def job():
        compiled = spmd.compile(parallel_mode=MODES["shard_update"](), backend="eager")(step)
        with pytest.raises(spmd.RankError, match=r"(?s)would update otherwise.*nan_to_num"):
            compiled(*stack(), *spoiled({0: 1})(0, dist.get_rank()))

    ranks(2).run(job, deadline=30)


def test_a_side_that_the_data_never_takes_is_never_run():
    def step(model, opt, x, y):
        loss = oracle.train(model, opt, x, y)
        if loss.isnan() or not loss < 1e9:
            warnings.warn("diverged", stacklevel=1)
        return loss

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "diverged")
        check(step)


class Generators:
    def __init__(self):
        self.python, self.numpy = random.Random(1), np.random.default_rng(2)
        self.torch = torch.Generator().manual_seed(3)
        random.seed(4)
        np.random.seed(5)

    def next_numbers(self):
        own = self.python.random(), self.numpy.random(), torch.rand((), generator=self.torch).item()
        return *own, random.random(), np.random.rand()


DRAWS = [
    lambda g: random.random() < 0.5,
    lambda g: g.python.choice([True, False]),
    lambda g: np.random.rand() < 0.5,
    lambda g: g.numpy.uniform(0, 2) > 1,
    lambda g: torch.rand((), generator=g.torch) < 0.5,
    lambda g: torch.empty(2).uniform_(generator=g.torch)[1].item() < 0.5,
]


def drops_a_layer(model, opt, generators, draw, x, y, update):
    x = model[0](x) * random.gauss(1, 0.1)
    if is_kept := bool(draw(generators)):
        x = model[1](x)
    loss = F.mse_loss(x, y)
    if draw is DRAWS[4] and loss > 1.1:  # so that some calls are run again
        loss = loss * 2
    loss.backward()
    if update:
        opt.step()
        opt.zero_grad()
    return loss, is_kept


def check_layer_drop(draw, mode, every):
    found, (rank, size) = [], oracle.rank_and_size()
    for is_plain in (True, False):
        objects, generators, results = oracle.with_sgd(stack()[0], momentum=0), Generators(), []
        run = spmd.compile(parallel_mode=MODES[mode](), backend="eager")(drops_a_layer)
        if is_plain:
            run = drops_a_layer if mode == "default" else oracle._like_ddp(drops_a_layer, objects)
        for call in range(8):
            own = [spoiled({})(call, r)[:2] for r in range(size)]
            batch = oracle.joined(own) if is_plain and mode == "default" else own[rank]
            update = call % every == every - 1
            results.append(snapshot(run(*objects, generators, DRAWS[draw], *batch, update)))
        found.append([results, snapshot(objects), list(generators.next_numbers())])
    assert_same(*found)
    assert len({is_kept for _, is_kept in results}) == 2


@pytest.mark.parametrize("draw", range(len(DRAWS)))
def test_layer_drop_by_any_generator(draw):
    check_layer_drop(draw, "default", 1)


@pytest.mark.parametrize("mode", DATA_MODES)
def test_layer_drop_on_two_ranks_during_accumulation(ranks, mode):
    ranks(2).run(check_layer_drop, 2 * DATA_MODES.index(mode) % 3, mode, 2, deadline=60)


def test_a_pipeline_drops_layers_by_torchs_generator(ranks):
    def step(model, opt, x, y, kept=None):
        kept = kept or [bool(torch.rand([]) < p) for p in (1.0, 0.5)]
        for block, is_kept in zip(model, kept, strict=True):
            x = block(x) if is_kept else block[2](block[0](x))
        F.mse_loss(x, y).backward()
        opt.step()
        opt.zero_grad()
        return kept

    def job():
        ours, theirs = (oracle.with_sgd(stack()[0], momentum=0) for _ in range(2))
        compiled = spmd.compile(parallel_mode=MODES["pipeline"](), backend="eager")(step)
        torch.manual_seed(dist.get_rank())
        paths = [compiled(*ours, *spoiled({})(call, 0)[:2]) for call in range(6)]
        for call, kept in enumerate(paths):
            step(*theirs, *spoiled({})(call, 0)[:2], kept)
        assert_same(oracle.over_stages(snapshot(ours)), snapshot(theirs))
        return paths

    first, second = ranks(2).run(job, deadline=30)
    assert first == second and {kept[1] for kept in first} == {False, True}


def test_what_a_loader_draws_during_a_call_is_not_drawn_again():
    drawn = []

    def beside_a_loader(gm, examples):
        return lambda *args: drawn.extend(np.random.rand(4)) or gm.forward(*args)

    step = spmd.compile(backend=beside_a_loader)(lambda x: x * np.random.rand())
    for _ in range(3):
        step(torch.ones(2))
    assert len(set(drawn)) == 12


def test_ranks_that_act_as_one_must_draw_alike(ranks):
    def job():
        random.seed(1 + dist.get_rank())  # 0.13 and 0.96
        step = spmd.compile(backend="eager")(
            lambda x: x.sum() if random.random() < 0.5 else x.max()
        )
        with pytest.raises(spmd.RankError, match="seed alike"):
            step(torch.ones(2))

    ranks(2).run(job, deadline=30)


def test_very_many_outcomes_stay_right_and_name_their_line_once():
    def step(model, opt, x, ids):
        return oracle.train(model, opt, x[: len(range(ids.sum()))], x[: len(range(ids.sum())), :3])

    def batch(call, rank):
        return randn(call, 8, 6), torch.tensor([call + 1])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(step, small, batch, calls=6, recompile_limit=2)
    (text,) = oracle.user_warnings(caught)
    assert "range(ids.sum())" in text and "torch.compiler.disable" in text
