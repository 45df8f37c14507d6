"""Traces a module's forward pass, and cuts it into graphs that autograd can run over."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from spmd import ir
from spmd._torch import tracing
from spmd._torch.tensors import tree_map_only
from spmd.capture.python.reads import Read
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import Expr
from spmd.capture.trace import StepCall, TraceOptions, capture
from spmd.cost.work import mark_costly
from spmd.errors import PartitionError
from spmd.ir import Role
from spmd.ir.graphs import Subgraph, extract
from spmd.ir.nodes import calls_of, descendants, look_through
from spmd.pipelining.cuts import cuts_at, named_points
from spmd.pipelining.marks import SplitPoint, pipe_split
from spmd.pipelining.microbatches import is_random
from spmd.pipelining.split import copy_to_users, grouped, is_size, is_view_or_size, leader

aten = torch.ops.aten
ROOT = "module"  # the name under which the module is traced


class MultiUseParameterConfig(enum.Enum):
    """What becomes of a parameter that several stages use."""

    TRANSMIT = 1  # the first of them owns it, and sends it on with its activations
    REPLICATE = 2  # each has a copy, and their gradients are summed


@dataclass(frozen=True)
class SplitOptions:
    split_spec: Mapping[str, SplitPoint]
    split_policy: Callable[[fx.GraphModule], fx.GraphModule] | None
    is_replicated: Callable[[Tensor], bool]


@dataclass
class TracedStage:
    """Its graph takes `held` and then `taken`, and gives `given`: nodes of the whole graph."""

    gm: fx.GraphModule
    held: list[fx.Node]  # state and constants
    taken: list[fx.Node]
    given: list[fx.Node]


def forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # An input or a parameter that is returned must pass through the graph like any other result.
    result = module(*args, **kwargs)
    return tree_map_only(Tensor, lambda t: t.view_as(t) if t.is_leaf else t, result)


def store(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)


def stand_ins(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments with no history, and with no two the same tensor."""
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), (tuple(args), dict(kwargs))
    )
    return {ROOT: module, "args": args, "kwargs": kwargs}


