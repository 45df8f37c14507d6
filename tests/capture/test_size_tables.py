"""Sizes that a step reads from a tensor of its batch, as of each picture's height and width."""

import itertools
from unittest import mock

import torch
import torch.nn.functional as F

from spmd.capture import trace
from tests.oracle import Counting, check, randn


def _update(opt, loss):
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def test_a_function_that_takes_no_symbolic_size_gets_constants():
    def step(model, opt, x, grid, sides):
        image = model(x)[None, None]
        listed = F.interpolate(image, grid.tolist(), mode="bilinear", antialias=True)
        shaped = F.interpolate(image, (len(x) + 1, 2), mode="bicubic", antialias=True)
        given = F.interpolate(image, tuple(sides), mode="bilinear")
        return _update(opt, sum(each.square().mean() for each in (listed, shaped, given)))

    def batch(call, rank):
        return randn(call, 3 + call, 6), torch.tensor([2 + call % 2, 5]), torch.tensor([4, 2])

    check(step, batch=batch, calls=3)


def test_one_trace_finds_that_a_table_holds_constants_and_a_count_stays_symbolic(monkeypatch):
    def step(model, opt, x, grid, keep):
        y = model(x[keep])
        for size in grid.tolist():
            y = y + len(torch.ones(size).unbind())
            y = y * len(torch.arange(2).repeat_interleave(grid[0]).unbind())
        return _update(opt, y.square().mean() / len(torch.ones(grid[1]).unbind()) / 100)

    def batch(call, rank):
        return randn(call, 6, 6), torch.tensor([2, 3]), torch.arange(6) < 2 + call

    traces, run, backend = [], trace._Trace.run, Counting()
    monkeypatch.setattr(trace._Trace, "run", lambda self: (traces.append(0), run(self))[1])
    check(step, batch=batch, calls=4, backend=backend)
    assert backend.count == 1 and len(traces) == 3  # one more is of the call that creates momentum


def test_a_number_that_changes_may_lead_a_list_of_sizes():
    def step(model, opt, x, keep, extra):
        count = keep.sum().item()
        rows = [x[keep] + x.new_ones(count, 6), torch.ones(extra, 6), x[0].expand(2 * count, 6)]
        return _update(opt, model(torch.cat(rows)).square().mean() + 0 * torch.rand(count, 2).sum())

    def batch(call, rank):
        return randn(call, 6, 6), torch.arange(6) < 2 + call, 2 + call

    check(step, batch=batch, calls=3)


def test_branches_on_rounded_sizes_and_on_the_length_of_a_slice():
    def step(model, opt, x, keep):
        kept = x[keep]
        scale = 2 if round(kept.shape[0] / 4, 1) > 0.6 else 1
        scale *= 3 if x[keep.sum().item() - 3 :].shape[0] > 2 else 1
        return _update(opt, scale * model(kept).square().mean())

    check(step, batch=lambda call, rank: (randn(call, 6, 6), torch.arange(6) < 2 + call), calls=3)


def test_an_index_may_be_a_sequence_of_single_numbers_in_tensors():
    def step(model, opt, x, pairs):
        y, (rows, columns) = model(x), zip(*pairs, strict=True)
        y[rows, columns] = 0
        return _update(opt, y.square().mean() + y[:, list(rows)].sum())

    def batch(call, rank):
        return randn(call, 4, 6), torch.tensor([[call, 1], [2, call]])

    check(step, batch=batch, calls=3)


def _pictures_of_joined_batches():
    def step(model, opt, x, grid):
        y = model(x)
        for height, width in grid.tolist():
            y = y + torch.arange(height * width).view(height // 2, -1).sum() / 100
            y = y * len(range(height)) / 4
        for row in grid:
            y = y + len(torch.ones(row.prod()).unbind()) / 10
        return _update(opt, y.square().mean())

    def batch(call, rank):
        return randn(call + rank, 4, 6), torch.tensor([[2, 2 + rank], [4, 3 + call * rank]])

    traces, run = [], trace._Trace.run
    with mock.patch.object(trace._Trace, "run", lambda self: (traces.append(0), run(self))[1]):
        check(step, batch=batch, calls=2)
    return len(traces)


def test_what_follows_from_a_joined_table_that_was_read_takes_no_more_traces(ranks):
    # Each call has one for the first entry, the table and the step. One finds that it is a table.
    assert max(ranks(2).run(_pictures_of_joined_batches)) <= 2 * 3 + 1


def _runs_of_joined_tokens():
    def step(model, opt, x, kinds):
        y = model(x)
        for row in kinds:
            for kind, run in itertools.groupby(row.tolist()):
                y = y * (1 + len(list(run)) / (10 if kind == 0 else 30))
        return _update(opt, y.square().mean())

    def batch(call, rank):
        return randn(call + rank, 3, 6), (torch.arange(30).view(3, 10) + call) // (2 + rank) % 2

    traces, run = [], trace._Trace.run
    with mock.patch.object(trace._Trace, "run", lambda self: (traces.append(0), run(self))[1]):
        check(step, batch=batch, calls=3)
    return len(traces)


def test_a_loop_over_joined_tokens_takes_no_trace_for_each_change(ranks):
    assert max(ranks(2).run(_runs_of_joined_tokens)) <= 12  # each call has over 20 changes
