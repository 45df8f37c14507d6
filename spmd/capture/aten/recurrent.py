"""Records cuDNN's RNNs and packed ones as one op for each layer, and fused cells as arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd._torch import tracing
from spmd.capture.aten.autocast import autocast
from spmd.ir.nodes import wide_dtype
from spmd.ir.rnn import rnn, rnn_backward

aten = torch.ops.aten

RNNS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def uses_cudnn(input: Tensor) -> bool:
    return input.is_cuda and torch.backends.cudnn.enabled


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[str, bool, Tensor | None], count: int, *tensors: Tensor
    ) -> Any:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        return tuple(rnn(tensors[0], tensors[1 : 1 + count], tensors[1 + count :], *options))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        tensors, count = ctx.saved_tensors, len(grads)
        found = rnn_backward(grads, tensors[0], tensors[1:count], tensors[count:], *ctx.options)
        return None, None, *found


def by_layers(
    kind: str,
    input: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
    drop: Callable[[Tensor, float, bool], Tensor] = torch.dropout,
) -> tuple[Tensor, ...]:
    """What `torch.lstm` and its kin return."""

    def cast(tensor: Tensor) -> Tensor:  # autocast runs cuDNN's in float16, whatever its own dtype
        return autocast(tensor, torch.float16 if uses_cudnn(tensor) else None)

    states = [cast(each) for each in (hx if kind == "lstm" else [hx])]
    x = cast(input.transpose(0, 1) if batch_first else input)
    directions, count, ends = 1 + bidirectional, len(params) // num_layers, []
    for layer in range(num_layers):
        starts = [each[layer * directions : (layer + 1) * directions] for each in states]
        weights = map(cast, params[layer * count : (layer + 1) * count])
        x = drop(x, dropout, train) if layer else x
        x, *last = _Layer.apply((kind, has_biases, lengths), len(starts), x, *starts, *weights)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


def _in_float32(cell: Callable[..., tuple[Tensor | None, ...]]) -> Callable[..., Any]:
    """The kernels compute half-precision cells in float32, and round once."""

    @functools.wraps(cell)
    def call(*args: Any) -> Any:
        dtype = next(each.dtype for each in args if isinstance(each, Tensor))
        wide = wide_dtype(dtype)
        with tracing.no_autocast():
            results = cell(*(_cast(each, wide) for each in args))
            return tuple(_cast(each, dtype) for each in results)

    return call


def _cast(value: Any, dtype: torch.dtype) -> Any:
    is_other = isinstance(value, Tensor) and value.dtype is not dtype
    return aten._to_copy(value, dtype=dtype) if is_other else value


def _parts(tensor: Tensor, count: int) -> Any:
    return tensor.split(tensor.shape[1] // count, 1)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_state: Tensor, cell: Tensor, bias: Any = None, state_bias: Any = None
) -> Any:
    i, f, g, o = _parts(_biased(from_input, bias) + _biased(from_state, state_bias), 4)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * cell + i * g
    return o * new.tanh(), new, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(
    d_state: Any, d_new: Any, cell: Tensor, new: Tensor, saved: Tensor, has_bias: bool
) -> Any:
    (i, f, g, o), squashed = _parts(saved, 4), new.tanh()
    d_state = torch.zeros_like(new) if d_state is None else d_state
    d = _biased(aten.tanh_backward(d_state * o, squashed), d_new)
    parts = [
        aten.sigmoid_backward(d * g, i),
        aten.sigmoid_backward(d * cell, f),
        aten.tanh_backward(d * i, g),
        aten.sigmoid_backward(d_state * squashed, o),
    ]
    d_gates = torch.cat(parts, 1)
    return d_gates, d * f, d_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor, from_state: Tensor, state: Tensor, bias: Any = None, state_bias: Any = None
) -> Any:
    input_r, input_z, input_n = _parts(_biased(from_input, bias), 3)
    state_r, state_z, state_n = _parts(_biased(from_state, state_bias), 3)
    r, z = (input_r + state_r).sigmoid(), (input_z + state_z).sigmoid()
    n = (input_n + r * state_n).tanh()
    return n + z * (state - n), torch.cat([r, z, n, state, state_n], 1)


def _gru_cell_backward(d_new: Tensor, saved: Tensor, has_bias: bool) -> Any:
    r, z, n, state, state_n = _parts(saved, 5)
    d_n = aten.tanh_backward(d_new * (1 - z), n)
    d_r = aten.sigmoid_backward(d_n * state_n, r)
    d_z = aten.sigmoid_backward(d_new * (state - n), z)
    d_gates = torch.cat([d_r, d_z, d_n], 1), torch.cat([d_r, d_z, d_n * r], 1)
    return *d_gates, d_new * z, *(each.sum(0) if has_bias else None for each in d_gates)


# Ops that Inductor can fuse, and that have sharding rules, in place of kernels that have neither.
# They run below autograd, where composite ops such as `to` and `chunk` are no longer decomposed.
CELLS = {
    aten._thnn_fused_lstm_cell.default: _in_float32(_lstm_cell),
    aten._thnn_fused_lstm_cell_backward_impl.default: _in_float32(_lstm_cell_backward),
    aten._thnn_fused_gru_cell.default: _in_float32(_gru_cell),
    aten._thnn_fused_gru_cell_backward.default: _in_float32(_gru_cell_backward),
}
