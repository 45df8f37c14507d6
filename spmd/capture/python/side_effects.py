"""The step's result, mutations and prints, as templates that each call fills with real values.

A template is the object that the trace made. Its holes are the fakes and proxies inside it.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spmd.capture.origins import Origins
from spmd.capture.python.mutations import Change, field_of
from spmd.capture.python.print_replay import PrintCall, has_gap, replay_prints
from spmd.capture.python.reads import MISSING, Read
from spmd.capture.python.scalars import Expr, Scalar
from spmd.capture.python.tracking import Found
from spmd.ir.sizes import Symbolic

_ATOMS = (type(None), bool, int, float, str, type(MISSING))
_SHARED = (type, types.BuiltinFunctionType, types.ModuleType, torch.Generator)


class SideEffects:
    def __init__(self) -> None:
        self.result: Any = None
        self.changes: list[Change] = []
        self.prints: tuple[list[PrintCall], list[Any]] = ([], [])
        # The template's holes, by the id of what stands in each.
        self.reads: dict[int, Read] = {}
        self.outputs: dict[int, int] = {}
        self.numbers: dict[int, Expr] = {}
        self.shared: dict[int, Any] = {}
        self.proxies: list[Any] = []  # keeps those ids in use

    def replay(self, outputs: Sequence[Any], numbers: list[Any]) -> Any:
        """Makes the step's changes to the user's objects, and gives its result."""
        memo = self.shared.copy()
        for key, read in self.reads.items():
            memo[key] = read.value
        for key, index in self.outputs.items():
            memo[key] = outputs[index]
        for key, expr in self.numbers.items():
            memo[key] = numbers[expr.index]
        for change in self.changes:
            change.store(
                change.target.value, _filled(change.key, memo), _filled(change.value, memo)
            )
        if self.prints[0]:
            replay_prints(*_filled(self.prints, memo))
        return _filled(self.result, memo)


def _filled(template: Any, memo: dict[int, Any]) -> Any:
    """Copies a template with its holes filled. `copy.deepcopy` would be misled by mocks."""
    kind: Any = type(template)
    if kind in _ATOMS or kind is bytes:
        return template
    if id(template) in memo:
        return memo[id(template)]
    if isinstance(template, type | types.FunctionType):
        return template
    if kind in (tuple, set, frozenset):
        return kind(_filled(item, memo) for item in template)
    if kind is list:
        parts: Any = list, (), None, template
    elif kind is dict:
        parts = dict, (), None, None, template.items()
    else:
        reduce = copyreg.dispatch_table.get(kind)
        parts = reduce(template) if reduce else kind.__reduce_ex__(template, 4)
        if isinstance(parts, str):  # a singleton
            return template
    memo[id(parts)] = parts  # keeps its temporary objects, and so their ids
    make, args, *rest = parts
    state, items, entries = (*rest, None, None, None)[:3]
    new = memo[id(template)] = make(*_filled(args, memo))
    if state is not None and hasattr(kind, "__setstate__"):
        new.__setstate__(_filled(state, memo))
    elif state is not None:
        attributes, slots = _filled(state if type(state) is tuple else (state, {}), memo)
        if attributes:
            vars(new).update(attributes)
        for name, value in slots.items():
            object.__setattr__(new, name, value)
    for item in items or ():
        new.append(_filled(item, memo))
    for key, value in entries or ():
        new[_filled(key, memo)] = _filled(value, memo)
    return new


class TemplateScanner(pickle.Pickler):
    """Finds a template's holes, by pickling it: that visits what `_filled` will."""

    def __init__(self, effects: SideEffects, known: dict[int, Found], origins: Origins) -> None:
        super().__init__(io.BytesIO(), protocol=4)
        self.stored_gap = self.stored_function = False
        self._effects = effects
        self._known = known
        self._origins = origins
        self._output: Callable[[Any], int] = lambda value: 0
        self._what = ""
        self._is_printed = False

    def add(
        self, template: Any, what: str, output: Callable[[Any], int], is_printed: bool = False
    ) -> None:
        """`output` makes a new tensor or size an output of the graph, and gives its index."""
        self._output, self._what, self._is_printed = output, what, is_printed
        try:
            self.dump(template)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            self._refuse(f"an object that cannot be made again on each call ({error})")

    def _refuse(self, kind: str, where: str = "") -> None:
        self._origins.refuse(
            f"leaves in {self._what} {kind}",
            "Make it outside the step, or keep it in a local.",
            where,
        )

    def _is_self_contained(self, value: Any, depth: int = 0) -> bool:
        """Whether it is a library's function that closes over nothing but constants and such."""
        if type(value) in _ATOMS or issubclass(type(value), type):
            return True
        if type(value) is not types.FunctionType or depth > 4:
            return False
        held = [field_of(cell, "cell_contents") for cell in value.__closure__ or ()]
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        is_users = self._origins.is_users(value.__code__.co_filename)
        return not is_users and all(self._is_self_contained(each, depth + 1) for each in held)

    def persistent_id(self, value: Any) -> int | None:
        effects, key = self._effects, id(value)
        if type(value) is str and not self._is_printed:
            self.stored_gap |= has_gap(value)
        if type(value) in _ATOMS:
            return None
        if type(value) is Scalar:
            effects.numbers[key] = value.expr
        elif issubclass(type(value), type):
            return key
        elif key in self._known:
            effects.reads[key] = self._known[key][0]
        elif isinstance(value, nn.Parameter):
            self._refuse("a new parameter")
        elif isinstance(value, Tensor | Symbolic):
            if key not in effects.outputs:
                effects.outputs[key] = self._output(value)
        elif isinstance(value, types.FunctionType | weakref.ref):
            is_local = not isinstance(value, types.FunctionType) or value.__closure__
            if is_local and not self._is_printed:
                if not self._is_self_contained(value):
                    where = self._origins.first_line(value)
                    self._refuse("a hook or other function made inside the step", where)
                self.stored_function = True
            effects.shared[key] = value
        elif isinstance(value, _SHARED):
            effects.shared[key] = value
        else:
            return None
        effects.proxies.append(value)
        return key
