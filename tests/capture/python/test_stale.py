"""Whatever a step reads besides its arguments takes effect at the next call."""

import contextvars
import functools
import importlib
import json
import logging
import operator
import os
import sys
import types
from os.path import exists

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spmd
from spmd.capture import origins
from tests.oracle import Counting, assert_same, check, train

X = torch.arange(1.0, 4.0, dtype=torch.float64)


def follows(read, *changes):
    """After each change the step gives what the plain one does, and with none it traces nothing."""
    backend = Counting()
    step = spmd.compile(backend=backend)(lambda x: x * read())
    before = None
    for change in (lambda: None, *changes):
        change()
        actual = step(X)
        assert_same(actual, X * read())
        assert before is None or not torch.equal(actual, before)
        before, count = actual, backend.count
        assert_same(step(X), actual)
        assert backend.count == count
    return step, backend


def sets(owner, name, *values):
    return [functools.partial(setattr, owner, name, value) for value in values]


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    names = []

    def write(name, source, installed=False):
        folder = tmp_path / ("site-packages" if installed else "project")
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        if installed:
            monkeypatch.setattr(origins, "_LIBRARIES", (*origins._LIBRARIES, str(folder)))
        names.append(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def imports_it():
    import run_settings

    return run_settings.alpha


def imports_from_it():
    from run_settings import alpha

    return alpha


NAME = "alpha"
MODULE_READS = {
    "getattr": lambda m: getattr(m, NAME, 1.0),
    "hasattr": lambda m: m.alpha if hasattr(m, NAME) else 1.0,
    "vars": lambda m: vars(m).get(NAME, 1.0),
    "listed": lambda m: sum((v for k, v in vars(m).items() if k.startswith("al")), 1.0),
    "dir": lambda m: operator.attrgetter(NAME)(m) if NAME in dir(m) else 1.0,
    "globals": lambda m: m.by_globals(),
    "eval": lambda m: m.by_eval(),
    "sys.modules": lambda m: getattr(sys.modules["run_settings"], NAME, 1.0),
}
SETTINGS = """
def by_globals():
    return globals().get("al" + "pha", 1.0)
def by_eval():
    try:
        return eval("alpha")
    except NameError:
        return 1.0
"""


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("how", MODULE_READS)
def test_a_modules_attribute(how, installed, write_module):
    write_module("run_settings", SETTINGS, installed)
    module = importlib.import_module("run_settings")
    changes = [*sets(module, "alpha", 2.0, 3.0, 4.0), lambda: delattr(module, "alpha")]
    step, backend = follows(lambda: MODULE_READS[how](module), *changes)
    assert type(module) is types.ModuleType
    if how not in ("listed", "dir"):
        count, module.unread = backend.count, object()
        step(X)
        assert backend.count == count


def test_a_module_that_was_never_imported():
    module = types.ModuleType("made_by_hand")
    follows(lambda: getattr(module, NAME, 1.0), *sets(module, "alpha", 2.0, 3.0))


@pytest.mark.parametrize(
    "read", [imports_it, imports_from_it, lambda: importlib.import_module("run_settings").alpha]
)
def test_a_module_that_the_step_is_first_to_import(read, write_module):
    write_module("run_settings", "import torch\nalpha = torch.tensor(1.5)")
    other = types.ModuleType("run_settings")
    other.alpha = 7.0
    follows(
        read,
        lambda: sys.modules["run_settings"].alpha.add_(1),
        lambda: setattr(sys.modules["run_settings"], "alpha", 3.0),
        lambda: sys.modules.update(run_settings=other),
    )


def test_writes_to_a_module_are_replayed(write_module):
    write_module("run_settings", "def count():\n    globals()['b'] = globals().get('b', 0) + 2")
    module = importlib.import_module("run_settings")

    @spmd.compile(backend="eager")
    def step(x):
        vars(module).update(a=getattr(module, "a", 0) + 1)
        setattr(module, NAME, x * module.a)
        module.count()

    for _ in range(4):
        step(X)
    assert_same([module.a, module.b, module.alpha], [4, 8, X * 4])


LIBRARY = """
import random, torch
SCALE, OPTIONS, NEGATED, calls, seen = 1.0, {"shift": 0.0}, set(), 0, {}
def activation(x):
    return x
class Layer(torch.nn.Module):
    gain = 1.0
    def forward(self, x):
        x = -x if type(self) in NEGATED else x * OPTIONS.get("late", 1)
        return activation(x) * SCALE * self.gain * getattr(self, "extra", 1) + OPTIONS["shift"]
class Counter(torch.nn.Module):
    def forward(self, x):
        global calls
        calls += 1
        seen["last"] = calls
        return x * calls
class LayerDrop(torch.nn.Module):
    def forward(self, x):
        return x * (random.random() < 0.5)
"""


def test_the_state_of_an_installed_library(write_module):
    write_module("some_library", LIBRARY, installed=True)
    library = importlib.import_module("some_library")
    layer, counter, drop = library.Layer(), library.Counter(), library.LayerDrop()
    follows(
        lambda: layer(X),
        *sets(library, "SCALE", 2.0, 3.0),
        lambda: library.OPTIONS.update(shift=1.0),
        lambda: library.OPTIONS.update(late=2),
        lambda: library.NEGATED.add(library.Layer),
        *sets(library, "activation", torch.tanh),
        *sets(library.Layer, "gain", 5.0),
        *sets(library.Layer, "extra", 2),
        *sets(library.Layer, "forward", lambda self, x: -x),
    )
    step = spmd.compile(backend="eager")(lambda x: counter(x))
    assert_same([step(X) for _ in range(3)], [X, X * 2, X * 3])
    assert library.calls == library.seen["last"] == 3
    step, found = spmd.compile(backend="eager")(lambda x: drop(x)), []
    for run in (step, drop):
        library.random.seed(0)
        found.append([run(X) for _ in range(4)])
    assert_same(*found)


def test_a_patch_of_torch(monkeypatch):
    layer = nn.ReLU()
    follows(
        lambda: layer(X) * getattr(layer, NAME, 1.0),
        lambda: monkeypatch.setattr(F, "relu", lambda x, inplace: x.tanh()),
        lambda: monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x),
        lambda: monkeypatch.setattr(nn.Module, "alpha", 2.0, raising=False),
    )


