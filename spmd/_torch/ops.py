"""Private facts about operators, and about the graph nodes that call them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "enable_python_dispatcher"]

aten = torch.ops.aten
assert_on_device = aten._assert_async.msg
CAST = aten._to_copy.default
UNSAFE_VIEW = aten._unsafe_view.default
# torch's decomposition also counts the labels that follow a row's -1.
WRONGLY_DECOMPOSED = {aten.multilabel_margin_loss_forward.default}
# These return views, though their schemas do not say so.
_SILENT_VIEWS = {UNSAFE_VIEW, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overloads(op: Any) -> list[OpOverload]:
    """The overloads meant by an overload, a packet or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return None if op in WRONGLY_DECOMPOSED else decomposition_table.get(op)


def is_aten(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace in ("aten", "prims")


def is_kernel(target: Any) -> bool:
    """Whether it is an ATen op, or one of ours that may be compiled, timed and run again as one."""
    is_ours = isinstance(target, OpOverload) and target.namespace == "spmd"
    return is_aten(target) or (is_ours and torch.Tag.needs_exact_strides in target.tags)


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An op's arguments by name, with their defaults."""
    formals = op._schema.arguments
    positional = {formal.name: value for formal, value in zip(formals, args, strict=False)}
    return {formal.name: formal.default_value for formal in formals} | positional | {**kwargs}


def given_arguments(node: fx.Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, node.kwargs)


def aliased_arguments(node: fx.Node) -> list[fx.Node]:
    """The arguments whose memory an op's schema says that it returns or writes."""
    found: list[fx.Node] = []
    if isinstance(node.target, OpOverload):
        for formal in node.target._schema.arguments:
            if formal.alias_info is not None:
                fx.map_arg(given_arguments(node)[formal.name], found.append)
    return found


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and (op.is_view or op in _SILENT_VIEWS)


def returns_nothing(op: OpOverload) -> bool:
    return not op._schema.returns


def keep_in_graph(module: torch.nn.Module) -> None:
    """Tell FX that calls to the module are no dead code, even if nothing uses their result."""
    module._is_impure = True  # type: ignore[assignment]


def is_ordered(graph: fx.Graph) -> bool:
    """Whether each node takes only earlier nodes of the graph. `lint` takes ten times as long."""
    seen: set[fx.Node] = set()
    has_all, add = seen.issuperset, seen.add
    for node in graph.nodes:
        if not has_all(node._input_nodes):
            return False
        add(node)
    return True
