"""`param_dtype`: gives the ops of the forward pass a cast of each parameter in its place.

The modules keep their stored parameters, and each torch call is decided on its own. So whatever
writes to a parameter, or reads it for the update, works at full precision.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from spmd import ir
from spmd._torch import tracing
from spmd._torch.autograd import accumulating_node
from spmd.capture.inputs import FakeInput, Inputs
from spmd.capture.origins import TORCH, calling_frame
from spmd.capture.python.frames import unwatched
from spmd.ir.nodes import phase, walk_back

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real"}
_NO_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "data_ptr", "untyped_storage"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "requires_grad_"),
    *("__hash__", "__len__", "__deepcopy__", "__reduce_ex__", "__delete__"),
}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__"}
_REPLACES = {"__set__", "__setitem__", "copy_"}
_DETACHED, _PARTS = {"data", "detach"}, {"view", "__getitem__"}  # the usual ways to write to one
# Their kernels take one dtype, which their fake kernels do not all check.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "_prelu_kernel"}
_NORMS = ("layer_norm", "group_norm", "batch_norm")  # these also take 16 bits with float32 weights
_STATISTICS = {fn: inspect.signature(fn) for fn in (F.batch_norm, F.instance_norm)}


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (list, tuple):
            yield from _tensors(value)
        elif issubclass(type(value), Tensor):
            yield value


def _swapped(value: Any, swaps: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_swapped(each, swaps) for each in value)
    if type(value) is dict:
        return {key: _swapped(each, swaps) for key, each in value.items()}
    return swaps.get(id(value), value)


class ParameterCasts(TorchFunctionMode):
    """Inside a module's call a parameter has `dtype`. Outside, it is cast for activations alone."""

    def __init__(self, dtype: torch.dtype, inputs: Inputs) -> None:
        super().__init__()
        self._dtype = dtype
        self._given, self._recorder, self._origins = inputs.given, inputs.recorder, inputs.origins
        self._casts: dict[Hashable, Tensor] = {}  # shared by all uses up to a backward pass
        self._nodes: dict[Any, FakeInput] = {}  # of all casts so far, each with its parameter
        # Views of stored parameters: each with what it views, and how it is made of that.
        self._views: dict[int, tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]] = {}
        self._outside: set[Hashable] = set()  # the uses outside modules, for their recomputation
        self._has_gradients = False

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(fn, "__name__", "")
        if fn in _BACKWARD:
            result = fn(*args, **kwargs)
            # Autograd would leave an older cast's gradient to the end of the next backward pass.
            if not self._origins.backward_depth:
                self._casts.clear()
            self._has_gradients = True
            return result
        attribute = getattr(fn.__self__, "__name__", "") if name in ("__get__", "__set__") else None
        if name == "__get__" and attribute == "dtype" and self._parameter(args[0]):
            return self._dtype if self._is_inside(args[0]) else fn(*args)
        if name in _NO_VALUES or (attribute is not None and attribute not in _VALUE_ATTRIBUTES):
            return fn(*args, **kwargs)
        name = attribute if attribute and name == "__get__" else name

        with unwatched(), tracing.no_function_modes():
            tensors = list(_tensors((args, list(kwargs.values()))))
            stored = [each for each in tensors if self._parameter(each)]
            is_cast = bool(stored) and self._is_cast(name, kwargs, tensors, stored)
            may_be_written = name in _DETACHED or (name in _PARTS and not _is_tracked(tensors[0]))
        if not is_cast or may_be_written:
            result = self._checked(fn, args, kwargs, tensors)
            is_view = bool(stored) and self._follow_views(result, stored[0], fn, args, kwargs)
            if is_view or not is_cast:
                return result
        swaps = {id(each): self.cast(each) for each in stored}
        args, kwargs = _swapped((args, kwargs), swaps)
        if fn in _STATISTICS:
            return self._normalise(fn, _STATISTICS[fn].bind(*args, **kwargs).arguments)
        return self._checked(fn, args, kwargs, [swaps.get(id(t), t) for t in tensors])

    def cast(self, tensor: Tensor) -> Tensor:
        """What the forward pass gets for a tensor: itself, unless it is a parameter or its view."""
        if id(tensor) in self._views:
            _, base, remake = self._views[id(tensor)]
            return remake(self.cast(base))
        if (given := self._parameter(tensor)) is None:
            return tensor
        view = self._recorder.view(tensor)
        autograd = _is_tracked(tensor), torch.is_inference_mode_enabled()
        key = id(tensor), view, view.storage.version, autograd
        if key not in self._casts:
            cast = tensor.to(self._dtype)
            if cast not in self._recorder:  # a wrapper of torch.func's, which must not outlive it
                return cast
            storage = self._recorder.view(cast).storage
            storage.on_write.append(functools.partial(self._refuse_write, given))
            self._casts[key], self._nodes[storage.value] = cast, given
        return self._casts[key]

    def _parameter(self, tensor: Tensor) -> FakeInput | None:
        """The parameter that this is or views, if that is one to cast."""
        if id(tensor) in self._views:
            return self._parameter(self._views[id(tensor)][1])
        given = self._given.get(id(tensor))
        if given is None or given.where.role is not ir.Role.PARAMETER:
            return None
        with tracing.no_function_modes():
            return given if tensor.is_floating_point() and tensor.dtype != self._dtype else None

    def _is_cast(self, name: str, kwargs: Any, tensors: list[Tensor], stored: list[Tensor]) -> bool:
        is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        target = next(_tensors([kwargs.get("out")]), tensors[0] if is_in_place else None)
        if target is not None and (given := self._parameter(target)):
            if name in _REPLACES and self._is_rounded(tensors[-1], given):
                self._refuse_write(given)
            return False
        meets = (self._is_activation(each) for each in tensors if each.dtype == self._dtype)
        is_wanted = self._is_inside(stored[0]) or any(meets)
        return is_wanted and not (target is not None and self._is_state(target))

    def _is_inside(self, parameter: Tensor) -> bool:
        """Whether the running code is part of a module's forward pass, or of its backward pass."""
        origins, caller = self._origins, calling_frame(TORCH)
        if accumulating_node() is not None:
            return False
        if origins.modules:
            return not (self._has_gradients and _is_in_optimizer())
        use = id(self._parameter(parameter)), id(caller.f_code), caller.f_lasti
        if not origins.backward_depth:
            self._outside.add(use)
            return False
        return (
            use not in self._outside if torch.is_grad_enabled() else bool(origins.current().module)
        )

    def _sources(self, tensor: Tensor) -> Iterator[fx.Node]:
        """What the tensor is computed from, other than by way of gradients."""
        value = self._recorder.view(tensor).storage.value if tensor in self._recorder else None
        nodes = [value] if isinstance(value, fx.Node) else []
        return walk_back(*nodes, stop=lambda n: phase(n) == "backward" or n.target is ir.read_grad)

    def _is_activation(self, tensor: Tensor) -> bool:
        passed = {given.node for given in self._given.values() if not given.where.role.is_state}
        is_recomputed = self._origins.backward_depth and accumulating_node() is None
        return is_recomputed or any(n in self._nodes or n in passed for n in self._sources(tensor))

    def _is_rounded(self, value: Tensor, parameter: FakeInput) -> bool:
        """Whether it is a new value for the parameter that was computed from its cast."""
        is_alike = value.dtype == self._dtype and value.shape == parameter.fake.shape
        return is_alike and any(self._nodes.get(n) is parameter for n in self._sources(value))

    def _is_state(self, tensor: Tensor) -> bool:
        view = self._recorder.view
        storage = view(tensor).storage if tensor in self._recorder else None
        state = (given.fake for given in self._given.values() if given.where.role.is_state)
        return any(view(each).storage is storage for each in state)

    def _follow_views(self, result: Any, base: Tensor, fn: Any, args: Any, kwargs: Any) -> bool:
        """Notes the results that view a stored parameter. Their casts will view its cast."""
        view, has_grad = self._recorder.view, torch.is_grad_enabled()

        def remake(index: int, cast: Tensor) -> Tensor:
            others, options = _swapped((args, kwargs), {id(base): cast})
            with torch.set_grad_enabled(has_grad):
                return list(_tensors([fn(*others, **options)]))[index]

        is_view = False
        for index, each in enumerate(_tensors([result])):
            if each in self._recorder and view(each).storage is view(base).storage:
                is_view = True
                if each.dtype == base.dtype and not self._parameter(each):
                    self._views[id(each)] = each, base, functools.partial(remake, index)
        return is_view

    def _normalise(self, fn: Any, arguments: dict[str, Any]) -> Tensor:
        """The kernels need the weights in the dtype of the running statistics, which is kept."""
        dtype, statistics = arguments["input"].dtype, arguments.get("running_mean")
        if statistics is None:
            return self._checked(fn, (), arguments, list(_tensors(arguments.values())))
        is_mixed = dtype.itemsize == 2 and statistics.dtype is torch.float32
        for name in ("weight", "bias") if is_mixed else ("weight", "bias", "input"):
            if arguments.get(name) is not None:
                arguments[name] = arguments[name].to(statistics.dtype)
        return fn(**arguments).to(dtype)

    def _checked(self, fn: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Makes the call. If it cannot take its mixture of dtypes, the error gives the fix."""
        with tracing.no_function_modes():
            dtypes = {each.dtype for each in tensors if each.is_floating_point()}
        if len(dtypes) < 2 or self._dtype not in dtypes:
            return fn(*args, **kwargs)
        nodes, other = self._recorder.builder.graph.nodes, min(dtypes - {self._dtype}, key=str)
        last = next(iter(reversed(nodes)))
        try:
            result = fn(*args, **kwargs)
        except RuntimeError as error:
            if "type" in str(error) and not self._origins.stopped:
                self._refuse_mixture(fn, other)
            raise
        for node in reversed(nodes):
            if node is last:
                break
            if _mixes(node):
                self._refuse_mixture(fn, other)
        return result

    def _refuse_mixture(self, fn: Any, other: torch.dtype) -> NoReturn:
        self._origins.refuse(
            f"calls {getattr(fn, '__name__', fn)} on {other} and {self._dtype} together",
            "`param_dtype` casts parameters, and not inputs or buffers. Cast the tensor with "
            f"`.to({self._dtype})`, or call the model under torch.autocast.",
        )

    def _refuse_write(self, parameter: FakeInput) -> NoReturn:
        self._origins.refuse(
            f"changes {parameter.where.path} by way of the {self._dtype} copy that `param_dtype` "
            "makes, which would lose its precision",
            "Use in-place ops on the parameter, such as `lerp_`, or do it outside `forward`.",
        )


def parameter_casts(dtype: torch.dtype | None, inputs: Inputs) -> Any:
    return contextlib.nullcontext() if dtype is None else ParameterCasts(dtype, inputs)


def _is_tracked(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def _is_in_optimizer() -> bool:
    """Whether the code is an optimizer's, which a module's `forward` may step."""
    files = inspect.getfile(Optimizer), inspect.getfile(nn.Module)
    called = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(calling_frame()))
    return next((each for each in called if each in files), None) == files[0]


def _mixes(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_norm = any(each in name for each in _NORMS)
    if name not in _PRODUCTS and not is_norm:
        return False
    values = (each.meta["val"] for each in node.all_input_nodes)
    first, *others = (each.dtype for each in values if isinstance(each, Tensor))
    allowed = {first, torch.float32} if is_norm and first.itemsize == 2 else {first}
    return not allowed.issuperset(others)
