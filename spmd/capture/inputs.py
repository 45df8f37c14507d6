"""Makes a fake tensor and a graph placeholder for each real tensor that the step reaches."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from spmd._torch import tracing
from spmd.capture.aten.builder import HostScalar
from spmd.capture.aten.gradients import Gradients
from spmd.capture.aten.overlaps import Box, Mirror, overlap, span
from spmd.capture.aten.recorder import Recorder
from spmd.capture.origins import Origins
from spmd.capture.python.reads import Read, TensorRead, Where, memory_format
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import Expr, Tape
from spmd.ir import Role
from spmd.state.parts import is_distributed, part_of


@dataclass(frozen=True)
class Batch:
    """A tensor argument with a batch dimension."""

    tensor: Tensor
    name: str
    dim: int
    rows: tuple[int, ...]  # along `dim`, on each rank whose batch is joined with this one

    @property
    def inner(self) -> tuple[int, ...]:
        return (*self.tensor.shape[: self.dim], *self.tensor.shape[self.dim + 1 :])

    @property
    def sizes(self) -> tuple[int, ...]:
        return (*self.rows, *self.inner)


@dataclass(eq=False)
class FakeInput:
    """A real tensor that the step reads, with the fake that it is traced as."""

    read: TensorRead
    fake: Tensor
    where: Where
    node: fx.Node | None = None  # None for a counter, which Python reads and writes
    initial: Any = None  # the value that the step first sees
    meta: dict[str, Any] = field(default_factory=dict)
    batch_dim: int | None = None


@dataclass(eq=False)
class Inputs:
    """Makes the graph's placeholders and the tape's inputs, as the step reaches their values."""

    recorder: Recorder
    gradients: Gradients
    tape: Tape
    origins: Origins
    hints: RetraceHints
    device: torch.device

    def __post_init__(self) -> None:
        self.given: dict[int, FakeInput] = {}  # by the id of the fake
        self.numbers: dict[Expr, list[Read]] = {}  # where each input of the tape is read
        self.shared: set[Expr] = set()  # those that all ranks must agree on
        self.symbols: dict[fx.Node, Expr] = {}
        self.pattern: list[int | Expr] = []  # what the batches' sizes must be
        self.touched: set[int] = set()  # the ids of the fakes that torch was called on
        self.twins: list[tuple[Read, Read]] = []
        self.linked: set[frozenset[Read]] = set()  # pairs in which one sees the other's writes
        self._mirror = Mirror(self.recorder.builder)
        self._arguments: list[tuple[int, int, FakeInput]] = []  # start and end address, input
        self._state: list[tuple[int, int, FakeInput]] = []
        self._batches: dict[int, tuple[Batch, list[Any]]] = {}
        self._groups: dict[Hashable, Expr] = {}
        self._by_memory: dict[Hashable, FakeInput] = {}

    def expect(self, batches: list[Batch], keys: list[Hashable]) -> None:
        """Declares the batches. `keys` has, for each of their sizes, None or its symbol's key."""
        made: dict[Hashable, tuple[torch.SymInt, Expr]] = {}
        key_of = iter(keys)
        builder = self.recorder.builder
        for batch in batches:
            sizes: list[Any] = []
            for size, key in zip(batch.sizes, key_of, strict=False):
                if key is not None and key not in made:
                    symbol = tracing.new_symbol(builder.fake_mode, f"size{len(made)}", size)
                    made[key] = symbol, self.tape.given(size)
                    self.tape.symbols[symbol.node.expr] = made[key][1]
                    self.symbols[builder.placeholder(symbol)] = made[key][1]
                sizes.append(size if key is None else made[key][0])
                self.pattern.append(size if key is None else made[key][1])
            self._batches[id(batch.tensor)] = batch, sizes

    def is_batch(self, tensor: Tensor) -> bool:
        return id(tensor) in self._batches

    def number(self, read: Read, value: Any, where: Where, is_shared: bool) -> Expr:
        """Makes a Python number an input of the tape, instead of a constant."""
        key: Any = read if where.group is None else (where.group, type(value), value)
        if key not in self._groups:
            self._groups[key] = self.tape.given(value)
        expr = self._groups[key]
        self.numbers.setdefault(expr, []).append(read)
        if is_shared:
            self.shared.add(expr)
        return expr

    def add(self, real: Tensor, read: TensorRead, where: Where) -> Tensor:
        """Returns the fake for a tensor that the step reaches for the first time."""
        if self.is_batch(real):
            where = replace(where, role=Role.BATCH)
        elif isinstance(real, nn.Parameter):
            where = replace(where, role=Role.PARAMETER)
        elif where.volatile and where.role is Role.TENSOR:
            where = replace(where, role=Role.ARGUMENT)
        twin, earlier = self._twin(real, where), self._earlier_view(real, where)
        is_counter = twin is None and self._is_counter(real, where)
        number = real.item() if is_counter else None
        with self.recorder.editing() as builder:
            given = self._fake(real, read, where)
            fake = given.fake
            if twin is not None:
                self.twins.append((read, twin.read))
                self.recorder.rebind(fake, twin.fake)
                return fake
            if earlier is not None:
                self.twins.append((self.given.pop(id(earlier.fake)).read, read))
                given.initial = given.node = earlier.node
                self.recorder.rebind(fake, earlier.fake)
            elif is_counter:
                group = where.group and (where.group, real.dtype, real.device)
                is_shared = where.role is not Role.ARGUMENT and where.role is not Role.TENSOR
                expr = self.number(read, number, replace(where, group=group), is_shared)
                given.initial = HostScalar(expr, fake.dtype, fake.device)
            else:
                given.initial = given.node = builder.placeholder(builder.fakes.val(fake))
            if earlier is None:
                self.recorder.define(fake, given.initial)
            if given.node and where.role is not Role.GRADIENT:
                self._link(given)
        self.given[id(fake)] = given
        if isinstance(real, nn.Parameter):
            tracing.mark_parameter(fake)
        if real.requires_grad:
            fake.requires_grad_()
        if read.has_fields and where.role is not Role.BATCH:
            self.gradients.follow(fake)
        if not where.volatile and (is_distributed(real) or real.data_ptr()):
            self._by_memory[_memory(real)] = given
        return fake

    def _link(self, given: FakeInput) -> None:
        """Lets an argument and the inputs that it overlaps see each other's writes."""
        (start, end), is_state = span(given.read.value), given.where.role.is_state
        for first, last, other in self._arguments + ([] if is_state else self._state):
            boxes = first < end and start < last and overlap(other.read.value, given.read.value)
            if boxes and _are_split_alike(other, given, boxes):
                older, newer = (self.recorder.view(each.fake).storage for each in (other, given))
                self._mirror.link(older, newer, boxes)
                # Autograd then refuses, as in the plain step, to use a value that it saved earlier.
                older.on_write.append(functools.partial(increment_version, given.fake))
                newer.on_write.append(functools.partial(increment_version, other.fake))
                self.linked.add(frozenset((other.read, given.read)))
        (self._state if is_state else self._arguments).append((start, end, given))

    def found_again(self, fake: Tensor, where: Where) -> None:
        """Notes a second path to a tensor, which may give it a better name or another role."""
        given = self.given.get(id(fake))
        if given is None or given.where.in_module:
            return
        if where.role is Role.PARAMETER and given.where.role is Role.BATCH:
            self.origins.refuse(
                f"optimizes {given.where.path}, which as an argument counts as a batch",
                "Make it an nn.Parameter, or give that argument None in batch_dims.",
            )
        if where.in_module and given.where.role is Role.PARAMETER:
            given.where = replace(where, role=Role.PARAMETER)
        elif where.role is Role.PARAMETER:
            given.where = replace(given.where, role=Role.PARAMETER)

    def check(self, real: Tensor, where: Where) -> None:
        if real.layout != torch.strided or real.is_nested or real.is_quantized:
            self.origins.refuse(f"is given {where.path}, which is not dense", "Use a dense tensor.")
        if nn.parameter.is_lazy(real):
            self.origins.refuse(
                f"is given {where.path}, which a lazy module has not made yet",
                "Call the model once before the step.",
            )
        is_known = isinstance(real, DTensor) or (is_distributed(real) and not self.is_batch(real))
        if tracing.is_wrapper_subclass(real) and not is_known:
            self.origins.refuse(
                f"is given {where.path}, a {type(real).__name__}",
                "Use a plain tensor or a DTensor. Take a view of a sharded tensor inside the step.",
            )

    def _twin(self, real: Tensor, where: Where) -> FakeInput | None:
        """The tensor of which this is the `.data`."""
        if where.role is not Role.TENSOR or real.requires_grad:
            return None
        return self._by_memory.get(_memory(real))

    def _earlier_view(self, real: Tensor, where: Where) -> FakeInput | None:
        """The `.data` of this parameter, if the step reached that first."""
        if where.role is not Role.PARAMETER:
            return None
        view = self._by_memory.get(_memory(real))
        is_plain = view and view.where.role is Role.TENSOR and not view.read.has_fields
        return view if view and is_plain and view.node else None

    def _is_counter(self, real: Tensor, where: Where) -> bool:
        """Whether a 0-d tensor, such as Adam's step count, is traced as a Python number."""
        if real.dim() or real.requires_grad or real.is_meta or is_distributed(real):
            return False
        # State with no dimensions is a count, unless its parameter has none either.
        is_count = where.role is Role.OPTIMIZER and where.owner is not None
        is_count = is_count and (where.owner.dim() > 0 or where.path.endswith("['step']"))  # type: ignore[union-attr]
        return self.hints.on_host.get(where.path, is_count or where.live)

    def _fake(self, real: Tensor, read: TensorRead, where: Where) -> FakeInput:
        device = self.device if real.is_meta else real.device
        kind: dict[str, Any] = {"dtype": real.dtype, "device": device}
        meta: dict[str, Any] = {}
        if self.is_batch(real):
            batch, sizes = self._batches[id(real)]
            rows, inner = sizes[: len(batch.rows)], sizes[len(batch.rows) :]
            inner.insert(batch.dim, sum(rows[1:], rows[0]))
            if len(rows) > 1:
                meta["rows"] = tuple(rows)
            fake = torch.empty(inner, memory_format=memory_format(real), **kind)
            return FakeInput(read, fake, where, meta=meta, batch_dim=batch.dim)
        if isinstance(real, DTensor):
            meta.update(placements=tuple(real.placements), mesh=real.device_mesh)
        elif getattr(real, "spmd_placements", None) is not None:
            meta["placements"] = tuple(real.spmd_placements)  # type: ignore[attr-defined]
        op = torch.ops.aten.empty_strided.default
        fake = self.recorder.builder.fakes.call(op, (real.shape, real.stride()), kind)
        return FakeInput(read, fake, where, meta=meta)


def _are_split_alike(a: FakeInput, b: FakeInput, boxes: list[tuple[Box, Box]]) -> bool:
    """Whether the overlap is the same in the whole tensors as in this rank's parts of them."""
    if not a.meta and not b.meta:
        return True
    dim = a.batch_dim if "rows" in a.meta and "rows" in b.meta else None
    is_joined = dim is not None and dim == b.batch_dim
    return is_joined and all(box[dim] == (0, 0) for pair in boxes for box in pair)  # type: ignore[index]


def _memory(tensor: Tensor) -> Hashable:
    if is_distributed(tensor):
        return part_of(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
