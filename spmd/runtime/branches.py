"""Finds the path that a call takes through a step that follows values, on all ranks together.

A call runs the program that was last right. If one of its checks fails, all ranks roll back and
pick again with what they have learnt. Where no program fits, traces and *probes* take turns until
every outcome is known. A probe is the graph up to a check, with no writes, and runs uncompiled.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from spmd import ir
from spmd.capture.captured import Captured
from spmd.capture.outcomes import EAGER_RESULTS, OTHER_BRANCH, Check, Outcomes
from spmd.capture.unused import Rounds
from spmd.comm import channel, name_ranks, on_all_ranks
from spmd.comm.failures import describe, rebuild
from spmd.comm.mesh import ranks_along
from spmd.errors import OtherBranch, RankError
from spmd.ir.branches import expect, is_shared
from spmd.ir.collectives import wait
from spmd.ir.nodes import phase
from spmd.ir.signature import digest
from spmd.modes import ParallelMode
from spmd.modes.base import StrategyMode
from spmd.runtime import alignment
from spmd.runtime.agreement import SAME_UPDATE


@dataclass
class Route:
    """What a program must tell the other ranks, for each to pick one that fits with it."""

    checks: list[Check]
    rounds: Rounds
    updates: int  # a digest of the parameters that it updates
    shared: int  # and of what it shares with other ranks
    skips_in_python: bool = False
    has_collectives: bool = False  # of the step's own, whose sizes may follow from its checks
    spans: list[Any] = field(default_factory=list)
    usage: int = 0  # a digest of how it uses the parameters, whatever other ranks do
    all_usages: int = 0  # one of the ranks' usages that it was made for, or 0 if they are equal
    spans_digest: int = 0  # one of the spans that it was aligned to

    @functools.cached_property
    def summary(self) -> list[int]:
        return [self.usage, self.all_usages, bool(self.checks)]


class _Entry(Protocol):
    route: Route


Match = TypeVar("Match", bound=tuple[_Entry, Any])


def _all_usages(usages: Sequence[int]) -> int:
    return 0 if len(set(usages)) == 1 else digest(sorted(set(usages)))


def _union(rounds: Sequence[Rounds]) -> Rounds:
    return [sorted(set().union(*each)) for each in itertools.zip_longest(*rounds, fillvalue=[])]


def _is_late_escape(captured: Captured, index: int) -> bool:
    """Whether the check is that of marked code outside the forward and backward passes."""
    nodes = captured.graph.gm.graph.find_nodes(op="call_function", target=expect)
    is_late = any(n.args[1] == index and phase(n.all_input_nodes[0]) == "update" for n in nodes)
    return is_late and captured.path.checks[index].line.endswith(EAGER_RESULTS)


class Branching:
    """One step's knowledge of its present call. Methods that exchange anything are collective."""

    def __init__(self, name: str) -> None:
        self.outcomes = Outcomes()
        self.padding: Rounds | None = None  # for the next trace
        self.may_miss = False  # whether any rank's program has checks
        self.reason = ""  # why `admits` last said no
        self._name = name
        self._merged: list[alignment.Span] = []
        self._is_used = True
        self.begin_call()

    def take_mode(self, mode: ParallelMode) -> None:
        """To be called once the ranks have met, as it may build the mesh."""
        mesh = mode.mesh
        strategies = mode._strategies(mesh.ndim) if mesh else ()
        dims = [d for d in range(len(strategies)) if mesh and mesh.size(d) > 1]
        alike = [d for d in dims if strategies[d].batches != "own"]
        alike = alike or dims * (len(mode.joined_ranks) > 1)  # a user's mode says no more
        self._group = ranks_along(mesh, alike) if mesh else [0]  # the ranks that take one path
        self.outcomes.is_one_device = bool(alike)
        self._may_differ = len(alike) < len(dims)
        self._aligns = self._may_differ and not alike
        self._gathers = any(strategies[d].style == "fully_shard" for d in dims)
        self._gathers |= not isinstance(mode, StrategyMode)
        self._is_staged = any(strategies[d].pipeline for d in dims)

    def begin_call(self) -> None:
        self._all_usages: int | None = None  # None until the other ranks' programs are known
        if self._is_used:
            self.outcomes.known.clear()
            self.outcomes.unsteady.clear()
            self.outcomes.is_raising = self.outcomes.skips_in_python = False
            self._presumed: dict[Hashable, list[int]] = {}  # seen by a run that may have been wrong
            self._contradicted: set[Hashable] = set()
            self._tried: list[Route] = []
            self._is_settling = self._is_used = False

    def admits(self, route: Route) -> bool:
        """Whether the program may be the right one, or while settling, is sure to be."""
        known, unsteady = self.outcomes.known, self.outcomes.unsteady
        for check in route.checks if self._is_used else ():
            likely = None if self._is_settling else self._presumed.get(check.key, check.value)
            if known.get(check.key, likely) != check.value or check.key in unsteady:
                is_seen = check.key in known or check.key in self._presumed
                self.reason = (OTHER_BRANCH + check.line) * is_seen
                return False
        if self.outcomes.skips_in_python and not route.skips_in_python:
            self.reason = "another rank's optimizer does more in Python"
            return False
        self.reason = "other ranks use other parameters than before"
        is_tried = not self._is_settling and any(route is each for each in self._tried)
        return not is_tried and self._all_usages in (None, route.all_usages)

    def needs_other_program(self, summaries: Sequence[Sequence[int]]) -> bool:
        """Takes in each rank's summary. Returns whether any must look for another program."""
        self.may_miss = any(row[2] for row in summaries)
        self._all_usages = _all_usages([row[0] for row in summaries])
        return any(row[1] != self._all_usages for row in summaries)

    def _open(self, checks: list[Check]) -> list[int]:
        return [i for i, check in enumerate(checks) if check.key not in self.outcomes.known]

    def choose(
        self,
        lookup: Callable[[], Match | None],
        trace: Callable[[], Captured],
        probe: Callable[[Captured], bool],
        together: bool,
    ) -> Match | Captured:
        """The program to run, or the capture to make it of. `together`: all trace if any does."""
        for _ in range(0 if self._is_settling else 2):
            with channel().together(self._name):
                match, row = lookup(), [0] * 6
                if match is not None:
                    route = match[0].route
                    plan = digest(
                        [route.updates, route.shared, route.spans_digest, route.skips_in_python]
                    )
                    plan += channel().rank * route.has_collectives  # so that a guess is checked
                    is_open = bool(self._open(route.checks)) or route.skips_in_python
                    row = [*route.summary, 1, is_open, plan]
                rows = channel().exchange(self._name, row)
            if match is None or not all(row[3] for row in rows):
                break
            if not self.needs_other_program(rows):
                is_sure = not self._all_usages and not any(row[4] for row in rows)
                if is_sure or len({row[5] for row in rows}) == 1:
                    return match
                break
        self._is_settling = self._is_used = True
        self._all_usages, self.padding, self._merged = None, None, []
        return self._settle(lookup, trace, probe, together)

    def _settle(self, lookup: Any, trace: Any, probe: Any, together: bool) -> Any:
        control, name = channel(), self._name
        captured, route, must_trace, turns = None, None, False, 0
        while True:
            with control.together(name):
                match = None if must_trace else lookup()
                if match is None and captured is None:
                    route = self._route(captured := trace())
                own: Any = match[0].route if match else route
                first = [[i, own.checks[i].shared] for i in self._open(own.checks)[:1]]
                rows = control.gather(
                    name, [match is None, own.usage, own.rounds, first, own.skips_in_python]
                )
                if len({row[4] for row in rows}) > 1:
                    self.outcomes.skips_in_python, captured = True, None
                    continue
                opens = [each for row in rows for each in row[3]]
                all_usages = None if opens else _all_usages([row[1] for row in rows])
                union = _union([row[2] for row in rows])
                is_lacking = any(row[2] != union[: len(row[2])] for row in rows)
                padding = union if self._aligns and (all_usages or is_lacking) else None
                if padding != self.padding:
                    if (turns := turns + 1) > 8:
                        raise RankError(f"The ranks cannot agree on what {name} trains.")
                    self.padding, self._all_usages, captured = padding, all_usages, None
                    continue
                if not opens:
                    is_late = any(row[0] for row in rows) and not all(row[0] for row in rows)
                    if all_usages == self._all_usages and not (is_late and together):
                        if self._is_aligned(own, match is None):
                            return match or self.finished(captured, own)  # type: ignore[arg-type]
                        must_trace = True
                    must_trace |= is_late and together and all_usages == self._all_usages
                    self._all_usages = all_usages
                    continue
                if captured is None:
                    route = self._route(captured := trace())
                prefix = self._prefix(captured, *min(opens, key=lambda each: each[::-1]))
            has_run = probe(prefix)
            checks, turns = captured.path.checks, 0
            is_right = all(self.outcomes.known.get(c.key, c.value) == c.value for c in checks)
            if not (has_run and is_right and captured.path.is_whole):
                captured = None

    def _is_aligned(self, route: Route, is_new: bool) -> bool:
        """Compares the ranks' final paths. False if a program was made for other spans."""
        control, spans = channel(), route.spans if self._all_usages else []
        spans_digest = None if is_new else route.spans_digest
        rows = control.gather(self._name, [spans, spans_digest, route.updates, bool(route.checks)])
        self.may_miss = any(row[3] for row in rows)
        if self.may_miss and (odd := [r for r, row in enumerate(rows) if row[2] != rows[0][2]]):
            raise RankError(
                f"{self._name} updates other parameters on {name_ranks(odd)} than on rank 0, as "
                f"they took different branches.\n  {SAME_UPDATE}"
            )
        self._merged = alignment.merge([row[0] for row in rows])
        return all(row[1] in (None, self._spans_digest()) for row in rows)

    def _spans_digest(self) -> int:
        return digest([span.described() for span in self._merged])

    def _route(self, captured: Captured) -> Route:
        graph, written = captured.graph.gm.graph, captured.graph.written
        if self.padding is not None and self._gathers:
            alignment.reduce_gradients(graph)
        trained = [i.name for i in ir.inputs(graph).values() if i.role is ir.Role.PARAMETER]
        shared = [node.meta.get("owner") for node in graph.nodes if is_shared(node)]
        updates = digest(sorted(written.intersection(trained)))
        path = captured.path
        route = Route(path.checks, captured.rounds, updates, digest(shared), path.skips_in_python)
        route.has_collectives = bool(graph.find_nodes(op="call_function", target=wait))
        if self._aligns:
            spans, names = alignment.spans_of(graph), set(trained)
            route.spans = [span.described() for span in spans]
            uses = [(s.label[1:], sorted(u for u in s.uses if u[0] in names)) for s in spans]
            route.usage = digest([route.rounds, [each for each in uses if each[1]]])
        return route

    def finished(self, captured: Captured, route: Route | None = None) -> Captured:
        """Fits a capture of the settled path to the other ranks', and gives it its route."""
        route = captured.route = route or self._route(captured)
        route.all_usages, route.spans_digest = self._all_usages or 0, self._spans_digest()
        if self._all_usages:
            alignment.align(captured.graph.gm, self._merged, self._gathers)
        for check in route.checks:
            self._remember(check.key, check.value or [])
        captured.prefix = None
        return captured

    def _prefix(self, captured: Captured, index: int, level: int) -> Captured:
        """The probe for the first check that any rank is unsure of, and others that may go with it.

        What a rank computes after sharing a value is right only if all were right until then.
        """
        checks, unsure = captured.path.checks, self._open(captured.path.checks)
        held: Sequence[int] = ()
        if self._is_staged or (self._may_differ and not self._aligns):  # one graph for all
            unsure, held = [i for i in unsure if i == index], range(len(checks))[index : index + 1]
        elif self._aligns:
            unsure = [i for i in unsure if checks[i].shared == level]
            if self._gathers and _is_late_escape(captured, index) and checks[index].shared == level:
                # Only spans are aligned, so all run it, for the gathers of its inputs.
                unsure, held = [i for i in unsure if i == index], [index]
        prefix = captured.probe(unsure, held, level if self._may_differ else 0, self._is_staged)
        prefix.route = Route(checks[: max(unsure, default=-1) + 1], [], 0, 0)
        graph = prefix.graph.gm.graph
        if self._aligns:
            spans = [span.described() for span in alignment.spans_of(graph)]
            rows = channel().gather(self._name, spans)
            if rows.count(rows[0]) < len(rows):
                alignment.align(prefix.graph.gm, alignment.merge(rows), self._gathers)
            for node in graph.find_nodes(op="call_function", target=expect, sort=True)[-1:]:
                graph.output_node().prepend(node)  # so that it cuts short no gather for others
        return prefix

    def confirm(self, checks: Sequence[Check]) -> None:
        for check in checks:
            assert check.value is not None
            self.outcomes.known[check.key] = check.value
            self._remember(check.key, check.value)

    def _remember(self, key: Any, value: list[int]) -> None:
        self.outcomes.last[key] = self.outcomes.last[key[0]] = value

    def learn(self, route: Route, error: Exception, clock: int | None, is_probe: bool) -> None:
        """After a run that failed on all ranks. Raises unless the call should be tried again.

        `clock` counts the communication that this rank began before it failed, if it did so by
        itself. It then sent zeros, so only the first ranks to fail can trust what they saw.
        """
        control, checks, self._is_used = channel(), route.checks, True
        found = getattr(error, "found", None) if isinstance(error, OtherBranch) else None
        failure = None if clock is None or isinstance(error, OtherBranch) else describe(error)
        # A pipeline's stages count apart, and may reach a check after what it protects.
        doubts = len(self._open(checks)) if self._is_staged and not is_probe else 0
        clock = 0 if self._is_staged and (found or failure) else clock
        own = [clock, found, failure and failure.decode(), doubts, self.outcomes.found]
        rows = control.gather(self._name, own)
        self.outcomes.found.clear()
        self.outcomes.forms.update(form for row in rows for form in row[4].items())
        first = min((row[0] for row in rows if row[0] is not None), default=None)
        seen = {rank: row[1] for rank, row in enumerate(rows) if row[0] == first and row[1]}
        if not seen and not any(row[3] for row in rows):
            rank = next((r for r, row in enumerate(rows) if row[0] == first and row[2]), None)
            if failure or rank is None or not any(row[1] for row in rows):
                raise error
            raise on_all_ranks(rebuild(rank, self._name, *json.loads(rows[rank][2]))) from None
        self._is_settling = is_probe or not seen
        self._all_usages = self._all_usages if is_probe else None
        ours = [seen[rank] for rank in self._group if rank in seen]
        if not ours:
            return
        index, value = min(ours)
        key, known = checks[index].key, self.outcomes.known
        if any(row[3] > 1 for row in rows):
            self._presumed[key] = value
            self._tried.append(route)
            return
        if key in known:
            (self.outcomes.unsteady if key in self._contradicted else self._contradicted).add(key)
        kept = {each: known[each] for each in self.outcomes.unsteady - {key}}
        known.clear()
        known.update(kept | {key: value})
        self._remember(key, value)
        self.confirm(checks[:index])
