"""Decides where to take the sums over the ranks, so that there are as few as possible.

A term passes through any linear op, and terms that meet are summed once: the input gradients of
three projections, an adapter and its layer, attention and an MLP side by side. Every way from a
product to an op that needs the sum must cross a reduction, so the best places are a minimum cut.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence

from torch import fx

from spmd import ir
from spmd.partition.call import origin
from spmd.partition.placement import SUM, Shard
from spmd.partition.plan import Plan
from spmd.partition.propagate import elements
from spmd.partition.tensor.weights import results_of

# Ranks of different groups may have different batch sizes and must still cut alike. So a sum of
# activations costs as much as this many elements of gradients, and its own size only breaks ties.
_ACTIVATION = 1 << 22
_GRADIENT = _ACTIVATION // 4  # on top of its elements: gradients share a bucket
_TIES = 1 << 48
_END = "end"


def places_to_sum(plan: Plan, nodes: Sequence[fx.Node], axis: int) -> list[fx.Node]:
    """The values to reduce, given a plan for `nodes` that keeps each term for as long as it can."""
    network = _Network()
    terms: dict[fx.Node, None] = {}
    sources = []
    for node in nodes:
        if (step := plan.steps.get(node)) is None:
            continue
        made = [value for value, i in results_of(node) if step.produced[i][axis] == SUM]
        terms |= dict.fromkeys(made)
        is_source = False
        for i in step.read:
            value, wanted = step.call.operands[i], step.wanted[i][axis]
            if value in terms:
                for target in [(each, "in") for each in made] if wanted == SUM else [_END]:
                    network.link((value, "out"), target)
            is_term = wanted == SUM and value not in terms and _has_share(plan, value, axis)
            is_source |= is_term or isinstance(wanted, Shard)
        sources += made if is_source else []

    here = set(nodes)
    gradients = {value for value in terms if all(_takes_gradient(u, value) for u in value.users)}
    for value in terms:
        later = [user for user in value.users if user not in here]
        if any(user.op == "output" or origin(user).phase == "update" for user in later):
            network.link((value, "out"), _END)
        size = elements(value.meta["val"])
        cost = (_GRADIENT + size) * _TIES if value in gradients else _ACTIVATION * _TIES + size
        network.link((value, "in"), (value, "out"), cost)
    reached = network.saturate([(value, "in") for value in sources])
    cut = (v for v in terms if (v, "in") in reached and (v, "out") not in reached)
    return [value for value in cut if value not in gradients]


def _has_share(plan: Plan, value: fx.Node, axis: int) -> bool:
    placement = plan.produced(value)[axis]
    return placement == SUM or isinstance(placement, Shard)


def _takes_gradient(user: fx.Node, value: fx.Node) -> bool:
    if user.op != "output":
        return user.target is ir.read_grad
    results = zip(user.args[0], user.meta["results"], strict=True)  # type: ignore[arg-type]
    return all(result.role is ir.Role.GRADIENT for each, result in results if each is value)


class _Network:
    """A flow network, by the room that is left on each edge."""

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def link(self, tail: Hashable, head: Hashable, capacity: float = math.inf) -> None:
        self._room[tail][head] = capacity
        self._room[head].setdefault(tail, 0)

    def saturate(self, sources: list[Hashable]) -> set[Hashable]:
        """Sends all that can flow. Returns the sources' side of the cut that is nearest to them."""
        room = self._room
        for source in sources:
            while _END in (came_from := self._explore([source])):
                path, head = [], _END
                while (tail := came_from[head]) is not None:
                    path.append((tail, head))
                    head = tail  # type: ignore[assignment]
                flow = min(room[tail][head] for tail, head in path)
                for tail, step in path:
                    room[tail][step] -= flow
                    room[step][tail] += flow
        return set(self._explore(sources))

    def _explore(self, starts: Iterable[Hashable]) -> dict[Hashable, Hashable | None]:
        came_from: dict[Hashable, Hashable | None] = dict.fromkeys(starts)
        pending = deque(came_from)
        while pending and _END not in came_from:
            tail = pending.popleft()
            for head, room in self._room[tail].items():
                if room and head not in came_from:
                    came_from[head] = tail
                    pending.append(head)
        return came_from
