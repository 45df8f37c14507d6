import os
import platform

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from spmd.backends import eager
from spmd.backends.cpu import filter_gradients, grouped, heap, native
from spmd.ir.routing import grouped_mm
from spmd.passes.context import Context, Setting
from tests import oracle
from tests.modes.mixtures import by_hand

needs_vectors = pytest.mark.skipif(not native.processor().lanes, reason="needs AVX2 or AVX-512")


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


@needs_vectors
@settings(max_examples=60, derandomize=True, deadline=None)
@given(pairs(1, 7), pairs(1, 3), pairs(0, 3), pairs(0, 6), st.booleans(), st.booleans())
def test_the_gradients_of_filters_are_exact_on_integers(
    window, stride, padding, beyond, is_depthwise, is_channels_last
):
    torch.manual_seed(0)
    groups, sides = 16 if is_depthwise else 1, [a + b for a, b in zip(window, beyond, strict=True)]
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    image = torch.randn(3, 16, *sides).round().contiguous(memory_format=layout)
    weight = torch.randn(16, 16 // groups, *window).round()
    gradient = torch.randn_like(F.conv2d(image, weight, None, stride, padding, 1, groups)).round()
    args = gradient, image, weight, [16], stride, padding, [1, 1], False, [0, 0], groups, [True] * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filter_gradients, "_PATCH_ELEMENTS", 2**14)
        ours = filter_gradients.convolution_backward(*args)
    assert all(map(torch.equal, ours, torch.ops.aten.convolution_backward(*args)))


class Spy:
    """The eager back end, which notes the kernels that were chosen."""

    def __init__(self):
        self.kernels, self.ops = [], []

    def __call__(self, gm, inputs):
        self.kernels += [node.meta["kernel"] for node in gm.graph.nodes if "kernel" in node.meta]
        self.ops += [node.target for node in gm.graph.nodes]
        return eager(gm, inputs)


@needs_vectors
def test_convolutions_train_as_they_do_plainly():
    def build():
        torch.manual_seed(0)
        first = nn.Conv2d(16, 16, 5, padding=2, groups=16)
        dilated = nn.Conv2d(16, 16, 5, padding=4, dilation=2, groups=16)
        return oracle.with_sgd(nn.Sequential(first, dilated, nn.Conv2d(16, 192, 2, 2), nn.Tanh()))

    def batch(call, rank):
        shapes = (5, 16, 14, 14), (5, 192, 7, 7)
        return [oracle.randn(call, *shape, dtype=torch.float32) for shape in shapes]

    oracle.check(build=build, batch=batch, calls=2, tol=1e-5, backend=(spy := Spy()))
    assert spy.kernels == [filter_gradients.convolution_backward] * 2


def test_experts_train_as_they_do_plainly_though_some_get_no_token():
    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(vocab_size=32, use_cache=False, **sizes, **heads)
        return oracle.with_sgd(transformers.MixtralForCausalLM(config))

    def step(model, opt, ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    def batch(call, rank):
        return [torch.arange(3)[None] + call]

    oracle.check(step, build, batch, calls=2, tol=1e-6, backend=(spy := Spy()))
    assert spy.ops.count(grouped_mm) >= 6

    def unrouted():
        return oracle.with_sgd(by_hand({"between": lambda rows: rows - rows.mean(0)}))

    oracle.check(build=unrouted, calls=2, backend=(spy := Spy()))
    assert len(spy.kernels) >= 4


def test_grouped_products_in_both_forms_and_layouts():
    torch.manual_seed(0)
    rows, gradient = torch.randn(9, 8).round(), torch.randn(9, 16).round()
    ends = torch.tensor([0, 4, 4, 7], dtype=torch.int32)
    groups = F.one_hot(torch.tensor([1, 1, 1, 1, 3, 3, 3, 4, 4]))[:, :4].float()
    for weight in (torch.randn(4, 8, 16).round(), torch.randn(4, 16, 8).round().mT):
        inputs = rows.clone().requires_grad_(), weight.clone().requires_grad_()
        expected = torch.einsum("rg,rk,gkn->rn", groups, *inputs)
        assert torch.equal(grouped._GROUPED(rows, weight, ends), expected)
        ours = grouped._gradients(rows, weight, ends, gradient)
        assert all(map(torch.equal, ours, torch.autograd.grad(expected, inputs, gradient)))
        assert ours[1].stride() == weight.stride()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_heap_is_left_alone_for_plans_budgets_and_users_own_settings(monkeypatch):
    calls = []
    libc = type("Libc", (), {"mallopt": staticmethod(lambda *args: calls.append(args))})
    monkeypatch.setattr(heap.ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(os, "environ", {"MALLOC_TRIM_THRESHOLD_": "0"})
    heap.keep_freed_memory(None, Context())
    os.environ.clear()
    heap.keep_freed_memory(None, Context(memory_budget=1))
    heap.keep_freed_memory(None, Context(setting=Setting(is_plan=True)))
    assert not calls
    heap.keep_freed_memory(None, Context())
    assert len(calls) == 2
