"""Traces packed sequences with no constant for their lengths, so new ones need no new program.

An RNN takes the padded form and the lengths, whose shapes are known and can be split by rows. A
sequence that is only packed, run and padded again never has its packed form computed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spmd._torch import tracing
from spmd._torch.shapes import depends_on_data
from spmd.capture.aten import recurrent
from spmd.capture.aten.builder import CPU
from spmd.capture.aten.recorder import Recorder
from spmd.capture.checks import check
from spmd.capture.origins import calling_frame
from spmd.ir.sizes import expression

_UNSORTED = (
    "`lengths` must be above 0, at most the input's length, and sorted in decreasing order "
    "unless `enforce_sorted` is False."
)


class _Layout(NamedTuple):
    batch_sizes: Tensor
    lengths: Tensor
    steps: Any  # of the padded form, which may be more than any sequence has

    def mask(self) -> Tensor:
        return torch.arange(self.steps, device=CPU)[:, None] < self.lengths

    def places(self, like: Tensor) -> Tensor:
        """Where each row of the packed tensor `like` lies in the padded form."""
        return self.mask().flatten().nonzero_static(size=like.shape[0])[:, 0].to(like.device)

    def padded(self, data: Tensor) -> Tensor:
        shape = self.steps, self.lengths.shape[0], *data.shape[1:]
        rows = data.new_zeros(shape[0] * shape[1], *shape[2:])
        return rows.index_copy(0, self.places(data), data).view(shape)


def _is_sorted(values: Tensor) -> Tensor:
    return (values > 0).all() & (values[1:] <= values[:-1]).all()


def _is_watched(data: Tensor) -> bool:
    """Whether the step looks at the packed form's gradient."""
    return data.retains_grad or any(getattr(data, name) for name in tracing.TENSOR_HOOKS)


class PackedSequences:
    """Its methods stand in for torch's functions, under the trace's function mode."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._layouts: dict[int, _Layout] = {}  # by the id of `batch_sizes`
        self._padded: dict[tuple[int, int, int], Tensor] = {}

    def _key(self, data: Tensor, batch_sizes: Tensor) -> tuple[int, int, int]:
        return id(data), self._recorder.view(data).storage.version, id(batch_sizes)

    def _layout(self, batch_sizes: Tensor) -> _Layout:
        if id(batch_sizes) not in self._layouts:  # it was packed outside the step
            message = "`batch_sizes` must not increase. Packed batches cannot be joined."
            check(_is_sorted(batch_sizes), "RuntimeError", message, False)
            rows = torch.arange(int(batch_sizes[:1]), device=CPU)
            lengths = (rows[:, None] < batch_sizes).sum(1)
            self._layouts[id(batch_sizes)] = _Layout(batch_sizes, lengths, batch_sizes.shape[0])
        return self._layouts[id(batch_sizes)]

    def _unpacked(self, data: Tensor, batch_sizes: Tensor) -> Tensor:
        known = self._padded.get(self._key(data, batch_sizes))
        if known is None or known.requires_grad != data.requires_grad or _is_watched(data):
            return self._layout(batch_sizes).padded(data)
        return known

    def _packed(self, padded: Tensor, places: Tensor, batch_sizes: Tensor) -> Tensor:
        data = padded.flatten(0, 1).index_select(0, places)
        self._padded[self._key(data, batch_sizes)] = padded
        return data

    def rows(self, batch_sizes: Tensor) -> Any:
        return self._layout(batch_sizes).lengths.shape[0]

    def pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        padded = (input.transpose(0, 1) if batch_first else input).clone()
        steps, rows = padded.shape[:2]
        if not lengths.is_cpu or lengths.shape != (rows,):
            raise RuntimeError(
                f"`lengths` must be a CPU tensor with one entry for each of the {rows} sequences, "
                f"but is on {lengths.device} and has the shape {list(lengths.shape)}."
            )
        lengths, longest = lengths.clone(), lengths.max()
        check(_is_sorted(lengths) & (longest <= steps), "RuntimeError", _UNSORTED, False)
        used: Any = steps
        if longest < steps:  # a branch, so that a batch padded to its longest keeps a known length
            with tracing.no_function_modes():
                used = longest.item()
            tracing.assume(used >= 1, used <= steps)
        batch_sizes = (torch.arange(used, device=CPU)[:, None] < lengths).sum(1)
        layout = self._layouts[id(batch_sizes)] = _Layout(batch_sizes, lengths, steps)
        places = layout.mask().flatten().nonzero()[:, 0].to(input.device)
        return self._packed(padded, places, batch_sizes), batch_sizes

    def pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, length: Any
    ) -> tuple[Tensor, Tensor]:
        layout, padded = self._layout(batch_sizes), self._unpacked(data, batch_sizes)
        is_padding = ~layout.mask().to(data.device, non_blocking=True)
        padded = padded.masked_fill(is_padding[(..., *[None] * (data.dim() - 1))], value)
        if depends_on_data(expression(length)):
            padded = padded.narrow(0, 0, length)
        elif length != layout.steps:
            padded = F.pad(padded, [0, 0] * data.dim() + [0, length - layout.steps], value=value)
        padded = padded.contiguous()
        return padded.transpose(0, 1) if batch_first else padded, layout.lengths.clone()

    def rnn(self, kind: str, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        layout = self._layout(batch_sizes)

        def dropout(x: Tensor, p: float, train: bool) -> Tensor:
            if not (x.is_cpu and p and train):  # a GPU's masks are not cuDNN's in any case
                return torch.dropout(x, p, train)
            return x * layout.padded(torch.dropout(x.new_ones(data.shape[0], x.shape[2]), p, train))

        padded = self._unpacked(data, batch_sizes)
        options = {"batch_first": False, "lengths": layout.lengths, "drop": dropout}
        out, *states = recurrent.by_layers(kind, padded, *rest, **options)  # type: ignore[arg-type]
        return self._packed(out, layout.places(data), batch_sizes), *states


def asks_for_rows(tensor: Tensor, index: Any) -> bool:
    """Whether this is the `batch_sizes[0]` that an RNN module takes for a number."""
    is_first = type(index) is int and index == 0 and tensor.dtype is torch.int64
    return is_first and calling_frame().f_globals.get("__name__") == torch.nn.RNNBase.__module__
