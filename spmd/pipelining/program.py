"""Cuts one rank's partitioned step into its share of a pipeline.

The result is one graph with the step's placeholders and outputs: the gathers of sharded
parameters, one call that runs the microbatches, and then clipping and the update.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.tracing import graph_module
from spmd.backends import transport_for
from spmd.ir import Role
from spmd.ir.extents import extent
from spmd.ir.nodes import calls_of, insert_call
from spmd.partition import Partitioned
from spmd.pipelining.loop import Loop, MicrobatchProgram
from spmd.pipelining.messages import Link, Sizes, TensorMeta, Transfer
from spmd.pipelining.microbatches import combine, first_rows, is_each
from spmd.pipelining.pieces import Key, stage_graph
from spmd.pipelining.places import Kind, Place, StageAssignment, deliver
from spmd.pipelining.schedules import Task, instructions, task_lists
from spmd.pipelining.split import grouped, is_size
from spmd.pipelining.totals import Totals
from spmd.state.remote_tensor import Home


@dataclass
class Staged(Partitioned):
    """A program whose `gm` calls `loop`."""

    _: KW_ONLY
    loop: Loop
    homes: dict[str, Home]  # by input; the rest are on all ranks
    result_homes: dict[int, Home]  # likewise, by output
    messages: list[str]  # all of the pipeline's, for its ranks to compare
    peers: list[list[int]]  # the job's ranks, by the stages that they hold
    of_rank: Callable[[int], Staged]  # the program of any of the pipeline's ranks, for reports


@dataclass(frozen=True)
class Pipeline:
    """The ranks that this one forms a pipeline with."""

    rank: int
    group: str
    peers: list[list[int]]  # for each of them, all ranks of the job that hold its stages
    device: torch.device
    schedule: str


def _keys(graph: fx.Graph) -> dict[fx.Node, Key]:
    """Numbers the values but for sizes, which are made where used and may be constant by chance."""
    nodes = [node for node in graph.nodes if node.op == "placeholder" or not is_size(node)]
    return {node: key for key, node in enumerate(nodes)}


def _symbols(graph: fx.Graph) -> dict[fx.Node, Any]:
    sizes = {node: extent(node.meta["val"]) for node in ir.inputs(graph, Role.SIZE)}
    return {node: size for node, size in sizes.items() if getattr(size, "is_Symbol", False)}


def _crossings(placed: StageAssignment) -> list[tuple[fx.Node, Place, Place]]:
    """Each value that another rank needs, with where it is made and where it is used."""
    return [
        (arg, source, placed.places[node])
        for node in placed.graph.nodes
        if node.op == "call_function"
        for arg in node.all_input_nodes
        if (source := placed.source(arg)) is not None and source.rank != placed.places[node].rank
    ]


def _microbatch_program(placed: StageAssignment, rank: int, with_setup: bool) -> MicrobatchProgram:
    program, keys, places = MicrobatchProgram(), _keys(placed.graph), placed.places
    for value, source, user in _crossings(placed):
        if source.kind is not Kind.FINISH:
            program.parcels.setdefault((source, user.rank), {})[keys[value]] = TensorMeta.of(value)
    own = [node for node in placed.graph.nodes if node in places and places[node].rank == rank]
    setup = grouped(placed.graph, {n: places[n] for n in own if places[n].kind is Kind.SETUP})
    parts = [setup[place] for place in sorted(setup) if with_setup]
    for nodes in filter(None, [*parts, [node for node in own if places[node].kind.repeats]]):
        program.graphs.append(stage_graph(nodes, places, keys, _symbols(placed.graph)))
    return program


def _tasks(placed: StageAssignment, schedule: str, microbatches: int) -> list[list[Task]]:
    used = set(placed.places.values())
    lists = []
    for rank, tasks in enumerate(task_lists(schedule, placed.ranks, placed.stages, microbatches)):
        setup = sorted(place for place in used if place[:2] == (Kind.SETUP, rank))
        last = [Place(Kind.COLLECT, rank), Place(Kind.FINISH, rank)]
        looped = [task for task in tasks if task.place in used]
        lists.append([*map(Task, [Place(Kind.START, rank), *setup]), *looped, *map(Task, last)])
    return lists


def _transfers(placed: StageAssignment) -> dict[fx.Node, list[tuple[int, list[fx.Node]]]]:
    """The messages after the loop, each under the last of its values, with its destination.

    One takes along all that is ready for its rank by the time that any of it is needed.
    """
    needed: dict[fx.Node, dict[int, None]] = {}
    for value, source, user in _crossings(placed):
        if source.kind is Kind.FINISH:
            needed.setdefault(value, {})[user.rank] = None
    ready: dict[tuple[int, int], dict[fx.Node, None]] = {}
    found: dict[fx.Node, list[tuple[int, list[fx.Node]]]] = {}
    for node in placed.graph.nodes:
        if node not in placed.places:
            continue
        rank = placed.places[node].rank
        for arg in node.all_input_nodes:
            if arg in needed and arg in ready.get(route := (placed.places[arg].rank, rank), ()):
                values = list(ready.pop(route))
                found.setdefault(values[-1], []).append((rank, values))
        for destination in needed.get(node, ()):
            ready.setdefault((rank, destination), {})[node] = None
    return found


class _OuterGraphWriter:
    """Writes the graph around the loop."""

    def __init__(self, placed: StageAssignment, pipeline: Pipeline, link: Link) -> None:
        self.gm = graph_module(fx.Graph())
        self.messages: list[str] = []
        self.sizes: Sizes = {}
        self._link = link
        self._placed, self._rank = placed, pipeline.rank
        self._symbols = _symbols(placed.graph)
        self._groups = grouped(placed.graph, placed.places)
        self._values: dict[fx.Node, fx.Node] = {}
        self._copy(ir.placeholders(placed.graph)[:-1])  # the last is the microbatch's first row
        self._copy(self._groups.get(Place(Kind.START, self._rank), []))

    def _copy(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            self._values[node] = self.gm.graph.node_copy(node, self._values.__getitem__)

    def _is_at_hand(self, node: fx.Node) -> bool:
        source = self._placed.source(node)
        return node in self._values and (source is None or source.rank == self._rank)

    def call(
        self, name: str, function: Callable[..., Any], args: Any, results: Any = (), **meta: Any
    ) -> None:
        given = tuple(self._values[node] for node in args)
        _, items = insert_call(self.gm, name, function, given, results, communicates=True, **meta)
        self._values.update(zip(results, items, strict=True))

    def loop_interface(self, read: set[Key]) -> tuple[list[fx.Node], list[fx.Node]]:
        """The values that the loop takes and those that it gives."""
        keys, finish = _keys(self._placed.graph), Place(Kind.FINISH, self._rank)
        inputs = [
            node
            for node in self._values
            if self._is_at_hand(node) and (keys.get(node) in read or node in self._symbols)
        ]
        results = {
            arg: None
            for node in self._groups.get(finish, [])
            for arg in node.all_input_nodes
            if not self._is_at_hand(arg)
            and getattr(self._placed.source(arg), "kind", 0) != Kind.FINISH
        }
        return inputs, list(results)

    def finish(self, output: fx.Node, tag: int) -> None:
        placed = self._placed
        transfers, outputs = _transfers(placed), [None] * len(output.meta["results"])
        for node in placed.graph.nodes:
            if node not in placed.places or placed.places[node].kind is not Kind.FINISH:
                continue
            rank = placed.places[node].rank
            if rank == self._rank and node.target is not deliver:
                self._copy([node])
            elif rank == self._rank and "result" in node.meta:
                (outputs[node.meta["result"]],) = fx.map_arg(node.args, self._values.__getitem__)  # type: ignore[misc]
            for destination, values in transfers.get(node, ()):
                specs, tag = list(map(TensorMeta.of, values)), tag + 1
                self.messages.append(_line(rank, destination, specs))
                if rank == self._rank:
                    transfer = Transfer(self._link, self.sizes, specs, destination, tag)
                    self.call("send", transfer.send, values, transfer=transfer)
                elif destination == self._rank:
                    transfer = Transfer(self._link, self.sizes, specs, rank, tag)
                    self.call("receive", transfer.receive, (), values, transfer=transfer)
        self.gm.graph.output(outputs).meta.update(output.meta)
        self.gm.recompile()


def _line(source: Any, destination: int, specs: Any) -> str:
    kinds = ", ".join(f"{spec.dtype} with {len(spec.shape)} dimensions" for spec in specs)
    return f"a message from {source} to stage {destination}: {kinds}"


def stage(
    partitioned: Partitioned,
    placements: Mapping[int, StageAssignment],
    sizes: Sequence[int],
    pipeline: Pipeline,
) -> Staged:
    """This rank's program. `sizes` has each microbatch's rows, `placements` a graph for each."""
    rank, placed = pipeline.rank, placements[sizes[0]]
    keys, link = _keys(placed.graph), Link(pipeline.group, pipeline.device)
    outlines = {
        tuple((n.target, each.places.get(n)) for n in _keys(each.graph))
        for each in placements.values()
    }
    assert len(outlines) == 1, "microbatches of different sizes must run the same ops"
    programs = {
        size: _microbatch_program(each, rank, each is placed) for size, each in placements.items()
    }
    own = programs[sizes[0]]

    needs: dict[Place, set[Place]] = {}
    for _, source, user in _crossings(placed):
        if source.kind is not Kind.FINISH:
            needs.setdefault(user, set()).add(source)
    lists = _tasks(placed, pipeline.schedule, len(sizes))
    has_tags = transport_for(pipeline.group, pipeline.device).has_tags

    writer = _OuterGraphWriter(placed, pipeline, link)
    read = {port.key for graph in own.graphs for port in graph.inputs}
    read |= {
        key for (source, _), parcel in own.parcels.items() if source.rank == rank for key in parcel
    }
    inputs, results = writer.loop_interface(read)
    combined = calls_of(placed.graph, combine)
    homes = {node.meta["input"].name: at for node, at in placed.homes.items()}
    loop = Loop(
        link,
        Totals(),
        writer.sizes,
        instructions(lists, needs, rank, has_tags),
        [(row, programs[size]) for row, size in zip(first_rows(sizes), sizes, strict=True)],
        first_row=keys[ir.placeholders(placed.graph)[-1]],
        repeated={
            key for node, key in keys.items() if is_each(node) and node.target is not combine
        },
        combined={keys[n]: n.meta["combine"] for n in combined if placed.places[n].rank == rank},
        symbols={keys[node]: symbol for node, symbol in _symbols(placed.graph).items()},
        inputs=[keys[node] for node in inputs],
        results=[keys[node] for node in results],
        absent=frozenset(name for name, at in homes.items() if at % placed.ranks != rank),
    )
    writer.call("pipeline", loop, inputs, results)
    writer.finish(placed.graph.output_node(), len(own.parcels) * len(sizes))
    writer.gm.meta.update(partitioned.gm.meta)

    parcels = sorted(own.parcels.items(), key=lambda item: item[0])
    messages = [
        _line(f"{s.kind.name} {s.stage}", to, parcel.values()) for (s, to), parcel in parcels
    ]

    def home(stage: int) -> Home:
        return Home(stage, placed.stages, pipeline.peers, pipeline.device.type)

    return Staged(
        **vars(replace(partitioned, gm=writer.gm)),
        loop=loop,
        homes={name: home(stage) for name, stage in homes.items()},
        result_homes={index: home(stage) for index, stage in placed.result_homes.items()},
        messages=[f"{len(sizes)} microbatches, {pipeline.schedule}", *messages, *writer.messages],
        peers=pipeline.peers,
        of_rank=lambda other: stage(partitioned, placements, sizes, replace(pipeline, rank=other)),
    )
