"""Has collectives carry only dtypes that NCCL and gloo take."""

from __future__ import annotations

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir import collectives
from spmd.ir.nodes import finished
from spmd.ir.rewriting import Emit, emitter, evaluate, has_values
from spmd.passes.context import Context

aten = torch.ops.aten

# Each holds all of the other's values, or its bits. Sums wrap alike once they are cast back.
_WIDER = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}
_BYTES = torch.bool, torch.int8, torch.uint8


def convert_wire_dtypes(gm: fx.GraphModule, context: Context) -> None:
    for node in list(gm.graph.nodes):
        source = node.args[0] if collectives.group_of(node) else None
        if not isinstance(source, fx.Node) or not has_values(node) or not (end := finished(node)):
            continue
        dtype, users, after = source.meta["val"].dtype, list(end.users), end.next
        if (sent := _for_sending(emitter(node), source, node)) is source:
            continue
        node.update_arg(0, sent)
        for each in dict.fromkeys((node, end)):
            evaluate(each, sent)
        received = _as_received(emitter(end, after), end, dtype)
        for user in users:
            user.replace_input_with(end, received)


def _for_sending(emit: Emit, value: fx.Node, collective: fx.Node) -> fx.Node:
    dtype = value.meta["val"].dtype
    if dtype in _WIDER:
        return emit(CAST, value, dtype=_WIDER[dtype])
    if dtype.itemsize == 1 and dtype not in _BYTES:  # floats of 8 bits or fewer
        if "reduce" in str(collective.target):
            return emit(CAST, value, dtype=torch.float32)
        return emit(aten.view.dtype, value, torch.uint8)
    if dtype.is_complex and collective.target is collectives.reduce_scatter:
        return emit(aten.view_as_real.default, emit(aten.clone.default, value))  # drops a `conj`
    return value


def _as_received(emit: Emit, value: fx.Node, dtype: torch.dtype) -> fx.Node:
    if dtype.is_complex:
        return emit(aten.view_as_complex.default, value)
    if value.meta["val"].dtype is torch.uint8:
        return emit(aten.view.dtype, value, dtype)
    return emit(CAST, value, dtype=dtype)
