"""Private parts of torch that tracing a module to a functional graph needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import core_aten_decompositions
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

__all__ = [
    "GuardOnDataDependentSymNode",
    "core_aten_decompositions",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_unflatten",
]


def static_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def without_writes(
    fn: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """Calls `fn` with each write made a new value. Gives its results and the inputs' new values."""

    def value(tensor: Tensor) -> Tensor:
        return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor

    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with torch._C._ExcludeDispatchKeyGuard(keys), FunctionalTensorMode():
        wrapped = [FunctionalTensor.to_functional(each) for each in inputs]
        results = [value(each) for each in fn(list(wrapped))]
        finals = enumerate(map(value, wrapped))
        return results, {i: final for i, final in finals if final is not inputs[i]}


@contextlib.contextmanager
def standing_in(
    root: nn.Module, tensors: dict[int, Tensor], call: Callable[..., Any]
) -> Iterator[None]:
    """Each module holds `tensors[id(own)]`, and calling it runs `call(module, plain, ...)`.

    Afterwards the modules are as they were, whatever they stored meanwhile.
    """
    saved = [(module, dict(vars(module))) for module in root.modules()]

    def swapped(table: dict[str, Any]) -> dict[str, Any]:
        return {name: tensors.get(id(each), each) for name, each in table.items()}

    try:
        for module, _ in saved:
            own = vars(module)
            own.update(swapped(own), _parameters=swapped(own["_parameters"]))
            own.update(_buffers=swapped(own["_buffers"]))
            own["_compiled_call_impl"] = lambda *args, _module=module, **kwargs: call(
                _module, _module._call_impl, args, kwargs
            )
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return tensor.untyped_storage()._cdata
