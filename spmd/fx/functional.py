"""Traces a module to a functional graph of core ATen ops, in which leaves stay whole.

torch's functionalization and `make_fx` record the ops. A leaf runs outside both, on plain fake
tensors, and its node is added by hand.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from spmd import ir
from spmd._torch import functional as private
from spmd._torch import tracing
from spmd._torch.functional import current_value, pytree
from spmd._torch.tensors import is_alias_of, version
from spmd.capture.origins import OURS, TORCH, describe_line
from spmd.capture.python.patches import patched, wrapped
from spmd.errors import TraceError

aten = torch.ops.aten
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)


def decompose_and_functionalize(
    module: nn.Module,
    decomposition_table: Mapping[Any, Callable[..., Any]] | None = None,
    leaf_function_targets: Iterable[Callable[..., Any]] | None = None,
) -> Callable[..., fx.Graph]:
    """A function from example inputs to the module's graph, for `fx.GraphModule(module, graph)`.

    The graph has core ATen ops, or those that `decomposition_table` leaves, and no write but a
    last `copy_` into each input or buffer that the module changes. Modules of `torch.nn` that are
    no containers stay single nodes, as do `leaf_function_targets`: by default attention and
    cross-entropy. Each node's `meta["traced_from"]` has the `module` and `source` it came from.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, not {type(module).__name__}.")
    if decomposition_table is None:
        table = dict(private.core_aten_decompositions())
        table.pop(aten.detach.default, None)  # or gradients would flow where the module stops them
    elif hasattr(decomposition_table, "items"):
        table = dict(decomposition_table.items())
    else:
        raise TypeError(
            f"`decomposition_table` must map ops to functions, not be {decomposition_table!r}."
        )
    targets: Any = leaf_function_targets
    if targets is None:
        targets = [F.scaled_dot_product_attention, F.cross_entropy]
    targets = list(targets) if isinstance(targets, Iterable) else [None]
    if not all(map(callable, targets)):
        raise TypeError(
            f"`leaf_function_targets` must be a list of functions, not {leaf_function_targets!r}."
        )

    def trace(*args: Any, **kwargs: Any) -> fx.Graph:
        inlined: set[int] = set()
        while True:
            tracer = _Tracer(module, targets, inlined)
            try:
                private.trace_into(tracer.graph, table, tracer.run, args, kwargs)
            except tracing.VALUE_DEPENDENT_ERRORS as error:
                line = _user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
                raise TraceError(
                    f"{type(module).__name__} branches on a tensor's value, which a graph cannot "
                    f"follow.\n  {line}\n  Use torch.where."
                ) from error
            if not tracer.stale:
                return tracer.graph
            inlined |= tracer.stale

    return trace


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor)]


def _user_line(frames: Iterable[tuple[Any, int]]) -> str:
    """The first of the frames that is neither torch's nor spmd's."""
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith((OURS, TORCH)):
            return describe_line(frame.f_code, line)
    return ""


