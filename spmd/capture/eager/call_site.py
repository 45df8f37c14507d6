"""Adds the nodes of one call of marked code, and of its backward pass, to the graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd.capture.aten.recorder import Recorder
from spmd.capture.aten.rng import RngTracker
from spmd.capture.branches import Branches
from spmd.capture.eager.calls import Backward, Forward
from spmd.capture.eager.forms import Form
from spmd.capture.eager.reach import Reach
from spmd.capture.origins import Origins
from spmd.capture.outcomes import EAGER_RESULTS
from spmd.ir import eager


class Tracing(NamedTuple):
    """What all the call sites of a trace share."""

    recorder: Recorder
    origins: Origins
    branches: Branches
    rng: RngTracker
    forms: dict[str, Form]  # those that the step has learnt, by number
    by_status: dict[Any, Forward]  # each call so far, by the node of its first result


def _paths(code: Any) -> Iterator[str]:
    """Those that a code, or a list of them, names."""
    if type(code) is list and code[:1] == ["path"]:
        yield code[1]
    elif type(code) is list:
        yield from (path for each in code for path in _paths(each))


class CallSite:
    """Its methods run inside autograd, by way of `EagerFunction`."""

    def __init__(
        self,
        trace: Tracing,
        forward: Forward,
        reach: Reach,
        place: Hashable,
        sizes: list[Any],
        is_wanted: list[bool],
    ) -> None:
        self._trace, self._recorder, self._origins = trace, trace.recorder, trace.origins
        self._forward, self._reach = forward, reach
        self._place, self._sizes, self._is_wanted = place, sizes, is_wanted
        self._line = forward.line + EAGER_RESULTS

    def _emit(self, op: Any, body: eager.EagerCall, tensors: Any, sizes: Any) -> list[fx.Node]:
        # Inside an `autograd.Function` grad mode is off, which would pass for the update.
        is_forward = self._forward.has_grad and not self._origins.backward_depth
        with torch.set_grad_enabled(is_forward), self._recorder.editing() as builder:
            values = [self._recorder.value(each) for each in tensors]
            items = builder.call(op, values, sizes, body.key)
        items[0].args[0].meta.update(eager=True, costly=True)
        self._recorder.effects.append(items[0].args[0])
        return items

    def _tensor(self, node: fx.Node) -> Tensor:
        with self._recorder.editing():
            return self._recorder.tensor(node)

    def _form(self, value: list[int]) -> Form | None:
        """None unless the form is known, and can be that of this call."""
        form = self._trace.forms.get(str(value[0]))
        if form is None:
            return None
        stored = (each[0] for each in form["stores"])
        paths = {*form["arrays"], *stored, *_paths([form["result"], form["stores"]])}
        return form if paths <= self._reach.objects.keys() else None

    def forward(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        forward, items = self._forward, list[fx.Node]()

        def emit(value: list[int] | None) -> fx.Node:
            form = value and self._form(value)
            if value and not form:
                what = f"calls {forward.name}, whose objects differ between a trace and a run"
                self._origins.refuse(what, "Pass the tensors that it uses as arguments.")
            forward.expect(form or None)
            is_random = not form or form["is_random"]
            if is_random:
                with self._recorder.editing():
                    first = self._trace.rng.draw(eager.run, (), lambda: forward)
                forward.repeats = None if first is forward else first
            op = eager.run_random if is_random else eager.run
            items.extend(self._emit(op, forward, tensors, self._sizes))
            return items[0]

        self._trace.branches.outcome(self._place, self._line, emit, lambda v: bool(self._form(v)))
        self._trace.by_status[items[0]], self._tensors = forward, tensors
        assert forward.form is not None
        for index, result in forward.form["written"]:
            storages = [self._recorder.view(each).storage for each in tensors]
            if storages.count(storages[index]) > 1:  # it wrote to a copy of each
                what = f"gives {forward.name} several views of one tensor, and it writes to one"
                self._origins.refuse(what, "Pass that tensor alone, or pass clones.")
            if not forward.form["tensors"][result][3]:
                with self._recorder.editing():
                    self._recorder.write(tensors[index], items[1 + result])
        return list(map(self._tensor, items))

    def has_gradient(self, result: int) -> bool:
        assert self._forward.form is not None
        return result > 0 and self._forward.form["tensors"][result - 1][3] and any(self._is_wanted)

    def backward(self, status: Tensor, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            what = f"differentiates {self._forward.name}, which runs as it is, with create_graph"
            self._origins.refuse(what, "Keep that function out of the penalty's path.")
        given = {i - 1: g for i, g in enumerate(grads) if g is not None and self.has_gradient(i)}
        wanted = {i: each for i, each in enumerate(self._tensors) if self._is_wanted[i]}
        if not given:
            return [None] * len(self._tensors)
        with self._recorder.editing() as builder:
            # Under checkpointing the status is that of the call which has just been made again.
            forward = self._trace.by_status.get(self._recorder.value(status), self._forward)
            # Zeros do for none, unless the optimizer would see that a `.grad` is None.
            checked = [i for i, t in enumerate(wanted.values()) if not t.is_leaf or t.grad is None]
        body = Backward(forward, list(given), wanted)
        sizes = [n for t in wanted.values() for n in t.shape]
        flags, *items = self._emit(eager.run, body, [status, *given.values()], sizes)

        def emit(value: list[int] | None) -> fx.Node:
            with self._recorder.editing():
                picks = [builder.emit(torch.ops.aten.select.int, flags, 0, i) for i in checked]
                return builder.emit(torch.ops.aten.stack.default, picks)

        found = dict(zip(wanted, map(self._tensor, items), strict=True))
        if checked:
            place = self._place, tuple(given), tuple(checked)
            reached = self._trace.branches.outcome(
                place, self._line, emit, bool, [1] * len(checked)
            )
            for position, is_reached in zip(checked, reached, strict=True):
                if not is_reached:
                    del found[list(wanted)[position]]
        return [found.get(index) for index in range(len(self._tensors))]


class EagerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: CallSite, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.site, results = site, site.forward(tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for i, r in enumerate(results) if not site.has_gradient(i)))
        ctx.save_for_backward(results[0])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.site.backward(ctx.saved_tensors[0], grads)
