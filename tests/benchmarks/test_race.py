import pytest
import torch

from benchmarks import memory, race, report
from benchmarks.workloads import WORKLOADS


def test_speed_ups_pair_the_steps_of_one_round():
    def rows(ours, theirs):
        return {"replicate": {"seconds": ours}, "ddp": {"seconds": theirs}}

    results = {"a": rows([1, 10, 3], [2, 20, 90]), "b": rows([1, 1, 1], [8, 8, 8])}
    ratios = report.speedups(results)
    assert ratios == {"replicate over ddp": {"a": 2, "b": 8, "geometric mean": pytest.approx(4)}}


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_a_contender_that_trains_differently_ends_the_race(wrong):
    rows = {"ddp": {"losses": [2.0, 1.0]}, "replicate": {"losses": [2.0, wrong]}}
    with pytest.raises(SystemExit, match="replicate and ddp differ"):
        race.check_losses(WORKLOADS["bert"], rows)


@pytest.mark.skipif(not memory.settled(), reason="needs glibc's mallinfo2")
def test_the_peak_counts_a_temporary():
    before = memory.settled()
    peak = memory.peak_during(lambda: torch.ones(2**24).sin_().sum())
    assert peak - before == pytest.approx(2**26, rel=0.05)
