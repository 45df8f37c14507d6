import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn

import spmd
from tests.oracle import (
    MODES,
    Counting,
    assert_same,
    check,
    mlp,
    rank_and_size,
    regression,
    snapshot,
    train,
    with_adamw,
    with_sgd,
)

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "Adam": {"lr": 0.01, "weight_decay": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.01},
}


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_form_of_an_optimizer_is_decomposed_and_follows_its_learning_rate(name, form):
    def build():
        model = mlp()
        return model, getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name], **form)

    def between(call, model, opt):
        opt.param_groups[0]["lr"] *= 0.5

    graphs = []
    check(build=build, between=between, gm_transformation=lambda gm: graphs.append(gm.code) or gm)
    assert len(graphs) == 2  # the step that creates state, and the others
    assert not any("_foreach" in code or "_fused" in code for code in graphs)


def _against_ddp(with_optimizer, backend):
    rank, _ = rank_and_size()

    def build():
        model = mlp(seed=rank)  # all take rank 0's
        model.insert(1, nn.BatchNorm1d(7).double())
        return with_optimizer(model)

    ours, theirs = build(), build()
    ddp = nn.parallel.DistributedDataParallel(theirs[0])
    step = spmd.compile(parallel_mode=spmd.DataParallel("replicate"), backend=backend)(train)
    for call in range(5):
        batch = regression(call, rank)
        assert_same(step(*ours, *batch), train(ddp, theirs[1], *batch).detach())
        assert_same(snapshot(ours), snapshot(theirs))


@pytest.mark.rotate("size")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("with_optimizer", [with_sgd, with_adamw])
@pytest.mark.parametrize("size", [2, 4])
def test_replicate_matches_ddp(ranks, size, with_optimizer, backend):
    ranks(size).run(_against_ddp, with_optimizer, backend)


def test_a_bare_decorator_finds_model_and_optimizer_in_the_closure():
    (model, opt), theirs = with_sgd(), with_sgd()

    @spmd.compile
    def step(x, y):
        return train(model, opt, x, y)

    for call in range(3):
        assert_same(step(*regression(call, 0)), train(*theirs, *regression(call, 0)).detach())
    cached = step.__dict__[spmd.COMPILED_OBJECT_KEY]
    assert spmd.COMPILED_OBJECT_KEY == "_compiled_obj"
    assert cached.mod is model and cached.opt is opt
    assert isinstance(cached.gm, torch.fx.GraphModule)
    assert len(cached.flat_state) == 8
    assert all(a is b for a, b in zip(cached.flat_state, model.parameters(), strict=False))


class Trainer:
    def __init__(self):
        self.model, self.opt = with_sgd()
        self.steps = 0

    def plain(self, x, y):
        self.steps += 1
        return train(self.model, self.opt, x, y=y)

    step = spmd.compile(backend="eager")(plain)


def test_a_method_compiles_for_each_instance():
    for ours, theirs in [(Trainer(), Trainer()), (Trainer(), Trainer())]:
        for call in range(3):
            x, y = regression(call, 0)
            assert_same(ours.step(x, y=y), theirs.plain(x, y).detach())
        assert_same(snapshot(ours), snapshot(theirs))


def _train_and_evaluate(mode):
    mode = MODES[mode]()
    rank, _ = rank_and_size()

    def evaluate(model, x):
        with torch.no_grad():
            return model.eval()(x)

    compiled = spmd.compile(parallel_mode=mode, backend="eager")(evaluate)
    outputs = []

    def between(call, model, opt):
        is_ours = len(outputs) % 2 == 0
        outputs.append((compiled if is_ours else evaluate)(model, regression(9, rank)[0]))
        model.train()

    check(mode=mode, between=between)
    assert_same(outputs[::2], outputs[1::2])


@pytest.mark.parametrize("mode", MODES)
def test_an_evaluation_step_shares_the_model(ranks, mode):
    ranks(2).run(_train_and_evaluate, mode)


def test_an_evaluation_step_runs_under_inference_mode_and_autocast():
    model, x = mlp().float(), regression(0, 0)[0].float()
    step = spmd.compile(backend="eager")(lambda model, x: model(x))
    for context in (torch.inference_mode, lambda: torch.autocast("cpu"), torch.no_grad):
        with context():
            assert_same(step(model, x), model(x).detach(), 1e-6)