@pytest.mark.parametrize("base", [object, nn.Module, dict])
def test_a_class_attribute_that_is_added_or_shadowed_later(base):
    class Parent(base):
        pass

    class Child(Parent):
        pass

    instance = Child()
    follows(
        lambda: getattr(instance, NAME, 1.0),
        *sets(Parent, "alpha", 2.0, 3.0),
        *sets(Child, "alpha", 4.0),
        *sets(instance, "alpha", 5.0),
        lambda: delattr(instance, "alpha"),
        lambda: delattr(Child, "alpha"),
    )
    follows(lambda: getattr(Child, "beta", 1.0), *sets(Parent, "beta", 2.0))


def test_a_context_variable():
    variable, table = contextvars.ContextVar("v"), contextvars.ContextVar("t", default={"a": 1.0})  # noqa: B039
    values = [functools.partial(variable.set, v) for v in (2.0, 3.0, 4.0, 5.0, X * 2, -X)]
    _, backend = follows(lambda: variable.get(1.0), *values)
    assert backend.count == 4
    get = table.get
    follows(lambda: get()["a"], lambda: get().update(a=2.0), lambda: table.set({"a": 3.0}))


def test_a_context_variable_that_the_step_sets():
    count, scoped = contextvars.ContextVar("count", default=0), contextvars.ContextVar("scoped")

    @spmd.compile(backend="eager")
    def step(x):
        count.set(count.get() + 1)
        token = scoped.set(x * count.get())
        result = scoped.get()
        scoped.reset(token)
        return result

    assert_same([step(X) for _ in range(3)], [X, X * 2, X * 3])
    assert count.get() == 3 and scoped.get(None) is None


FILE_TESTS = [
    lambda path: path.exists(),
    lambda path: path.is_file(),
    lambda path: os.path.exists(path),
    lambda path: os.path.isfile(str(path)),
    lambda path: exists(path),
    lambda path: os.access(path, os.R_OK),
    lambda path: len(os.listdir(path.parent)),
    lambda path: len(list(path.parent.glob("*"))),
    lambda path: sum(len(files) for *_, files in os.walk(path.parent)),
]


