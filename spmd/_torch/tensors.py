"""Private ways to reach a tensor's memory and hooks, and to subclass it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

# Takes sizes, strides and a change of offset. It checks nothing, and autograd is not told.
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = (
    torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
)
is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
T = TypeVar("T", bound=Tensor)
has_profiler = torch.autograd._profiler_enabled  # any on this thread, `recording`'s too
no_torch_function = torch._C.DisableTorchFunctionSubclass
_library = torch.library.Library("aten", "IMPL")


def share_hooks(old: Tensor, new: Tensor) -> None:
    """Gives `new` the hooks of `old`. Their handles still remove them."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(old, table)) is not None:
            setattr(new, table, hooks)


def version(tensor: Tensor) -> int:
    return tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # an inference tensor has none
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def tensor_at(address: int, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor over memory that it does not own, and so does not keep alive."""
    nbytes = numel * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def is_aliased(tensor: Tensor, besides: Tensor | None = None) -> bool:
    """Whether another tensor uses the same storage, not counting `besides` and its base."""
    storage = tensor.untyped_storage()
    known = 0 if besides is None else 1 + besides._is_view()
    return torch._C._storage_Use_Count(storage._cdata) > known + 2  # `tensor` and `storage`


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)


def add_all(destinations: list[Tensor], terms: list[Tensor]) -> None:
    if destinations:
        torch._foreach_add_(destinations, terms)


def wrapper(cls: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor with the sizes, strides and dtype of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(  # type: ignore[return-value]
        cls, like.shape, like.stride(), dtype=like.dtype, device=device
    )


def before_set_data(check: Callable[[Tensor, Tensor], None]) -> None:
    """Calls `check(tensor, value)` on `tensor.data = value` if either has `__torch_dispatch__`.

    Only `tensor` has a say in it otherwise, and takes the null pointer of a wrapper as its memory.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, value: Tensor) -> bool:
        check(tensor, value)
        return op.decompose(tensor, value)

    _library.impl(op, kernel, "PythonTLSSnapshot")


def storage_id(tensor: Tensor) -> int | None:
    """Equal for tensors that share their memory, on the meta device too."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    info = torch._C._SchemaInfo(op._schema)  # type: ignore[attr-defined]  # knows of batch norm
    return [
        (i, arg.name) for i, arg in enumerate(op._schema.arguments) if info.is_mutable(arg.name)
    ]


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of an ATen op may write to."""
    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(op)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[list[int]]:
    """Gives a list that, at the end, has the size of each allocation (+) and release (-) in turn.

    It sees the calling thread alone, which must not be under another profiler.
    """
    changes: list[int] = []
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    for event in (event for events in threads for event in events):
        if event.kind() == "memory_alloc":
            on_cpu = device.type == "cpu"
            changes.append(event.cpu_memory_usage() if on_cpu else event.cuda_memory_usage())
