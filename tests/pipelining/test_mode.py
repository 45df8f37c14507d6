"""`PipelineParallel` equals one device on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import spmd
from spmd import PipelineParallel
from spmd.pipelining import SplitPoint
from tests import oracle, zoo
from tests.oracle import assert_same, check, randn, snapshot
from tests.pipelining.models import ROW_WISE, Tied, Wired, tokens, train, wirings

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]


def sgd(model):
    return oracle.with_sgd(model, momentum=0)


def adamw(model):
    return oracle.with_adamw(model, eps=1e-4)  # so that float32's noise in a gradient stays small


def held(model):
    return {name for name, tensor in model.state_dict().items() if not tensor.is_meta}


def matches_one_device(name, optimizer, mode, build=zoo.build, length=lambda call: 7):
    def batch(call, rank):
        return (zoo.batch(name, 10 * call + rank, length(call)),)

    tol = zoo.ZOO[name].tolerance
    model, _ = check(zoo.train_step, lambda: optimizer(build(name)), batch, mode=mode, tol=tol)
    assert set() < held(model) < set(model.state_dict())
    assert model.device == mode.device  # or eval() fails on a pretrained model


@pytest.mark.parametrize(
    ("name", "optimizer", "microbatches"),
    [("GPT-2", sgd, 3), ("Llama", sgd, 3), ("BERT", adamw, 3), ("T5", sgd, 3), ("ViT", sgd, 2)],
)
def test_unmodified_models_match_one_device(ranks, name, optimizer, microbatches):
    ranks(2).run(
        lambda: matches_one_device(name, optimizer, PipelineParallel(microbatches=microbatches))
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_on_four_ranks(ranks, schedule):
    def job():
        mode = PipelineParallel(microbatches=3 if schedule == "1f1b" else 9, schedule=schedule)
        batch = lambda call, rank: tokens(call, rows=9)  # noqa: E731
        check(train, lambda: sgd(Tied(blocks=8)), batch, mode=mode, calls=2)

    ranks(4).run(job)


@settings(max_examples=8)
@given(wirings(ROW_WISE), st.integers(1, 4), st.sampled_from(SCHEDULES), st.data())
def test_a_random_graph_cut_anywhere_matches_one_device(ranks, wiring, count, schedule, data):
    cut = data.draw(st.integers(0, len(wiring) - 1))
    wiring = [(*layer[:3], index == cut) for index, layer in enumerate(wiring)]

    def step(model, opt, x, ids):
        output = model(x, ids=ids)
        output["loss"].backward()
        opt.step()
        opt.zero_grad()
        return output

    def job():
        mode = PipelineParallel(microbatches=count, schedule=schedule)
        batch = lambda call, rank: (randn(call, 4, 5), torch.tensor([0, 3, 1, 3]).roll(call))  # noqa: E731
        check(step, lambda: sgd(Wired(wiring)), batch, mode=mode, calls=2)

    ranks(2).run(job)


def test_inductor_compiles_the_stages(ranks):
    def job():
        mode = PipelineParallel(microbatches=2)
        check(train, lambda: sgd(Tied(blocks=2)), tokens, mode=mode, calls=2, backend="inductor")

    ranks(2).run(job)


def test_gradients_accumulate_over_calls_with_changing_shapes(ranks):
    def step(model, opt, ids, labels, update):
        logits = model(ids)
        weight = torch.linspace(1, 2, 11, dtype=torch.float64)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), labels, weight)
        loss.backward()
        if update:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type=float("inf"))
            opt.step()
            opt.zero_grad()
        return loss, logits.argmax(-1), logits.max(), logits.norm(), logits.std()

    def batch(call, rank):
        return (*tokens(call, rows=3 if call == 2 else 4, length=3 + call), call % 2 == 1)

    ranks(2).run(
        lambda: check(step, lambda: sgd(Tied(2)), batch, mode=PipelineParallel(), calls=4) and None
    )


def test_a_step_that_mixes_rows_is_exact_as_one_batch_and_refused_in_several(ranks):
    def normalised():
        return sgd(nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)).double())

    def contrastive(model, opt, x, y):
        scores = model(x) @ model(x.flip(1)).T
        nn.functional.cross_entropy(scores, torch.arange(len(x))).backward()
        opt.step()
        opt.zero_grad()

    def by_halves(model, opt, x, y):
        for ours, theirs in zip(x.chunk(2), y.chunk(2), strict=True):
            nn.functional.mse_loss(model(ours), theirs).backward()
        opt.step()
        opt.zero_grad()

    def job():
        torch.manual_seed(0)
        for step, objects, name in [
            (oracle.train, normalised(), "batch_norm.* in model.1,"),
            (contrastive, sgd(oracle.mlp()), "aten.mm(?s:.*)in contrastive"),
            (by_halves, sgd(oracle.mlp()), "aten.slice(?s:.*)in by_halves"),
        ]:
            with pytest.warns(UserWarning, match=name):
                check(step, lambda: copy.deepcopy(objects), mode=PipelineParallel(), calls=2)  # noqa: B023
            with pytest.raises(spmd.PartitionError, match=name):
                check(step, lambda: objects, mode=PipelineParallel(microbatches=2))  # noqa: B023

    ranks(2).run(job)


def test_two_updates_in_one_step_and_the_users_own_collective(ranks):
    def twice(model, opt, x, y):
        losses = [oracle.train(model, opt, x, y).detach() for _ in range(2)]
        dist.all_reduce(losses[0], dist.ReduceOp.AVG)
        return losses

    mode = lambda: PipelineParallel(microbatches=1)  # noqa: E731
    ranks(2).run(lambda: check(twice, lambda: sgd(oracle.mlp()), mode=mode(), calls=2) and None)


def test_dropout_differs_between_stages_and_between_microbatches(ranks):
    class Noisy(nn.Linear):
        def forward(self, x):
            return torch.cat([x, nn.functional.dropout(self.bias.expand(len(x), -1)) != 0], 1)

    def job():
        model = nn.Sequential(Noisy(1, 64), Noisy(1, 64))
        mode = PipelineParallel(microbatches=2)
        step = spmd.compile(parallel_mode=mode, backend="eager")(lambda model, x: model(x))
        masks = step(model, torch.zeros(2, 0)).view(4, 64)
        assert len(masks.unique(dim=0)) == 4 and 0.3 < masks.mean() < 0.7
        return masks

    assert torch.equal(*ranks(2).run(job))


def test_each_rank_holds_its_stage_and_the_model_stays_usable(ranks):
    def job():
        rank, cut = dist.get_rank(), {"blocks.0": SplitPoint.END}
        mode = PipelineParallel(split_spec=cut)
        (model, opt), (plain, plain_opt) = adamw(Tied(3)), adamw(Tied(3))
        steps = [
            spmd.compile(parallel_mode=each, backend="eager")(train)
            for each in (
                mode,
                PipelineParallel(split_spec={"blocks.1": SplitPoint.END}),
                spmd.DataParallel("replicate"),
            )
        ]
        for call, step in enumerate(steps):
            assert_same(
                step(model, opt, *tokens(call)), train(plain, plain_opt, *tokens(call)).detach()
            )
            blocks = {name.split(".")[1] for name in held(model) if name.startswith("blocks")}
            assert (
                blocks
                == [[{"0"}, {"1", "2"}], [{"0", "1"}, {"2"}], [{"0", "1", "2"}] * 2][call][rank]
            )
            assert all(state["exp_avg"].is_meta == p.is_meta for p, state in opt.state.items())
            assert model.head.weight is model.embedding.weight
            with torch.no_grad():
                assert_same(model(*tokens(9)), plain(*tokens(9)))
            assert_same(snapshot(spmd.full_state_dict(model)), snapshot(plain.state_dict()))
            if call == 0:
                evaluate = spmd.compile(parallel_mode=PipelineParallel(), backend="eager")
                before = held(model)
                with torch.no_grad():
                    ids = tokens(9)[0]
                    assert_same(evaluate(lambda net, ids: net(ids))(model, ids), plain(ids))
                assert held(model) == before

    ranks(2).run(job)


@pytest.mark.parametrize(
    "options", [{"passes": ["offload_activations"]}, {"schedule": [(9, ["defer_updates"])]}]
)
def test_a_pass_that_cannot_work_is_refused_before_the_model_is_cut(ranks, options):
    def job():
        for mode in (
            PipelineParallel(),
            spmd.Hybrid(spmd.DataParallel(size=1), PipelineParallel()),
        ):
            model, opt = sgd(Tied(2))
            step = spmd.compile(parallel_mode=mode, backend="eager", **options)(train)
            with pytest.raises(spmd.SpmdError, match=r"(tions|dates) does not.*over 2 ranks"):
                step(model, opt, *tokens(0))
            assert_same(snapshot(model), snapshot(Tied(2)), 0)

    ranks(2).run(job)


def test_errors_reach_every_rank_and_change_nothing(ranks):
    def job():
        def run(*batch, **options):
            step = spmd.compile(parallel_mode=PipelineParallel(**options), backend="eager")(train)
            return step(*objects, *batch)

        objects = sgd(Tied(blocks=2))
        ids, labels = tokens(0)
        with pytest.raises(spmd.PartitionError, match="4 stages, but the model has 2 blocks"):
            run(ids, labels, schedule="interleaved")
        with pytest.raises(spmd.PartitionError, match="is 5, but ids has only 4 rows"):
            run(ids, labels, microbatches=5)
        with pytest.raises(spmd.PartitionError, match=r"names 'block.1'.*'blocks.1'"):
            run(ids, labels, split_spec={"block.1": SplitPoint.END})
        with pytest.raises(spmd.PartitionError, match=r"into 3 stages.*needs 2"):
            run(ids, labels, split_spec=dict.fromkeys(["blocks.0", "blocks.1"], SplitPoint.END))
        with pytest.raises(spmd.RankError, match="another batch on rank 1"):
            run(*tokens(dist.get_rank()))
        assert held(objects[0]) == set(objects[0].state_dict())

        step = spmd.compile(parallel_mode=PipelineParallel(), backend="eager")(train)
        plain = sgd(Tied(blocks=2))
        for stage, bad in enumerate(
            [
                (ids.index_fill(0, torch.tensor(2), 99), labels),
                (ids, labels.index_fill(0, torch.tensor(2), 99)),
            ]
        ):
            with pytest.raises(IndexError, match=f"forward pass of stage {stage}, microbatch 2"):
                step(*objects, *bad)
            assert_same(step(*objects, ids, labels), train(*plain, ids, labels).detach())

    ranks(2).run(job)


def test_a_failed_call_keeps_the_gradients_of_earlier_ones(ranks):
    def accumulate(model, opt, ids, labels):
        model(ids, labels).backward()

    def job():
        ours, plain = sgd(Tied(2)), sgd(Tied(2))
        step = spmd.compile(parallel_mode=PipelineParallel(), backend="eager")(accumulate)
        for call in range(3):
            ids, labels = tokens(call)
            with pytest.raises(IndexError):
                step(*ours, ids + 99, labels)
            step(*ours, ids, labels)
            accumulate(*plain, ids, labels)
        found, expected = ([p.grad for p in each[0].parameters()] for each in (ours, plain))
        assert_same(oracle.over_stages(snapshot(found)), snapshot(expected))

    ranks(2).run(job)


def test_an_exception_after_the_microbatches_reaches_every_rank(ranks):
    def then_evaluate(model, opt, ids, labels, other):
        train(model, opt, ids, labels)
        return model(ids, other)

    def job():
        mode, objects, (ids, labels) = PipelineParallel(microbatches=1), sgd(Tied(2)), tokens(0)
        step = spmd.compile(parallel_mode=mode, backend="eager")(then_evaluate)
        with pytest.raises(IndexError, match="out of bounds"):
            step(*objects, ids, labels, ids + 99)
        return step(*objects, ids, labels, ids + 0).item()

    assert len(set(ranks(2).run(job))) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"schedule": "1F1B"}, ValueError),
        ({"microbatches": 0}, ValueError),
        ({"microbatches": 2.0}, TypeError),
        ({"split_spec": {"blocks.1": "end"}}, TypeError),
    ],
)
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}`"):
        PipelineParallel(**options)


def test_one_rank_runs_the_plain_step():
    check(train, lambda: sgd(Tied(2)), tokens, mode=PipelineParallel(), calls=2)
