"""Builds the C++ kernels of one graph together, where there are fewer cores than kernels.

Inductor runs the compiler once for each kernel, and most of a run goes on the headers.
"""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

logger = logging.getLogger("spmd")

_DEFINITION = re.compile(r'(extern "C"\s+void\s+)kernel\(')
_INCLUDE = re.compile(r"^\s*#(?:include|define PY_SSIZE_T_CLEAN)\b.*$", re.M)


class _Source(NamedTuple):
    types: tuple[str, ...]  # of its arguments
    code: str


def load(file: Path, entry: str) -> Any:
    """A function of a library that Inductor has built."""
    # This is how a kernel, which is not linked against torch's bindings, finds a tensor's data.
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec: Any = importlib.util.spec_from_file_location(f"{file.name.split('.')[0]}.{entry}", file)
    return getattr(importlib.util.module_from_spec(spec), entry)


@contextlib.contextmanager
def in_few_libraries(count: int) -> Iterator[None]:
    """Within this, a graph that this thread compiles makes at most `count` libraries."""
    from torch._inductor.async_compile import AsyncCompile

    thread = threading.get_ident()
    start, finish = AsyncCompile.cpp_pybinding, AsyncCompile.wait

    def cpp_pybinding(self: Any, types: list[str], code: str) -> Any:
        if threading.get_ident() != thread or len(_DEFINITION.findall(code)) != 1:
            return start(self, types, code)
        return _Source(tuple(types), code)

    def wait(self: Any, scope: dict[str, Any]) -> None:
        waiting = {name: each for name, each in scope.items() if type(each) is _Source}
        sources = list(dict.fromkeys(waiting.values()))
        built = _build_together(sources, count) if len(sources) > count else {}
        for name, each in waiting.items():
            scope[name] = built.get(each) or start(self, list(each.types), each.code)
        finish(self, scope)

    with mock.patch.multiple(AsyncCompile, cpp_pybinding=cpp_pybinding, wait=wait):
        yield


def _build_together(sources: Sequence[_Source], count: int) -> dict[_Source, Any]:
    """Each source's function. Nothing if that fails, as the kernels may still build apart."""
    groups = [sources[first::count] for first in range(count)]
    try:
        results = list(map(_start_building, groups))
        return {
            source: function
            for group, result in zip(groups, results, strict=True)
            for source, function in zip(group, result(), strict=True)
        }
    except Exception:
        logger.debug("a segment's kernels could not be built together", exc_info=True)
        return {}


def _start_building(sources: Sequence[_Source]) -> Callable[[], list[Any]]:
    """One library, in which each kernel is an extension module with Inductor's own binding."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings

    entries = ["kernel", *(f"kernel_{index}" for index in range(1, len(sources)))]
    text = ""
    for entry, (types, code) in zip(entries, sources, strict=True):
        kinds = [kind.replace("const ", "") for kind in types]
        arguments = ", ".join(f"parse_arg<{kind}>(args, {i})" for i, kind in enumerate(kinds))
        binding = Bindings.suffix_template.format(
            arg_len=len(types),
            call_entry_func=f"{entry}({arguments}); Py_RETURN_NONE;",
            entry_func=entry,
            extra_parse_arg="",
        )
        renamed = _DEFINITION.sub(rf"\g<1>{entry}(", code)
        text += f"namespace of_{entry} {{\n{renamed}\n{binding}\n}}\n"
    includes = dict.fromkeys(line.strip() for line in _INCLUDE.findall(text))
    text = "\n".join([*includes, _INCLUDE.sub("", text)])
    library = Bindings.load_async(text, submit_fn=AsyncCompile.submit)
    return lambda: [load(Path(library().__file__), entry) for entry in entries]
