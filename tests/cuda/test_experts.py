"""A mixture's all-to-alls match on NCCL ranks, and its host waits once for each forward pass."""

from unittest import mock

import pytest
import torch

import spmd
from spmd.comm.transports import rows
from tests.cuda.harness import IS_NULL, counting, nccl_calls, to_gpu
from tests.modes import mixtures

LAYERS, TOKENS, CHOICES, WIDTH = 1, 12, 2, 16


def _balanced(counts, read=rows.read_counts):
    """The null GPU computes none, so these are supplied. The read is still made, and counted."""
    return read(counts).fill_(TOKENS * CHOICES // counts[0].numel())


def _steady(dtype):
    model = mixtures.published("gpt_oss", num_hidden_layers=LAYERS).cuda()
    opt, mode = torch.optim.SGD(model.parameters(), 0.1), spmd.ExpertParallel()
    step = spmd.compile(parallel_mode=mode, backend="eager", param_dtype=dtype)(mixtures.train)
    batch = to_gpu(mixtures.tokens(0, mode.data_rank))
    with mock.patch.object(rows, "read_counts", _balanced):
        step(model, opt, *batch)
        step(model, opt, *batch)
        torch.cuda.synchronize()
        with counting() as counts, nccl_calls() as calls:
            step(model, opt, *batch)
    return counts.syncs, [call.count for call in calls if call.op == "send"]


@pytest.mark.skipif(not IS_NULL, reason="It reads the null GPU's records.")
def test_each_layer_waits_for_the_device_once(gpus):
    """In bfloat16 the grouped products have a kernel, and in float32 the host loops."""
    for syncs, sent in (*gpus(2).run(_steady, torch.bfloat16), *gpus(2).run(_steady, None)):
        assert syncs == LAYERS
        assert sent.count(TOKENS * CHOICES // 2 * WIDTH) == LAYERS * 4 * 2
