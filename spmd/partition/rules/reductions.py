"""Rules for reductions and scans."""

from __future__ import annotations

import math
from typing import Any

import torch

from spmd.partition.call import Call
from spmd.partition.placement import SUM, Partial
from spmd.partition.rule import Builder, Rule
from spmd.partition.rules.elementwise import pointwise
from spmd.partition.rules.shapes import along, dims_of, except_for, without


def _reduction(combine: Partial | None = None, **options: Any) -> Builder:
    """Without a way to `combine` the ranks' results, the reduced dimensions must be whole."""

    def build(call: Call) -> Rule:
        ndim = len(call.input_shapes[0])
        dims = dims_of(call.get("dim"), ndim)
        output = (except_for if call.get("keepdim") else without)(dims, ndim)
        source = range(ndim) if combine else except_for(dims, ndim)
        return Rule([source], [output] * len(call.outputs), combine=combine or SUM, **options)

    return build


def _extreme(combine: Partial) -> Builder:
    def build(call: Call) -> Rule | None:
        if "other" in call.arguments:
            return pointwise()(call)
        return _reduction()(call) if len(call.outputs) > 1 else _reduction(combine)(call)

    return build


def _truth(combine: Partial) -> Builder:
    """To `any` and `all`, unlike other reductions, an empty list of dimensions means none."""
    return lambda call: (pointwise() if call.get("dim") == [] else _reduction(combine))(call)


def _norm(call: Call) -> Rule | None:
    order = call.arguments["ord"]
    if not isinstance(order, int | float) or order < 0 or order == math.inf:
        return _reduction()(call)
    return _reduction(SUM if order in (0, 1) else Partial("norm", float(order)))(call)


def _histogram(call: Call) -> Rule | None:
    """Without bounds, the bins follow from all of the values."""
    is_bounded = call["min"] != call["max"]
    return Rule([range(len(call.input_shapes[0]))], [[None]]) if is_bounded else None


def lowest_or_highest(dtype: torch.dtype, kind: str) -> float:
    """The element that changes no maximum, or no minimum."""
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point:
        return math.inf if kind == "min" else -math.inf
    return torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min


_MAX, _MIN = Partial("max"), Partial("min")

RULES: dict[str, Builder] = {
    **dict.fromkeys(["argmax", "argmin", "prod", "logsumexp"], _reduction()),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _reduction()),
    **dict.fromkeys(["_softmax", "_log_softmax", "_safe_softmax"], along()),
    **dict.fromkeys(
        ["sort", "topk", "cumprod", "cummax", "cummin", "logcumsumexp", "glu"], along()
    ),
    **dict.fromkeys(["cumsum", "glu_backward"], along(linear_in=(0,))),
    "_softmax_backward_data": along(linear_in=(0,)),
    "_log_softmax_backward_data": along(linear_in=(0,)),
    "sum": _reduction(SUM, linear_in=(0,)),
    "histc": _histogram,
    "nansum": _reduction(SUM),
    "mean": _reduction(linear_in=(0,)),
    "amax": _reduction(_MAX),
    "amin": _reduction(_MIN),
    "max": _extreme(_MAX),
    "min": _extreme(_MIN),
    "any": _truth(_MAX),
    "all": _truth(_MIN),
    "linalg_vector_norm": _norm,
}
