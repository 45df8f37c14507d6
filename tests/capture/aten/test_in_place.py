"""Custom ops that write to their arguments."""

import pytest
import torch
from torch import Tensor, nn

import spmd
from tests import oracle

pytestmark = pytest.mark.filterwarnings("ignore:spmd cannot run")


@torch.library.custom_op("tests::track_", mutates_args=["means", "spare"])
def track_(
    x: Tensor, means: list[Tensor], spare: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    if x.isnan().any():
        means[0].zero_()
        raise ValueError("a NaN")
    for each in means:
        each.lerp_(x.sum(0)[: len(each)] / rows, 0.25)
    return means[0].sum(), means[1] * 2


track_.register_fake(lambda x, means, spare, rows: (x.new_empty(()), torch.empty_like(means[1])))


@torch.library.custom_op("tests::add_twice_", mutates_args=["x"])
def add_twice_(x: Tensor, other: Tensor, *, alpha: float) -> None:
    """The second time, `other` may have changed."""
    for _ in range(2):
        x.add_(other.clone(), alpha=alpha)


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = oracle.mlp()
        self.register_buffer("means", torch.ones(3, 2, dtype=torch.float64))

    def forward(self, x):
        total, doubled = track_(x, [self.means[:, 1], self.means[1:, 0]], None, x.shape[0])
        shifted = x.clone()
        add_twice_(shifted[:, 1:], shifted[:, :-1], alpha=0.5)
        return self.mlp(shifted) * total + doubled.sum() + x[:, :3]


def step(model, opt, x, y):
    loss = oracle.train(model, opt, x, y)
    for each in model.parameters():
        add_twice_(each.data, each.data, alpha=-0.01)
    return loss


def build():
    return oracle.with_sgd(Tracking())


def _in_each_mode():
    for name in ("replicate", "fully_shard", "default"):
        mode = oracle.MODES[name]()
        compiled, objects = spmd.compile(parallel_mode=mode, backend="eager")(step), build()
        oracle.check(step, build, lambda c, r: oracle.regression(c, r, 3 + c), mode=mode, calls=3)
    x, y = oracle.regression(0, mode.data_rank)
    compiled(*objects, x, y)
    before = oracle.snapshot(objects)
    with pytest.raises((ValueError, spmd.SpmdError), match="a NaN"):
        compiled(*objects, x * torch.nan, y)
    oracle.assert_same(oracle.snapshot(objects), before)


def test_writes_equal_the_plain_steps_and_wait_for_the_commit(ranks):
    ranks(2).run(_in_each_mode)


def test_a_value_that_is_read_later_is_not_overwritten():
    def step(w, x):
        product = x @ w
        kept, spent = product.clone(), x @ w
        add_twice_(product, x, alpha=1.0)
        add_twice_(spent, x, alpha=1.0)
        return product, kept, spent

    spent = []

    def backend(gm, example_inputs):
        spent.extend(n.args[3] for n in gm.graph.nodes if n.target is spmd.ir.calls.call)
        return gm.forward

    oracle.check(
        step, lambda: [oracle.randn(0, 3, 3)], lambda c, r: [oracle.randn(c, 4, 3)], backend=backend
    )
    assert spent == [[], [0]]
