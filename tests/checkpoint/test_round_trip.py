import collections
import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import spmd
from spmd.checkpoint import files, values
from spmd.state import local, local_piece, whole, wrap
from tests.checkpoint.jobs import contents, lay_out, trained
from tests.state.models import assert_same, mesh_of, net, shard, tokens


@pytest.mark.parametrize("layout", ["plain", "rows", "grid", "fused"])
def test_a_checkpoint_loads_in_any_layout(ranks, tmp_path, layout):
    path, expected = tmp_path / "run" / "last", contents(trained())

    def load(layout):
        for steps in (0, 1):
            job = lay_out(trained(1, steps), layout)
            assert spmd.load(path, job) == {"step": 2}
            assert contents(job) == expected

    ranks(4).run(lambda: spmd.save(path, {**lay_out(trained(), layout), "step": 2}))
    ranks(4).run(load, "fused")
    ranks(2).run(load, "columns")
    job = trained(1, steps=0)
    spmd.load(path, job)
    assert contents(job) == expected


def test_each_value_is_written_once_and_ranks_share_the_work(ranks, tmp_path):
    def job():
        with mock.patch("spmd.checkpoint.saving._RUN_BYTES", 1):
            spmd.save(tmp_path, {"model": shard(net(), lambda p: None)})

    ranks(2).run(job)
    written = [safetensors.torch.load_file(file) for file in tmp_path.glob("*/*.safetensors")]
    sizes = [sum(t.numel() for k, t in each.items() if k.startswith("model.")) for each in written]
    model = net()
    assert sum(sizes) == sum(t.numel() for t in (*model.parameters(), *model.buffers()))
    assert min(sizes) > 0.35 * sum(sizes)
    assert_same((written[0] | written[1])["model.gate.weight@0,0"], model.gate.weight)


def test_a_meta_model_and_its_optimizer_read_only_their_share(ranks, tmp_path):
    spmd.save(tmp_path, trained())

    def job():
        job = trained(1, steps=0, device="meta")
        spmd.load(tmp_path, job)
        waiting = [job["model"].gate.weight, job["opt"].state[job["model"].gate.weight]["exp_avg"]]
        assert all(each.is_meta for each in waiting)
        spmd.save(tmp_path, job)  # which replaces the checkpoint that the job is bound to
        assert contents(lay_out(job, "rows")) == contents(trained())

    ranks(2).run(job)
    alone = trained(1, steps=0, device="meta")
    spmd.load(tmp_path, alone)
    assert contents(alone) == contents(trained())
    assert alone["opt"].param_groups[0]["params"][0] is alone["model"].scale


class Loader:
    def __init__(self, position=None, average=None):
        self.position, self.average = position, average

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def draws(generator):
    ours = torch.rand(1, generator=generator).item()
    return torch.rand(1).item(), random.random(), np.random.rand(), ours


def test_each_rank_gets_its_own_loader_and_random_state(ranks, tmp_path):
    def sharded(value):
        return wrap(local_piece(value, mesh_of(), [Shard(0)]), mesh_of(), [Shard(0)], value.shape)

    def job():
        rank = dist.get_rank()
        generator = torch.Generator().manual_seed(rank)
        torch.manual_seed(rank)
        loader = Loader(torch.arange(rank + 1), sharded(torch.arange(5.0)))
        spmd.save(tmp_path, {"loader": loader, "generator": generator, "loss": rank / 2})
        expected, loader = draws(generator), Loader(None, sharded(torch.zeros(5)))
        assert spmd.load(tmp_path, {"loader": loader, "generator": generator}) == {"loss": rank / 2}
        assert draws(generator) == expected
        assert_same(loader.position, torch.arange(rank + 1))
        assert isinstance(loader.average, DTensor)
        assert_same(whole(loader.average), torch.arange(5.0))

    ranks(2).run(job)
    loader, before = Loader(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="differed between the 2 ranks"):
        spmd.load(tmp_path, {"loader": loader}, random_state=False)
    assert_same(vars(loader), {"position": torch.arange(1), "average": torch.arange(5.0)})
    assert_same(torch.get_rng_state(), before)