@pytest.mark.parametrize("test", FILE_TESTS)
def test_whether_a_file_exists(test, tmp_path):
    path = tmp_path / "flag"
    step, backend = follows(lambda: 1 + test(path), path.touch, path.unlink, path.touch)
    path.write_text("longer")
    step(X)
    assert backend.count == 2


def test_files_that_a_pattern_does_not_match_cost_no_trace(tmp_path):
    read = lambda: 1 + len(list(tmp_path.glob("*.flag")))  # noqa: E731
    step, backend = follows(read, (tmp_path / "a.flag").touch)
    (tmp_path / "a.log").touch()
    step(X)
    assert backend.count == 2


def loaded(path):
    with open(path) as file:
        return json.load(file)


@pytest.mark.parametrize("padding", [0, 70_000])
@pytest.mark.parametrize(
    "read",
    [
        loaded,
        lambda path: float(path.read_text()),
        lambda path: float(path.read_bytes()),
        lambda path: path.stat().st_size,
        lambda path: os.path.getsize(path),
        lambda path: sum(entry.stat().st_size for entry in os.scandir(path.parent)),
    ],
)
def test_a_files_content(read, padding, tmp_path):
    path = tmp_path / "alpha"
    first, *later = (
        functools.partial(path.write_text, t + " " * padding) for t in ("1", "20", "3")
    )
    first()
    follows(lambda: read(path), *later)


def test_a_file_that_appears_while_the_step_compiles_counts_from_the_next_call(tmp_path):
    path = tmp_path / "flag"

    def backend(gm, inputs):
        path.touch()
        return gm.forward

    step = spmd.compile(backend=backend)(lambda x: x * (1 + path.exists()))
    assert_same([step(X), step(X)], [X, X * 2])


def test_writing_a_file_is_refused_before_it_is_emptied(tmp_path):
    path = tmp_path / "kept"
    path.write_text("kept")
    for misdeed in (lambda: open(path, "w"), lambda: path.write_text(""), path.unlink):  # noqa: SIM115
        with pytest.raises(spmd.TraceError, match="outside the step"):
            spmd.compile(backend="eager")(misdeed)()
        assert path.read_text() == "kept"


@pytest.mark.parametrize(
    "read",
    [
        lambda: float(os.environ.get("RUN_ALPHA", 1)),
        lambda: float(os.getenv("RUN_ALPHA", "1")),
        lambda: float(os.environ["RUN_ALPHA"]) if "RUN_ALPHA" in os.environ else 1.0,
        lambda: float(dict(os.environ).get("RUN_ALPHA", 1)),
    ],
)
def test_an_environment_variable(read, monkeypatch):
    changes = [functools.partial(monkeypatch.setenv, "RUN_ALPHA", value) for value in "23"]
    follows(read, *changes, lambda: monkeypatch.delenv("RUN_ALPHA"))


def test_an_environment_variable_that_the_step_sets(monkeypatch):
    monkeypatch.setenv("RUN_COUNT", "0")

    @spmd.compile(backend="eager")
    def step(x):
        os.environ["RUN_COUNT"] = str(int(os.environ["RUN_COUNT"]) + 1)
        return x * int(os.environ["RUN_COUNT"])

    assert_same([step(X) for _ in range(3)], [X, X * 2, X * 3])
    assert os.environ["RUN_COUNT"] == "3"


def test_a_cached_function_keeps_its_answer_until_it_is_cleared(monkeypatch):
    alpha = functools.cache(lambda: float(os.getenv("RUN_ALPHA", "1")))
    step = spmd.compile(backend="eager")(lambda x: x * alpha())
    step(X)
    monkeypatch.setenv("RUN_ALPHA", "2")
    assert_same(step(X), X)
    alpha.cache_clear()
    assert_same(step(X), X * 2)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("cudnn", "benchmark", True),
        ("cudnn", "deterministic", True),
        ("mkldnn", "enabled", False),
        ("mkldnn", "deterministic", True),
        ("cudnn.conv", "fp32_precision", "ieee"),
        ("cuda.matmul", "allow_fp16_accumulation", True),
        ("mha", "_is_fastpath_enabled", False),
    ],
)
def test_a_flag_of_torch(owner, name, value):
    reads = {
        "mha": lambda: torch.backends.mha.get_fastpath_enabled(),
        "other": lambda: operator.attrgetter(f"{owner}.{name}")(torch.backends),
    }
    read, holder = reads.get(owner, reads["other"]), operator.attrgetter(owner)(torch.backends)
    old = getattr(holder, name)
    try:
        follows(lambda: 1 + (read() == value), *sets(holder, name, value, old))
    finally:
        setattr(holder, name, old)


