import dataclasses
import os
from unittest import mock

import pytest
import torch
from torch import fx

from spmd.comm import local_peers
from spmd.cost.collective_benchmark import fit_level
from spmd.cost.measure import this_job, this_machine
from spmd.cost.model import CostModel, Group
from spmd.cost.op_benchmark import OpBenchmark, Trial

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [2, 6])
def test_the_cost_model_gives_back_the_measured_times_by_each_route(size):
    level = fit_level(None, size, [[1e-3, 3e-3, 2e-3, 7e-3, 1e-4, 5e-4]])
    costs = CostModel(dataclasses.replace(this_machine(CPU, 1), network=(level,)), fused=False)
    group = Group("data", size, 1)
    assert costs.collective_seconds("all_gather", 2**21, group, "activation") == pytest.approx(
        1.5e-3, 1e-4
    )
    assert costs.collective_seconds("all_reduce", 0, group, "activation") == pytest.approx(1e-4)
    assert costs.collective_seconds("all_reduce", 2**21, group) == pytest.approx(5e-4, rel=1e-4)
    halves = [("reduce_scatter", "gradient"), ("all_gather", "parameter")]
    seconds = sum(costs.collective_seconds(kind, 2**23, group, purpose) for kind, purpose in halves)
    assert seconds == pytest.approx(7e-3, rel=1e-4)


@pytest.mark.parametrize("switch", ["0", "1"])
def test_two_threads_take_the_routes_that_ranks_would(monkeypatch, switch):
    monkeypatch.setenv(local_peers.SWITCH, switch)
    (level,) = this_machine(CPU, 2).network
    assert level.exchanges and (level.sums is not None) == local_peers.is_possible()


def _measures_two_machines():
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        return this_job(CPU).network


def test_ranks_agree_on_a_level_within_machines_and_one_between(ranks):
    first, *others = ranks(4).run(_measures_two_machines)
    assert [level.ranks for level in first] == [2, 4] and others == [first] * 3


def test_ops_are_timed_in_turns_and_once():
    order, benchmark = [], OpBenchmark(turn_bytes=2)
    trials = [Trial(name, 1, lambda name=name: lambda: order.append(name)) for name in "aba"]
    benchmark.run(trials)
    assert benchmark.seconds(trials[0]) > 0 and "".join(order) == "ab" * 4


def test_an_op_that_refuses_made_up_values_is_modelled():
    graph = fx.Graph()
    node = graph.call_function(torch.ops.aten.linalg_inv.default, (graph.placeholder("x"),))
    for each in graph.nodes:
        each.meta["val"] = torch.empty(4, 4)
    hardware = this_machine(CPU, 1)
    modelled = CostModel(dataclasses.replace(hardware, is_here=False), fused=False).op_seconds(
        [node]
    )[node]
    assert CostModel(hardware, fused=False).op_seconds([node])[node] == modelled > 0


def test_measured_rates_stay_under_tf32():
    hardware = this_machine(torch.device("cpu"), 1)
    assert hardware.with_tf32().rate("float64") == hardware.rate("float64") > 0
