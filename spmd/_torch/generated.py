"""Inductor's generated code as plain data, from which it runs again without Inductor.

Inductor's own cache is reached only after importing the compiler, tracing the graph again and
probing the C++ toolchain, which together take seconds in each process.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from spmd._torch.building import load
from spmd._torch.inductor import Kernel

_LIBRARY_CALLS = "extern_kernels"
_NEEDS_IMPORTS = re.compile(r"\btorch\.(_|ops\.(?!aten\.))")
_NO_CODE = {"include", "share", "test", "testing", "__pycache__"}  # folders of torch
_NO_EFFECT = ("compile_threads", "worker_start_method")  # settings that change no kernel
_CPU_FIELDS = re.compile(r"^(?:model name|flags|features|cpu part|cpu|isa)\s*:.*$", re.I | re.M)


def _provided(name: str) -> Any:
    """What generated code means by a name that needs nothing but torch. None for any other."""
    guards: Any = torch._C._dynamo.guards
    known = {"torch": torch, "aten": torch.ops.aten, "math": math, "inf": math.inf, "nan": math.nan}
    known |= {"device": torch.device, "empty_strided": torch.empty_strided}
    return known.get(name) or getattr(guards, name, None) or getattr(guards, f"_{name}", None)


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def describe(kernel: Kernel, root: Path) -> dict[str, Any] | None:
    """The kernel's Python, and its libraries under `root`. None if it needs more than those."""
    function = getattr(kernel, "__func__", kernel)
    names = getattr(function, "__globals__", {})
    if not Path(names.get("__file__", "/")).is_relative_to(root):
        return None
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    if function is not kernel:
        del definition.args.args[0]
    source = ast.unparse(definition)
    used = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    stands_alone = not function.__closure__ and "self" not in used
    if definition.name != "call" or not stands_alone or _NEEDS_IMPORTS.search(source):
        return None
    calls = re.findall(rf"\b{_LIBRARY_CALLS}\.(\w+)", source)
    if any(getattr(names[_LIBRARY_CALLS], n) is not getattr(torch, n, None) for n in calls):
        return None
    provided, libraries = [], {}
    for name in sorted(used & names.keys() - {_LIBRARY_CALLS}):
        value = names[name]
        file = Path(getattr(getattr(value, "__self__", None), "__file__", "/"))
        if value is _provided(name) and value is not None:
            provided.append(name)
        elif file.is_relative_to(root) and file.suffix == ".so":
            libraries[name] = [str(file.relative_to(root)), value.__name__, _checksum(file)]
        else:
            return None
    return {"source": source, "provided": provided, "libraries": libraries}


def restore(description: dict[str, Any], root: Path) -> Kernel:
    """The kernel again. Raises if one of its libraries is gone or has changed."""
    names = {name: _provided(name) for name in description["provided"]}
    names[_LIBRARY_CALLS] = torch
    for name, (file, entry, checksum) in description["libraries"].items():
        if _checksum(root / file) != checksum:
            raise ValueError(f"{root / file} has changed")
        names[name] = load(root / file, entry)
    exec(compile(description["source"], "<a kernel from Inductor>", "exec"), names)
    return names["call"]


def circumstances() -> str | None:
    """All that a CPU kernel depends on besides its graph. None if kernels are not to be kept."""
    from torch._functorch import config as aot_config
    from torch._inductor import config

    if sys.platform != "linux" or config.force_disable_caches or not config.fx_graph_cache:
        return None
    if _has_foreign_decomposition():
        return None
    settings = {k: v for k, v in config.get_config_copy().items() if k not in _NO_EFFECT}
    compilers = config.cpp.cxx if isinstance(config.cpp.cxx, list | tuple) else [config.cpp.cxx]
    facts = [
        _installation(),
        settings,
        aot_config.get_config_copy(),
        torch.compiler.config.cache_key_tag,
        [_stamp(path) for name in compilers if name and (path := shutil.which(name))],
        {k: v for k, v in os.environ.items() if k.startswith(("TORCHINDUCTOR_", "ATEN_"))}
        | {"TORCHINDUCTOR_CACHE_DIR": None, "TORCHINDUCTOR_COMPILE_THREADS": None},
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        torch.backends.mkldnn.enabled,
    ]
    try:
        return json.dumps(facts, sort_keys=True, default=_as_data)
    except TypeError:  # such as a custom pass, whose effect no key can tell
        return None


def _has_foreign_decomposition() -> bool:
    """Nobody can have added one before Inductor's table is imported, which takes long."""
    table = getattr(sys.modules.get("torch._inductor.decomposition"), "decompositions", {})
    homes = (getattr(getattr(fn, "func", fn), "__module__", None) for fn in table.values())
    return any(str(home).partition(".")[0] != "torch" for home in homes)


def _as_data(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, torch.dtype):
        return str(value)
    raise TypeError(f"{value!r} is not plain data")


@functools.cache
def _installation() -> str:
    """Python, the processor, torch's files and spmd's source."""
    facts = [sys.version, torch.__version__, torch.version.git_version, str(os.cpu_count())]
    facts += sorted(set(_CPU_FIELDS.findall(Path("/proc/cpuinfo").read_text())))
    facts += sorted(_stamps(os.path.dirname(torch.__file__)))
    facts += sorted(map(_checksum, Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _stamps(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.is_file():
            yield _stamp(entry.path)
        elif entry.is_dir() and entry.name not in _NO_CODE:
            yield from _stamps(entry.path)
