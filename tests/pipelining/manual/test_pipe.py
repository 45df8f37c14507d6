"""Pipelines by hand."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import spmd
from spmd.pipelining import (
    LossWrapper,
    MultiUseParameterConfig,
    PipeSequential,
    SplitPoint,
    TrivialLossWrapper,
    annotate_split_points,
    pipe_split,
    pipeline,
)
from tests import zoo
from tests.oracle import assert_same, mlp, randn, snapshot
from tests.pipelining.models import Tied, Wired, wirings

BEGINNING, END = SplitPoint.BEGINNING, SplitPoint.END


def through_stages(pipe):
    def run(*args, **kwargs):
        values = pipe.get_stage_module(0)(*args, **kwargs)
        for index in range(1, pipe.num_stages):
            values = pipe.get_stage_module(index)(*values)
        return values

    return run


def gradients(model):
    return {name: snapshot(p.grad) for name, p in model.named_parameters()}


@settings(max_examples=40)
@given(wirings(), st.sampled_from(MultiUseParameterConfig))
def test_a_random_graph_cut_anywhere_equals_the_module(wiring, config):
    model, plain = Wired(wiring), Wired(wiring)
    ids = torch.tensor([0, 3, 1, 3])
    example = randn(0, 4, 5).requires_grad_()
    pipe = pipeline(model, (example,), {"ids": ids}, multi_use_param_spec=config)
    assert pipe.num_stages == 1 + sum(cut for *_, cut in wiring)
    for seed, run in enumerate([pipe, through_stages(pipe)], 1):
        found = []
        for module, call in ((model, run), (plain, plain)):
            x = randn(seed, 4, 5).requires_grad_()
            output = call(x, ids=ids.roll(seed))
            output["loss"].backward()
            found.append(snapshot([output, x.grad, gradients(module), module]))
        assert_same(*found)
    held = [pipe.get_stage_module(i).state_dict() for i in range(pipe.num_stages)]
    assert set().union(*held) == set(model.state_dict())
    if config is MultiUseParameterConfig.TRANSMIT:
        names = [name for each in held for name in each if name in dict(model.named_parameters())]
        assert len(names) == len(set(names))


def test_a_rotary_model_recomputes_its_mask_and_tables_on_each_stage():
    model, batch = zoo.build("Llama"), {**zoo.batch("Llama", 0), "use_cache": False}
    pipe = pipeline(model, (), batch, split_spec={"model.layers.1": BEGINNING})
    first, second = map(pipe.get_stage_module, range(2))
    sent = first(**batch)
    assert [list(each.shape) for each in sent if each.is_floating_point()] == [[3, 7, 16]]
    assert_same(snapshot(second(*sent)), snapshot(model(**batch)))
    assert "model.layers.1.mlp.up_proj.weight" in second.state_dict()
    assert "model.layers.0.mlp.up_proj.weight" not in second.state_dict()
    assert "# Stage 1" in pipe.print_readable(print_output=False)
    # The tensors that the graph makes follow the stage to another device.
    moved = copy.deepcopy(second).to("meta")
    assert moved(*(each.to("meta") for each in sent)).logits.is_meta


def test_calling_a_pipe_follows_shapes_and_modes_and_a_stage_refuses_them():
    model = nn.Sequential(nn.Linear(6, 7), nn.Dropout(), nn.Linear(7, 3)).double()
    pipe = pipeline(PipeSequential.from_sequential(model), (randn(0, 4, 6),))
    assert pipe.num_stages == pipe.info().num_stages == 3
    x = randn(1, 9, 6)
    assert not torch.equal(pipe(x), pipe(x))
    assert_same(pipe.eval()(x), model(x))
    with pytest.raises(ValueError, match=r"traced on .*\[4, 6\], but is given .*\[9, 6\]"):
        pipe.get_stage_module(0)(x)
    with pytest.raises(RuntimeError, match="traced in training mode"):
        pipe.get_stage_module(1).eval()(randn(0, 4, 7))
    with pytest.raises(RuntimeError, match="traced in eval mode"):
        pipeline(model.eval(), (x,)).get_stage_module(0).train()(x)


def test_annotating_changes_neither_results_nor_pickling():
    model, x = mlp(), randn(0, 4, 6)
    expected, keys = model(x), list(model.state_dict())
    annotate_split_points(model, {"0": END, "2": BEGINNING})
    data = pickle.dumps(model)
    assert b"spmd." not in data and list(model.state_dict()) == keys
    assert torch.equal(model(x), expected) and torch.equal(pickle.loads(data)(x), expected)
    assert pipeline(pickle.loads(data), (x,)).num_stages == 3


def test_a_policy_cuts_the_graph():
    def before_tanh(gm):
        (node,) = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
        with gm.graph.inserting_before(node):
            gm.graph.call_function(pipe_split)
        return gm

    model, x = mlp(), randn(0, 4, 6)
    pipe = pipeline(model, (x,), split_policy=before_tanh)
    assert list(pipe.get_stage_module(1).state_dict()) == ["2.weight", "2.bias"]
    assert_same(through_stages(pipe)(x), model(x))


def test_the_loss_is_found_in_the_output():
    class WithOutput(LossWrapper):
        def forward(self, x, y):
            output = self.module(x)
            return {"output": output, "losses": (None, self.loss_fn(output, y))}

    args = randn(0, 4, 6), randn(1, 4, 3)
    expected = nn.functional.mse_loss(mlp()(args[0]), args[1])
    trivial = pipeline(TrivialLossWrapper(mlp(), nn.MSELoss()), args, None, {"module.1": END})
    model, spec = WithOutput(mlp(), nn.MSELoss()), {"output": False, "losses": (False, True)}
    for pipe in (trivial, pipeline(model, args, output_loss_value_spec=spec)):
        assert pipe.info().has_loss_and_backward
        assert_same(pipe.loss_fn(pipe(*args)), expected)
    with pytest.raises(ValueError, match="output_loss_value_spec"):
        pipeline(model, args, output_loss_value_spec={"output": True})


def test_bad_arguments_are_named():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad)

    class Quantised(nn.Linear):
        def forward(self, x):
            return Rounded.apply(super().forward(x))

    args = (randn(0, 4, 6),)
    with pytest.raises(ValueError, match="not both"):
        pipeline(mlp(), args, split_spec={"1": END}, split_policy=lambda gm: gm)
    with pytest.raises(ValueError, match="`split_spec` names '7'"):
        pipeline(mlp(), args, split_spec={"7": END})
    with pytest.raises(ValueError, match=r"names '0.wieght'.*'0.weight'"):
        pipeline(mlp(), args, multi_use_param_spec={"0.wieght": MultiUseParameterConfig.TRANSMIT})
    with pytest.raises(TypeError, match="`mb_args` must be a tuple"):
        pipeline(mlp(), args[0])
    with pytest.raises(ValueError, match="from 0 to 0"):
        pipeline(mlp(), args).get_stage_module(1)
    with pytest.raises(spmd.TraceError, match=r"autograd\.Function"):
        pipeline(Quantised(6, 3).double(), args)


@pytest.mark.parametrize(
    ("schedule", "config"),
    [
        ("ScheduleGPipe", "TRANSMIT"),
        ("Schedule1F1B", "REPLICATE"),
        ("ScheduleInterleaved1F1B", "REPLICATE"),
    ],
)
def test_stages_train_under_torchs_schedules(ranks, schedule, config):
    def job():
        from torch.distributed import pipelining

        def batch(seed):
            return torch.randint(11, (2, 8, 5), generator=torch.Generator().manual_seed(seed))

        rank, is_looped = dist.get_rank(), "Interleaved" in schedule
        model, plain = Tied(), Tied()
        model.head.weight.data += rank  # the first stage's values count
        ids, labels = batch(0)[:, :2]
        pipe = pipeline(
            model,
            (ids,),
            {"labels": labels},
            {f"blocks.{i}": BEGINNING for i in ((1, 2, 3) if is_looped else (2,))},
            multi_use_param_spec=MultiUseParameterConfig[config],
            output_loss_value_spec=True,
        )
        stages = [pipe.build_stage(i, "cpu") for i in range(rank, pipe.num_stages, 2)]
        runner = getattr(pipelining, schedule)(stages if is_looped else stages[0], 4, pipe.loss_fn)
        own = {name: p for stage in stages for name, p in stage.submod.named_parameters()}
        opts = [torch.optim.SGD(each, 0.1) for each in (own.values(), plain.parameters())]
        for step in range(3):
            (ids, labels), losses = batch(step), []
            if rank == 0:
                runner.step(ids, labels=labels)
            else:
                runner.step(target=labels, losses=losses, return_outputs=False)
            expected = plain(ids, labels=labels)
            expected.backward()
            if losses:
                assert_same(torch.stack(losses).mean(), expected)
            for opt in opts:
                opt.step()
                opt.zero_grad()
        assert_same(snapshot(own), snapshot({name: plain.get_parameter(name) for name in own}))
        return list(own)

    first, last = ranks(2).run(job)
    assert "embedding.weight" in first and ("head.weight" in last) == (config == "REPLICATE")
