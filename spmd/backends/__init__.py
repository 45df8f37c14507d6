"""Back ends: what turns the final graph into something to call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from spmd.backends.inductor import Inductor

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def eager(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Runs the graph op by op."""
    return gm.forward


def uncompiled(backend: Backend) -> Backend:
    """Runs graphs op by op, but updates with `backend`'s kernels so that replicas round alike."""
    run: Any = functools.partial(eager)
    run.compile_kernel = getattr(backend, "compile_kernel", None)
    return run


def fuses(backend: Backend) -> bool:
    return isinstance(getattr(backend, "inner", backend), Inductor)


def dumper(backend: Backend, gm: fx.GraphModule) -> Callable[[str, fx.GraphModule], Any] | None:
    """What writes each stage of a new program, if the back end asks for it. `gm` is the first."""
    begin = getattr(backend, "begin_dump", None)
    return begin(gm) if begin else None


def resolve(backend: str | Backend) -> Backend:
    """The back end that `compile(backend=...)` names. Each step resolves its own."""
    if callable(backend):
        return backend
    choices = '"inductor", "eager" or a function (gm, example_inputs) -> callable'
    if not isinstance(backend, str):
        raise TypeError(f"backend must be {choices}, not {type(backend).__name__}.")
    named: dict[str, Backend] = {"inductor": Inductor(), "eager": eager}
    if backend not in named:
        raise ValueError(f"backend must be {choices}, not {backend!r}.")
    return named[backend]
