import logging
from collections import UserDict

import pytest
import torch
import torch.distributed as dist

import spmd
from spmd.planning.layouts import Layout
from spmd.planning.pooled import Pooled
from tests import oracle
from tests.planning.models import HARDWARE, Net, job, train


def _build(width=8):
    torch.manual_seed(0)
    return oracle.with_sgd(Net(width).double(), lr=0.01)


def _trained(mode, width, rows):
    step = spmd.compile(parallel_mode=mode, backend="eager")(train)
    ours, theirs = _build(width), _build(width)
    for call in range(3):
        parts = [oracle.randn(10 * call + rank, rows, width) for rank in range(mode.data_size)]
        loss = step(*ours, parts[mode.data_rank])
        oracle.assert_same(loss, train(*theirs, torch.cat(parts)).detach())
    held = oracle.over_stages(oracle.snapshot(ours)) if mode.mesh else oracle.snapshot(ours)
    oracle.assert_same(held, oracle.snapshot(theirs))
    return mode.choice


def _chooses_by_measuring():
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("spmd").addHandler(handler)
    try:
        choice = _trained(spmd.AutoParallel(), 8, 4)
    finally:
        logging.getLogger("spmd").removeHandler(handler)
    assert any(choice in each.getMessage() for each in records) == (dist.get_rank() == 0)
    return choice


def test_all_ranks_choose_alike_and_equal_one_device(ranks):
    first, second = ranks(2).run(_chooses_by_measuring)
    assert first == second and first.startswith("@spmd.compile(parallel_mode=")


def test_the_choice_follows_the_hardware(ranks, tmp_path):
    """With few rows and a slow link, sending activations is cheaper than sending gradients."""
    path = tmp_path / "slow.toml"
    path.write_text(HARDWARE.replace("100 GB/s", "1 MB/s"))
    choices = ranks(2).run(lambda: _trained(spmd.AutoParallel(hardware=path), 64, 2))
    assert choices[0] == choices[1] and "DTensorExpandMode" not in choices[0]


def _returns_rows(model, opt, batch):
    out = model(batch["x"])
    loss = out.square().sum()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss, out.detach(), out.detach().mean(0), batch["x"]


def _pools(layout):
    mode = spmd.AutoParallel()
    mode._chosen = Pooled(layout), None
    step = spmd.compile(parallel_mode=mode, backend="eager")(_returns_rows)
    ours, theirs, rank = _build(), _build(), dist.get_rank()
    for call, rows in enumerate([(2, 2), (3, 1), (0, 1)]):
        parts = [oracle.randn(10 * call + r, n, 8) for r, n in enumerate(rows)]
        loss, out, mean, _ = _returns_rows(*theirs, {"x": torch.cat(parts)})
        actual = step(*ours, batch := UserDict(x=parts[rank]))
        assert batch["x"] is parts[rank]
        expected = loss, out.split(rows)[rank], mean, parts[rank]
        oracle.assert_same(oracle.snapshot(actual), oracle.snapshot(expected))
    oracle.assert_same(oracle.over_stages(oracle.snapshot(ours)), oracle.snapshot(theirs))
    with pytest.raises(spmd.PartitionError, match="not in one proportion"):
        step(*ours, {"x": oracle.randn(0, 2, 8), "y": oracle.randn(0, 1 + rank, 8)})
    with pytest.raises(spmd.PartitionError, match="Pad to one length"):
        step(*ours, {"x": oracle.randn(0, 2, 1 + rank, 8)})


@pytest.mark.parametrize(
    "layout",
    [Layout(1, 1, "replicate", tensor=2), Layout(1, 1, "replicate", stages=2, microbatches=2)],
    ids=["tensor", "pipeline"],
)
def test_ranks_that_pool_their_rows_get_their_own_back(ranks, layout):
    ranks(2).run(_pools, layout)


def _cannot_fit():
    model, opt, x = job()
    step = spmd.compile(parallel_mode=spmd.AutoParallel(1000, hardware="a100"))(train)
    with pytest.raises(spmd.SpmdError, match=r"over by \d(.|\n)*It would fit with"):
        step(model, opt, x)
    assert not opt.state and all(type(p) is torch.nn.Parameter for p in model.parameters())


def test_all_ranks_learn_that_nothing_fits(ranks):
    ranks(2).run(_cannot_fit)


def test_one_rank_runs_the_plain_step():
    assert "size=1" in _trained(spmd.AutoParallel(), 8, 4)


def test_a_tight_budget_is_met_by_sharding():
    values = job(256, 16, device="meta")
    weights = sum(p.nbytes for p in values[0].parameters())
    step = spmd.compile(parallel_mode=spmd.AutoParallel(weights, hardware="a100"))(train)
    plan = spmd.plan(step, values, world_size=17).to_json()
    assert "fully_shard" in plan["mode"] and plan["peak_bytes"] <= weights
    assert "A100" in plan["hardware"]["name"]


def test_a_bad_budget_is_refused_at_once():
    with pytest.raises(ValueError, match="`memory_budget` must be a number and a unit"):
        spmd.AutoParallel("lots")
