"""What the step returns and does in Python, as a template that each call fills with real values."""

from __future__ import annotations

import copy
import io
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spmd.capture.heap import Found
from spmd.capture.holders import Change
from spmd.capture.origins import Origins
from spmd.capture.reads import MISSING, Read
from spmd.capture.scalars import Expr, Scalar
from spmd.capture.speech import Utterance, has_gap, utter
from spmd.sizes import Symbolic

_ATOMS = (type(None), bool, int, float, str, type(MISSING))
_SHARED = (type, types.BuiltinFunctionType, types.ModuleType, torch.Generator)


class Outcome:
    def __init__(self) -> None:
        self.result: Any = None
        self.changes: list[Change] = []
        self.speech: tuple[list[Utterance], list[Any]] = ([], [])
        # The template's holes, by the id of what stands in each.
        self.reads: dict[int, Read] = {}
        self.outputs: dict[int, int] = {}
        self.numbers: dict[int, Expr] = {}
        self.shared: dict[int, Any] = {}
        self.standins: list[Any] = []  # keeps those ids in use

    def replay(self, outputs: Sequence[Any], numbers: list[Any]) -> Any:
        """Makes the step's changes to the user's objects, and gives its result."""
        memo = dict(self.shared)
        memo.update({key: read.value for key, read in self.reads.items()})
        memo.update({key: outputs[index] for key, index in self.outputs.items()})
        memo.update({key: numbers[expr.index] for key, expr in self.numbers.items()})

        def fill(template: Any) -> Any:
            return template if type(template) in _ATOMS else copy.deepcopy(template, memo)

        for change in self.changes:
            change.store(change.target.value, fill(change.key), fill(change.value))
        if self.speech[0]:
            utter(*fill(self.speech))
        return fill(self.result)


class Survey(pickle.Pickler):
    """Finds the holes. Pickling takes an object apart just as `deepcopy` will."""

    def __init__(self, outcome: Outcome, known: dict[int, Found], origins: Origins) -> None:
        super().__init__(io.BytesIO())
        self.stored_gap = False
        self._outcome = outcome
        self._known = known
        self._origins = origins
        self._output: Callable[[Any], int] = lambda value: 0
        self._what = ""
        self._is_speech = False

    def add(
        self, template: Any, what: str, output: Callable[[Any], int], is_speech: bool = False
    ) -> None:
        """`output` makes a new tensor or size an output of the graph, and gives its index."""
        self._output, self._what, self._is_speech = output, what, is_speech
        try:
            self.dump(template)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            self._refuse(f"an object that cannot be made again on each call ({error})")

    def _refuse(self, kind: str) -> None:
        self._origins.refuse(
            f"leaves in {self._what} {kind}", "Make it outside the step, or keep it in a local."
        )

    def persistent_id(self, value: Any) -> int | None:
        outcome, key = self._outcome, id(value)
        if type(value) is str and not self._is_speech:
            self.stored_gap |= has_gap(value)
        if type(value) in _ATOMS:
            return None
        if type(value) is Scalar:
            outcome.numbers[key] = value.expr
        elif isinstance(value, type):
            return key
        elif key in self._known:
            outcome.reads[key] = self._known[key][0]
        elif isinstance(value, nn.Parameter):
            self._refuse("a new parameter")
        elif isinstance(value, Tensor | Symbolic):
            if key not in outcome.outputs:
                outcome.outputs[key] = self._output(value)
        elif isinstance(value, types.FunctionType | weakref.ref):
            is_local = not isinstance(value, types.FunctionType) or value.__closure__
            if is_local and not self._is_speech:
                self._refuse("a hook or other function made inside the step")
        elif isinstance(value, _SHARED):
            outcome.shared[key] = value
        else:
            return None
        outcome.standins.append(value)
        return key
