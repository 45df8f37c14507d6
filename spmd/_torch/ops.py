"""Private parts of torch's operators and symbolic sizes, for the partitioner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.symbol import SymT, symbol_is_type

__all__ = ["FloorDiv", "OpOverload", "OpOverloadPacket", "TorchDispatchMode"]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overloads(op: Any) -> list[OpOverload]:
    """The overloads meant by an overload, a packet or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return decomposition_table.get(op)


def fake_mode(value: torch.Tensor) -> Any:
    assert isinstance(value, FakeTensor)
    return value.fake_mode


def fake_tensor(like: torch.Tensor, shape: list[Any], dtype: torch.dtype) -> torch.Tensor:
    """`like.new_empty(shape, dtype=dtype)` for a fake tensor, several times faster."""
    if not isinstance(like, FakeTensor) or not all(type(size) is int for size in shape):
        return like.new_empty(shape, dtype=dtype)
    with torch._C._DisableTorchDispatch():
        meta = torch.empty(shape, dtype=dtype, device="meta")
    return FakeTensor(like.fake_mode, meta, like.fake_device)


def symbolic_size(expr: sympy.Expr, like: torch.Tensor) -> torch.SymInt:
    """The size with that expression, among the symbols of the fake tensor `like`."""
    return fake_mode(like).shape_env.create_symintnode(expr, hint=None)


def traced_size(size: int | torch.SymInt) -> int | None:
    """The size's value when it was traced, without a guard. None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def depends_on_data(size: int | sympy.Expr) -> bool:
    return any(symbol_is_type(s, SymT.UNBACKED_INT) for s in getattr(size, "free_symbols", ()))


def symbols_of(value: Any) -> set[sympy.Symbol]:
    """The symbols in a symbolic number, or in the shapes of tensors."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.expr.free_symbols
    parts = value.shape if isinstance(value, torch.Tensor) else value
    return set().union(*map(symbols_of, parts)) if isinstance(parts, tuple | list) else set()
