"""ContextParallel equals one device, and its ranks hold and compute only their share."""

import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import spmd
from spmd.backends import attention as kernels
from spmd.backends.cpu import native
from spmd.ir import collectives
from spmd.ir.attention import Spec, attention, attention_backward, math_backward, math_forward
from spmd.ir.nodes import tensors_in
from spmd.partition.context.tokens import causal_shard
from tests import oracle
from tests.capture import test_higher_order as higher_order
from tests.passes.fuse import models

LENGTH = 23  # which no other size is, and no number of ranks divides


class Graphs(list):
    """A pass that keeps each program's nodes."""

    def __call__(self, gm, context):
        self.append(spmd.ir.copy_graph(gm.graph))

    __hash__ = object.__hash__

    def of_whole_length(self, length=LENGTH):
        """The floating values with all of the sequence, but for attention's own."""
        graph = self[-1]
        learned = spmd.ir.nodes.descendants(spmd.ir.inputs(graph, spmd.ir.Role.PARAMETER))
        return [
            (node.name, tuple(value.shape))
            for node in graph.nodes
            for value in tensors_in(node.meta.get("val"))
            if node in learned and value.is_floating_point() and value.ndim in (2, 3)
            if value.shape[:2] == (2, length) or value.shape[0] in (length, 2 * length)
        ]

    def squares(self, length=LENGTH):
        values = (v for node in self[-1].nodes for v in tensors_in(node.meta.get("val")))
        return [value.shape for value in values if list(value.shape).count(length) > 1]

    def count(self, op):
        return len(self[-1].find_nodes(op="call_function", target=op))


def check(*args, gathers=(), mode=None, **options):
    """`oracle.check`, where just the layers that `gathers` names may cause a warning."""
    graphs = Graphs()
    options["passes"] = [graphs, *options.get("passes", ())]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        oracle.check(*args, mode=mode or spmd.ContextParallel(), **options)
    said = [text for text in oracle.user_warnings(caught) if "gather" in text]
    assert all(any(f" in {name}," in text for name in gathers) for text in said), said
    assert all(any(f" in {name}," in text for text in said) for name in gathers), said
    return graphs


def predict(model, opt, inputs):
    """In float64, which the models' own losses are not."""
    ids = inputs["input_ids"]
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits = model(**inputs, **extra).logits
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    opt.step()
    opt.zero_grad()
    return loss


def check_model(
    family,
    kind,
    optimizer=oracle.with_sgd,
    lengths=(LENGTH,) * 5,
    step=predict,
    config=None,
    **options,
):
    def build():
        return optimizer(models.model(family, **{"num_hidden_layers": 1} | (config or {})).double())

    def batch(call, rank):
        return [models.batch(kind, 10 * call + rank, lengths[call])]

    return check(step, build, batch, calls=len(lengths), **options)


THREE_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "width": 12}
PLAIN = {"optimizer": functools.partial(oracle.with_sgd, momentum=0)}  # which takes one program
WINDOWS = {
    "num_hidden_layers": 2,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}


def with_own_loss(model, opt, inputs):
    loss = model(**inputs, labels=inputs["input_ids"]).loss
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


class Net(nn.Module):
    """One attention, with `between` before it and `after` behind it."""

    def __init__(self, heads=2, width=4, between=None, after=None, attend=None):
        super().__init__()
        torch.manual_seed(0)
        self.heads, self.between, self.after = heads, between and between(), after
        self.attend = attend or (
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)
        )
        self.first, self.qkv = nn.Linear(5, 6), nn.Linear(6, 3 * heads * width)
        self.places, self.last = nn.Parameter(torch.randn(1, 40, 6)), nn.Linear(heads * width, 6)

    def forward(self, x):
        x = self.first(x) + self.places[:, : x.shape[1]]
        x = x if self.between is None else self.between(x)
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.last(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x if self.after is None else self.after(x)


def fit(model, opt, x):
    y = model(x)
    loss = y.sin().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss, y.detach()[..., :1].unsqueeze(0)


def check_net(net=None, lengths=(LENGTH,) * 3, step=fit, **options):
    def batch(call, rank):
        return [oracle.randn(10 * call + rank, 2, lengths[call], 5)]

    def build():
        return oracle.with_sgd(Net(**net or {}).double(), momentum=0)

    return check(step, build, batch, calls=len(lengths), **options)


class Convolved(nn.Conv1d):
    def __init__(self):
        super().__init__(6, 6, 3, groups=6)

    def forward(self, x):
        return super().forward(F.pad(x.mT, (2, 0))).mT


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(6, 6, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


class Prefixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 6))

    def forward(self, x):
        return torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)


