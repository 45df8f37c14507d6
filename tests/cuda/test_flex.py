"""`flex_attention` on a GPU, where it is a fused kernel under either back end."""

import warnings

import pytest
import torch

import spmd
from tests import oracle
from tests.capture.test_higher_order import Flex, sequences
from tests.cuda.harness import IS_NULL, check, counting, to_gpu

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

SMALL = {f"BLOCK_{name}": 16 for name in ("M", "N", "M1", "N1", "M2", "N2")}  # quick to compile


def test_both_passes_are_fused_and_cost_no_sync():
    def build():
        return oracle.with_sgd(Flex(width=16, **SMALL).cuda(), momentum=0)

    def batch(call, rank):
        return [each.float() for each in sequences(call, rank, length=1024)]

    step, objects, given = spmd.compile(backend="eager")(oracle.train), build(), to_gpu(batch(0, 0))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "flex_attention will run unfused")
        step(*objects, *given)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with counting() as counts:
        step(*objects, *given)
    scores = 2 * 4 * 1024**2 * 4
    assert counts.syncs == 0 and torch.cuda.max_memory_allocated() - before < scores
    if not IS_NULL:
        check(build=build, batch=batch, calls=2, tol=1e-3)
