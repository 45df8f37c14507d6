import sys
from pathlib import Path

import pytest
import torch

from tests.cuda.harness import IS_NULL, GpuPool
from tests.cuda.nullgpu.__main__ import run

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """With no GPU, starts pytest again on the null one, which must be loaded before torch."""
    if torch.version.cuda is None or torch.cuda.is_available():
        return None
    paths = [Path(each.split("::")[0]).resolve() for each in config.args]
    if not all(path.is_relative_to(HERE) for path in paths):
        return None  # the other folders' tests expect no GPU
    assert not IS_NULL, "The null GPU is loaded, but torch does not see it."
    return run([sys.executable, "-m", "pytest", *config.invocation_params.args])


def pytest_runtest_setup(item):
    if item.get_closest_marker("no_gpu"):
        return
    if torch.version.cuda is None:
        pytest.skip("This is a CPU build of torch. These tests need a CUDA build, but no GPU.")
    if not torch.cuda.is_available():
        pytest.skip("There is no GPU. To use the null one, run `pytest tests/cuda` by itself.")
    if item.get_closest_marker("null_gpu") and not IS_NULL:
        pytest.skip("This reads what only the null GPU records.")


@pytest.fixture(scope="session")
def gpus(_pools):
    """`gpus(2).run(fn, *args)` runs `fn` on the shared pool of NCCL ranks of that size."""
    return lambda size: _pools.setdefault(("cuda", size), GpuPool(size))
