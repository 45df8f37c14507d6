"""A parameter that is sharded along two mesh dimensions is whole for one block at a time."""

import pytest
import torch
from torch import nn

import spmd
from spmd import DTensorExpandMode, Hybrid
from tests import oracle
from tests.planning.models import train


class Block(nn.Module):
    """The scales have fewer rows than there are ranks, so their columns are sharded."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.scales = (
            nn.Linear(width, width),
            nn.Parameter(torch.randn(1, width, width)),
        )

    def forward(self, x):
        return self.linear(x).tanh() @ self.scales[0] / len(self.linear.weight)


def sharded_twice(inner):
    return Hybrid(*(DTensorExpandMode(parallel_style="fully_shard", size=n) for n in (None, inner)))


@pytest.mark.parametrize("inner", [1, 16])
def test_neither_weights_nor_gradients_pile_up(inner):
    def above_state(blocks):
        with torch.device("meta"):
            model = nn.Sequential(*(Block(4096) for _ in range(blocks)))
            values = model, torch.optim.SGD(model.parameters()), torch.empty(1, 4096)
        step = spmd.compile(parallel_mode=sharded_twice(inner), backend="eager")(train)
        plan = spmd.plan(step, values, world_size=32, hardware="h100", exact=True).to_json()
        return plan["peak_bytes"] - plan["state_bytes"], plan["state_bytes"]

    (few, held), (many, more) = above_state(4), above_state(8)
    assert many - few <= 2.1 * (more - held)  # the shards of the gradients, and a copy of them


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1GiB"}])
def test_it_trains_as_on_one_device(ranks, options):
    def step(model, opt, x, update):
        model(x).square().mean().backward()
        if update:
            opt.step()
            opt.zero_grad()

    def build():
        torch.manual_seed(0)
        return oracle.with_sgd(nn.Sequential(*(Block(7) for _ in range(3))).double(), momentum=0)

    def batch(call, rank):
        return oracle.randn(10 * call + rank, 3, 7), call != 1

    def job():
        oracle.check(step, build, batch, mode=sharded_twice(2), calls=4, **options)

    ranks(4).run(job)
