"""The kernel of `spmd::head`, and the sizes of its chunks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd._torch.functional import trace_symbolically
from spmd._torch.shapes import largest, symbolic_length
from spmd.backends.target import Target
from spmd.ir.head import BEST_CLASS, LOG_TOTAL, PICKED, Head
from spmd.ir.nodes import wide_dtype

_CACHED_LOGITS = 2**19  # for each thread: these stay in a processor's cache from op to op
_SHARED = ("bias", "class_weight", "inner", "scale")  # by all rows


class Rows(NamedTuple):
    """What a sweep reads for each row, with a column for each member of the op's list."""

    labels: Any  # counted from the shard's first class
    coefficients: Any
    targets: Any
    statistics: Any

    def at(self, index: slice | Tensor) -> Rows:
        return Rows(*(None if each is None else each[index] for each in self))


Sweep = Callable[[Head, Rows, Tensor], tuple[Any, Any]]


def sweep(
    target: Target, h: Head, rows: Rows, product: Tensor, fused: bool = False
) -> tuple[Any, Any]:
    """A chunk's statistics and the gradient of its product, or None for what is not asked for.

    It overwrites `product`, unless it is traced to be `fused`.
    """
    t = product.to(wide_dtype(product.dtype), copy=fused)
    if h.bias is not None:
        t += h.bias
    if h.inner is not None:
        t.mul_(h.inner).tanh_()
    summed = best = best_class = mean_log = t.new_zeros(t.shape[0], 1)
    picked = [] if rows.labels is None else [t.gather(1, rows.labels)]
    if "sum" in h.extras or "weighted_sum" in h.extras:
        summed = (t if "sum" in h.extras else t * h.class_weight).sum(1, keepdim=True)
    if "argmax" in h.extras:
        best, best_class = t.max(1, keepdim=True)

    logits = t.clone() if _keeps(h, "t") else t
    if h.scale is not None:
        logits *= h.scale
    powers = logits.clone() if _keeps(h, "l") else logits
    peak, total = target.exponentiate(powers)
    log_total = total.log()
    if rows.statistics is not None:  # those of all shards
        own, (peak, log_total) = peak, rows.statistics.split(1, 1)
        total = (peak - own + log_total).exp()
    log_probs: Any = logits.sub_(peak).sub_(log_total) if _keeps(h, "l") else None
    if "entropy" in h.extras:
        mean_log = (powers * log_probs).sum(1, keepdim=True) / total
    statistics = None
    if "statistics" in h.results:
        columns = [peak, log_total, mean_log, summed, best, best_class.to(t.dtype), *picked]
        statistics = torch.cat(columns, 1)
    if not h.terms:
        return statistics, None

    letters: Any = {"t": t, "l": log_probs, "p": powers, "c": h.class_weight}
    others = []
    for index, term in enumerate(h.terms[1:], 1):
        coefficient = rows.coefficients[:, index, None] / total ** term.count("p")
        others.append(functools.reduce(torch.mul, map(letters.get, term), coefficient))
    gradient = powers.mul_(rows.coefficients[:, :1] / total)
    while others:
        gradient += others.pop()
    ones = rows.coefficients[:, len(h.terms) :]
    if fused:  # a scatter would end the kernel
        classes = torch.arange(t.shape[1], dtype=torch.int32, device=t.device)
        for index in range(len(h.targets)):
            is_target = classes == rows.targets[:, index, None].int()
            gradient += torch.where(is_target, ones[:, index, None], 0)
    elif h.targets:
        gradient.scatter_add_(1, rows.targets, ones)
    if h.through_cap:
        gradient *= t.square_().neg_().add_(1)
    return statistics, gradient.to(product.dtype) if fused else product.copy_(gradient)


def _keeps(h: Head, letter: str) -> bool:
    """Whether a sweep needs that value after it has made the next."""
    is_read = h.through_cap if letter == "t" else "entropy" in h.extras
    return is_read or letter in "".join(h.terms)


