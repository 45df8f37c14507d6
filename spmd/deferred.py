"""The work that steps have put off until their next call."""

from __future__ import annotations

import atexit
import warnings
from typing import Protocol


class Work(Protocol):
    def flush(self) -> None:
        """Finishes the work, and takes it off the list. Collective."""


# One list for the process: a checkpoint or another step must find the work, whoever left it.
pending: list[Work] = []


def flush(but: Work | None = None) -> None:
    """Finishes deferred updates. Call it once all ranks are known to be here."""
    for work in list(pending):
        if work is not but:
            work.flush()


@atexit.register
def _warn_of_unfinished_work() -> None:
    if pending:
        warnings.warn(
            "The last step's update was deferred and never made. Pass last_train_step=True to it.",
            stacklevel=1,
        )
