"""The graphs that a pipeline's loop runs: whole while passes work on them, then in pieces."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from spmd import ir
from spmd._torch.shapes import fake_tensor
from spmd._torch.tracing import graph_module
from spmd.comm.drain_collectives import Drain
from spmd.errors import SpmdError
from spmd.ir.graphs import extract
from spmd.ir.nodes import phase
from spmd.ir.strides import is_known, propagate_strides
from spmd.pipelining.microbatches import Combine
from spmd.pipelining.places import Kind, Place
from spmd.pipelining.split import grouped
from spmd.pipelining.totals import Totals, add_to_totals

Key = int | str  # names a value, alike in the graphs of microbatches of different sizes


class Port(NamedTuple):
    """An input of a `StageGraph`, or an output."""

    key: Key
    place: Place  # from which on an input is there, or by which an output is needed
    combine: Combine | None = None  # for an output that goes into a total


@dataclass
class Piece:
    """The graph of one place, for microbatches of one size."""

    gm: fx.GraphModule
    inputs: list[Key]
    outputs: list[Key]
    totals: dict[Key, fx.Node]  # what it adds to each
    # Set once it is compiled.
    run: Callable[..., Sequence[Any]] = field(init=False)
    drain: Drain = field(init=False)


def _turn(place: Place) -> tuple[bool, int, Kind]:
    """Sorts places in the order that a microbatch passes them."""
    is_backward = place.kind > Kind.FORWARD
    return is_backward, -place.stage if is_backward else place.stage, place.kind


@dataclass
class StageGraph:
    """A rank's forward and backward ops for one size of microbatch, or a part of its setup.

    Each op has its place in `meta["piece"]`.
    """

    gm: fx.GraphModule
    places: list[Place]
    inputs: list[Port]
    outputs: list[Port]
    symbols: int  # how many of the first inputs are sizes, which every piece takes

    def split(self, gm: fx.GraphModule, totals: Totals, merges: bool) -> dict[Place, Piece]:
        """Splits what the passes have made of the graph.

        With `merges`, weight gradients do not wait for the end of their backward pass.
        """
        moved = {place: place for place in self.places}
        for place in self.places if merges else ():
            if place.kind is Kind.WEIGHTS and place._replace(kind=Kind.BACKWARD) in moved:
                moved[place] = place._replace(kind=Kind.BACKWARD)
        inputs = dict(zip(ir.placeholders(gm.graph), self.inputs, strict=True))
        values: Any = gm.graph.output_node().args[0]
        results = list(zip(values, self.outputs, strict=True))
        places = self._place_nodes(gm.graph, moved, inputs, results)
        keys = {node: port.key for node, port in reversed(results) if port.combine is None}
        keys |= {node: port.key for node, port in inputs.items()}

        ends: dict[Place, list[tuple[fx.Node, Port]]] = {place: [] for place in self.places}
        for node, port in results:
            if port.combine is None and _turn(places[node]) > _turn(port.place):
                raise SpmdError(
                    f"After the passes, a stage would send {node.name} before it has received what "
                    "that is made from.\n  Under a pipeline, keep forward and backward ops apart."
                )
            ends[max(moved[port.place], places[node], key=_turn)].append((node, port))
        needed_at = {(arg, places[node]) for node in places for arg in node.all_input_nodes}
        needed_at |= {(node, place) for place, pairs in ends.items() for node, _ in pairs}
        crossing = {node for node, place in needed_at if places[node] != place}

        pieces, members = {}, grouped(gm.graph, places)
        for place, pairs in ends.items():
            nodes = members.get(place, [])
            given = {keys.get(node, node.name): node for node in nodes if node in crossing}
            given |= {port.key: node for node, port in pairs if port.combine is None}
            added = {port.key: node for node, port in pairs if port.combine is not None}
            if nodes or pairs:
                part = extract(nodes, [*inputs][: self.symbols], [*given.values(), *added.values()])
                module = graph_module(part.graph, gm)
                add_to_totals(module, totals, {p.key: p.combine for _, p in pairs if p.combine})
                taken = [keys.get(node, node.name) for node in part.inputs]
                pieces[place] = Piece(module, taken, list(given), added)
        return pieces

    def _place_nodes(
        self,
        graph: fx.Graph,
        moved: dict[Place, Place],
        inputs: dict[fx.Node, Port],
        results: list[tuple[fx.Node, Port]],
    ) -> dict[fx.Node, Place]:
        """Ops keep their places. One that a pass has added goes to its first user, in its phase."""
        order = sorted(self.places, key=_turn)
        ops = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        needed: dict[fx.Node, set[Place]] = {node: set() for node in graph.nodes}
        for node, port in results:
            needed[node].add(moved[port.place])
        latest: dict[fx.Node, Place] = {}
        for node in reversed(ops):
            # A forward op's copy in the backward pass has the original's mark, not its own.
            if (own := node.meta.get("piece")) and (_turn(own)[0] or phase(node) != "backward"):
                needed[node].add(moved[own])
            if needed[node]:
                first = min(needed[node], key=_turn)
                if first.kind is Kind.WEIGHTS and len(needed[node]) > 1:  # it may be put off
                    earlier = order[: order.index(first)]
                    first = next((p for p in earlier[::-1] if p.kind is not Kind.WEIGHTS), first)
                latest[node] = first
                for arg in node.all_input_nodes:
                    needed[arg].add(first)
        places = {node: port.place for node, port in inputs.items()}
        for node in ops:
            ready = max((places[arg] for arg in node.all_input_nodes), key=_turn, default=order[0])
            wanted, is_backward = latest.get(node), phase(node) == "backward"
            if wanted is None or ("piece" not in node.meta and _turn(wanted)[0] > is_backward):
                own = (p for p in order if p.stage == ready.stage and _turn(p)[0] == is_backward)
                wanted = next(own, ready)
            places[node] = max(ready, wanted, key=_turn)
        return places

    def with_strides(self, made: dict[Key, Any], seen: dict[Hashable, Any]) -> None:
        """Gives the fake values their real strides. `made` has the setup's."""
        graph = self.gm.graph
        for node, port in zip(ir.placeholders(graph), self.inputs, strict=True):
            val: Any = node.meta.get("val")
            if port.key in made:
                node.meta["val"] = made[port.key]
            elif "input" not in node.meta and is_known(val):
                node.meta["val"] = fake_tensor(val, list(val.shape), val.dtype)
        propagate_strides(graph, seen)
        values: Any = graph.output_node().args[0]
        for node, port in zip(values, self.outputs, strict=True):
            if port.place.kind is Kind.SETUP:
                made[port.key] = node.meta["val"]


def stage_graph(
    nodes: list[fx.Node], places: dict[fx.Node, Place], keys: dict[fx.Node, Key], sizes: Any
) -> StageGraph:
    """Takes those ops out of the whole pipeline's graph. Its `combine` nodes become outputs."""
    order = sorted({places[node] for node in nodes}, key=_turn)
    ops = {node: None for node in nodes if "combine" not in node.meta}
    leaving = [n for n in ops if any(u not in ops and "combine" not in u.meta for u in n.users)]
    combined = [node for node in nodes if node not in ops]
    for node in ops:
        node.meta["piece"] = places[node]
    part = extract(ops, sizes, [*leaving, *(node.all_input_nodes[0] for node in combined)])
    members = set(nodes)

    def first_use(node: fx.Node) -> Place:
        users = [places[user] for user in node.users if user in members]
        return order[0] if node in sizes else min(users, key=_turn)

    inputs = [Port(keys[node], first_use(node)) for node in part.inputs]
    outputs = [Port(keys[n], places[n], n.meta.get("combine")) for n in (*leaving, *combined)]
    return StageGraph(graph_module(part.graph), order, inputs, outputs, len(sizes))
