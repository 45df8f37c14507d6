import functools

import pytest

from tests.capture.loops import LOOPS
from tests.oracle import MODES, check


@pytest.mark.parametrize("name", LOOPS)
def test_loop_equals_the_plain_step_in_one_process(name):
    LOOPS[name](check)


def _in_mode(name, mode):
    LOOPS[name](functools.partial(check, mode=MODES[mode]()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LOOPS)
def test_loop_equals_the_plain_step_on_two_ranks(ranks, name, mode):
    ranks(2).run(_in_mode, name, mode)
