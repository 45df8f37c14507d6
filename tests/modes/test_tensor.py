"""TensorParallel on real ranks. What the search finds is tested in tests/partition/tensor."""

import copy
import gc
import itertools
import re

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.tensor import DTensor

import spmd
from benchmarks.memory import unrecorded_collectives
from spmd._torch.tensors import recording
from spmd.state import local, whole
from tests import zoo
from tests.machines import apart
from tests.modes import tensor_models
from tests.modes.tensor_models import NanoGPT
from tests.oracle import assert_same, check, joined, randn, snapshot, with_adamw, with_sgd


def nano(**options):
    torch.manual_seed(0)
    return NanoGPT(1, **options).double()


def tokens(call, length=7):
    return (zoo.batch("GPT-2", call, length),)


def compiled(mode, step=zoo.train_step, **options):
    return spmd.compile(parallel_mode=mode, **{"backend": "eager", **options})(step)


def on_all_ranks(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.detach().contiguous())
    return gathered


def tolerance(name):
    return zoo.ZOO[name].tolerance if name in zoo.ZOO else 1e-9


@pytest.mark.parametrize("name", tensor_models.MODELS)
def test_an_unmodified_model_matches_one_device(ranks, name):
    assert max(ranks(2).run(tensor_models.difference, name, "tensor", "SGD")) <= tolerance(name)


@pytest.mark.parametrize(
    ("name", "layout", "optimizer"),
    [("Llama", "tensor", "SGD"), ("GPT-2", "default", "SGD"), ("nanoGPT", "fully_shard", "AdamW")],
)
def test_four_ranks_match_one_device(ranks, name, layout, optimizer):
    assert max(ranks(4).run(tensor_models.difference, name, layout, optimizer)) <= tolerance(name)


def test_inductor_matches_one_device(ranks):
    def job():
        check(batch=same_rows, mode=spmd.TensorParallel(), backend="inductor")

    ranks(2).run(job)


def same_rows(call, rank):
    generator = torch.Generator().manual_seed(call)
    return [torch.randn(4, n, generator=generator, dtype=torch.float64) for n in (6, 3)]


def test_gradients_accumulate_over_batches_of_changing_lengths(ranks):
    def step(model, opt, batch, update):
        loss = model(**batch)["loss"]
        loss.backward()
        if update:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            opt.zero_grad()
        return loss

    def job():
        mode = spmd.TensorParallel(sequence_parallel=True)

        def batch(call, rank):
            return *tokens(call, length=[7, 4, 5, 2][call]), call % 2 == 1

        check(step, lambda: with_sgd(nano(), momentum=0), batch, mode=mode, calls=4)

    ranks(2).run(job)


@pytest.mark.parametrize(("sequence_parallel", "same_seed"), [(False, False), (True, True)])
def test_replicas_stay_identical_with_dropout(ranks, sequence_parallel, same_seed):
    def job():
        model, opt = with_sgd(nano(dropout=0.3), momentum=0)
        step = compiled(spmd.TensorParallel(sequence_parallel=sequence_parallel))
        torch.manual_seed(0 if same_seed else dist.get_rank())
        losses = [step(model, opt, *tokens(0)) for _ in range(3)]
        plain = [p for p in model.parameters() if not isinstance(p, DTensor)]
        assert len(plain) == 8
        assert all(torch.equal(*on_all_ranks(each)) for each in (*plain, *losses))

    ranks(2).run(job)


def test_dropout_differs_between_shares_layers_and_calls(ranks):
    def step(model, opt, x):
        hidden = nn.functional.dropout(model[0](x))
        y = model[1](hidden)
        first, second = nn.functional.dropout(y), nn.functional.dropout(y)
        (first + second).sum().backward()
        opt.step()
        opt.zero_grad()
        return hidden == 0, first == 0, second == 0

    def job():
        model, opt = with_sgd(
            nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 64)), lr=1e-4, momentum=0
        )
        run, x = compiled(spmd.TensorParallel(), step), torch.randn(32, 8)
        masks = [
            mask for _ in range(2) for each in run(model, opt, x) for mask in each.split(64, 1)
        ]
        assert all(torch.equal(*on_all_ranks(mask)) for mask in masks)
        agreement = torch.stack(
            [(a == b).double().mean() for i, a in enumerate(masks) for b in masks[:i]]
        )
        assert (agreement - 0.5).abs().max() < 0.06
        nodes = run.__dict__[spmd.COMPILED_OBJECT_KEY].gm.graph.nodes
        sent = [
            node.meta["val"].shape for node in nodes if node.target is spmd.ir.collectives.broadcast
        ]
        assert sent == [()]  # a seed, and no mask

    ranks(2).run(job)


