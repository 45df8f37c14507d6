"""The tensors that leave the graph: those that the step returns, stores or leaves as `.grad`."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from spmd._torch import tracing
from spmd.capture.aten.finalize import GraphFinalizer
from spmd.capture.aten.gradients import Gradients
from spmd.capture.aten.recorder import Recorder
from spmd.capture.inputs import FakeInput
from spmd.capture.python import mutations
from spmd.capture.python.mutations import Change
from spmd.capture.python.object_tracker import ObjectTracker
from spmd.capture.python.print_replay import PrintRecorder
from spmd.capture.python.reads import MISSING, Anything, Equal, Read
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import Expr, Scalar, is_number, same
from spmd.capture.python.side_effects import SideEffects, TemplateScanner
from spmd.ir import Role
from spmd.state import current


class Results:
    def __init__(
        self, finalizer: GraphFinalizer, tracker: ObjectTracker, prints: PrintRecorder
    ) -> None:
        self.effects = SideEffects()
        self.dropped: list[Read] = []  # incoming gradients that the step replaces or clears
        self.written: dict[Read, bool] = {}  # those it writes to, and whether each stays `.grad`
        self.creates_state = False
        self._finalizer, self._tracker, self._prints = finalizer, tracker, prints
        self._inputs, self._origins = tracker.inputs, tracker.origins
        self._scanner = TemplateScanner(self.effects, tracker.known, tracker.origins)

    def learn(self, changes: list[Change], hints: RetraceHints) -> bool:
        """Whether the step changes a baked-in value, so that the next call needs a new trace."""
        paths = set()
        for change in changes:
            if change.store is mutations.store_items and change.where.role is Role.TENSOR:
                if len(change.value) > len(change.target.children) and not change.where.live:
                    paths.add(change.target.path)
                continue
            read = change.target.child_at(change.key)
            if isinstance(read, Equal) and is_number(read.value) and type(read.value) is not bool:
                is_new = type(change.value) is Scalar or not same(change.value, read.value)
                paths.update([read.path] if is_new else [])
        paths -= hints.changing
        hints.changing |= paths
        return bool(paths)

    def add_gradients(self, gradients: Gradients, recorder: Recorder) -> None:
        """Makes an output of each `.grad` that the step has changed."""
        optimized = {
            id(current(p))
            for opt in self._tracker.objects.optimizers_in_reach()
            for group in opt.param_groups
            for p in group["params"]
        }
        for given in list(self._inputs.given.values()):
            self._check_unchanged(given)
            if not given.read.has_fields:
                continue
            fake, incoming = given.fake, given.read.children[0]
            _, incoming_fake = self._tracker.known.get(id(incoming.value), (None, MISSING))
            before = self._inputs.given.get(id(incoming_fake))
            is_discarded = gradients.is_discarded(fake) and not incoming.aliases
            if is_discarded:
                incoming = given.read.children[0] = Anything(incoming.path, incoming.value)
                incoming.parent = given.read
            grad = fake.grad
            if grad is None and incoming.value is None and not is_discarded:
                continue
            if before and grad is before.fake and recorder.value(grad) is before.initial:
                continue
            if before and before.where.role is Role.GRADIENT and not is_discarded:
                value: Any = recorder.value(before.fake)
                if value in gradients.markers:  # the reduction is no write of the step's
                    value = value.args[0]
                if grad is before.fake or value is not before.initial:
                    self.written[incoming] = grad is before.fake
            # With no optimizer in sight, an uncompiled one follows, and reducing now is faster.
            accumulating = gradients.is_unreduced(fake) and id(given.read.value) in optimized
            if grad is not None:
                if not accumulating:
                    gradients.get(fake)
                role = Role.ARGUMENT if given.read.is_batch else Role.GRADIENT
                name = f"{given.where.path}.grad"
                index = self._finalizer.output(grad, role, name, fake, accumulating)
                self.effects.outputs[id(grad)] = index
                self.effects.proxies.append(grad)
                self._tracker.known.pop(id(grad), None)
            if before and incoming.aliases and recorder.value(before.fake) is not before.initial:
                self._origins.refuse(
                    f"adds to {incoming.path}, which is also kept as {incoming.aliases[0].path}",
                    "Keep a clone of the gradient instead.",
                )
            if before or is_discarded:
                self.dropped.append(incoming)
            self.effects.changes.append(Change(given.read, setattr, "grad", grad, given.where))

    def _check_unchanged(self, given: FakeInput) -> None:
        """Replays or refuses changes to a fake's flags, hooks and attributes."""
        fake, real = given.fake, given.read.value
        is_touched = id(fake) in self._inputs.touched or bool(given.node and given.node.users)
        if is_touched and not real.is_leaf:
            self._origins.refuse(
                f"uses {given.where.path}, whose autograd history lies outside the step",
                "Compute it inside the step, or detach it.",
                min(given.node.users).meta["origin"].source
                if given.node and given.node.users
                else "",
            )
        is_loose = given.where.role is Role.TENSOR and given.node and not given.read.has_fields
        given.read.is_ignored = bool(is_loose) and not is_touched
        if fake.requires_grad != real.requires_grad and given.where.role is not Role.GRADIENT:
            self.effects.changes.append(
                Change(given.read, setattr, "requires_grad", fake.requires_grad, given.where)
            )
        for name in tracing.TENSOR_HOOKS if given.read.has_fields else ():
            if len(getattr(fake, name) or ()) != len(getattr(real, name) or ()):
                self._origins.refuse(
                    f"leaves a new hook on {given.where.path}",
                    "Register it once outside the step, or remove it before the step returns.",
                    self._origins.first_line([None, *(getattr(fake, name) or {}).values()][-1]),
                )
        for name, value in vars(fake).items():
            if name in vars(real):
                proxy = self._tracker.tensor_attributes.get((id(fake), name), MISSING)
                is_new = proxy is not MISSING and proxy is not value
            else:
                is_new = not name.startswith("_") and name not in tracing.FAKE_ATTRIBUTES
            if is_new:
                self.effects.changes.append(Change(given.read, setattr, name, value, given.where))
                self._scanner.add(value, f"{given.where.path}.{name}", self._finalizer.output)

    def add(self, result: Any, changes: list[Change]) -> None:
        """Makes an output of each new tensor that the step returns, stores or prints."""
        effects, output = self.effects, self._finalizer.output
        for change in changes:
            where = change.where
            role = where.role if where.role in (Role.OPTIMIZER, Role.BUFFER) else Role.ARGUMENT
            owner = change.key if isinstance(change.key, Tensor) else where.owner
            count = len(effects.outputs)
            stored = functools.partial(output, role=role, name=where.path, owner=owner)
            self._scanner.add((change.key, change.value), where.path, stored)
            old = change.target.child_at(change.key)
            if role is Role.OPTIMIZER:
                self.creates_state |= old is None and len(effects.outputs) > count
            elif old is not None and not change.target.volatile:
                self.creates_state |= old.value is None and change.value is not None
        effects.changes += changes
        effects.result = result
        self._scanner.add(result, "its result", output)
        effects.prints = self._prints.calls, self._prints.gaps
        self._prints.check(self._scanner.stored_gap)
        self._scanner.add(effects.prints, "a printed line", output, is_printed=True)
        self.creates_state |= self._scanner.stored_function

    def add_measurements(self, others: list[Expr]) -> dict[Expr, int]:
        """Makes an output of each tensor whose `.item()` a side effect needs."""
        measured: dict[Expr, int] = {}
        stack, seen = [*self.effects.numbers.values(), *others], set()
        while stack:
            expr = stack.pop()
            if expr.measured and expr not in seen:
                seen.add(expr)
                if expr.fn is None:
                    measured[expr] = self._finalizer.output(expr.args[0])
                stack += [arg for arg in expr.args if type(arg) is Expr]
        return measured
