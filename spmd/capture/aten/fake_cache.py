"""Caches ops' fake results by signature, since blocks and per-parameter updates repeat them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from spmd._torch import tracing
from spmd.ir.routing import new_grouped
from spmd.ir.sizes import Symbolic, expression

_NO_SYMBOLS = re.compile("to contain only concrete integers|Expected IntList but got GenericList")
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@functools.cache
def is_data_dependent(op: Any) -> bool:
    """Whether the op may give a number or a size that its arguments' shapes do not tell."""
    return getattr(op, "namespace", None) not in ("aten", "spmd") or bool(
        _DATA_DEPENDENT & {*op.tags}
    )


def _sizes_in(value: Any) -> Sequence[Any]:
    if not isinstance(value, torch.Tensor):
        return [value]
    is_size = value.dim() == 0 and value.dtype in (torch.int32, torch.int64)
    return [value.item()] if is_size else value.shape


def with_sizes_it_takes(fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some of torch's functions take no symbolic sizes. Theirs become constants."""
    try:
        return fn(*args, **kwargs)
    except RuntimeError as error:
        if not _NO_SYMBOLS.search(str(error)):
            raise
        leaves, rebuild = tracing.flattened((args, kwargs))
        sizes = [n for each in leaves for n in _sizes_in(each) if type(n) is torch.SymInt]
        if not sizes:
            raise
    for size in sizes:
        int(size)  # guards it, or for one that depends on data leads to another trace
    args, kwargs = rebuild([int(each) if type(each) is torch.SymInt else each for each in leaves])
    return fn(*args, **kwargs)


def _fake_of(op: Any, args: Sequence[Any]) -> Any:
    """torch's fake grouped product refuses two of the dtypes that the real one takes."""
    if op is not torch.ops.aten._grouped_mm.default or len(args) != 3 or args[0].dim() != 2:
        return op
    return new_grouped if args[0].dtype is args[1].dtype in (torch.float32, torch.float16) else op


def cache_key(value: Any) -> Any:
    """All that an op's fake result can depend on, as a key."""
    kind = type(value)
    if kind is tracing.FakeTensor:
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        if tracing.is_symbolic(value):
            sizes = tuple(size if type(size) is int else expression(size) for size in sizes)
        return sizes, value.dtype, value.fake_device, value.is_conj(), value.is_neg()
    if kind is int:
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(cache_key, value))
    return kind, expression(value) if isinstance(value, Symbolic) else value


class FakeCache:
    """Equal `val`s are one object, which nodes share, so the step only ever gets copies of them."""

    def __init__(self) -> None:
        self.mode = tracing.new_fake_mode()
        self._results: dict[Hashable, Any] = {}
        self._vals: dict[Hashable, torch.Tensor] = {}
        self._makers: dict[int, Callable[[], torch.Tensor]] = {}  # by the id of a `val`

    def val(self, value: Any) -> Any:
        """The shared `val` with this value's layout."""
        if not isinstance(value, tracing.FakeTensor):
            return type(value)(map(self.val, value)) if isinstance(value, list | tuple) else value
        key = cache_key(value)
        if (val := self._vals.get(key)) is None:
            make = tracing.fake_maker(value)
            val = self._vals[key] = make()
            self._makers[id(val)] = make
        return val

    def result(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The `val` of an op's result."""
        if is_data_dependent(op):
            return self.val(op(*args, **kwargs))
        key = op, cache_key(args), cache_key(tuple(kwargs.items())), torch.get_default_dtype()
        if (result := self._results.get(key)) is None:
            result = self._results[key] = self.val(
                with_sizes_it_takes(_fake_of(op, args), args, kwargs)
            )
        return result

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A pure op's result, as new tensors."""
        if is_data_dependent(op):
            return op(*args, **kwargs)
        return self.fresh(self.result(op, args, kwargs))

    def fresh(self, val: Any) -> Any:
        """A new tensor with the layout of a `val`."""
        if isinstance(val, tracing.FakeTensor):
            return self._makers[id(val)]()
        return type(val)(map(self.fresh, val)) if isinstance(val, list | tuple) else val