def test_last_train_step_reaches_a_transformed_module_and_not_the_step():
    seen = []

    class Noting(nn.Module):
        def __init__(self, gm):
            super().__init__()
            self.gm = gm

        def forward(self, *args, last_iter=False):
            seen.append(last_iter)
            return self.gm(*args)

    step = spmd.compile(gm_transformation=Noting)(train)
    ours, theirs = with_sgd(), with_sgd()
    for call in range(3):
        step(*ours, *regression(call, 0), last_train_step=call == 2)
        train(*theirs, *regression(call, 0))
    assert seen == [False, False, True]
    assert_same(snapshot(ours), snapshot(theirs))


def test_transformations_run_once_in_order_and_take_effect():
    order = []

    def custom(gm):
        order.append("custom")
        return gm

    def negate(gm):
        order.append("transformation")
        output = spmd.fx.get_output_node(gm.graph)
        with gm.graph.inserting_before(output):
            output.args = ([gm.graph.call_function(torch.neg, (output.args[0][0],))],)
        return gm

    mode = spmd.DataParallel("replicate", custom_passes=custom)
    step = spmd.compile(None, negate, mode, backend="eager")(train)
    ours, theirs = with_sgd(momentum=0), with_sgd(momentum=0)
    for call in range(3):
        assert_same(
            step(*ours, *regression(call, 0)), -train(*theirs, *regression(call, 0)).detach()
        )
    assert order == ["custom", "transformation"]


def _own_collectives():
    counts = []

    def count(gm):
        counts.append(gm.code.count("_c10d_functional.all_reduce"))
        return gm

    @spmd.compile(None, count, spmd.DataParallel("replicate"), backend="eager")
    def step(x):
        total = x * 3
        dist.all_reduce(total, dist.ReduceOp.MAX)
        first, second = (funcol.all_reduce(x, "sum", dist.group.WORLD) for _ in range(2))
        return first + second, total

    x = torch.full((2,), dist.get_rank() + 1.0)
    assert_same(list(step(x)), [torch.full((2,), 6.0), torch.full((2,), 6.0)])
    assert counts == [2]


def test_two_identical_all_reduces_become_one(ranks):
    ranks(2).run(_own_collectives)


def _reductions_per_call(mode):
    counts = []

    def count(gm):
        counts.append(sum(n.meta.get("purpose") == "gradient" for n in gm.graph.nodes))
        return gm

    passes = ["selective_gather"] if mode == "fully_shard" else None

    @spmd.compile(None, count, MODES[mode](), backend="eager", passes=passes)
    def step(model, opt, x, y, update):
        F.mse_loss(model(x), y).backward()
        if update:
            opt.step()
            opt.zero_grad()

    model, opt = with_sgd(momentum=0)
    for call in range(3):
        step(model, opt, *regression(call, dist.get_rank()), call == 2)
    assert counts[:2] == [0, 0] and counts[2] > 0
    step(model, opt, *regression(3, dist.get_rank()), False)
    opt.step()
    weights = [None, None]
    dist.all_gather_object(weights, snapshot(model))
    assert_same(*weights)


@pytest.mark.parametrize("mode", MODES)
def test_accumulating_calls_reduce_nothing(ranks, mode):
    ranks(2).run(_reductions_per_call, mode)


def _differing(mode, weight, learning_rate, message):
    rank, _ = rank_and_size()

    @spmd.compile(parallel_mode=MODES[mode](), backend="eager")
    def step(model, opt, x, y, weight):
        return train(model, opt, x * weight, y)

    objects = with_sgd(momentum=0)
    step(*objects, *regression(0, rank), weight(0))
    objects[1].param_groups[0]["lr"] = learning_rate(rank)
    before = snapshot(objects)
    with pytest.raises(spmd.RankError, match=message):
        step(*objects, *regression(1, rank), weight(rank))
    assert_same(snapshot(objects), before)


@pytest.mark.parametrize("weight", [float, int, torch.tensor])
def test_the_default_mode_refuses_numbers_that_differ_between_ranks(ranks, weight):
    ranks(2).run(_differing, "default", weight, lambda rank: 0.1, "other values on rank 1")


def test_learning_rates_that_differ_between_ranks_are_refused(ranks):
    ranks(2).run(_differing, "shard_update", float, lambda rank: 0.1 + rank, r"\['lr'\] = 1.1")


def _ragged_mean():
    step = spmd.compile(backend="eager")(lambda model, x: model(x).mean())
    with pytest.raises(spmd.PartitionError, match=r"\[2, 4, 6\] on rank 1(.|\n)*Pad to one length"):
        step(mlp(), torch.ones(2, 3 + dist.get_rank(), 6, dtype=torch.float64))


