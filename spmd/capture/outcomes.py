"""The tensor values that a step follows: its checks, and what it has learnt of their outcomes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from spmd._torch.autograd import plainly
from spmd.capture.aten.builder import CPU
from spmd.capture.python.reads import Read
from spmd.capture.python.scalars import Expr
from spmd.errors import OtherBranch

OTHER_BRANCH = "a value that Python follows changed, at "
EAGER_RESULTS = "  (the shapes or gradients of marked code)"  # ends the line of such a check


class Undecided(BaseException):
    """Ends a trace at a value that is not known yet. No `except Exception` catches it."""


@dataclass(frozen=True)
class Check:
    key: tuple[Hashable, int]  # the place in the code, and how often the step has passed it
    line: str
    value: list[int] | None  # None if the trace stopped here
    is_truth: bool = False
    shared: int = 0  # how many values the ranks have shared before it


@dataclass
class Outcomes:
    """What a step has learnt of the values that it follows, by each check's key."""

    known: dict[Hashable, list[int]] = field(default_factory=dict)  # for the present call
    last: dict[Hashable, list[int]] = field(default_factory=dict)  # also by place alone
    # Rounding differs between programs, so two may each find the other's outcome.
    unsteady: set[Hashable] = field(default_factory=set)
    is_raising: bool = False  # the call ends in an error, whose message shows tensors' values
    skips_in_python: bool = False  # some rank's `GradScaler` needs a branch, so all take one
    is_plan: bool = False  # traces at other batch sizes take what the first has computed
    is_one_device: bool = False  # some ranks act as one, and take the first one's outcomes
    eager: set[Hashable] = field(default_factory=set)  # the marked functions that run as they are
    forms: dict[str, Any] = field(default_factory=dict)  # of their results, by number
    found: dict[str, Any] = field(default_factory=dict)  # those that other ranks have yet to get


@dataclass
class Path:
    """The outcomes that a capture holds for."""

    checks: list[Check] = field(default_factory=list)  # those in the graph, by their index
    early: list[Check] = field(default_factory=list)  # those that come before a run
    is_whole: bool = True  # or else the trace stopped, or failed after a guess
    skips_in_python: bool = False  # a `GradScaler`'s skip is one of the checks
    _test: Callable[..., None] = lambda: None
    _sources: list[Any] = field(default_factory=list)

    def change(self, values: list[Any]) -> str | None:
        """Which of the early checks fails for this call, if any."""
        try:
            plainly(
                self._test, *(real_value(each, is_size, values) for each, is_size in self._sources)
            )
        except OtherBranch as error:
            assert error.found is not None
            return OTHER_BRANCH + self.early[error.found[0]].line
        except (RuntimeError, IndexError) as error:  # a new trace raises it, if the step does
            return str(error)
        return None


def real_value(source: Any, is_size: bool, values: list[Any] | None = None) -> Any:
    if not isinstance(source, Expr):
        return source.value.detach() if isinstance(source, Read) else source
    number = source.value if values is None else values[source.index]
    return number if is_size else torch.tensor(number, dtype=torch.float64, device=CPU)
