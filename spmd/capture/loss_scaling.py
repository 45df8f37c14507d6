"""Traces `GradScaler`'s step as tensor maths: in a skipped step each write keeps the old value.

That cannot hold back what the optimizer does in Python, such as creating its state. Then the skip
is a branch like any other.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from spmd._torch import amp
from spmd.capture.aten import functionalize
from spmd.capture.aten.builder import HostScalar, val_of
from spmd.capture.aten.decompositions import decomposition
from spmd.capture.aten.function_mode import Functions
from spmd.capture.aten.functionalize import Storage, View
from spmd.capture.origins import Retrace
from spmd.capture.python.object_tracker import ObjectTracker
from spmd.capture.python.print_replay import PrintRecorder
from spmd.capture.python.scalars import Expr

aten = torch.ops.aten


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    # A count, since the sums over the shards of all gradients then take one collective.
    count = functools.reduce(operator.add, (each.isfinite().logical_not().sum() for each in grads))
    found_inf.masked_fill_(count > 0, 1.0)
    for each in grads:
        each.mul_(inverse)


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    is_skipped, is_due = found_inf != 0, streak + 1 == interval
    grown, shrunk = ((scale.double() * factor).to(scale.dtype) for factor in (growth, backoff))
    streak.copy_((streak + 1).masked_fill(is_skipped | is_due, 0))
    return scale.copy_(shrunk.where(is_skipped, grown.where(is_due & grown.isfinite(), scale)))


def _pick(is_skipped: bool, old: Any, new: Any) -> Any:
    return old if is_skipped else new


class LossScaling:
    def __init__(self, functions: Functions, tracker: ObjectTracker, prints: PrintRecorder) -> None:
        self.measured: list[Expr] = []  # what the step counts that Python keeps depend on
        self._tracker, self._prints = tracker, prints
        self._inputs, self._recorder = tracker.inputs, tracker.inputs.recorder
        self._found_inf: Tensor | None = None  # that a fused optimizer was last given
        handlers: dict[Any, Any] = {amp.unscale: _unscale, amp.update_scale: _update_scale}
        handlers |= {fn: functools.partial(self._fused, fn.__name__) for fn in amp.FUSED_UPDATES}
        for fn, handler in (handlers | {amp.subtract_each: self._subtract}).items():
            functions.handlers[fn] = functools.partial(functions.call_instead, handler)

    def maybe_step(
        self, original: Any, scaler: Any, opt: Any, state: Any, *a: Any, **k: Any
    ) -> Any:
        hints = self._inputs.hints
        if hints.skips_in_python:
            return original(scaler, opt, state, *a, **k)
        first, *others = amp.found_infs(state)
        before = self._python_effects()
        with self._unless(sum((each.to(first.device) for each in others), first)):
            result = opt.step(*a, **k)
        if result is not None or self._python_effects() != before:
            hints.skips_in_python = True
            self._tracker.origins.stop(Retrace())

    def _python_effects(self) -> list[Hashable]:
        found: list[Hashable] = [len(self._prints.calls), len(self._recorder.effects)]
        for change in self._tracker.changes():
            if not (isinstance(change.key, str) and change.key == amp.STEP_WAS_CALLED):
                values = change.value if type(change.value) is list else [change.value]
                found.append((change.target, id(change.key), *map(id, values)))
        with self._recorder.editing():
            fakes = [each.fake for each in self._inputs.given.values() if each.read.has_fields]
            return found + [(self._recorder.view(each), id(each.grad)) for each in fakes]

    def _fused(self, name: str, *lists: Any, **options: Any) -> None:
        scale, self._found_inf = options.pop("grad_scale", None), options.pop("found_inf", None)
        update: Any = decomposition(name)
        is_scaled = self._found_inf is not None
        with self._unless(self._found_inf) if is_scaled else contextlib.nullcontext():  # type: ignore[arg-type]
            for grad in lists[1] if scale is not None else ():
                grad.div_(scale)
            update(*lists, **options)

    def _subtract(self, tensors: list[Tensor], others: Any, **options: Any) -> Any:
        found_inf = self._found_inf
        if found_inf is None or not isinstance(others, list) or others[0] is not found_inf:
            return decomposition(amp.subtract_each.__name__)(tensors, others, **options)  # type: ignore[misc]
        with self._unless(found_inf == 0):
            for each in tensors:
                each.sub_(1)
        return tensors

    @contextlib.contextmanager
    def _unless(self, condition: Tensor) -> Iterator[None]:
        """Takes back the block's writes to existing tensors where the condition is not zero."""
        recorder, tape, is_skipped = self._recorder, self._inputs.tape, condition != 0
        before = {storage: storage.value for storage in recorder.storages()}
        yield
        for given in self._inputs.given.values():  # the block may be the first to reach one
            before.setdefault(recorder.view(given.fake).storage, given.initial)
        counters = self._counters()
        with recorder.editing() as builder:
            flags = {is_skipped.device: builder.node(recorder.value(is_skipped))}
            flag, measured = flags[is_skipped.device], None
            for storage, old in before.items():
                if (new := storage.value) is old:
                    continue
                if (
                    storage in counters
                    and isinstance(old, HostScalar)
                    and isinstance(new, HostScalar)
                ):
                    if measured is None:
                        measured = tape.apply(operator.getitem, tape.measure(is_skipped), 0)
                        self.measured.append(measured)
                    number = tape.apply(_pick, measured, old.number, new.number)
                    value: Any = HostScalar(number, new.dtype, new.device)
                else:
                    builder.origin = getattr(new, "meta", {}).get("origin", builder.origin)
                    if (device := val_of(new).device) not in flags:
                        flags[device] = builder.emit(aten._to_copy.default, flag, device=device)
                    value = builder.emit(aten.where.self, flags[device], old, new)
                functionalize.write(builder, View(storage), value)

    def _counters(self) -> dict[Storage, str]:
        given = (each for each in self._inputs.given.values() if each.node is None)
        return {self._recorder.view(each.fake).storage: each.read.path for each in given}

    def check(self) -> None:
        """A count that the graph reads after a step that may be skipped must be a tensor in it."""
        if any(expr.measured for expr in self._recorder.builder.scalars):
            self._inputs.hints.on_host.update(dict.fromkeys(self._counters().values(), False))
            raise Retrace
