"""Updates from gradient hooks, tests that a stand-in would get wrong, and refusals' messages."""

import logging
import math
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spmd
from tests import oracle
from tests.oracle import MODES, assert_same, joined, regression, snapshot


def with_hooks(model):
    def update(parameter):
        if model.updates:
            nn.utils.clip_grad_norm_(parameter, 0.1)
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

    optimizers = {p: torch.optim.SGD([p], 0.1, momentum=0.9) for p in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    return model


def test_an_optimizer_in_a_hook_uses_the_reduced_gradient(ranks):
    def step(model, x, y):
        F.mse_loss(model(x), y).backward()

    def job():
        for name in ("replicate", "fully_shard", "default"):
            mode = MODES[name]()
            ours, theirs = (with_hooks(oracle.mlp()) for _ in range(2))
            compiled = spmd.compile(parallel_mode=mode, backend="eager")(step)
            for call, updates in enumerate([True, False, True]):
                ours.updates = theirs.updates = updates
                compiled(ours, *regression(call, mode.data_rank))
                step(theirs, *joined([regression(call, rank) for rank in range(2)]))
                assert_same(snapshot(ours), snapshot(theirs), path=f"{name}, call {call}")

    ranks(2).run(job, deadline=60)


def is_set(flag):
    return flag is not False


def looking(weight, x):
    total, count = (x * weight).sum().item(), (x * weight > 0).sum().item()
    found = [is_set(total > 0), (x > 0).all().item() is True, type(total) is float]
    found += [type(random.random()) is float, type(count) is int, type(len(x)) is int]
    found += [isinstance(float, type), isinstance(total, type), [*map(type, [count])] == [int]]
    for test in (lambda: total / count > 1, lambda: len(range(int(total) // count))):
        try:
            found.append(bool(test()))
        except (ZeroDivisionError, OverflowError, ValueError) as error:
            found.append(type(error).__name__)
    return found


def test_tests_see_what_they_would_in_python(ranks):
    def job():
        weight = nn.Parameter(torch.ones(()))
        for name, rows in (
            ("replicate", [[2.0, 1], [-2, 0]]),
            ("fully_shard", [[math.inf, 1], [math.nan, 1]]),
            ("default", [[-1.0, 0], [-2, 0]]),
        ):
            mode, x = MODES[name](), torch.tensor(rows)
            step = spmd.compile(parallel_mode=mode, backend="eager")(looking)
            whole = x.flatten() if name == "default" else x[mode.data_rank]
            assert step(weight, x[mode.data_rank]) == looking(weight, whole)
        step = spmd.compile(backend="eager")(lambda x: bool(math.sqrt(x.sum().item()) > 1))
        with pytest.raises(ValueError, match="math domain error"):
            step(-torch.ones(2))

    ranks(2).run(job, deadline=60)


@torch.library.custom_op("spmd_tests::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x + 1


ARRAY, BATCHES, KEPT, OWN = np.zeros(1), iter([1]), [], torch.Generator()
MODEL, SPARSE = nn.Linear(2, 2), nn.Embedding(2, 2, sparse=True)
LAZY, HISTORY = nn.LazyLinear(2), MODEL.bias * 2
MARKABLE = {
    "numpy": lambda x: torch.tensor(x.numpy()),
    "rate": lambda x: F.dropout(x, x.mean().item() / 2),
    "array draw": lambda x: torch.tensor(np.random.rand(2)),
    "large draw": lambda x: torch.rand(999, generator=OWN),
    "percent": lambda x: "%.3f" % x.sum().item(),  # noqa: UP031
    "text": lambda x: f"{x.sum().item()}",
    "array write": lambda x: ARRAY.fill(ARRAY[0] + 1),
    "no shape function": lambda x: shapeless(x),
}
OTHERS = {
    "new generator": lambda x: torch.rand(2, generator=torch.Generator()),
    "seed": lambda x: torch.manual_seed(1) and x,
    "clock": lambda x: time.time(),
    "save": lambda x: torch.save(x, "never written"),
    "iterator": lambda x: next(BATCHES),
    "hook": lambda x: MODEL.weight.register_hook(lambda grad: grad) and x,
    "closure": lambda x: KEPT.append(lambda: x),
    "parameter": lambda x: KEPT.append(nn.Parameter(x)),
    "lazy": lambda x: LAZY(x),
    "history": lambda x: x * HISTORY,
    "sparse": lambda x: SPARSE(x.long()).sum().backward(),
}


@pytest.mark.parametrize("name", [*MARKABLE, *OTHERS])
def test_a_refusal_names_the_line_and_a_fix_that_works(name, caplog, capfd):
    step, x = (MARKABLE | OTHERS)[name], torch.ones(2)
    with caplog.at_level(logging.WARNING), pytest.raises(spmd.TraceError) as raised:
        spmd.compile(backend="eager")(step)(x)
    assert not caplog.records and not capfd.readouterr().err
    _, line, fix = str(raised.value).splitlines()
    assert line.startswith(f"  test_python_semantics.py:{step.__code__.co_firstlineno} in ")
    if name in MARKABLE:
        assert "torch.compiler.disable" in fix
        marked = torch.compiler.disable(step)
        assert type(spmd.compile(backend="eager")(lambda x: marked(x))(x)) is type(step(x))
