import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spmd
from tests.oracle import with_adamw
from tests.pipelining.models import Tied, tokens, train


@pytest.mark.parametrize("is_sharded", [False, True])
def test_another_stages_weight_gives_no_real_tensor_a_value(ranks, tmp_path, is_sharded):
    def job():
        mode, (model, opt) = spmd.PipelineParallel(size=2), with_adamw(Tied(2))
        mode = spmd.Hybrid(spmd.DataParallel("fully_shard"), mode) if is_sharded else mode
        spmd.compile(parallel_mode=mode, backend="eager")(train)(model, opt, *tokens(0))
        weights = [block.linear.weight for block in model.blocks]
        held, absent = sorted(weights, key=lambda weight: weight.is_meta)
        average = torch.zeros_like(held)
        for use in [
            lambda: average.add_(absent),
            lambda: average.lerp_(absent.data, 0.1),
            lambda: average.add_(0.1 * absent.detach()),
            lambda: average.add_(opt.state[absent]["exp_avg"]),
            lambda: torch._foreach_add_([average], [absent]),
        ]:
            # torch cannot detach a DTensor in inference mode.
            for context in [torch.no_grad] + [torch.inference_mode] * (not is_sharded):
                with context(), pytest.raises(spmd.SpmdError, match="another stage"):
                    use()
        if not is_sharded:
            with pytest.raises(spmd.SpmdError, match="another stage"):
                nn.functional.linear(average, absent)
        with torch.no_grad():  # each rank's own part of these is right
            for ours, theirs in zip(copy.deepcopy(weights), weights, strict=True):
                ours.lerp_(theirs, 0.1)
            absent.copy_(average)
        torch.save(model.state_dict(), path := tmp_path / str(dist.get_rank()))
        model.load_state_dict(torch.load(path))

    ranks(4 if is_sharded else 2).run(job)
