"""A step that calls `Module.to`, as routers do to compute in float32."""

import pytest
import torch

import spmd
from tests.oracle import assert_same, check, regression, snapshot, train, with_sgd


def _converting(dtype):
    def step(model, opt, x, y):
        model[2].to(dtype)
        return train(model, opt, x, y)

    return step


def test_a_conversion_that_changes_nothing_is_followed_and_another_is_refused():
    check(_converting(torch.float64), calls=3)
    model, opt = with_sgd()
    before = snapshot(model)
    with pytest.raises(spmd.TraceError, match=r"(?s)model\[2\].to.*to torch.float32.*first call"):
        spmd.compile(backend="eager")(_converting(torch.float32))(model, opt, *regression(0, 0))
    assert_same(snapshot(model), before)
