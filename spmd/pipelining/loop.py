"""Runs one rank's share of the microbatches."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
from torch import Tensor, fx

from spmd import ir
from spmd._torch.shapes import largest
from spmd.comm import channel
from spmd.cost.memory import Memory, alias_root, output_bytes
from spmd.pipelining.messages import Link, Pending, Sizes, TensorMeta
from spmd.pipelining.microbatches import Combine
from spmd.pipelining.pieces import Key, Piece, StageGraph
from spmd.pipelining.places import Kind, Place
from spmd.pipelining.schedules import Instruction, Message, Task, Verb
from spmd.pipelining.totals import Totals


@dataclass
class MicrobatchProgram:
    """A rank's graphs and messages for microbatches of one size."""

    graphs: list[StageGraph] = field(default_factory=list)
    pieces: dict[Place, Piece] = field(default_factory=dict)  # of those, once they are lowered
    # What a place makes for a rank.
    parcels: dict[tuple[Place, int], dict[Key, TensorMeta]] = field(default_factory=dict)


@dataclass
class Loop:
    """A call takes the values of `inputs` and gives those of `results`.

    If a piece raises, its rank goes on communicating, with zeros, so that none is left waiting.
    All ranks then raise, before any state has changed.
    """

    link: Link
    totals: Totals
    sizes: Sizes  # those of the present call, shared with the transfers that follow
    instructions: list[Instruction]
    microbatches: list[tuple[int, MicrobatchProgram]]  # each with its first row
    first_row: Key
    repeated: set[Key]  # the values that each microbatch has its own of
    combined: dict[Key, Combine]
    symbols: dict[Key, sympy.Expr]
    inputs: list[Key]
    results: list[Key]
    absent: frozenset[str]  # the step's inputs that other ranks hold

    def __deepcopy__(self, memo: dict[int, Any]) -> Loop:
        return self

    @property
    def _distinct(self) -> list[MicrobatchProgram]:
        return list({id(program): program for _, program in self.microbatches}.values())

    @property
    def pieces(self) -> list[Piece]:
        return [piece for program in self._distinct for piece in program.pieces.values()]

    def graphs(self, with_strides: bool) -> list[fx.GraphModule]:
        """The graphs for the passes: the setup's, then one for each size of microbatch."""
        graphs = [each for program in self._distinct for each in program.graphs]
        made: dict[Any, Any] = {}
        seen: dict[Any, Any] = {}
        for each in graphs if with_strides else ():
            each.with_strides(made, seen)
        return [each.gm for each in graphs]

    def load(self, graphs: Sequence[fx.GraphModule], merges: bool) -> None:
        """Takes its pieces from what the passes have made of `graphs()`."""
        given = iter(graphs)
        for program in self._distinct:
            program.pieces = {}
            for each in program.graphs:
                program.pieces |= each.split(next(given), self.totals, merges)
        vars(self).pop("steps", None)

    @functools.cached_property
    def in_flight(self) -> list[int]:
        """For each of `graphs()`, the most microbatches whose activations a stage holds at once."""
        held: Counter[Any] = Counter()
        most: Counter[int] = Counter()
        for verb, task in self.instructions:
            if verb == "run" and isinstance(task, Task) and task.place.kind.repeats:
                graph, stage = self.program(task).graphs[-1], task.place.stage
                last = max(place for place in graph.places if place.stage == stage)
                held[id(graph), stage] += task.place.kind is Kind.FORWARD
                most[id(graph)] = max(most[id(graph)], held[id(graph), stage])
                held[id(graph), stage] -= task.place == last
        return [most[id(each)] for program in self._distinct for each in program.graphs]

    def program(self, task: Task) -> MicrobatchProgram:
        return self.microbatches[task.microbatch or 0][1]

    def parcel(self, message: Message) -> dict[Key, TensorMeta]:
        return self.program(message.source).parcels[message.source.place, message.rank]

    def _names(self, keys: Any, task: Task) -> list[tuple[Key, int | None]]:
        """A key that is text names what a microbatch passes from one of its pieces to another."""
        return [
            (key, task.microbatch if isinstance(key, str) or key in self.repeated else None)
            for key in keys
        ]

    @functools.cached_property
    def steps(self) -> list[tuple[Verb, Any, list[Any], list[Any], list[Any]]]:
        """Each instruction with the values that it reads, makes, and is the last to read."""
        steps: list[Any] = []
        later: set[Any] = {(key, None) for key in self.results}
        for verb, what in reversed(self.instructions):
            reads, makes = [], []
            if isinstance(what, Message):
                names = self._names(self.parcel(what), what.source)
                reads, makes = names * (verb == "send"), names * (verb == "receive")
            elif what.place.kind is Kind.COLLECT:
                makes = self._names(self.combined, what)
            elif piece := self.program(what).pieces.get(what.place):
                reads, makes = self._names(piece.inputs, what), self._names(piece.outputs, what)
            else:
                continue
            steps.append((verb, what, reads, makes, list({*reads, *makes} - later)))
            later.update(reads)
        return steps[::-1]

    def predict_memory(self, gm: fx.GraphModule, predict: Callable[..., Memory]) -> Memory:
        """The memory of `gm`, which calls the loop. `predict` gives that of any one graph."""
        pieces = {id(piece): predict(piece.gm) for piece in self.pieces}
        call = next(node for node in gm.graph.nodes if node.meta.get("runtime") is self)
        given = zip(self.inputs, call.all_input_nodes, strict=True)
        sizes = {self.symbols[k]: largest(n.meta["val"]) for k, n in given if k in self.symbols}
        peak = 0
        for _, piece, values, totals in self.held(sizes):
            rise = pieces[id(piece)].peak - pieces[id(piece)].before[0] if piece else 0
            peak = max(peak, values + totals + rise)
        call.meta["workspace"] = max(peak - output_bytes(call), 0)  # `predict` counts the results
        memory = predict(gm)
        parts = [memory, *pieces.values()]
        return replace(
            memory,
            unbounded=[node for each in parts for node in each.unbounded],
            sizes={expr: size for each in parts for expr, size in each.sizes.items()},
        )

    def held(self, sizes: Any) -> Iterator[tuple[Instruction, Piece | None, int, int]]:
        """Each step, with its piece and the bytes of values and of totals that are held for it.

        Those leave out the loop's inputs, and what the piece makes.
        """
        alive: dict[Any, tuple[Any, int]] = {}  # by value or message: its memory, and the bytes
        totals: dict[Any, int] = {}
        for verb, what, reads, makes, ends in self.steps:
            piece, made = None, list[tuple[Any, int]]()
            if isinstance(what, Message):
                parcel = self.parcel(what).items()
                nbytes = {key: spec.empty(sizes, "meta").nbytes for key, spec in parcel}
                if verb in ("send", "listen"):  # a value may be copied to be sent
                    alive[what] = what, sum(n for k, n in nbytes.items() if k not in self.inputs)
                else:
                    made, ends = [*zip(makes, nbytes.values(), strict=False)], [*ends, what]
            elif piece := self.program(what).pieces.get(what.place):
                outputs: Any = piece.gm.graph.output_node().args[0]
                given = dict(zip(ir.placeholders(piece.gm.graph), reads, strict=True))
                for node in map(alias_root, outputs):  # views share the memory of what they view
                    own = (what, node), output_bytes(node)
                    made.append(alive.get(given[node], (None, 0)) if node in given else own)
                for key, node in piece.totals.items():
                    is_joined = self.combined[key].kind == "rows"
                    totals[key, is_joined and what] = output_bytes(node)
            else:  # rows are copied to be joined
                alive[what] = what, sum(n for (_, rows), n in totals.items() if rows)
                ends = [*ends, what]
            yield (verb, what), piece, sum(dict(alive.values()).values()), sum(totals.values())
            alive.update(zip(makes, made, strict=False))
            for name in ends:
                alive.pop(name, None)

    def _compute(self, task: Task, args: list[Any], sizes: Sizes) -> Sequence[Any]:
        if task.place.kind is Kind.COLLECT:
            return [self.totals.take(key, how, sizes) for key, how in self.combined.items()]
        return self.program(task).pieces[task.place].run(*args)

    def __call__(self, *args: Any) -> list[Tensor]:
        values: dict[Any, Any] = {
            (key, None): arg for key, arg in zip(self.inputs, args, strict=True)
        }
        sizes = self.sizes
        sizes.clear()
        sizes.update({symbol: values[key, None] for key, symbol in self.symbols.items()})
        values.update({(self.first_row, i): row for i, (row, _) in enumerate(self.microbatches)})
        pending: dict[Message, Pending] = {}
        counts: dict[int | None, dict[str, Tensor]] = {}  # of each microbatch's routings
        failure: Exception | None = None
        self.totals.values.clear()
        self.link.connect()
        for verb, what, reads, makes, ends in self.steps:
            made: Sequence[Any] = ()
            if verb == "run":
                piece = self.program(what).pieces.get(what.place)
                if piece is not None:
                    piece.drain.reset(counts.setdefault(what.microbatch, {}))
                try:
                    if failure is None:
                        made = self._compute(what, [values[name] for name in reads], sizes)
                except Exception as error:
                    failure = _explained(error, what)
                if failure is not None and piece is not None:
                    piece.drain.run_the_rest(sizes)
            elif verb == "send":
                if failure is None:
                    made = [values[name] for name in reads]
                else:
                    made = [spec.empty(sizes).zero_() for spec in self.parcel(what).values()]
                pending[what] = self.link.send(made, what.rank, what.tag)
            elif verb == "sent":
                pending.pop(what).wait()
            elif verb == "listen":
                specs, rank = list(self.parcel(what).values()), what.source.place.rank
                pending[what] = self.link.listen(specs, sizes, rank, what.tag)
            elif verb == "receive":
                made = self.link.receive(list(self.parcel(what).values()), pending.pop(what))
            values.update(zip(makes, made, strict=False))
            for name in ends:
                values.pop(name, None)
        with channel().together("The pipeline"):
            if failure is not None:
                self.totals.values.clear()
                raise failure
        return [values[key, None] for key in self.results]


def _explained(error: Exception, task: Task) -> Exception:
    if task.place.kind.repeats and error.args and isinstance(error.args[0], str):
        part = "forward" if task.place.kind is Kind.FORWARD else "backward"
        where = f"in the {part} pass of stage {task.place.stage}, microbatch {task.microbatch}"
        error.args = (f"{error.args[0]} ({where})", *error.args[1:])
    return error
