"""Carries what a step logs, and what its metrics collect, across the compiled call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

import spmd
from spmd.integrations.lightning.hooks import replaced


class LogCall(NamedTuple):
    hook: str | None
    name: str
    value: Any
    batch_value: Any  # a metric's, at the time of the call
    args: tuple[Any, ...]
    options: dict[str, Any]


@contextlib.contextmanager
def recording(model: LightningModule) -> Iterator[list[LogCall]]:
    """Lightning's tables of results grow and communicate, so they stay out of the trace."""
    calls: list[LogCall] = []

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        batch_value = value._forward_cache if isinstance(value, Metric) else None
        value = value.detach().clone() if isinstance(value, Tensor) else value
        calls.append(LogCall(model._current_fx_name, name, value, batch_value, args, options))

    def print_once(*args: Any, **options: Any) -> None:  # a progress bar would read the clock
        if model.trainer.is_global_zero:
            print(*args, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(model, "print", print_once))
        for owner in (model, *model.trainer.callbacks):  # type: ignore[attr-defined]
            if hasattr(owner, "log"):
                stack.enter_context(replaced(owner, "log", log))
        yield calls


def replay(model: LightningModule, calls: list[LogCall], group: Any) -> None:
    """`group` has one rank for each different value that the step can give."""
    for hook, name, value, batch_value, args, options in calls:
        if group is not None and options.get("sync_dist_group") is None:
            options["sync_dist_group"] = group
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(model, "_current_fx_name", hook))
            if isinstance(value, Metric):
                stack.enter_context(replaced(value, "_forward_cache", batch_value))
            model.log(name, value, *args, **options)


@contextlib.contextmanager
def lists_set_aside(metrics: dict[str, Metric]) -> Iterator[None]:
    """The step starts with empty lists as states, or each new length would be a new program."""
    lists = functools.partial(_lists, metrics)
    before = lists()
    items = {key: each.copy() for key, each in before.items()}
    counts = {path: metrics[path].update_count for path, _ in before}
    results = {path: metrics[path]._computed for path in counts}
    for each in before.values():
        each.clear()
    try:
        yield
    finally:
        after = lists() if before else {}
        kept = {
            id(each): (each, items[path, name])  # the metrics of a collection may share theirs
            for (path, name), each in after.items()
            if metrics[path].update_count >= counts[path] + bool(each)  # or the step has reset it
        }
        for each, earlier in kept.values():
            each[:0] = earlier
    for path, result in results.items():
        if (now := metrics[path]._computed) is not None and now is not result:
            raise spmd.TraceError(
                f"training_step computes {path}, a metric that keeps every batch in a list.\n"
                "  Call its `compute` in `on_train_batch_end`, or pass the metric to `self.log`."
            )


def _lists(metrics: dict[str, Metric]) -> dict[tuple[str, str], list[Any]]:
    return {
        (path, name): state
        for path, metric in metrics.items()
        for name, state in metric.metric_state.items()
        if isinstance(state, list)
    }
