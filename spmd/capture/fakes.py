"""Fake results of ops, remembered by signature: blocks and per-parameter updates repeat theirs."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from spmd._torch import tracing
from spmd.sizes import Symbolic, expression

_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@functools.cache
def _is_repeatable(op: Any) -> bool:
    return getattr(op, "namespace", None) == "aten" and _UNREPEATABLE.isdisjoint(op.tags)


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is tracing.FakeTensor:
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        if tracing.is_symbolic(value):
            sizes = tuple(size if type(size) is int else expression(size) for size in sizes)
        return sizes, value.dtype, value.fake_device, value.is_conj(), value.is_neg()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return kind, expression(value) if isinstance(value, Symbolic) else value


class Fakes:
    """The tensors that it calls `val` are shared, so nothing may change them."""

    def __init__(self) -> None:
        self.mode = tracing.new_fake_mode()
        self._results: dict[Hashable, Any] = {}
        self._vals: dict[Hashable, torch.Tensor] = {}
        self._metas: dict[int, torch.Tensor] = {}

    def val(self, value: Any) -> Any:
        """A value like this one, which autograd and in-place changes of shape leave alone."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.val, value))
        if not isinstance(value, tracing.FakeTensor):
            return value
        key = _key(value)
        if key not in self._vals:
            meta = tracing.meta_tensor(value)
            self._vals[key] = tracing.FakeTensor(self.mode, meta, value.fake_device)
            self._metas[id(self._vals[key])] = meta
        return self._vals[key]

    def result(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The `val` of an op's result."""
        if not _is_repeatable(op):
            return self.val(op(*args, **kwargs))
        key = op, _key(args), _key(tuple(kwargs.items())), torch.get_default_dtype()
        if key not in self._results:
            self._results[key] = self.val(op(*args, **kwargs))
        return self._results[key]

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A pure op's result, for the step to have."""
        if not _is_repeatable(op):
            return op(*args, **kwargs)
        return self._fresh(self.result(op, args, kwargs))

    def _fresh(self, val: Any) -> Any:
        if isinstance(val, tracing.FakeTensor):
            with tracing.no_modes():
                meta = self._metas[id(val)].data  # which has a version counter of its own
            return tracing.FakeTensor(self.mode, meta, val.fake_device)
        return type(val)(map(self._fresh, val)) if isinstance(val, list | tuple) else val
