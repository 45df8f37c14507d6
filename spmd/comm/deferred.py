"""The work that steps have put off until their next call, and who must finish it first."""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Iterable
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from spmd._torch.modules import add_optimizer_load_hook, forward_pre_hooks
from spmd._torch.shapes import has_fake_mode
from spmd.comm import checksums, shard_counts
from spmd.comm.control import Channel, channel, lost_ranks_explained
from spmd.comm.launch import ensure_process_group
from spmd.errors import RankError

ARRIVAL_SECONDS = 60.0


class Work(Protocol):
    @property
    def is_waiting(self) -> bool:
        """False once a step has taken it up."""

    def flush(self) -> None:
        """Finishes the work, and takes it off the list. Collective."""


# This is no compiler state, and cannot belong to a step: each entry has collectives in flight on
# the process's groups, which whatever communicates next must finish, on all ranks in one order.
pending: list[Work] = []


def flush(but: Work | None = None) -> None:
    """Finishes deferred updates. Call it once all ranks are known to be here."""
    for work in list(pending):
        if work is not but:
            work.flush()


def arrive(activity: str, timeout: float | None = None, checks_files: bool = True) -> Channel:
    """Waits for every rank to make the same call, and finishes deferred updates.

    Rank 0 gives up soon, since it is the one that makes such a call alone by mistake. The others
    wait as long as the process group would, since it is also the one with extra work to do first.
    """
    ensure_process_group()
    control = channel()
    if timeout is None and control.rank == 0:
        timeout = min(ARRIVAL_SECONDS, control.timeout)
    try:
        counts = [len(checksums.pending), shard_counts.written, shard_counts.serialised]
        rows = control.exchange(activity, counts, timeout=timeout)
    except RankError as error:
        error.args = (f"{activity} must be called on every rank. {error}",)
        raise
    with lost_ranks_explained():
        flush()
    shard_counts.check_written([row[1] for row in rows])
    if checks_files:
        shard_counts.check_serialised([row[2] for row in rows])
    if any(row[0] for row in rows):
        checksums.compare_pending(control, activity)
    return control


def _finish(name: str) -> None:
    if any(work.is_waiting for work in pending) and not has_fake_mode():
        arrive(f"{name}, with an update deferred,")


def before_call(*_: Any) -> None:
    """A call of the model must see the weights after the last step."""
    _finish("model(...)")


def before_load(*_: Any) -> None:
    """The last step's update must not come on top of what is loaded."""
    _finish("load_state_dict")


def watch(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """Hooks the objects of a program that defers. Doing so again changes nothing."""
    for module in (each for model in models for each in model.modules()):
        has_weights = next(module.parameters(), None) is not None
        if has_weights and before_call not in forward_pre_hooks(module):
            module.register_forward_pre_hook(before_call, prepend=True)
    for optimizer in optimizers:
        add_optimizer_load_hook(optimizer, before_load, prepend=True)


@atexit.register
def _warn_of_unfinished_work() -> None:
    if pending:
        warnings.warn(
            "The last step's update was deferred and never made. Pass last_train_step=True to it.",
            stacklevel=1,
        )
