"""Runs a marked function on real tensors, and later its backward pass."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from spmd._torch.autograd import differentiating
from spmd._torch.distributed import GROUP_METHODS
from spmd._torch.tensors import version
from spmd._torch.tracing import TENSOR_HOOKS
from spmd.capture.aten.overlaps import overlap
from spmd.capture.eager import forms
from spmd.capture.eager.forms import Encoder, Form
from spmd.capture.eager.reach import Access, Contents, Reach, put
from spmd.capture.python import draws, mutations
from spmd.capture.python.patches import wrapped
from spmd.capture.python.reads import MISSING, Read
from spmd.capture.python.side_effects import SideEffects
from spmd.errors import TraceError
from spmd.ir.eager import EagerCall
from spmd.state.parts import is_distributed

OUTDATED = 0  # in place of a form's number: the function reaches tensors that the trace did not

# An array is copied to see whether a call writes to it. A large one is copied only while a form is
# learnt, and from then on if that has a write. One that is larger still is taken for a data set.
_SMALL_BYTES, _LARGE_BYTES = 2**20, 2**28

# The changes that the step may have made before the call, each with how its target holds them.
STORES: dict[Any, Access] = {
    mutations.store_attribute: "attribute",
    mutations.store_field: "field",
    **dict.fromkeys((mutations.store_entry, mutations.store_items), "item"),
    **dict.fromkeys((mutations.store_more, mutations.store_more_at), "item"),
}
_SHARED_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


class Journal:
    """What a program's marked functions leave behind during one run."""

    def __init__(self, drawn_early: list[Any]) -> None:
        self.bodies: list[Forward | Backward] = []
        self.drawn_early = drawn_early  # the generators that the rest of the step draws from
        self.undo: list[Callable[[], Any]] | None = None  # None between runs
        self.objects: set[int] = set()  # the ids of those that the functions have returned

    def run(self, commits: bool, function: Callable[..., Any], *args: Any) -> Any:
        if not self.bodies:
            return function(*args)
        undo = self.undo = []
        try:
            result = function(*args)
            del undo[: len(undo) * commits]
            return result
        finally:
            self.undo, self.objects = None, set()
            for each in reversed(undo):
                each()
            for body in self.bodies:
                body.release()


class Operand(NamedTuple):
    """How the function sees one of the node's tensors."""

    requires_grad: bool
    is_leaf: bool
    is_parameter: bool


def must_be_given(reach: Reach, path: str) -> bool:
    """Whether the tensor must come from the graph. One in a log, say, is used where it is."""
    tensor, edge = reach.objects[path], reach.edges[path]
    if tensor.requires_grad:
        return tensor.is_leaf
    return edge.kind != "item" or isinstance(tensor, nn.Parameter) or is_distributed(tensor)