def test_rank_zeros_buffers_are_the_ones_saved_and_exported(ranks, tmp_path):
    def job():
        model = shard(net())
        model.norm.running_mean += dist.get_rank()
        spmd.save(tmp_path, {"model": model})
        full = spmd.full_state_dict(model)
        assert_same(full, dict(net().state_dict()))
        assert all(type(each) is torch.Tensor for each in full.values())
        assert full["head.weight"] is full["embed.weight"]
        for each in full.values():
            each.zero_()
        assert_same(whole(model.gate.bias), net().gate.bias)
        assert model.scale == 0.5
        assert bool(spmd.full_state_dict(model, rank0_only=True)) == (dist.get_rank() == 0)
        spmd.load(tmp_path, {"model": model})
        assert not model.norm.running_mean.any()

    ranks(2).run(job)


def test_a_meter_and_a_buffer_that_ddp_ignores_stay_each_ranks_own(ranks, tmp_path):
    def build(value):
        meter, model = nn.Module(), nn.BatchNorm1d(2)
        meter.register_buffer("total", torch.full((2,), value))
        meter.register_buffer("alias", meter.total)
        meter.register_buffer("scratch", torch.full((2,), value), persistent=False)
        model._ddp_params_and_buffers_to_ignore = ["running_var"]
        model.running_mean.fill_(value)
        model.running_var.fill_(value)
        return {"meter": meter, "model": model}

    def loaded():
        spmd.load(tmp_path, objects := build(0.0))
        meter, model = objects.values()
        return [t[0].item() for t in (meter.alias, model.running_var, model.running_mean)]

    ranks(2).run(lambda: spmd.save(tmp_path, build(dist.get_rank() + 1.0)))
    assert ranks(2).run(loaded) == [[1, 1, 1], [2, 2, 1]]
    with pytest.warns(UserWarning, match="differed between the 2 ranks"):
        assert loaded() == [1, 1, 1]


@pytest.mark.parametrize("named", [["running_var"], []])
def test_a_buffer_that_a_ddp_wrapper_leaves_alone_stays_each_ranks_own(ranks, tmp_path, named):
    def job():
        norm = nn.BatchNorm1d(2)
        norm._ddp_params_and_buffers_to_ignore = named
        model = nn.parallel.DistributedDataParallel(norm, broadcast_buffers=bool(named))
        norm.running_var.fill_(dist.get_rank() + 1)
        spmd.save(tmp_path, {"model": model})
        norm.running_var.zero_()
        spmd.load(tmp_path, {"model": model})
        return norm.running_var[0].item()

    assert ranks(2).run(job) == [1, 2]


def test_state_that_only_one_rank_holds_is_saved_by_that_rank(ranks, tmp_path):
    def job():
        model = nn.Sequential(net(0), net(1))
        expected = dict(model.state_dict())
        model[1 - dist.get_rank()] = net(device="meta")
        spmd.save(tmp_path, {"model": model})
        assert_same(spmd.full_state_dict(model), expected)

    ranks(2).run(job)
    model = nn.Sequential(net(2), net(3))
    spmd.load(tmp_path, {"model": model})
    assert_same(model[1].state_dict(), net(1).state_dict())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", ["SGD", "NAdam", "Adafactor", "ASGD", "Rprop", "Adagrad", "LBFGS"])
