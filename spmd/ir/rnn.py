"""One layer of an RNN over a whole sequence, as a single op that calls torch's own kernel.

cuDNN's backward pass overwrites a workspace that its forward pass left, and whose size only cuDNN
knows. No functional graph can hold that, so the backward op runs the forward pass again.

`input` is time by batch by features. `states` are the hidden state and, for an LSTM, the cell's.
`weights` are in torch's order, and `kind` is the name of torch's function. With `lengths`, which
are sorted, the sequences are packed for the kernel, and padded again.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from spmd._torch.autograd import differentiating

_ARGUMENTS = (
    "Tensor input, Tensor[] states, Tensor[] weights, str kind, bool has_biases, Tensor? lengths"
)
torch.library.define("spmd::rnn", f"({_ARGUMENTS}) -> Tensor[]")
torch.library.define("spmd::rnn_backward", f"(Tensor[] grads, {_ARGUMENTS}) -> Tensor[]")
rnn = torch.ops.spmd.rnn.default  # returns the output, and then the last states
rnn_backward = torch.ops.spmd.rnn_backward.default  # the gradients of all tensors, in order


def _run(
    input: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    lengths: Tensor | None,
) -> Any:
    states = [each.contiguous() for each in states]
    options = has_biases, 1, 0.0, torch.is_grad_enabled(), len(states[0]) == 2
    run, hx = getattr(torch, kind), states if states[1:] else states[0]
    with warnings.catch_warnings():  # gathered weights cannot lie in the one buffer that it wants
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        if lengths is None:
            return run(input, hx, weights, *options, False)
        packed = pack_padded_sequence(input, lengths)
        data, *last = run(packed.data, packed.batch_sizes, hx, weights, *options)
        packed = PackedSequence(data, packed.batch_sizes)
        return pad_packed_sequence(packed, total_length=len(input))[0], *last


@torch.library.impl("spmd::rnn", "default")
def _(*args: Any) -> list[Tensor]:
    with torch.no_grad():
        return [each.contiguous() for each in _run(*args)]


@torch.library.impl("spmd::rnn_backward", "default")
def _(grads: Any, input: Tensor, states: Any, weights: Any, *options: Any) -> list[Tensor]:
    with differentiating():
        leaves = [each.detach().requires_grad_() for each in (input, *states, *weights)]
        results = _run(leaves[0], leaves[1 : len(grads)], leaves[len(grads) :], *options)
        found = torch.autograd.grad(results, leaves, grads)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]  # cuDNN's alias


@torch.library.register_fake("spmd::rnn")
def _(input: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    directions, _, width = states[0].shape
    output = input.new_empty(*input.shape[:2], directions * width)
    return [output, *(each.new_empty(each.shape) for each in states)]


@torch.library.register_fake("spmd::rnn_backward")
def _(grads: Any, input: Tensor, states: Any, weights: Any, *rest: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (input, *states, *weights)]
