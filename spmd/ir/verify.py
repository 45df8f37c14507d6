"""What must hold of a graph after each pass.

A quick check of its structure always runs. The rules below run after users' passes, and after all
passes if the environment has `SPMD_VERIFY=1`, as it does in the tests.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

from torch import fx

from spmd._torch.ops import is_ordered
from spmd.ir import collectives, is_write, placeholders
from spmd.ir.collectives import advance, fill, finish, start
from spmd.ir.effects import Effects, buffer_lifetimes, in_flight
from spmd.ir.layouts import unpinned_operands
from spmd.ir.meta import ModuleMeta, NodeMeta, Stage
from spmd.ir.nodes import kind_of, last_node

Faults = Iterator[str]


def _starts_have_one_wait(gm: fx.GraphModule, effects: Effects) -> Faults:
    for op in (collectives.all_reduce, collectives.broadcast, *collectives.READ_IN_FLIGHT):
        for node in gm.graph.find_nodes(op="call_function", target=op):
            readers = [user for user in node.users if user.target is not collectives.wait]
            if (count := len(node.users) - len(readers)) != 1:
                yield f"{node} has {count} waits"
            yield from (f"{reader} reads {node} before its wait" for reader in readers)
    steps: dict[Any, list[fx.Node]] = {}
    for node in gm.graph.nodes:
        if collective := collectives.collective_of(node):
            steps.setdefault(collective, []).append(node)
        elif collectives.op_of(node) is fill:
            steps.setdefault(collectives.arguments(node)["into"], []).append(node)
    for c in collectives.bucketed(gm.graph):
        ops, name = list(map(collectives.op_of, steps[c])), f"the {c.purpose} {c.kind}"
        if (counts := (ops.count(start), ops.count(finish))) != (1, 1):
            yield f"{name} has {counts[0]} starts and {counts[1]} waits"
            continue
        first, last = steps[c][ops.index(start)], steps[c][ops.index(finish)]
        is_deferred = c.purpose == "update" and "deferred" in first.meta
        if not is_deferred and ops not in ([start, finish], [start, advance, finish]):
            yield f"{name} has its wait before its start"
        if c.purpose == "gradient" and advance not in ops:
            yield f"{name} has no advance, so its source is released while in flight"
        yield from (f"{name} starts before {n}" for n in steps.get(c.source, ()) if n > first)
        for tensor in first.all_input_nodes if c.purpose == "update" else ():
            early = (each for each in effects.readers(tensor) if first < each < last)
            yield from (f"{each} reads {tensor} before the wait for {name}" for each in early)


def _operands_in_flight_are_kept(gm: fx.GraphModule, effects: Effects) -> Faults:
    """Another stream reads them, which knows nothing of what the compute does meanwhile."""
    for first, last in in_flight(gm.graph):
        if last is None:
            yield f"{first} has no wait after it"
            continue
        for operand in first.all_input_nodes:
            between = (each for each in effects.readers(operand) if first < each < last)
            for each in between:
                is_target = is_write(each) and effects.roots(each) & effects.roots(operand)
                if is_target or "writes" in each.meta:
                    yield f"{each} writes {operand}, which {first} reads until {last}"


def _is_functional(gm: fx.GraphModule, effects: Effects) -> Faults:
    for node in effects.opaque:
        yield f"{node} changes a value in place, or writes an input that is read later"


def _kernels_get_their_layouts(gm: fx.GraphModule, effects: Effects) -> Faults:
    for node, argument, layout in unpinned_operands(gm.graph):
        yield f"{node} needs its `{argument}` laid out as {layout}, and nothing sees to that"


def _has_declared_keys(gm: fx.GraphModule, effects: Effects) -> Faults:
    keys = set().union(*(node.meta for node in gm.graph.nodes)) - NodeMeta.__optional_keys__
    for key in keys | (gm.meta.keys() - ModuleMeta.__optional_keys__):
        yield f"meta[{key!r}] is not declared in spmd/ir/meta.py"


def _writes_follow_the_commit(gm: fx.GraphModule, effects: Effects) -> Faults:
    commits = [node for node in gm.graph.nodes if "commit" in node.meta]
    if len(commits) != 1:
        yield f"the graph has {len(commits)} commits"
        return
    for node in (*effects.write_backs, *(n for n in gm.graph.nodes if "writes" in n.meta)):
        if node < commits[0]:
            yield f"{node} writes to the user's state before the commit"


def _buffers_outlive_their_reads(gm: fx.GraphModule, effects: Effects) -> Faults:
    nodes = list(effects.position)
    lifetimes = sorted(buffer_lifetimes(effects).items(), key=lambda item: item[1])
    for (old, (_, last)), (new, (first, _)) in itertools.combinations(lifetimes, 2):
        overlaps = max(old.offset, new.offset) < min(b.offset + b.nbytes for b in (old, new))
        if first <= last and old.device == new.device and overlaps:
            yield f"{nodes[last]} uses {old} after its release to {nodes[first]}"
    for buffer, (_, last) in lifetimes:
        if nodes[last].op == "output":
            yield f"a value in {buffer} is returned, and so read after its release"


# Each rule, with the stage from which it holds.
_RULES = {
    _starts_have_one_wait: Stage.FUNCTIONAL,
    _operands_in_flight_are_kept: Stage.FUNCTIONAL,
    _is_functional: Stage.FUNCTIONAL,
    _kernels_get_their_layouts: Stage.FUNCTIONAL,
    _has_declared_keys: Stage.FUNCTIONAL,
    _writes_follow_the_commit: Stage.COMMITTED,
    _buffers_outlive_their_reads: Stage.PLANNED,
}
_NOT_FOR_USERS = (_is_functional, _kernels_get_their_layouts, _has_declared_keys)


def _operands(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _placements_agree(node: fx.Node, before: Any) -> Faults:
    """An op, a write or the output has new operands: they must be placed as the old ones were."""
    both = before, (node.args, node.kwargs)
    counts = [[len(_operands(each)) for each in (*args, kwargs)] for args, kwargs in both]
    for old, new in zip(*map(_operands, both), strict=True) if counts[0] == counts[1] else ():
        expected, found = old.meta.get("sharding"), new.meta.get("sharding")
        if expected and found and expected != found:
            yield f"{node} expects the placement {expected}, and {new} has {found}"


def _shapes_are_kept(before: dict[str, Any], after: dict[str, Any]) -> Faults:
    """The runtime passes and expects this rank's piece of each tensor, as the partitioner said."""
    for name, old in before.items():
        new = after[name]
        if old is not None and new is not None and new is not old and kind_of(new) != kind_of(old):
            yield f"{name} is now {kind_of(new)}, and was {kind_of(old)}"