def leaves(args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    return tracing.tree_leaves((tuple(args), [kwargs[name] for name in sorted(kwargs)]))


class Traced:
    """The stages for one set of shapes, flags and modes."""

    def __init__(self, arguments: dict[str, Any], options: SplitOptions) -> None:
        self.autocast = tracing.autocast_state()
        self.training = arguments[ROOT].training
        self.keywords = sorted(arguments["kwargs"])
        setting = TraceOptions(RetraceHints(), (), torch.device("cpu"), differentiable=True)
        with torch.inference_mode(False), torch.enable_grad():
            self.captured = capture(StepCall(forward, arguments, len(arguments), []), [], setting)
        self.captured.seal()
        self._values = self.captured.match(arguments, []) or []
        gm = self.captured.graph.gm
        gm.meta["models"] = [ROOT]
        sources = self.captured.graph.sources
        self.sources = {node: sources[info.name] for node, info in ir.inputs(gm.graph).items()}
        given = leaves(arguments["args"], arguments["kwargs"])
        self.examples = [_example(each) for each in given]
        self.positions = self._positions(given)
        self.needs_grad = self._needs_grad(gm.graph)

        _simplify(gm.graph)
        _insert_marks(gm, options.split_spec)
        if options.split_policy is not None:
            gm = self._apply_policy(gm, options.split_policy)
        self.gm = gm
        self.stages = self._split(options.is_replicated)

    def _positions(self, given: list[Any]) -> dict[fx.Node, int]:
        """The inputs of the graph that are arguments, with their places among the leaves."""
        index = {id(each): position for position, each in enumerate(given)}
        positions = {}
        for node, source in self.sources.items():
            if isinstance(source, Read) and source.volatile:
                if id(source.value) not in index:
                    raise TypeError(
                        f"{source.path} is inside an object that a Pipe cannot take apart.\n"
                        "  Pass tensors in tuples, lists and dicts, or by keyword."
                    )
                positions[node] = index[id(source.value)]
        return positions

    def _needs_grad(self, graph: fx.Graph) -> set[fx.Node]:
        found = {node for node in self.sources if self.value(node).requires_grad}
        for node in graph.nodes:
            val = node.meta.get("val")
            is_exact = isinstance(val, Tensor) and not (val.is_floating_point() or val.is_complex())
            stops = is_exact or is_size(node) or node.target is aten.detach.default
            if not stops and not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def _apply_policy(self, gm: fx.GraphModule, policy: Any) -> fx.GraphModule:
        before = ir.placeholders(gm.graph)
        result = policy(gm)
        if not isinstance(result, fx.GraphModule):
            raise TypeError(
                f"`split_policy` must return the GraphModule, not {type(result).__name__}."
            )
        after = ir.placeholders(result.graph)
        if len(after) != len(before):
            raise ValueError("`split_policy` must leave the graph's inputs as they are.")
        new = dict(zip(before, after, strict=True))
        self.sources = {new[node]: source for node, source in self.sources.items()}
        self.positions = {new[node]: position for node, position in self.positions.items()}
        self.needs_grad = self._needs_grad(result.graph)
        return result

    def value(self, node: fx.Node) -> Tensor:
        """The tensor behind an input of the graph, as of the last match."""
        source = self.sources[node]
        if isinstance(source, Expr):
            return torch.tensor(source.value, dtype=torch.float64)
        return source.value if isinstance(source, Read) else source

    def matches(self, arguments: dict[str, Any]) -> bool:
        values = None if self.captured.outdated() else self.captured.match(arguments, [])
        numbers = [each for each in self.sources.values() if isinstance(each, Expr)]
        if values is None or any(values[each.index] != each.value for each in numbers):
            return False
        self._values = values
        return self.autocast == tracing.autocast_state()

    def result(self, outputs: Any) -> Any:
        """What the module returns, from the last stage's tensors."""
        return self.captured.finish(list(outputs), list(self._values))

    def _cheap(self, graph: fx.Graph) -> set[fx.Node]:
        """What is made from constants, read-only buffers and whole-number arguments alone."""
        mark_costly(graph)
        written = {node.args[0] for node in graph.nodes if ir.is_write(node)}

        def is_dear(node: fx.Node) -> bool:
            if node.op != "placeholder":
                is_foreign = "val" not in node.meta or not node.users
                return is_foreign or is_random(node) or bool(node.meta.get("costly"))
            is_data = node in self.positions and node.meta["val"].is_floating_point()
            return (
                is_data
                or node in written
                or node.meta["input"].role is Role.PARAMETER
                or node in self.needs_grad
            )

        return set(graph.nodes) - descendants(filter(is_dear, graph.nodes))

    def _split(self, is_replicated: Callable[[Tensor], bool]) -> list[TracedStage]:
        graph, places, last = self.gm.graph, dict[fx.Node, int](), 0
        floating = self._cheap(graph)
        for node in graph.nodes:
            if node.target is pipe_split:
                last += 1
            elif node.op == "placeholder":
                continue
            elif is_view_or_size(node) and (is_size(node) or _views_an_input(node)):
                floating.add(node)
            elif node not in floating or node.op == "output":
                follows: Any = leader(node) or (node.args[1] if ir.is_write(node) else None)
                places[node] = places.get(follows, last)
        marks = calls_of(graph, pipe_split)
        places.update(dict.fromkeys(marks, -1))
        for write in filter(ir.is_write, graph.nodes):
            _settle(write, places)
        copy_to_users(graph, places, lambda node, stage: stage)
        self.needs_grad = self._needs_grad(graph)

        held: list[list[fx.Node]] = [[] for _ in range(last + 1)]
        crossing: list[list[fx.Node]] = [[] for _ in range(last + 1)]  # into each stage
        for node in graph.nodes:
            users = sorted({places[user] for user in node.users})
            first = 0 if node in self.positions else places.get(node)
            if first is None:  # state, or a constant
                is_written = any(ir.is_write(user) and user.args[0] is node for user in node.users)
                if is_written and len(users) > 1:
                    raise PartitionError(
                        f"{self.name(node)} is changed by the forward pass, and is used on stages "
                        f"{users[0]} and {users[1]}.\n  Cut where one stage has all its uses."
                    )
                is_sent = node.meta["input"].role is Role.PARAMETER and not is_replicated(
                    self.value(node)
                )
                users_here = users[:1] if is_sent else users
                for stage in users_here:
                    held[stage].append(node)
                first = users[0] if is_sent and users else last
            for stage in range(first + 1, max(users, default=0) + 1):
                crossing[stage].append(node)
        crossing[0] = list(self.positions)
        groups = grouped(graph, places)
        results: Any = graph.output_node().args[0]
        return [
            _stage(extract(groups.get(i, []), held[i] + crossing[i], given), held[i], crossing[i])
            for i, given in enumerate([*crossing[1:], list(results)])
        ]

    def name(self, node: fx.Node) -> str:
        return node.meta["input"].name.removeprefix(f"{ROOT}.")


def _example(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value


def _views_an_input(node: fx.Node) -> bool:
    return (
        look_through(node, lambda n: is_view_or_size(n) and n.all_input_nodes).op == "placeholder"
    )


def _settle(write: fx.Node, places: dict[fx.Node, int]) -> None:
    """Writes, and the copies that they take, stand last in the graph but belong to their values."""
    value: Any = write.args[1]
    if value.target is aten.clone.default and len(value.users) == 1 and value.args[0] in places:
        places[value] = places[write] = places[value.args[0]]


def _simplify(graph: fx.Graph) -> None:
    """Removes the marks that serve data parallelism."""
    for node in calls_of(graph, ir.sync_buffer):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    for node in list(graph.nodes):
        if ir.is_write(node) and node.args[0] is node.args[1]:
            graph.erase_node(node)


def _insert_marks(gm: fx.GraphModule, spec: Mapping[str, SplitPoint]) -> None:
    cuts, stage = cuts_at(gm, named_points(gm, spec)), 0
    for node in list(gm.graph.nodes):
        wanted = cuts.stages - 1 if node.op == "output" else cuts.stage_of(node)
        with gm.graph.inserting_before(node):
            for _ in range(stage, wanted):
                gm.graph.call_function(pipe_split)
        stage = max(stage, wanted)
    gm.recompile()


def _stage(part: Subgraph, held: list[fx.Node], taken: list[fx.Node]) -> TracedStage:
    graph = part.graph
    for write in [node for node in graph.nodes if ir.is_write(node)]:
        # Autograd may keep the old value, which the write must not change under it.
        target = write.all_input_nodes[0]
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            old = graph.call_function(aten.clone.default, (target,))
        target.replace_all_uses_with(old, lambda user: user not in (old, write))  # noqa: B023
        with graph.inserting_before(write):
            graph.call_function(store, write.args)
        graph.erase_node(write)
    return TracedStage(fx.GraphModule(nn.Module(), graph), held, taken, part.outputs)
