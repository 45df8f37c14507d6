"""`torch.cond`, `flex_attention` and the other ops that take functions."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import spmd
from tests import oracle

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
MODES = ("replicate", "fully_shard", "default")


def like_cond(pred, if_true, if_false, operands, unused):
    """torch's own, which gives zeros to the other side's tensors, is too slow for each call."""
    if torch.compiler.is_compiling():
        return torch.cond(pred, if_true, if_false, operands)
    first, *others = (if_true if pred else if_false)(*operands)
    return first + sum(0 * each.sum() for each in unused), *others


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Sides(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.left, self.right = nn.Linear(6, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.double()

    def choose(self, x, pred):
        h = self.first(x)
        derived = h.sin()

        def left(h):  # which has no gradient where the other side is taken
            return (self.left(h) * derived).square().add(pred - 1.0).sqrt(), h.argmax(1)

        def right(h):
            out = self.right(h.detach()) / h.shape[0] + Reversed.apply(derived)
            return torch.where(out > -1, out, 0.25), h.argmin(1)

        out, best = like_cond(pred > 0.5, left, right, (h,), [*self.parameters()])
        return out + best[:, None]

    def forward(self, x):
        return checkpoint(self.choose, x, x[0, 0].clone(), use_reentrant=False)


def both_sides(call, rank):
    x, y = oracle.regression(call, rank, rows=4)
    x[0, 0] = 2.0 if (call + rank) % 2 else -90.0
    return x, y


def _cond_in_each_mode():
    warnings.filterwarnings("ignore", "spmd cannot run torch.cond")
    for name in MODES:
        backend, mode = oracle.Counting(), oracle.MODES[name]()

        def build():
            return oracle.with_sgd(Sides(), momentum=0, weight_decay=0.1)

        oracle.check(build=build, batch=both_sides, mode=mode, calls=4, backend=backend)
        assert backend.count == 1


def test_cond_in_each_mode(ranks):
    ranks(2).run(_cond_in_each_mode)


def test_a_checkpoint_saves_the_same_operands_when_parameters_are_cast():
    ours, theirs = oracle.with_sgd(Sides()), oracle.with_sgd(Sides().float())
    x, y = (each.float() for each in both_sides(1, 0))
    spmd.compile(backend="eager", param_dtype=torch.float32)(oracle.train)(*ours, x, y)
    oracle.train(*theirs, x, y)
    oracle.assert_same(oracle.snapshot(ours[0].float()), oracle.snapshot(theirs[0]), 1e-5)


def test_cond_equals_torchs_own():
    def step(model, opt, x, y):
        sides = lambda x: model[0](x)[:, :3].sin(), lambda x: model[2](x[:, :1].expand(-1, 7)).cos()
        loss = (torch.cond(x[0, 0] > 0, *sides, (x,)) - y).square().mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    oracle.check(step, batch=lambda call, _: both_sides(0, call), calls=3)


class Flex(nn.Module):
    """Grouped heads, a trained bias, and a mask for each row that is made in the step."""

    def __init__(self, width=4, **tiles):
        super().__init__()
        self.tiles = tiles
        torch.manual_seed(0)
        self.qkv, self.out = nn.Linear(6, 8 * width), nn.Linear(4 * width, 3)
        self.bias = nn.Parameter(torch.randn(4, 5))

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.qkv(x).view(rows, length, 8, -1).transpose(1, 2).split([4, 2, 2], 1)
        documents, gate = (x[:, :, 0] > 0).cumsum(1), x[:, :, 1].sigmoid()

        def is_seen(b, h, i, j):
            return (i >= j) & (documents[b, i] == documents[b, j])

        def scored(score, b, h, i, j):
            return score.tanh() * gate[b][j] + self.bias[h, (i - j) % 5] + j / length

        mask = flex.create_block_mask(is_seen, rows, None, length, length, x.device)
        options = {"enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
        out, aux = flex.flex_attention(q, k, v, scored, mask, kernel_options=self.tiles, **options)
        return self.out((out * aux.lse[..., None]).transpose(1, 2).flatten(2))


def sequences(call, rank, length=5):
    return oracle.randn(10 * call + rank, 2, length, 6), oracle.randn(call, 2, length, 3)


def _flex_in_each_mode():
    rows = []

    def backend(gm, example_inputs):
        calls = gm.graph.find_nodes(op="call_function", target=spmd.ir.calls.call)
        rows.extend(node.meta["val"][0].shape[0] for node in calls)
        return gm.forward

    def build():
        return oracle.with_sgd(Flex().double(), momentum=0)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(flex, "_validate_device", lambda *qkv: None)  # it refuses a CPU's gradients
        for name in MODES:
            mode = oracle.MODES[name]()
            oracle.check(build=build, batch=sequences, mode=mode, calls=1, backend=backend)
    return rows


def test_flex_attention_in_each_mode_runs_on_the_ranks_own_rows(ranks):
    assert ranks(2).run(_flex_in_each_mode) == [[2] * 6] * 2


def _looped(x):
    return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))


def _scanned(x):
    return torch._higher_order_ops.scan(lambda c, x: (c + x, c * x), x[0], x)


def _mapped(x):
    return torch._higher_order_ops.map(lambda x: x + 1, x)


def _side(function):
    return lambda x: torch.cond(x.sum() > 0, function, torch.sin, (x,))


def _branching_score(x):
    x = x.view(1, 1, 2, 2)
    return flex.flex_attention(x, x, x, lambda s, b, h, i, j: s if i > j else -s)


@pytest.mark.parametrize(
    "step, match",
    [
        *((each, "higher-order op .*Python loop") for each in (_looped, _scanned, _mapped)),
        (_side(lambda x: x.add_(1).clone()), "writes to an outer tensor"),
        (_side(lambda x: x[:1].clone()), "different shapes"),
        (_side(torch.rand_like), "draws random numbers"),
        (_side(lambda x: x * x.sum().item()), "needs a tensor's value.*Python's `if`"),
        (_branching_score, "needs a tensor's value in Python inside a function of flex"),
    ],
)
def test_what_is_refused_names_the_line(step, match):
    with pytest.raises(spmd.TraceError, match=f"(?s){match}") as caught:
        spmd.compile(backend="eager")(step)(torch.ones(4))
    assert "test_higher_order.py:" in str(caught.value)