def _sweep_in_cache(target: Target, h: Head, rows: Rows, product: Tensor) -> tuple[Any, Any]:
    step = _cached_rows(product.shape[1])
    blocks = (slice(start, start + step) for start in range(0, len(product), step))
    parts = [sweep(target, h, rows.at(block), product[block])[0] for block in blocks]
    return torch.cat(parts) if "statistics" in h.results else None, product


def _cached_rows(classes: int) -> int:
    return max(_CACHED_LOGITS // classes, 1) * torch.get_num_threads()


def chunk_rows(h: Head, target: Target) -> int:
    """The most rows in a chunk. Each chunk reads the weight twice and adds to its gradient, which
    only enough rows make up for."""
    least, logits = (256, 2**23) if target.is_host else (2048, 2**28)
    return h.rows or max(least, logits // h.weight.shape[0] // least * least)


def _even(count: int, most: int) -> int:
    """The size of equal chunks, as a multiple of what kernels take at a time."""
    return min(most, count, math.ceil(count / math.ceil(count / most) / 16) * 16) if count else 1


def workspace(h: Head, target: Target, fused: bool) -> int:
    """The bytes of the op's temporaries, less those of a result that it need not allocate."""
    count, (classes, width) = largest(h.x.shape[0]) or 0, h.weight.shape
    rows, wide = _even(count, chunk_rows(h, target)), wide_dtype(h.x.dtype)
    nbytes = rows * classes * h.x.itemsize
    if fused and not target.is_host:
        nbytes *= 2 if h.terms else 1
    else:
        copies = (h.x.dtype != wide) + _keeps(h, "t") + _keeps(h, "l")
        made = sum(min(len(term), 2) for term in h.terms[1:])
        copies += max(made, "entropy" in h.extras, "weighted_sum" in h.extras)
        swept = min(rows, _cached_rows(classes)) if target.is_host else rows
        nbytes += copies * swept * classes * wide.itemsize
    if "weight" in h.results and h.dtype != wide and rows < count:
        if h.into is None:  # the result is made last
            nbytes = max(nbytes - classes * width * h.dtype.itemsize, 0)
        nbytes += classes * width * wide.itemsize
    if h.into is not None:
        nbytes -= classes * width * h.dtype.itemsize
    return int(nbytes)


def _local(labels: list[Tensor], h: Head) -> tuple[Any, Any]:
    """The labels as positions in this shard of the classes, and which of them lie outside it."""
    if not labels:
        return None, None
    positions = torch.stack(labels, 1) - h.classes[0]
    inside = positions.clamp(0, len(h.classes) - 1)
    return inside, inside != positions


def _rows_that_matter(h: Head, target: Target) -> Tensor | None:
    """The indices of the rows to compute, or None for all. Counting them would stall a GPU."""
    if target.is_asynchronous or (h.needed is None and "statistics" in h.results):
        return None
    matters = ~h.x.sum(1).isfinite()  # such a row spoils the gradients, though it is ignored
    for each in (*h.coefficients, *([] if h.needed is None else [h.needed])):
        matters |= each != 0
    return None if matters.all() else matters.nonzero()[:, 0]


def run_head(h: Head, target: Target, compiled: Sweep | None = None) -> list[Tensor]:
    x, wide = h.x, wide_dtype(h.x.dtype)
    labels, is_elsewhere = _local(h.labels, h)
    targets, is_foreign = _local(h.targets, h)
    coefficients = torch.stack(h.coefficients, 1) if h.terms else None
    if coefficients is not None and h.targets:
        coefficients[:, len(h.terms) :].masked_fill_(is_foreign, 0)
    given = None if h.statistics is None else h.statistics[: LOG_TOTAL + 1].t().contiguous()
    rows = Rows(labels, coefficients, targets, given)
    if (kept := _rows_that_matter(h, target)) is not None:
        rows = rows.at(kept)
    count = len(x) if kept is None else len(kept)
    step = _even(count, chunk_rows(h, target))

    made: dict[str, Tensor] = {}
    if "statistics" in h.results:
        made["statistics"] = x.new_zeros(len(x), PICKED + len(h.labels), dtype=wide)
    if "x" in h.results:
        made["x"] = x.new_empty(x.shape) if kept is None else x.new_zeros(x.shape)
    if "weight" in h.results:
        dtype = wide if step < count else h.dtype
        is_given = h.into is not None and dtype == h.dtype
        made["weight"] = h.into if is_given else x.new_empty(h.weight.shape, dtype=dtype)
        if not count:
            made["weight"].zero_()
    if "bias" in h.results:
        made["bias"] = x.new_zeros(len(h.weight), dtype=wide)

    run = compiled or functools.partial(_sweep_in_cache if target.is_host else sweep, target)
    buffer = x.new_empty(min(step, count), len(h.weight))
    for start in range(0, count, step):
        chunk = slice(start, start + step)
        where: Any = chunk if kept is None else kept[chunk]
        inputs = x[where]
        product = buffer[: len(inputs)]
        target.multiply(product, False, inputs, h.weight.t())
        statistics, gradient = run(h, rows.at(chunk), product)
        if "statistics" in made:
            made["statistics"][where] = statistics
        if "x" in made:
            part = made["x"][where]
            target.multiply(part, False, gradient, h.weight)
            if kept is not None:
                made["x"][where] = part
        if "weight" in made:
            target.multiply(made["weight"], start > 0, gradient.t(), inputs)
        if "bias" in made:
            made["bias"] += gradient.sum(0, dtype=gradient.dtype if target.is_host else wide)
        del product, gradient
    del buffer

    if "weight" in made and (total := made["weight"]).dtype != h.dtype:
        made["weight"] = total.to(h.dtype) if h.into is None else h.into.copy_(total)
    if "statistics" in made:
        if h.labels:
            made["statistics"][:, PICKED:].masked_fill_(is_elsewhere, 0)
        if "argmax" in h.extras:
            made["statistics"][:, BEST_CLASS] += h.classes[0]
        made["statistics"] = made["statistics"].t().clone(memory_format=torch.contiguous_format)
    return [made[name] for name in h.results]


class HeadKernel:
    """Runs one node, with a sweep that a back end may have compiled."""

    def __init__(self, target: Target) -> None:
        self.__name__ = "head"  # for FX
        self._target = target
        self._sweep: Sweep | None = None

    def __call__(self, *args: Any) -> list[Tensor]:
        return run_head(Head(*args), self._target, self._sweep)

    def compile(self, h: Head, compiler: Callable[[fx.GraphModule, list[Any]], Any]) -> None:
        """`h` has fake values. The code serves any number of rows up to a chunk's."""
        wide, classes = wide_dtype(h.x.dtype), h.weight.shape[0]
        widths = {
            "product": (classes, h.x.dtype),
            "labels": (len(h.labels), torch.int64),
            "coefficients": (len(h.coefficients) if h.terms else 0, wide),
            "targets": (len(h.targets), torch.int64),
            "statistics": (0 if h.statistics is None else LOG_TOTAL + 1, wide),
        }
        count, mode = symbolic_length(max(chunk_rows(h, self._target), 2))
        with mode:
            examples = {
                name: torch.empty(count, width, dtype=dtype, device=h.x.device)
                for name, (width, dtype) in widths.items()
                if width
            }
            for name in _SHARED:
                if (x := getattr(h, name)) is not None:
                    examples[name] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        names = list(examples)

        def traced(count: Any, *tensors: Tensor) -> list[Tensor]:
            given: Any = dict(zip(names, tensors, strict=True))
            shared = h._replace(**{name: given.get(name) for name in _SHARED})
            rows = Rows(*map(given.get, Rows._fields))
            results = sweep(Target(h.x.device), shared, rows, given["product"], fused=True)
            return [each for each in results if each is not None]

        inputs = [count, *examples.values()]
        kernel = compiler(trace_symbolically(traced, inputs), inputs)

        def run(h: Head, rows: Rows, product: Tensor) -> tuple[Any, Any]:
            if len(product) == 1:  # a symbolic size is never that
                return sweep(self._target, h, rows, product)
            given = h._asdict() | rows._asdict() | {"product": product}
            results = kernel([len(product), *(given[name].contiguous() for name in names)])
            return results[0], results[-1]

        self._sweep = run if kernel else None
