"""The routing of a mixture of experts: ops that are row-wise as a whole, though a sort is not.

`route` sorts the tokens' choices by expert. The other ops each take one of its results, as their
last tensor, and together with any row-wise ops between them they make up one routing:

| Op | Gives |
|---|---|
| `route(ids, count, group)` | The sorted ids, their order, its inverse, and each expert's end. |
| `dispatch(x, order, k)` | A row of `x` for each of its `k` choices, sorted. |
| `expert_mm(rows, weight, experts)` | Each row times its expert's matrix. |
| `expert_lookup(table, experts)` | Each row's entry, such as its expert's bias. |
| `combine(rows, inverse, k)` | The rows in the tokens' order, with each `k` summed. |
| `expert_outer(left, right, experts, size)` | For each expert, `left.T @ right` over its rows. |
| `expert_sum(rows, experts, size)` | For each expert, the sum of its rows. |

Nothing else sees the sorted rows. So a rank may sort its own tokens alone, if all these ops take
the same ones. With a `group`, the weights are shards, and the rows travel to its ranks and back.

`lower_routing` leaves only `route`, plain indexing, `grouped_mm` and the collectives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

EXPERTS, ORDER, INVERSE, ENDS = range(4)  # the results of `route`


def _op(schema: str, fake: Callable[..., Any], run: Any = None, is_kernel: bool = False) -> Any:
    name, bracket, arguments = schema.partition("(")
    tags = [torch.Tag.needs_exact_strides] * is_kernel
    torch.library.define(f"spmd::{name}", bracket + arguments, tags=tags)
    torch.library.register_fake(f"spmd::{name}", fake)
    if run is not None:
        torch.library.impl(f"spmd::{name}", "CompositeExplicitAutograd", run)
    return getattr(torch.ops.spmd, name).default


def _ends(experts: Tensor, count: int) -> Tensor:
    each = torch.arange(count, dtype=experts.dtype, device=experts.device)
    return torch.searchsorted(experts, each, right=True, out_int32=True)


def _route(ids: Tensor, count: int, group: str) -> tuple[Tensor, ...]:
    experts, order = ids.contiguous().sort(stable=True)
    places = torch.arange(len(ids), device=ids.device)
    return experts, order, torch.empty_like(order).scatter_(0, order, places), _ends(experts, count)


def _new_route(ids: Tensor, count: int, group: str) -> tuple[Tensor, ...]:
    sorted_ = (ids.new_empty(ids.shape, dtype=each) for each in (ids.dtype, *[torch.int64] * 2))
    return *sorted_, ids.new_empty(count, dtype=torch.int32)


def _rows(like: Tensor, count: Any) -> Tensor:
    return like.new_empty(count, *like.shape[1:])


def new_grouped(left: Tensor, right: Tensor, ends: Tensor, host_ends: Any = None) -> Tensor:
    groups = ends.shape if right.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _arrivals(counts: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    arriving = counts[1, :, :count]
    ids = torch.arange(count, device=device).repeat(len(arriving))
    repeats = arriving.flatten().to(device, non_blocking=True)
    ids = ids.repeat_interleave(repeats, output_size=int(arriving.sum()))
    return ids, arriving.sum(0).cumsum(0, dtype=torch.int32)


def _new_arrivals(counts: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    return counts.new_empty(rows, dtype=torch.int64, device=device), counts.new_empty(count)


route = _op(
    "route(Tensor ids, int count, str group) -> (Tensor, Tensor, Tensor, Tensor)",
    _new_route,
    _route,
    is_kernel=True,
)
dispatch = _op(
    "dispatch(Tensor x, Tensor order, int k) -> Tensor",
    lambda x, order, k: _rows(x, order.shape[0]),
    lambda x, order, k: x[order // k],
)
combine = _op(
    "combine(Tensor rows, Tensor inverse, int k) -> Tensor",
    lambda rows, inverse, k: _rows(rows, rows.shape[0] // k),
    lambda rows, inverse, k: rows[inverse].unflatten(0, (len(rows) // k, k)).sum(1).to(rows.dtype),
)
expert_mm = _op(
    "expert_mm(Tensor rows, Tensor weight, Tensor experts) -> Tensor",
    lambda rows, weight, experts: rows.new_empty(rows.shape[0], weight.shape[2]),
    lambda rows, weight, experts: grouped_mm(rows, weight, _ends(experts, len(weight)), None),
)
expert_lookup = _op(
    "expert_lookup(Tensor table, Tensor experts) -> Tensor",
    lambda table, experts: _rows(table, experts.shape[0]),
    lambda table, experts: table[experts],
)
expert_outer = _op(
    "expert_outer(Tensor left, Tensor right, Tensor experts, SymInt[] size) -> Tensor",
    lambda left, right, experts, size: left.new_empty(size),
    lambda left, right, experts, size: grouped_mm(left.t(), right, _ends(experts, size[0]), None),
)
expert_sum = _op(
    "expert_sum(Tensor rows, Tensor experts, SymInt[] size) -> Tensor",
    lambda rows, experts, size: rows.new_empty(size),
    lambda rows, experts, size: rows.new_zeros(size).index_put_((experts,), rows, True),
)
# As `aten._grouped_mm`, for any dtype and strides. `backends` gives it its kernel.
grouped_mm: Any = _op(
    "grouped_mm(Tensor left, Tensor right, Tensor ends, Tensor? host_ends) -> Tensor",
    new_grouped,
    is_kernel=True,
)
# From `exchange_counts`: which of this rank's `count` experts each row that arrives is for, and
# on the host where each one's rows will end.
arrivals = _op(
    "arrivals(Tensor counts, int count, Device device) -> (Tensor, Tensor)",
    _new_arrivals,
    _arrivals,
)

# For each op: how many of its first operands are sorted rows, and whether its result is.
ROUTED: dict[Any, tuple[int, bool]] = {
    dispatch: (0, True),
    expert_lookup: (0, True),
    expert_mm: (1, True),
    combine: (1, False),
    expert_sum: (1, False),
    expert_outer: (2, False),
}
WEIGHTS: dict[Any, int] = {expert_mm: 1, expert_lookup: 0}  # the operand that experts each own


def members(node: fx.Node) -> list[fx.Node]:
    """The ops that take a `route`'s results, in order."""
    return sorted({op for item in node.users for op in item.users if op.target in ROUTED})
