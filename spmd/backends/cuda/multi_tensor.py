"""Runs one elementwise chain over any number of tensors in one launch.

The kernel finds them in a table on the device, which is sent again only when they move. Inductor's
foreach kernels take each tensor as an argument and repeat the code for it, so their compile time
and their time on the host grow with the model.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.inductor import load_module
from spmd._torch.ops import enable_python_dispatcher
from spmd.backends.cuda.formulas import FLOATS, expression, larger, widened
from spmd.backends.target import Launch
from spmd.ir import is_write
from spmd.ir.nodes import wide_dtype
from spmd.ir.rewriting import evaluate

_CHUNK = 2**14  # elements for each of the kernel's programs
_BLOCK = 2**10  # of which it takes this many at a time: 16 bytes of bfloat16 for each thread

# A row of the table has the number of its first chunk, its length, and each vector's address.
_KERNEL = """
import triton
import triton.language as tl

@triton.jit(do_not_specialize={arguments})
def multi_tensor({parameters}):
    chunk = tl.program_id(0)
    low, high = rows * 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + middle * {width}) <= chunk
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    row = table + low * {width}
    start = (chunk - tl.load(row)) * {chunk}
    count = tl.minimum(tl.load(row + 1) - start, {chunk}).to(tl.int32)
{setup}
    if ({addresses} | count) % 16 == 0:
{aligned}
    else:
{unaligned}
    {ending}
"""
_LOOP = """\
{pointers}
for first in range(0, count, {block}):
    at = first + tl.arange(0, {block})
    mask = at < {count}
{body}"""
# For each order of norm: how a term joins the total, and how the totals give the norm.
_NORMS = {
    1: ("total + term", "tl.sum(total)"),
    2: ("total + term * term", "tl.sqrt(tl.sum(total).to(tl.float64))"),
    math.inf: (
        larger("total", "term"),
        "tl.max(total) + tl.sum(tl.where(total != total, total, 0))",  # `max` skips a NaN
    ),
}


def _lines(lines: Sequence[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _load(node: fx.Node, arguments: str) -> str:
    dtype = node.meta["val"].dtype
    cast = f".to({FLOATS[wide_dtype(dtype)]})" if dtype.is_floating_point else ""
    return f"{node.name} = tl.load({arguments}){cast}"


def _source(vectors: list[fx.Node], scalars: list[fx.Node], ops: list[fx.Node]) -> str:
    """Raises `KeyError` for an op or a dtype that it cannot write."""
    setup = [_load(node, f"{node.name}_at") for node in scalars]
    for column, node in enumerate(vectors, 2):
        width = node.meta["val"].dtype.itemsize
        setup.append(f"{node.name}_start = tl.load(row + {column}) + start * {width}")
    body, ending = [_load(node, f"{node.name}_at + at, mask") for node in vectors], ""
    for node in ops:
        dtype = node.meta["val"].dtype
        if is_write(node):
            value = f"{widened(str(node.args[1]), dtype)}.to({FLOATS[dtype]})"
            body.append(f"tl.store({node.args[0]}_at + at, {value}, mask)")
        elif node.meta["val"].dim():
            body.append(f"{node.name} = {expression(node)}")
        else:
            (joined, norm), wide = _NORMS[node.args[1]], FLOATS[wide_dtype(dtype)]  # type: ignore[index]
            setup.append(f"total = tl.zeros([{_BLOCK}], {wide})")
            body += [f"term = tl.where(mask, tl.abs({node.args[0]}.to({wide})), 0)"]
            body += [f"total = {joined}"]
            ending = f"tl.store(norms + chunk, {norm})"

    def loop(is_aligned: bool) -> str:
        """Told that they are aligned, Triton loads and stores 16 bytes at a time."""
        pointers = []
        for node in vectors:
            pointer = f"{node.name}_start.to(tl.pointer_type({FLOATS[node.meta['val'].dtype]}))"
            pointer = f"tl.multiple_of({pointer}, 16)" if is_aligned else pointer
            pointers.append(f"{node.name}_at = {pointer}")
        count = "count // 16 * 16" if is_aligned else "count"
        parts = {"pointers": _lines(pointers, 0), "body": _lines(body, 1)}
        return _lines([_LOOP.format(block=_BLOCK, count=count, **parts)], 2)

    arguments = ["table", "rows", "norms", *(f"{node.name}_at" for node in scalars)]
    return _KERNEL.format(
        arguments=arguments,
        parameters=", ".join(arguments),
        width=2 + len(vectors),
        chunk=_CHUNK,
        setup=_lines(setup, 1),
        addresses=" | ".join(f"{node.name}_start" for node in vectors),
        aligned=loop(True),
        unaligned=loop(False),
        ending=ending,
    )


class MultiTensorKernel:
    """See `Target.multi_tensor_kernel`."""

    def __init__(self, source: str, norm: torch.dtype | None, device: torch.device) -> None:
        self._kernel, self._norm, self._device = load_module(source).multi_tensor, norm, device

    def __call__(self, rows: Sequence[tuple[list[int], int]]) -> Launch:
        table, chunks = [], 0
        for addresses, numel in rows:
            table.append([chunks, numel, *addresses])
            chunks += max(-(-numel // _CHUNK), 1)
        pinned = torch.tensor(table, dtype=torch.int64, device="cpu").pin_memory()
        there = pinned.to(self._device, non_blocking=True)
        launch, count, dtype = self._kernel[(chunks,)], len(rows), self._norm

        def run(*scalars: Tensor) -> Tensor | None:
            norms = None if dtype is None else there.new_empty(chunks, dtype=dtype)
            with torch.cuda.device(there.get_device()):
                # Fusion would join a 16-bit product to the next sum, and lose its rounding.
                out = there if norms is None else norms
                launch(there, count, out, *scalars, enable_fp_fusion=False)
            return norms

        return run


def multi_tensor_kernel(gm: fx.GraphModule) -> MultiTensorKernel | None:
    inputs = gm.graph.find_nodes(op="placeholder", sort=True)
    vectors = [node for node in inputs if node.meta["val"].dim()]
    scalars, device = inputs[len(vectors) :], vectors[0].meta["val"].device
    ops = [node for node in gm.graph.nodes if node.op == "call_function"]
    with enable_python_dispatcher():
        for node in ops:
            evaluate(node, vectors[0])
    if any(node.meta["val"].device != device for node in (*inputs, *ops)):
        return None
    try:
        source = _source(vectors, scalars, ops)
    except KeyError:
        return None
    results: Any = gm.graph.output_node().args[0]
    norm = wide_dtype(results[0].meta["val"].dtype) if results else None
    kernel = MultiTensorKernel(source, norm, device)
    # A run on nothing compiles it now, as an update may not fail.
    examples = [torch.empty((), dtype=node.meta["val"].dtype, device=device) for node in scalars]
    kernel([([0] * len(vectors), 0)])(*examples)
    return kernel
