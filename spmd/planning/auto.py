"""The mode that searches for a layout at the first call."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd.comm import channel, ensure_process_group
from spmd.comm.mesh import default_device_type
from spmd.cost import hardware as hardwares
from spmd.cost.measure import this_job, this_machine
from spmd.cost.model import Group
from spmd.errors import PartitionError
from spmd.modes import ParallelMode, Partitioned
from spmd.partition import Strategy
from spmd.planning.dry_run import DryRun, costs_for, undisturbed
from spmd.planning.layouts import Layout
from spmd.planning.planner import Planner
from spmd.planning.pooled import Pooled, in_proportion
from spmd.planning.search import Checked, Search
from spmd.runtime.batches import Batches, describe
from spmd.runtime.history import Build
from spmd.runtime.step import Step
from spmd.runtime.tuning import format_bytes, parse_budget

log = logging.getLogger("spmd")

_COMPILED = 3  # of the leading estimates, to choose between
# Pooling restricts later batches, which is not worth a gain that may be the measurements' noise.
_MARGIN = 1.05


class AutoParallel(ParallelMode):
    """Chooses the layout that is predicted to be fastest, of those that fit.

    Each rank passes its own rows, and the result is that of one device on all of them, as in the
    default mode. `memory_budget` is bytes for each rank, by default what its device can hold.
    `hardware` is as in `spmd.plan`; by default the job's devices and network are measured.
    """

    def __init__(
        self,
        memory_budget: int | str | None = None,
        *,
        hardware: Any = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__(mesh=mesh)
        if mesh is not None and (mesh.ndim, mesh.device_type) != (1, kind := default_device_type()):
            raise ValueError(
                f"`mesh` has {mesh.ndim} dimensions on {mesh.device_type!r}, but AutoParallel "
                f"takes one on {kind!r}, and divides it itself. Leave `mesh` out."
            )
        self.memory_budget = parse_budget(memory_budget)
        self._hardware = hardwares.resolve(hardware)
        self._chosen: tuple[ParallelMode, int | None] | None = None  # with the budget to keep
        self.choice: str | None = None  # after the first call, the line of Python that selects it

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        return [Strategy("joined")] * ndim

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        raise PartitionError(
            "AutoParallel chooses a mode from the whole step, so another mode cannot call it.\n"
            "  Pass it to spmd.compile as parallel_mode=."
        )

    def transform_and_compile(self, gm: fx.GraphModule) -> fx.GraphModule:
        return gm

    def __repr__(self) -> str:
        return f"AutoParallel(memory_budget={self.memory_budget})"


class AutoStep(Step):
    """Steps that share one `AutoParallel` share its choice, so the model is laid out once."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(self.mode, AutoParallel)
        self._auto = self.mode
        self.hardware = self._auto._hardware
        self.limit = min(filter(None, (self._auto.memory_budget, self.tuning.budget)), default=None)

    def _call(self, arguments: dict[str, Any], positional: int, last: bool) -> Any:
        if self.mode is self._auto:
            ensure_process_group()
            if self._auto._chosen is None:
                self._choose(arguments, positional)
                self.tuning.budget = None  # the choice has taken it in
            assert self._auto._chosen is not None
            mode, budget = self._auto._chosen
            self.tuning.budget = min(filter(None, (budget, self.tuning.budget)), default=None)
            self.mode = mode
        if not isinstance(self.mode, Pooled):
            return super()._call(arguments, positional, last)
        with self.mode.pooling(self._name, arguments, self.batch_dims):
            return super()._call(arguments, positional, last)

    def _choose(self, arguments: dict[str, Any], positional: int) -> None:
        """Rank 0 searches, and tells the others its choice."""
        auto, control, name = self._auto, channel(), f"choosing a layout for {self._name}"
        device = auto.device
        with control.together(name):
            finder = Batches(self.batch_dims, auto.input_batch_dim)
            batches = finder.own(arguments, control.size > 1)
            described = dict(enumerate(control.gather(name, describe(batches))))
            batches, ragged = finder.join(batches, described)
            grouped = not ragged and in_proportion(batches)
            limits = control.exchange(name, [self.limit or 0, auto._hardware is None])
        hardware = auto._hardware
        if any(is_measured for _, is_measured in limits):
            with undisturbed():
                hardware = this_job(device) if control.size > 1 else this_machine(device, 1)
        assert hardware is not None
        given = min((limit for limit, _ in limits if limit), default=None)
        with control.together(name):
            dry_run = DryRun(self, arguments, positional, device)
            rows = [count for (count,) in control.exchange(name, [dry_run.rows])]
            choice = None
            if control.rank == 0:
                dry_run.costs = costs_for(self, hardware)
                limit = given or hardware.usable_memory
                with undisturbed():
                    choice = _best(dry_run, control.size, max(rows), limit, grouped)
            fields, recomputes, limit, words = control.gather(name, choice)[0]
        layout = Layout(**fields)
        # Without a budget, the limit is enforced only to recompute.
        budget = limit if given or recomputes else None
        mode = Pooled(layout) if layout.group > 1 else layout.mode()
        auto._chosen, auto.choice = (mode, budget), layout.code(budget, self.options.param_dtype)
        self.builds.append(Build(1, "", {"search": sum(dry_run.build.seconds.values())}))
        if control.rank == 0:
            log.warning("AutoParallel chose %s for %s: %s.", auto.choice, self._name, words)


def _price(dry_run: DryRun, checked: Checked) -> float:
    """A layout's seconds, with those that a call spends on joining the rows of a group."""
    layout = checked.estimate.layout
    if layout.group == 1:
        return checked.seconds
    costs, group = dry_run.costs, Group("pool", layout.group, 1)
    sizes = (batch.tensor.nbytes * group.size for batch in dry_run.batches)
    gathers = sum(costs.collective_seconds("all_gather", nbytes, group) for nbytes in sizes)
    handshake = costs.handshake_seconds(layout.data * layout.group)
    return _MARGIN * (checked.seconds + 2 * handshake + gathers)


def _best(dry_run: DryRun, ranks: int, rows: int, limit: int, grouped: bool) -> list[Any]:
    search = Search(Planner(dry_run), ranks, ranks * max(rows, 1), limit, grouped)
    checked = search.check(_COMPILED)
    for each in checked:
        log.info("%s is predicted to take %.3g s", each.estimate.layout.code(), each.seconds)
    best = min(checked, key=lambda each: _price(dry_run, each))
    words = (
        f"predicted {best.seconds:.3g} s and {format_bytes(best.summary.peak.sum())} for a step, "
        f"the best of {len(search.fitting)} layouts that fit in {format_bytes(limit)}"
    )
    return [dataclasses.asdict(best.estimate.layout), best.estimate.recomputes, limit, words]
