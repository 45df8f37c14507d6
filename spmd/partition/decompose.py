"""Replaces a node with simpler ops, in the graph of global shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import TorchDispatchMode, fake_mode, schema, torch_decomposition
from spmd.partition.call import Call, origin
from spmd.partition.decompositions import DECOMPOSITIONS, OF_BLOCKS
from spmd.partition.emit import Emitter
from spmd.partition.extents import extent, shape_of
from spmd.partition.rules import builder_for

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
Decomposition = Callable[[dict[str, Any]], Any]  # from an op's arguments, by name, to its results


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
        if op.namespace != "aten" or schema(op).is_mutable or "strided" in op.__name__:
            raise _Unsuitable
        args, kwargs = fx.node.map_aggregate((args, kwargs or {}), self.node_of)  # type: ignore
        op = aten.reshape.default if op in _VIEWS else op
        node = self._emitter.call(op, args, result, **kwargs)
        if isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self.track(self._emitter.call(operator.getitem, (node, index), each), each)
        return self.track(node, result)


def decomposition(call: Call, has_blocks: bool) -> Decomposition | None:
    """The usual one, for an op that cannot run on its operands' shards as it is."""
    if getattr(call.op, "namespace", None) != "aten":
        return None
    ours = DECOMPOSITIONS.get(call.name) or (OF_BLOCKS.get(call.name) if has_blocks else None)
    if ours is not None:
        return lambda arguments: ours(call.op, arguments)
    theirs = None if builder_for(call.op) or call.is_random else torch_decomposition(call.op)
    if theirs is None:
        return None
    positional = list(call.arguments)[: len(call.node.args)]
    return lambda a: theirs(*(a[n] for n in positional), **{n: a[n] for n in call.node.kwargs})


def decompose(call: Call, emitter: Emitter, function: Decomposition | None) -> list[fx.Node] | None:
    """Returns the nodes that took the place of `call.node`, or None if it stays."""
    node, graph = call.node, call.node.graph
    ancestry = node.meta.get("decomposed_from", ())
    if function is None or ancestry.count(call.op) > 1:
        return None
    start = node.prev
    emitter.origin = origin(node)
    try:
        with graph.inserting_before(node):
            results = _record(call, function, _Recorder(emitter))
    except Exception:
        # Torch's decompositions promise nothing about the ops or the sizes that they can take.
        results = None
    if results is not None:
        _replace(node, results)
        stop = node.next
        graph.erase_node(node)
    else:
        stop = node
    made = []
    each = stop.prev
    while each is not start:
        each, last = each.prev, each
        # A size may be unused now, but the emitter remembers it.
        if last.users or isinstance(last.meta["val"], torch.SymInt):
            last.meta["decomposed_from"] = (*ancestry, call.op)
            made.append(last)
        else:
            graph.erase_node(last)
    return None if results is None else made[::-1]


def _record(call: Call, function: Callable[..., Any], recorder: _Recorder) -> list[Any]:
    def stand_in(node: fx.Node) -> Any:
        value = node.meta["val"]
        return recorder.track(node, value.detach() if isinstance(value, torch.Tensor) else value)

    recorder.like = next(value for value in call.inputs if value is not None)
    with fake_mode(recorder.like), torch.no_grad():
        arguments = fx.map_arg(call.arguments, stand_in)
        with recorder, torch.autocast(recorder.like.device.type, enabled=False):
            results = function(arguments)
            results = results if isinstance(results, list | tuple) else [results]
            nodes = []
            for result, expected in zip(results, call.outputs, strict=True):
                if expected is not None and shape_of(result) != shape_of(expected):
                    raise _Unsuitable
                nodes.append(
                    None if expected is None else recorder.node_of(result.to(expected.dtype))
                )
            return nodes


def _replace(node: fx.Node, results: list[Any]) -> None:
    if isinstance(node.meta["val"], torch.Tensor):
        node.replace_all_uses_with(results[0])
        return
    for item in list(node.users):
        result = results[item.args[1]]  # type: ignore[index]
        for user in list(item.users):
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs),
                lambda arg: result if arg is item else arg,  # noqa: B023
            )
        node.graph.erase_node(item)