def written_out(q, k, v):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def shifted(x):
    return (x[:, 1:] - x[:, :-1] * F.pad(x, (0, 0, 1, -2)))[:, x.shape[1] // 2 :]


def test_language_models_equal_one_device(ranks):
    def job():
        chunks = [spmd.passes.ChunkLogits(min_classes=8)]
        mode = spmd.ContextParallel(parallel_style="shard_update")
        graphs = check_model("Bert", "right", oracle.with_adamw, passes=chunks, mode=mode)
        assert graphs.count(collectives.all_to_all) == 8
        assert not graphs.of_whole_length() and not graphs.squares()
        # These two compute a sum over the tokens in float32.
        options = {"mode": spmd.ContextParallel(parallel_style="fully_shard"), "tol": 1e-6, **PLAIN}
        cases = [
            check_model("Gemma3", "packed", config=WINDOWS | THREE_HEADS, **options),
            check_model("Qwen3", "plain", step=with_own_loss, passes=chunks, tol=1e-6, **PLAIN),
            check_model("T5", "right", **PLAIN),
        ]
        assert not any(each.of_whole_length() or each.squares() for each in cases)

    ranks(2).run(job)


def test_ops_along_the_sequence(ranks):
    def job():
        graphs = check_net({"between": Prefixed, "after": lambda x: x[:, -1]}, (LENGTH - 1,) * 3)
        assert not graphs.of_whole_length()
        graphs = check_net({"attend": written_out, "after": shifted})
        assert not graphs.of_whole_length() and not graphs.squares()
        net = {"between": Convolved, "after": lambda x: x.mean(1)}
        graphs = check_net(net, gathers=["model.between"])
        assert not [name for name, _ in graphs.of_whole_length() if "mm" in name]
        check_net({"between": Recurrent}, (5, 5), gathers=["model.between"])

    ranks(2).run(job)


def test_flex_attention_runs_by_heads(ranks):
    def job():
        def build():
            return oracle.with_sgd(higher_order.Flex().double(), momentum=0)

        with mock.patch.object(higher_order.flex, "_validate_device"):  # for a CPU's gradients
            graphs = check(oracle.train, build, higher_order.sequences, calls=2)
        calls = graphs[-1].find_nodes(op="call_function", target=spmd.ir.calls.call)
        assert [node.meta["val"][0].shape[1:3] for node in calls] == [(2, 5)] * 2

    ranks(2).run(job)


def test_lengths_that_vary_with_heads_that_do_not_divide(ranks):
    def job():
        graphs = check_net({"heads": 3}, (9, 12, 17, 23, 1))
        assert len(graphs) == 3  # the first call's, a symbolic one, and that of one token

    ranks(2).run(job)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_run_of_queries_sees_the_right_keys(dtype, monkeypatch):
    monkeypatch.setattr(kernels, "_MASKED_QUERIES", 16)
    grad, query, key, value = (
        oracle.randn(i, 2, 2 - i // 2, 100, 16, dtype=dtype) for i in range(4)
    )
    padding, ids = oracle.randn(5, 2, 1, 1, 100) > -1, torch.arange(100).view(1, 1, 1, 100) // 30
    bands = (None, 0), (9, 0), (9, 4), (9, None), (None, None)
    has_own = dtype is torch.float32 and native.processor().lanes
    for (left, right), kernel in itertools.product(bands, ["cpu", *["blocked"] * bool(has_own)]):
        rows = slice(40, 77)
        whole = Spec(None, padding, ids.mT, ids, left, right, 0.25, kernel=kernel)
        spec = whole._replace(query_ids=ids.mT[:, :, rows], start=rows.start)
        only_rows = torch.zeros_like(grad)
        only_rows[:, :, rows] = grad[:, :, rows]
        out = math_forward(query, key, value, whole)[0]
        first, *others, _ = math_backward(only_rows, query, key, value, False, whole)
        inputs = query[:, :, rows], key, value
        saved = attention(*inputs, *spec)
        grads = attention_backward(grad[:, :, rows], *inputs, *saved, False, *spec)
        expected = [out[:, :, rows], first[:, :, rows], *others]
        oracle.assert_same([saved[0], *grads[:3]], expected, 1e-9 if dtype.itemsize == 8 else 1e-5)


def test_causal_work_is_even():
    query = torch.empty(1, 3, 8192, 8, device="meta")
    for count, window in itertools.product((2, 3, 8), (None, 512, 4096)):
        seen = torch.arange(1, 8193).clamp(max=window or 8192)
        work = [each.sum() for each in seen.split(causal_shard(query, window, count).sizes)]
        assert max(work) < 1.01 * min(work)


def test_dropout_differs_between_the_ranks_tokens(ranks):
    def job():
        def attend(q, k, v):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

        @spmd.compile(parallel_mode=spmd.ContextParallel(), backend="eager")
        def step(model, x):
            y = model(x)
            y.sum().backward()
            return y.detach()

        model = Net(heads=3, attend=attend, after=nn.Dropout(0.5))
        y = step(model, torch.ones(2, 24, 5))
        kept = y != 0
        assert 0.35 < kept.float().mean() < 0.65 and not kept[:, :12].equal(kept[:, 12:])
        torch.testing.assert_close(model.last.bias.grad, 2.0 * kept.sum((0, 1)))
        return y, model.qkv.weight.grad.clone()

    oracle.assert_same(*map(list, ranks(2).run(job)), 0)


def test_with_a_tensor_and_a_pipeline_dimension(ranks):
    def job():
        mode = spmd.Hybrid(spmd.ContextParallel(2), spmd.TensorParallel())
        graphs = check_model("Llama", "left", lengths=(LENGTH,) * 2, mode=mode, **PLAIN)
        # Keys and values are repeated, which the backward pass does again.
        assert graphs.count(collectives.all_to_all) == 10 and not graphs.of_whole_length()
        mode = spmd.Hybrid(spmd.PipelineParallel(2, microbatches=2), spmd.ContextParallel(2))
        config = THREE_HEADS | {"num_hidden_layers": 2}
        check_model("Llama", "plain", lengths=(LENGTH,) * 2, mode=mode, config=config, **PLAIN)

    ranks(4).run(job)


def test_errors(ranks):
    def job():
        step = spmd.compile(parallel_mode=spmd.ContextParallel(), backend="eager")
        with pytest.raises(
            spmd.PartitionError, match=r"no attention.*scaled_dot_product_attention"
        ):
            step(oracle.train)(*oracle.with_sgd(), *oracle.regression(0, 0))
        with pytest.raises(spmd.RankError, match="x"):
            step(fit)(*oracle.with_sgd(Net().double()), oracle.randn(dist.get_rank(), 2, 8, 5))

    ranks(2).run(job)
    with pytest.raises(TypeError, match="parallel_style='fully_shard'"):
        spmd.ContextParallel("fully_shard")
    with pytest.raises(ValueError, match="one ContextParallel, not 2"):
        spmd.Hybrid(spmd.ContextParallel(2), spmd.ContextParallel(2))
