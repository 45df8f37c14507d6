"""Traces a marked function until that fails or follows a value, and then makes it a node."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from spmd._torch import tracing
from spmd._torch.disable import MARKING_CODE, marked_cell
from spmd._torch.ops import is_view
from spmd.capture.aten.arithmetic import Arithmetic
from spmd.capture.aten.builder import CPU
from spmd.capture.aten.rng import RngTracker
from spmd.capture.branches import Branches, current_place
from spmd.capture.eager import forms
from spmd.capture.eager.call_site import CallSite, EagerFunction, Tracing
from spmd.capture.eager.calls import STORES, Forward, Journal, Operand, must_be_given
from spmd.capture.eager.reach import Reach, get, put
from spmd.capture.origins import Retrace, calling_frame
from spmd.capture.outcomes import Outcomes
from spmd.capture.python import mutations
from spmd.capture.python.object_tracker import ObjectTracker
from spmd.capture.python.proxies import ListsProxy, OpaqueProxy
from spmd.capture.python.reads import MISSING, is_ours
from spmd.capture.python.scalars import Scalar
from spmd.capture.python.side_effects import SideEffects, TemplateScanner
from spmd.errors import TraceError
from spmd.ir.nodes import last_node
from spmd.ir.sizes import Symbolic

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

# The compiler must see these, so code that names one cannot be a node.
_TRACED = {"backward", "zero_grad", "all_reduce", "all_gather", "reduce_scatter", "barrier"}


class _Marked:
    """Takes the function's place inside the wrapper that `torch.compiler.disable` has made."""

    def __init__(self, escapes: Escapes, fn: Any) -> None:
        self.escapes, self.fn = escapes, fn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.escapes.call(self.fn, args, kwargs)


class _Object(OpaqueProxy):
    """A result that only other marked code can look at."""

    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        self.touched()


class _Scanner(TemplateScanner):
    """Finds the holes of a call's arguments. All tensors are holes, the step's inputs too."""

    holes: dict[int, Any]

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Scalar or issubclass(type(value), Tensor | Symbolic):
            self.holes[id(value)] = value
            return id(value)
        return None if issubclass(type(value), tuple) else super().persistent_id(value)

    def _refuse(self, kind: str, where: str = "") -> None:
        self._origins.refuse(
            f"cannot run {self._what} as it is, since it is, or is given, {kind}",
            "Mark a function that is defined outside the step, and pass it tensors, modules and "
            "plain data. For an autograd.Function, mark a function that calls its `apply`.",
        )


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


