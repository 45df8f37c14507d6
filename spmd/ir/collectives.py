"""Communication in a graph. It is data until the last pass binds it to a transport.

The partitioner emits a *functional* collective for each tensor: `all_reduce` and `broadcast`, each
followed by `wait`, and the blocking `all_gather` and `reduce_scatter`. In those two, `sizes` gives
each rank's length along `dim`, and need not be even. A `group` is a process group's name.
`all_to_all` blocks too. It turns one such shard into another, along `new_dim` with `new_sizes`.
Where collectives run beside compute, those of activations then become `start_all_gather` and
`start_reduce_scatter`, which take equal shards along the first dimension and have a `wait`.

A mixture's tokens travel by `send_rows` and `return_rows`, which are all-to-alls with a `wait`.
Their sizes depend on data, and come from the blocking `exchange_counts`. That takes where each
expert's sorted rows end, and gives on the host the rows that this rank has for each rank's experts,
and below those the rows that each rank has for this one's.

Lowering merges most of them into `BucketedCollective`s. Each is a record of plain values, which
these nodes name. They run in the graph's order, and have no edges between them.

| Node | Meaning |
|---|---|
| `fill(terms, into=, layout=)` | Computes gradients into a collective's `source`. |
| `start(tensors, collective=)` | Starts it, on `tensors` unless it has a `source`. |
| `advance(collective=)` | Only for gradients: waits until `source` and `scratch` are free. |
| `finish(collective=)` | The one wait. Returns the results, which `getitem`s pick. |
| `check_kept(shards, collectives=)` | Finds the gathers whose last result is still right. |

A result with `meta["lives_in"]` lies in that buffer. A gather for an `"update"` has none: it writes
the other ranks' rows into its `tensors`. If its start is deferred to the next call, its finish
stands earlier in the graph, where that call first reads them.

Binding turns the nodes into `call_module`s. The accessors here work before and after it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, fx

from spmd._torch.distributed import FUNCTIONAL_NAMESPACE, functional, resolve_group
from spmd._torch.shapes import largest
from spmd.ir.meta import Purpose

ALIGNMENT = 64  # bytes


def resized(value: Tensor, dim: int, size: int) -> Tensor:
    return value.new_empty((*value.shape[:dim], size, *value.shape[dim + 1 :]))


# The transports give these their kernels.
_SHARDED = "(Tensor value, int dim, SymInt[] sizes, int rank, str group) -> Tensor"
torch.library.define("spmd::all_gather", _SHARDED)
torch.library.define("spmd::reduce_scatter", _SHARDED)
torch.library.define(
    "spmd::all_to_all",
    "(Tensor value, int dim, SymInt[] sizes, int new_dim, SymInt[] new_sizes, int rank, str group)"
    " -> Tensor",
)
torch.library.define("spmd::all_reduce", "(Tensor term, str group) -> Tensor")
torch.library.register_fake("spmd::all_reduce", lambda term, group: term.new_empty(term.shape))


@torch.library.register_fake("spmd::all_gather")
def _(shard: Tensor, dim: int, sizes: list[int], rank: int, group: str) -> Tensor:
    return resized(shard, dim, sum(sizes))


@torch.library.register_fake("spmd::reduce_scatter")
def _(term: Tensor, dim: int, sizes: list[int], rank: int, group: str) -> Tensor:
    return resized(term, dim, sizes[rank])


@torch.library.register_fake("spmd::all_to_all")
def _(
    shard: Tensor, dim: int, sizes: Any, new_dim: int, new_sizes: Any, rank: int, _: str
) -> Tensor:
    return resized(resized(shard, dim, sum(sizes)), new_dim, new_sizes[rank])


torch.library.define("spmd::exchange_counts", "(Tensor ends, int ranks, str group) -> Tensor")
torch.library.define("spmd::send_rows", "(Tensor rows, Tensor counts, str group) -> Tensor")
torch.library.define(
    "spmd::return_rows", "(Tensor rows, Tensor counts, SymInt length, str group) -> Tensor"
)


@torch.library.register_fake("spmd::exchange_counts")
def _(ends: Tensor, ranks: int, group: str) -> Tensor:
    return ends.new_empty(2, ranks, -(-len(ends) // ranks), device="cpu")


@torch.library.register_fake("spmd::send_rows")
def _(rows: Tensor, counts: Tensor, group: str) -> Tensor:
    return resized(rows, 0, torch.library.get_ctx().new_dynamic_size())  # type: ignore[arg-type]


@torch.library.register_fake("spmd::return_rows")
def _(rows: Tensor, counts: Tensor, length: int, group: str) -> Tensor:
    return resized(rows, 0, length)


exchange_counts = torch.ops.spmd.exchange_counts.default
send_rows = torch.ops.spmd.send_rows.default
return_rows = torch.ops.spmd.return_rows.default
all_to_all = torch.ops.spmd.all_to_all.default
all_gather = torch.ops.spmd.all_gather.default
reduce_scatter = torch.ops.spmd.reduce_scatter.default  # sums
all_reduce = functional.all_reduce.default
broadcast = functional.broadcast.default
start_all_gather = functional.all_gather_into_tensor.default
start_reduce_scatter = functional.reduce_scatter_tensor.default
wait = functional.wait_tensor.default
direct_sum = torch.ops.spmd.all_reduce.default  # blocks
COLLECTIVES: tuple[Any, ...]
COLLECTIVES = (all_gather, reduce_scatter, all_to_all, all_reduce, broadcast, wait, direct_sum)
COLLECTIVES += (exchange_counts, send_rows, return_rows)
# These go on reading their input until their wait. The other starts work on a copy.
READ_IN_FLIGHT = {start_all_gather: "all_gather", start_reduce_scatter: "reduce_scatter"}
READ_IN_FLIGHT |= dict.fromkeys((send_rows, return_rows), "all_to_all")


def aligned(numel: int, dtype: torch.dtype) -> int:
    step = max(1, ALIGNMENT // dtype.itemsize)
    return -(-numel // step) * step


def offsets(lengths: Iterable[int], dtype: torch.dtype) -> list[int]:
    """Where each length starts when they are laid end to end, then the total."""
    return [0, *itertools.accumulate(aligned(length, dtype) for length in lengths)]


@dataclass(eq=False)
class BufferAllocation:
    """Flat memory, held from the first node that lists it in `buffers` to its last reader."""

    numel: int
    dtype: torch.dtype
    device: torch.device
    is_shared: bool = False  # other ranks of the machine use it too
    in_arena: bool = True  # or else it is a new tensor at each start
    key: Hashable = None  # if set, it has an arena of its own, whose contents outlast the call
    offset: int = 0  # in the arena, in bytes

    @property
    def nbytes(self) -> int:
        return aligned(self.numel, self.dtype) * self.dtype.itemsize

    def __repr__(self) -> str:
        arena = "new" if not self.in_arena else "arena" if self.key is None else "kept"
        return f"{arena}[{self.offset}:{self.offset + self.nbytes}]"


@dataclass(frozen=True, eq=False)
class BucketedCollective:
    """One collective over several tensors. Those that shard do so along the first dimension."""

    kind: Literal["all_reduce", "reduce_scatter", "all_gather", "broadcast"]
    purpose: Purpose
    group: str
    dtype: torch.dtype
    device: torch.device
    shapes: Sequence[tuple[int, ...]]  # of the whole tensors
    rows: Sequence[tuple[int, ...]] = ()  # for each tensor, how many each rank has
    op: str | int = "sum"  # or a broadcast's source
    then: Sequence[str] = ()  # groups over which the result is summed as well
    is_written: bool = False  # the program goes on to change the shards that it gathers
    source: BufferAllocation | None = None  # holds the whole tensors, at `offsets`
    result: BufferAllocation | None = None
    scratch: BufferAllocation | None = None  # the transport's own

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize

    @property
    def offsets(self) -> list[int]:
        return offsets(map(math.prod, self.shapes), self.dtype)

    @property
    def shard_numels(self) -> list[int]:
        """Of each tensor's largest shard."""
        return [max(r) * math.prod(s[1:]) for s, r in zip(self.shapes, self.rows, strict=False)]

    def __repr__(self) -> str:
        """FX puts this in a graph's code, so it must parse."""
        given = {name: getattr(self, name) for name in ("then", "source", "result", "scratch")}
        given["op"] = self.op != "sum" and repr(self.op)
        rest = "".join(f", {name}={value}" for name, value in given.items() if value)
        return f"{self.kind}({self.purpose}, {self.group!r}, {self.dtype}, {self.shapes}{rest})"