def _state(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, buffers and plain tensor attributes, by their paths."""
    for path, module in root.named_modules():
        named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, value in (*named, *vars(module).items()):
            if isinstance(value, Tensor):
                yield f"{path}.{name}".lstrip("."), value


class _Tracer(TorchFunctionMode):
    """One attempt at a graph. Leaf calls are numbered, and those in `inlined` are traced through.

    A leaf's node reads state as it was at the start, and its result aliases nothing. Where a write
    makes that wrong, the call ends up in `stale`, and the next attempt inlines it.
    """

    def __init__(self, root: nn.Module, targets: list[Any], inlined: set[int]) -> None:
        super().__init__()
        self.graph = fx.Graph(root if isinstance(root, fx.GraphModule) else None)
        self.stale: set[int] = set()
        self._root, self._targets, self._inlined = root, targets, inlined
        self._paths = {module: path for path, module in root.named_modules()}
        self._stack = [""]
        self._in_leaf = False
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = tracing.autocast_state()
        self._inputs: dict[Tensor, tuple[Tensor, Tensor]] = {}  # each with its real and first value
        # For each leaf call, the values that must stay.
        self._relied_on: list[dict[Tensor, Tensor]] = []

    def run(self, args: Any, kwargs: dict[str, Any]) -> None:
        with wrapped(self.graph, "create_node", self._create_node):
            args, kwargs = self._placeholders(args, kwargs)
            paths: dict[Tensor, str] = {}
            for path, tensor in _state(self._root):
                paths.setdefault(tensor, path)
            state = {t: self._input(t, self.graph.create_node("get_attr", paths[t])) for t in paths}
            with (
                private.swapped_tensors(self._root, state),
                wrapped(nn.Module, "__call__", self._call_module),
                # Libraries then skip the reads of values that only save work.
                patched(torch.compiler, "is_compiling", lambda: True),
                self._patched_leaf_functions(),
                self,
            ):
                result = self._root(*args, **kwargs)
                held = dict(_state(self._root))
            for tensor, path in paths.items():
                if held.get(path) is not state[tensor]:
                    raise TraceError(
                        f"{type(self._root).__name__} puts another tensor in the place of {path}, "
                        "which a graph cannot do.\n  Change it in place, with copy_ or +=."
                    )
            for number, values in enumerate(self._relied_on):
                if any(current_value(tensor) is not value for tensor, value in values.items()):
                    self.stale.add(number)
            self._output(result)

    def _create_node(self, create: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node, line = create(*args, **kwargs), _user_line(traceback.walk_stack(sys._getframe()))
        node.meta["traced_from"] = ir.Origin("forward", self._stack[-1], line)
        return node

    def _placeholders(self, args: Any, kwargs: dict[str, Any]) -> Any:
        formals = inspect.signature(self._root.forward).parameters.values()
        names = [each.name for each in formals if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names += [f"arg{i}" for i in range(len(names), len(args))]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        nodes = {name: self.graph.placeholder(name) for name in given}
        given = {name: _unpack(nodes[name], given[name], self._input) for name in given}
        return [given[name] for name in names[: len(args)]], {name: given[name] for name in kwargs}

    def _input(self, real: Tensor, node: fx.Node) -> Tensor:
        tensor = private.functional_tensor(real, node)
        self._inputs[tensor] = real, current_value(tensor)
        return tensor

    def _output(self, result: Any) -> None:
        """Adds a `copy_` for each changed input and the output node, and drops dead code."""
        graph, (leaves, spec) = self.graph, pytree.tree_flatten(result)
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *_PLAIN)):
                raise TraceError(
                    f"{type(self._root).__name__} returns a {type(leaf).__name__}, which a graph "
                    "cannot build.\n  Return tensors in tuples, lists or dicts."
                )
        flat = tuple(map(private.node_of, leaves))
        written = [
            (real, private.node_of(first), private.node_of(tensor))
            for tensor, (real, first) in self._inputs.items()
            if current_value(tensor) is not first
        ]
        for real, *nodes in written:
            if isinstance(real, nn.Parameter):
                nodes = [graph.call_function(aten.detach.default, (node,)) for node in nodes]
            graph.call_function(aten.copy_.default, tuple(nodes))

        def pack(*leaves: Any) -> Any:
            return pytree.tree_unflatten(leaves, spec)

        graph.output(pack(*flat) if _is_plain(result) else graph.call_function(pack, flat))
        for node in reversed(graph.nodes):
            if node.target is aten.lift_fresh_copy.default:
                node.target = aten.clone.default
            is_aten = getattr(node.target, "namespace", None) == "aten" and not node.is_impure()
            is_read = node.op == "get_attr" or node.target is operator.getitem
            if not node.users and (is_aten or is_read):
                graph.erase_node(node)

    @contextlib.contextmanager
    def _patched_leaf_functions(self) -> Iterator[None]:
        """Catches leaf functions that are not torch's, by the names that modules call them."""
        functions = filter(inspect.isfunction, self._targets)
        ours = [f for f in functions if f.__module__.partition(".")[0] != "torch"]
        scopes = [getattr(type(module).forward, "__globals__", {}) for module in self._paths]
        with contextlib.ExitStack() as undo:
            for scope in (*scopes, *(f.__globals__ for f in ours)) if ours else ():
                for name, value in scope.items():
                    if any(value is f for f in ours):
                        undo.callback(scope.__setitem__, name, value)
                        scope[name] = functools.partial(self._call_leaf, value, value)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(func is target for target in self._targets):
            return self._call_leaf(func, func, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, Tensor) and not any(result is arg for arg in args)
        return self._detached_if_no_grad(result) if is_new else result

    def _detached_if_no_grad(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if self._has_gradients and not torch.is_grad_enabled() else tensor

    def _call_module(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_leaf = type(module).__module__.startswith(("torch.nn.", "torch.ao.nn."))
        self._stack.append(self._paths.get(module, self._stack[-1]))
        try:
            if is_leaf and self._paths.get(module) and not isinstance(module, _CONTAINERS):
                return self._call_leaf(module, functools.partial(call, module), *args, **kwargs)
            return call(module, *args, **kwargs)
        finally:
            self._stack.pop()

    def _call_leaf(self, leaf: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A leaf's node could not carry an autocast region that the module opened.
        if self._in_leaf or tracing.autocast_state() != self._autocast:
            return call(*args, **kwargs)
        is_inlined = len(self._relied_on) in self._inlined
        self._relied_on.append({})
        with patched(self, "_in_leaf", True):
            if is_inlined:
                return call(*args, **kwargs)
            with tracing.no_function_modes():
                return self._add_leaf(leaf, call, (args, kwargs))

    def _add_leaf(self, leaf: Any, call: Any, arguments: Any) -> Any:
        """Runs the leaf unrecorded, to see what it returns, writes and aliases."""
        is_module, relied_on = leaf in self._paths, self._relied_on[-1]
        owner = leaf if is_module else nn.Module()
        state = {t: self._inputs[t] for _, t in _state(owner) if t in self._inputs}
        relied_on.update({tensor: first for tensor, (_, first) in state.items()})
        values = {tensor: current_value(tensor) for tensor in _tensors(arguments)}
        with private.untraced() as to_fake:
            fakes = {tensor: to_fake(value).data for tensor, value in values.items()}
            versions = {tensor: version(fake) for tensor, fake in fakes.items()}
            own = {tensor: to_fake(real) for tensor, (real, _) in state.items()}
            args, kwargs = pytree.tree_map_only(Tensor, fakes.get, arguments)
            with private.swapped_tensors(owner, own):
                result = call(*args, **kwargs)
        # A leaf that works in place gets a copy, which is then stored in its argument.
        copies = {t: t.clone() for t, fake in fakes.items() if version(fake) != versions[t]}
        nodes = pytree.tree_map_only(Tensor, lambda t: private.node_of(copies.get(t, t)), arguments)
        op, target = ("call_module", self._paths[leaf]) if is_module else ("call_function", leaf)
        node = self.graph.create_node(op, target, *nodes)
        node.meta["val"] = result
        written = {fakes[t]: t.copy_(self._detached_if_no_grad(copy)) for t, copy in copies.items()}

        def add_result(fake: Tensor, part: fx.Node) -> Tensor:
            if fake in written:
                return written[fake]
            tensor = self._detached_if_no_grad(private.functional_tensor(fake, part))
            if bases := [t for t in fakes if is_alias_of(fakes[t], fake)]:
                relied_on.update({each: current_value(each) for each in (tensor, *bases)})
            return tensor

        return _unpack(node, result, add_result)


def _unpack(node: fx.Node, tree: Any, convert: Callable[[Tensor, fx.Node], Tensor]) -> Any:
    """Converts each tensor in `tree`, the value of `node`, given a node that picks it out."""

    def pick(path: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return convert(value, pytree.key_get(fx.Proxy(node), path).node)

    return pytree.tree_map_with_path(pick, tree)


def _is_plain(tree: Any) -> bool:
    """Whether a node's arguments can hold it as it is."""
    if type(tree) in (tuple, list, dict):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, (Tensor, *_PLAIN))
