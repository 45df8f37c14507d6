import json
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from torch._inductor import config
from torch._inductor.decomposition import decompositions

from spmd.backends import cache, inductor, resolve
from tests.backends.test_inductor import assert_same, random, stack, trace, update

pytestmark = pytest.mark.filterwarnings("error:Inductor could not compile")


@pytest.fixture
def entries(monkeypatch):
    """An empty folder for the entries. The libraries stay in Inductor's cache, for speed."""
    folder = Path(tempfile.mkdtemp(dir=Path(cache.cache_folder("kernels")).parent))
    monkeypatch.setattr(cache, "cache_folder", lambda name: str(folder))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def compiles(monkeypatch):
    """Takes a function, and counts how often it calls Inductor."""
    calls, compile_graph = [], inductor.compile_graph
    monkeypatch.setattr(
        inductor, "compile_graph", lambda *args: calls.append(1) or compile_graph(*args)
    )

    def count(run, *args):
        calls.clear()
        run(*args)
        return len(calls)

    return count


def updates():
    """Compiles and checks a graph with a back end that has seen nothing, as in a new process."""
    args = random(5, 3), random(5, 3), torch.tensor(0.5, dtype=torch.float64)
    gm = trace(update, *args)
    assert_same(gm, resolve("inductor")(gm, []), *args)


def multiplies():
    gm = stack(2)
    assert_same(gm, resolve("inductor")(gm, []), random(3, 4), random(4, 4))


def sweeps(factor=2):
    def kernel(weight, gradient):
        weight.copy_(weight - factor * gradient)
        return []

    gm = trace(kernel, random(2**20), random(2**20), mode="symbolic")
    assert_same(gm, resolve("inductor").compile_kernel(gm), random(37), random(37))


@pytest.mark.parametrize("run", [updates, multiplies, sweeps])
def test_a_kept_kernel_runs_without_inductor(run, entries, compiles):
    assert [compiles(run), compiles(run)] == [1, 0]


@pytest.mark.parametrize("cores", [1, 2])
def test_kernels_are_built_in_one_library_for_each_core(cores, entries, compiles, monkeypatch):
    def step(x, weight):
        return [(((x + cores) @ weight).relu() @ weight) * x]

    def run():
        gm = trace(step, random(3, 4), random(4, 4))
        assert_same(gm, resolve("inductor")(gm, []), random(3, 4), random(4, 4))

    monkeypatch.setattr(inductor, "_own_cores", lambda: cores)
    assert [compiles(run), compiles(run)] == [1, 0]
    (file,) = entries.iterdir()
    libraries = json.loads(file.read_text().partition("\n")[2])["libraries"].values()
    assert (len(libraries), len({path for path, *_ in libraries})) == (3, cores)


def test_another_constant_is_another_kernel(entries, compiles):
    assert [compiles(sweeps, factor) for factor in (2, 3, 2, 3)] == [1, 1, 0, 0]


def test_no_entry_serves_other_settings_or_another_installation(entries, monkeypatch):
    def is_found():
        return cache.KernelCache().load(key) is not None

    keys, save = [], cache.KernelCache.save
    monkeypatch.setattr(cache.KernelCache, "save", lambda *a: keys.append(a[1]) or save(*a))
    updates()
    (key,) = keys
    assert is_found()
    for change in (
        {"cpp.simdlen": 1},
        {"post_grad_custom_post_pass": lambda graph: None},
        {"post_grad_custom_post_pass": threading.Lock()},  # which cannot even be copied
        {"fx_graph_cache": False},
    ):
        with config.patch(change):
            assert not is_found(), change
    for change in (
        lambda patch: patch.setenv("ATEN_ANY_SETTING", "1"),
        lambda patch: patch.setitem(decompositions, torch.ops.aten.sin.default, lambda x: x),
        lambda patch: patch.setattr(torch, "get_num_threads", lambda: 64),
        lambda patch: patch.setattr(cache.generated, "_installation", lambda: "another torch"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert not is_found()
    assert is_found()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"arg0_1", b"arg1_1")]
)
def test_a_damaged_entry_is_made_again(damage, entries, compiles):
    updates()
    (file,) = entries.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles(updates), compiles(updates)] == [1, 0]


def test_an_entry_whose_library_has_changed_is_not_used(entries, compiles, monkeypatch):
    updates()
    monkeypatch.setattr(cache.generated, "_checksum", lambda path: "of other bytes")
    assert compiles(updates) == 1


def test_an_entry_that_cannot_be_written_costs_only_time(entries, compiles):
    updates()
    (file,) = entries.iterdir()
    file.unlink()
    file.mkdir()
    assert compiles(updates) == 1
    assert list(entries.iterdir()) == [file]