def test_different_batches_are_refused(ranks):
    def job():
        model, opt = with_sgd(nano(), momentum=0)
        step, before = compiled(spmd.TensorParallel()), snapshot(model)
        with pytest.raises(spmd.SpmdError, match="batch"):
            step(model, opt, *tokens(dist.get_rank()))
        assert_same(snapshot(model), before, 0)
        for call in range(12):
            step(model, opt, *tokens(call))
        with pytest.raises(spmd.SpmdError, match="batch"):
            step(model, opt, *tokens(0, length=7 + dist.get_rank()))

    ranks(2).run(job)


def test_a_llama_is_loaded_in_halves_and_comes_back_whole(ranks, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=zoo.VOCABULARY, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def job():
        plain = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        with torch.device("meta"):
            model = spmd.load_pretrained(transformers.LlamaForCausalLM(config), tmp_path)
        loss = compiled(spmd.TensorParallel())(*with_sgd(model, momentum=0), *tokens(0))
        assert_same(loss.detach(), zoo.train_step(*with_sgd(plain), *tokens(0)).detach(), 1e-5)
        kept = sum(local(p).nbytes for p in model.parameters())
        assert kept <= 0.52 * sum(p.nbytes for p in plain.parameters())
        assert_same(spmd.full_state_dict(model), dict(plain.state_dict()), 1e-5)
        with torch.no_grad():
            assert_same(model(**tokens(1)[0]).logits, plain(**tokens(1)[0]).logits, 1e-5)

    ranks(2).run(job)


def test_checkpoints_go_both_ways_with_fused_weights_in_order(ranks, tmp_path):
    def job():
        reference = with_adamw(nano())
        for call in range(3):
            zoo.train_step(*reference, *tokens(call))
        for call, step in enumerate(
            [zoo.train_step, compiled(spmd.TensorParallel()), zoo.train_step]
        ):
            objects = dict(zip(["model", "opt"], with_adamw(nano()), strict=True))
            if call:
                spmd.load(tmp_path, objects)
            step(*objects.values(), *tokens(call))
            spmd.save(tmp_path, objects)
        assert_same(snapshot(list(objects.values())), snapshot(reference))

    ranks(2).run(job)


def test_fused_weights_work_with_torchs_own_ways_to_save(ranks, tmp_path):
    def job():
        (model, opt), plain = with_adamw(nano()), nano()
        compiled(spmd.TensorParallel())(model, opt, *tokens(0))
        trained = snapshot(model)
        dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "split")
        dcp.load({"model": plain.state_dict()}, checkpoint_id=tmp_path / "split")
        assert_same(snapshot(plain), trained, 0)
        dcp.save({"model": nano().state_dict()}, checkpoint_id=tmp_path / "whole")
        dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "whole")
        assert_same(snapshot(copy.deepcopy(model)), snapshot(nano()), 0)
        cast = {key: (value.to(torch.float32) * 2) for key, value in model.state_dict().items()}
        dcp.save({"model": cast}, checkpoint_id=tmp_path / "cast")
        loaded = {key: torch.empty(value.shape) for key, value in cast.items()}
        dcp.load({"model": loaded}, checkpoint_id=tmp_path / "cast")
        assert_same(
            loaded, {key: 2 * value for key, value in nano().float().state_dict().items()}, 0
        )
        torch.save(model.state_dict(), path := tmp_path / f"{dist.get_rank()}.pt")
        assert_same(snapshot(torch.load(path)), snapshot(nano().state_dict()), 0)

    ranks(2).run(job)


def test_a_hybrid_loads_pretrained_fused_weights_and_saves_them_for_one_device(ranks, tmp_path):
    safetensors.torch.save_model(nano(), tmp_path / "model.safetensors")

    def job():
        mode = tensor_models.LAYOUTS["default_sequence"]()
        with torch.device("meta"):
            model = spmd.load_pretrained(nano(), tmp_path)
        compiled(mode)(*with_sgd(model, momentum=0), *tokens(mode.data_rank))
        spmd.save(tmp_path / "saved", {"model": model})
        spmd.load(tmp_path / "saved", {"model": (loaded := nano())})
        zoo.train_step(*with_sgd(plain := nano()), *joined([tokens(0), tokens(1)]))
        assert_same(snapshot(loaded), snapshot(plain))

    ranks(4).run(job)


