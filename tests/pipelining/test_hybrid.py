"""A pipeline with other modes, and its checkpoints."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import spmd
from spmd import DataParallel, DTensorExpandMode, Hybrid, PipelineParallel, TensorParallel
from spmd.ir import collectives
from tests import oracle, zoo
from tests.oracle import assert_same, check, over_stages, snapshot
from tests.pipelining.models import Tied, tokens, train

HYBRIDS = {
    "shard_update": lambda: Hybrid(PipelineParallel(size=2), DataParallel("shard_update")),
    "fully_shard": lambda: Hybrid(DataParallel("fully_shard"), PipelineParallel(size=2)),
    "joined": lambda: Hybrid(DTensorExpandMode(), PipelineParallel(size=2, schedule="interleaved")),
}


def compiled(mode):
    return spmd.compile(parallel_mode=mode, backend="eager")(train)


@pytest.mark.parametrize("name", HYBRIDS)
def test_with_data_parallelism_on_batches_of_different_shapes(ranks, name):
    def batch(call, rank):
        return tokens(call, rank, rows=4 - rank, length=5 if name == "joined" else 2 + 60 * rank)

    def job():
        build = lambda: oracle.with_sgd(Tied(), momentum=0.9 * (name == "shard_update"))  # noqa: E731
        check(train, build, batch, mode=HYBRIDS[name](), calls=3)

    ranks(4).run(job)


def test_with_tensor_parallelism(ranks):
    def job():
        mode = Hybrid(TensorParallel(size=2), PipelineParallel(microbatches=3))
        model, _ = check(
            zoo.train_step,
            lambda: oracle.with_sgd(zoo.build("GPT-2"), momentum=0),
            lambda call, rank: (zoo.batch("GPT-2", call),),
            mode=mode,
            calls=2,
            tol=zoo.ZOO["GPT-2"].tolerance,
        )
        weight = model.transformer.h[0].mlp.c_fc.weight
        assert weight.is_meta == (dist.get_rank() % 2 == 1)
        assert 2 * weight.to_local().numel() == weight.numel()

    ranks(4).run(job)


@pytest.mark.parametrize(("size", "make"), [(2, PipelineParallel), (4, HYBRIDS["fully_shard"])])
def test_checkpoints_pass_between_a_pipeline_and_other_modes(ranks, tmp_path, size, make):
    def job():
        def objects(device="cpu"):
            with torch.device(device):
                return dict(zip(("model", "opt"), oracle.with_adamw(Tied(2)), strict=True))

        def advance(step, ours, call):
            actual = step(*ours.values(), *tokens(call))
            assert_same(actual, train(*plain.values(), *tokens(call)).detach())
            assert_same(over_stages(snapshot(ours)), snapshot(plain))

        plain, staged, other = objects(), objects(), objects("meta")
        step = compiled(make())
        advance(step, staged, 0)
        spmd.save(tmp_path / "a", staged)
        spmd.load(tmp_path / "a", other)
        advance(compiled(DataParallel("replicate")), other, 1)
        spmd.save(tmp_path / "b", other)
        spmd.load(tmp_path / "b", staged)  # into stages that are in place
        advance(step, staged, 2)
        spmd.save(tmp_path / "c", staged)
        fresh = objects("meta")
        spmd.load(tmp_path / "c", fresh)  # and into a model that has none yet
        advance(step, fresh, 3)
        assert_same(
            snapshot(spmd.full_state_dict(fresh["model"])), snapshot(plain["model"].state_dict())
        )

    ranks(size).run(job)


def test_each_rank_reads_only_its_stage_of_pretrained_weights(ranks, tmp_path):
    safetensors.torch.save_model(Tied(2), tmp_path / "model.safetensors")

    def job():
        from unittest import mock

        from spmd.checkpoint.files import Stored

        with torch.device("meta"):
            model = Tied(2)
        spmd.load_pretrained(model, tmp_path)
        ours, plain = oracle.with_sgd(model, momentum=0), oracle.with_sgd(Tied(2), momentum=0)
        with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
            loss = compiled(PipelineParallel())(*ours, *tokens(0))
        assert_same(loss, train(*plain, *tokens(0)).detach())
        return {call.args[0].name for call in read.call_args_list}

    first, second = ranks(2).run(job)
    assert "blocks.0.linear.weight" in first and "blocks.1.linear.weight" in second
    assert not first & second


def test_one_rank_of_a_tensor_group_fails_between_its_collectives(ranks):
    def job():
        failing = []

        def fail(value):
            if failing:
                raise MemoryError("no room")

        def with_failure(gm):
            for node in gm.graph.find_nodes(op="call_function", target=collectives.wait)[:1]:
                if any("mm" in str(each.target) for each in gm.graph.nodes):
                    with gm.graph.inserting_after(node):
                        gm.graph.call_function(fail, (node,))
            return gm

        mode = Hybrid(
            PipelineParallel(size=2), TensorParallel(plan={"*.0": "colwise", "*.2": "rowwise"})
        )
        step = spmd.compile(None, with_failure, mode, backend="eager")(oracle.train)
        ours, plain = (
            oracle.with_sgd(torch.nn.Sequential(oracle.mlp(0, 6, 6), oracle.mlp(1)), momentum=0)
            for _ in range(2)
        )
        batch = oracle.regression(0, 0)
        failing += [True] * (dist.get_rank() == 1)
        with pytest.raises(MemoryError, match="no room"):
            step(*ours, *batch)
        failing.clear()
        assert_same(step(*ours, *batch), oracle.train(*plain, *batch).detach())

    ranks(4).run(job)