def _lowered_op(name: str) -> Any:
    def op(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"collectives.{name} must be bound to a transport before it runs.")

    op.__name__ = op.__qualname__ = name
    return op


LOWERED = tuple(map(_lowered_op, ("fill", "start", "advance", "finish", "check_kept")))
fill, start, advance, finish, check_kept = LOWERED


def op_of(node: fx.Node) -> Any:
    """The node's target, as it was before binding."""
    return node.meta["unbound"][0] if "unbound" in node.meta else node.target


def arguments(node: fx.Node) -> dict[str, Any]:
    """The node's keyword arguments, as they were before binding."""
    return node.meta["unbound"][1] if "unbound" in node.meta else node.kwargs


def collective_of(node: fx.Node) -> BucketedCollective | None:
    """What a `start`, `advance` or `finish` belongs to."""
    return arguments(node)["collective"] if op_of(node) in (start, advance, finish) else None


def bucketed(graph: fx.Graph) -> dict[BucketedCollective, dict[Any, fx.Node]]:
    """The graph's bucketed collectives in order, each with its nodes by op."""
    found: dict[BucketedCollective, dict[Any, fx.Node]] = {}
    for node in graph.nodes:
        if collective := collective_of(node):
            found.setdefault(collective, {})[op_of(node)] = node
    return found


