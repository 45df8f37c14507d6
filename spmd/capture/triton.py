"""Records each launch of a Triton kernel as a node. Tuning and compiling wait for its first run."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from spmd._torch import tracing, triton
from spmd._torch.ops import assert_on_device
from spmd.capture.aten.arithmetic import Arithmetic
from spmd.capture.aten.builder import CPU
from spmd.capture.aten.in_place import record_writes
from spmd.capture.python.frames import unshadowed
from spmd.capture.python.object_tracker import ObjectTracker
from spmd.capture.python.patches import wrapped
from spmd.capture.python.scalars import Scalar, pinned
from spmd.ir.sizes import Symbolic

Arguments = dict[str, Any]


def _variants(kernel: Any, given: Arguments, tuned: Arguments) -> Iterator[tuple[Any, ...]]:
    """For each way to tune it: the kernel under its decorators, its arguments, and those tuned."""
    if hasattr(kernel, "configs"):  # `triton.autotune`
        for config in kernel.configs:
            yield from _variants(kernel.fn, given | config.all_kwargs(), tuned | config.kwargs)
    elif hasattr(kernel, "values"):  # `triton.heuristics`
        given = dict(given)
        for name, heuristic in kernel.values.items():
            given[name] = heuristic(given)
        yield from _variants(kernel.fn, given, tuned)
    else:
        yield kernel, given, tuned


def _constant(value: Any) -> Any:
    return value.node.pytype(value) if isinstance(value, Symbolic) else pinned(value)


def _example(value: Any) -> Any:
    return type(value.expr.value)(2) if type(value) is Scalar else value


def _launch(
    kernel: Any, checked: list[str], arguments: Arguments, grids: Any, numbers: Any
) -> list[Tensor]:
    """`numbers` says which leaves of the other two came as tensors."""
    leaves, rebuild = tracing.flattened((arguments, grids))
    arguments, grids = rebuild([x.item() if n else x for x, n in zip(leaves, numbers, strict=True)])

    def grid(meta: Arguments) -> Any:
        return next(g for tuned, g in grids if all(meta[k] == v for k, v in tuned.items()))

    copies = {
        name: arguments[name].new_empty_strided(arguments[name].shape, arguments[name].stride())
        for name in checked
    }
    for name, copy in copies.items():
        copy.copy_(arguments[name])
    kernel[grid](**(arguments | copies))
    for name, copy in copies.items():
        is_same = torch.isclose(copy, arguments[name], 0, 0, equal_nan=True).all()
        assert_on_device(is_same, f"A Triton kernel wrote to the parameter given as `{name}`.")
    return []


class TritonLaunches:
    def __init__(self, tracker: ObjectTracker) -> None:
        self._tracker, self._origins = tracker, tracker.origins
        self._recorder = tracker.inputs.recorder
        self._arithmetic = Arithmetic(self._recorder, tracker.inputs.tape.pin)
        self._written: dict[Hashable, set[str]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(triton.unwrapped_kernels())
            for cls in list(triton.kernel_classes()):
                stack.enter_context(wrapped(cls, "run", self._run))
            yield

    def _run(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._recorder not in tracing.dispatch_modes():  # as in a `triton_op`'s shape function
            leaves = tracing.tree_leaves((args, kwargs))
            is_fake = any(type(each) is tracing.FakeTensor for each in leaves)
            return None if is_fake else run(kernel, *args, **kwargs)
        grid = kwargs.pop("grid")
        if kwargs.pop("warmup"):
            what = "calls a Triton kernel's warmup, whose result a compiled step cannot use"
            self._origins.refuse(what, "Do that before the step, and launch with `kernel[grid]`.")
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        given = tracing.tree_map(self._argument, given)
        variants = list(_variants(kernel, given, {}))
        function, first, _ = variants[0]
        python = function.fn  # the guard has now read its code
        with self._tracker.reading():
            formals = inspect.signature(python).parameters
        defaults = {name: f.default for name, f in formals.items() if f.default is not f.empty}
        constants = {name for name, f in formals.items() if "constexpr" in str(f.annotation)}
        first = {
            name: tracing.tree_map(_constant if name in constants else _example, value)
            for name, value in (defaults | first).items()
            if name in formals
        }
        if missing := formals.keys() - first.keys():
            raise TypeError(f"{python.__name__}() is missing the arguments {sorted(missing)}")
        given |= {name: first[name] for name in constants & given.keys()}
        grids = [
            (tuned, tuple(grid(defaults | each) if callable(grid) else grid))
            for _, each, tuned in variants
        ]
        written, checked = self._writes(function, first, constants)
        leaves, rebuild = tracing.flattened((given, grids))
        numbers = [type(each) is Scalar for each in leaves]
        for index, each in enumerate(leaves):
            if numbers[index]:  # as an input, so that a new value costs no trace
                leaves[index] = self._arithmetic.tensor(each.expr, None, CPU)
        launch = functools.partial(_launch, kernel, checked, numbers=numbers)
        with self._recorder.editing():
            name = f"the Triton kernel {python.__name__}"
            record_writes(self._recorder, name, launch, rebuild(leaves), written)
        return None

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if tracing.is_traced(value) else self._tracker.stray(value)
        if isinstance(getattr(value, "base", None), Tensor):
            self._origins.refuse(
                f"passes a {type(value).__name__} to a Triton kernel",
                "Pass the tensor. A kernel can make a descriptor with tl.make_tensor_descriptor.",
            )
        return tuple(value) if isinstance(value, torch.Size) else value

    def _writes(
        self, function: Any, arguments: Arguments, constants: set[str]
    ) -> tuple[list[Tensor], list[str]]:
        """The tensors that it may write, and the parameters that it is only trusted not to."""

        def kind(name: str, value: Any) -> Any:
            is_tensor = isinstance(value, Tensor)
            return value.dtype if is_tensor else repr(value) if name in constants else type(value)

        with unshadowed(), self._tracker.reading():
            key = id(function), *(kind(*each) for each in arguments.items())
            if key not in self._written:
                self._written[key] = triton.written_parameters(function, arguments)
            tensors = {k: v for k, v in arguments.items() if isinstance(v, Tensor)}
            names, checked = self._written[key], []
            # Taking a weight for written would have it differ between ranks.
            if names >= tensors.keys() and self._origins.phase != "update":
                checked = [k for k, v in tensors.items() if _is_parameter(v)]
        tuples = [v for v in arguments.values() if isinstance(v, tuple)]  # which it does not follow
        written = [v for k, v in tensors.items() if k in names and k not in checked]
        return written + [v for v in tracing.tree_leaves(tuples) if isinstance(v, Tensor)], checked


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tracing.base_of(tensor), nn.Parameter)
