"""The floor under a workload's step: its library calls, and the bare exchange of its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.workloads import Batch, Workload

aten = torch.ops.aten

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_OTHERS = ("convolution", "scaled_dot_product")


class _Recorder(TorchDispatchMode):
    """Keeps each matrix product, convolution and attention, with its arguments and result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, dict[str, Any], Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in _PRODUCTS or any(word in op.name() for word in _OTHERS):
            self.calls.append((op, args, kwargs or {}, result))
        return result


@dataclass
class Floor:
    """Stands in for a trainer. It trains nothing, so its loss is always 0."""

    calls: list[Callable[[], Any]]
    gradients: Tensor

    def __call__(self, batch: Batch | None = None) -> float:
        for call in self.calls:
            call()
        if dist.is_initialized():
            dist.all_reduce(self.gradients)
        return 0.0

    def state_bytes(self) -> int:
        return 0


def floor(workload: Workload) -> Floor:
    """The calls of one eager forward and backward pass, on operands that are already there.

    Each weight and each weight's gradient has memory of its own. Other operands of one shape share
    theirs, so they are more often in the cache than a real step's could be.
    """
    model = workload.model()
    with _Recorder() as recorder:
        model(**workload.batch(0)).loss.backward()
    weights = [p for p in model.parameters() if p.grad is not None]
    own = {t.untyped_storage().data_ptr() for p in weights for t in (p, p.grad) if t is not None}
    shared: dict[Any, Tensor] = {}

    def operand(place: int | str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.untyped_storage().data_ptr() in own:
            return value.detach()
        return shared.setdefault((place, value.shape, value.stride(), value.dtype), value.detach())

    calls: list[Callable[[], Any]] = []
    for op, args, kwargs, result in recorder.calls:
        if op.overloadpacket in _PRODUCTS:
            op, kwargs = op.overloadpacket.out, {**kwargs, "out": result}
        args = [operand(*each) for each in enumerate(args)]
        calls.append(functools.partial(op, *args, **{k: operand(k, v) for k, v in kwargs.items()}))
    return Floor(calls, torch.zeros(sum(p.numel() for p in weights), dtype=weights[0].dtype))
