import torch
import torch.distributed as dist

from spmd.ir import collectives
from spmd.passes.context import Context
from spmd.passes.optimise.dedup import dedup_collectives
from tests.passes.graphs import all_reduce, randn, trace


def all_reduces_left(fn):
    torch.manual_seed(dist.get_rank())
    x = randn(3)
    gm = trace(lambda _, x: fn(x), [], x)
    torch.manual_seed(dist.get_rank())
    expected = gm(x.clone())
    dedup_collectives(gm, Context())
    torch.manual_seed(dist.get_rank())
    outputs = gm(x.clone())
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    assert len({output.data_ptr() for output in outputs}) == len(outputs)
    targets = [node.target for node in gm.graph.nodes]
    assert targets.count(collectives.wait) == targets.count(collectives.all_reduce)
    return targets.count(collectives.all_reduce)


def count(ranks, fn):
    return ranks(2).run(all_reduces_left, fn)[0]


def test_two_identical_all_reduces_become_one(ranks):
    assert count(ranks, lambda x: [all_reduce(x) * all_reduce(x)]) == 1


def test_inputs_that_are_computed_alike_count_as_one(ranks):
    assert count(ranks, lambda x: [all_reduce(x * 2) * all_reduce(x * 2)]) == 1


def test_two_returned_results_stay_two_tensors(ranks):
    assert count(ranks, lambda x: [all_reduce(x), all_reduce(x)]) == 1


def test_different_operations_and_inputs_stay(ranks):
    assert count(ranks, lambda x: [all_reduce(x), all_reduce(x, op="max"), all_reduce(x * 2)]) == 3


def test_random_inputs_are_not_equal(ranks):
    assert count(ranks, lambda x: [all_reduce(torch.rand_like(x)) for _ in range(2)]) == 2


def test_a_value_that_is_changed_in_place_is_reduced_again(ranks):
    def step(x):
        y = x * 2
        first = all_reduce(y)
        y[:1].add_(1)
        return [first, all_reduce(y)]

    assert count(ranks, step) == 2
