"""`ExpertParallel`, and routing under the other modes, equal one device."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmd
from spmd import ExpertParallel, Hybrid, PipelineParallel
from spmd.backends import eager
from spmd.backends.inductor import _compile
from spmd.backends.routed import outline_routed
from spmd.ir import collectives, routing
from spmd.passes.context import Context
from tests import oracle
from tests.modes import mixtures
from tests.modes.mixtures import by_hand, in_turn, tokens
from tests.oracle import assert_same, snapshot

STYLES = [{}, {"style": "add"}, {"style": "inverse", "count": 2}]


class Graphs(list):
    """Keeps the nodes of each graph. It runs them eagerly, in the calls that Inductor would get."""

    def __call__(self, gm, inputs):
        self.append(list(gm.graph.nodes))
        self.units = outline_routed(gm)
        return eager(gm, inputs)

    def __bool__(self):
        return True


def check(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # such as that of an op that gathers
        return oracle.check(*args, **options)


def plain_sgd(model):
    return oracle.with_sgd(model, momentum=0)  # it has no state to create, and so one program


def _published(name, optimizer, style, masked=False):
    model, opt = check(
        mixtures.train,
        in_turn(name, optimizer),
        lambda call, rank: tokens(call, rank, masked=masked),
        mode=ExpertParallel(parallel_style=style),
        tol=mixtures.TOLERANCE,
        backend=(graphs := Graphs()),
    )
    experts = {name: p for name, p in model.named_parameters() if ".experts." in name}
    held = [t for p in experts.values() for t in (p, *opt.state[p].values()) if t.ndim]
    moved = {owner for n in graphs[-1] for owner in n.meta.get("owners", [n.meta.get("owner")])}
    assert graphs.units and not any(".experts." in (owner or "") for owner in moved)
    return sum(t.to_local().untyped_storage().nbytes() for t in held) / sum(t.nbytes for t in held)


@pytest.mark.parametrize(
    ("name", "optimizer", "style", "masked"),
    [
        ("gpt_oss", mixtures.with_adamw, "shard_update", False),
        ("deepseek_v3", plain_sgd, "fully_shard", False),
        ("qwen3_moe", plain_sgd, "replicate", True),
    ],
)
def test_published_mixtures_train_as_on_one_device(ranks, name, optimizer, style, masked):
    shares = ranks(2).run(_published, name, optimizer, style, masked)
    assert shares == pytest.approx([0.6, 0.4] if name == "qwen3_moe" else [0.5, 0.5], abs=0.01)


def test_a_rank_may_have_no_rows_no_tokens_or_no_experts(ranks):
    def build():
        model = by_hand(*STYLES)
        model[0].router.bias.data[:2] += 100  # the first rank's experts get all the tokens
        return plain_sgd(model)

    def batch(call, rank):
        return oracle.regression(call, rank, rows=[3, 0, 1][rank])

    def job():
        model, _ = check(build=build, batch=batch, mode=ExpertParallel(), calls=3)
        return len(model[2].up.to_local())

    assert ranks(3).run(job) == [1, 1, 0]


def test_accumulation_and_checkpointing_exchange_counts_once_for_each_forward_pass(ranks):
    def step(model, opt, x, y):
        for rows in (slice(0, 2), slice(2, 4)):
            out = checkpoint(model, x[:, rows].flatten(0, 1), use_reentrant=False)
            (out - y[:, rows].flatten(0, 1)).square().mean().backward()
        opt.step()
        opt.zero_grad()

    def batch(call, rank):
        return [each.unflatten(0, (2, 4)) for each in oracle.regression(call, rank, rows=8)]

    def job():
        mode, graphs = ExpertParallel(parallel_style="fully_shard"), Graphs()
        check(step, lambda: plain_sgd(by_hand()), batch, mode=mode, calls=2, backend=graphs)
        syncs = [n for n in graphs[-1] if n.target is collectives.exchange_counts]
        assert [node.meta["origin"].phase for node in syncs] == ["forward"] * 2

    ranks(2).run(job)


def test_the_shared_expert_runs_while_tokens_travel_and_one_kernel_takes_all_that_arrive(ranks):
    def job():
        g, counts = Graphs(), set()

        def backend(gm, inputs):
            """Inductor compiles only the first run of ops on the rows, to be quick."""
            run, unit = g(gm, inputs), g.units[0]
            kernel = _compile(unit.gm, unit.inputs, unit.label)
            unit.kernel = lambda args: counts.add(args[0]) or kernel(args)
            return run

        check(build=lambda: plain_sgd(by_hand()), mode=ExpertParallel(), backend=backend)
        assert len(counts) > 1
        beside = {}
        for start in (n for n in g[-1] if n.target in collectives.READ_IN_FLIGHT):
            (wait,) = (user for user in start.users if user.target is collectives.wait)
            origins = (n.meta["origin"] for n in g[-1] if start < n < wait and "mm" in n.name)
            beside.setdefault(start.meta["origin"].phase, set()).update(o.module for o in origins)
        assert "model.0.shared" in beside["forward"] & beside["backward"]

    ranks(2).run(job)


def test_other_modes_route_their_own_tokens(ranks):
    def job():
        build = lambda: plain_sgd(by_hand(*STYLES))  # noqa: E731
        for mode in (spmd.DTensorExpandMode(), PipelineParallel(microbatches=2)):
            check(build=build, mode=mode, calls=2, backend=(graphs := Graphs()))
            routes = [n for nodes in graphs for n in nodes if n.target is routing.route]
            rows = {len(node.args[0].meta["val"]) for node in routes}
            assert rows == {4 if isinstance(mode, PipelineParallel) else 8}

    ranks(2).run(job)


def test_a_pipeline_refuses_a_balancing_loss_by_name(ranks):
    def job():
        step = spmd.compile(parallel_mode=PipelineParallel(microbatches=2), backend="eager")
        with pytest.raises(spmd.PartitionError, match="has a balancing loss"):
            model = mixtures.published("mixtral", num_hidden_layers=2)
            step(mixtures.train)(*plain_sgd(model), *tokens(0, 0))

    ranks(2).run(job)


def test_a_model_with_no_routing_is_refused_and_runs_under_other_modes():
    def mixing():
        return plain_sgd(by_hand({"between": lambda rows: rows - rows.mean(0)}))

    step = spmd.compile(parallel_mode=ExpertParallel(), backend="eager")(oracle.train)
    for build, words in ((oracle.with_sgd, "sorted by expert"), (mixing, "mean.* each token")):
        with pytest.raises(spmd.PartitionError, match=f"(?s)found no experts.*{words}"):
            step(*build(), *oracle.regression(0, 0))
    check(build=mixing, calls=2)
    with pytest.raises(ValueError, match="one ExpertParallel, not 2"):
        Hybrid(ExpertParallel(2), ExpertParallel())


@torch.library.custom_op("expert_tests::tripwire", mutates_args=())
def tripwire(x: torch.Tensor, when: torch.Tensor, now: int) -> torch.Tensor:
    """Fails on the last rank, as running out of memory might. Its gradient is at `-now`."""
    if when == now and dist.get_rank() == dist.get_world_size() - 1:
        raise MemoryError("tripped")
    return x.clone()


def _keep(ctx, inputs, output):
    ctx.when, ctx.now = inputs[1:]


tripwire.register_fake(lambda x, when, now: torch.empty_like(x))
tripwire.register_autograd(
    lambda ctx, grad: (tripwire(grad, ctx.when, -ctx.now), None, None), setup_context=_keep
)
spmd.register_rule(tripwire, "...,->...")


def _fail_everywhere(mode):
    """Before a routing's counts are known, and while its rows are away, in both passes."""

    def build():
        model = by_hand({}, {})
        when = model.when = torch.tensor(0)
        model[1].register_forward_pre_hook(lambda _, args: tripwire(args[0], when, 1))
        model[1].between = lambda rows: tripwire(rows, when, 2)
        model[0].between = lambda rows: tripwire(rows, when, 3)
        return plain_sgd(model)

    def held(model):
        own = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
        return [p.detach().clone() for p in own if not p.is_meta]

    def batch(call, rank):
        return oracle.regression(call, rank, rows=4 + 3 * rank)

    (model, opt), plain = build(), build()
    step = spmd.compile(parallel_mode=mode, backend="eager")(oracle.train)
    for call, when in enumerate([0, 1, -1, 2, -2, 3, -3]):
        if when and not ("Pipeline" in repr(mode) and abs(when) == 3):  # another stage's
            model.when.fill_(when)
            before = held(model)
            with pytest.raises((MemoryError, spmd.RankError), match="tripped"):
                step(model, opt, *batch(call, mode.data_rank))
            assert_same(held(model), before, 0)
            model.when.zero_()
        expected = oracle.train(*plain, *oracle.joined([batch(call, r) for r in range(2)]))
        assert_same(step(model, opt, *batch(call, mode.data_rank)).detach(), expected.detach())


