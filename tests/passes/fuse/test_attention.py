"""Attention as one op equals the plain step, and its mask is known."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import spmd
from spmd.ir.attention import Spec, attention, attention_backward, attention_nodes
from spmd.partition import Strategy
from tests import oracle
from tests.partition import simulate, test_rules
from tests.passes.fuse import models


def check(family, kind, mode=None, lengths=(8, 8), tol=1e-9, **options):
    seen = models.Seen()

    def batch(call, rank):
        return [models.batch(kind, 10 * call + rank, lengths[call])]

    def build():
        return oracle.with_sgd(models.model(family, **options).double(), momentum=0)

    oracle.check(models.train, build, batch, mode=mode, calls=len(lengths), passes=[seen], tol=tol)
    return {each[1:] for each in seen}


# These models' norms round to float32.
ROUNDED = {"tol": 1e-6}


@pytest.mark.parametrize(
    ("family", "kind", "options", "found"),
    [
        ("Llama", "plain", {"lengths": (8, 6, 11)}, (2, None, 0)),
        ("Llama", "left", {"use_cache": True}, (2, None, 0, "key_mask")),
        ("Qwen3", "packed", {}, (2, None, 0, "query_ids")),
        ("Mistral", "packed", {"sliding_window": 3}, (2, 2, 0, "query_ids")),
        ("Mistral", "holes", {"sliding_window": 3}, (2, 2, 0, "key_mask")),
        ("GPT2", "right", {}, (4, None, 0, "key_mask")),
        ("Bert", "right", {}, (4, None, None, "key_mask")),
    ],
)
def test_a_models_mask_is_known(family, kind, options, found):
    assert check(family, kind, num_hidden_layers=1, **options) == {found}


def test_a_learned_bias_gets_its_gradient():
    check("T5", "right")


def in_every_mode():
    check("GPT2", "left", spmd.DataParallel("fully_shard"), num_hidden_layers=1)
    check("GPT2", "packed", spmd.DTensorExpandMode(), (8, 6), num_hidden_layers=1)
    check("Bert", "holes", spmd.PipelineParallel(microbatches=2))
    found = check("Llama", "left", spmd.TensorParallel(), num_hidden_layers=1, **ROUNDED)
    assert found == {(1, None, 0, "key_mask")}
    three = {"num_attention_heads": 6, "num_key_value_heads": 3, "width": 24}  # which are copied
    check("Llama", "packed", spmd.TensorParallel(), num_hidden_layers=1, **three, **ROUNDED)


def test_every_mode_equals_the_plain_step(ranks):
    ranks(2).run(in_every_mode, deadline=100)


class Attend(nn.Module):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.attend = nn.Linear(6, 3 * 8, dtype=torch.float64), attend

    def forward(self, x):
        return self.attend(*self.project(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4))


def sequences(call, rank):
    torch.manual_seed(call)  # for the plain step's dropout
    return [oracle.randn(call + 10 * rank, 2, 5, 6)]


def descend(model, opt, x):
    loss = model(x).sin().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def penalise(model, opt, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().mean().backward()
    opt.step()
    opt.zero_grad()


def dropping(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)


def encoder():
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(6, 2, dropout=0.3, batch_first=True, dtype=torch.float64)
    layer.forward = lambda x: nn.MultiheadAttention.forward(layer, x, x, x, need_weights=False)[0]
    return layer


@pytest.mark.parametrize(
    ("step", "build"),
    [
        (descend, lambda: Attend(dropping)),
        (descend, lambda: Attend(lambda *qkv: dropping(*qkv).view(4, 5, 4).mul_(2))),
        (descend, lambda: Attend(lambda *qkv: checkpoint(dropping, *qkv, use_reentrant=False))),
        (descend, lambda: Attend(lambda *qkv: checkpoint(dropping, *qkv, use_reentrant=True))),
        (penalise, lambda: Attend(dropping)),
        (descend, encoder),
    ],
)
def test_dropout_equals_the_plain_steps_for_the_same_draws(step, build):
    names = []

    def note(gm):
        names.extend(str(node.target) for node in gm.graph.nodes)
        return gm

    oracle.check(step, lambda: oracle.with_sgd(build()), sequences, calls=2, gm_transformation=note)
    assert "spmd.attention.default" in names


@pytest.mark.parametrize(
    ("kind", "p", "found"),
    [
        ("plain", 0.1, ("flash", 2, None, 0)),
        ("right", 0.0, ("flash", 2, None, 0)),
        ("right", 0.1, ("efficient", 4, None, 0, "bias")),  # short, padded and with dropout
    ],
)
def test_a_plan_for_gpus_has_their_kernel(kind, p, found):
    made = models.model("Llama", width=64, num_hidden_layers=1, attention_dropout=p).bfloat16()
    seen, drawn = models.Seen(), []

    def note_draws(gm, context):
        drawn.extend(node for node in gm.graph.nodes if "bernoulli" in str(node.target))

    step = spmd.compile(passes=[seen, note_draws])(models.train)
    arguments = *oracle.with_sgd(made, momentum=0), models.batch(kind, 0)
    spmd.plan(step, arguments, world_size=2, hardware="h100")
    assert set(seen) == {found} and not drawn


def test_the_op_on_shards_equals_the_whole_op():
    query, key, bias = (oracle.randn(0, *s) for s in [(3, 4, 5, 2), (3, 2, 5, 2), (1, 4, 5, 5)])
    spec = Spec(bias, oracle.randn(1, 3, 1, 1, 5) > 0, right=1, keep=query @ query.mT > 0)
    out, *saved = attention(query, key, -key, *spec)
    for op, args in {
        attention: (query, key, -key, *spec),
        attention_backward: (query.sin(), query, key, -key, out, *saved, True, *spec),
    }.items():
        test_rules.check(op, args, {}, 2)


def test_a_kernel_that_draws_is_split_alike_in_both_passes():
    def step(x, grad):
        spec = Spec(dropout_p=0.5, kernel="efficient")
        saved = attention(x, x, x, *spec)
        return [attention_backward(grad, x, x, x, *saved, False, *spec)[0]]

    sources = [{}, {"placements": (Shard(1),)}]
    gm = simulate.trace(step, [torch.randn(2, 4, 5, 8) for _ in sources], sources)
    graph = simulate.partition_all(gm, [2], [Strategy("same")])[0].gm.graph
    assert [node.args[1].meta["val"].shape[1] for node in attention_nodes(graph)] == [4, 4]


def test_plain_maths_stays_if_it_was_asked_for():
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    seen = models.Seen()
    oracle.check(descend, lambda: oracle.with_sgd(Attend(attend)), sequences, passes=[seen])
    assert not seen


def test_values_may_be_narrower_than_keys():
    def step(model, opt, x):
        query, key, value = model(x).split([8, 8, 4], -1)
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        out.view(-1).square().sum().backward()
        opt.step()
        opt.zero_grad()
        return out

    def build():
        torch.manual_seed(0)
        return oracle.with_sgd(nn.Linear(3, 20).double(), lr=0.01)

    seen = models.Seen()
    oracle.check(step, build, lambda call, rank: [oracle.randn(call, 2, 2, 5, 3)], passes=[seen])
    assert seen
