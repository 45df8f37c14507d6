"""Which part of a returned tensor each rank gets."""

import pytest
import torch
import torch.nn.functional as F

from spmd.ir import Input, Role
from spmd.partition import Strategy
from tests.partition.simulate import partition_all, run_all, trace

pytestmark = pytest.mark.filterwarnings("ignore:spmd cannot run")


def results(fn, rows, width):
    """The plain result of `fn` on a batch, and each rank's."""
    x = torch.randn(sum(rows), width, generator=torch.Generator().manual_seed(0)).double()
    sources = [{"input": Input(Role.BATCH, "x", batch_dim=0), "rows": rows}]
    parts = partition_all(trace(lambda x: [fn(x)], [x], sources), [len(rows)], [Strategy("joined")])
    outputs = run_all(parts, [len(rows)], [[each] for each in x.split(rows)])
    return fn(x), [each[0] for each in outputs]


def centred_running_sum(x):
    total = x.cumsum(0)
    return total - total.mean(0)


def symmetric(x):
    scores = x @ x.sin().T
    return scores.T + scores


WITH_ROWS = {
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "convolution": lambda x: F.conv1d(x[:, None], x.new_ones(2, 1, 3)),
    "attention over the batch": lambda x: (x @ x.T).softmax(1) @ x,
    "product with a batch statistic": lambda x: x @ (x.T @ x),
    "centred running sum": centred_running_sum,
    "symmetric scores": symmetric,
    "shuffle": lambda x: x[torch.arange(len(x)).roll(1)],
    "shuffle by gather": lambda x: x.gather(0, torch.arange(len(x)).roll(1)[:, None].expand_as(x)),
    "sort": lambda x: x.sort(0)[0],
}


@pytest.mark.parametrize("rows", [(2, 2), (3, 0, 1)])
@pytest.mark.parametrize("name", WITH_ROWS)
def test_a_result_with_a_batch_dimension_is_the_ranks_rows(name, rows):
    whole, pieces = results(WITH_ROWS[name], rows, width=8)
    torch.testing.assert_close(pieces, list(whole.split(rows)))


def test_a_single_row_stays_with_its_rank():
    whole, pieces = results(lambda x: (x @ x.new_ones(8, 3)).tanh(), (0, 1), width=8)
    torch.testing.assert_close(pieces, list(whole.split((0, 1))))


WITHOUT_ROWS = {
    "classes seen": lambda x: torch.zeros(4).scatter(0, x.argmax(1), 1.0),
    "table": lambda x: x.new_zeros(4, 4).index_copy(0, x[:, 0].argsort(), x),
    "histogram": lambda x: x.histc(4, -3, 3),
    "largest": lambda x: x.amax(0) + x.max() + x.norm(torch.inf) + x.norm(-torch.inf),
}


@pytest.mark.parametrize("rows", [(2, 2), (3, 0, 1)])
@pytest.mark.parametrize("name", WITHOUT_ROWS)
def test_a_length_that_equals_the_batchs_by_chance_is_not_split(name, rows):
    whole, pieces = results(WITHOUT_ROWS[name], rows, width=4)
    torch.testing.assert_close(pieces, [whole] * len(rows))