@dataclass(eq=False)
class Forward(EagerCall):
    """The first result is the form's number. Unless that is as expected, the rest are zeros."""

    name: str
    line: str
    template: SideEffects  # gives the call, and the step's changes so far, from values and sizes
    inputs: list[Operand]
    numbers: list[int]  # the inputs that are Python numbers
    slots: dict[str, int]  # the input that belongs at each path
    gradients: dict[int, int]  # for an input, the one that is its `.grad`
    device: torch.device
    home: torch.device  # of the numbers that it gives: the host, unless they must travel
    has_grad: bool
    autocast: tuple[Any, ...]
    is_users: Callable[[str], bool]
    journal: Journal
    found: dict[str, Form]  # takes each form that is not the expected one, by its number
    form: Form | None = None
    repeats: Forward | None = None  # the call that this one recomputes, with the same draws
    backwards: int = 0
    objects: list[Read] = field(default_factory=list)  # these hold the results that are objects

    def __post_init__(self) -> None:
        super().__init__()
        self.journal.bodies.append(self)
        self.release()

    def expect(self, form: Form | None) -> None:
        self.form, self._number = form, form and forms.number_of(form)
        self.objects = [Read(self.name, None) for _ in (form["objects"] if form else ())]
        self.holds_objects = bool(self.objects)

    def release(self) -> None:
        self.saved: tuple[Reach, list[Tensor], list[Tensor], list[Tensor]] | None = None
        self.backwards_left = 0
        for each in self.objects:
            each.value = None

    def zeros(self, tensors: Sequence[Tensor], sizes: Any, number: int = OUTDATED) -> list[Tensor]:
        status = torch.full((), number, dtype=torch.int64, device=self.home)
        return [status, *(forms.zeros(self.form, tensors, self.device) if self.form else ())]

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        if self.journal.undo is None:  # a pass is timing the graph, on made-up values
            return self.zeros(tensors, sizes, self._number or OUTDATED)
        with differentiating(), contextlib.ExitStack() as undo:
            leaves, given = self._copies(tensors)
            values = [t.item() if i in self.numbers else t for i, t in enumerate(given)]
            call, changes = self.template.replay([*values, *sizes], [])
            for target, store, key, value in changes:
                _change(target, store, key, value, undo)
            returned = self.journal.objects
            reach = Reach(call, self.is_users, lambda v: MISSING if id(v) in returned else v)
            if not self._fits(reach, given):
                return self.zeros(tensors, sizes)
            self.swap(reach, given, undo)
            encoder, form = self._call(reach, tensors, given, undo)
            self._check_leaves(encoder.tensors, leaves)
        if form != self.form:
            self.found[str(number := forms.number_of(form))] = form
            return self.zeros(tensors, sizes, number)
        self.backwards_left = self.backwards
        self.saved = (reach, given, leaves, encoder.tensors) if self.backwards else None
        for holder, value in zip(self.objects, encoder.objects, strict=True):
            holder.value = value
            returned.add(id(value))
        status = torch.full((), self._number, dtype=torch.int64, device=self.home)  # type: ignore[arg-type]
        return [status, *map(_own, encoder.tensors)]

    def _copies(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the function's autograd graph, and the tensors that it may write to."""
        leaves, given = [], []
        for tensor, (requires_grad, is_leaf, is_parameter) in zip(
            tensors, self.inputs, strict=True
        ):
            leaf = tensor.detach().clone() if is_leaf else tensor.detach()
            leaves.append(nn.Parameter(leaf, False) if is_parameter else leaf)
            leaves[-1].requires_grad_(requires_grad)
            given.append(leaves[-1] if is_leaf else leaves[-1].clone())
        for owner, gradient in self.gradients.items():
            leaves[owner].grad = given[gradient]
        return leaves, given

    def _fits(self, reach: Reach, given: list[Tensor]) -> bool:
        own = set(map(id, given))
        return all(
            path in self.slots or id(reach.objects[path]) in own or not must_be_given(reach, path)
            for path in reach.tensors
        )

    def swap(self, reach: Reach, given: list[Tensor], undo: contextlib.ExitStack) -> None:
        """Puts the graph's tensors in the user's objects, until `undo` ends."""
        objects = dict(reach.objects)

        def place(path: str, value: Any) -> None:
            parent, kind, key = reach.edges[path]
            owner, old = objects[parent], objects[path]
            if old is value or isinstance(owner, functools.partial):
                return
            objects[path] = value
            if isinstance(owner, tuple):
                place(parent, tuple.__new__(type(owner), (*owner[:key], value, *owner[key + 1 :])))
            else:
                put(owner, kind, key, value)
                undo.callback(put, owner, kind, key, old)

        for path in self.slots.keys() & reach.tensors:
            place(path, given[self.slots[path]])

    def _call(
        self, reach: Reach, tensors: Sequence[Tensor], given: list[Tensor], undo: Any
    ) -> tuple[Encoder, Form]:
        held = contents_of(reach)
        undo.callback(restore, held)
        before = [(version(t), t.grad_fn, t.grad if t.is_leaf else None) for t in given]
        fn, args, kwargs = reach.objects[""]
        with self._watching(reach, given) as changed, contextlib.ExitStack() as settings:
            settings.enter_context(torch.set_grad_enabled(self.has_grad))
            for kind, dtype in self.autocast:
                settings.enter_context(torch.autocast(kind, dtype))
                settings.callback(torch.clear_autocast_cache)  # it would keep each run's copies
            result = fn(*args, **kwargs)
        encoder, written = Encoder(given, reach.paths, self.home), []
        for index, (new, (count, node, grad)) in enumerate(zip(given, before, strict=True)):
            if new.is_leaf and new.grad is not grad:
                raise self._error("sets a .grad, or calls backward", "Do that outside it.")
            if any(getattr(new, name) for name in TENSOR_HOOKS):
                raise self._error(
                    "leaves a hook on a tensor that it is given", "Do that outside it."
                )
            if (new.shape, new.dtype) != (tensors[index].shape, tensors[index].dtype):
                raise self._error("changes a tensor's shape or dtype in place", "Make a new one.")
            if version(new) != count or not _is_same(new.detach(), tensors[index]):
                written.append([index, encoder.add(new.detach() if new.grad_fn is node else new)])
        code = encoder.code(result, has_text=True)
        stores = [each for path, one in held for each in _stores(path, one, encoder)]
        changed["views"] = _views(given, encoder.tensors, {result for _, result in written})
        return encoder, encoder.form(result=code, written=written, stores=stores, **changed)

    @contextlib.contextmanager
    def _watching(self, reach: Reach, given: list[Tensor]) -> Iterator[dict[str, Any]]:
        """Generators, arrays and logs' tensors change in place, and go back if the run fails."""
        defaults = [torch.default_generator]
        if self.device.type == "cuda":
            defaults.append(torch.cuda.default_generators[self.device.index])
        generators = [*defaults, *_SHARED_GENERATORS, *reach.generators]
        limit = _SMALL_BYTES if self.form else _LARGE_BYTES
        known, own = self.form["arrays"] if self.form else (), set(map(id, given))
        watched = [p for p in reach.arrays if reach.objects[p].nbytes <= limit or p in known]
        arrays = {path: reach.objects[path].copy() for path in watched}
        loose = (reach.objects[path] for path in reach.tensors if path not in self.slots)
        logged = [(t.data, t.data.clone()) for t in loose if id(t) not in own]
        undo, states, changed = self.journal.undo, draws.states(generators), dict[str, Any]()
        assert undo is not None
        self.states: list[Any] = (self.repeats.states if self.repeats else states)[: len(defaults)]
        if self.repeats:
            draws.set_states(defaults, self.states)
        try:
            with self.alone():
                yield changed
        finally:
            starts = [*self.states, *states[len(defaults) :]]
            ends = zip(generators, starts, draws.states(generators), states, strict=True)
            drawn = {each: old for each, start, end, old in ends if not draws.same(start, end)}
            undo.append(functools.partial(draws.set_states, drawn, list(drawn.values())))
            written = [
                p for p, old in arrays.items() if old.tobytes() != reach.objects[p].tobytes()
            ]
            undo += [functools.partial(np.copyto, reach.objects[p], arrays[p]) for p in written]
            undo.append(functools.partial(_put_back, logged))
            changed.update(is_random=bool(drawn), arrays=written)
            if self.repeats:
                draws.set_states(defaults, states[: len(defaults)])
        if not drawn.keys().isdisjoint(self.journal.drawn_early):
            what = "draws from a generator that the rest of the step draws from too"
            raise self._error(what, "Give one of them a generator of its own.")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Other ranks could not know of a collective here, and would wait if this one failed."""

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise self._error("calls a collective", "Call it in the step, outside that function.")

        with contextlib.ExitStack() as stack:
            for name in GROUP_METHODS if dist.is_initialized() else ():
                stack.enter_context(wrapped(dist.ProcessGroup, name, refuse))
            yield

    def _check_leaves(self, results: list[Tensor], leaves: list[Tensor]) -> None:
        todo = [each.grad_fn for each in results if each.grad_fn is not None]
        seen, own = set(todo), set(map(id, leaves))
        while todo:
            node = todo.pop()
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
                what = f"uses a parameter of shape {list(leaf.shape)} that spmd cannot see it reach"
                raise self._error(what, "Pass the parameter, or its module, as an argument.")
            todo += (new := {each for each, _ in node.next_functions if each is not None} - seen)
            seen |= new

    def _error(self, what: str, fix: str) -> TraceError:
        return TraceError(f"{self.name}, which runs as it is, {what}.\n  {self.line}\n  {fix}")


class Backward(EagerCall):
    """Takes the forward node's first result, and the gradients of some others.

    Gives flags for which of the wanted inputs got a gradient, and then those or zeros.
    """

    def __init__(self, forward: Forward, results: list[int], wanted: dict[int, Tensor]) -> None:
        super().__init__()
        self._forward, self._results, self._wanted = forward, results, list(wanted)
        self._kinds = [(each.dim(), each.dtype, each.device) for each in wanted.values()]
        forward.backwards += 1
        forward.journal.bodies.append(self)

    def release(self) -> None:
        pass

    def zeros(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
        size = iter(sizes)
        return [
            torch.ones(len(self._kinds), dtype=torch.uint8, device=self._forward.home),
            *(
                torch.zeros([next(size) for _ in range(ndim)], dtype=dtype, device=device)
                for ndim, dtype, device in self._kinds
            ),
        ]

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        forward = self._forward
        if forward.saved is None or forward.journal.undo is None:  # it gave zeros too
            return self.zeros(tensors, sizes)
        reach, given, leaves, results = forward.saved
        forward.backwards_left -= 1
        forward.saved = forward.saved if forward.backwards_left else None
        forward.journal.undo.append(functools.partial(restore, contents_of(reach)))
        wanted = [leaves[index] for index in self._wanted]
        with differentiating(), contextlib.ExitStack() as undo, forward.alone():
            forward.swap(reach, given, undo)  # for hooks, and for what it recomputes
            outputs, keeps = [results[i] for i in self._results], bool(forward.backwards_left)
            found = torch.autograd.grad(outputs, wanted, tensors[1:], keeps, allow_unused=True)
        flags = [each is not None for each in found]
        pairs = zip(found, wanted, strict=True)
        return [
            torch.tensor(flags, dtype=torch.uint8, device=forward.home),
            *(leaf.new_zeros(leaf.shape) if each is None else _own(each) for each, leaf in pairs),
        ]


def contents_of(reach: Reach) -> list[tuple[str, Contents]]:
    found = reach.containers.items()
    return [(path, Contents(reach.objects[path], kind, keys)) for (path, kind), keys in found]


def restore(held: list[tuple[str, Contents]]) -> None:
    for _, each in held:
        each.restore()


def _change(target: Any, store: Any, key: Any, value: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(Contents(target, STORES[store], None if key is None else [key]).restore)
    if store is mutations.store_more_at:
        undo.callback(Contents(target[key], "item").restore)
    store(target, key, value)


def _stores(path: str, held: Contents, encoder: Encoder) -> Iterator[list[Any]]:
    """Each is a path, how to store there, a key and a value."""
    changes, old = held.changes(), held.before
    if type(changes) is dict:
        for key, value in changes.items():
            yield [path, held.kind, encoder.code(key, has_text=True), encoder.code(value)]
    elif changes is not None:
        is_longer = len(changes) > len(old) and all(map(operator.is_, changes, old))
        items = encoder.code(changes[len(old) :] if is_longer else changes)
        yield [path, "more" if is_longer else "all", encoder.code(None), items]


def _put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, old in copies:
        if tensor.layout is torch.strided and not _is_same(tensor, old):
            tensor.copy_(old)


def _views(given: list[Tensor], results: list[Tensor], skipped: set[int]) -> list[list[int]]:
    """The pairs that share memory, by their places among the inputs followed by the results."""
    groups: dict[int, list[tuple[int, Tensor]]] = {}
    pairs = []
    for index, each in enumerate([*given, *results]):
        if index - len(given) not in skipped and each.numel():
            group = groups.setdefault(each.untyped_storage().data_ptr(), [])
            pairs += [[i, index] for i, other in group if overlap(other, each) != []][:1]
            group.append((index, each))
    return pairs


def _own(tensor: Tensor) -> Tensor:
    """A copy that the graph may keep or write over."""
    dense = tensor.detach().to_dense().resolve_conj()
    return dense.clone(memory_format=torch.contiguous_format)


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Writes through `.data` or NumPy, and batch norm's, leave the version as it was."""
    return a.equal(b) or not ((a != b) & ~(a.isnan() & b.isnan())).any()
