"""Records the compute between a step's calls as device graphs, such as CUDA's, and replays them.

Collectives, the commit and the update stay outside. So a graph is one rank's own affair: NCCL
would have all ranks capture and replay together, though they may be running different programs.
"""

from __future__ import annotations

import itertools
import operator
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch.ops import given_arguments, is_kernel, is_view
from spmd._torch.tensors import tensor_at
from spmd._torch.tracing import graph_module
from spmd.backends.target import DeviceGraph, Target
from spmd.ir.collectives import communicates
from spmd.ir.graphs import extract
from spmd.ir.nodes import packet, tensors_in, transfer_of

_MOST_RECORDINGS = 8


def _ops(node: fx.Node) -> list[fx.Node]:
    """The lowered graph's nodes that this one runs."""
    return node.meta.get("stands_for", [node])  # type: ignore[no-any-return]


def _is_alias(node: fx.Node) -> bool:
    """Whether it picks a result of another node, or views one."""
    op, *others = _ops(node)
    views = not others and (is_view(op.target) or op.target is operator.getitem)
    return node.target is operator.getitem or (views and len(node.all_input_nodes) == 1)


def _can_record(op: fx.Node, device: torch.device) -> bool:
    # Attention's dropout keeps its seed on the host or the device, as it is recorded or not.
    is_plain = is_kernel(op.target) and not given_arguments(op).get("dropout_p")
    if not is_plain and op.target is not operator.getitem:
        return False
    values = [each.meta.get("val") for each in (op, *op.all_input_nodes)]
    return not op.meta.get("eager") and all(each.device == device for each in tensors_in(values))


def _stays_put(node: fx.Node) -> bool:
    """Whether a value from outside the graphs has the same address in each call."""
    role = ir.role_of(node)
    is_state = role is not None and role.is_state and role is not ir.Role.GRADIENT
    return is_state or "lives_in" in _ops(node)[0].meta


def _hold(*values: Any) -> None:
    """Keeps them alive until here."""


