"""The function mode: what has to be seen above autograd, or before torch parses its arguments."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from spmd._torch import tracing
from spmd.capture.aten import recurrent
from spmd.capture.aten.arithmetic import Arithmetic
from spmd.capture.aten.attention import ATTENDING, call_attending
from spmd.capture.aten.builder import HostScalar, is_random
from spmd.capture.aten.call_cache import CACHEABLE, CallCache
from spmd.capture.aten.decompositions import decomposition
from spmd.capture.aten.fake_cache import with_sizes_it_takes
from spmd.capture.aten.gradients import Gradients
from spmd.capture.aten.packed import PackedSequences, asks_for_rows
from spmd.capture.aten.recorder import Recorder
from spmd.capture.checks import gaussian_nll_loss, is_validation
from spmd.capture.origins import READS_A_VALUE, USE_WHERE, Origins, calling_frame
from spmd.capture.python.draws import Draws
from spmd.capture.python.frames import unwatched
from spmd.capture.python.proxies import OpaqueProxy
from spmd.capture.python.scalars import Expr, Scalar, Tape, pinned
from spmd.ir.ctc import ctc_loss
from spmd.ir.nodes import walk_back

# The vendors' kernels for these keep workspaces that only autograd can pass to the backward op.
_NATIVE_ONLY = {*recurrent.RNNS, "batch_norm", "instance_norm"}
_C_FUNCTIONS = {BuiltinFunctionType, MethodDescriptorType, MethodWrapperType}
_INERT = {
    *(int, float, bool, str, type(None), type(...), torch.Size, torch.SymInt),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_FROM_LISTS = (torch.tensor, torch.as_tensor)
_MOST_DRAWN = 256  # each number becomes an input of the graph


class Functions(TorchFunctionMode):
    def __init__(
        self,
        recorder: Recorder,
        tape: Tape,
        origins: Origins,
        gradients: Gradients,
        stray: Callable[[Tensor], Tensor],
        touched: set[int],
        draws: Draws,
        constant_size: Callable[[Expr], int | None],
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._tape = tape
        self._origins = origins
        self._stray = stray
        self._touched = touched
        self._draws, self._constant_size = draws, constant_size
        self._arithmetic = Arithmetic(recorder, tape.pin)
        self._call_cache = CallCache(recorder)
        self._packed = PackedSequences(recorder)
        self.handlers: dict[Any, Callable[..., Any]] = {
            Tensor.grad.__get__: gradients.get,  # type: ignore[union-attr]
            Tensor.grad.__set__: gradients.set,  # type: ignore[union-attr]
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
            Tensor.data_ptr: self._data_ptr,
            tracing.PACK: functools.partial(self.call_instead, self._packed.pack),
            tracing.PAD_PACKED: functools.partial(self.call_instead, self._packed.pad),
            **dict.fromkeys(
                (torch.ctc_loss, F.ctc_loss), functools.partial(self.call_instead, ctc_loss)
            ),
            F.gaussian_nll_loss: gaussian_nll_loss,
            Tensor.item: self._item,
            Tensor.tolist: self._tolist,
            Tensor.__bool__: self._bool,
            Tensor.is_nonzero: self._bool,
            Tensor.__contains__: lambda t, element: bool(self._item((t == element).any())),
            tracing.is_all_true: torch.all,
            Tensor.__float__: lambda t: float(self._item(t)),
            Tensor.__int__: lambda t: int(self._item(t)),
            Tensor.__index__: lambda t: operator.index(self._item(t)),
            Tensor.__repr__: lambda t, **_: tape.text(t, repr),
            Tensor.__format__: lambda t, spec: tape.text(t, lambda value: format(value, spec)),
            **dict.fromkeys((Tensor.numpy, Tensor.__array__), self._refuse_read),
            **dict.fromkeys((torch.equal, Tensor.equal), self._equal),
            **dict.fromkeys((torch.allclose, Tensor.allclose), self._allclose),
        }

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found: set[type] = set()
        # Python runs several times faster unwatched, which it may where none of the user's can.
        with unwatched():
            self._scan(args, found)
            self._scan(kwargs.values(), found)
            if type(fn) in _C_FUNCTIONS and found <= {Scalar} and self._is_direct():
                if fn in CACHEABLE and tracing.only_computes():
                    return self._call_cache.call(
                        fn, args, kwargs, lambda: self._call(fn, args, kwargs, found)
                    )
                if not fn.__name__.startswith("_fused"):  # those become torch.optim's Python
                    return self._call(fn, args, kwargs, found)
        return self._call(fn, args, kwargs, found)

    def _is_direct(self) -> bool:
        recorder = self._recorder
        is_alone = tracing.is_only_mode(recorder) and tracing.runs_no_hooks()
        return is_alone and not recorder.differentiable

    def _call(self, fn: Any, args: Any, kwargs: dict[str, Any], found: set[type]) -> Any:
        if Tensor in found:
            args, kwargs = tracing.tree_map(self._faked, (args, kwargs))
        handler = self.handlers.get(fn)
        if handler is not None:
            return handler(*args, **kwargs)
        if fn in ATTENDING and not self._recorder.differentiable:
            return call_attending(fn, self._constant(args), self._constant(kwargs))
        name = getattr(fn, "__name__", "")
        if tracing.takes_functions(fn):
            fix = "Write it as a Python loop or call, which a compiled step follows."
            self._origins.refuse(f"calls torch's higher-order op {name}", fix)
        if fn in _INDEXING and type(args[1]) is tuple and any(map(_lists_indices, args[1])):
            index = tuple(torch.stack(each) if _lists_indices(each) else each for each in args[1])
            args = args[0], index, *args[2:]
        if fn is Tensor.__getitem__ and asks_for_rows(*args):
            return self.call_instead(self._packed.rows, args[0])
        if fn in _FROM_LISTS and args and _holds_tensors(args[0]):
            return _stacked(*args, **kwargs)
        if fn in _FROM_LISTS and args and _holds_sizes(args[0]):
            return _of_sizes(*args, **kwargs)
        if fn is Tensor.uniform_ and len(args) == 3 and _holds_tensors(args[1:]):
            low, high = (each.detach() for each in args[1:])  # torch would read them
            return self._call(fn, args[:1], kwargs, set()).mul_(high - low).add_(low)
        if kwargs.get("generator") and (drawn := self._drawn(fn, args, kwargs)) is not None:
            return drawn
        if name.startswith(("_f", "one_hot")) and (decomposed := decomposition(name)):
            with self:
                return decomposed(*args, **kwargs)
        if fn is Tensor.__setitem__ and _is_masked_fill(*args):
            fn = Tensor.masked_fill_  # indexing would read a mask that has no dimensions
        if Scalar in found:
            result = self._arithmetic.call(fn, args, kwargs)
            if result is not NotImplemented:
                return result
            args, kwargs = self._constant(args), self._constant(kwargs)
        if name in recurrent.RNNS and len(args) == 9 and not isinstance(args[3], bool):
            return self.call_instead(self._packed.rnn, name, *args)
        if name in recurrent.RNNS and self._runs_whole_layers(*args):
            return recurrent.by_layers(name, *args)
        if name not in _NATIVE_ONLY:
            return with_sizes_it_takes(fn, args, kwargs)
        with tracing.native_kernels():
            return fn(*args, **kwargs)

    def call_instead(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a stand-in for a function of torch's, as the step itself would."""
        with self:
            return fn(*args, **kwargs)

    def _runs_whole_layers(self, *args: Any) -> bool:
        """Not where autograd will run over the graph's own ops."""
        return (
            len(args) == 9 and recurrent.uses_cudnn(args[0]) and not self._recorder.differentiable
        )

    def _scan(self, values: Any, found: set[type]) -> None:
        """Notes Scalars, real tensors, and as `object` whatever else may run Python."""
        for value in values:
            kind = type(value)
            if kind is tracing.FakeTensor:
                self._touched.add(id(value))
            elif kind in _INERT:
                continue
            elif kind is Scalar:
                found.add(Scalar)
            elif issubclass(kind, OpaqueProxy):
                value.touched()
            elif kind is list or kind is tuple:
                self._scan(value, found)
            elif kind is slice:
                self._scan((value.start, value.stop, value.step), found)
            else:
                found.add(Tensor if _is_real(value) else object)

    def _faked(self, value: Any) -> Any:
        return self._stray(value) if _is_real(value) else value

    def _constant(self, value: Any) -> Any:
        """Pins the Scalars. Whole numbers read from tensors become symbolic sizes instead."""
        kind = type(value)
        if kind is Scalar and value.expr.measured and type(value.expr.value) is int:
            if (size := self._constant_size(value.expr)) is not None:
                return size
            return self._arithmetic.tensor(value.expr, torch.int64, torch.device("cpu")).item()
        if kind is list or kind is tuple:
            return kind(map(self._constant, value))
        if kind is dict:
            return {key: self._constant(item) for key, item in value.items()}
        if kind is slice:
            return slice(*self._constant((value.start, value.stop, value.step)))
        return pinned(value)

    def _refuse_read(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._origins.refuse(READS_A_VALUE, USE_WHERE)

    def _equal(self, input: Tensor, other: Tensor) -> bool:
        return input.shape == other.shape and bool(self._item((input == other).all()))

    def _allclose(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self._item(torch.isclose(*args, **kwargs).all()))

    def _drawn(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A few numbers from the step's own generator, which are drawn before the graph runs."""
        name = fn.__name__
        target: Any = args[0] if name.endswith(("_", "_like")) and args else None
        leaves, rebuild = tracing.flattened((args, kwargs))
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                node = self._recorder.node(leaf)
                if leaf.numel() > _MOST_DRAWN or leaf.requires_grad:
                    return None
                if (
                    data := [0] * leaf.numel() if leaf is target else self._evaluated(node)
                ) is None:
                    return None
                shape: Any = [*map(int, leaf.shape)]
                kind: dict[str, Any] = {"dtype": leaf.dtype, "device": leaf.device}
                with tracing.real_tensors():
                    leaves[index] = torch.tensor(data, **kind).view(shape)
            else:
                leaves[index] = int(leaf) if type(leaf) is torch.SymInt else pinned(leaf)
        args, kwargs = rebuild(leaves)
        drawn = self._draws.draw(kwargs["generator"], lambda: fn(*args, **kwargs).clone())
        with tracing.real_tensors():
            shape, dtype, device = drawn.value.shape, drawn.value.dtype, drawn.value.device
            if not 0 < shape.numel() <= _MOST_DRAWN or "out" in kwargs:
                return None
            listed = self._tape.apply(_listed, drawn)
        numbers = [self._tape.apply(operator.getitem, listed, i) for i in range(shape.numel())]
        parts = [self._arithmetic.tensor(number, dtype, device) for number in numbers]
        result = torch.stack(parts).view(shape) if shape else parts[0]
        return target.copy_(result) if target is not None and name.endswith("_") else result

    def _elements(self, tensor: Tensor) -> list[Any]:
        with self._recorder.editing():
            value = self._recorder.value(tensor)
        if isinstance(value, HostScalar):
            return [self._tape.wrap(value.number)]
        if self._recorder.refuse_inside:
            self._recorder.refuse_inside("needs a tensor's value in Python")
        constant = self._evaluated(value)
        if constant is not None:
            return constant
        elements = self._tape.measure(tensor.detach().clone())
        picks = (self._tape.apply(operator.getitem, elements, i) for i in range(tensor.numel()))
        return list(map(self._tape.wrap, picks))

    def _evaluated(self, node: fx.Node) -> list[Any] | None:
        """The elements of a tensor that is computed from constants alone."""
        values: dict[fx.Node, Any] = dict(self._recorder.constants)
        needed = []
        for each in walk_back(node, stop=lambda n: n in values):
            is_pure = each.op == "call_function" and each not in self._recorder.effects
            if not is_pure or is_random(each.target, each.args, each.kwargs):
                return None
            needed.append(each)
        with tracing.real_tensors():
            for each in sorted(needed):
                args, kwargs = fx.map_arg((each.args, each.kwargs), values.__getitem__)
                values[each] = each.target(*args, **kwargs)  # type: ignore[operator]
            return values[node].flatten().tolist()

    def _item(self, tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            raise RuntimeError(f"a tensor with {tensor.numel()} elements has no single value")
        return self._elements(tensor)[0]

    def _tolist(self, tensor: Tensor) -> Any:
        elements = iter(self._elements(tensor))

        def nest(shape: tuple[int, ...]) -> Any:
            return [nest(shape[1:]) for _ in range(shape[0])] if shape else next(elements)

        return nest(tuple(tensor.shape))

    def _bool(self, tensor: Tensor) -> bool:
        caller = calling_frame()
        if caller.f_code in tracing.SHORTCUTS:
            return False
        return is_validation(tensor, caller) or bool(self._item(tensor))

    def _data_ptr(self, tensor: Tensor) -> int:
        """An RNN does not move its weights into one buffer if their addresses are equal."""
        is_packing = calling_frame().f_globals.get("__name__") == torch.nn.RNNBase.__module__
        return 0 if is_packing else tensor.data_ptr()

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        if (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
            self._origins.refuse(
                "gives a tensor's .data another shape, dtype or device",
                f"Do that between calls: it goes from {tensor.dtype} on {tensor.device} to "
                f"{data.dtype} on {data.device}. If the line converts a module, convert that "
                "module in the same way before the first call.",
            )
        self._recorder.rebind(tensor, data)


def swap_as_data(swap: Callable[[Tensor, Tensor], None], old: Tensor, new: Tensor) -> None:
    """`Module.to` sets a real parameter's data, but swaps a fake one, which no mode sees."""
    if calling_frame().f_globals.get("__name__") == torch.nn.Module.__module__:
        old.data = new
    else:
        swap(old, new)


def _holds_tensors(data: Any) -> bool:
    is_list = isinstance(data, list | tuple)
    return is_list and all(isinstance(each, Tensor) for each in tracing.tree_leaves(data) or [0])


def _lists_indices(data: Any) -> bool:
    """An index such as the `rows` of `zip(*pairs)`, whose tensors torch would read."""
    is_list = type(data) in (list, tuple) and len(data) > 0
    return is_list and all(isinstance(each, Tensor) and each.dim() == 0 for each in data)


def _stacked(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """In place of `torch.tensor` on lists of tensors, which would read each."""

    def stack(item: Any) -> Tensor:
        is_one = isinstance(item, Tensor)
        return item.detach().reshape(()) if is_one else torch.stack(list(map(stack, item)))

    result = stack(data).to(device=device or torch.get_default_device(), dtype=dtype)
    return result.requires_grad_(options.get("requires_grad", False))


def _holds_sizes(data: Any) -> bool:
    return {*map(type, tracing.tree_leaves(data))} - {int} == {torch.SymInt}


def _of_sizes(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """In place of `torch.tensor` on symbolic sizes, which would make constants of them."""
    each = tracing.tree_map(lambda n: torch.full((), n, dtype=torch.int64, device=device), data)
    return _stacked(each, dtype, device, **options)


def _listed(tensor: Tensor) -> list[Any]:
    return tensor.flatten().tolist()


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not tracing.is_traced(value)


def _is_masked_fill(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.dim() == target.dim() == 0 and isinstance(value, int | float)
