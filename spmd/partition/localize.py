"""Writes this rank's graph from the plan, with a `reshard` wherever placements do not meet."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import CAST
from spmd.errors import PartitionError
from spmd.ir.attention import attention, attention_backward
from spmd.ir.extents import extent, shape_of, total
from spmd.partition.call import origin, user_line
from spmd.partition.context.attention import is_fetched_again
from spmd.partition.context.choose import token_arguments
from spmd.partition.emit import Emitter
from spmd.partition.local_ops import changes_on_shards, local_arguments, local_lookup
from spmd.partition.placement import (
    ATTENTION,
    AVERAGE,
    BATCH,
    REPLICATE,
    SEQUENCE,
    STATIONARY,
    VARYING,
    Partial,
    Placements,
    Shard,
    Unsharded,
    consistent,
    is_shard,
    local_shape,
    needs_collective,
    shards,
    with_placement,
)
from spmd.partition.plan import ShardedCall, ShardingPlan, is_item, producer
from spmd.partition.reshard import Reshard, reshard
from spmd.partition.rng import SharedDropout
from spmd.partition.rules import takes_shape_only

aten = torch.ops.aten


def localize(plan: ShardingPlan) -> fx.Graph:
    localizer = _Localizer(plan)
    for node in plan.graph.nodes:
        localizer.visit(node)
    for node in reversed(localizer.graph.nodes):
        node.meta.pop("decomposed_from", None)
        if not node.users and node.op != "placeholder" and node not in localizer.effects:
            localizer.graph.erase_node(node)
    return localizer.graph


class _Localizer:
    def __init__(self, plan: ShardingPlan) -> None:
        self.graph = fx.Graph()
        self.effects: set[fx.Node] = set()  # what the step runs although nothing uses it
        self._plan, self._axes = plan, plan.io.axes
        self._emitter = Emitter(self.graph)
        self._dropout = SharedDropout(self._emitter)
        self._made: dict[fx.Node, fx.Node] = {}
        self._versions: dict[fx.Node, dict[Placements, fx.Node]] = {}  # so that none is made twice
        self._values: dict[tuple[int, Placements], torch.Tensor] = {}  # by the global `val`'s id
        self._written = {n.args[0]: n.args[1] for n in plan.graph.nodes if ir.is_write(n)}
        self._new_parameters = {new for old, new in self._written.items() if _is_parameter(old)}

    def visit(self, node: fx.Node) -> None:
        self._emitter.origin = origin(node)
        node.meta.pop("sharding", None)  # along other axes, if a pipeline splits it again
        call = self._plan.calls.get(node)
        if call is None:
            local = self._copy(node)
        elif node.op == "output":
            return self._output(call)
        elif ir.is_write(node):
            local = self._write(call)
        elif ir.is_marker(node):
            local = self._marker(call)
        else:
            local = self._op(call)
            if not node.users and isinstance(local, fx.Node) and "decomposed_from" not in node.meta:
                self.effects.add(local)
        if isinstance(node.meta.get("val"), torch.Tensor):
            local = self._same_on_replicas(node, local)
            self._versions[node] = {self._plan.produced(node): local}
            local.meta.setdefault("sharding", self._plan.produced(node))
        elif isinstance(local, fx.Node):
            self._emitter.size_nodes.learn(local)
        self._made[node] = local

    def _local_value(self, value: Any, placements: Placements) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if (local := self._values.get((id(value), placements))) is None:
            shape = local_shape(shape_of(value), placements, self._axes)
            local = self._emitter.fake(value, shape) if shards(placements) else value
            self._values[id(value), placements] = local
        return local

    def _copy(self, node: fx.Node) -> fx.Node:
        local = self.graph.node_copy(node, self._made.__getitem__)
        if is_item(node):
            local.meta["val"] = local.args[0].meta["val"][node.args[1]]  # type: ignore[union-attr]
        elif node.op == "placeholder":
            local.meta.pop("rows", None)  # they describe the joined batch
            local.meta["val"] = self._local_value(node.meta.get("val"), self._plan.produced(node))
        return local

    def _get(self, value: Any, wanted: Placements) -> Any:
        """The local node for an operand, placed as wanted."""
        if value not in self._versions:
            return self._made[value] if isinstance(value, fx.Node) else value
        versions = self._versions[value]
        if (local := versions.get(wanted)) is not None:
            return local
        if (own := self._own_range(value, wanted)) is not None:
            versions[wanted] = own
        else:
            source = min(versions, key=lambda has: _distance(has, wanted))
            for axis, shard in shards(source):
                if shard.kind not in (STATIONARY, SEQUENCE) or wanted[axis] == shard:
                    continue
                whole, shape = with_placement(source, axis, REPLICATE), shape_of(value.meta["val"])
                if is_shard(wanted[axis]) and consistent(shape, whole, self._axes):
                    self._get(value, source := whole)  # so that other ops share the gather
            if between := self._before_exchange(value, source, wanted):
                self._get(value, source := between)
            purpose = self._purpose(value, source, wanted)
            versions[wanted] = self._reshard(value, versions[source], source, wanted, purpose)
        return versions[wanted]

    def _before_exchange(
        self, value: fx.Node, source: Placements, wanted: Placements
    ) -> Placements | None:
        """A stop on the way, so that the context axis changes its shard while no other does."""
        axis = self._plan.io.context_axis
        if axis is None or not (is_shard(source[axis]) and is_shard(wanted[axis])):
            return None
        is_first = is_shard(source[axis], ATTENTION)  # it lies within the other axes' shards
        others, own = (source, wanted) if is_first else (wanted, source)
        between = with_placement(others, axis, own[axis])
        is_new, shape = between not in (source, wanted), shape_of(value.meta["val"])
        return between if is_new and consistent(shape, between, self._axes) else None

    def _keep_only_tokens(self, call: ShardedCall, axis: int) -> None:
        """Forgets what the forward pass gathered for attention, so that it is freed there."""
        for i in call.read:
            if is_fetched_again(call, i, call.wanted[i][axis]):
                versions = self._versions[call.operands[i]]
                own = {has: node for has, node in versions.items() if is_shard(has[axis], BATCH)}
                self._versions[call.operands[i]] = own or versions

    def _own_range(self, value: fx.Node, wanted: Placements) -> fx.Node | None:
        """This rank's piece of an `arange` over integers, made without the rest."""
        call, cuts = self._plan.calls.get(value), shards(wanted)
        if call is None or call.name != "arange" or len(cuts) != 1:
            return None
        (axis, shard), val = cuts[0], value.meta["val"]
        start, stride = call.arguments.get("start", 0), call.arguments.get("step", 1)
        is_plain = shard.blocks == 1 and not any(isinstance(each, Partial) for each in wanted)
        if not is_plain or val.is_floating_point() or {type(start), type(stride)} != {int}:
            return None
        rank = self._axes[axis].rank
        ends = [total([start, total(shard.sizes[:n]) * stride]) for n in (rank, rank + 1)]
        return self._emitter.factory(
            aten.arange.start_step, (*ends, stride), val, (shard.sizes[rank],)
        )

    def _purpose(self, value: fx.Node, source: Placements, target: Placements) -> str:
        """What a reshard of the value moves, which tells later passes how to schedule it."""
        moved = [
            has for has, wants in zip(source, target, strict=True) if needs_collective(has, wants)
        ]
        if not all(isinstance(has, Shard) and has.kind is not BATCH for has in moved):
            return "activation"
        written = (
            u.all_input_nodes[0] for u in value.users if ir.is_write(u) and u.args[1] is value
        )
        if value in self._new_parameters and target in map(self._plan.produced, written):
            return "update"
        is_parameter = (
            each in self._new_parameters or _is_parameter(each) for each in _casts(value)
        )
        return "parameter" if any(is_parameter) else "activation"

    def _reshard(
        self,
        value: fx.Node,
        local: fx.Node,
        source: Placements,
        target: Placements,
        purpose: str,
        from_first: tuple[int, ...] = (),
        owner: str | None = None,
    ) -> fx.Node:
        pairs = zip(source, target, strict=True)
        if not from_first and all(
            a == b or (isinstance(a, Unsharded) and isinstance(b, Unsharded)) for a, b in pairs
        ):
            return local
        val = value.meta["val"]
        node = self._emitter.call(reshard, (local,), self._local_value(val, target))
        if purpose in ("parameter", "buffer") and (state := _casts(value)[-1].meta.get("input")):
            owner = state.name
        node.meta["reshard"] = Reshard(shape_of(val), source, target, purpose, from_first, owner)
        return node

    def _same_on_replicas(self, node: fx.Node, local: fx.Node) -> fx.Node:
        """Ranks draw different numbers, so replicas take the first rank's."""
        source, output = producer(node)
        call = self._plan.calls.get(source)
        if call is not None and call.op in (attention, attention_backward) and call["dropout_p"]:
            # A kernel's seed may be on the host. It stays, and the first rank's gradients move.
            if call.op is attention and output > 0:
                return local
        elif call is None or not call.is_random:
            return local
        placements = self._plan.produced(node)
        replicas = tuple(
            i
            for i, axis in enumerate(self._axes)
            if axis.size > 1 and all(each[i] is REPLICATE for each in call.produced)
        )
        if replicas == (self._plan.io.tensor_axis,) and local.target is aten.bernoulli.p:
            return self._dropout.instead_of(local, self._axes[replicas[0]].group)
        return self._reshard(node, local, placements, placements, "activation", replicas)

    def _marker(self, call: ShardedCall) -> fx.Node:
        """`read_grad` reduces a gradient, and `sync_buffer` takes the first rank's buffer."""
        value, source, target = call.operands[0], call.wanted[0], call.produced[0]
        local = self._get(value, source)
        merged = [i for i, p in enumerate(source) if p is VARYING and target[i] is not VARYING]
        if call.op is ir.sync_buffer:
            return self._reshard(value, local, source, target, "buffer", tuple(merged))
        source = tuple(AVERAGE if i in merged else p for i, p in enumerate(source))
        owner = call.node.meta.get("owner")
        return self._reshard(value, local, source, target, "gradient", owner=owner)

    def _final(self, value: Any, wanted: Placements, is_state: bool) -> Any:
        """The node to write or return. A marker was a copy, which this must remain."""
        local = self._get(value, wanted)
        if not isinstance(local, fx.Node) or value.op == "placeholder":
            return local
        is_stale = local.op == "placeholder" and any(self._made[t] is local for t in self._written)
        # State must not be a slice, which would keep the whole tensor alive.
        is_slice = is_state and local.target is reshard and shards(wanted)
        if is_stale or is_slice:
            return self._emitter.call(aten.clone.default, (local,), local.meta["val"])
        return local

    def _write(self, call: ShardedCall) -> fx.Node:
        target, value = call.operands
        local = self._made[target]
        self._emitter.origin = call.node.meta.get("origin") or origin(value)
        if self._get(value, call.wanted[1]) is local:
            return local
        node = self.graph.call_function(
            aten.copy_.default, (local, self._final(value, call.wanted[1], False))
        )
        node.meta.update(call.node.meta, val=local.meta["val"], origin=self._emitter.origin)
        self.effects.add(node)
        return node

    def _output(self, call: ShardedCall) -> None:
        node, values = call.node, []
        writes = [each for each in self.effects if ir.is_write(each)]
        for value, wanted, result in zip(
            call.operands, call.wanted, node.meta["results"], strict=True
        ):
            if isinstance(value, fx.Node):
                self._emitter.origin = origin(value)
            values.append(self._final(value, wanted, result.role.is_state))
        output = self.graph.output(type(node.args[0])(values))  # type: ignore
        output.meta.update(node.meta)
        self.effects.add(output)
        for write in sorted(writes):  # they belong after the reshards that they and the output need
            output.prepend(write)

    def _op(self, call: ShardedCall) -> Any:
        val: Any = call.node.meta.get("val")
        if (along := self._plan.io.context_axis) is not None:
            self._keep_only_tokens(call, along)
        operands = [
            self._get(each, call.wanted[i]) if i in call.read else self._unread(call, i)
            for i, each in enumerate(call.operands)
        ]
        if call.name == "sym_size":
            sharded = {shard.dim for _, shard in shards(self._plan.produced(call.operands[0]))}
            if call["dim"] % call["self"].ndim in sharded:
                return self._emitter.argument(extent(val), call["self"])
        if call.name.startswith("as_strided") and operands[0] is not self._made[call.operands[0]]:
            _check_dense(call)
        if Shard not in map(type, itertools.chain(*call.wanted, *call.produced)):
            return self._with_operands(call, operands)
        assert call.rule is not None
        context = call, call.rule, operands, self._axes, self._emitter
        if (local := local_lookup(*context)) is not None:
            return local
        of_tokens = {} if along is None else token_arguments(call, self._axes, along)
        if changes_on_shards(call.rule) or of_tokens:
            changed = local_arguments(*context) | of_tokens
            local = self._rebuilt(call, call.rule.local_op or call.op, operands, changed)
        else:
            local = self._with_operands(call, operands)
        if isinstance(val, (list, tuple)):
            local.meta["val"] = type(val)(map(self._local_value, val, call.produced))
        else:
            local.meta["val"] = self._local_value(val, call.produced[0])
        return local

    def _with_operands(self, call: ShardedCall, operands: list[Any]) -> fx.Node:
        """The op as it was, on these. A copy is quicker than `_rebuilt`."""
        given: dict[fx.Node, Any] = {}
        for old, new in zip(call.operands, operands, strict=True):
            if isinstance(old, fx.Node) and given.setdefault(old, new) is not new:
                return self._rebuilt(call, call.op, operands, {})  # one value, placed in two ways
        return self.graph.node_copy(call.node, lambda old: given.get(old) or self._made[old])

    def _rebuilt(self, call: ShardedCall, op: Any, operands: list[Any], changed: Any) -> fx.Node:
        like = next(each for each in (*call.outputs, *call.inputs) if each is not None)
        arguments = dict(fx.map_arg(call.arguments | changed, self._made.__getitem__))
        arguments |= {name: self._emitter.argument(arguments[name], like) for name in changed}
        args, kwargs = call.rebuilt(op, iter(operands), arguments)
        local = self.graph.create_node("call_function", op, args, kwargs, call.node.name)
        local.meta.update(call.node.meta)
        return local

    def _unread(self, call: ShardedCall, operand: int) -> Any:
        """An operand that the op does not read never moves. It may need another shape, though."""
        value = call.operands[operand]
        if not isinstance(value, fx.Node):
            return value
        gives_shape = operand == 0 and takes_shape_only(call)
        if gives_shape and shards(self._plan.produced(value)) != shards(call.produced[0]):
            shape = local_shape(call.input_shapes[0], call.produced[0], self._axes)
            return self._emitter.factory(
                aten.empty.memory_format, [shape], value.meta["val"], shape
            )
        return self._made[value]


def _check_dense(call: ShardedCall) -> None:
    if not call["self"].is_contiguous() or extent(call["self"].storage_offset()) != 0:
        raise PartitionError(
            "as_strided reads the memory behind a view that is spread over the ranks."
            f"{user_line(call.node)}\n  Call it on a contiguous copy of the view."
        )


def _distance(source: Placements, target: Placements) -> tuple[int, bool]:
    """The number of collectives. Gathering a scattered sum is half the work of reducing again."""
    has_tokens = any(is_shard(each, SEQUENCE) for each in source)
    return sum(map(needs_collective, source, target)), not has_tokens


def _is_parameter(node: Any) -> bool:
    return ir.role_of(node) is ir.Role.PARAMETER


def _casts(value: fx.Node) -> list[fx.Node]:
    """The value, what it is a cast of, and so on."""
    is_cast = value.target is CAST
    return [value, *_casts(value.all_input_nodes[0])] if is_cast else [value]
