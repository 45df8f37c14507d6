"""Metrics that grow, and Python that follows the batch's length, cost no program of their own."""

import collections

import torch

from spmd.capture import trace
from tests.oracle import Counting, check, randn, train, with_sgd


def with_metrics():
    return *with_sgd(), {"train": collections.defaultdict(list)}


def cleared_now_and_then(call, model, opt, metrics):
    if call % 3 == 1:
        metrics["train"].clear()


def test_lists_of_metrics_come_and_go():
    def step(model, opt, metrics, x, y):
        loss = train(model, opt, x, y).item()
        metrics["train"]["loss"].append(loss)
        metrics["train"]["loss"] += [2 * loss]
        metrics["train"]["last"] = [loss]
        metrics["train"]["last"].append(0.0)
        metrics["train"]["empty"]

    backend = Counting()
    check(step, with_metrics, backend=backend, calls=6, between=cleared_now_and_then)
    assert backend.count == 1


def test_lists_of_metrics_that_the_step_reads_stay_right():
    def counts(model, opt, metrics, x, y):
        metrics["train"]["loss"].append(1.0)
        return train(model, opt, x * len(metrics["train"]["loss"]), y)

    def replaces(model, opt, metrics, x, y):
        metrics["train"]["loss"].append(1.0)
        metrics["train"]["loss"] = [train(model, opt, x, y).item()]

    def has_one_twice(model, opt, metrics, losses, x, y):
        metrics["train"]["loss"].append(1.0)
        return train(model, opt, x * sum(losses), y)

    def with_alias():
        *others, metrics = with_metrics()
        return *others, metrics, metrics["train"]["loss"]

    for step in (counts, replaces):
        check(step, with_metrics, calls=3, between=cleared_now_and_then)
    check(has_one_twice, with_alias, calls=3)


def test_a_counter_costs_no_trace_where_the_first_call_creates_state(monkeypatch):
    def step(model, opt, totals, x, y):
        totals["calls"] += 1
        return train(model, opt, x, y)

    traces, run = [], trace._Trace.run
    monkeypatch.setattr(trace._Trace, "run", lambda self: traces.append(1) or run(self))
    check(step, lambda: (*with_sgd(), {"calls": 0}), calls=3)
    assert len(traces) == 2


def rows_of(*counts):
    return lambda call, rank: (randn(call, counts[call], 6),)


def test_a_loop_over_chunks_has_one_program_for_each_number_of_them():
    def step(model, opt, x):
        rows = x.shape[0]
        for start in range(0, rows, 8):
            model(x[start : min(start + 8, rows)]).square().sum().backward()
        opt.step()
        opt.zero_grad()
        return torch.tensor(rows), torch.tensor([[rows, 2]], dtype=torch.float64)

    backend = Counting()
    counts = 4, 10, 11, 13, 15, 5, 6, 7, 14
    check(step, lambda: with_sgd(lr=0.01, momentum=0), rows_of(*counts), backend=backend, calls=9)
    assert backend.count == 3


def test_a_range_that_is_kept_has_its_own_end():
    def step(model, opt, x):
        starts = range(0, x.shape[0], 8)
        return model(x).sum() * starts.stop, isinstance(starts, range)

    check(step, batch=rows_of(3, 4, 5), calls=3)
