"""Runs every rule: the op on shards, in each way that the rule allows, must equal the whole op."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch._decomp import decomposition_table
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from spmd.partition import Strategy, placement
from spmd.partition.call import Call
from spmd.partition.decompositions import DECOMPOSITIONS, OF_CLASSES
from spmd.partition.rules import RULES, builder_for, rule_for
from tests.partition.simulate import partition_all, piece, run_all, single_op

aten = torch.ops.aten
UNINITIALISED = {"empty", "empty_like", "new_empty"}
MAKE_INPUTS = {"empty", "randn", "randn_like", "randint"}
# An op with no CPU kernel runs as its definition.
KERNELS = {
    op: decomposition_table[op]
    for op in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
}


def x(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def unit(*shape):
    return torch.empty(shape, dtype=torch.float64).uniform_(0.1, 0.9).requires_grad_()


def ints(high, *shape):
    return torch.randint(high, shape)


def activations(a, b, c):
    functions = [F.elu, F.gelu, F.hardshrink, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu]
    functions += [F.mish, F.sigmoid, F.silu, F.softplus, F.softshrink, F.tanh, F.relu, F.logsigmoid]
    return [*(f(x(a, b)) for f in functions), unit(a, b).logit(), F.prelu(x(a, b, c), x(b))]


def arithmetic(a, b, c):
    p, q, mask = x(a, 1, c), x(b, c), ints(2, b, 1).bool()
    results = [p + q, p + 2, p + 0, p - q, aten.rsub(p, q), 1 - p, p * q, p / unit(c), -p, p.exp()]
    results += [p.lerp(q, 0.3), p.addcmul(q, x(c)), p.addcdiv(q, unit(c)), p.where(mask, q)]
    results += [q.masked_fill(mask, value) for value in (0, 3, x())]
    with torch.no_grad():
        p, q = p.detach(), q.detach()
        results += [p // q, p.div(q, rounding_mode="floor"), aten.add.Scalar(p, 2), p.long()]
        z = torch.complex(q, q)
        results += [aten.copy(q, x(c)), aten.alias(p), p.detach(), z.conj(), torch.polar(q, q)]
        results += [torch.view_as_complex(torch.view_as_real(z)), p.max(q), p.view(torch.int64)]
    return [*results, x(a, b).clone(), x(a, b).float(), aten._neg_view(x(a, b))]


def factories(a, b, c):
    p, size = unit(a, b).detach(), (a, b, c)
    likes = [torch.empty_like, torch.zeros_like, torch.ones_like, torch.rand_like, torch.randn_like]
    likes += [aten.zero, aten.uniform, aten.normal_functional, aten.exponential, torch.bernoulli]
    news = [torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn]
    news += [p.new_empty, p.new_zeros, p.new_ones]
    results = [
        *(f(p) for f in likes),
        *(f(size) for f in news),
        torch.full(size, 2.0),
        ints(5, a, b),
    ]
    results += [
        torch.full_like(p, 2),
        torch.randint_like(p, 4),
        p.new_full(size, 3),
        aten.fill(p, 2),
    ]
    results += [
        aten.bernoulli.p(p, 0.3),
        torch.normal(p, p),
        torch.normal(0, 1, size),
        torch.poisson(p),
    ]
    return [*results, p.multinomial(1), aten.native_dropout(x(a, b), 0.5, True)[0]]


def reshapes(a, b, c):
    p = x(a, b, 2 * c)
    results = [
        p.view(a * b, -1),
        p.view(a, b, 2, c),
        p.view(b, a, c, 2),
        p.view(-1),
        p.unsqueeze(1),
    ]
    results += [aten.reshape.default(p, (a, -1)), x(a, 1, b).squeeze(), x(a, 1, b).squeeze((0, 1))]
    results += [p.permute(2, 0, 1), p.transpose(0, -1), x(a, b).t(), x(a, 1).expand(c, -1, b)]
    return [
        *results,
        p.repeat(2, 1, 3, 1),
        p.repeat(2, 1, 1),
        p.unfold(2, 2, 1),
        p.diagonal(0, 0, 2),
    ]


def cuts(a, b, c):
    p = x(a, b + 1, c)
    results = [p[:, 1:], p[:, ::2], aten.slice(p, 0, 0, a), p[:, 1], *p.unbind(2), *p.split(2, 1)]
    results += [*p.split([1, b], 1), *p.unsafe_split(2, 1), p.flip(1), p.roll(1, 2), p.roll(2)]
    results += [torch.cat([p, x(a, 2, c), x(0)], 1), torch.cat([p, p]), torch.stack([p, p], 1)]
    results += [p.slice_scatter(x(a, b, c), 1, 1), p.select_scatter(x(a, c), 1, 0), p.tril()]
    return [*results, p.triu(1), F.pad(p, (1, 0)), F.pad(p, (0, 0, 1, -1), value=2)]


def reductions(a, b, c):
    p = x(a, b + 1, c)
    functions = [torch.sum, torch.nansum, torch.mean, torch.amax, torch.amin, torch.logsumexp]
    results = [f(p, dim, keep) for f in functions for dim, keep in ((1, False), ((0, -1), True))]
    results += [p.sum(), p.mean(), p.max(), p.min(), p.max(1)[0], p.min(0, True)[0], p.prod(1)]
    return [*results, p.argmax(1), p.argmin(), (p > 1).any(1), (p > -1).all(), (p > 0).sum(0)]


def moments(a, b, c):
    p = x(a, b + 1, c)
    results = [p.var(1), p.std((0, 1), keepdim=True), *torch.var_mean(p, 1, correction=0)]
    orders = (0, 1, 2, 3, -2, math.inf, -math.inf)
    results += [torch.linalg.vector_norm(p.detach(), order, (0, 1)) for order in orders]
    return [*results, *torch.std_mean(p), p.norm()]


def scans(a, b, c):
    p = x(a, 2 * b, c)
    results = [p.softmax(1), p.log_softmax(-1), aten._safe_softmax(p, 0), p.cumsum(1), F.glu(p, 1)]
    results += [p.detach().histc(3, -1, 1)]
    results += [p.sort(1)[0], p.topk(2, 1)[0], p.cummax(0)[0], p.cummin(2)[0]]
    return [*results, p.detach().cumprod(1), p.detach().logcumsumexp(1)]


def indexing(a, b, c):
    p, rows = x(a, b, c), torch.arange(a)
    results = [
        p[ints(a, c, 2)],
        p[:, ints(b, a)],
        p[ints(a, b, 1), :, ints(c, 2)],
        p[rows, ints(b, a)],
    ]
    results += [p[rows[:, None], ints(b, 1, c)], x(a, a)[rows, rows], p[rows.flip(0), ints(b, a)]]
    results += [
        p.index_put((rows, ints(b, a)), x(c)),
        p.index_put((torch.randperm(a),), x(a, 1, c)),
    ]
    with torch.no_grad():
        results += [p.index_put((ints(2, a, b).bool(),), x()), aten._unsafe_index(p, [ints(a, b)])]
        results += [aten._unsafe_index_put(p, [ints(a, 2)], x(2, b, c), True)]
        results += [torch.bucketize(p, x(b).sort()[0]), torch.isin(ints(5, a, b), ints(5, c))]
    results += [
        F.embedding(ints(b, a, 2), x(b, c), 0, scale_grad_by_freq=by) for by in (False, True)
    ]
    return results


def scatters(a, b, c):
    p, index, order = x(a, b, c), ints(b, a, 3, c), torch.randperm(b)
    distinct = torch.rand(a, b, c).argsort(1)
    results = [
        p.gather(1, index),
        p.gather(1, index[:1, :, 1:]),
        p.scatter(1, distinct, x(a, b, c)),
    ]
    results += [
        p.scatter(1, index, 2),
        p.scatter_add(1, index, x(a, 3, c)),
        p.index_fill(1, order[:1], 2),
    ]
    results += [p.detach().scatter_reduce(1, index, x(a, 3, c).detach(), "amax")]
    return [*results, p.index_select(1, ints(b, 4)), p.index_copy(1, order, x(a, b, c))]


def products(a, b, c):
    results = [x(a, b) @ x(b, c), x(2, a, b).bmm(x(2, b, c)), x(a, b) @ x(b), x(a) @ x(a)]
    results += [x(c).addmm(x(a, b), x(b, c), beta=2), x(a).addmv(x(a, b), x(b))]
    return [*results, x(a, 1).baddbmm(x(3, a, b), x(3, b, c), alpha=2)]


def solves(a, b, c):
    square = unit(a, 1, c, c) + c * torch.eye(c)
    solve = torch.linalg.solve_triangular
    results = [solve(square, x(a, b, c, 2), upper=False, unitriangular=True)]
    results += [solve(square[0, 0], x(a, b, c), upper=True, left=False)]
    return [*results, torch.fft.fftn(x(a, b, c), dim=(0, 2)).real, fft_and_back(x(a, b, c + 1))]


def fft_and_back(p):
    return torch.fft.irfft(torch.fft.rfft(p))


def searches(a, b, c):
    (rows, order), values = torch.randn(a, b, c).sort(), torch.randn(a, b, 4)
    results = [torch.searchsorted(rows, values, right=True), torch.searchsorted(rows[0, 0], values)]
    shuffled = rows.gather(2, order.argsort(2))
    return [*results, torch.searchsorted(shuffled, values, sorter=order)]


def grouped_products(a, b, c):
    rows, weights = (torch.randn(shape, requires_grad=True) for shape in [(8, 24), (2, 24, 24)])
    return [F.grouped_mm(rows, weights, offs=torch.tensor([a, 8], dtype=torch.int32))]


def attention(a, b, c):
    def attend(heads, mask=None, **options):
        q, k, v = x(a, 2 * b, c, 4), x(a, heads, c, 4), x(a, heads, c, 4)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)

    masks = x(a, 1, c, c).detach(), x(c, c).detach(), x(1, 2 * b, c, c).detach()
    return [attend(b, is_causal=True), attend(1), *(attend(2 * b, mask) for mask in masks)]


def convolutions(a, b, c):
    image = x(a, 2 * b, 4, 3)
    results = [F.conv2d(image, x(c, 2 * b, 2, 2), x(c), 2, 1), F.conv1d(x(a, b, 4), x(c, b, 2))]
    results += [F.conv2d(image, x(2 * c, b, 1, 1), groups=2)]
    results += [F.conv_transpose2d(image, x(2 * b, c, 2, 2), x(c)), F.unfold(image, 2)]
    return [*results, F.grid_sample(image, x(a, 2, 2, 2), align_corners=False)]


def pools(a, b, c):
    results = []
    for n, smooth in ((1, ["linear"]), (2, ["bilinear", "bicubic"]), (3, ["trilinear"])):
        p = x(a, b, *[3] * n)
        results += [F.pad(p, [1] * 2 * n, mode) for mode in ("reflect", "replicate")]
        results += [
            F.interpolate(p, 4, mode=mode) for mode in ("nearest", "nearest-exact", *smooth)
        ]
        kinds = ("avg", "adaptive_avg", "max", "adaptive_max") if n > 1 else ()
        results += [getattr(F, f"{kind}_pool{n}d")(p, 2) for kind in kinds]
    return results


def norms(a, b, c):
    p, w = x(a, 2 * b, c + 1), x(2 * b)
    results = [F.layer_norm(p, [c + 1], x(c + 1), x(c + 1)), F.layer_norm(p, p.shape[1:])]
    results += [
        F.group_norm(p, b, w, w),
        F.group_norm(p, 1, w),
        F.batch_norm(p, None, None, w, w, True),
    ]
    mean, variance = x(2 * b).detach(), unit(2 * b).detach()
    results += [F.batch_norm(p, mean, variance, w, w)]
    with torch.no_grad():
        for training in (True, False):
            aten._native_batch_norm_legit_functional(p, w, w, mean, variance, training, 0.1, 1e-5)
        aten._native_batch_norm_legit_no_training(p, w, None, mean, variance, 0.1, 1e-5)
        aten._native_batch_norm_legit.no_stats(p, None, None, True, 0.1, 1e-5)
    return results


def class_losses(a, b, c):
    results = []
    for reduction in ("none", "mean", "sum"):
        for rest in ((), (c, 2)):
            target = ints(b + 1, a + 1, *rest)
            target[0], target[-1] = -100, 0
            weight = unit(b + 1).detach() if c % 2 else None
            results += [F.nll_loss(x(a + 1, b + 1, *rest), target, weight, reduction=reduction)]
    return results


def element_losses(a, b, c):
    functions = [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss]
    functions += [F.binary_cross_entropy, F.binary_cross_entropy_with_logits]
    reductions = ("none", "mean", "sum")
    return [f(unit(a, b), unit(a, b).detach(), reduction=r) for f in functions for r in reductions]


CASES = [activations, arithmetic, factories, reshapes, cuts, reductions, moments, scans, indexing]
CASES += [scatters, products, attention, convolutions, pools, norms, class_losses, element_losses]
CASES += [solves, searches, grouped_products]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def detach(value):
            return value.detach().clone() if isinstance(value, torch.Tensor) else value

        def describe(value):
            return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value

        call = torch.fx.node.map_aggregate((args, kwargs or {}), detach)
        key = op, repr(torch.fx.node.map_aggregate(call, describe))
        self.calls.setdefault(key, (op, *call))
        return op(*args, **(kwargs or {}))


def calls_in(case, sizes):
    """The ATen calls of the case's forward and backward passes that have a rule."""
    with Calls() as recorder:
        results = [result for result in case(*sizes) if result.grad_fn]
        grads = [torch.randn_like(result) for result in results]
        torch.autograd.backward(results, grads)
    calls = [call for call in recorder.calls.values() if builder_for(call[0])]
    if case is norms:
        p, w = x(*sizes).detach(), x(sizes[-1]).detach()
        rstd = KERNELS[aten._fused_rms_norm.default](p, [len(w)], w, 1e-5)[1]
        calls.append((aten._fused_rms_norm.default, (p, [len(w)], w, 1e-5), {}))
        calls.append(
            (aten._fused_rms_norm_backward.default, (p, p, [len(w)], rstd, w, [True] * 2), {})
        )
    if case is reshapes:
        calls.append((aten.reshape.default, (x(*sizes).detach(), (-1, sizes[-1])), {}))
    return [call for call in calls if not call[0]._schema.is_mutable]