class Escapes:
    def __init__(
        self,
        tracker: ObjectTracker,
        branches: Branches,
        outcomes: Outcomes | None,
        rng: RngTracker,
        cast: Callable[[Tensor], Tensor],
        journal: Journal,
    ) -> None:
        self._tracker, self._outcomes = tracker, outcomes
        self._cast, self._journal = cast, journal
        self._origins, self._inputs = tracker.origins, tracker.inputs
        self._recorder = tracker.inputs.recorder
        known = outcomes.forms if outcomes else {}
        self._trace = Tracing(self._recorder, self._origins, branches, rng, known, {})
        self._traced: dict[Hashable, Call] = {}
        self._failed: list[tuple[BaseException, Hashable]] = []
        self._has_returned = False
        self._refusal: TraceError | None = None
        self._outdated: list[tuple[fx.Node, fx.Node, TraceError]] = []  # a view, and a later write
        tracker.marked = functools.partial(_Marked, self)

    def marking(self, original: Any, context: Any, fn: Any) -> Any:
        """In place of `torch.compiler.disable`, for a step that calls it."""
        wrapper = original(context, fn)
        is_steps = self._origins.is_followed(calling_frame(*MARKING_CODE).f_code.co_filename)
        if is_steps and (cell := marked_cell(wrapper)):
            cell.cell_contents = _Marked(self, cell.cell_contents)
        return wrapper

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._outcomes is None or not self._tracker.is_following:
            return fn(*args, **kwargs)
        call: Call = fn, args, kwargs
        if type(fn) is types.MethodType:  # a module's `__call__` is the trace's own for now
            call = _call_module if is_ours(fn) else fn.__func__, (fn.__self__, *args), kwargs
        code = getattr(call[0], "__code__", None)
        key: Any = (code.co_filename, code.co_firstlineno) if code else _name(call)
        key = key, [*(type(a) for a in call[1][:1] if isinstance(a, nn.Module)), None][0]
        if key in self._outcomes.eager:
            return self._node(call, key)
        self._traced[key] = call
        self._origins.escapes.append(functools.partial(self._escape, key))
        try:
            return fn(*args, **kwargs)
        except Exception as error:  # the step may catch it, as checkpointing does its own
            self._failed.append((error, key))
            raise
        finally:
            self._origins.escapes.pop()

    def _reach(self, call: Call) -> Reach:
        with self._tracker.reading():
            return Reach(call, self._origins.is_users, self._real)

    def _real(self, value: Any) -> Any:
        if type(value) is _Marked:
            return value.fn
        if type(value) in (Scalar, _Object):
            return MISSING
        found = self._tracker.known.get(id(value))
        if found and type(lists := found[1]) is ListsProxy and lists.stored.keys() - found[0].value:
            lists.touched()  # a run would find lists that are not there yet
        return value if found is None or isinstance(value, Tensor | tuple) else found[0].value

    def _obstacle(self, key: Hashable) -> str | None:
        """What keeps the function from being a node. If nothing does, it is one from now on."""
        assert self._outcomes is not None
        reach = self._reach(self._traced[key])
        if found := reach.names & (_TRACED | {"step"} if reach.has_optimizer else _TRACED):
            return f"calls {min(found)}"
        if reach.has_iterator:  # a call that is run again would take from it twice
            return "uses an iterator"
        self._outcomes.eager.add(key)
        return None

    def _escape(self, key: Hashable, refused: str | None) -> None:
        """Called where marked code follows a value, or does what is refused."""
        if (obstacle := self._obstacle(key)) is None:
            self._origins.stop(Retrace())
        if refused:
            fix = f"The marked code {obstacle}, so it must be traced. Mark a smaller part."
            self._origins.stop(self._origins.error(refused, fix))

    def finish(self) -> None:
        """Called when the step has returned."""
        if self._refusal is not None:
            self._origins.stop(self._refusal)
        for view, write, error in self._outdated:
            if _is_read_after(view, write):
                self._origins.stop(error)
        self._has_returned = True

    def learn_from(self, error: Exception) -> bool:
        """Whether marked code may be to blame for a trace's failure, and is a node from now on."""
        blamed = [key for each, key in self._failed if each is error or each is error.__context__]
        if self._has_returned and isinstance(error, TraceError):  # for something that it left
            blamed = list(self._traced)
        return any(self._obstacle(key) is None for key in blamed)

    def _open(self, reach: Reach, path: str, is_needed: bool = True) -> Any:
        """What the step would find at the path, which is guarded from now on."""
        if not path:
            return reach.objects[path]
        parent, kind, key = reach.edges[path]
        if kind == "global":
            value = self._tracker.namespaces.proxy(reach.objects[parent])[key]
        elif (owner := self._open(reach, parent, is_needed)) is MISSING:
            return MISSING
        elif issubclass(type(owner), OpaqueProxy):
            value = MISSING if not is_needed else owner[key] if kind == "item" else owner.touched()
        else:
            if kind == "attribute" and not isinstance(owner, type):
                getattr(owner, key)
            with self._tracker.reading():
                value = get(owner, kind, key)
        return value.fn if type(value) is _Marked else value

    def _template(self, call: Call, reach: Reach) -> tuple[SideEffects, list[Any]]:
        """Of the call and of the step's changes so far to what it reaches. With its holes."""
        used: dict[int, Any] = {}
        for (path, _), keys in reach.containers.items():
            owner = id(reach.objects[path])
            used[owner] = (
                None if None in (keys, used.get(owner, ())) else keys | used.get(owner, {})
            )  # type: ignore[operator]
        changes = [
            (change.target, change.store, change.key, change.value)
            for change in self._tracker.changes()
            if change.store in STORES and (owner := id(change.target.value)) in used
            if used[owner] is None or change.key in used[owner]
        ]
        template, copier = SideEffects(), SideEffects()
        scanner = _Scanner(template, self._tracker.known, self._origins)
        scanner.holes = {}
        with self._tracker.reading():
            scanner.add((call, [each[1:] for each in changes]), _name(call), lambda value: 0)
            template.reads |= {id(each[0]): each[0] for each in changes}
            template.proxies += [*scanner.holes.values(), *(each[0] for each in changes)]
            copier.shared = {id(each): each for each in template.proxies}
            copier.result = call, changes
            template.result = copier.replay([], [])  # the step may go on to change its own
        return template, list(scanner.holes.values())

    def _forward(self, call: Call, reach: Reach, line: str) -> tuple[Forward, list[Any], list[Any]]:
        """The node's body, tensors and sizes."""
        assert self._outcomes is not None
        template, holes = self._template(call, reach)
        tensors: dict[int, Tensor] = {}

        def index(tensor: Tensor) -> int:
            fake = tensor if tracing.is_traced(tensor) else self._tracker.stray(tensor)
            tensors[id(fake)] = fake
            return list(tensors).index(id(fake))

        numbers, sizes, tape = [], [], self._inputs.tape
        for hole in holes:
            if issubclass(type(hole), Tensor):
                template.outputs[id(hole)] = index(hole)
            elif type(hole) is Scalar:
                number = Arithmetic(self._recorder, tape.pin).tensor(hole.expr, None, CPU)
                numbers.append(template.outputs.setdefault(id(hole), index(number)))
            elif type(hole) is torch.SymInt:
                sizes.append(hole)
            else:
                template.shared[id(hole)] = hole.node.pytype(hole)
        slots = {}
        for path in reach.tensors:
            with self._tracker.reading():
                tensor, is_needed = reach.objects[path], must_be_given(reach, path)
                has_history = not (tracing.is_traced(tensor) or tensor.is_leaf)
            if not has_history and (found := self._open(reach, path, is_needed)) is not MISSING:
                slots[path] = index(found)
        origins, gradients = self._origins, {}
        is_parameter = [isinstance(each, nn.Parameter) for each in tensors.values()]
        is_late = origins.has_gradients and not (origins.modules or origins.backward_depth)
        if is_late or "grad" in reach.names:
            leaves = [(i, each) for i, each in enumerate(tensors.values()) if each.is_leaf]
            gradients = {i: index(each.grad) for i, each in leaves if each.grad is not None}
        given = list(tensors.values())
        is_parameter += [False] * (len(given) - len(is_parameter))
        inputs = [
            Operand(each.requires_grad, each.is_leaf, is_parameter[i])
            for i, each in enumerate(given)
        ]
        if not gradients and (origins.modules or torch.is_grad_enabled()):
            given = list(map(self._cast, given))
        template.outputs |= {id(size): len(given) + i for i, size in enumerate(sizes)}
        devices = (each.fake.device for each in self._inputs.given.values())
        device = next((each for each in devices if each != CPU), CPU)
        forward = Forward(
            *(_name(call), line, template, inputs, numbers, slots, gradients),
            device=device,
            home=device if self._outcomes.is_one_device else CPU,
            has_grad=torch.is_grad_enabled(),
            autocast=tracing.autocast_state(),
            is_users=origins.is_users,
            journal=self._journal,
            found=self._outcomes.found,
        )
        return forward, given, sizes

    def _node(self, call: Call, key: Hashable) -> Any:
        reach, (place, line) = self._reach(call), current_place()
        forward, tensors, sizes = self._forward(call, reach, line)
        kinds = tuple((t.dim(), t.dtype, *i) for t, i in zip(tensors, forward.inputs, strict=True))
        settings = forward.has_grad, forward.autocast, len(sizes)
        place = key, place, tuple(forward.slots.items()), kinds, settings
        is_wanted = [each.requires_grad for each in tensors]
        _, *results = EagerFunction.apply(
            CallSite(self._trace, forward, reach, place, sizes, is_wanted), *tensors
        )
        form, objects = forward.form, []
        assert form is not None
        for holder, name in zip(forward.objects, form["objects"], strict=True):
            what = f"looks at an object of type {name.partition(':')[2]} from {forward.name}"
            fix = "Have that return or store tensors and numbers, or mark the code that looks too."
            objects.append(
                _Object(forms.class_of(name), functools.partial(self._origins.refuse, what, fix))
            )
            self._tracker.known[id(objects[-1])] = holder, objects[-1]
        self._tracker.keep(objects)
        for index, result in form["written"]:
            if results[result].requires_grad:
                tensors[index].copy_(results[result])
        for pair in form["views"]:
            source, view = ([*tensors, *results][index] for index in pair)
            self._keep_apart(source, view, pair[0] < len(tensors), forward.name)
        leaves: Any = {
            "input": tensors.__getitem__,
            "tensor": results.__getitem__,
            "number": lambda index: results[index].item(),
            "numpy": lambda index: _numpy_number(results[index]),
            "object": objects.__getitem__,
            "path": functools.partial(self._open, reach),
        }
        for path in form["arrays"]:
            self._hide(reach, path, forward.name)
        stores = [
            (self._owner(reach, path, kind), kind, *(forms.decode(c, leaves) for c in codes))
            for path, kind, *codes in form["stores"]
        ]
        result = forms.decode(form["result"], leaves)
        for store in stores:
            _store(*store)
        return result

    def _keep_apart(self, source: Tensor, view: Tensor, is_input: bool, name: str) -> None:
        """The graph has a copy of a view that the function gave, so no write may show in both."""
        first, second = (self._recorder.view(each).storage for each in (source, view))
        node: Any = second.value

        def on_write(matters: bool) -> None:
            what = f"writes to memory that a view from {name}, which runs as it is, shares"
            error = self._origins.error(what, "Have that function return the view's clone().")
            if matters:
                self._refusal = self._refusal or error
            self._outdated.append((node, last_node(node.graph), error))

        first.on_write.append(functools.partial(on_write, not is_input))
        second.on_write.append(functools.partial(on_write, True))

    def _owner(self, reach: Reach, path: str, kind: str) -> Any:
        is_globals = kind == "global"
        proxy = self._tracker.namespaces.proxy
        return proxy(reach.objects[path]) if is_globals else self._open(reach, path)

    def _hide(self, reach: Reach, path: str, name: str) -> None:
        """The rest of the step must not read an array that the function writes to."""
        array, hints = self._open(reach, path, is_needed=False), self._inputs.hints
        found = self._tracker.known.get(id(array))
        if found is None or issubclass(type(array), OpaqueProxy):
            return
        if found[0].path in hints.changing:
            what = f"uses the array {found[0].path}, which {name} writes to"
            fix = "Use a tensor, or use the array only in marked code."
            self._refusal = self._origins.error(what, fix)  # unless it has an error of its own
            return
        hints.changing.add(found[0].path)
        self._origins.stop(Retrace())


def _name(call: Call) -> str:
    fn, args, _ = call
    name = getattr(fn, "__qualname__", type(fn).__name__)
    is_module = args and isinstance(args[0], nn.Module) and "call" in getattr(fn, "__name__", "")
    return type(args[0]).__name__ if is_module else name.rpartition("<locals>.")[2]


def _numpy_number(tensor: Tensor) -> Any:
    if type(number := tensor.item()) is Scalar:
        number.expr.is_numpys = True
    return number


def _is_read_after(node: fx.Node, write: fx.Node) -> bool:
    return any(u > write or (is_view(u.target) and _is_read_after(u, write)) for u in node.users)


def _store(owner: Any, kind: Any, key: Any, value: Any) -> None:
    if kind in ("more", "all"):
        (mutations.store_more if kind == "more" else mutations.store_items)(owner, None, value)
    elif kind == "field":
        put(owner, kind, key, value)
    elif value is MISSING:
        delattr(owner, key) if kind == "attribute" else owner.pop(key)
    elif kind == "attribute":
        setattr(owner, key, value)
    else:
        owner[key] = value
