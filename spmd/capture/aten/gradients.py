"""Marks where the step first reads each new `.grad`, which is where ranks must reduce it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn
from torch.optim import Optimizer

from spmd import ir
from spmd._torch import tracing
from spmd._torch.autograd import accumulating_node
from spmd.capture.aten.recorder import Recorder
from spmd.capture.origins import Origins, calling_frame
from spmd.ir.nodes import walk_back


class Gradients:
    def __init__(self, recorder: Recorder, origins: Origins) -> None:
        self.markers: dict[fx.Node, Tensor] = {}  # each with the tensor that owns the gradient
        self.hooks_update = False  # the backward pass writes to parameters
        self._recorder = recorder
        self._read_by_hook: set[int] = set()
        self._origins = origins
        self._owners: dict[int, Tensor] = {}
        self._unreduced: set[int] = set()
        self._trained: set[int] = set()
        self._discarded: dict[int, bool] = {}  # settled by the first thing that meets the gradient

    def follow(self, owner: Tensor) -> None:
        """Starts on a tensor that all ranks share. It may come with a gradient of its own."""
        self._owners[id(owner)] = owner
        self._unreduced.add(id(owner))

    def is_unreduced(self, owner: Tensor) -> bool:
        return id(owner) in self._unreduced

    def is_trained(self, owner: Tensor) -> bool:
        return id(owner) in self._trained

    def is_discarded(self, owner: Tensor) -> bool:
        """Whether the step starts by clearing the gradient, and so takes any."""
        return self._discarded.get(id(owner), False)

    def _states(self) -> dict[int, Any]:
        with tracing.no_function_modes():
            grads = {key: owner.grad for key, owner in self._owners.items()}
        views = {key: self._recorder.view(g) for key, g in grads.items() if g is not None}
        return {key: (view, view.storage.version) for key, view in views.items()}

    def owners(self) -> dict[int, Any]:
        """For each tensor that may get a gradient, what changes when it is written."""
        storages = {key: self._recorder.view(each).storage for key, each in self._owners.items()}
        return {key: (id(storage), storage.version) for key, storage in storages.items()}

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        before = self._states()
        self._origins.backward_depth += 1
        try:
            yield
        finally:
            self._origins.backward_depth -= 1
            self._origins.has_gradients, self._origins.updating = True, None
        for key, state in self._states().items():
            if before.get(key) != state:
                self._unreduced.add(key)
                self._trained.add(key)
                self._discarded.setdefault(key, False)

    def get(self, owner: Tensor) -> Tensor | None:
        grad = owner.grad
        if id(owner) not in self._discarded:
            self._discarded[id(owner)] = _is_clearing()
        if grad is not None and self._must_reduce(owner):
            self._unreduced.discard(id(owner))
            with self._recorder.editing() as builder:
                marker = builder.emit(ir.read_grad, self._recorder.value(grad))
                marker.meta["origin"] = ir.Origin("update", "", builder.origin.source)
                self.markers[marker] = owner
                self._recorder.write(grad, marker)
        return grad

    def _must_reduce(self, owner: Tensor) -> bool:
        """As under DDP, a hook sees the rank's own gradient, unless hooks make the update."""
        origins = self._origins
        if not origins.backward_depth:
            return self.is_unreduced(owner)
        node = accumulating_node() if self.hooks_update and id(owner) in self._owners else None
        if node is not origins.updating:
            origins.updating, self._read_by_hook = node, set()
        if node is None or id(owner) in self._read_by_hook:
            return False
        self._read_by_hook.add(id(owner))
        self._trained.add(id(owner))
        return True

    def set(self, owner: Tensor, grad: Tensor | None) -> None:
        if grad is not None and grad is not owner.grad and id(owner) in self._owners:
            value = self._recorder.node(grad)
            sources = walk_back(value, stop=lambda node: node.target is ir.read_grad)
            if any(n.meta.get("origin") and n.meta["origin"].phase == "backward" for n in sources):
                self._unreduced.add(id(owner))
        self._discarded.setdefault(id(owner), True)
        owner.grad = grad


_ZERO_GRADS = {inspect.unwrap(kind.zero_grad).__code__ for kind in (nn.Module, Optimizer)}


def _is_clearing() -> bool:
    caller = calling_frame()
    return caller.f_code in _ZERO_GRADS and bool(caller.f_locals["set_to_none"])
