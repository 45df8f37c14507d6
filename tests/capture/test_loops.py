import functools

import pytest

from tests.capture.loops import LOOPS
from tests.oracle import MODES, check


@pytest.mark.parametrize("name", LOOPS)
def test_loop_equals_the_plain_step_in_one_process(name):
    LOOPS[name](check)


def _in_mode(name, mode, **options):
    LOOPS[name](functools.partial(check, mode=MODES[mode](), **options))


@pytest.mark.rotate("mode", keep=2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LOOPS)
def test_loop_equals_the_plain_step_on_two_ranks(ranks, name, mode):
    ranks(2).run(_in_mode, name, mode)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("accumulation_across_calls", "fully_shard"),
        ("gan", "replicate"),
        ("batch_norm_called_twice", "default"),
        ("a_short_last_batch", "shard_update"),
    ],
)
def test_a_sample_of_the_loops_under_inductor(ranks, name, mode):
    ranks(2).run(_in_mode, name, mode, backend="inductor")
