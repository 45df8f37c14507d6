"""What the CUDA target makes of attention is exact, given kernels that do as they are told."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from spmd.backends import attention
from spmd.backends.attention import Saved, run_math
from spmd.backends.cuda.attention import _choose
from spmd.ir.attention import Spec
from tests import oracle


def both_passes(run, inputs, spec):
    out, *kept = run(*inputs[:3], spec, None)
    return [out, *run(*inputs[:3], spec, Saved(inputs[3], out, *kept, False))[:3]]


@pytest.mark.parametrize("band", [(None, 0), (None, None), (1, 0), (1, 2), (None, 1), (2, -1)])
def test_every_pattern_of_padding(band, monkeypatch):
    used = set()

    def stand_in(query, key, value, spec, saved):
        used.add(spec.kernel)
        if spec.kernel == "flash":
            spec = Spec(left=spec.left, right=spec.right, scale=spec.scale)
        else:
            assert key.shape[1] == query.shape[1]
            spec = Spec(spec.bias, right=0 if spec.right == 0 else None, scale=spec.scale)
        return run_math(query, key, value, spec, saved)

    monkeypatch.setattr(attention, "KERNELS", {"flash": stand_in, "efficient": stand_in})
    masks = torch.tensor(list(itertools.product([False, True], repeat=5)))[:, None, None]
    inputs = [oracle.randn(i, 32, heads, 5, 8) for i, heads in enumerate([4, 2, 2, 4])]
    spec = Spec(None, masks, None, None, *band, scale=0.3, kernel="efficient", unmasked="flash")
    for each in (spec, spec._replace(key_mask=masks.view(8, 4, 1, 5).repeat(4, 1, 1, 1))):
        oracle.assert_same(both_passes(_choose, inputs, each), both_passes(run_math, inputs, each))
    assert used == {"efficient" if band == (2, -1) else "flash"}


def flash_by_maths(query, key, value, saved, is_causal, scale, window_size_left, window_size_right):
    """As flash is documented: the last query lines up with the last key."""
    assert min(window_size_left or 0, window_size_right or 0) >= 0
    ahead, right = key.shape[1] - query.shape[1], 0 if is_causal else window_size_right
    left = None if window_size_left is None else window_size_left - ahead
    spec = Spec(left=left, right=None if right is None else right + ahead, scale=scale)
    return run_math(*(x.transpose(1, 2) for x in (query, key, value)), spec, saved)


@pytest.mark.parametrize("band", [(None, 0), (None, None), (2, 0), (1, 2), (2, None)])
def test_flash_on_a_run_of_queries(band, monkeypatch):
    def forward(*args, **options):
        out, logsumexp, *_ = flash_by_maths(*args[:3], None, args[8], **options)
        return out.transpose(1, 2), logsumexp, None, None, None

    def backward(grad, *args, **options):
        saved = Saved(grad.transpose(1, 2), None, None, None, None, False)
        return [
            x.transpose(1, 2) for x in flash_by_maths(*args[:3], saved, args[10], **options)[:3]
        ]

    ops = SimpleNamespace(
        _flash_attention_forward=SimpleNamespace(default=forward),
        _flash_attention_backward=SimpleNamespace(default=backward),
    )
    monkeypatch.setattr(attention, "aten", ops)
    monkeypatch.setattr(attention, "KERNELS", {"flash": attention.KERNELS["flash"]})
    masks = torch.tensor(list(itertools.product([False, True], repeat=7)))[:, None, None]
    inputs = [oracle.randn(i, 128, 2, length, 8) for i, length in enumerate([3, 7, 7, 3])]
    for start, mask in itertools.product((0, 1, 4), (None, masks)):
        spec = Spec(None, mask, None, None, *band, 0.3, unmasked="flash")
        spec = spec._replace(start=start)
        oracle.assert_same(both_passes(_choose, inputs, spec), both_passes(run_math, inputs, spec))
