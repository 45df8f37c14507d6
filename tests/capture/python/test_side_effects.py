"""Python side effects in a step are replayed, guarded or refused."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd
from spmd._torch.tracing import FakeTensor
from tests.oracle import (
    Counting,
    assert_same,
    check,
    mlp,
    randn,
    regression,
    snapshot,
    train,
    user_warnings,
    with_adamw,
    with_sgd,
)

eager = functools.partial(spmd.compile, backend="eager")
X = torch.arange(3.0)
SCALE = 1.0
TOTAL = 0


def test_appending_to_a_list_is_replayed_without_recompiling():
    def step(model, opt, losses, x, y):
        loss = train(model, opt, x, y)
        losses.append((loss.item(), loss.detach()))

    backend = Counting()
    *_, losses = check(step, lambda: (*with_sgd(), []), backend=backend)
    assert len(losses) == 5
    assert backend.count == 1


def test_a_list_that_is_also_read_stays_right():
    def step(model, opt, seen, x, y):
        seen.append(len(seen))
        return train(model, opt, x * len(seen), y)

    check(step, lambda: (*with_sgd(), []))


def test_running_totals_in_dicts_and_objects():
    def step(model, opt, totals, meter, x, y):
        loss = train(model, opt, x, y)
        totals["loss"] += loss.item() * x.size(0)
        totals["rows"] += len(x.T[0])
        meter.last = loss.detach()
        meter.sum += loss.detach()
        meter.best = min(meter.best, loss.item())

    def build():
        meter = types.SimpleNamespace(sum=torch.zeros((), dtype=torch.float64), best=9.0)
        return *with_sgd(), collections.defaultdict(float), meter

    check(step, build)


def test_row_counts_in_python_maths_need_no_program_of_their_own():
    def step(model, opt, totals, x, y):
        totals[0] += train(model, opt, x, y).item() * x.size(0)

    backend = Counting()
    batch = lambda call, rank: regression(call, rank, 2 + call)  # noqa: E731
    check(step, lambda: (*with_sgd(), [0.0]), batch, backend=backend)
    assert backend.count == 1


def test_globals_are_guarded_and_written(monkeypatch):
    def helper(x):
        return x * SCALE

    @eager()
    def step(x):
        global TOTAL
        TOTAL += 2
        return helper(x)

    monkeypatch.setattr(sys.modules[__name__], "TOTAL", 0)
    for scale in (1.0, 2.0, 3.0, torch.tensor(4.0)):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        assert_same(step(X), X * scale)
    assert TOTAL == 8


def test_closures_class_attributes_and_defaults_are_guarded():
    offset, count, table = 1, 0, {"mode": "add"}

    class Shifted(nn.Module):
        gain = 2

        def forward(self, x, extra=[0.5]):  # noqa: B006
            return (x + offset if table["mode"] == "add" else x - offset) * self.gain + extra[0]

    model = Shifted()

    @eager()
    def step(x):
        nonlocal count
        count += 1
        return model(x)

    def same():
        assert_same(step(X), model(X))

    same()
    offset = 5
    same()
    Shifted.gain = 3
    same()
    model.gain = 7
    same()
    table["mode"] = "subtract"
    same()
    Shifted.forward.__defaults__[0][0] = 1.5
    same()
    model = nn.Softmax(0)
    same()
    assert count == 7


def test_an_attribute_that_the_step_does_not_read_causes_no_recompile():
    def between(call, model, opt):
        model.note = [object()] * call
        opt.note = str(call)

    backend = Counting()
    check(between=between, backend=backend)
    assert backend.count == 1


def test_text_that_rides_along_in_the_batch_causes_no_recompile():
    backend = Counting()

    @spmd.compile(backend=backend)
    def step(batch):
        return batch["x"] * 2, batch["id"]

    for call in range(6):
        batch = {"x": X, "id": f"row {call}", "words": ["a"] * call, "raw": np.full(2, call)}
        assert step(batch)[1] == f"row {call}"
    assert backend.count == 2


def test_text_that_the_step_uses_is_guarded():
    @eager()
    def step(x, reduction):
        return F.l1_loss(x, -x, reduction=reduction)

    for reduction in ("sum", "mean", "none", "sum"):
        assert_same(step(X, reduction), F.l1_loss(X, -X, reduction=reduction))


def test_a_changed_dropout_rate_takes_effect():
    dropout = nn.Dropout(0.0)
    step = eager()(lambda x: dropout(x))
    for rate in (0.0, 0.5, 0.9):
        dropout.p = rate
        assert (step(torch.ones(20000)) == 0).float().mean() == pytest.approx(rate, abs=0.02)


def test_a_mode_switch_inside_the_step_is_repeated():
    @eager()
    def step(model, x):
        model.train()
        return model(x)

    model = nn.Dropout(1.0)
    for _ in range(3):
        assert not step(model, X).any()
        assert model.training
        model.eval()


def test_another_model_of_the_same_shape_reuses_the_program():
    backend = Counting()
    step = spmd.compile(backend=backend)(train)
    ours, theirs = ([with_sgd(mlp(seed), momentum=0) for seed in (0, 1)] for _ in range(2))
    for call in range(4):
        step(*ours[call % 2], *regression(call, 0))
        train(*theirs[call % 2], *regression(call, 0))
    assert_same(snapshot(ours), snapshot(theirs))
    assert backend.count == 1


def test_replaced_parameter_data_is_seen():
    def between(call, model, opt):
        model[0].weight.data = randn(call, 7, 6)
        model[2].bias.data.zero_()

    check(between=between)


def test_print_and_logging_are_repeated_with_each_calls_values(capsys, caplog):
    logger = logging.getLogger("training")

    def step(x, number):
        total = (x * number).sum()
        print(f"step {number}: {total.item():.2f} {total:.1f}", [total], sep="|")
        logger.warning("total %.1f", total.item())

    def output(fn):
        caplog.clear()
        for number in range(4):
            fn(X, number)
        return capsys.readouterr().out, [
            r.getMessage() for r in caplog.records if r.name == "training"
        ]

    backend = Counting()
    assert output(spmd.compile(backend=backend)(step)) == output(step)
    assert backend.count <= 2


def test_a_formatted_number_that_is_not_printed_is_a_constant():
    heads = nn.ModuleDict({f"head{i}": nn.Linear(3, 1) for i in range(3)})
    step = eager()(lambda x, i: heads[f"head{i}"](x))
    for i in (0, 1, 2, 1):
        assert_same(step(X, i), heads[f"head{i}"](X).detach(), 1e-6)


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    extras: dict


Pair = collections.namedtuple("Pair", "first second")


def test_nested_inputs_and_outputs_keep_their_types():
    def step(sample, batch):
        label = batch.pop("label")
        sample.x.add_(1)
        return Pair(Sample(sample.x * label, {"n": 3}), [sample.extras["pair"].second + 1, None])

    compiled = eager()(step)
    for call in range(3):
        ours = Sample(X + call, {"pair": Pair(X + 1, X + 2)}), collections.UserDict(label=X * 2)
        theirs = copy.deepcopy(ours)
        result = compiled(*ours)
        assert type(result) is Pair and type(result.first) is Sample
        assert_same(snapshot([result, ours]), snapshot([step(*theirs), theirs]))


def test_results_do_not_alias_the_state():
    @eager()
    def step(model):
        before = model.weight.detach().clone()
        model.weight.data.add_(1)
        return before, model.weight.detach().clone()

    model = nn.Linear(2, 2)
    start = model.weight.detach().clone()
    first = step(model)
    step(model)
    assert_same(list(first), [start, start + 1])


def test_views_of_parameters_that_were_taken_earlier_stay_live():
    def build():
        model, opt = with_sgd()
        views = [p.detach() for p in model.parameters()]
        return model, opt, types.SimpleNamespace(views=views, sums=[v.clone() for v in views])

    def step(model, opt, tracker, x, y):
        train(model, opt, x, y)
        torch._foreach_add_(tracker.sums, tracker.views)

    check(step, build)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_checkpointed_dropout_is_recomputed_with_the_same_mask(reentrant, backend):
    @spmd.compile(backend=backend)
    def step(weight):
        def block(w):
            return F.dropout(F.dropout(w, 0.5) * w, 0.5)

        output = checkpoint(block, weight, use_reentrant=reentrant)
        output.sum().backward()
        return output

    weight = nn.Parameter(torch.ones(4000))
    output = step(weight)
    assert_same(weight.grad, 2 * output)
    assert (output != 0).float().mean() == pytest.approx(0.25, abs=0.03)
    weight.grad = None
    assert not torch.equal(step(weight), output)


def _refusals(folder):
    numbers, generator, file = iter(range(9)), np.random.default_rng(0), (folder / "f").open("w")
    array, own = np.zeros(2), torch.Generator()

    def swallows_the_error(model, opt, loss):
        try:
            range(round(loss.item()))
        except Exception:
            return

    def sparse_gradient(model, opt, loss):
        F.embedding(torch.tensor([0]), model[0].weight, sparse=True).sum().backward()

    return [
        (swallows_the_error, "round(loss.item())", "Return the tensor"),
        (sparse_gradient, "sparse=True", "sparse=False"),
        (lambda model, opt, loss: loss.detach().numpy(), ".numpy()", "Return the tensor"),
        (lambda model, opt, loss: random.Random(0).random(), "random.Random(0)", "Draw outside"),
        (lambda model, opt, loss: random.seed(0), "random.seed(0)", "Draw outside"),
        (lambda model, opt, loss: np.random.rand(2), "np.random.rand(2)", "Draw outside"),
        (lambda model, opt, loss: np.random.seed(2), "np.random.seed(2)", "Draw outside"),
        (lambda model, opt, loss: generator.random(2), "generator.random(2)", "Draw outside"),
        (lambda model, opt, loss: torch.rand(999, generator=own), "generator=own", "draw outside"),
        (lambda model, opt, loss: own.manual_seed(1), "", "Set the seed"),
        (lambda model, opt, loss: torch.manual_seed(1), "", "Set the seed"),
        (lambda model, opt, loss: time.time(), "time.time()", "outside the step"),
        (lambda model, opt, loss: next(numbers), "next(numbers)", "outside the step"),
        (lambda model, opt, loss: file.write("x"), "file.write", "outside the step"),
        (lambda model, opt, loss: torch.save(loss, folder / "g"), "torch.save", "outside the step"),
        (lambda model, opt, loss: array.fill(1), "", "Use a tensor"),
        (lambda model, opt, loss: f"{loss.item():.2f}", "", "outside the step"),
        (lambda model, opt, loss: model[0].weight.register_hook(torch.neg), "", "Register it once"),
        (lambda model, opt, loss: model.register_forward_hook(lambda *a: loss), "", "outside"),
    ]


@pytest.mark.parametrize("case", range(19))
def test_a_refusal_names_the_line_and_a_fix_and_changes_nothing(case, tmp_path):
    misdeed, line, fix = _refusals(tmp_path)[case]

    @eager()
    def step(model, opt, x, y):
        train(model, opt, x, y)
        return misdeed(model, opt, model(x).sum())

    ours, theirs = with_adamw(), with_adamw()
    state = torch.get_rng_state()
    with pytest.raises(spmd.TraceError) as caught:
        step(*ours, *regression(0, 0))
    message = str(caught.value)
    assert fix in message and line in message
    assert not line or "test_side_effects.py:" in message
    assert torch.equal(state, torch.get_rng_state())
    assert_same(train(*ours, *regression(1, 0)), train(*theirs, *regression(1, 0)))
    assert_same(snapshot(ours), snapshot(theirs))


def test_lbfgs_is_refused_and_its_closure_compiles():
    def closure(model, x, y):
        model.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    def run(closure):
        model = mlp()
        torch.optim.LBFGS(model.parameters(), max_iter=3).step(
            lambda: closure(model, *regression(0, 0))
        )
        return snapshot(model)

    assert_same(run(eager()(closure)), run(closure))
    model = mlp()
    step = eager()(lambda model, opt, x, y: opt.step(lambda: closure(model, x, y)))
    with pytest.raises(spmd.TraceError, match="compile its closure"):
        step(model, torch.optim.LBFGS(model.parameters()), *regression(0, 0))


def _wrapped_in_ddp():
    model, opt = with_sgd(nn.parallel.DistributedDataParallel(mlp()))
    with pytest.raises(spmd.TraceError, match="Pass the plain model"):
        eager(parallel_mode=spmd.DTensorExpandMode())(train)(model, opt, *regression(0, 0))


def test_a_model_wrapped_in_ddp_is_refused_where_the_result_is_not_ddps(ranks):
    ranks(2).run(_wrapped_in_ddp)


def test_nothing_stays_patched_and_no_fake_is_left_behind():
    @functools.cache
    def table(size):
        return torch.arange(size, dtype=torch.float64)

    def step(model, opt, x, y):
        model.seen = {"hidden": [model[0](x).detach()]}
        model[0].weight.note = x.sum()
        return train(model, opt, x + table(6), y)

    def patched():
        owners = (nn.Module, nn.Linear, torch.optim.SGD, torch.compiler, torch.autograd, np.random)
        return [dict(vars(owner)) for owner in owners], set(globals()), sys.getprofile()

    objects = with_sgd()
    before = patched()
    objects = check(step)
    assert patched() == before
    seen, stack = set(), [*objects, table(6)]
    while stack:
        value = stack.pop()
        assert not isinstance(value, FakeTensor)
        if id(value) not in seen and not isinstance(value, type | types.FunctionType):
            seen.add(id(value))
            stack += gc.get_referents(value)
    assert_same(objects[0][0].weight.note, regression(4, 0)[0].sum())


def test_each_recompile_is_logged_and_past_the_limit_graphs_run_uncompiled(caplog):
    backend = Counting()
    step = spmd.compile(backend=backend, recompile_limit=2)(lambda x, count: x.repeat(count))
    with caplog.at_level(logging.INFO, "spmd"), pytest.warns(match="recompile_limit") as warned:
        for count in range(1, 6):
            assert_same(step(X, count), X.repeat(count))
    assert backend.count == 2
    assert ["recompile_limit" in text for text in user_warnings(warned)] == [True]
    reasons = [r.getMessage() for r in caplog.records if "traced again" in r.getMessage()]
    assert len(reasons) == 4 and "count changed from 1 to 2" in reasons[0]
