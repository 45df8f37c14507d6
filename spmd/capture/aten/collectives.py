"""Records `torch.distributed`'s collectives, which work in place, as functional ones.

Every rank records the same op for a call, whatever its part in it, and sends flat tensors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from spmd._torch import distributed
from spmd._torch.distributed import functional
from spmd._torch.ops import named_arguments, schema
from spmd._torch.shapes import depends_on_data
from spmd.capture.aten.builder import Builder, Value
from spmd.capture.origins import Origins
from spmd.ir.nodes import tensors_in
from spmd.ir.sizes import expression

aten = torch.ops.aten


class _Recorder(Protocol):
    builder: Builder
    effects: list[fx.Node]

    def value(self, tensor: Tensor) -> Value: ...
    def write(self, tensor: Tensor, value: Value) -> None: ...


# By the name of the op in `torch.ops.c10d`: that of the function, and of the method below.
_NAMES = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), "all_reduce"),
    **dict.fromkeys(("allgather_", "_allgather_base_"), "all_gather"),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_"), "reduce_scatter"),
    **dict.fromkeys(("barrier", "monitored_barrier_"), "barrier"),
    **{f"{name}_": name for name in ("broadcast", "reduce", "gather", "scatter")},
    **{"alltoall_": "all_to_all", "alltoall_base_": "all_to_all_single"},
}


def record(recorder: _Recorder, origins: Origins, op: Any, args: Any, kwargs: Any) -> Any:
    """Records an op of `torch.ops.c10d`, and returns what it would."""
    name, named = op.overloadpacket.__name__, named_arguments(op, args, kwargs)
    if name not in _NAMES:
        origins.refuse(
            f"calls torch.distributed's {name.strip('_')}",
            "Do that outside the step, or use a collective such as all_gather or all_to_all.",
        )
    reduction = distributed.reduction_name(named["reduce_op"]) if "reduce_op" in named else "max"
    if reduction is None:
        origins.refuse("reduces with a premultiplied sum", "Multiply first, and use ReduceOp.SUM.")
    tensors = [[*tensors_in(arg)] for arg in args[:2] if isinstance(arg, Tensor | list)]
    for size in (size for each in itertools.chain(*tensors) for size in each.shape):
        if depends_on_data(expression(size)):
            int(size)  # makes it a branch, so that the ranks can compare sizes before they send
    call = _Call(recorder, _NAMES[name], named, reduction)
    getattr(call, _NAMES[name])(*tensors)
    work = distributed.finished_work(tensors[0])
    return [None, work, (args[0], work)][len(schema(op).returns)]


def _numels(tensors: Sequence[Tensor]) -> list[Any]:
    return [each.numel() for each in tensors]


class _Call:
    """The methods that are named after collectives take the outputs, and then the inputs."""

    def __init__(self, recorder: _Recorder, name: str, named: Any, reduction: str) -> None:
        self._recorder, self._emit = recorder, recorder.builder.emit
        self._name, self._named, self._reduction = name, named, reduction
        self._group = distributed.unboxed(named["process_group"])
        self._rank, self._size = self._group.rank(), self._group.size()
        self._root = named.get("root_rank")

    def _run(self, op: Any, value: Value, *args: Any) -> fx.Node:
        start = self._emit(op.default, value, *args, self._group.group_name)
        start.meta["called_as"] = self._name
        self._recorder.effects.append(end := self._emit(functional.wait_tensor.default, start))
        return end

    def _joined(self, tensors: Sequence[Tensor]) -> fx.Node:
        values = (self._recorder.value(each) for each in tensors)
        flat = [
            self._emit(aten.reshape.default, value, [numel])
            for value, numel in zip(values, _numels(tensors), strict=True)
        ]
        return flat[0] if len(flat) == 1 else self._emit(aten.cat.default, flat)

    def _store(self, tensors: Sequence[Tensor], flat: fx.Node, start: Any = 0) -> None:
        for each in tensors:
            piece = self._emit(aten.slice.Tensor, flat, 0, start, start + each.numel())
            self._recorder.write(each, self._emit(aten.reshape.default, piece, list(each.shape)))
            start = start + each.numel()

    def _parts(self, tensors: Sequence[Tensor], own: Tensor | None = None) -> list[Any]:
        """How many elements belong to each rank, of a list or of one tensor with equal parts."""
        numels = _numels(tensors)
        parts = [numels[0] // self._size] * self._size if len(tensors) == 1 else numels
        if len(parts) != self._size or sum(parts) != sum(numels):
            raise RuntimeError(
                f"{self._name} needs a part for each of {self._size} ranks, but is given "
                f"{len(tensors)} tensors of {', '.join(str(int(n)) for n in numels)} elements."
            )
        if own is not None and (parts[self._rank], tensors[0].dtype) != (own.numel(), own.dtype):
            raise RuntimeError(
                f"{self._name} has {int(parts[self._rank])} elements of {tensors[0].dtype} as this "
                f"rank's part, but its other tensor has {int(own.numel())} of {own.dtype}."
            )
        return parts

    def _only_root(self, tensor: Tensor) -> list[Any]:
        return [tensor.numel() if rank == self._root else 0 for rank in range(self._size)]

    def _swap(self, outputs: list[Tensor], flat: fx.Node, received: Any, sent: Any) -> None:
        self._store(outputs, self._run(functional.all_to_all_single, flat, received, sent))

    def all_reduce(self, tensors: list[Tensor]) -> None:
        for each in tensors:
            total = self._run(functional.all_reduce, self._recorder.value(each), self._reduction)
            if self._root in (None, self._rank):
                self._recorder.write(each, total)

    reduce = all_reduce

    def barrier(self, tensors: list[Tensor]) -> None:
        zero = self._emit(aten.full.default, [1], 0, dtype=torch.uint8, device=tensors[0].device)
        self._run(functional.all_reduce, zero, self._reduction)

    def broadcast(self, tensors: list[Tensor]) -> None:
        for each in tensors:
            value = self._run(functional.broadcast, self._recorder.value(each), self._root)
            self._recorder.write(each, value)

    def all_gather(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        parts = self._parts(outputs, inputs[0])
        if all(each == parts[0] for each in parts):
            flat = self._joined(inputs)
            self._store(outputs, self._run(functional.all_gather_into_tensor, flat, self._size))
        else:
            copies = inputs * self._size
            self._swap(outputs, self._joined(copies), parts, _numels(copies))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        parts, flat = self._parts(inputs, outputs[0]), self._joined(inputs)
        if all(each == parts[0] for each in parts):
            op = functional.reduce_scatter_tensor
            self._store(outputs, self._run(op, flat, self._reduction, self._size))
        else:
            total = self._run(functional.all_reduce, flat, self._reduction)
            self._store(outputs, total, sum(parts[: self._rank]))

    def gather(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        received = self._parts(outputs, inputs[0]) if outputs else [0] * self._size
        self._swap(outputs, self._joined(inputs), received, self._only_root(inputs[0]))

    def scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        if inputs:
            flat, sent = self._joined(inputs), self._parts(inputs, outputs[0])
        else:
            kind = {"dtype": outputs[0].dtype, "device": outputs[0].device}
            flat, sent = self._emit(aten.full.default, [0], 0, **kind), [0] * self._size
        self._swap(outputs, flat, self._only_root(outputs[0]), sent)

    def all_to_all(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self._swap(outputs, self._joined(inputs), self._parts(outputs), self._parts(inputs))

    def all_to_all_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        def parts(tensor: Tensor, name: str) -> list[Any]:
            rows = self._named[name] or [tensor.shape[0] // self._size] * self._size
            if len(rows) != self._size or sum(rows) != tensor.shape[0]:
                raise RuntimeError(
                    f"all_to_all_single cannot split {int(tensor.shape[0])} rows among "
                    f"{self._size} ranks with {name}={self._named[name]}."
                )
            return [count * math.prod(tensor.shape[1:]) for count in rows]

        received = parts(outputs[0], "output_split_sizes")
        self._swap(outputs, self._joined(inputs), received, parts(inputs[0], "input_split_sizes"))