def interface(graph: fx.Graph) -> tuple[int, int]:
    """The numbers of inputs and outputs."""
    outputs = graph.output_node().args[0]
    count = len(outputs) if isinstance(outputs, list | tuple) else -1
    return len(graph.find_nodes(op="placeholder")), count


def check_structure(graph: fx.Graph, expected: tuple[int, int], lint: bool = True) -> None:
    if lint or not is_ordered(graph):
        graph.lint()
    if last_node(graph).op != "output":
        raise RuntimeError("there are nodes after the output, or there is no output")
    if (found := interface(graph)) != expected:
        raise RuntimeError(f"the graph has {found} inputs and outputs, and had {expected}")


class _Snapshot:
    def __init__(self, gm: fx.GraphModule, last: _Snapshot | None = None) -> None:
        stage, nodes = gm.meta.get("stage", Stage.FUNCTIONAL), list(gm.graph.nodes)
        self.arguments = {node: (node.args, node.kwargs) for node in nodes}
        self._outline = [(n, n.target, len(n.meta)) for n in nodes], self.arguments, [*gm.meta]
        if last is not None and stage is Stage.FUNCTIONAL and last._outline == self._outline:
            self.faults: dict[str, Any] = last.faults  # many passes find nothing to do
        else:
            effects, rules = Effects(gm.graph), [r for r, since in _RULES.items() if since <= stage]
            self.faults = {fault: rule for rule in rules for fault in rule(gm, effects)}
        ends = {"input": placeholders(gm.graph), "output": gm.graph.output_node().args[0]}
        self.values = {
            f"{end} {index}": node.meta.get("val") if isinstance(node, fx.Node) else None
            for end, nodes in ends.items()
            for index, node in enumerate(nodes if isinstance(nodes, list | tuple) else ())
        }


class Verifier:
    """Follows a graph through passes: call `before` and `after` around each.

    A pass is blamed only for new faults, since the user's step or transformation may wait twice
    for a collective, or change a value in place.
    """

    def __init__(self, gm: fx.GraphModule) -> None:
        self._interface = interface(gm.graph)
        self._is_thorough = os.environ.get("SPMD_VERIFY") == "1"
        self._last: _Snapshot | None = None

    def before(self, gm: fx.GraphModule, is_users: bool) -> None:
        self._is_users = is_users
        self._last = (self._last or _Snapshot(gm)) if is_users or self._is_thorough else None

    def after(self, gm: fx.GraphModule) -> None:
        check_structure(gm.graph, self._interface, lint=self._is_users)
        if (old := self._last) is None:
            return
        new = self._last = _Snapshot(gm, old)
        waived = _NOT_FOR_USERS if self._is_users else ()
        faults = [f for f, rule in new.faults.items() if f not in old.faults and rule not in waived]
        for node, arguments in new.arguments.items():
            if old.arguments.get(node, arguments) != arguments:
                faults += _placements_agree(node, old.arguments[node])
        faults += _shapes_are_kept(old.values, new.values)
        if faults:
            raise RuntimeError("; ".join(faults[:3]))
