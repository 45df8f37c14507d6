"""Picks a path through a step that follows tensors' values, for a plan, which computes none."""

from __future__ import annotations

import math
from collections.abc import Callable

from spmd.capture.captured import Captured
from spmd.capture.outcomes import Outcomes
from spmd.errors import TraceError

_MAX_CHOICES = 16  # a loop that goes on until a value is reached has no longest path


def longest_path(trace: Callable[[], Captured], outcomes: Outcomes) -> Captured:
    """Takes the side with more work wherever `outcomes`, which `trace` goes by, has none."""

    def work(key: tuple[object, int], side: int) -> float:
        outcomes.last[key] = outcomes.last[key[0]] = [side]
        path = (captured := trace()).path
        if path.is_whole:
            return len(captured.graph.gm.graph.nodes)
        return math.inf if path.checks[-1].value is None else -1  # it goes on, or it raises

    for _ in range(_MAX_CHOICES):
        if (captured := trace()).path.is_whole:
            captured.prefix = None
            return captured
        check = captured.path.checks[-1]
        if check.value is not None:  # it failed, which a trace that is sure of its path reports
            outcomes.known.update({each.key: each.value or [] for each in captured.path.checks})
        elif not check.is_truth:
            break
        else:
            side = max((0, 1), key=lambda side: work(check.key, side))
            outcomes.last[check.key] = outcomes.last[check.key[0]] = [side]
    raise TraceError(
        "The step follows a value that cannot be known without running it, which planning does "
        f"not do.\n  {check.line}\n  Choose a mode yourself, and call the step once before a plan."
    )
