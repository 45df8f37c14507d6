"""Puts the step's draws from Python's, NumPy's and its own torch generators on the tape.

Each call makes them again before it picks a program, so a branch on one is a guard. The generators
keep their new states only if the call commits.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from spmd._torch import tracing
from spmd.capture.origins import Origins, calling_frame
from spmd.capture.python.frames import DRAW_OUTSIDE, unwatched
from spmd.capture.python.patches import wrapped
from spmd.capture.python.scalars import Expr, Tape, is_number, pinned

_UNBOUND = ("default_rng", "seed")  # of NumPy's functions, which are refused
_NUMPYS = (np.random.Generator, np.random.RandomState)
GENERATORS = (random.Random, torch.Generator, *_NUMPYS)
_GLOBAL: Any = random.random.__self__  # type: ignore[attr-defined]
# The others, such as `choice` and `shuffle`, are Python on top of these.
_METHODS = ["random", "getrandbits", "randint", "randrange", "uniform", "triangular", "gauss"]
_METHODS += [name for name in vars(random.Random) if name.endswith("variate")]


def states(generators: Iterable[Any]) -> list[Any]:
    def state(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        is_torchs = isinstance(generator, torch.Generator)
        return generator.get_state() if is_torchs else generator.getstate()

    return list(map(state, generators))


def set_states(generators: Iterable[Any], values: list[Any]) -> None:
    for generator, state in zip(generators, values, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def move(generators: list[Any], old: list[Any], new: list[Any]) -> None:
    """Sets the states that are still `old`. Another thread must not get its draws again."""
    for generator, expected, state in zip(generators, old, new, strict=True):
        if same(states([generator])[0], expected):
            set_states([generator], [state])


def same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(same(a[key], b[key]) for key in a)
    return a == b if isinstance(a, tuple) else np.array_equal(a, b)


@functools.cache
def _numpy_functions() -> list[str]:
    return [
        name
        for name, fn in vars(np.random).items()
        if isinstance(getattr(fn, "__self__", None), np.random.RandomState) or name in _UNBOUND
    ]


class _NumpyProxy:
    """Stands for one of NumPy's generators, whose class cannot be patched."""

    def __init__(self, generator: Any, call: Callable[..., Any]) -> None:
        self._generator, self._call = generator, call

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._generator)

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(self._generator, name)):
            return self._call(None, name)
        return functools.partial(self._call, self._generator, name)


class Draws:
    def __init__(self, tape: Tape, origins: Origins) -> None:
        self.generators: list[Any] = []  # those that the step draws from
        self._tape, self._origins = tape, origins
        self._before: list[Any] = []
        self._after: dict[Any, Any] = {}  # their states after the step's last draws
        self._followed: dict[int, Any] = {id(_GLOBAL): _GLOBAL}
        self._first: dict[torch.Generator, torch.Tensor] = {}  # the states of torch's
        self._left: dict[torch.Generator, torch.Tensor] = {}  # and as the last draw left them
        self._is_drawing = False

    def follow(self, generator: Any) -> Any:
        """Takes note of a generator that outlives the step. Returns what the step gets for it."""
        self._followed[id(generator)] = generator
        if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
            self._left.setdefault(
                generator, self._first.setdefault(generator, generator.get_state())
            )
        is_numpys = isinstance(generator, _NUMPYS)
        return _NumpyProxy(generator, self._number) if is_numpys else generator

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in (*_METHODS, "_randbelow"):
                method = functools.partial(self._method, name)
                stack.enter_context(wrapped(random.Random, name, method))
            for module, names in ((random, _METHODS), (np.random, _numpy_functions())):
                for name in names:
                    stack.enter_context(wrapped(module, name, self._function))
            try:
                yield
                self._check_torchs()
            finally:
                with unwatched(), tracing.real_tensors():
                    move(list(self._after), list(self._after.values()), self._before)
                    set_states(self._first, list(self._first.values()))

    def _is_steps(self) -> bool:
        caller = calling_frame(random.__file__).f_code.co_filename
        return not self._is_drawing and self._origins.is_followed(caller)

    def _method(self, name: str, original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_steps():
            return original(generator, *args, **kwargs)
        is_known = id(generator) in self._followed and type(generator) is random.Random
        return self._number(generator if is_known else None, name, *args, **kwargs)

    def _function(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_steps():
            return original(*args, **kwargs)
        return self._number(getattr(original, "__self__", None), original.__name__, *args, **kwargs)

    def _number(self, generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if generator is not None:
            args, kwargs = tracing.tree_map(pinned, (args, kwargs))
            expr = self.draw(generator, lambda: getattr(generator, name)(*args, **kwargs))
            if is_number(expr.value) or isinstance(expr.value, str | np.bool_):
                return self._tape.wrap(expr)
        what = f"calls {name}, which is no draw of one number from a generator made outside it"
        self._origins.refuse(what, DRAW_OUTSIDE)

    def draw(self, generator: Any, draw: Callable[[], Any]) -> Expr:
        """Adds `draw()` to the tape."""
        self._check_torchs()
        self._origins.escape()
        if isinstance(generator, torch.Generator) and generator not in self._left:
            what = "draws from a torch.Generator that is not its own, or that it has just made"
            self._origins.refuse(what, "Make the generator outside the step, or leave it out.")
        self._is_drawing = True
        try:
            with unwatched(), tracing.real_tensors():
                if generator not in self.generators:
                    self.generators.append(generator)
                    self._before += states([generator])
                try:
                    expr = self._tape.drawn(draw)
                finally:
                    (self._after[generator],) = states([generator])
                if generator in self._left:
                    self._left[generator] = self._after[generator]
        finally:
            self._is_drawing = False
        return expr

    def _check_torchs(self) -> None:
        with unwatched(), tracing.real_tensors():
            is_same = all(each.get_state().equal(left) for each, left in self._left.items())
        if not is_same:
            self._origins.refuse("seeds a torch.Generator", "Set the seed before calling the step.")

    def choices(self) -> list[str]:
        """Describes the branches that the step took on its draws."""
        return [
            f"{expr.value} from a generator that all ranks must seed alike, at {expr.pinned}"
            for expr in self._tape.exprs
            if expr.is_drawn and expr.pinned is not None
        ]
