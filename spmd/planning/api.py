"""`spmd.explain` and `spmd.plan`."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from spmd import backends
from spmd._torch.distributed import fake_world
from spmd.cost import hardware as hardwares
from spmd.cost.measure import this_machine
from spmd.errors import SpmdError
from spmd.modes import DTensorExpandMode
from spmd.modes.base import StrategyMode
from spmd.planning.auto import AutoStep
from spmd.planning.dry_run import DryRun, costs_for, undisturbed
from spmd.planning.planner import Planner
from spmd.planning.program_summary import summarise_program
from spmd.planning.report import Report
from spmd.planning.report.facts import facts
from spmd.planning.search import Search
from spmd.runtime.compiler import Options
from spmd.runtime.step import Step

MOST_RANKS = 2**17


def _step_of(train_step: Any) -> Step | None:
    step = getattr(train_step, "_spmd_step", train_step)
    return step if isinstance(step, Step) else None


def explain(
    train_step: Callable[..., Any], *, hardware: str | os.PathLike[str] | None = None
) -> Report:
    """What the compiler made of a step's latest call. Any one rank may ask, on its own.

    Args:
        train_step: A function that `spmd.compile` returned, and that has been called.
        hardware: What to predict the timeline for, as in `spmd.plan`.
    """
    step, described = _step_of(train_step), hardwares.resolve(hardware)
    if step is None:
        raise TypeError(f"`train_step` must be decorated with spmd.compile, not {train_step!r}.")
    if step.latest is None:
        raise SpmdError(
            f"{step._name} has not been called yet, so there is nothing to explain.\n"
            "  Call it first, or use spmd.plan."
        )
    described = described or (step.hardware if isinstance(step, AutoStep) else None)
    (program, build), mode = step.latest, step.mode
    with undisturbed():
        ranks = mode.mesh.size() if mode.mesh else 1
        costs = costs_for(step, described or this_machine(mode.device, ranks))
        summary = summarise_program(program, mode, costs)
        if backends.target_for(mode.device).is_asynchronous:
            summary.notes.append("The measured time ends when a call returns, not its work.")
        if program.captured.runs_once:
            summary.notes.append("This call created state. Later calls run another program.")
        measured = statistics.median(build.runs) if build.runs else None
        return Report(facts(summary, costs, step, mode, step.builds, step.tuning.budget, measured))


def plan(
    train_step: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    world_size: int,
    hardware: str | os.PathLike[str] | None = None,
    exact: bool = False,
) -> Report:
    """What the compiler would make of a step on `world_size` ranks. The step does not run.

    Args:
        train_step: A function that `spmd.compile` returned, or a plain one for the default mode.
        args: What one rank would pass. Tensors and models may be on the meta device.
        kwargs: Likewise.
        world_size: The number of ranks.
        hardware: "a100", "h100", "h200" or a TOML file. By default this machine is measured.
        exact: Compile every block of a deep model, where a few would stand for all.
    """
    with planner_for(train_step, args, kwargs, world_size, hardware, exact) as planner:
        dry_run = planner.dry_run
        step = dry_run.step
        if isinstance(step, AutoStep):
            limit = step.limit or dry_run.costs.hardware.usable_memory
            return Report(searched(planner, world_size, dry_run.rows * world_size, limit, 3))
        mode, budget = step.mode, step.tuning.budget
        if not isinstance(mode, StrategyMode):
            raise TypeError(
                f"spmd.plan takes a step with one of spmd's own modes, not {type(mode).__name__}, "
                "whose mesh it cannot replace."
            )
        summary = planner.summarise(mode, world_size, dry_run.rows, budget)
        limit = budget or dry_run.costs.hardware.usable_memory
        return Report(facts(summary, dry_run.costs, step, mode, [dry_run.build], limit))


def searched(
    planner: Planner, ranks: int, rows: int, limit: int, most: int, calls: int = 1
) -> dict[str, Any]:
    """The facts of the best layout, with all that fit under `"layouts"`. `most` are compiled."""
    dry_run, search = planner.dry_run, Search(planner, ranks, rows, limit, calls=calls)
    best = min(search.check(most, math.inf), key=lambda each: each.estimate.seconds)
    mode = best.estimate.layout.mode()
    found = facts(best.summary, dry_run.costs, dry_run.step, mode, [dry_run.build], limit)
    fitting = sorted(search.fitting, key=lambda each: not each.is_compiled)
    found["_layouts"] = [each.layout for each in fitting]
    found["layouts"] = [
        {
            "rows": -(-rows // each.layout.data),
            "compiled": each.is_compiled,
            "recomputes": each.recomputes,
            "step_seconds": float(each.seconds),
            "peak_bytes": each.peak_bytes,
            "python": search.code(each),
        }
        for each in fitting
    ]
    return found


@contextlib.contextmanager
def planner_for(
    train_step: Any, args: Any, kwargs: Any, world_size: Any, hardware: Any, exact: Any = False
) -> Iterator[Planner]:
    """Checks `plan`'s arguments, and fakes a job of `world_size` ranks."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"`args` must be a tuple of the step's arguments, not {type(args).__name__}."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"`kwargs` must be a dict, not {type(kwargs).__name__}.")
    if type(world_size) is not int:
        raise TypeError(f"`world_size` must be a number of ranks, not {world_size!r}.")
    if not 1 <= world_size <= MOST_RANKS:
        raise ValueError(f"`world_size` must be from 1 to {MOST_RANKS}, not {world_size}.")
    if type(exact) is not bool:
        raise TypeError(f"`exact` must be True or False, not {exact!r}.")
    described = hardwares.resolve(hardware)
    if not callable(train_step) or isinstance(train_step, torch.nn.Module | type):
        raise TypeError(
            f"`train_step` must be the step's function, not {type(train_step).__name__}."
        )
    step = _step_of(train_step)
    if step is not None and inspect.ismethod(train_step):
        args = (train_step.__self__, *args)
    step = step or Step(
        train_step, DTensorExpandMode(), Options(backends.resolve("inductor")), {}, 1
    )
    described = described or (step.hardware if isinstance(step, AutoStep) else None)
    kwargs = {key: value for key, value in (kwargs or {}).items() if key != "last_train_step"}
    try:
        inspect.signature(step.fn).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"`args` and `kwargs` do not fit {step._name}: {error}.") from None
    arguments = step.named(tuple(args)) | kwargs
    with undisturbed(), fake_world(world_size):
        dry_run = DryRun(step, arguments, len(args))
        devices = (batch.tensor.device for batch in dry_run.batches if not batch.tensor.is_meta)
        dry_run.device = next(devices, torch.device("cpu"))
        dry_run.costs = costs_for(step, described or this_machine(dry_run.device, world_size))
        yield Planner(dry_run, exact)
