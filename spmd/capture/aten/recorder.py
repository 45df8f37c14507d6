"""The dispatch mode that records each ATen op of the step, in functional form."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from spmd._torch import tracing
from spmd._torch.autograd import has_own_backward
from spmd._torch.ops import OpOverload, named_arguments, schema
from spmd.capture.aten import collectives, functionalize
from spmd.capture.aten.builder import (
    CPU,
    Builder,
    Value,
    is_random,
    same_sizes,
    val_of,
)
from spmd.capture.aten.fake_cache import is_data_dependent
from spmd.capture.aten.functionalize import Storage, View
from spmd.capture.aten.in_place import record_writes
from spmd.capture.aten.recurrent import CELLS
from spmd.capture.aten.rng import RngTracker
from spmd.capture.aten.simplify import cast_and_expand, simplify
from spmd.capture.origins import MARK, READS_A_VALUE, USE_WHERE, Origins
from spmd.capture.python.frames import unwatched
from spmd.ir import calls

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default
_METADATA = {
    aten.sym_size,
    aten.sym_stride,
    aten.sym_numel,
    aten.sym_storage_offset,
    aten.is_same_size,
    aten.is_contiguous,
    aten.is_pinned,
    aten._fused_sdp_choice,
    aten.record_stream,
}
_IDENTITIES = {aten.detach.default, aten.detach_.default, aten.alias.default}
_RESHAPES = {aten.view.default, aten._reshape_alias.default}
_RESIZES = {aten.resize_.default, aten.resize_as_.default}
_SPLITS = {aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes}
_BATCH_NORMS = {aten.native_batch_norm.default, aten._native_batch_norm_legit.default}
# Where each takes its labels. Their fake kernels and Inductor's fail on uint8 ones.
_LABELS = {
    **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), 1),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), 2),
}


@functools.cache
def _reads_metadata(op: OpOverload) -> bool:
    return op.namespace in ("prim", "profiler") or op.overloadpacket in _METADATA


@functools.cache
def _makes_views(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _SPLITS


class Recorder(tracing.DispatchMode):
    """The step's fake tensors carry only layouts. This maps each to its value in the graph."""

    def __init__(
        self,
        builder: Builder,
        origins: Origins,
        rng: RngTracker,
        stray: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        super().__init__()
        self.builder = builder
        self.constants: dict[fx.Node, torch.Tensor] = {}
        self.effects: list[fx.Node] = []  # ops that run even if nothing reads their result
        self.differentiable = False  # whether to record where gradients stop
        # Takes an op's result, and may make constants of its sizes that depend on data.
        self.sized: Callable[[Any], Any] = lambda result: result
        self.refuse_inside: Callable[[str], Any] | None = None  # while it records a subgraph
        self._origins = origins
        self._rng = rng
        self._stray = stray  # gives the fake for a real tensor
        self._views: dict[int, tuple[torch.Tensor, View]] = {}

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._views

    def known(self) -> set[int]:
        """The ids of all tensors so far."""
        return set(self._views)

    def storages(self) -> list[Storage]:
        return [view.storage for _, view in self._views.values()]

    def note_split(self) -> None:
        self._origins.note("split")

    def view(self, tensor: torch.Tensor) -> View:
        if id(tensor) not in self._views:
            if tensor.requires_grad or isinstance(tensor, tracing.FakeTensor):
                self._origins.refuse(
                    "uses a tensor that was kept where a compiled step cannot see it",
                    "Pass it as an argument, or keep it on a module.",
                )
            tensor = self._stray(tensor)
        if self.differentiable and has_own_backward(tensor):
            self._origins.refuse(
                "uses an autograd.Function or a gradient hook, which a Pipe would drop",
                "Use spmd.PipelineParallel, which follows the backward pass too.",
            )
        return self._views[id(tensor)][1]

    def value(self, tensor: torch.Tensor) -> Value:
        return functionalize.read(self.builder, self.view(tensor))

    def node(self, tensor: torch.Tensor) -> fx.Node:
        """The node of the tensor's present value."""
        with self.editing() as builder:
            return builder.node(self.value(tensor))

    def tensor(self, node: fx.Node) -> torch.Tensor:
        """A new tensor with the node's value. Only while `editing`."""
        fakes = self.builder.fakes
        self.define(tensor := fakes.fresh(fakes.val(node.meta["val"])), node)
        return tensor

    def define(self, tensor: torch.Tensor, value: Value, val: torch.Tensor | None = None) -> None:
        """Makes `tensor` the base of a new storage. `val` is the tensor's, if that is at hand."""
        layout = self.builder.fakes.val(tensor) if val is None else val
        storage = Storage(functionalize.match_layout(self.builder, value, layout), layout)
        self._views[id(tensor)] = tensor, View(storage)

    def rebind(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """Makes `tensor` an alias of `other`."""
        self._views[id(tensor)] = tensor, self.view(other)

    def whole(self, storage: Storage) -> torch.Tensor:
        """A new tensor that is all of the storage."""
        tensor = self.builder.fakes.fresh(self.builder.fakes.val(storage.layout))
        self._views[id(tensor)] = tensor, View(storage)
        return tensor

    def call(self, body: calls.Body, tensors: Any, numbers: Any, is_random: bool = False) -> Any:
        """Adds a node that runs the body, and returns its results. Only while `editing`."""
        op = calls.random_call if is_random else calls.call
        return self._record(op, (list(tensors), list(numbers), calls.key_for(body)), {})

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        try:
            functionalize.write(self.builder, self.view(tensor), value)
        except KeyError as missing:
            self._origins.refuse(
                f"writes to a view made by {missing.args[0]}", "Clone the tensor before the write."
            )

    @contextlib.contextmanager
    def editing(self) -> Iterator[Builder]:
        """For work on the graph from outside a dispatch."""
        with unwatched():
            self.builder.origin = self._origins.current()
            if not tracing.is_only_mode(self):
                with tracing.real_tensors(), self.builder.fake_mode:
                    yield self.builder
                return
            tracing.pop_mode()  # the same, without entering the fake mode again
            try:
                with tracing.no_function_modes():
                    yield self.builder
            finally:
                tracing.push_mode(self)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and type(args[0]) is tracing.FakeTensor:
            return args[0].fake_device
        kwargs = kwargs or {}
        if op in CELLS:
            with self:
                return CELLS[op](*args, **kwargs)
        if torch.is_inference_mode_enabled() and op.namespace == "aten" and not _reads_metadata(op):
            with self:  # autograd, which is off, would have decomposed it
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with unwatched():
            if _reads_metadata(op):
                return op(*args, **kwargs)
            with tracing.no_function_modes():
                self.builder.origin = self._origins.current()
                if op is aten.lift_fresh.default:
                    return self._constant(args[0])
                args, kwargs = fx.node.map_aggregate((args, kwargs), self._check_argument)  # type: ignore[misc]
                result = self._record(op, args, dict(kwargs))
                tracing.forget_new_symbols(self.builder.fake_mode)
                return self.sized(result) if is_data_dependent(op) else result

    def _check_argument(self, arg: Any) -> Any:
        if type(arg) is int or id(arg) in self._views:
            return arg
        if type(arg) is torch.device and arg.type == "cpu":
            return CPU  # real tensors drop the index of "cpu:0", and fake ones do not
        if isinstance(arg, torch.Generator):
            self._origins.refuse(
                "draws from its own torch.Generator, and not just a few numbers",
                f"Leave out generator=, or {MARK}",
            )
        if isinstance(arg, torch.Tensor):
            self.view(arg)
            return self._stray(arg)
        return arg

    def _values(self, tree: Any) -> Any:
        def lower(arg: Any) -> Any:
            if not isinstance(arg, torch.Tensor):
                return arg
            if self._stops_gradient(arg):
                return self.builder.emit(aten.detach.default, self.value(arg))
            return self.value(arg)

        return fx.node.map_aggregate(tree, lower)

    def _stops_gradient(self, tensor: torch.Tensor, op: Any = None) -> bool:
        if not (self.differentiable and tensor.requires_grad):
            return False
        return op in (aten.detach.default, aten.detach_.default) or not torch.is_grad_enabled()

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "c10d":
            return collectives.record(self, self._origins, op, args, kwargs)
        if "sparse" in op.name():
            self._origins.refuse(
                "makes a sparse tensor", "Use dense ones: for an embedding, sparse=False."
            )
        if op in _LABELS and args[at := _LABELS[op]].dtype is torch.uint8:
            labels = self._record(aten._to_copy.default, (args[at],), {"dtype": torch.int64})
            args = (*args[:at], labels, *args[at + 1 :])
        if op in _BATCH_NORMS:
            return self._batch_norm(*args, **kwargs)
        if op is aten.native_dropout.default:
            return self._dropout(*args, **kwargs)
        if op in _RESIZES and self._resized(args[0], getattr(args[1], "shape", args[1]), **kwargs):
            return args[0]
        if _makes_views(op):
            return self._view(op, args, kwargs)
        if functionalize.written_arguments(op):
            is_torchs = op.namespace in ("aten", "prims", "_c10d_functional")
            return (self._mutate if is_torchs else self._custom_write)(op, args, kwargs)
        result = self.builder.fakes.call(op, args, kwargs)
        self._bind(result, self._compute(op, args, kwargs, result, traced=True))
        return result

    def _compute(self, op: Any, args: Any, kwargs: Any, result: Any, traced: bool) -> Any:
        """Adds a pure op. `result` is its fake result if `traced`, else a tensor like it."""
        args, kwargs = list(self._values(args)), dict(self._values(kwargs))

        def add() -> Any:
            value = None
            if isinstance(result, torch.Tensor):
                value = simplify(self.builder, op, args, kwargs, result)
            value = value or self.builder.fold(op, args, kwargs)
            if value is None and traced:
                return self.builder.record(op, args, kwargs, result)
            return value or self.builder.call(op, *args, **kwargs)

        if is_random(op, args, kwargs):
            return self._rng.draw(op, result, add)
        value = add()
        if result is None or op.namespace == "_c10d_functional":
            self.effects.append(value)
        elif isinstance(result, bool) and torch.Tag.data_dependent_output in op.tags:
            self._origins.refuse(READS_A_VALUE, USE_WHERE)
        return value

    def _bind(self, result: Any, value: Any) -> None:
        if isinstance(result, torch.Tensor):
            self.define(result, value)
        elif isinstance(result, list | tuple):
            for item, item_value in zip(result, value, strict=False):
                self._bind(item, item_value)

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        with tracing.real_tensors():
            kind = {"dtype": tensor.dtype, "device": tensor.device}
            constant = tensor.clone(memory_format=torch.contiguous_format)
            number = constant.item() if constant.dim() == 0 else None
        if number is not None:
            return self.scalar_tensor(number, **kind)
        fake = self.builder.fakes.call(aten.empty.memory_format, (constant.shape,), kind)
        node = self.builder.placeholder(self.builder.fakes.val(fake))
        self.constants[node] = constant
        self.define(fake, node)
        return fake

    def scalar_tensor(self, number: Any, **kind: Any) -> torch.Tensor:
        """A 0-dim fake tensor that holds a constant or an `Expr`."""
        fake = self.builder.fakes.call(aten.empty.memory_format, ([],), kind)
        self.define(fake, self.builder.host_scalar(number, fake.dtype, fake.device))
        return fake

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        names, pure = functionalize.written_arguments(op), functionalize.pure_form(op)
        targets = [named_arguments(op, args, kwargs)[name] for name in names]
        if pure is None or not all(isinstance(target, torch.Tensor) for target in targets):
            self._origins.refuse(
                f"calls {op}, which writes to its arguments and has no pure form",
                f"Call an op that returns new tensors, or {MARK}",
            )
        returns = len(schema(op).returns)
        if op is aten.bernoulli_.float:  # its pure form has no default
            args = args[0], named_arguments(op, args, kwargs)["p"]
        options = {name: value for name, value in kwargs.items() if name not in names}
        if len(schema(pure).returns) > max(returns, len(targets)):
            # Such a form returns the op's own results, then the arguments that it wrote.
            result = pure(*args, **options)
            values = self._compute(pure, args, options, result, traced=True)
            self._bind(result[:returns], values)
            values, result = values[returns:], result[:returns]
        else:
            like = targets[0] if len(targets) == 1 else targets
            values = self._compute(pure, args, options, like, traced=False)
            values, result = values if isinstance(values, list) else [values], targets
        for target, value in zip(targets, values, strict=True):
            if any(target is each for each in kwargs.values()):  # as `out=`
                self._resized(target, val_of(value).shape)
            self._check_fit(op, target, value)
            if self._stops_gradient(target) and not target.is_leaf:
                self._origins.refuse(
                    "changes an activation in place under no_grad, which a Pipe cannot follow",
                    "Use spmd.PipelineParallel, or compute a new tensor.",
                )
            self.write(target, cast_and_expand(self.builder, value, target))
        return None if not returns else result[0] if returns == 1 else tuple(result)

    def _custom_write(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = named_arguments(op, args, kwargs)
        written = tracing.tree_leaves([given[name] for name in functionalize.written_arguments(op)])
        written = [each for each in written if each is not None]
        leaves, rebuild = tracing.flattened(op(*args, **kwargs))
        if not all(each is None or isinstance(each, torch.Tensor) for each in leaves):
            what = f"calls {op}, which writes to its arguments and returns a number"
            self._origins.refuse(what, "Have it return the number in a tensor.")
        new = [i for i, each in enumerate(leaves) if each is not None and each not in self]

        def function(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
            found = tracing.tree_leaves(op(*args, **kwargs))
            return [found[i] for i in new]

        options = bool(new), is_random(op, args, kwargs)
        results = record_writes(self, str(op), function, (args, kwargs), written, *options)
        for index, result in zip(new, results, strict=True):
            leaves[index] = result
        return rebuild(leaves)

    def _resized(self, tensor: torch.Tensor, shape: Any, memory_format: Any = None) -> bool:
        """Gives a tensor that the step made with no elements a shape. Returns whether it has it."""
        if same_sizes(tensor.shape, shape):
            return memory_format is None
        view = self.view(tensor)
        is_input = getattr(view.storage.value, "op", None) == "placeholder"
        if is_input or view.parent is not None or not same_sizes([tensor.numel()], [0]):
            return False
        aten.resize_.default(tensor, shape, memory_format=memory_format)
        kind = {"dtype": tensor.dtype, "device": tensor.device}
        self.define(tensor, self.builder.emit(aten.empty.memory_format, list(shape), **kind))
        return True

    def _check_fit(self, op: Any, target: torch.Tensor, value: Value) -> None:
        """Raises what the in-place op would have, and its pure form does not."""
        val = val_of(value)
        if val.dtype != target.dtype and not torch.can_cast(val.dtype, target.dtype):
            raise RuntimeError(f"{op}: a result of {val.dtype} cannot be stored as {target.dtype}")
        if not same_sizes(val.shape, target.shape) and val.shape != target.shape:
            self._origins.refuse(
                f"stores a result of shape {list(val.shape)} in a tensor of {list(target.shape)}",
                "Use the op's result instead of writing in place.",
            )

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        base, *rest = args
        parent = self.view(base)
        if self._stops_gradient(base, op):
            parent = View(parent.storage, parent, aten.detach.default, origin=self.builder.origin)
        if torch.Tag.inplace_view in op.tags and op not in _IDENTITIES:
            pure = functionalize.pure_form(op)
            if pure is None or not pure.is_view:
                self._origins.refuse(f"calls {op}", "Make a new tensor instead.")
            self.rebind(base, self._view(pure, args, kwargs))
            return op(*args, **kwargs)
        result = self.builder.fakes.call(op, args, kwargs)

        def add(tensor: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> None:
            view = View(parent.storage, parent, op, args, kwargs, self.builder.origin)
            self._views[id(tensor)] = tensor, view

        keeps_all = op in _RESHAPES or op is aten.expand.default
        if op in _IDENTITIES or (keeps_all and same_sizes(base.shape, result.shape)):
            self._views[id(result)] = result, parent
        elif op in _RESHAPES:
            add(result, aten.reshape.default, list(result.shape))
        elif op.overloadpacket in _SPLITS:
            dim, start = named_arguments(op, args, kwargs)["dim"], 0
            for piece in result:
                add(piece, aten.slice.Tensor, dim, start, start + piece.shape[dim])
                start = start + piece.shape[dim]
        elif op is aten.unbind.int:
            for index, piece in enumerate(result):
                add(piece, aten.select.int, named_arguments(op, args, kwargs)["dim"], index)
        elif op is aten.as_strided.default:
            offset = result.storage_offset() - parent.storage.layout.storage_offset()
            parent = functionalize.flat_view(parent) or self._origins.refuse(
                "calls as_strided on a tensor with gaps", "Call .contiguous() on it first."
            )
            add(result, op, list(result.shape), list(result.stride()), offset)
        else:
            add(result, op, *self._values(rest), **self._values(kwargs))
        return result

    def _batch_norm(self, x: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
        """Its schema does not say that it writes the running statistics."""
        training, momentum, eps = rest
        if not training:
            op = aten._native_batch_norm_legit_no_training.default
            return self._record(op, (x, weight, bias, mean, var, momentum, eps), {})
        if mean is None:
            return self._record(
                aten._native_batch_norm_legit.no_stats, (x, weight, bias, *rest), {}
            )
        op = aten._native_batch_norm_legit_functional.default
        *result, new_mean, new_var = self._record(op, (x, weight, bias, mean, var, *rest), {})
        for old, new in ((mean, new_mean), (var, new_var)):
            self.write(old, cast_and_expand(self.builder, self.value(new), old))
        return tuple(result)

    def _dropout(self, x: torch.Tensor, p: float, train: bool | None) -> Any:
        """As a mask and arithmetic, so that a recomputation can reuse the mask alone."""
        keep = 1.0 if train is False else 1 - p
        mask = self._record(aten.empty_like.default, (x,), {"dtype": torch.bool})
        self._record(aten.bernoulli_.float, (mask, keep), {})
        kept = self._record(aten.mul.Tensor, (x, mask), {})
        return self._record(aten.mul.Tensor, (kept, 1 / keep if keep else 0.0), {}), mask
