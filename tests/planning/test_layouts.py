"""The search covers every mode, and each layout that it lists compiles, fits and is exact."""

import re

import pytest
import torch
import transformers

import spmd
from spmd.planning.api import planner_for
from spmd.planning.command import main, train_step
from spmd.planning.layouts import Choices, Layout, layouts
from spmd.planning.pooled import Pooled
from spmd.planning.search import Search
from tests import oracle
from tests.planning.models import job, train
from tests.planning.test_plan import WIDE

MIXTURE = {
    **{"hidden_size": 64, "intermediate_size": 2048, "num_hidden_layers": 1, "vocab_size": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 8},
}


def test_every_way_to_split_a_step_is_considered():
    found = list(layouts(64, 64, Choices([(1, False), (2, True)], 4, 4, 16), node_size=8))
    assert len(set(found)) == len(found) and all(each.data * each.group == 64 for each in found)
    for field in ("shards", "stages", "tensor", "context", "expert"):
        styles = {each.style for each in found if getattr(each, field) > 1}
        assert styles == {"shard_update", "fully_shard", *["replicate"] * (field != "shards")}
    assert max(each.expert for each in found) == 16 and max(each.context for each in found) == 4


def test_each_printed_line_compiles_and_fits(tmp_path, capsys):
    """There is one long sequence for each two ranks."""
    config = transformers.MixtralConfig(**MIXTURE, use_cache=False)
    config.save_pretrained(tmp_path)
    options = "--world-size 4 --global-batch 2 --seq 8192 --hardware h100 --dtype float32"
    options += " --param-dtype bfloat16 --memory-budget 400MiB"
    assert main(["plan", str(tmp_path), *options.split()]) == 0
    printed = re.findall(r"(\d+)\n +@(spmd.compile.*)", capsys.readouterr().out)
    assert len(printed) == 3
    assert all(any(f"{n}Parallel" in line for _, line in printed) for n in ("Context", "Expert"))
    for rows, line in printed:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
            ids = torch.empty(int(rows), 8192, dtype=torch.long)
        values = model, torch.optim.AdamW(model.parameters()), {"input_ids": ids, "labels": ids + 0}
        step = eval(line, {"spmd": spmd, "torch": torch})(train_step)
        plan = spmd.plan(step, values, world_size=4, hardware="h100", exact=True).to_json()
        assert plan["peak_bytes"] <= 400 * 2**20


def test_an_estimate_does_not_recompute_what_has_travelled_between_context_ranks():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=8, vocab_size=64, use_cache=False)
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.empty(1, 8192, dtype=torch.long)
    values = model, torch.optim.AdamW(model.parameters()), {"input_ids": ids, "labels": ids + 0}
    with planner_for(train_step, values, None, 2, "h100") as planner:
        search, layout = Search(planner, 2, 2, limit=1), Layout(1, 1, "replicate", context=2)
        estimate = next(each for each in search.estimates if each.layout == layout)
        least = planner.summarise(layout.mode(), 2, [2], 1).peak.sum()
    assert estimate.peak_bytes == pytest.approx(least, rel=0.25)


def test_a_few_blocks_stand_for_all_in_a_pipeline_that_recomputes():
    def plan(budget, exact=False):
        mode = spmd.PipelineParallel(microbatches=4)
        step = spmd.compile(parallel_mode=mode, memory_budget=budget)(train)
        values = job(WIDE, 10, rows=65536, device="meta", stem=True)
        return spmd.plan(step, values, world_size=2, hardware="h100", exact=exact).to_json()

    free = plan(None)
    budget = int(0.72 * free["peak_bytes"])
    few, whole = plan(budget), plan(budget, exact=True)
    assert (
        few["notes"] and few["recomputes"] and max(few["peak_bytes"], whole["peak_bytes"]) <= budget
    )
    assert few["step_seconds"] > free["step_seconds"]
    assert few["step_seconds"] == pytest.approx(whole["step_seconds"], rel=0.1)


def test_utilisation_counts_recomputed_work_once():
    def useful_seconds(*passes):
        step, values = spmd.compile(passes=passes)(train), job(64, 4, 8192, "meta")
        plan = spmd.plan(step, values, world_size=2, hardware="h100").to_json()
        assert plan["recomputes"] == bool(passes)
        return plan["utilisation"] * plan["step_seconds"]

    assert useful_seconds(spmd.passes.recompute_activations) == pytest.approx(useful_seconds())


def _mixture(device="cpu"):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**MIXTURE | {"intermediate_size": 16}, use_cache=False)
    with torch.device(device):
        return oracle.with_sgd(transformers.MixtralForCausalLM(config), momentum=0)


def pools_and_is_planned(layout):
    ranks, rank = layout.data * layout.group, torch.distributed.get_rank()
    mode = spmd.AutoParallel()
    mode._chosen = Pooled(layout), None
    step, ours, theirs = (
        spmd.compile(parallel_mode=mode, backend="eager")(train_step),
        _mixture(),
        _mixture(),
    )
    for call in range(2):
        ids = torch.randint(128, (ranks, 12), generator=torch.Generator().manual_seed(call))
        loss = step(*ours, dict.fromkeys(("input_ids", "labels"), ids[rank : rank + 1]))
        expected = train_step(*theirs, dict.fromkeys(("input_ids", "labels"), ids))
        oracle.assert_same(loss, expected.detach(), 1e-5)  # grouped products have no float64
    oracle.assert_same(oracle.over_stages(oracle.snapshot(ours)), oracle.snapshot(theirs), 1e-5)
    if rank == 0:
        batch = dict.fromkeys(("input_ids", "labels"), ids[: layout.group].to("meta"))
        planned = spmd.compile(parallel_mode=layout.mode(), backend="eager")(train_step)
        plan = spmd.plan(planned, (*_mixture("meta"), batch), world_size=ranks).to_json()
        real = spmd.explain(step).to_json()
        assert plan["state_bytes"] == real["state_bytes"]
        assert plan["collectives"] == real["collectives"] != []


def test_expert_and_context_layouts_equal_one_device_and_their_plans(ranks):
    ranks(4).run(pools_and_is_planned, Layout(1, 1, "fully_shard", context=2, expert=2))


def test_a_pipeline_s_ranks_pool_their_rows_across_its_experts():
    assert Layout(1, 1, "replicate", stages=2, expert=2).groups == [[0, 2], [1, 3]]
