"""Finishes the recorded graph: adds outputs and writes, drops dead code, and orders the inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch import tracing
from spmd.capture.aten.builder import HostScalar
from spmd.capture.aten.overlaps import Overlaps
from spmd.capture.aten.recorder import Recorder
from spmd.capture.inputs import FakeInput, Inputs
from spmd.capture.origins import Origins, Retrace
from spmd.capture.python.reads import Read, TensorRead
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import Expr
from spmd.ir import Role
from spmd.ir.nodes import walk_back

aten = torch.ops.aten

# Where a placeholder's value comes from: the user's objects, a constant, or the tape.
Source = TensorRead | Tensor | Expr


@dataclass
class CapturedGraph:
    gm: fx.GraphModule
    sources: dict[str, Source]  # by `Input.name`
    written: set[str]
    counters: list[tuple[Any, list[Read]]]  # a new number, and the tensors that take it
    overlaps: Overlaps
    with_losses: fx.Graph | None  # also has the losses whose values nothing needs, if any


def _base(node: fx.Node) -> fx.Node:
    """The node whose memory this one may share."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]  # type: ignore[assignment]
    return node


class GraphFinalizer:
    def __init__(self, recorder: Recorder, inputs: Inputs, origins: Origins) -> None:
        self._recorder = recorder
        self._builder = recorder.builder
        self._inputs = inputs
        self._origins = origins
        self._outputs: list[tuple[Any, Role, str, Tensor | None, bool]] = []
        self._taken: set[fx.Node] = set()  # the bases of the outputs so far
        self._optimizer_storages: set[Hashable] = set()

    def output(
        self,
        value: Any,
        role: Role = Role.ARGUMENT,
        name: str = "output",
        owner: Tensor | None = None,
        accumulating: bool = False,
    ) -> int:
        """Adds an output, and returns its index."""
        if isinstance(value, Tensor):
            if role is Role.OPTIMIZER:
                storage = self._recorder.view(value).storage
                if storage in self._optimizer_storages:
                    self._origins.refuse(
                        f"stores two views of one tensor in {name}", "Store a clone of each."
                    )
                self._optimizer_storages.add(storage)
            node = self._builder.node(self._recorder.value(value))
            node = self._unaliased(
                node, lambda base: base.op == "placeholder" or base in self._taken
            )
            self._taken.add(_base(node))
        else:
            node = self._builder.lower(value)
        self._outputs.append((node, role, f"{name}:{len(self._outputs)}", owner, accumulating))
        return len(self._outputs) - 1

    def _unaliased(self, node: fx.Node, is_shared: Callable[[fx.Node], bool]) -> fx.Node:
        """Capture drops clones that change no layout, so this adds back those that are needed."""
        base = _base(node)
        while base.target in (ir.read_grad, ir.sync_buffer) and not is_shared(base):
            base = _base(base.args[0])  # type: ignore[arg-type]
        if not is_shared(base):
            self._taken.add(base)
            return node
        self._builder.origin = node.meta.get("origin", ir.Origin("update"))
        return self._builder.emit(aten.clone.default, node)

    def _name(self, fake: Tensor | None) -> str | None:
        given = self._inputs.given.get(id(fake))
        return given.where.path if given else None

    def finish(
        self, markers: dict[fx.Node, Tensor], hints: RetraceHints, losses: list[fx.Node]
    ) -> CapturedGraph:
        finals = {g: self._recorder.value(g.fake) for g in self._inputs.given.values()}
        counters = self._counters(finals, hints)
        changed = {
            given: self._builder.node(value)
            for given, value in finals.items()
            if given.node and value is not given.initial and given.where.role is not Role.GRADIENT
        }
        # A buffer that is only read still takes rank 0's value, and one that is unused does not.
        synced = {
            g for g, n in changed.items() if n.target is ir.sync_buffer and n.args[0] is g.node
        }
        roots = [node for given, node in changed.items() if given not in synced]
        live = self._live([*roots, *(output[0] for output in self._outputs)])
        changed = {g: node for g, node in changed.items() if g not in synced or node in live}
        targets = {given.node for given in changed}
        for given, node in changed.items():
            if given not in synced:
                changed[given] = self._unaliased(node, lambda base: base in targets)
        self._name_owners(markers)
        live |= self._live(list(changed.values()))
        overlaps = self._overlaps(live, changed, counters)
        unused = set(walk_back(*losses)) - live
        with_losses = self._rebuild(live | unused, changed)[0].graph if unused else None
        return CapturedGraph(*self._rebuild(live, changed), counters, overlaps, with_losses)

    def _name_owners(self, markers: dict[fx.Node, Tensor]) -> None:
        for marker, owner in markers.items():
            marker.meta["owner"] = self._name(owner)

    def prefix(
        self, markers: dict[fx.Node, Tensor], roots: list[fx.Node], only_used: bool = False
    ) -> CapturedGraph:
        """A graph that runs these nodes, and has no result and no write."""
        self._name_owners(markers)
        self._outputs, live = [], set(walk_back(*roots))
        graph = self._rebuild(live, {}, only_used)
        return CapturedGraph(*graph, [], Overlaps([], [], set()), None)

    def _overlaps(
        self, live: set[fx.Node], changed: dict[FakeInput, fx.Node], counters: list[Any]
    ) -> Overlaps:
        used = [
            given
            for given in self._inputs.given.values()
            if given.where.role is not Role.GRADIENT
            and (given in changed or given.node in live or given.node is None)
        ]
        overlaps = Overlaps(
            [given.read for given in used if not given.where.role.is_state],
            [given.read for given in used if given.where.role.is_state],
            {given.read for given in changed}.union(*(reads for _, reads in counters)),
        )
        for a, b in overlaps.traced:
            if frozenset((a, b)) not in self._inputs.linked:
                self._origins.refuse(
                    f"writes to memory that {a.path} and {b.path} share",
                    f"Pass {b.path}.clone(), or pass one tensor and take both views in the step.",
                )
        return overlaps

    def _counters(
        self, finals: dict[FakeInput, Any], hints: RetraceHints
    ) -> list[tuple[Any, list[Read]]]:
        """The new values of the inputs that are host scalars. Retraces if one cannot stay so."""
        counters = {given: value for given, value in finals.items() if given.node is None}
        measured = [given for given, value in counters.items() if not isinstance(value, HostScalar)]
        if measured:
            hints.on_host.update({given.read.path: False for given in measured})
            raise Retrace
        groups: dict[HostScalar, list[Read]] = {}
        for given, value in counters.items():
            if value is not given.initial:
                groups.setdefault(value, []).append(given.read)
        return [(value.number, reads) for value, reads in groups.items()]

    def _live(self, results: list[Any]) -> set[fx.Node]:
        roots = (*results, *self._recorder.effects)
        return set(walk_back(*(node for node in roots if isinstance(node, fx.Node))))

    def _placeholders(
        self, live: set[fx.Node], changed: dict[FakeInput, fx.Node]
    ) -> list[tuple[fx.Node, ir.Input, Source]]:
        found: list[tuple[fx.Node, ir.Input, Source]] = []
        for given in self._inputs.given.values():
            role = given.where.role
            if given in changed and given.fake.requires_grad and role is Role.TENSOR:
                role = Role.PARAMETER  # trained by hand
            is_optional = role in (Role.GRADIENT, Role.TENSOR) and given not in changed
            if given.node and (given.node in live or not is_optional):
                owner = self._name(given.where.owner)
                name = f"{owner}.grad" if role is Role.GRADIENT else given.where.path
                given.node.meta.update(given.meta)
                found.append((given.node, ir.Input(role, name, owner, given.batch_dim), given.read))
        others: list[tuple[Role, str, Any]] = [
            (Role.TENSOR, "constant", self._recorder.constants.items()),
            (Role.SCALAR, "scalar", [(n, expr) for expr, n in self._builder.scalars.items()]),
            (Role.SIZE, "size", self._inputs.symbols.items()),
        ]
        for role, kind, pairs in others:
            used = [(node, source) for node, source in pairs if node in live or role is Role.SIZE]
            found += [
                (n, ir.Input(role, f"{kind}{i}"), source) for i, (n, source) in enumerate(used)
            ]
        return sorted(found, key=lambda entry: entry[1].role)

    def _rebuild(
        self, live: set[fx.Node], changed: dict[FakeInput, fx.Node], only_used: bool = False
    ) -> tuple[fx.GraphModule, dict[str, Source], set[str]]:
        graph = fx.Graph()
        new: dict[fx.Node, fx.Node] = {}
        sources: dict[str, Source] = {}
        for old, info, source in self._placeholders(live, changed):
            if only_used and info.role.is_state and old not in live:
                continue
            while info.name in sources:
                info = ir.Input(info.role, info.name + "'", info.owner, info.batch_dim)
            node = new[old] = graph.placeholder("in_" + re.sub("[^0-9A-Za-z]+", "_", info.name))
            node.target = node.name
            node.meta = old.meta | {"input": info}
            sources[info.name] = source
        for old in self._builder.graph.nodes:
            if old in live and old.op != "placeholder":
                new[old] = graph.node_copy(old, new.__getitem__)
        written = set()
        for given, value in changed.items():
            assert given.node is not None
            target = new[given.node]
            write = graph.call_function(aten.copy_.default, (target, new[value]))
            write.meta.update(
                val=target.meta["val"], origin=value.meta.get("origin", ir.Origin("update"))
            )
            written.add(target.meta["input"].name)
        output = graph.output([new.get(node, node) for node, *_ in self._outputs])
        output.meta["results"] = [
            ir.Result(role, name, self._name(owner), accumulating)
            for _, role, name, owner, accumulating in self._outputs
        ]
        return tracing.graph_module(graph), sources, written
