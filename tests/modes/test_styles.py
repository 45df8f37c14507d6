"""Every style of DataParallel, and the hybrid, equals DDP."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import spmd
from tests.modes.watch import watched
from tests.oracle import assert_same, check, mlp, randn, regression, snapshot, train, with_sgd

OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam", "LBFGS")
)
STYLES = ["replicate", "shard_update", "fully_shard"]


def hybrid():
    return spmd.Hybrid(spmd.DataParallel("replicate"), spmd.DataParallel("fully_shard", size=2))


class Odd(nn.Module):
    """Sizes that no world divides, a parameter smaller than the world, and a scalar."""

    def __init__(self, matrices_only=False):
        super().__init__()
        self.weight, self.row = nn.Parameter(randn(1, 5, 6)), nn.Parameter(randn(2, 1, 5))
        self.bias = nn.Parameter(randn(3, 3), requires_grad=not matrices_only)
        self.gain = nn.Parameter(randn(4), requires_grad=not matrices_only)

    def forward(self, x):
        return F.linear(F.linear(x, self.weight).tanh(), self.row) * self.gain + self.bias


def with_optimizer(name):
    model = Odd(matrices_only=name == "Muon")
    options = {"SGD": {"momentum": 0.9, "nesterov": True}, "Adam": {"amsgrad": True}}.get(name, {})
    if name != "Rprop":
        options["weight_decay"] = 0.1
    trained = [p for p in model.parameters() if p.requires_grad]
    return model, getattr(torch.optim, name)(trained, lr=0.05, **options)


def like_real_ddp(mode, name):
    ours, (model, opt) = with_optimizer(name), with_optimizer(name)
    compiled = spmd.compile(parallel_mode=mode, backend="eager")(train)
    ddp = nn.parallel.DistributedDataParallel(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "spmd")
        for call in range(5):
            batch = regression(call, dist.get_rank(), rows=2 + dist.get_rank())
            assert_same(snapshot(compiled(*ours, *batch)), snapshot(train(ddp, opt, *batch)))
    assert_same(snapshot(ours), snapshot((model, opt)), path=repr(mode))


@pytest.mark.rotate("style", keep=2)
@pytest.mark.parametrize("style", ["replicate", "fully_shard", "shard_update", "hybrid"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_matches_ddp(ranks, name, style):
    if style == "hybrid":
        ranks(4).run(lambda: like_real_ddp(hybrid(), name))
    else:
        ranks(2).run(lambda: like_real_ddp(spmd.DataParallel(style), name))


@pytest.mark.parametrize("style", STYLES[1:])
def test_ranks_with_empty_shards_keep_in_step(ranks, style):
    def step(model, opt, x, y):
        F.mse_loss(model(x), y).backward()
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1, p) for p in (1, 2, "inf")]
        opt.step()
        opt.zero_grad()
        return norms

    def run():
        mode = spmd.DataParallel(style)
        model, opt = check(step, lambda: with_optimizer("Adafactor"), mode=mode, calls=2)
        model, opt = check(step, lambda: with_optimizer("AdamW"), mode=mode, calls=2)
        assert isinstance(model.weight, DTensor) == (style == "fully_shard")
        return [len(opt.state[p]["exp_avg"].to_local()) for p in (model.weight, model.bias)]

    assert ranks(4).run(run) == [[2, 1], [2, 1], [1, 1], [0, 0]]


def test_each_style_communicates_no_more_than_it_must(ranks):
    def run():
        modes = [watched(spmd.DataParallel(style)) for style in STYLES]
        for mode in modes:
            check(mode=mode, calls=1)
        return [dict(mode.collectives[0]) for mode in modes]

    scattered = {("reduce_scatter", "gradient"): 4, ("all_reduce", "activation"): 1}
    assert ranks(2).run(run)[0] == [
        {("all_reduce", "gradient"): 4},
        {**scattered, ("all_gather", "update"): 4},
        {**scattered, ("all_gather", "parameter"): 4},
    ]


def test_gradients_may_outlive_the_step(ranks):
    def accumulate(model, opt, x, y, update):
        F.mse_loss(model(x), y).backward()
        if update:
            opt.step()
            opt.zero_grad(set_to_none=False)

    def batch(call, rank):
        return *regression(call, rank), call % 2 == 1

    def run():
        joined = spmd.DTensorExpandMode(parallel_style="shard_update")
        for mode in (*map(spmd.DataParallel, STYLES[1:]), joined):
            passes = ["selective_gather"] if "fully_shard" in repr(mode) else None
            check(accumulate, batch=batch, mode=watched(mode), calls=6, passes=passes)
            assert mode.collectives[0].keys() <= {("all_gather", "parameter")}
            assert len(mode.collectives) <= 5

    ranks(2).run(run)


def test_parameters_are_cast_before_they_are_gathered_and_reduced_in_reduce_dtype(ranks):
    def step(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            model(x).float().sum().backward()
        return [p.grad for p in model.parameters()]

    def dtypes(mode, kind):
        return {val.dtype for op, val in mode.graphs[0] if kind in str(op)}

    def run():
        mode = watched(spmd.DataParallel("fully_shard"))
        batch = lambda call, rank: (randn(rank, 4, 6).float(),)  # noqa: E731
        check(step, lambda: (mlp().float(),), batch, mode=mode, calls=1, tol=1e-6)
        gathers = [val.dtype for op, val in mode.graphs[0] if "all_gather" in str(op)]
        assert gathers == [torch.bfloat16] * 3  # no gradient depends on the last bias
        mode = watched(spmd.DataParallel("replicate", reduce_dtype=torch.float32))
        check(step, lambda: (mlp().bfloat16(),), batch, mode=mode, calls=1, tol=1e-2)
        assert dtypes(mode, "all_reduce") == {torch.float32}

    ranks(2).run(run)


def test_storing_what_differs_between_ranks_in_a_parameter_is_refused(ranks):
    mask = (randn(0, 7, 6) > 0).double()

    def editing(edit):
        def step(model, opt, x, y):
            loss = train(model, opt, x, y)
            with torch.no_grad():
                edit(model[0].weight, x)
            return loss

        return step

    def run():
        for style in ("replicate", "fully_shard"):
            mode = spmd.DataParallel(style)
            check(editing(lambda w, x: w.mul_(mask)), mode=mode, calls=2)
            for cause, edit in {
                "batch": lambda w, x: w.add_(x.mean(0)),
                "random": lambda w, x: w.add_(torch.randn_like(w)),
            }.items():
                compiled = spmd.compile(parallel_mode=mode, backend="eager")(editing(edit))
                with pytest.raises(
                    spmd.PartitionError, match=rf"(?s)0.weight.*{cause}.*in <lambda>"
                ):
                    compiled(*with_sgd(), *regression(0, 0))

    ranks(2).run(run)