def _span(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _unowned(value: Any) -> Any:
    """The same memory. Its owner may be freed, so that a later graph can use the memory again."""
    if not isinstance(value, Tensor) or not value.numel():
        return value
    numel = value.untyped_storage().nbytes() // value.itemsize
    flat = tensor_at(_address(value), numel, value.dtype, value.device)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


class _Region:
    """Consecutive nodes that make one graph. Inputs that are not `fixed` are copied into it."""

    def __init__(self, gm: fx.GraphModule, fixed: list[bool], owner: Replay) -> None:
        self._gm, self._is_fixed = gm, fixed
        self._owner: Any = weakref.proxy(owner)
        self.graph: DeviceGraph | None = None

    def run(self, *args: Any) -> Sequence[Any]:
        owner = self._owner
        if owner.is_on and self.graph is None:
            try:
                # A recording would not recover from a sync, so a trial run looks for one.
                with owner.target.fork_rng(), owner.target.syncs_refused():
                    self._gm.forward(*args)
                return self._record(args)
            except Exception as error:  # it has changed nothing
                owner.give_up(str(error).partition("\n")[0])
        elif owner.is_on:
            if [args[i].data_ptr() for i in self._fixed] == self._addresses:
                return self._replay(args, self._results)
            owner.is_on = False  # a later graph would write over what this call still needs
        return self._gm.forward(*args)  # type: ignore[no-any-return]

    def _replay(self, args: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        assert self.graph is not None
        for index, room in self._rooms.items():
            room.copy_(_span(args[index]))
        self.graph.replay()
        return results

    def _record(self, args: Sequence[Any]) -> Sequence[Any]:
        owner, inputs = self._owner, list(args)
        device = owner.target.device
        given = [
            i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.device == device
        ]
        self._fixed = [i for i in given if self._is_fixed[i]]
        self._addresses = [args[i].data_ptr() for i in self._fixed]
        rooms: dict[int, Tensor] = {}

        def allocate() -> list[Any]:
            for i in set(given) - set(self._fixed):
                rooms[i] = torch.empty_like(_span(args[i]))
                inputs[i] = rooms[i].as_strided(args[i].shape, args[i].stride())
            return inputs

        beside = next(iter(owner.graphs), None)
        self.graph, results = owner.target.record(self._gm.forward, allocate, beside)
        owner.graphs.add(self.graph)
        self._rooms = {i: _unowned(room) for i, room in rooms.items()}
        made = [each for each in results if isinstance(each, Tensor) and each.device == device]
        owner.memory |= set(map(_address, made)) - {_address(args[i]) for i in self._fixed}
        self._results = [_unowned(r) if any(r is m for m in made) else r for r in results]
        return self._replay(args, results)


class Replay:
    """Stands in for a back end's graph. `graphs` has those of the step, which share their memory.

    The first call runs as it is, so that kernels are loaded and tuned. The second records.
    """

    def __init__(
        self, gm: fx.GraphModule, target: Target, graphs: weakref.WeakSet[DeviceGraph]
    ) -> None:
        self.target, self.graphs = target, graphs
        self.memory: set[int] = set()  # the storages that the next replay writes over
        self.is_on = self._is_warm = self._is_whole = False
        self._recordings = 0
        self._regions: list[_Region] = []
        self._run = self._rebuilt(gm)

    def give_up(self, reason: str) -> None:
        if self._recordings <= _MOST_RECORDINGS:
            warn_of_no_graphs(reason)
        self.is_on, self._recordings = False, _MOST_RECORDINGS + 1

    def __call__(self, *args: Any) -> Sequence[Any]:
        if not self._is_whole:  # graphs hold only together, in the order in which they were made
            self.memory = set()
            for region in self._regions:
                region.graph = None
            if self._recordings == _MOST_RECORDINGS:
                self.give_up("its tensors keep moving")
            self._recordings += self._is_warm
        self.is_on = self._is_warm and self._recordings <= _MOST_RECORDINGS
        was_whole, self._is_whole = self._is_whole, False
        try:
            results = self._run(*args)
        except BaseException:
            self._is_whole = was_whole and self.is_on
            raise
        self._is_warm, self._is_whole = True, self.is_on
        ours = {id(r): r for r in results if isinstance(r, Tensor) and _address(r) in self.memory}
        copies = {key: result.clone() for key, result in ours.items()}
        return [copies.get(id(result), result) for result in results]

    def _rebuilt(self, gm: fx.GraphModule) -> Any:
        graph = fx.Graph()
        new: dict[fx.Node, fx.Node] = {}
        fixed: set[fx.Node] = set()
        nodes, recorded = _in_order(gm.graph, self.target.device)
        holds = _holds(nodes)
        for is_recorded, group in itertools.groupby(nodes, recorded.__contains__):
            run = list(group)
            ops = (op for node in run if not _is_alias(node) for op in _ops(node))
            if is_recorded and any(packet(op) is not torch.ops.aten.empty for op in ops):
                members = set(run)
                leaving = [node for node in run if not members.issuperset(node.users)]
                inner, inputs, outputs = extract(run, [], leaving)
                region = _Region(graph_module(inner), [each in fixed for each in inputs], self)
                self._regions.append(region)
                call = graph.call_function(region.run, tuple(new[each] for each in inputs))
                for index, node in enumerate(outputs):
                    new[node] = graph.call_function(operator.getitem, (call, index))
                fixed.update(outputs)
                continue
            for node in run:
                new[node] = graph.node_copy(node, new.__getitem__)
                is_view_of_fixed = _is_alias(node) and fixed.issuperset(node.all_input_nodes)
                fixed.update([node] if is_view_of_fixed or _stays_put(node) else [])
                if held := holds.get(node):
                    graph.call_function(_hold, tuple(new[each] for each in held))
        return graph_module(graph, gm).forward


def _in_order(graph: fx.Graph, device: torch.device) -> tuple[list[fx.Node], set[fx.Node]]:
    """The nodes in the order to run them, and those to record.

    An alias goes with its source, so that no tuple passes between regions, and no view of a copy.
    Only views of what stays put can be taken inside a graph.
    """
    groups: dict[fx.Node, list[fx.Node]] = {}
    leaders: dict[fx.Node, fx.Node] = {}
    recorded: set[fx.Node] = set()
    is_committed = False
    for node in graph.nodes:
        is_committed |= any("commit" in op.meta for op in _ops(node))
        source = node.all_input_nodes[0] if _is_alias(node) else None
        if source is not None and (
            node.target is operator.getitem or not (source in recorded or _stays_put(source))
        ):
            leaders[node] = leaders[source]
            recorded.update([node] if source in recorded else [])
        else:
            leaders[node] = node
            if not is_committed and all(_can_record(op, device) for op in _ops(node)):
                recorded.add(node)
        groups.setdefault(leaders[node], []).append(node)
    nodes = [node for group in groups.values() for node in group]
    return sorted(nodes, key=lambda node: node.op != "placeholder"), recorded


def _holds(nodes: list[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """For each wait, what its start took. Another stream may read that until then.

    If it were freed sooner while recording, a later graph could take its memory for good.
    """
    ends = {transfer_of(_ops(node)[0]): node for node in nodes}
    holds: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        if (transfer := transfer_of(_ops(node)[0])) is not None:
            holds.setdefault(ends[transfer], []).extend(node.all_input_nodes)
        elif communicates(_ops(node)[0]):
            for wait in filter(lambda user: communicates(_ops(user)[0]), node.users):
                holds.setdefault(wait, []).extend(node.all_input_nodes)
    return holds


def warn_of_no_graphs(reason: str) -> None:
    warnings.warn(f"A program runs without CUDA graphs: {reason}.", stacklevel=2)
