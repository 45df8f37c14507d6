"""Plans one arena for every buffer that collectives use, so that a step allocates none of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from spmd.fx import get_output_node
from spmd.passes.context import Context
from spmd.passes.effects import Effects
from spmd.passes.nodes import insert_op
from spmd.ranks import shared_memory

ALIGNMENT = 64  # bytes


def aligned(numel: int, dtype: torch.dtype) -> int:
    step = max(1, ALIGNMENT // dtype.itemsize)
    return -(-numel // step) * step


def carve(flat: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    """Part of a flat tensor, with a storage of its own: nothing can tell that it is shared."""
    first = (flat.storage_offset() + start) * flat.dtype.itemsize
    storage = flat.untyped_storage()[first : first + math.prod(shape) * flat.dtype.itemsize]
    return flat.new_empty(0).set_(storage).view(tuple(shape))


def allocate(nbytes: int, device: torch.device, is_shared: bool) -> Tensor:
    if is_shared:
        return shared_memory.allocate(nbytes)
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


@dataclass
class Home:
    """Memory outside the arena, whose contents last from one call to the next."""

    memory: Tensor
    is_filled: bool = False


@dataclass(eq=False)
class Lease:
    """Flat memory that is needed for part of a step.

    It is held from the first to the last node that lists it in `meta["leases"]`, and for as long
    as a value that names it in `meta["lives_in"]` is read. A lease with a `key` is held for good
    instead, in a `home` that it shares with other programs' leases of that key.
    """

    numel: int
    dtype: torch.dtype
    device: torch.device
    offset: int = 0  # in the arena, in bytes
    key: Hashable = None
    is_shared: bool = False  # other ranks of the machine use it too
    memory: Tensor = field(init=False, repr=False)
    home: Home = field(init=False, repr=False)

    @property
    def nbytes(self) -> int:
        return aligned(self.numel, self.dtype) * self.dtype.itemsize

    def attach(self, arena: Tensor) -> None:
        self.memory = arena[self.offset : self.offset + self.nbytes].view(self.dtype)[: self.numel]


def room_for(leases: Iterable[Lease]) -> dict[tuple[torch.device, Hashable], int]:
    """The bytes of each device's arena, whose key is None, and of each home."""
    needed: dict[tuple[torch.device, Hashable], int] = {}
    for lease in leases:
        place = lease.device, lease.key
        needed[place] = max(needed.get(place, 0), lease.offset + lease.nbytes)
    return needed


def plan_memory(gm: fx.GraphModule, context: Context) -> None:
    """Give each lease an offset. Leases that are never held together share memory."""
    _copy_returned_values(gm.graph)
    effects = Effects(gm.graph)
    position = {node: index for index, node in enumerate(gm.graph.nodes)}
    uses: dict[Lease, list[int]] = {}
    for node, index in position.items():
        for lease in node.meta.get("leases", ()):
            uses.setdefault(lease, []).append(index)
        if "lives_in" in node.meta:
            uses[node.meta["lives_in"]] += [position[each] for each in effects.readers(node)]

    span = {
        lease: (min(indices), max(indices)) for lease, indices in uses.items() if lease.key is None
    }
    exact = {lease: lease.nbytes for lease in span}
    evened = _evened(exact)
    counts = Counter(evened.values())
    # Largest first; or the blocks' many equal leases first, on a grid that odd ones cannot shift.
    bulk = {lease: size * counts[size] for lease, size in evened.items()}
    tries = (exact, exact), (evened, evened), (evened, bulk)
    plans = [_first_fit(span, sizes, weights) for sizes, weights in tries]
    best = min(plans, key=lambda plan: max((at + exact[k] for k, at in plan.items()), default=0))
    for lease, offset in best.items():
        lease.offset = offset


def _evened(sizes: dict[Lease, int]) -> dict[Lease, int]:
    """Rounds nearly equal sizes up to one, so that each can take the place of any other."""
    evened, common = {}, 0
    for lease in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if not common or sizes[lease] < 0.8 * common:
            common = sizes[lease]
        evened[lease] = common
    return evened


def _first_fit(
    span: dict[Lease, tuple[int, int]], sizes: dict[Lease, int], weights: dict[Lease, int]
) -> dict[Lease, int]:
    offsets: dict[Lease, int] = {}
    for lease in sorted(span, key=lambda lease: (-weights[lease], span[lease])):
        first, last = span[lease]
        rivals = [
            other
            for other in offsets
            if other.device == lease.device and span[other][0] <= last and first <= span[other][1]
        ]
        offset = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[lease] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[lease] = offset
    return offsets


def _copy_returned_values(graph: fx.Graph) -> None:
    """The next step overwrites the arena, so the user gets no view of it, nor of any bucket."""
    effects = Effects(graph)
    output = get_output_node(graph)
    for node in output.all_input_nodes:
        if any("lives_in" in root.meta or "slot" in root.meta for root in effects.roots(node)):
            with graph.inserting_before(output):
                copy = insert_op(graph, torch.ops.aten.clone.default, (node,), like=node)
            copy.meta["eager"] = True
            output.replace_input_with(node, copy)
