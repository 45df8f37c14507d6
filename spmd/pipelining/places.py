"""Gives each node of a microbatch's graph a rank and a part of the step to run in.

Any choice gives the same result, since a value is sent to wherever it is needed. A good choice
sends little: activations and their gradients, a tied weight, and the scalars of clipping.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd import ir
from spmd.ir import Role, collectives
from spmd.ir.effects import is_collective
from spmd.ir.nodes import ancestors
from spmd.partition.call import elements, origin
from spmd.pipelining import rewrites
from spmd.pipelining.cuts import Cuts, first_uses
from spmd.pipelining.microbatches import combine, is_each, is_random
from spmd.pipelining.split import copy_to_users, is_tensor, is_view_or_size, leader


class Kind(enum.IntEnum):
    START = 0  # a rank's inputs, and its gathers of sharded parameters
    SETUP = 1  # once, before the microbatches
    FORWARD = 2
    BACKWARD = 3
    WEIGHTS = 4  # the part of a backward pass that no other stage waits for
    COLLECT = 5  # the microbatches' results become the batch's
    FINISH = 6  # once, after the microbatches: clipping and the update

    @property
    def repeats(self) -> bool:
        return Kind.FORWARD <= self <= Kind.WEIGHTS


class Place(NamedTuple):
    kind: Kind
    rank: int
    stage: int = 0  # or in the setup, how many messages in turn come before it


def deliver(*values: Any) -> None:
    """The target of a node that needs a value on one rank, for the result in `meta["result"]`."""


class StageAssignment:
    """Rewrites `graph` so that each op has one place. Its output becomes `deliver` nodes."""

    def __init__(
        self,
        graph: fx.Graph,
        cuts: Cuts,
        stages: int,
        ranks: int,
        known: Mapping[str, int],
        is_foreign: Callable[[fx.Node], bool],
        splits_backward: bool,
        scattered: Collection[str] = (),
    ) -> None:
        self.graph, self.stages, self.ranks = graph, stages, ranks
        self.places: dict[fx.Node, Place] = {}
        self.homes: dict[fx.Node, int] = {}  # the stage of each input that is not on all ranks
        self.result_homes: dict[int, int] = {}  # and of each such output
        self._cuts, self._is_foreign = cuts, is_foreign
        self._named = {source.name: node for node, source in ir.inputs(graph).items()}
        self._writes: dict[Any, fx.Node] = {n.args[0]: n for n in graph.nodes if ir.is_write(n)}
        rewrites.split_convolutions(graph)
        self._find_homes(known)
        self._find_cheap()
        self._place_each(splits_backward, scattered)
        self._settle_buffers()
        rewrites.split_norms(graph, self._once_ranks())
        self._place_once()
        self._place_results()
        copy_to_users(graph, self.places, self._place_for)
        self._order_setup()

    def source(self, node: fx.Node) -> Place | None:
        """Where a value becomes available. None for an input that all ranks have."""
        if node.op == "placeholder":
            return Place(Kind.START, self.homes[node] % self.ranks) if node in self.homes else None
        place = self.places[node]
        return Place(Kind.COLLECT, place.rank) if node.target is combine else place

    def _home_of(self, what: ir.Input | ir.Result, value: Any) -> int | None:
        """Gradients and optimizer state go with their tensor. Python reads counts on all ranks."""
        is_owned = what.role is Role.GRADIENT or (
            what.role is Role.OPTIMIZER and is_tensor(value) and value.meta["val"].ndim
        )
        return self.homes.get(self._named.get(what.owner or "")) if is_owned else None  # type: ignore[arg-type]

    def _find_homes(self, known: Mapping[str, int]) -> None:
        inputs, homes = ir.inputs(self.graph), self.homes
        homes.update(first_uses(self.graph, self._cuts))
        for node, source in inputs.items():
            if source.role <= Role.BUFFER and source.name in known:
                homes.setdefault(node, known[source.name])
        # An unused parameter goes with what it is made from, as an average of weights is, or else
        # with its neighbour.
        nearest = dict(homes)
        for node in self.graph.nodes:
            if sources := [arg for arg in node.all_input_nodes if arg in nearest]:
                nearest[node] = nearest[max(sources, key=_elements)]
        latest = 0
        for node, source in inputs.items():
            if source.role is Role.PARAMETER:
                latest = homes.setdefault(node, nearest.get(self._writes.get(node), latest))  # type: ignore[arg-type]
        for node, source in inputs.items():
            if (home := self._home_of(source, node)) is not None:
                homes[node] = home

    def _find_cheap(self) -> None:
        """What any rank can work out for itself from the batch and from constants."""
        while True:
            cheap = self._cheap = set[fx.Node]()
            for node in self.graph.nodes:
                if node.op == "placeholder":
                    is_cheap = node not in self.homes
                elif self._is_foreign(node):
                    is_cheap = True  # it is no part of one stage, so all ranks run it
                else:
                    is_cheap = cheap.issuperset(node.all_input_nodes) and not (
                        node.meta.get("costly") or is_random(node) or node.target is combine
                    )
                if is_cheap and node.op != "output":
                    cheap.add(node)
            learned = [
                node
                for node, write in self._writes.items()
                if node in cheap and _is_buffer(node) and write not in cheap
            ]
            if not learned:
                return
            self.homes.update(
                {node: min(map(self._cuts.stage_of, _readers(node))) for node in learned}
            )

    def _is_made_where_used(self, node: fx.Node) -> bool:
        return node in self._cheap or is_view_or_size(node)

    def _place_each(self, splits_backward: bool, scattered: Collection[str]) -> None:
        """Places a microbatch's ops. Turns count the forward pass's stages, then the backward's."""
        last = 2 * self.stages - 1
        turns: dict[fx.Node, int] = {}
        for node in self.graph.nodes:
            if not (is_each(node) or node.target is combine):
                continue
            earlier = (turns.get(arg, -1) for arg in node.all_input_nodes if is_each(arg))
            turn = turns[node] = max(earlier, default=-1)
            is_fetched_again = "moves_tokens" in node.meta and origin(node).phase == "backward"
            is_sent = is_collective(node) and not is_fetched_again
            follows = leader(node) or is_sent or node.target is combine
            if (turn < 0 or not follows) and not self._is_made_where_used(node):
                stage = self._cuts.stage_of(node)
                turns[node] = max(turn, last - stage if origin(node).phase == "backward" else stage)
        rewrites.merge_sums(self.graph, turns, scattered)

        awaited: dict[fx.Node, int] = {}  # the last turn that needs the value
        for node in reversed(self.graph.nodes):
            if node not in turns:
                continue
            users = [user for user in node.users if user in turns]
            awaited[node] = max((awaited[user] for user in users), default=-1)
            if not self._is_made_where_used(node):
                awaited[node] = max(awaited[node], turns[node])
        for node in self.graph.nodes:
            if node not in turns or self._is_made_where_used(node):
                continue
            turn = turns[node]
            kind, stage = (
                (Kind.FORWARD, turn) if turn < self.stages else (Kind.BACKWARD, last - turn)
            )
            if splits_backward and kind is Kind.BACKWARD and awaited[node] == turn:
                kind = Kind.WEIGHTS
            self.places[node] = self.places.get(leader(node)) or Place(
                kind, stage % self.ranks, stage
            )

    def _settle_buffers(self) -> None:
        """A buffer that one stage reads lives there. One that several read stays on all ranks."""
        stages: dict[fx.Node, set[int]] = {}
        for node in reversed(self.graph.nodes):
            if node in self.places:
                stages[node] = {self.places[node].stage}
            elif ir.is_write(node):
                stages[node] = set()
            elif self._is_made_where_used(node):
                stages[node] = set().union(*(stages[user] for user in node.users))
            else:
                stages[node] = {self._cuts.stage_of(node)}
            if _is_buffer(node) and node not in self.homes and len(stages[node]) == 1:
                self.homes[node] = min(stages[node])

    def _once_ranks(self) -> dict[fx.Node, int]:
        """An op of a module runs on that module's stage, and others with their largest operand."""
        ranks = {node: stage % self.ranks for node, stage in self.homes.items()}
        for node in self.graph.nodes:
            if node in self.places:
                ranks[node] = self.places[node].rank
            if node in ranks or node in self._cheap or node.op != "call_function":
                continue
            sources = [arg for arg in node.all_input_nodes if arg in ranks]
            sources = [arg for arg in sources if arg not in self._cheap]
            roles = [arg.meta["input"].role for arg in sources if arg.op == "placeholder"]
            follows = (
                leader(node)
                or is_collective(node)
                or is_view_or_size(node)
                or Role.GRADIENT in roles
            )
            has_stage = origin(node).module and origin(node).phase != "update" and not follows
            if has_stage or not sources:
                ranks[node] = self._cuts.stage_of(node) % self.ranks
            else:
                ranks[node] = ranks[max(sources, key=lambda arg: (_elements(arg), -ranks[arg]))]
        return ranks

    def _place_once(self) -> None:
        early = self._early = set(ancestors(filter(is_each, self.graph.nodes)))
        for node in self.graph.nodes:
            if leader(node) in early:
                early.add(node)
        for node, rank in self._once_ranks().items():
            is_op = node.op == "call_function" and not ir.is_write(node)
            if is_op and node not in self.places and not self._is_made_where_used(node):
                self.places[node] = Place(Kind.SETUP if node in early else Kind.FINISH, rank)

    def _ranks_holding(self, stage: int | None) -> list[int]:
        return list(range(self.ranks)) if stage is None else [stage % self.ranks]

    def _place_results(self) -> None:
        graph, output = self.graph, self.graph.output_node()

        def need(value: Any, rank: int, **meta: Any) -> None:
            node = graph.call_function(deliver, (value,))
            node.meta.update(meta)
            self.places[node] = Place(Kind.FINISH, rank)

        values: Any = output.args[0]
        with graph.inserting_before(output):
            for node in list(graph.nodes):
                if self._is_foreign(node) and node.target is collectives.wait:
                    for rank in range(self.ranks):
                        need(node, rank)
                elif node in self._cheap and node.op != "placeholder" and not node.users:
                    self._keep(node)
            for target, write in self._writes.items():
                for rank in self._ranks_holding(self.homes.get(target)):
                    self.places[graph.node_copy(write)] = Place(Kind.FINISH, rank)
                graph.erase_node(write)
            for index, (value, result) in enumerate(
                zip(values, output.meta["results"], strict=True)
            ):
                if (home := self._home_of(result, value)) is not None:
                    self.result_homes[index] = home
                for rank in self._ranks_holding(home):
                    need(value, rank, result=index)
        output.args = ([],)

    def _keep(self, node: fx.Node) -> None:
        """Places an op that runs for its effect alone, such as an assertion."""
        if is_each(node):
            self.places[node] = Place(Kind.FORWARD, 0, 0)
        elif not (self._is_foreign(node) or ir.is_write(node)):
            self.places[node] = Place(Kind.SETUP, 0)

    def _place_for(self, node: fx.Node, user: Place) -> Place:
        if is_view_or_size(node) or is_each(node):
            return user
        is_early = node in self._early or user.kind is not Kind.FINISH
        return Place(Kind.SETUP if is_early else Kind.FINISH, user.rank)

    def _order_setup(self) -> None:
        """Divides the setup where one rank has to wait for another."""
        places = self.places
        setup = [n for n in self.graph.nodes if n in places and places[n].kind is Kind.SETUP]
        local: dict[fx.Node, list[fx.Node]] = {}  # made from the rank's own state alone, and how
        for node in setup:
            rank, index = places[node].rank, 0
            for arg in node.all_input_nodes:
                if (source := self.source(arg)) is not None:
                    waits = source.rank != rank or (self._is_foreign(node) and not leader(node))
                    index = max(index, source.stage + waits)
            places[node] = Place(Kind.SETUP, rank, index)
            if not index and all(arg in local or arg in self.homes for arg in node.all_input_nodes):
                local[node] = [
                    node,
                    *(n for arg in node.all_input_nodes for n in local.get(arg, ())),
                ]
        for node, chain in local.items():
            if node.target is collectives.all_gather and node.meta.get("purpose") == "parameter":
                places.update(dict.fromkeys(chain, Place(Kind.START, places[node].rank)))
        for node in filter(is_view_or_size, setup):
            del places[node]
        copy_to_users(self.graph, places, lambda node, user: user)


def _elements(node: fx.Node) -> int:
    value = node.meta["val"]
    values = value if isinstance(value, list | tuple) else [value]
    return sum(elements(each) for each in values if isinstance(each, torch.Tensor))


def _is_buffer(node: fx.Node) -> bool:
    return node.op == "placeholder" and node.meta["input"].role is Role.BUFFER


def _readers(buffer: fx.Node) -> list[fx.Node]:
    """Its first users, after the broadcast that gives it rank 0's value."""
    found = []
    for user in buffer.users:
        found += _readers(user) if is_collective(user) and is_tensor(user) else [user]
    return found or [buffer]
