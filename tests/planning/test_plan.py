import gc
import itertools
import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import spmd
from benchmarks.memory import unrecorded_collectives
from spmd import state as sharded
from spmd._torch.tensors import recording
from spmd.planning.layouts import Layout
from tests import oracle
from tests.planning.models import Block, job, train, volume

WIDE = 1024  # a block of this width is large enough to stand for others
BLOCK = 8 * WIDE * WIDE * 4


def _plan(mode, values, ranks, step=train, exact=False, **options):
    step = spmd.compile(parallel_mode=mode, **options)(step)
    return spmd.plan(step, values, world_size=ranks, hardware="h100", exact=exact).to_json()


def _against_a_real_run(layout):
    rows, cpu = 64 * layout.group, torch.device("cpu")
    step = spmd.compile(parallel_mode=(mode := layout.mode()), backend="eager")(train)
    plan = spmd.plan(step, job(384, 2, rows, "meta"), world_size=dist.get_world_size()).to_json()
    with recording(cpu):
        model, opt, x = job(384, 2, rows, seed=mode.data_rank)
        step(model, opt, x)
        step(model, opt, x)
    gc.collect()
    with unrecorded_collectives(), recording(cpu) as changes:
        step(model, opt, x)
    if dist.get_rank() == 0:  # one rank may ask alone
        assert spmd.explain(step).to_json()["collectives"] == plan["collectives"] != []
    held = [*model.parameters(), *(state["momentum_buffer"] for state in opt.state.values())]
    stage = plan["stages"][dist.get_rank() // layout.tensor % layout.stages]
    assert stage["state_bytes"] == sum(sharded.local(t).nbytes for t in held if not t.is_meta)
    # What gloo's threads free goes unseen, so what stays between calls is counted as it goes.
    with recording(cpu) as freed:
        del step, model, opt, x, held
        gc.collect()
    peak = max(itertools.accumulate(changes, initial=-sum(freed)))
    assert stage["peak_bytes"] == pytest.approx(peak, rel=0.1), (stage["peak_bytes"], peak)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(2, 1, "replicate"),
        Layout(1, 2, "shard_update"),
        Layout(1, 1, "replicate", stages=2, microbatches=2),
        Layout(1, 2, "fully_shard", tensor=2),
    ],
    ids=["replicate", "shard_update", "pipeline", "fully_shard-tensor"],
)
def test_a_plan_matches_the_real_run(ranks, layout):
    ranks(layout.data * layout.group).run(_against_a_real_run, layout)


def test_zero_3_moves_what_its_closed_form_says():
    mode = spmd.DataParallel("fully_shard")
    plan = _plan(mode, job(WIDE, 100, device="meta"), 1024)
    assert plan["parameter_count"] * 4 == 100 * BLOCK
    assert plan["state_bytes"] == 2 * 100 * BLOCK // 1024
    assert volume(plan, "all_gather", "forward") == volume(plan, "reduce_scatter") == 100 * BLOCK
    # The last two blocks stay gathered, and the input needs no gradient from the first weight.
    assert volume(plan, "all_gather", "backward") == 98 * BLOCK - BLOCK // 2
    assert "step_seconds" in plan["predicted"] and "4 of the 100" in plan["notes"][0]


def test_megatron_moves_what_its_closed_form_says():
    plan = _plan(spmd.TensorParallel(), job(WIDE, 40, rows=32, device="meta"), 8)
    activation = 32 * WIDE * 4
    assert volume(plan, "all_reduce", "forward") == 40 * activation
    assert volume(plan, "all_reduce", "backward") == 39 * activation  # the input needs none
    assert plan["state_bytes"] == 2 * 40 * BLOCK // 8


@pytest.mark.parametrize(
    "layout",
    [Layout(2, 4, "fully_shard"), Layout(1, 2, "shard_update", stages=4, microbatches=4)],
    ids=["fully_shard", "pipeline"],
)
def test_a_few_blocks_stand_for_all(layout):
    values = job(WIDE, 9, rows=2048, device="meta", stem=True)
    few, whole = (_plan(layout.mode(), values, 8, exact=exact) for exact in (False, True))
    assert few["notes"] and not whole["notes"]
    assert sorted(few["parameters"], key=str) == sorted(whole["parameters"], key=str)
    for kind in ("all_gather", "reduce_scatter", "all_reduce", "send", "recv"):
        assert volume(few, kind) == volume(whole, kind)
    for ours, theirs in zip(few["stages"], whole["stages"], strict=True):
        assert ours["state_bytes"] == theirs["state_bytes"]
        assert ours["peak_bytes"] == pytest.approx(theirs["peak_bytes"], rel=0.1)
    assert few["step_seconds"] == pytest.approx(whole["step_seconds"], rel=0.05)


def test_a_step_that_counts_its_blocks_is_compiled_whole():
    def step(model, opt, x):
        for index in range(9):
            x = model.blocks[index](x)
        x.sum().backward()

    plan = _plan(spmd.DataParallel("shard_update"), job(WIDE, 9, device="meta"), 2, step)
    assert not plan["notes"] and plan["parameter_count"] * 4 == 9 * BLOCK


def test_blocks_that_are_treated_differently_are_compiled_whole():
    def step(model, opt, x):
        for index, block in enumerate(model.blocks):
            x = checkpoint(block, x, use_reentrant=False) if index % 2 else block(x)
        x.sum().backward()

    assert not _plan(spmd.DataParallel("shard_update"), job(WIDE, 9, device="meta"), 2, step)[
        "notes"
    ]