def test_a_rank_that_fails_leaves_none_waiting(ranks):
    ranks(2).run(lambda: _fail_everywhere(ExpertParallel()), deadline=60)


def test_with_the_other_modes(ranks):
    def job():
        split = {"1": spmd.pipelining.SplitPoint.BEGINNING}
        _fail_everywhere(Hybrid(PipelineParallel(2, split_spec=split), ExpertParallel()))
        build = lambda: plain_sgd(by_hand({"count": 4}))  # noqa: E731
        plan = {"*.router": "replicate"}  # the ranks do not divide the last layer's features
        mode = Hybrid(ExpertParallel(), spmd.TensorParallel(2, plan=plan))
        model, _ = check(build=build, mode=mode, calls=2)
        assert model[0].up.to_local().shape == (2, 6, 2)
        mode = Hybrid(spmd.DTensorExpandMode(parallel_style="fully_shard"), ExpertParallel(2))
        model, _ = check(build=build, mode=mode, calls=2)
        assert model[0].up.to_local().shape == (1, 6, 4)

    ranks(4).run(job, deadline=120)


def test_ranks_with_uneven_shares_of_the_experts_make_the_same_buckets(ranks):
    def step(*args):
        oracle.train(*args)  # the loss is each data-parallel group's own

    def job():
        mode = Hybrid(spmd.DataParallel("fully_shard"), ExpertParallel(2))
        small = functools.partial(Context, bucket_bytes=1, gather_bytes=600)
        with mock.patch("spmd.runtime.compiler.Context", small):
            check(step, lambda: plain_sgd(by_hand({"count": 3}, {"count": 5})), mode=mode, calls=2)

    ranks(4).run(job)


