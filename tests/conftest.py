import gc
import os
from collections import defaultdict

import hypothesis
import pytest
import torch

from tests.pool import Pool

os.environ["SPMD_VERIFY"] = "1"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of every test")


def pytest_collection_modifyitems(config, items):
    """Under `rotate("mode")`, each case of the other parameters takes the next modes in turn."""
    if config.getoption("exhaustive"):
        return
    tables = defaultdict(lambda: defaultdict(list))
    for item in items:
        if marker := item.get_closest_marker("rotate"):
            others = repr({**item.callspec.params, marker.args[0]: None})
            tables[item.function, marker.kwargs.get("keep", 1)][others].append(item)
    left_out = {item for item in items if item.get_closest_marker("exhaustive")}
    for (_, keep), table in tables.items():
        for turn, cases in enumerate(table.values()):
            first = turn * keep % len(cases)
            left_out.update((cases[first:] + cases[:first])[keep:])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # collections then skip all that the imports made


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _pools():
    pools = {}
    yield pools
    for each in pools.values():
        each.close()


@pytest.fixture(scope="session")
def ranks(_pools):
    """`ranks(2).run(fn, *args)` runs `fn` on the shared pool of that size."""
    return lambda size: _pools.setdefault(size, Pool(size))


@pytest.fixture(autouse=True)
def _rest_pools(_pools):
    yield
    for each in _pools.values():
        each.rest()
