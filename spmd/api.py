"""The decorator."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import fx, nn

from spmd import backends
from spmd.capture import precision
from spmd.capture.ddp import NeedsDataParallel
from spmd.capture.override import Override
from spmd.capture.trace import is_tracing
from spmd.modes import DataParallel, DTensorExpandMode, ParallelMode
from spmd.passes import ChunkLogits, GraphModuleTransformation, Pass, registry
from spmd.planning.auto import AutoParallel, AutoStep
from spmd.runtime.closures import average_closure_losses
from spmd.runtime.compiler import Options
from spmd.runtime.step import Step
from spmd.runtime.tuning import Tuning, checked_folder, parse_budget

COMPILED_OBJECT_KEY = "_compiled_obj"

R = TypeVar("R")
Transformation = Callable[[fx.GraphModule], Any]


@overload
def compile(module_override: Callable[..., R], /, **options: Any) -> Callable[..., R]: ...


@overload
def compile(
    module_override: Sequence[Override] | None = None,
    gm_transformation: Transformation | None = None,
    parallel_mode: ParallelMode | None = None,
    *,
    backend: str | backends.Backend = "inductor",
    batch_dims: Mapping[str, int | None] | None = None,
    recompile_limit: int = 16,
    passes: Sequence[str | Pass | ChunkLogits] | None = None,
    schedule: Sequence[tuple[int, Sequence[str | Pass]]] | None = None,
    memory_budget: int | str | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    param_dtype: torch.dtype | None = None,
) -> Callable[[Callable[..., R]], Callable[..., R]]: ...


def compile(  # type: ignore[misc]
    module_override: Any = None,
    gm_transformation: Transformation | None = None,
    parallel_mode: ParallelMode | None = None,
    *,
    backend: str | backends.Backend = "inductor",
    batch_dims: Mapping[str, int | None] | None = None,
    recompile_limit: int = 16,
    passes: Sequence[str | Pass | ChunkLogits] | None = None,
    schedule: Sequence[tuple[int, Sequence[str | Pass]]] | None = None,
    memory_budget: int | str | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    param_dtype: torch.dtype | None = None,
) -> Any:
    """Compiles a train step, and runs it over the ranks of the job.

    Args:
        module_override: `Override`s for submodules that cannot be traced, applied in order.
        gm_transformation: Rewrites each of this rank's graphs before the back end gets it.
        parallel_mode: How the step is spread over the ranks. By default `DTensorExpandMode()`,
            or `DataParallel()` if the step calls a model that is wrapped in DDP.
        backend: "inductor", "eager", or a function `(gm, example_inputs) -> callable`.
        batch_dims: An argument's batch dimension by its name, or None if it is no batch.
        recompile_limit: How many variants of the step are compiled. Further ones run uncompiled.
        passes: Passes to run beside the default ones, as functions or registered names.
        schedule: Pairs `(step, passes)`. After `step` calls, the step is rebuilt with those passes.
        memory_budget: The bytes of tensors that each rank may hold, such as 2**30 or "6GiB".
        offload_folder: On the CPU, where offloaded tensors are kept in mapped files.
        param_dtype: The dtype in which parameters are gathered, and used by forward and backward.
    """
    bare = None
    if callable(module_override) and not isinstance(module_override, Override):
        bare, module_override = module_override, None
    overrides = _overrides(module_override)
    if gm_transformation is not None and not callable(gm_transformation):
        raise TypeError(
            f"`gm_transformation` must be a function gm -> gm, not {gm_transformation!r}."
        )
    if parallel_mode is not None and not isinstance(parallel_mode, ParallelMode):
        raise TypeError(
            f"`parallel_mode` must be a mode such as spmd.DataParallel(), not {parallel_mode!r}."
        )
    backends.resolve(backend)
    dims = _batch_dims(batch_dims)
    if type(recompile_limit) is not int:
        raise TypeError(f"`recompile_limit` must be an int, not {recompile_limit!r}.")
    if recompile_limit < 1:
        raise ValueError(f"`recompile_limit` must be at least 1, not {recompile_limit}.")
    if param_dtype is not None and not any(param_dtype is each for each in precision.DTYPES):
        error = ValueError if isinstance(param_dtype, torch.dtype) else TypeError
        names = ", ".join(map(str, precision.DTYPES))
        raise error(f"`param_dtype` must be None or one of {names}, not {param_dtype!r}.")
    passes, chunking = registry.split_chunking(passes)
    listed, stages = registry.resolve(passes, "passes"), registry.resolve_schedule(schedule)
    budget, folder = parse_budget(memory_budget), checked_folder(offload_folder)
    ready = gm_transformation if isinstance(gm_transformation, GraphModuleTransformation) else None

    def make_step(fn: Callable[..., R], mode: ParallelMode) -> Step:
        runner, extra = backends.resolve(backend), ready._passes if ready else []
        runner = ready._configure(runner) if ready else runner
        options = Options(runner, overrides, gm_transformation, param_dtype, chunking)
        later = [(count, [*extra, *each]) for count, each in stages]
        tuning = Tuning([*extra, *listed], later, budget, folder)
        kind = AutoStep if isinstance(mode, AutoParallel) else Step
        return kind(fn, mode, options, dims, recompile_limit, tuning)

    def decorate(fn: Callable[..., R]) -> Callable[..., R]:
        _check_step(fn, dims)
        mode = parallel_mode or DTensorExpandMode()
        step = make_step(fn, mode)
        average_closure_losses()

        @functools.wraps(fn)
        def compiled(*args: Any, last_train_step: bool = False, **kwargs: Any) -> R:
            nonlocal step, mode
            if is_tracing():  # part of another compiled step
                return fn(*args, **kwargs)
            if step.compiled is None:
                step.tuning.check_mode(mode)
            try:
                return step(args, kwargs, last_train_step)
            except NeedsDataParallel:
                if parallel_mode is not None or step.compiled is not None:
                    raise
            finally:
                if step.compiled is not None:
                    vars(compiled)[COMPILED_OBJECT_KEY] = step.compiled
            mode = DataParallel()
            step = vars(compiled)["_spmd_step"] = make_step(fn, mode)
            return compiled(*args, last_train_step=last_train_step, **kwargs)

        vars(compiled)["_spmd_step"] = step  # for spmd.explain and spmd.plan
        return compiled

    return decorate if bare is None else decorate(bare)


def _overrides(given: Any) -> tuple[Override, ...]:
    if given is None:
        return ()
    if not isinstance(given, list | tuple) or not all(isinstance(o, Override) for o in given):
        hint = " Pass a mode as parallel_mode=." if isinstance(given, ParallelMode) else ""
        raise TypeError(f"`module_override` must be a list of spmd.Override, not {given!r}.{hint}")
    return tuple(given)


def _batch_dims(given: Any) -> dict[str, int | None]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and (dim is None or type(dim) is int) for name, dim in given.items()
    ):
        raise TypeError(
            f"`batch_dims` must map argument names to a dimension or None, not {given!r}."
        )
    return dict(given)


def _check_step(fn: Any, batch_dims: Mapping[str, int | None]) -> None:
    if isinstance(fn, nn.Module | type) or not callable(fn):
        raise TypeError(
            f"spmd.compile takes the train step, a function, not {type(fn).__name__}. "
            "Write `def train_step(model, opt, batch)` and decorate that."
        )
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_kind(fn) for is_kind in kinds):
        raise TypeError(f"{fn.__name__} must be a plain function, with no yield and no async.")
    parameters = inspect.signature(fn).parameters
    if "last_train_step" in parameters:
        raise ValueError("`last_train_step` is never passed to the step. Rename that argument.")
    names = [p.name for p in parameters.values() if p.kind is not p.VAR_POSITIONAL]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    unknown = [name for name in batch_dims if name not in names]
    if unknown and not takes_any:
        raise ValueError(
            f"`batch_dims` names {unknown[0]!r}, but the step's arguments are {', '.join(names)}."
        )
