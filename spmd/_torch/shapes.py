"""Private parts of fake tensors and symbolic sizes."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, _constrain_range_for_size
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.symbol import SymT, symbol_is_type

__all__ = ["FakeTensor", "FloorDiv"]


def has_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_mode(value: torch.Tensor) -> Any:
    assert isinstance(value, FakeTensor)
    return value.fake_mode


def keeping_symbols(like: torch.Tensor) -> AbstractContextManager[Any]:
    """Before torch 2.13, matmul's C++ fixes its operands' sizes at the values that were traced."""
    env = fake_mode(like).shape_env
    is_needed = torch.__version__ < "2.13" and env is not None and env.var_to_range
    return enable_python_dispatcher() if is_needed else nullcontext()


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


def symbolic_length(example: int) -> tuple[torch.SymInt, FakeTensorMode]:
    """A new symbol, and the mode in which to make tensors of that length."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return mode.from_tensor(torch.empty(example, 0), static_shapes=False).shape[0], mode  # type: ignore[return-value]


def guards_hold(length: torch.SymInt, value: int) -> bool:
    """Whether what was compiled for a `symbolic_length` serves that value. It takes 2 at least."""
    known = {length.node._expr: sympy.Integer(value)}
    return value > 1 and all(each.expr.xreplace(known) for each in length.node.shape_env.guards)


def expected_size(like: torch.Tensor, expected: int) -> torch.SymInt:
    """A new size that depends on data. `traced_size` and `largest` take it to be `expected`."""
    shapes = fake_mode(like).shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        size = shapes.create_unbacked_symint()
    _constrain_range_for_size(size)
    vars(shapes).setdefault("spmd_expected", {})[size.node.expr] = sympy.Integer(expected)
    return size  # type: ignore[no-any-return]


def expected_sizes(size: torch.SymInt) -> dict[sympy.Symbol, sympy.Integer]:
    """The symbols in the size that `expected_size` has made."""
    expected = getattr(size.node.shape_env, "spmd_expected", {})
    return {each: expected[each] for each in size.node.expr.free_symbols & expected.keys()}


def traced_size(size: int | torch.SymInt) -> int | None:
    """The size's value when it was traced, without a guard. None if it depends on data."""
    if not isinstance(size, torch.SymInt):
        return size
    return largest(size) if size.node.hint is None and expected_sizes(size) else size.node.hint


def depends_on_data(size: int | sympy.Expr) -> bool:
    return any(symbol_is_type(s, SymT.UNBACKED_INT) for s in getattr(size, "free_symbols", ()))


def symbols_of(value: Any) -> set[sympy.Symbol]:
    """The symbols in a symbolic number, or in the shapes of tensors."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.expr.free_symbols
    parts = value.shape if isinstance(value, torch.Tensor) else value
    return set().union(*map(symbols_of, parts)) if isinstance(parts, tuple | list) else set()


def largest(size: int | torch.SymInt) -> int | None:
    """The size as it was traced. If it depends on data, its upper bound, or None without one."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    shapes = size.node.shape_env
    traced = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    bound = shapes.bound_sympy(
        sympy.sympify(size.node.expr.xreplace(traced | expected_sizes(size)))
    ).upper
    return int(bound) if isinstance(bound, sympy.Integer) and bound < 2**48 else None