def test_a_flag_that_the_step_sets_is_set_by_each_call(monkeypatch):
    @spmd.compile(backend="eager")
    def step(x):
        torch.backends.cudnn.benchmark = True
        return -x

    for _ in range(3):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        step(X)
        assert torch.backends.cudnn.benchmark


def test_settings_that_the_step_changes_for_a_while_cost_no_trace():
    def read():
        with torch.backends.mkldnn.flags(deterministic=True, allow_tf32=None), torch.no_grad():
            return 1 + torch.backends.mkldnn.deterministic + torch.is_grad_enabled()

    follows(read)


def test_the_default_device():
    step = spmd.compile(backend="eager")(lambda x: torch.empty(2).device.type)
    assert step(X) == "cpu"
    with torch.device("meta"):
        assert step(X) == "meta"


@pytest.mark.parametrize(
    "read",
    [
        lambda log: 1 + log.isEnabledFor(logging.DEBUG),
        lambda log: log.getEffectiveLevel(),
        lambda log: log.parent.level,
        lambda log: 1 + logging.LoggerAdapter(log, {}).isEnabledFor(logging.DEBUG),
    ],
)
def test_a_loggers_level(read):
    parent = logging.getLogger("levels")
    parent.setLevel(logging.ERROR)
    changes = [functools.partial(parent.setLevel, level) for level in (10, 30)]
    follows(lambda: read(logging.getLogger("levels.child")), *changes)


def test_one_ranks_change_is_followed_with_the_others(ranks):
    ranks(2).run(_one_rank_changes)


def _one_rank_changes():
    def step(model, opt, x, y):
        return train(model, opt, x * float(os.getenv("RUN_ALPHA", "1")), y)

    def between(call, model, opt):
        if call == 2 and torch.distributed.get_rank() == 1:
            os.environ["RUN_ALPHA"] = "3"

    try:
        check(step, between=between, mode=spmd.DataParallel())
    finally:
        os.environ.pop("RUN_ALPHA", None)


def test_a_transformers_model_is_traced_once_and_follows_its_library(monkeypatch):
    from transformers.models.llama import modeling_llama

    from tests import zoo

    def between(call, model, opt):
        with torch.no_grad():
            model(**zoo.batch("Llama", call))
        monkeypatch.setenv("UNRELATED", str(call))
        type(f"Other{call}", (type(model),), {})(model.config)  # which grows a registry
        if call == 2:
            assert backend.count == 1
            monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg)

    def build():
        model = zoo.build("Llama")
        return model, torch.optim.SGD(model.parameters(), 0.1)

    backend = Counting()
    batch = lambda call, rank: (zoo.batch("Llama", call),)  # noqa: E731
    check(zoo.train_step, build, batch, between=between, backend=backend, tol=1e-6)
    assert backend.count == 2


def test_the_interpreters_own_state(monkeypatch):
    def is_imported(name):
        return name in sys.modules

    def imports(name):
        return lambda: monkeypatch.setitem(sys.modules, name, types.ModuleType(name))

    follows(lambda: 1 + ("an_extra" in sys.modules), imports("an_extra"))
    step, backend = follows(lambda: 1 + is_imported("a_plugin"), imports("a_plugin"))
    count = backend.count
    imports("unrelated")()
    step(X)
    assert backend.count == count

    monkeypatch.setattr(sys, "argv", ["train.py"])
    follows(lambda: len(sys.argv), lambda: sys.argv.append("--fast"))
    try:
        follows(lambda: 1 + logging.root.manager.disable, lambda: logging.disable(5))
    finally:
        logging.disable(logging.NOTSET)