def test_a_mean_over_a_ragged_dimension_is_refused(ranks):
    ranks(2).run(_ragged_mean)


@torch.library.custom_op("spmd_tests::standin", mutates_args=())
def standin(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("the transform swaps this op")


@torch.library.custom_op("spmd_tests::standin_backward", mutates_args=())
def standin_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("the transform swaps this op")


standin.register_fake(torch.empty_like)
standin_backward.register_fake(lambda grad, x: torch.empty_like(x))
standin.register_autograd(
    lambda ctx, grad: standin_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.detach().numpy().sum() > 0 else x * x


class Standin(nn.Module):
    def forward(self, x):
        return standin(x)


class SwapBranching(spmd.Override):
    def __init__(self):
        self.names = []

    def replacement(self, fqn, orig_submodule):
        self.names.append(fqn)
        return Standin() if isinstance(orig_submodule, Branching) else orig_submodule

    def transform(self, gm, flat_state):
        def backward(grad, x):
            return grad * (x.cos() if x.sum().item() > 0 else 2 * x)

        def forward(x):
            return Branching()(x)

        ops = torch.ops.spmd_tests
        real = {ops.standin.default: forward, ops.standin_backward.default: backward}
        for node in gm.graph.nodes:
            node.target = real.get(node.target, node.target)
        return gm


def _overridden(backend):
    def build():
        model = mlp()
        model[1] = nn.Sequential(Branching())
        return with_sgd(model)

    mode, override = spmd.DataParallel("replicate"), SwapBranching()
    with pytest.raises(spmd.TraceError):
        check(build=build, mode=mode)
    model, _ = check(build=build, mode=mode, backend=backend, module_override=[override])
    assert type(model[1][0]) is Branching
    assert override.names[:4] == ["0", "1", "2", "1.0"]


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_an_override_swaps_a_submodule_that_cannot_be_traced(ranks, backend):
    ranks(2).run(_overridden, backend)


def test_an_override_may_add_state():
    calls = torch.zeros(())

    class CountCalls(spmd.Override):
        def replacement(self, fqn, orig_submodule):
            return orig_submodule

        def transform(self, gm, flat_state):
            with gm.graph.inserting_before(next(iter(gm.graph.nodes))):
                counter = gm.graph.placeholder("calls")
            with gm.graph.inserting_before(spmd.fx.get_output_node(gm.graph)):
                gm.graph.call_function(torch.ops.aten.add_.Tensor, (counter, 1))
            flat_state.insert(0, calls)
            return gm

    check(module_override=[CountCalls()])
    assert calls == 5


def test_a_failed_transformation_leaves_the_step_usable():
    results = [None]
    step = spmd.compile(None, lambda gm: results.pop() if results else gm, backend="eager")(train)
    ours = with_sgd()
    theirs = copy.deepcopy(ours)
    with pytest.raises(TypeError, match="gm_transformation"):
        step(*ours, *regression(0, 0))
    assert_same(step(*ours, *regression(0, 0)), train(*theirs, *regression(0, 0)).detach())


def test_train_and_eval_each_keep_their_program():
    backend = Counting()
    build = lambda: with_sgd(nn.Sequential(nn.BatchNorm1d(6).double(), mlp()), momentum=0)  # noqa: E731
    check(build=build, between=lambda call, model, opt: model.train(call % 2 == 1), backend=backend)
    assert backend.count == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "triton"}, ValueError, "backend"),
        ({"parallel_mode": spmd.DataParallel}, TypeError, "parallel_mode"),
        ({"parallel_mode": "fully_shard"}, TypeError, "parallel_mode"),
        ({"module_override": SwapBranching()}, TypeError, "list of spmd.Override"),
        ({"module_override": spmd.DataParallel()}, TypeError, "parallel_mode="),
        ({"module_override": nn.Linear(1, 1)}, TypeError, "takes the train step"),
        ({"gm_transformation": 3}, TypeError, "gm_transformation"),
        ({"batch_dims": {"x": "0"}}, TypeError, "batch_dims"),
        ({"batch_dims": {"z": 0}}, ValueError, "model, opt, x, y"),
        ({"recompile_limit": 0}, ValueError, "at least 1"),
    ],
)
def test_wrong_arguments_fail_where_they_are_given(options, error, message):
    with pytest.raises(error, match=message):
        spmd.compile(**options)(train)