def ways(call, world):
    """Each operand and placement from which the op's rule, or else its decomposition, starts."""
    rule, seen = rule_for(call), []
    for i, value in enumerate(call.inputs):
        for dim, size in enumerate(() if value is None else value.shape):
            shard = placement.stationary(value.shape, dim, world)
            choice = rule and rule.from_input(call, i, shard)
            if choice and choice not in seen:
                seen.append(choice)
                yield call.operands[i], Shard(dim), True
            elif not choice and i == 0 and call.name in DECOMPOSITIONS | OF_CLASSES and size > 1:
                yield call.operands[i], Shard(dim), False
        is_float = value is not None and value.is_floating_point()
        if is_float and rule and rule.keeping(call, i, placement.SUM):
            yield call.operands[i], Partial(), True


def check(op, args, kwargs, world):
    expected = KERNELS.get(op, op)(*args, **kwargs)
    gm, node, tensors = single_op(op, args, kwargs, expected)
    call, placeholders = Call(node), gm.graph.find_nodes(op="placeholder")
    expected = (
        [expected] if isinstance(expected, torch.Tensor) else [e for e in expected if e is not None]
    )
    rule = rule_for(call)
    if rule and len(expected) == len(rule.outputs):  # leave out what only the backward op reads
        expected = [None if f is None else e for e, f in zip(expected, rule.outputs, strict=True)]
    for operand, how, by_rule in ways(call, world):
        for each in placeholders:
            each.meta["placements"] = (how if each is operand else Replicate(),)
        with warnings.catch_warnings():
            warnings.simplefilter("error" if by_rule else "ignore")
            parts = partition_all(gm, [world], [Strategy("same")])
        inputs = [
            [piece(t, p, [world], [rank]) for t, p in zip(tensors, part.inputs, strict=True)]
            for rank, part in enumerate(parts)
        ]
        where = f"{node.format_node()} with {operand} of {operand.meta['val'].shape} as {how!r}"
        try:
            results = run_all(parts, [world], inputs, {**KERNELS, aten.view.default: aten.reshape})
        except Exception as error:
            raise AssertionError(where) from error
        for outputs in results:
            for actual, wanted in zip(outputs, expected, strict=True):
                if wanted is not None and (call.is_random or call.name in UNINITIALISED):
                    assert actual.shape == wanted.shape, where
                elif wanted is not None:
                    tolerance = (
                        1e-5 if any(t.dtype == torch.float32 for t in (wanted, *tensors)) else 1e-9
                    )
                    torch.testing.assert_close(
                        actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=True, msg=where
                    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@settings(max_examples=2, phases=[Phase.generate])
@given(sizes=st.tuples(*[st.sampled_from([3, 2, 5, 4, 1])] * 3), world=st.sampled_from([2, 3]))
def test_an_op_on_shards_equals_the_whole_op(case, sizes, world):
    torch.manual_seed(0)
    for call in calls_in(case, sizes):
        if case is factories or call[0].overloadpacket.__name__ not in MAKE_INPUTS:
            check(*call, world)


def cuda_attention_calls():
    q, k = torch.empty(5, 4, 8, 16, device="meta"), torch.empty(5, 4, 8, 16, device="meta")
    bias = torch.empty(5, 4, 8, 8, device="meta")
    flash, efficient, cudnn = (
        getattr(aten, f"_scaled_dot_product_{kind}_attention").default
        for kind in ("flash", "efficient", "cudnn")
    )
    yield flash, (q, k, k)
    out, lse, *rest, _ = flash(q, k, k)
    yield (
        aten._scaled_dot_product_flash_attention_backward.default,
        ((out, q, k, k, out, lse, *rest[:4], 0.0, False, *rest[4:])),
    )
    yield efficient, (q, k, k, bias, True)
    out, *rest = efficient(q, k, k, bias, True)
    yield (
        aten._scaled_dot_product_efficient_attention_backward.default,
        ((out, q, k, k, bias, out, *rest, 0.0, [True] * 4)),
    )
    yield cudnn, (q, k, k, bias, True)
    out, lse, *rest, _ = cudnn(q, k, k, bias, True)
    yield (
        aten._scaled_dot_product_cudnn_attention_backward.default,
        ((out, q, k, k, out, lse, *rest[4:], bias, *rest[:4], 0.0, False)),
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_cuda_attention_kernels_give_the_shapes_that_their_rules_promise(dim):
    for op, args in cuda_attention_calls():
        gm, _, tensors = single_op(op, args, {}, op(*args))
        gm.graph.find_nodes(op="placeholder")[0].meta["placements"] = (Shard(dim),)
        output = gm.graph.output_node()
        output.args = ([n for n in output.args[0] if isinstance(n.meta["val"], torch.Tensor)],)
        output.meta["results"] = output.meta["results"][: len(output.args[0])]
        parts = partition_all(gm, [2], [Strategy("same")])
        inputs = [
            [piece(t, p, [2], [rank]) for t, p in zip(tensors, part.inputs, strict=True)]
            for rank, part in enumerate(parts)
        ]
        run_all(parts, [2], inputs)  # which checks each node's shape
        assert not parts[0].fallbacks


def test_every_rule_and_decomposition_has_a_check():
    ops = [call[0] for case in CASES for call in calls_in(case, (3, 2, 4))]
    ops += [op for op, _ in cuda_attention_calls()]
    assert {*RULES, *DECOMPOSITIONS, *OF_CLASSES} - {
        op.overloadpacket.__name__ for op in ops
    } == set()
