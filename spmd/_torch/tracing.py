"""Private parts of torch that capture needs: fake tensors, dispatch modes and autograd's state."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo  # optimizers import it on first use, which must not happen inside a trace
from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from torch.fx.graph_module import _loader
from torch.nn.modules import module, transformer
from torch.optim import optimizer
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

__all__ = ["FakeTensor", "FakeTensorMode", "tree_leaves", "tree_map"]

dispatch_modes = _get_current_dispatch_mode_stack
no_function_modes = torch._C.DisableTorchFunction
pop_mode, push_mode = _pop_mode, _push_mode

VALUE_DEPENDENT_ERRORS = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
FAKE_TENSOR_LOGGERS = (fake_tensor.__name__, "torch.fx.experimental")

# `Module.__getattr__` looks in these without an attribute read that could be seen.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
TENSOR_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
GLOBAL_HOOKS = {
    name: hooks
    for owner in (module, optimizer)
    for name, hooks in vars(owner).items()
    if name.startswith("_global_") and name.endswith("_hooks") and "registration" not in name
}
# torch reads a mask here only to pick a faster kernel, and `False` picks the general one.
SHORTCUTS = {transformer._detect_is_causal_mask.__code__}
FAKE_ATTRIBUTES = {"fake_mode", "fake_device", "constant", "real_tensor", "pytype", "dispatch_keys"}
DROPOUT = torch._VF, "dropout"  # what `nn.functional.dropout` calls
CHECK_ALL = torch, "_check_tensor_all_with"
CHECK = torch, "_check_with"
COND = torch.ops.higher_order.cond
PACK, PAD_PACKED = torch._pack_padded_sequence, torch._pad_packed_sequence
is_all_true = torch._is_all_true
BACKWARD_ENTRY = torch.autograd, "_engine_run_backward"


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off in a trace anyway, and skipping it costs time on each op


def flattened(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Its leaves, and a function that makes such a tree of others."""
    leaves, spec = tree_flatten(tree)
    return leaves, spec.unflatten


def op_without_fake(error: BaseException) -> str | None:
    """The name of the op, if the error is that it has no kernel for fake tensors."""
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return str(error.func)
    pattern = r"There was no fake impl registered for <CustomOpDef\((.*?)\)"
    found = re.match(pattern, str(error)) if type(error) is RuntimeError else None
    return found[1] if found else None


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), static_shapes=True)


def forget_fake_results() -> None:
    """Empties the cache that all fake modes share, which grows with each new shape."""
    FakeTensorMode.cache_clear()


def fake_maker(like: FakeTensor) -> Callable[[], FakeTensor]:
    """Makes new fakes with that one's layout, in a third of the time that the constructor takes."""
    mode, device = like.fake_mode, like.fake_device
    with no_python_dispatcher(), fake_tensor.in_kernel_invocation_manager(mode):
        meta = torch.ops.aten.detach.default(like)
    attributes = dict(vars(FakeTensor(mode, meta, device)))

    def make() -> FakeTensor:
        with no_function_modes(), torch._C._DisableTorchDispatch():
            own = meta.data  # which has a version counter of its own
        fake = torch.Tensor._make_subclass(
            FakeTensor, own, False, dispatch_device=True, device_for_backend_keys=device
        )
        if mode._allow_unsafe_data_ptr_access:
            torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
        else:
            torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(attributes)
        return fake

    return make


def is_seeded(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op._tags


def takes_functions(fn: Any) -> bool:
    """Whether it is a higher-order op, other than that of an `autograd.Function` under `vmap`."""
    return type(fn).__module__.startswith("torch._higher_order_ops")


def assume(*facts: Any) -> None:
    """Tells the shape environment what holds of a size that depends on data."""
    for fact in facts:
        torch._check(fact)


def is_only_mode(mode: TorchDispatchMode) -> bool:
    """Whether ops go to this mode, then to fake tensors, and to no other."""
    return torch._C._len_torch_dispatch_stack() == 2 and torch._C._get_dispatch_stack_at(1) is mode


def runs_no_hooks() -> bool:
    """Whether a torch function gets to the dispatch modes with no other Python on the way."""
    return not (
        torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
    )


def only_computes() -> bool:
    """Whether autograd, in both directions, and autocast are off."""
    return not (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch.is_inference_mode_enabled()
        or torch._C._is_any_autocast_enabled()
    )


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is a fake, or what `vmap` and the like wrap around one."""
    return isinstance(tensor, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_symbolic(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides  # type: ignore[attr-defined]


def new_symbol(mode: FakeTensorMode, name: str, example: int) -> Any:
    assert mode.shape_env is not None
    source = ConstantSource(name)
    symbol = mode.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=example, source=source)


def size_guard(
    mode: FakeTensorMode, symbols: Sequence[torch.SymInt]
) -> Callable[[Sequence[int]], bool]:
    """A test of whether the symbols' values meet all that was assumed of them so far."""
    env = mode.shape_env
    assert env is not None
    source = env.produce_guards_expression(symbols) if symbols else None
    if not source:
        return lambda sizes: True
    code: Any = compile(source, "<size guard>", "eval")
    return functools.partial(env.evaluate_guards_expression, code)


def forget_new_symbols(mode: FakeTensorMode) -> None:
    """Tells the shape environment that the data-dependent sizes made so far have their nodes."""
    assert mode.shape_env is not None
    mode.shape_env.pending_fresh_unbacked_symbols.clear()


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Steps out of the trace."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with no_function_modes():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """A quicker `real_tensors`, for code that touches no fake and no tensor subclass."""
    with no_function_modes(), torch._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def native_kernels() -> Iterator[None]:
    """Turns oneDNN and cuDNN off. The public flags may be frozen, and `flags()` resets others."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)


def replayable_views() -> contextlib.AbstractContextManager[None]:
    """Keeps `as_strided` out of the backward pass of a write through a view."""
    return torch.autograd._force_original_view_tracking(True)


class _Lazy(_LazyGraphModule):
    def _lazy_forward(self, *args: Any, **kwargs: Any) -> Any:
        # torch's calls the module again, which never ends if a user has wrapped `forward`.
        self.real_recompile()
        return type(self).forward(self, *args, **kwargs)

    forward = _lazy_forward

    def _real_recompile(self) -> Any:
        code, forward = super()._real_recompile(), type(self).forward
        weakref.finalize(forward, _forget_source, forward.__code__.co_filename)
        return code


def _forget_source(filename: str) -> None:
    """FX keeps the source of all code that it has generated, for tracebacks."""
    _loader.eval_cache.pop(filename, None)
    linecache.cache.pop(filename, None)


def graph_module(graph: fx.Graph, root: torch.nn.Module | None = None) -> fx.GraphModule:
    """A module whose code is generated only if it is called or read."""
    return _Lazy(torch.nn.Module() if root is None else root, graph)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def mark_parameter(fake: torch.Tensor) -> None:
    fake._is_param = True  # type: ignore[attr-defined]


def next_autograd_node() -> int:
    """The number that autograd gives the next node that it records."""
    return torch.autograd._get_sequence_nr()


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def has_call_hooks(owner: torch.nn.Module) -> bool:
    return bool(owner._forward_hooks or owner._forward_pre_hooks)


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def autocast_state() -> tuple[Any, ...]:
    if not torch._C._is_any_autocast_enabled():
        return ()
    kinds = ("cpu", "cuda", "xpu", "mps")
    return tuple((k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k))


no_autocast = torch._C._DisableAutocast
