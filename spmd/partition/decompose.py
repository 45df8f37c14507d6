"""Replaces a node with simpler ops, in the graph of global shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import UNSAFE_VIEW, TorchDispatchMode, schema
from spmd._torch.shapes import fake_mode, keeping_symbols
from spmd.ir.attention import attention, attention_backward
from spmd.ir.calls import body_of
from spmd.ir.extents import extent, shape_of
from spmd.ir.rewriting import nodes_between, replace_results
from spmd.partition.call import Call, origin
from spmd.partition.emit import Emitter

aten = torch.ops.aten
_OURS = attention, attention_backward
_VIEWS = (aten.view.default, UNSAFE_VIEW)


class _Unsuitable(Exception):
    pass


class _Recorder(TorchDispatchMode):
    """Adds a node for each op that runs."""

    def __init__(self, emitter: Emitter) -> None:
        super().__init__()
        self._emitter = emitter
        self._nodes: dict[int, tuple[fx.Node, torch.Tensor]] = {}
        self.like: Any = None

    def track(self, node: fx.Node, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node, value  # the tensor is kept so that its id stays its own
        return value

    def input(self, node: fx.Node) -> Any:
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor):
            return value
        self.like = value if self.like is None else self.like
        return self.track(node, value.detach())  # a new object, since equal `val`s are shared

    def node_of(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self._emitter.argument(extent(value), self.like)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise _Unsuitable
        return self._nodes[id(value)][0] if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor | list | tuple):
            return result
        if not (op.namespace == "aten" or op in _OURS):
            raise _Unsuitable
        if schema(op).is_mutable or "strided" in op.__name__:
            raise _Unsuitable
        args, kwargs = fx.node.map_aggregate((args, kwargs or {}), self.node_of)  # type: ignore
        op = aten.reshape.default if op in _VIEWS else op
        node = self._emitter.call(op, args, result, **kwargs)
        if isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self.track(self._emitter.call(operator.getitem, (node, index), each), each)
        return self.track(node, result)


def record(emitter: Emitter, function: Callable[[Any], Sequence[Any]], arguments: Any) -> list[Any]:
    """Calls `function` with fake values for the nodes in `arguments`, and emits the ops that it
    runs. Returns a node for each of its results."""
    recorder = _Recorder(emitter)
    values = fx.map_arg(arguments, recorder.input)
    like = recorder.like
    with (
        fake_mode(like),
        keeping_symbols(like),
        torch.no_grad(),
        torch.autocast(like.device.type, enabled=False),
        recorder,
    ):
        return [recorder.node_of(each) for each in function(values)]


def original_op(node: fx.Node) -> Any:
    """The op that the user's step called, before any decomposition."""
    body = body_of(node)
    return (*node.meta.get("decomposed_from", ()), body.name if body else node.target)[0]


def decompose(call: Call, emitter: Emitter, function: Callable[[Any], Any]) -> list[fx.Node] | None:
    """`function` takes the op's arguments by name, and its results are cast to the op's dtypes.

    Returns the nodes that took the place of `call.node`, or None if it stays.
    """

    def checked(arguments: dict[str, Any]) -> list[Any]:
        results = function(arguments)
        results = results if isinstance(results, list | tuple) else [results]
        pairs = list(zip(results, call.outputs, strict=True))
        if any(old is not None and shape_of(new) != shape_of(old) for new, old in pairs):
            raise _Unsuitable
        return [None if old is None else new.to(old.dtype) for new, old in pairs]

    node, graph = call.node, call.node.graph
    ancestry = node.meta.get("decomposed_from", ())
    if ancestry.count(call.op) > 1:
        return None
    start = node.prev
    emitter.origin = origin(node)
    try:
        with graph.inserting_before(node):
            results = record(emitter, checked, call.arguments)
    except Exception:
        # Torch's decompositions promise nothing about the ops or the sizes that they can take.
        results = None
    added = nodes_between(start, node)
    if results is not None:
        replace_results(node, results)
    made = []
    for each in added:
        # A size may be unused now, but the emitter remembers it.
        if each.users or isinstance(each.meta["val"], torch.SymInt):
            each.meta["decomposed_from"] = (*ancestry, call.op)
            made.append(each)
        else:
            graph.erase_node(each)
    return None if results is None else made[::-1]
