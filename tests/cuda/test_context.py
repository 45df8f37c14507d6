"""ContextParallel keeps the flash kernel, matches its NCCL calls, and never waits for the GPU."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import spmd
from tests import oracle
from tests.cuda import harness
from tests.passes.fuse import models


def step(model, opt, inputs):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return models.train(model, opt, inputs)


def run(family, kind, **options):
    """The attention of a step whose steady calls are seen to wait for nothing."""
    seen = models.Seen()

    def build():
        made = models.model(family, num_hidden_layers=1, **options)
        return oracle.with_sgd(made.to("cuda", torch.bfloat16), lr=0.01, momentum=0)

    def batch(call, rank):
        return [models.batch(kind, call, 23)]

    mode, objects, inputs = spmd.ContextParallel(), build(), harness.to_gpu(batch(0, 0))
    compiled = spmd.compile(parallel_mode=mode, backend="eager", passes=[seen])(step)
    for _ in range(3):
        compiled(*objects, *inputs)
    torch.cuda.synchronize()  # a host that is a whole step ahead waits for its checksums
    with harness.counting() as counts:
        compiled(*objects, *inputs)
    assert counts.nccl >= 8 and not counts.syncs
    if not harness.IS_NULL:
        harness.check(step, build, batch, mode=mode, tol=0.05)
    return set(seen)


def test_by_heads_and_by_queries(gpus):
    def job():
        three = {"width": 48, "num_attention_heads": 3, "num_key_value_heads": 1}
        assert run("Llama", "plain", width=64) == {("flash", 1, None, 0)}
        assert run("Mistral", "left", sliding_window=4, **three) == {("flash", 1, 3, 0)}

    gpus(2).run(job)
