"""`spmd::head`: a product with a wide weight and all that is made of it, a chunk of rows at a time.

With `t = x @ weight.T + bias`, or `tanh(inner * t)` if there is an `inner`, the logits are
`scale * t`. `p` is their softmax and `l` its logarithm, and `c` is `class_weight`. The op gives:

- Statistics: a tensor with the rows listed below, and a column for each row of `x`.
- The gradients of `x`, `weight` and `bias`, if that of their product is a sum of terms. Each term
  is one of `coefficients`, which has a number for each row, times a product of those letters, as
  `terms` spells it. The last coefficients go with the one-hot vectors of `targets`.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd.ir.nodes import wide_dtype

NO_LABEL = -(2**62)

# The rows of the statistics. Those that `extras` does not ask for are zeros.
PEAK = 0  # the largest logit
LOG_TOTAL = 1  # so that `l` is `logits - PEAK - LOG_TOTAL`
MEAN_LOG = 2  # the sum of `p * l`, for "entropy"
SUM = 3  # of `t` for "sum", or of `c * t` for "weighted_sum"
BEST, BEST_CLASS = 4, 5  # the largest `t` and where it is, for "argmax"
PICKED = 6  # and those after it: `t` at each of `labels`


class Head(NamedTuple):
    """The op's arguments, as nodes or as tensors."""

    x: Any
    weight: Any
    bias: Any
    classes: Any  # the numbers of the weight's rows, which tell a shard where it starts
    class_weight: Any
    inner: Any
    scale: Any
    labels: Any
    needed: Any  # the rows whose statistics matter, beside those with a coefficient; None for all
    statistics: Any  # for the gradients of a shard, which cannot work them out
    coefficients: Any
    targets: Any
    into: Any  # once the graph is lowered, memory in which to return the weight's gradient
    terms: Any  # the first is "p"
    through_cap: bool  # whether the terms' sum is multiplied by the derivative of the tanh
    extras: Any
    results: Any  # of "x", "weight", "bias" and "statistics"
    total_classes: int
    rows: int  # in a chunk; 0 leaves it to the target
    dtype: torch.dtype  # of the weight's gradient

    @property
    def products(self) -> int:
        return 1 + ("x" in self.results) + ("weight" in self.results)


torch.library.define(
    "spmd::head",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor classes, Tensor? class_weight, Tensor? inner,"
    " Tensor? scale, Tensor[] labels, Tensor? needed, Tensor? statistics, Tensor[] coefficients,"
    " Tensor[] targets, Tensor? into, str[] terms, bool through_cap, str[] extras,"
    " str[] results, int total_classes, int rows, ScalarType dtype) -> Tensor[]",
)
head = torch.ops.spmd.head.default  # `backends` gives it its kernel


@torch.library.register_fake("spmd::head")
def _(*args: Any) -> list[Tensor]:
    h = Head(*args)
    wide = wide_dtype(h.x.dtype)
    kinds = {
        "x": (h.x.shape, h.x.dtype),
        "weight": (h.weight.shape, h.dtype),
        "bias": (h.weight.shape[:1], wide),
        "statistics": ((PICKED + len(h.labels), h.x.shape[0]), wide),
    }
    return [h.x.new_empty(shape, dtype=dtype) for shape, dtype in map(kinds.__getitem__, h.results)]


def head_values(node: fx.Node) -> Head:
    """A call's arguments, with fake values for nodes."""
    return Head._make(fx.map_arg(node.args, lambda each: each.meta["val"]))


def update_head(node: fx.Node, **changes: Any) -> None:
    """Changes a call's arguments, by name."""
    node.args = tuple(Head._make(node.args)._replace(**changes))


def is_weight_gradient(node: Any) -> bool:
    """Whether the node is that result of a head."""
    if getattr(node, "target", None) is not operator.getitem or node.args[0].target is not head:
        return False
    return bool(Head(*node.args[0].args).results[node.args[1]] == "weight")


@torch.library.custom_op("spmd::merge_statistics", mutates_args=())
def _merge(parts: Tensor) -> Tensor:
    """The statistics of all classes, from a stack of those of their shards."""
    merged = parts.sum(0)
    merged[PEAK] = parts[:, PEAK].amax(0)
    shares = parts[:, PEAK] - merged[PEAK] + parts[:, LOG_TOTAL]
    merged[LOG_TOTAL] = shares.logsumexp(0)
    shares -= merged[LOG_TOTAL]
    merged[MEAN_LOG] = (shares.exp() * (parts[:, MEAN_LOG] + shares)).sum(0)
    winner = parts[:, BEST:BEST_CLASS].argmax(0, keepdim=True)
    merged[BEST:PICKED] = parts[:, BEST:PICKED].gather(0, winner.expand(1, 2, -1))[0]
    return merged


_merge.register_fake(lambda parts: parts.new_empty(parts.shape[1:]))
merge_statistics = torch.ops.spmd.merge_statistics.default