def test_a_checkpoint_passes_to_another_mode_and_back(ranks, tmp_path):
    def job():
        plain, state = oracle.with_sgd(by_hand()), None
        for call, mode in enumerate([ExpertParallel(), spmd.DTensorExpandMode(), ExpertParallel()]):
            with torch.device("meta" if state else "cpu"):
                model, opt = oracle.with_sgd(by_hand())
            if state:
                spmd.load(state, {"model": model, "opt": opt})
            step = spmd.compile(parallel_mode=mode, backend="eager")(oracle.train)
            step(model, opt, *oracle.regression(call, mode.data_rank))
            oracle.train(*plain, *oracle.joined([oracle.regression(call, r) for r in range(2)]))
            assert_same(snapshot([model, opt]), snapshot(plain))
            spmd.save(state := tmp_path / str(call), {"model": model, "opt": opt})

    ranks(2).run(job)


def test_dropout_within_the_experts_is_drawn_for_the_rows_that_arrive(ranks):
    def job():
        model, opt = plain_sgd(by_hand({"between": nn.Dropout(0.5)}))
        step = spmd.compile(parallel_mode=ExpertParallel(), backend="eager")(oracle.train)
        opt.param_groups[0]["lr"] = 0.0
        x, y = oracle.regression(0, dist.get_rank(), rows=5)
        assert len({step(model, opt, x, y).item() for _ in range(3)}) == 3

    ranks(2).run(job)


def test_the_order_as_an_index_of_columns_is_not_taken_for_a_dispatch():
    class Crossed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(oracle.randn(0, 3, 6, 6))

        def forward(self, x):
            experts, order = x[:, :3].argmax(1).sort(stable=True)
            ends = experts.float().histc(3, 0, 3).cumsum(0, dtype=torch.int32)
            rows = torch.ops.transformers.grouped_mm_fallback(x[:, order], self.weight, ends)
            return rows[order.argsort()][:, :3]

    batch = functools.partial(oracle.regression, rows=6)
    check(build=lambda: plain_sgd(Crossed()), batch=batch, calls=2)


def test_torchs_own_grouped_product_is_routed_in_float32():
    class TopOne(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.weight = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8))

        def forward(self, x):
            gate, ids = self.router(x).softmax(-1).max(-1)
            order, ends = ids.argsort(), ids.float().histc(4, 0, 4).cumsum(0).int()
            out = torch.zeros_like(x)
            out[order] = nn.functional.grouped_mm(x[order], self.weight, offs=ends)
            return out * gate[:, None]

    def build():
        torch.manual_seed(0)
        return plain_sgd(TopOne())

    def batch(call, rank):
        return [oracle.randn(call, 6, 8, dtype=torch.float32)] * 2

    check(build=build, batch=batch, mode=ExpertParallel(), calls=2, tol=1e-5)
