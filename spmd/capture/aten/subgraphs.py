"""Records the functions that a higher-order op takes, and cuts their nodes out as graphs.

They run under the step's own recorder, so what they read is guarded like anything else. Their
nodes stay in the step's graph with no user, and are dropped with its other dead code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from spmd._torch import autograd, tracing
from spmd._torch.attention import is_transformed
from spmd.capture.aten.builder import is_random
from spmd.capture.aten.recorder import Recorder
from spmd.capture.inputs import Inputs
from spmd.capture.origins import Origins
from spmd.capture.python.frames import unwatched
from spmd.capture.python.patches import patched
from spmd.ir import calls
from spmd.ir.branches import expect
from spmd.ir.nodes import last_node, walk_back


class _Capture(NamedTuple):
    outer: Tensor
    inner: Tensor  # a leaf if it has a gradient, so that the function's backward pass ends there
    given: Tensor  # what the function gets
    node: fx.Node
    version: int


class Subgraphs(TorchFunctionMode):
    """For one call of a higher-order op. As a mode, it finds the outer tensors that are used."""

    def __init__(
        self,
        inputs: Inputs,
        name: str,
        fix: str,
        of_leaf: Callable[[Tensor], Tensor] = lambda leaf: leaf,
    ) -> None:
        super().__init__()
        self._of_leaf = of_leaf
        self._recorder: Recorder = inputs.recorder
        self._origins: Origins = inputs.origins
        self.node = self._recorder.node
        self._given, self._name, self._fix = inputs.given, name, fix
        self._has_gradients = torch.is_grad_enabled()
        self._outer = self._recorder.known()
        self._captures: dict[int, _Capture] = {}
        self._last = last_node(self._recorder.builder.graph)
        if is_transformed():
            self._origins.refuse(f"calls {name} under a torch.func transform", fix)

    def refuse(self, what: str) -> NoReturn:
        self._origins.refuse(f"{what} inside {self._name}", self._fix)

    def _is_outer(self, value: Any) -> bool:
        is_fake = type(value) is tracing.FakeTensor
        return is_fake and (id(value) in self._outer or id(value) in self._given)

    def lift(self, value: Any) -> Any:
        """What the function gets in the value's place."""
        if not self._is_outer(value):
            return value
        if id(value) not in self._captures:
            with tracing.no_function_modes():
                is_trained = self._has_gradients and value.requires_grad
                inner = value.detach().requires_grad_() if is_trained else value
                given = self._of_leaf(inner) if is_trained else value
            version = self._recorder.view(value).storage.version
            self._captures[id(value)] = _Capture(value, inner, given, self.node(value), version)
        return self._captures[id(value)].given

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is Tensor.to and self._is_outer(args[0]):  # `param_dtype` keeps it for later uses
            result = fn(*args, **(kwargs or {}))
            self._outer.add(id(result))
            return result
        with unwatched():
            args, kwargs = tracing.tree_map(self.lift, (args, kwargs or {}))
        return fn(*args, **kwargs)

    @contextlib.contextmanager
    def recording(self, *modes: Any) -> Iterator[None]:
        """`modes` go above this one."""
        recorder, owner = self._recorder, autograd.FUNCTION_BASE

        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:  # which no mode sees
            return super(owner, cls).apply(*map(self.lift, args), **kwargs)  # type: ignore[misc]

        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(owner, "apply", classmethod(apply)))
            stack.enter_context(patched(recorder, "refuse_inside", self.refuse))
            stack.enter_context(_own_saved_tensors())
            for mode in (self, *modes):
                stack.enter_context(mode)
            yield
        for each in self._captures.values():
            if recorder.view(each.outer).storage.version != each.version:
                self.refuse("writes to an outer tensor")

    def trained(self, operands: Sequence[fx.Node] | None = None) -> list[_Capture]:
        """The outer tensors that have gradients, of those that give one of the nodes."""
        found = [each for each in self._captures.values() if each.inner is not each.outer]
        return [each for each in found if operands is None or each.node in operands]

    def gradients(
        self, results: Sequence[Tensor], grads: Sequence[Tensor], leaves: Sequence[Tensor]
    ) -> list[Tensor]:
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        found: Any = [None] * len(leaves)
        if pairs:
            outputs, given = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, leaves, given, allow_unused=True)
        return [torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True)]

    def take_checks(self) -> list[fx.Node]:
        """Takes the ops with no result that were recorded, so that the step does not run them."""
        effects = self._recorder.effects
        own = [each for each in effects if each > self._last]
        effects[:] = [each for each in effects if each not in own]
        if any(each.target is expect for each in own):
            self.refuse("needs a size that depends on a tensor's values")
        if any(each.meta["val"] is not None for each in own):
            self.refuse("calls a collective")
        return own

    def _inner(self, roots: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> list[fx.Node]:
        stops, numbers = (
            {each.node for each in self._captures.values()},
            self._recorder.builder.numbers,
        )

        def is_outer(node: fx.Node) -> bool:
            if node in stops or node in inputs:
                return True
            if node in numbers:  # which are made once, wherever they are first needed
                return bool(node.all_input_nodes)
            return node.op == "placeholder" or node <= self._last

        return sorted(walk_back(*roots, stop=is_outer))

    def operands(self, roots: Sequence[fx.Node], inputs: Sequence[fx.Node] = ()) -> list[fx.Node]:
        """The outer nodes that these need besides `inputs`: first the tensors, then the sizes."""
        inner = self._inner(roots, inputs)
        if any(is_random(each.target, each.args, each.kwargs) for each in inner):
            self.refuse("draws random numbers")
        # In the order of their use, which is the same when a checkpoint records the call again.
        used = dict.fromkeys([*(arg for each in inner for arg in each.all_input_nodes), *roots])
        own = {*inner, *inputs}
        return sorted((node for node in used if node not in own), key=lambda n: not is_tensor(n))

    def graph(
        self, inputs: Sequence[fx.Node], results: Any, checks: Sequence[fx.Node] = ()
    ) -> fx.GraphModule:
        graph, roots = fx.Graph(), list(checks)
        fx.map_arg(results, roots.append)
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
        for node in self._inner(roots, inputs):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        graph.output(fx.map_arg(results, copies.__getitem__))
        with unwatched():
            return fx.GraphModule(torch.nn.Module(), graph)

    def values(self, nodes: Sequence[fx.Node]) -> tuple[list[Tensor], list[Any]]:
        """New tensors for those of the nodes that are tensors, and the values of the others."""
        with self._recorder.editing():
            tensors = [self._recorder.tensor(node) for node in nodes if is_tensor(node)]
        return tensors, [node.meta["val"] for node in nodes if not is_tensor(node)]

    def call(self, body: calls.Body, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        with self._recorder.editing():
            return self._recorder.call(body, tensors, numbers)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], Tensor)


def _own_saved_tensors() -> Any:
    """Activation checkpointing must not take the function's backward pass for the step's."""
    return torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each)


class Differentiable(torch.autograd.Function):
    """`forward()` gives results and what to save. `backward(saved, grads)` gives the gradients."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Any], backward: Any, *trained: Tensor) -> Any:
        results, saved = forward()
        ctx.save_for_backward(*saved)
        ctx.gradients = backward
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *ctx.gradients(ctx.saved_tensors, grads)