def test_a_shortened_model_is_put_back_even_after_an_error():
    model, opt, x = job(WIDE, 9, device="meta")
    opt.state.update({p: {"momentum_buffer": torch.empty_like(p)} for p in model.parameters()})

    def contents():
        return [
            list(map(id, each)) for each in (model.blocks, opt.param_groups[0]["params"], opt.state)
        ]

    before = contents()
    assert _plan(spmd.DataParallel("shard_update"), (model, opt, x), 2)["notes"]
    with pytest.raises(spmd.PartitionError):
        _plan(spmd.TensorParallel(plan={"no.such": "colwise"}), (model, opt, x), 2)
    assert contents() == before


def test_a_budget_is_met_by_recomputing_or_reported():
    values, mode = job(WIDE, 12, rows=8192, device="meta"), spmd.DataParallel("fully_shard")
    free = _plan(mode, values, 8)
    budget = int(0.7 * free["peak_bytes"])
    tight = _plan(mode, values, 8, memory_budget=budget)
    assert tight["recomputes"] and tight["peak_bytes"] <= budget and not tight["over_bytes"]
    assert tight["step_seconds"] > free["step_seconds"]
    hopeless = _plan(mode, values, 8, memory_budget=1000)
    assert hopeless["over_bytes"] == hopeless["peak_bytes"] - 1000
    assert "activations" in hopeless["advice"]


def test_planning_leaves_everything_as_it_was():
    model, opt = oracle.with_adamw()
    mode, calls = spmd.DataParallel("fully_shard"), []

    def step(model, opt, x, y):
        calls.append(dist.get_world_size() if dist.is_initialized() else 1)
        return oracle.train(model, opt, x + torch.randn_like(x), y)

    step = spmd.compile(parallel_mode=mode, backend="eager")(step)
    before = oracle.snapshot([model, opt, torch.get_rng_state()]), sys.excepthook
    report = spmd.plan(step, (model, opt, *oracle.regression(0, 0)), world_size=3, hardware="a100")
    oracle.assert_same(oracle.snapshot([model, opt, torch.get_rng_state()]), before[0], 0)
    assert not calls and not dist.is_initialized() and sys.excepthook is before[1]
    assert json.loads(json.dumps(report.to_json()))["world_size"] == 3
    step(model, opt, *oracle.regression(0, 0))
    assert calls == [1] and mode.mesh is None


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"world_size": 0}, ValueError, "`world_size` must be from 1"),
        ({"world_size": 2.0}, TypeError, "`world_size` must be a number of ranks"),
        ({"world_size": 6}, spmd.PartitionError, "a mesh of 4 ranks, but the job has 6"),
        ({"args": torch.ones(1)}, TypeError, "`args` must be a tuple"),
        ({"args": ()}, TypeError, "do not fit train: missing"),
        ({"hardware": 3}, TypeError, "`hardware` must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    step = spmd.compile(parallel_mode=spmd.TensorParallel(4))(train)
    with pytest.raises(error, match=message):
        spmd.plan(step, **{"args": job(), "world_size": 4, "hardware": "h100", **changes})
    assert not dist.is_initialized()


def test_a_stage_s_saved_views_take_no_memory():
    """With a third dimension, a gated block saves both a product and a view of it."""

    class Gated(Block):
        def forward(self, x):
            return self.down(torch.nn.functional.silu(self.up(x)) * self.up(-x))

    mode, (model, opt, x) = spmd.PipelineParallel(microbatches=4), job(64, 4, 4096, "meta")
    for block in model.blocks:
        block.__class__ = Gated
    flat, nested = (
        [each["peak_bytes"] for each in _plan(mode, (model, opt, batch), 2)["stages"]]
        for batch in (x, x.view(4, -1, 64))
    )
    assert nested == pytest.approx(flat, rel=0.01)


def _classify(model, opt, x, labels):
    torch.nn.functional.cross_entropy(model.head(model(x)), labels).backward()
    opt.step()
    opt.zero_grad()


def _classifier(depth, classes, dtype=torch.float32):
    model, _, x = job(WIDE, depth, 4096, "meta", stem=True)
    model.head = torch.nn.Linear(WIDE, classes, bias=False, device="meta")
    labels = torch.zeros(4096, dtype=torch.long, device="meta")
    return model, torch.optim.SGD(model.parameters(), 0.01), x.to(dtype), labels


def test_a_cut_counts_a_chunked_head_s_logits_once():
    """The head has 0.95 of a block's weights, so both blocks on one stage is the slower cut."""
    found = _plan(spmd.PipelineParallel(microbatches=4), _classifier(2, 7800), 2, _classify)
    assert [each["stage"] for each in found["parameters"] if ".up." in each["name"]] == [0, 1]


@pytest.mark.parametrize(
    ("styles", "microbatches"),
    [(["replicate"], 2), (["fully_shard"], None), (["fully_shard", "fully_shard"], 2)],
    ids=["casts", "whole totals", "two gathers"],
)
def test_a_few_blocks_stand_for_all_in_a_pipeline_with_a_head_and_casts(styles, microbatches):
    def plan(exact):
        data = (spmd.DataParallel(style, size=2) for style in styles)
        mode = spmd.Hybrid(*data, spmd.PipelineParallel(2, microbatches=microbatches))
        values, ranks = _classifier(10, 8192, torch.bfloat16), 2 ** (len(styles) + 1)
        return _plan(mode, values, ranks, _classify, exact, param_dtype=torch.bfloat16)

    few, whole = plan(False), plan(True)
    assert few["notes"] and not whole["notes"]
    for ours, theirs in zip(few["stages"], whole["stages"], strict=True):
        assert ours["peak_bytes"] == pytest.approx(theirs["peak_bytes"], rel=0.05)