def test_a_memory_budget_is_kept_and_changes_no_result(ranks):
    def run(budget):
        gc.collect()
        with (
            unrecorded_collectives(),
            recording(torch.device("cpu")) as changes,
        ):
            torch.manual_seed(0)
            model, opt = with_sgd(NanoGPT(2).double(), momentum=0)
            step = compiled(spmd.TensorParallel(), memory_budget=budget)
            ids = torch.randint(zoo.VOCABULARY, (16, 32))
            losses = [step(model, opt, {"input_ids": ids, "labels": ids}).item() for _ in range(2)]
        return max(itertools.accumulate(changes)), losses

    def job():
        free, expected = run(None)
        with pytest.raises(spmd.SpmdError, match="does not fit") as caught:
            run(1000)
        least = int(re.search(r"memory_budget=(\d+)", str(caught.value))[1])
        peak, losses = run(least)
        assert peak <= least < 0.8 * free
        assert_same(losses, expected)

    ranks(2).run(job)


def test_groups_with_dropout_and_batches_of_their_own_keep_one_model(ranks):
    def job():
        mode = spmd.Hybrid(spmd.DataParallel("shard_update"), spmd.TensorParallel(size=2))
        (model, opt), step = with_sgd(nano(dropout=0.3), momentum=0), compiled(mode)
        for call in range(2):
            loss = step(model, opt, *tokens(call, length=5 + 2 * mode.data_rank))
        losses = on_all_ranks(loss)
        assert losses[0] == losses[1] != losses[2] == losses[3]
        for p in model.parameters():
            assert all(torch.equal(each, whole(p)) for each in on_all_ranks(whole(p)))

    ranks(4).run(job)


def test_an_update_that_needs_whole_matrices_stays_exact(ranks):
    def build():
        model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))
        torch.manual_seed(0)
        for p in model.double().parameters():
            nn.init.normal_(p)
        return model, torch.optim.Muon(model.parameters())

    def job():
        check(
            build=build,
            batch=same_rows,
            mode=spmd.TensorParallel(),
            calls=2,
        )

    ranks(2).run(job)


def test_one_rank_runs_the_plain_step_and_checks_the_plan():
    mode = spmd.TensorParallel(plan={"0": "colwise"}, sequence_parallel=True)
    assert (mode.data_rank, mode.data_size) == (0, 1)
    check(mode=mode, calls=2)
    with pytest.raises(spmd.PartitionError, match="'fc' in `plan` matches no module"):
        check(mode=spmd.TensorParallel(plan={"fc": "colwise"}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "`size` must be at least 1"),
        ({"plan": ["fc"]}, TypeError, "`plan` must be a dict"),
        ({"plan": {0: "colwise"}}, TypeError, "must be module patterns"),
        ({"plan": {"fc": "column"}}, ValueError, r"`plan\['fc'\]` must be one of 'colwise'"),
        ({"sequence_parallel": "yes"}, TypeError, "`sequence_parallel` must be True or False"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        spmd.TensorParallel(**options)


@pytest.mark.parametrize("size", [2, 4])
def test_a_sum_by_sends_gives_every_rank_the_same_bits(ranks, size):
    def job():
        for shape in [(), (0, 3), (5, 3)]:
            term = randn(dist.get_rank(), *shape).t()
            before = term.clone()
            total = spmd.ir.collectives.direct_sum(term, dist.group.WORLD.group_name)
            assert_same(total, sum(on_all_ranks(term)), 1e-12)
            assert torch.equal(term, before)
            assert all(torch.equal(each, total) for each in on_all_ranks(total))

    ranks(size).run(job)
    ranks(size).run(lambda: apart()(job)())


def check_overlap():
    graphs = []

    def backend(gm, inputs):
        graphs.append(gm.graph)
        return gm.forward

    with apart():  # on one machine a sum takes too little time to hide
        compiled(spmd.TensorParallel(), backend=backend)(*with_sgd(nano(), momentum=0), *tokens(0))
    sums = graphs[0].find_nodes(
        op="call_function", target=spmd.ir.collectives.all_reduce, sort=True
    )
    products = graphs[0].find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    hidden = [
        sum(node < product < max(node.users) for product in products)
        for node in sums
        if node.meta["origin"].phase == "backward"
    ]
    assert hidden == [1, 2, 2]  # the head, the MLP and the attention


def test_weight_gradients_are_made_while_the_input_gradient_is_summed(ranks):
    ranks(2).run(check_overlap)
