"""Ranks the layouts of a job by estimates, and compiles the leaders to check them."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from spmd.capture.captured import Captured
from spmd.errors import PartitionError, SpmdError
from spmd.ir import Role
from spmd.planning.depth import Repeat, extended
from spmd.planning.estimate import Estimate, Estimator, Split
from spmd.planning.layouts import Choices, Layout, divisors, layouts
from spmd.planning.planner import Planner
from spmd.planning.report.tables import shortfall
from spmd.planning.stack import NotRepeated
from spmd.planning.summary import ProgramSummary
from spmd.planning.timeline import simulate
from spmd.runtime.tuning import format_bytes

log = logging.getLogger("spmd")

_MOST_TENSOR = 8  # ranks, where the hardware has no machines to keep a group within
_LEAST_TOKENS = 4096  # of a sequence on each rank, for context parallelism to be considered
_MOST_FAILURES = 4  # leaders that turn out not to fit, or not to compile
_CLOSE = 1.25  # an estimate within this factor of the best may yet win


class Checked(NamedTuple):
    """A layout that has been compiled."""

    estimate: Estimate
    summary: ProgramSummary
    seconds: float


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A layout that is only tried has nothing to tell the user."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Search:
    """`rows` counts those of all ranks. Unless `grouped`, no two ranks may share a batch."""

    def __init__(
        self,
        planner: Planner,
        ranks: int,
        rows: int,
        limit: int,
        grouped: bool = True,
        calls: int = 1,
    ) -> None:
        self.ranks, self.rows, self.limit = ranks, rows, limit
        self._calls = calls  # for each update
        self._planner, self._dry_run = planner, planner.dry_run
        self._grouped = grouped and bool(self._dry_run.batches)
        self._estimators: dict[tuple[int, bool], Estimator] = {}
        self._splits: dict[str, Split] = {}
        self._most_context = 1
        stack = planner.stack
        try:
            if stack is None or stack.count <= 2:
                raise NotRepeated
            with planner.shortened(stack, 2) as path:
                index = stack.first + 1
                self._probe(Repeat(path, index, range(index, stack.first + stack.count)))
        except NotRepeated:
            with self._dry_run.trained():
                self._probe(None)
        self.estimates = self._ranked(ranks, rows)

    @_quietly()
    def _probe(self, repeat: Repeat | None) -> None:
        """Compiles the step once for each degree of tensor parallelism, and each other split."""
        dry_run, hardware = self._dry_run, self._dry_run.costs.hardware
        rows, sizes = dry_run.rows, divisors(self.ranks)
        captured = dry_run.captured([rows])
        self._grouped &= not changes_batch(captured)

        def summarised(layout: Layout) -> ProgramSummary | None:
            mode, ranks = layout.mode(), layout.data * layout.group
            traced = captured if layout.data == 1 else dry_run.captured([rows] * layout.data)
            try:
                with self._planner.on_ranks(mode, ranks) as placed:
                    summary = dry_run.summarise(traced, placed, None, ladders=True)
            except PartitionError as error:
                if ranks == 1:
                    raise
                log.debug("%r is left out: %s", mode, error)
                return None
            return summary if repeat is None else extended(summary, repeat)

        plain = Layout(1, 1, "replicate")
        whole = summarised(plain)
        assert whole is not None
        self._most_context = whole.tokens // rows // _LEAST_TOKENS if self._grouped else 1
        may_split = {
            "expert": any(len(each.shape) == 3 for each in whole.stages[0].state),
            "context": sizes[1:] and sizes[1] <= self._most_context,
        }
        self._splits = {}
        for name in (name for name, may in may_split.items() if may and self.ranks > 1):
            if summary := summarised(replace(plain, **{name: sizes[1]})):  # type: ignore[arg-type]
                self._splits[name] = Split.of(summary)
        estimator = functools.partial(
            Estimator, rows=rows, costs=dry_run.costs, calls=self._calls, splits=self._splits
        )
        self._estimators = {(1, False): estimator(whole)}
        most = (hardware.node_size or _MOST_TENSOR) if self._grouped else 1
        for size in (each for each in sizes[1:] if each <= most):
            # Sharing out the sequence costs nothing more where reduce-scatter is native.
            for is_sequence in [True] * (hardware.backend != "gloo") + [False]:
                if summary := summarised(
                    replace(plain, tensor=size, sequence_parallel=is_sequence)
                ):
                    found = estimator(summary)
                    if found.parameter_bytes < self._estimators[1, False].parameter_bytes:
                        self._estimators[size, is_sequence] = found
                    break

    def _ranked(self, ranks: int, rows: int) -> list[Estimate]:
        """The best number of microbatches for each mesh. Those that fit come first."""
        whole, node = self._estimators[1, False], self._dry_run.costs.hardware.node_size
        tuning = self._dry_run.step.tuning
        is_tuned = tuning.passes or tuning._schedule  # some passes do not work in a pipeline
        stages = whole.most_stages if self._grouped and not is_tuned else 1
        best: dict[Layout, Estimate] = {}
        context = self._most_context if "context" in self._splits else 1
        experts = (
            min(self._splits["expert"].weights.values(), default=1)
            if "expert" in self._splits
            else 1
        )
        choices = Choices(list(self._estimators), stages, context, experts)
        for layout in layouts(ranks, rows, choices, node):
            estimator = self._estimators[layout.tensor, layout.sequence_parallel]
            if layout.stages <= estimator.most_stages:
                found = estimator.estimate(layout, -(-rows // layout.data), self.limit)
                mesh = replace(layout, microbatches=1)
                best[mesh] = min(best.get(mesh, found), found, key=self._order)
        return sorted(best.values(), key=self._order)

    def _order(self, estimate: Estimate) -> tuple[int, float]:
        return max(estimate.peak_bytes - self.limit, 0), estimate.seconds

    @property
    def fitting(self) -> list[Estimate]:
        return [each for each in self.estimates if each.peak_bytes <= self.limit]

    def code(self, estimate: Estimate) -> str:
        """The line that selects it."""
        dtype = self._dry_run.step.options.param_dtype
        return estimate.layout.code(self.budget_for(estimate), dtype)

    def budget_for(self, estimate: Estimate) -> int | None:
        return self.limit if estimate.recomputes else None

    def check(self, most: int, close: float = _CLOSE, whole: bool = False) -> list[Checked]:
        """Compiles up to that many leaders that fit, and returns them fastest first.

        They are estimated to take at most `close` times as long as the first. One that does not fit
        after all gets its true peak among the estimates, or leaves them. A deep pipeline that
        would have to be compiled `whole` is passed over while there is another layout.
        """
        checked: list[Checked] = []
        failures = passed_over = 0
        # An estimate that is a little over may be wrong too.
        near = [each for each in self.estimates if each.peak_bytes <= self.limit * _CLOSE]
        for estimate in near:
            is_behind = checked and estimate.seconds > checked[0].estimate.seconds * close
            is_over = checked and estimate.peak_bytes > self.limit
            if passed_over >= _MOST_FAILURES and estimate.layout.stages > 1:
                continue
            if len(checked) == most or failures == _MOST_FAILURES or is_behind or is_over:
                break
            try:
                found = self._compiled(estimate, whole)
            except NotRepeated:
                passed_over += 1
                continue
            except PartitionError as error:
                log.debug("%s is left out: %s", estimate.layout.code(), error)
                self.estimates.remove(estimate)
                if estimate.layout.stages > 1:  # what stops one, such as batch norm, stops them all
                    self.estimates = [each for each in self.estimates if each.layout.stages == 1]
                    return self.check(most, close, whole)
                failures += 1
                continue
            is_fit = found.summary.peak.sum() <= self.limit
            estimate.peak, estimate.recomputes = found.summary.peak, found.estimate.recomputes
            estimate.seconds, estimate.is_compiled = found.seconds * estimate.mean_share, True
            checked += [found._replace(estimate=estimate)] if is_fit else []
            failures += not is_fit
        self.estimates.sort(key=self._order)
        if not checked and passed_over:
            return self.check(1, close, whole=True)
        if not checked:
            raise self._nothing_fits()
        return sorted(checked, key=lambda each: each.seconds)

    @_quietly()
    def _compiled(self, estimate: Estimate, whole: bool) -> Checked:
        layout = estimate.layout
        rows = [
            self.rows // layout.data + (i < self.rows % layout.data) for i in range(layout.data)
        ]
        mode = layout.mode()
        mode.input_batch_dim = self._dry_run.step.mode.input_batch_dim
        budget = self.budget_for(estimate)
        earlier = self._estimators[layout.tensor, layout.sequence_parallel].earlier_bytes(layout)
        summary = self._planner.summarise(
            mode, self.ranks, rows, budget and max(budget - earlier, 1), whole
        )
        for stage in summary.stages if self._calls > 1 else ():
            held = sum(each.nbytes for each in stage.state if each.role == "parameter")
            for task in stage.tasks:
                task.graph = task.graph.accumulating(
                    held, layout.leaves_unreduced and not task.kind
                )
        if self._calls > 1:
            summary.notes.append(
                f"The time is that of the last of an update's {self._calls} calls."
            )
        if summary.peak.sum() > self.limit and not estimate.recomputes:
            return self._compiled(replace(estimate, recomputes=True), whole)
        return Checked(estimate, summary, simulate(summary, self._dry_run.costs).seconds)

    def _nothing_fits(self) -> SpmdError:
        """By how much, and what would help."""
        if not self.estimates:
            return SpmdError(
                f"No layout shares {self.rows} rows among {self.ranks} ranks.\n"
                "  Use a multiple of the number of ranks, or a power of two."
            )
        nearest = min(self.estimates, key=lambda each: each.peak_bytes)
        if nearest.peak_bytes <= self.limit:
            return SpmdError(
                f"The {_MOST_FAILURES} most promising layouts do not fit in "
                f"{format_bytes(self.limit)} once compiled, though others may.\n"
                f"  Try {self.code(nearest)}, which needs the least."
            )
        helps = [f"{format_bytes(nearest.peak_bytes)} for each rank"]
        smaller = [self.rows >> shift for shift in range(1, min(self.rows.bit_length(), 8))]
        if rows := next((n for n in smaller if self._fits(self.ranks, n)), None):
            helps.append(f"a batch of {rows} rows in all, not {self.rows}")
        for grows, batch in ((False, "for the same batch"), (True, "with the same rows for each")):
            factors = (n for n in (2, 4, 8, 16) if self._fits(self.ranks * n, self.rows * n**grows))
            if factor := next(factors, None):
                helps.append(f"{self.ranks * factor} ranks {batch}")
                break
        return SpmdError(
            f"No layout on {self.ranks} rank{'s' * (self.ranks > 1)} fits in "
            f"{format_bytes(self.limit)}. The nearest is predicted to be over by "
            f"{format_bytes(nearest.peak_bytes - self.limit)}:\n"
            f"  {self.code(nearest)}\n"
            f"  {shortfall(nearest.peak)}\n"
            f"  It would fit with {', or with '.join(helps)}."
        )

    def _fits(self, ranks: int, rows: int) -> bool:
        return any(each.peak_bytes <= self.limit for each in self._ranked(ranks, rows)[:1])


def changes_batch(captured: Captured) -> bool:
    """Whether the step writes to its batch or gives it a gradient, which a copy would not show."""
    nodes = captured.graph.gm.graph.find_nodes(op="placeholder")
    names = [node.meta["input"].name for node in nodes if node.meta["input"].role is Role.BATCH]
    sources = [captured.graph.sources[name] for name in names]
    is_trained = any(source.value.requires_grad for source in sources)  # type: ignore[union-attr]
    return is_trained or not captured.graph.written.isdisjoint(names)