def buffers(node: fx.Node) -> list[BufferAllocation]:
    """The buffers in arenas that a node needs. Any other call lists them in `meta["buffers"]`."""
    if (c := collective_of(node)) is None:
        return [arguments(node)["into"]] if op_of(node) is fill else node.meta.get("buffers", [])
    held = [c.source, c.scratch, c.result]
    if c.purpose == "gradient" and op_of(node) is not start:
        held = held[:2] if op_of(node) is advance else held[2:]
    return [each for each in held if each is not None and each.in_arena]


def arena_sizes(held: Iterable[BufferAllocation]) -> dict[tuple[torch.device, Hashable], int]:
    """The bytes of each arena, by device and key."""
    needed: dict[tuple[torch.device, Hashable], int] = {}
    for each in held:
        arena = each.device, each.key
        needed[arena] = max(needed.get(arena, 0), each.offset + each.nbytes)
    return needed


@dataclass(frozen=True)
class Communication:
    """What prices a collective. `nbytes` counts whole tensors, gathered or not yet scattered."""

    node: fx.Node
    kind: str  # "all_reduce", "reduce_scatter", "all_gather", or another op's name
    group: str
    nbytes: int
    device: torch.device
    dtype: torch.dtype


def is_functional(op: Any) -> bool:
    """Whether the op is a functional collective, or the wait for one."""
    return op in COLLECTIVES or getattr(op, "namespace", None) == FUNCTIONAL_NAMESPACE


def communicates(node: fx.Node) -> bool:
    """Whether other ranks rely on the node. A call that is no collective says so in its `meta`."""
    is_lowered = op_of(node) in (start, advance, finish, check_kept)
    return is_lowered or is_functional(node.target) or "communicates" in node.meta


def group_of(node: fx.Node) -> str | None:
    """The group of a node that starts a functional collective."""
    if not is_functional(node.target):
        return None
    group = node.kwargs.get("group_name", node.args[-1])
    return group if isinstance(group, str) else None


def relative_ranks(group: str) -> list[int]:
    """What the groups of one mesh dimension have in common: how far apart their ranks are."""
    ranks = dist.get_process_group_ranks(resolve_group(group))
    return [rank - ranks[0] for rank in ranks]


def communications(graph: fx.Graph) -> list[Communication]:
    """The collectives in the order that they start, at any stage of the passes."""
    found = []
    for node in graph.nodes:
        if op_of(node) is start and (c := collective_of(node)):
            found.append(Communication(node, c.kind, c.group, c.nbytes, c.device, c.dtype))
            nbytes = c.nbytes // (len(c.rows[0]) if c.rows else 1)
            found += [
                Communication(node, "all_reduce", g, nbytes, c.device, c.dtype) for g in c.then
            ]
        elif (group := group_of(node)) is not None:
            values = [_tensors(each) for each in (node, *node.all_input_nodes)]
            nbytes = max(sum((largest(v.numel()) or 0) * v.itemsize for v in vs) for vs in values)
            first = next(iter(values[0]), torch.empty(0, dtype=torch.uint8, device="cpu"))
            kind = READ_IN_FLIGHT.get(node.target) or node.target.overloadpacket.__name__
            if node.target is exchange_counts:  # its result is on the host
                kind, first = "all_to_all", values[1][0]
            found.append(Communication(node, kind, group, nbytes, first.device, first.dtype))
    return found


def _tensors(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, Tensor)]
