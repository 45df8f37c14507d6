"""Passes, schedules and memory budgets under a pipeline."""

import gc
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd
from benchmarks.memory import unrecorded_collectives
from spmd import DataParallel, Hybrid, PipelineParallel, TensorParallel
from spmd._torch.tensors import recording
from tests import oracle, zoo
from tests.passes.test_optional import Net
from tests.pipelining.models import Tied, tokens, train

CPU = torch.device("cpu")


def build(width=32):
    return oracle.with_sgd(Net(width, depth=6), lr=0.01)


def ops(step, op):
    program, _ = step._spmd_step.latest
    return sum(n.target is op for p in program.staged.loop.pieces for n in p.gm.graph.nodes)


@unrecorded_collectives()
def run(mode, budget, rows=1024, backend="eager"):
    """The measured and the predicted peak, and how many `tanh`s a microbatch takes."""
    gc.collect()
    with recording(CPU) as changes:
        objects = build()
    level, peaks = sum(changes), []
    step = spmd.compile(parallel_mode=mode, backend=backend, memory_budget=budget)(oracle.train)
    for call in range(3):
        with recording(CPU) as changes:
            step(*objects, *oracle.regression(call, mode.data_rank, rows))
        peaks.append(max(itertools.accumulate(changes, initial=level)))
        level += sum(changes)
    memory = vars(step)[spmd.COMPILED_OBJECT_KEY].gm.meta.get("memory")
    return max(peaks), memory and memory.peak, ops(step, torch.ops.aten.tanh.default)


def smallest(mode, **options):
    with pytest.raises(spmd.SpmdError, match="does not fit") as caught:
        run(mode, 1000, **options)
    return int(re.search(r"memory_budget=(\d+)", str(caught.value))[1])


def on_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_a_tight_budget_is_kept_by_recomputing_and_matches_one_device(ranks, schedule):
    def job():
        mode = PipelineParallel(microbatches=4, schedule=schedule)
        free, _, plain = run(mode, None)
        free, least = max(on_all(free)), smallest(mode)
        assert least < 0.8 * free
        added = []
        for budget in (least, 2 * free):
            peak, predicted, count = run(mode, budget)
            assert peak <= budget
            assert 0.99 * peak < predicted < 1.25 * peak  # totals count from their first piece on
            added.append(sum(on_all(count - plain)))
        assert added[0] > added[1] == 0
        batch = lambda call, rank: oracle.regression(call, rank, 1024)  # noqa: E731
        oracle.check(oracle.train, build, batch, mode=mode, calls=2, memory_budget=least)

    ranks(2).run(job)


def test_a_budget_is_kept_under_inductor(ranks):
    def job():
        mode = PipelineParallel(microbatches=4, schedule="gpipe")
        free, _, plain = run(mode, None)
        budget = int(0.7 * max(on_all(free)))
        peak, _, count = run(mode, budget, backend="inductor")
        assert peak <= budget and sum(on_all(count - plain)) > 0

    ranks(2).run(job)


def test_a_budget_is_kept_in_a_hybrid_whose_pipelines_have_other_rows(ranks):
    def job():
        mode = Hybrid(DataParallel("fully_shard"), PipelineParallel(size=2, microbatches=4))
        rows = 1024 - mode.data_rank  # so one has two sizes of microbatch
        least = smallest(mode, rows=rows)
        assert run(mode, least, rows)[0] <= least < 0.9 * max(on_all(run(mode, None, rows)[0]))
        batch = lambda call, rank: oracle.regression(call, rank, 1024 - rank)  # noqa: E731
        for budget in (least, "1GiB"):
            oracle.check(oracle.train, build, batch, mode=mode, calls=3, memory_budget=budget)

    ranks(4).run(job)


def test_a_transformer_recomputes_under_tensor_parallelism(ranks):
    def job():
        oracle.check(
            zoo.train_step,
            lambda: oracle.with_sgd(zoo.build("Llama"), momentum=0),
            lambda call, rank: (zoo.batch("Llama", call),),
            mode=Hybrid(TensorParallel(size=2), PipelineParallel(schedule="zero_bubble")),
            calls=2,
            tol=zoo.ZOO["Llama"].tolerance,
            passes=["recompute_activations", "overlap_collectives"],
        )

    ranks(4).run(job)


def test_rewrites_that_span_both_passes_are_right_when_a_stage_is_split(ranks):
    def network():
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GELU("tanh")) for _ in range(4)]
        return oracle.with_sgd(nn.Sequential(*blocks), momentum=0)

    def batch(call, rank):
        return torch.randn(2, 4, 32, 16, 16, generator=torch.Generator().manual_seed(call)).unbind()

    def job():
        with mock.patch("spmd.backends.fuses", lambda backend: True):  # which turns them all on
            mode = PipelineParallel(microbatches=2, schedule="zero_bubble")
            oracle.check(oracle.train, network, batch, mode=mode, calls=2, tol=1e-5)

    ranks(2).run(job)


def test_a_plan_keeps_every_stage_within_the_budget():
    def peaks(budget):
        mode = PipelineParallel(microbatches=4, schedule="gpipe")
        step = spmd.compile(parallel_mode=mode, backend="eager", memory_budget=budget)(oracle.train)
        arguments = *build(), *oracle.regression(0, 0, 1024)
        report = spmd.plan(step, arguments, world_size=2, hardware="h100").to_json()
        assert report["recomputes"] == bool(budget)
        return [stage["peak_bytes"] for stage in report["stages"]]

    budget = int(0.8 * min(peaks(None)))
    assert max(peaks(budget)) <= budget


def test_a_users_pass_and_a_schedule_run_on_each_stage(ranks, tmp_path):
    def job():
        calls, phases = [], set()

        def noting(phase):
            def note(value):
                calls.append(phase)
                return value

            return note

        def watch(gm, context):
            assert all(context.profile[node].memory_peak >= 0 for node in gm.graph.nodes)
            for op in (torch.ops.aten.tanh.default, torch.ops.aten.tanh_backward.default):
                for node in gm.graph.find_nodes(op="call_function", target=op):
                    spmd.fx.add_postprocess(gm.graph, node, noting(node.meta["origin"].phase))

        def between(call, *objects):
            if calls:
                phases.add((call, calls.count("forward"), calls.count("backward")))
            calls.clear()

        built_in = ["recompute_activations", "free_activations", "offload_optimizer_state"]
        oracle.check(
            train,
            lambda: oracle.with_sgd(Tied()),
            tokens,
            mode=PipelineParallel(
                microbatches=3, split_spec={"blocks.2": spmd.pipelining.SplitPoint.BEGINNING}
            ),
            calls=4,
            between=between,
            passes=["offload_optimizer_state"],
            schedule=[(2, [watch]), (3, built_in)],
            offload_folder=tmp_path,
        )
        assert phases == {(2, 2 * 3, 2 * 3)}  # two blocks, three microbatches

    ranks(2).run(job)


def test_a_pass_that_fails_on_one_stage_raises_on_all_and_the_step_goes_on(ranks):
    def fails(gm, context):
        assert context.profile and not dist.get_rank()

    def job():
        objects = oracle.with_sgd(Tied(2), momentum=0)
        options = {"backend": "eager", "schedule": [(1, [fails])]}
        step = spmd.compile(parallel_mode=PipelineParallel(), **options)(train)
        step(*objects, *tokens(0))
        with pytest.raises(spmd.SpmdError, match="The pass fails failed"):
            step(*objects, *tokens(1))
        assert step(*objects, *tokens(1)).isfinite()

    ranks(2).run(job)
