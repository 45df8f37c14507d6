"""Reads and builds nodes, as every pass needs to."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from spmd import ir
from spmd._torch.autograd import is_profiling, profiled
from spmd._torch.ops import CAST, keep_in_graph
from spmd._torch.tracing import is_symbolic
from spmd.ir import collectives

T = TypeVar("T")
Test = Callable[[fx.Node], Any]
aten = torch.ops.aten


def static_value(node: Any) -> Tensor | None:
    """The node's fake tensor, if it is dense and its shape is the same on every call."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    is_static = not is_symbolic(value) or all(isinstance(size, int) for size in value.shape)
    return value if is_static else None


def nbytes(node: fx.Node) -> int:
    value = node.meta["val"]
    return int(value.numel() * value.dtype.itemsize)


def even_bytes(collective: fx.Node) -> int:
    """The size of its whole tensor, by which ranks with uneven shards can make equal choices."""
    if "even_numel" not in collective.meta:
        return max(nbytes(collective), nbytes(collective.all_input_nodes[0]))
    return int(collective.meta["even_numel"] * collective.meta["val"].dtype.itemsize)


def dtype_and_device(node: fx.Node) -> tuple[torch.dtype, torch.device]:
    return node.meta["val"].dtype, node.meta["val"].device


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def kind_of(value: Any) -> Any:
    """The dtypes, devices and shapes of a fake value, which compare with no guard."""
    if isinstance(value, (list, tuple)):
        return [kind_of(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, str(value.shape)
    return str(value)


def phase(node: fx.Node) -> ir.Phase | None:
    return node.meta["origin"].phase if "origin" in node.meta else None


def argument(node: fx.Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def packet(node: fx.Node) -> Any:
    """The node's op whatever its overload, such as `aten.add`. None if it calls no op."""
    return getattr(node.target, "overloadpacket", None)


def last_node(graph: fx.Graph) -> fx.Node:
    return next(iter(reversed(graph.nodes)))


def meta_of(node: fx.Node, *keys: str) -> dict[str, Any]:
    """The node's entries for those keys that it has."""
    return {key: node.meta[key] for key in keys if key in node.meta}


def is_cast(node: fx.Node) -> bool:
    """Whether the node is a `_to_copy` that leaves its tensor on the same device."""
    if node.target is not CAST:
        return False
    old, new = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    return old is not None and new is not None and old.device == new.device


def cast_dtypes(cast: fx.Node) -> tuple[torch.dtype, torch.dtype]:
    """From and to."""
    return cast.all_input_nodes[0].meta["val"].dtype, cast.meta["val"].dtype


def is_widening_cast(node: fx.Node) -> bool:
    """Whether the node is a cast to more bytes for each element."""
    if not is_cast(node):
        return False
    old, new = cast_dtypes(node)
    return old.itemsize < new.itemsize


def is_full_of(node: fx.Node, number: int) -> bool:
    return node.target is aten.full.default and bool(node.args[1] == number)


def permutation(node: fx.Node) -> list[int] | None:
    """The order in which a `t`, `transpose` or `permute` takes its operand's dimensions."""
    if node.target not in (aten.t.default, aten.transpose.int, aten.permute.default):
        return None
    order = list(range(node.all_input_nodes[0].meta["val"].ndim))
    if node.target is aten.permute.default:
        return [order[dim] for dim in argument(node, 1, "dims")]
    if order:
        first, second = argument(node, 1, "dim0", 0), argument(node, 2, "dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def calls_of(graph: fx.Graph, op: Any) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=op)


def _walk(
    nodes: Iterable[fx.Node], admits: Test | None, step: Callable[[fx.Node], Iterable[fx.Node]]
) -> Iterator[fx.Node]:
    stack = list(dict.fromkeys(nodes))
    seen = set(stack)
    while stack:
        node = stack.pop()
        if admits is None or admits(node):
            yield node
            stack += (new := [each for each in step(node) if each not in seen])
            seen.update(new)


def walk_back(*nodes: fx.Node, stop: Test = lambda node: False) -> Iterator[fx.Node]:
    """The nodes and all that they are computed from, without passing those that `stop` picks."""
    return _walk(nodes, lambda node: not stop(node), lambda node: node.all_input_nodes)


def ancestors(nodes: Iterable[fx.Node], admits: Test | None = None) -> list[fx.Node]:
    """These nodes and all that they need, in the graph's order, as far as each is admitted."""
    return sorted(_walk(nodes, admits, lambda node: node.all_input_nodes))


def descendants(nodes: Iterable[fx.Node], admits: Test | None = None) -> set[fx.Node]:
    """These nodes and all that is computed from them, as far as each is admitted."""
    return set(_walk(nodes, admits, lambda node: node.users))


def look_through(node: fx.Node, skips: Test) -> fx.Node:
    """Follows first operands back to a node that is not skipped, as from a view to its base."""
    while skips(node):
        node = node.all_input_nodes[0]
    return node


def group_by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def finished(collective: fx.Node) -> fx.Node | None:
    """The node that holds a collective's finished result, if there is exactly one."""
    if collective.target in (collectives.all_gather, collectives.reduce_scatter):
        return collective
    users = [user for user in collective.users if "runtime" not in user.meta]  # not a `Drain`'s
    return users[0] if len(users) == 1 and users[0].target is collectives.wait else None


def transfer_of(node: fx.Node) -> Any:
    """What a call belongs to, if it only moves or holds data: equal for a start and its wait."""
    return collectives.collective_of(node) or node.meta.get("transfer")


def insert_op(
    graph: fx.Graph, op: Any, args: tuple[Any, ...], like: fx.Node, **meta: Any
) -> fx.Node:
    """Add an op that has the value, origin and sharding of another node."""
    node = graph.call_function(op, args)
    node.meta.update(meta_of(like, "val", "origin", "sharding"), **meta)
    return node


class RuntimeCall(nn.Module):
    """Lets a graph call one of spmd's stateful objects."""

    def __init__(self, function: Callable[..., Any], name: str = "call") -> None:
        super().__init__()
        self.name = name
        self.function = function
        keep_in_graph(self)

    def forward(self, *args: Any) -> Any:
        if not is_profiling():  # a step makes hundreds of these calls
            return self.function(*args)
        with profiled(self.name):
            return self.function(*args)


def insert_call(
    gm: fx.GraphModule,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    results: Sequence[fx.Node] = (),
    before: fx.Node | None = None,
    **meta: Any,
) -> tuple[fx.Node, list[fx.Node]]:
    """Add a call that back ends run as it is. It returns contiguous stand-ins for `results`.

    Gives the call's node and a node for each result.
    """
    taken = dict(gm.named_children())
    target = next(free for index in itertools.count() if (free := f"{name}_{index}") not in taken)
    gm.add_module(target, RuntimeCall(function, name))
    with gm.graph.inserting_before(before) if before else contextlib.nullcontext():
        call = gm.graph.call_module(target, args)
        call.meta.update(meta, eager=True, runtime=function)
        return call, _add_results(call, results)


def insert_lowered(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add one of `collectives.LOWERED`. Like any runtime call, it stays where it is put."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta.update(runtime=op, val=[])
    return node


def insert_finish(
    before: fx.Node, collective: collectives.BucketedCollective, results: Sequence[fx.Node] = ()
) -> list[fx.Node]:
    """Add the wait for a collective. The nodes that it gives take the place of `results`."""
    finish = insert_lowered(before, collectives.finish, collective=collective)
    with before.graph.inserting_before(before):
        items = _add_results(finish, results)
    for result, item in zip(results, items, strict=True):
        if collective.result is not None and collective.result.in_arena:
            item.meta["lives_in"] = collective.result
        result.replace_all_uses_with(item)
    return items


def _add_results(call: fx.Node, results: Sequence[fx.Node]) -> list[fx.Node]:
    values = [result.meta["val"] for result in results]
    values = [value if value.is_contiguous() else value.new_empty(value.shape) for value in values]
    call.meta.update(val=values, owners=[result.meta.get("owner") for result in results])
    return [
        insert_op(call.graph, operator.getitem, (call, i), result, eager=True, val=values[i])
        for i, result in enumerate(results)
    ]


def remake_inputs(
    user: fx.Node, is_remade: Callable[[fx.Node], bool], remade: dict[fx.Node, fx.Node]
) -> list[fx.Node]:
    """Gives a node copies of its inputs, made from the replacements in `remade`. Returns them."""

    copies = []
    for node in ancestors(
        user.all_input_nodes, lambda each: each not in remade and is_remade(each)
    ):
        with user.graph.inserting_before(user):
            remade[node] = user.graph.node_copy(node, lambda arg: remade.get(arg, arg))
        if "origin" in user.meta:
            remade[node].meta["origin"] = user.meta["origin"]
        copies.append(remade[node])
    for node in filter(remade.__contains__, user.all_input_nodes):
        user.replace_input_with(node, remade[node])
    return copies


def past_placeholders(node: fx.Node) -> fx.Node:
    while node.next.op == "placeholder":
        node = node.next
    return node


def move_after(place: fx.Node, node: fx.Node) -> fx.Node:
    """Moves a node to just after `place`, or after its results if that is a call. Returns which."""
    while (
        place.next is not node and place.next.op == "call_function" and place.next.meta.get("eager")
    ):
        place = place.next
    if place.next is not node:
        place.append(node)
    return place


def erase(nodes: Sequence[fx.Node]) -> None:
    """Erase nodes that only each other use."""
    for node in sorted(set(nodes), reverse=True):
        node.graph.erase_node(node)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def device_of(nodes: Iterable[fx.Node]) -> torch.device:
    """The accelerator that any of the nodes' values is on, or else the CPU."""
    devices = (value.device for node in nodes for value in tensors_in(node.meta.get("val")))
    return next((each for each in devices if each.type not in ("cpu", "meta")), torch.device("cpu"))