def test_an_optimizer_goes_on_bit_for_bit(tmp_path, name, dtype):
    def start(reverse=False):
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 3)).to(dtype)
        parameters = list(model.parameters())[:: -1 if reverse and name != "LBFGS" else 1]
        opt = getattr(torch.optim, name)(parameters, **{"momentum": 0.9} if name == "SGD" else {})
        return {"model": model, "opt": opt}

    def train(model, opt):
        def closure():
            opt.zero_grad()
            loss = model(torch.randn(4, 3, dtype=dtype)).tanh().square().sum()
            loss.backward()
            return loss

        for _ in range(2):
            opt.step(closure)
        return model.state_dict()

    first, second = start(), start(reverse=True)
    train(**first)
    spmd.save(tmp_path, first)
    expected = train(**first)
    spmd.load(tmp_path, second)
    torch.testing.assert_close(train(**second), expected, rtol=0, atol=0, equal_nan=True)


def test_extra_state_lazy_modules_and_loose_tensors_are_filled(tmp_path):
    class Counting(nn.Sequential):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    model, fresh = Counting(nn.Linear(2, 3)), Counting(nn.LazyLinear(3))
    model.extra, fresh.extra = {"seen": torch.ones(2)}, None
    spmd.save(tmp_path, {"m": model, "t": nn.Parameter(torch.ones(2)), "e": torch.ones(1)})
    objects = {"m": fresh, "t": nn.Parameter(torch.zeros(2)), "e": torch.zeros(1)}
    assert_same(spmd.load(tmp_path, objects), {"e": torch.ones(1)})
    assert_same(fresh.state_dict(), model.state_dict())
    assert objects["t"].all() and objects["e"].all()


def test_plain_values_keep_their_types(tmp_path):
    plain = {
        "counter": collections.Counter({3: 2}),
        "queue": collections.deque([1.5], maxlen=4),
        "odd": [Path("a/b"), torch.bfloat16, torch.device("cpu"), 1j, np.float32(2), {1, 2}],
        "tensor": {"tensor": "not a reference", "a.b": torch.ones(0, 2), "a": {"b": np.eye(2)}},
    }
    spmd.save(tmp_path, plain)
    assert repr(spmd.load(tmp_path, {})) == repr(dict(sorted(plain.items())))


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@settings(max_examples=60)
@given(st.recursive(leaves, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(leaves, v)))
def test_any_nesting_survives_json(value):
    text = json.dumps(values.encode(value, "value", None), allow_nan=False)
    assert repr(values.decode(json.loads(text), None)) == repr(value)


def test_files_agree_with_the_safetensors_library(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_STAGING", 5000)
    big = torch.randn(700, 501)
    tensors = {"big": big, "t": big[:5, :3].T, "flag": big[0, :3] > 0, "one": big[1, 1].bfloat16()}
    files.write(tmp_path / "f", tensors)
    assert_same(safetensors.torch.load_file(tmp_path / "f"), tensors)
    stored, into = files.File(tmp_path / "f").tensor("big"), torch.empty(30, 2, dtype=torch.float64)
    stored.verify()
    stored.read((slice(5, 35), slice(7, 9)), into)
    assert_same(into, big[5:35, 7:9].double())


def test_a_background_save_holds_the_state_at_the_call(ranks, tmp_path):
    def job():
        job = lay_out(trained(), "rows")
        saving = spmd.save(tmp_path, job, background=True)
        for parameter in job["model"].parameters():
            local(parameter).detach().zero_()
        job["model"](tokens())  # the main channel is free meanwhile
        spmd.load(tmp_path, job)
        assert saving.done()
        assert contents(job) == contents(trained())

    ranks(2).run(job)


def test_format_1_still_loads():
    """The folder was saved by two ranks. Never write it again."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    opt = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 9)
    objects = {"model": model, "opt": opt, "scheduler": scheduler}
    assert spmd.load(Path(__file__).parent / "format1", objects) == {"step": (7, "seven")}
    assert model[0].weight.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert opt.state[model[0].weight]["momentum_buffer"].tolist() == [[0, -1], [-2, -3], [-4, -5]]
    assert model[1].num_batches_tracked == 7
    assert (opt.param_groups[0]["lr"], opt.param_groups[0]["momentum"]) == (0.25, 0.5)
    assert scheduler.step_size == 3
    assert torch.initial_seed() == 100
