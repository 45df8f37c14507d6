"""Autograd's ambient hooks, and torch's checks of values, act on each call as in the plain step."""

import contextlib
import copy
import importlib.metadata

import pytest
import torch
from torch import distributions
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import spmd
from tests.oracle import (
    MODES,
    Counting,
    assert_same,
    check,
    rank_and_size,
    regression,
    snapshot,
    train,
    with_sgd,
)

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")


def rounding(scale):
    return saved_tensors_hooks(lambda t: (t * scale).round(), lambda t: t / scale)


def halving():
    return saved_tensors_hooks(lambda t: t.half(), lambda t: t.double())


def _follows_hooks(contexts, backend, tol=1e-9):
    step, ours, theirs = spmd.compile(backend=backend)(train), with_sgd(), with_sgd()
    for call, context in enumerate(contexts):
        for fn, objects in ((step, ours), (train, theirs)):
            with context():
                fn(*objects, *regression(call, 0))
        assert_same(snapshot(ours), snapshot(theirs), tol)


@pytest.mark.parametrize("start", [0, 1])
def test_saved_tensors_hooks_that_come_and_go(start):
    none = contextlib.nullcontext
    contexts = [none, halving, none, save_on_cpu, lambda: rounding(2), lambda: rounding(4), halving]
    _follows_hooks(contexts[start:], "eager")


def test_hooks_that_are_made_anew_for_each_call_cost_no_trace():
    backend = Counting()
    _follows_hooks([save_on_cpu] * 4, backend)
    assert backend.count == 1


def test_a_lossy_hook_is_lossy_under_inductor():
    _follows_hooks([halving] * 3, "inductor")


def test_saved_tensors_hooks_inside_the_step():
    def step(*args):
        with halving():
            return train(*args)

    check(step)


def nan_gradient(model, opt, x, y):
    """Its loss is finite, but an input of zero has no gradient."""
    loss = (model(x) * y).square().sum(1).sqrt().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def inside_anomaly_mode(*args):
    with torch.autograd.detect_anomaly():
        return nan_gradient(*args)


def negative_scale(model, opt, x, y):
    loss = -distributions.Normal(model(x), y.abs() - 1e-9).log_prob(y).mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def checked(model, opt, x, y):
    torch._check_tensor_all(y != 0, lambda: "a target is zero")
    return train(model, opt, x, y)


def checked_number(model, opt, x, y):
    assert importlib.metadata.version("torch")  # as libraries ask, on the way to their losses
    torch._check_value(y.abs().min().item() > 0, lambda: "a target is zero")
    return train(model, opt, x, y)


def _raises(fn, error, match, mode=None, backend="eager", context=contextlib.nullcontext):
    """Only the last rank's batch is bad, and only after the step has been compiled."""
    mode = mode or spmd.DTensorExpandMode()
    step, objects = spmd.compile(parallel_mode=mode, backend=backend)(fn), with_sgd()
    x, y = regression(0, mode.data_rank)
    for _ in range(2):
        step(*objects, x, y)
    before, bad = snapshot(objects), y.clone()
    if mode.data_rank == mode.data_size - 1:
        bad[-1] = 0
    is_alone = rank_and_size()[1] == 1
    if isinstance(mode, spmd.PipelineParallel):  # an earlier stage names its own first op
        match = match.replace("'PowBackward0' ", "")
    with context():
        if is_alone:
            with pytest.raises(error, match=match):
                fn(*copy.deepcopy(objects), x, bad)
        with pytest.raises(error if is_alone else (error, spmd.SpmdError), match=match):
            step(*objects, x, bad)
        assert_same(snapshot(objects), before)
        assert step(*objects, x, y).isfinite()


CASES = {
    "anomaly mode, entered later": (nan_gradient, RuntimeError, "'PowBackward0' returned nan"),
    "anomaly mode inside": (inside_anomaly_mode, RuntimeError, "'PowBackward0' returned nan"),
    "a distribution": (negative_scale, ValueError, "Expected parameter scale"),
    "a check": (checked, RuntimeError, "a target is zero"),
    "a check of a number": (checked_number, ValueError, "a target is zero"),
}


def _case(name, **options):
    context = torch.autograd.detect_anomaly if "later" in name else contextlib.nullcontext
    _raises(*CASES[name], context=context, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_failed_check_raises_and_changes_nothing(name):
    _case(name)


def test_a_failed_check_under_inductor():
    _case("anomaly mode inside", backend="inductor")


def _on_ranks():
    modes = [
        spmd.DataParallel,
        spmd.DTensorExpandMode,
        lambda: spmd.PipelineParallel(microbatches=2),
    ]
    for mode in modes:
        for name in ("anomaly mode inside", "a distribution"):
            _case(name, mode=mode())
            check(CASES[name][0], mode=mode(), calls=3)
    for name in ("replicate", "fully_shard", "default"):
        _case("a check", mode=MODES[name]())
        check(checked_number, mode=MODES[name](), calls=1)


def test_a_check_that_fails_on_one_rank_raises_on_all(ranks):
    ranks(2).run(_on_ranks)


def test_distributions_that_check_matrices():
    def step(model, opt, x, y):
        covariance = y.T @ y + torch.eye(3)
        loss = -distributions.MultivariateNormal(model(x), covariance).log_prob(y).mean()
        loss = loss + distributions.Categorical(logits=model(x)).entropy().mean()
        loss.backward()
        opt.step()

    check(step, calls=3)
