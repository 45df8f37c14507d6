"""Describes what a call returned and stored, in plain values that ranks can share.

A form says nothing of a tensor's elements or a number's value, and gives a size as one of the
inputs' where it can, so that most calls have the same form.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spmd.capture.python.reads import MISSING
from spmd.ir.signature import digest

# "result" and "stores" have codes, which index "tensors" and "objects". See `Encoder.form`.
Form = dict[str, Any]

_classes: dict[str, type] = {}  # those that cannot be imported are known where they were seen


def number_of(form: Form) -> int:
    return digest(json.dumps(form))


def _name_of(cls: type) -> str:
    _classes[name := f"{cls.__module__}:{cls.__qualname__}"] = cls
    return name


def class_of(name: str) -> Any:
    module, _, path = name.partition(":")
    find: Any = lambda owner, part: getattr(owner, part, object)  # noqa: E731
    return _classes.get(name) or functools.reduce(find, path.split("."), sys.modules.get(module))


def zeros(form: Form, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    def size(code: Any) -> Any:
        return code if type(code) is int else math.prod(inputs[code[0]].shape[code[1] : code[2]])

    return [
        torch.zeros(
            list(map(size, sizes)),
            dtype=getattr(torch, dtype),
            device=device if kind == device.type else kind,
        )
        for sizes, dtype, kind, _ in form["tensors"]
    ]


class Encoder:
    """`paths` has the objects that were there before the call, and `device` takes its numbers."""

    def __init__(
        self, inputs: Sequence[Tensor], paths: Mapping[int, str], device: torch.device
    ) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self._inputs, self._paths, self._device = inputs, paths, device
        self._codes: dict[int, list[Any]] = {id(t): ["input", i] for i, t in enumerate(inputs)}

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def code(self, value: Any, has_text: bool = False) -> list[Any]:
        """Without `has_text` a string is an object, and may differ from call to call."""
        kind, code = type(value), functools.partial(self.code, has_text=has_text)
        if value is None or (kind is str and has_text):
            return ["constant", value]
        if value is MISSING:
            return ["missing"]
        if id(value) in self._codes:
            return self._codes[id(value)]
        if id(value) in self._paths:
            return ["path", self._paths[id(value)]]
        number = value.item() if isinstance(value, np.number | np.bool_) else value
        if type(number) in (bool, float) or (type(number) is int and abs(number) < 2**63):
            dtype = torch.float64 if type(number) is float else None
            tensor = torch.tensor(number, dtype=dtype, device=self._device)
            return ["number" if number is value else "numpy", self.add(tensor)]
        if isinstance(value, tuple) or kind is list:
            return ["sequence", _name_of(kind), list(map(code, value))]
        if kind is dict or dataclasses.is_dataclass(kind):
            entries = value if kind is dict else vars(value)
            pairs = [[self.code(key, True), code(each)] for key, each in entries.items()]
            return ["mapping", _name_of(kind), pairs]
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
            self._codes[id(value)] = ["tensor", self.add(value)]
        else:
            self._codes[id(value)] = ["object", len(self.objects)]
            self.objects.append(value)
        return self._codes[id(value)]

    def form(self, **parts: Any) -> Form:
        tensors = [
            [
                [self._size(size, dim) for dim, size in enumerate(each.shape)],
                str(each.dtype).removeprefix("torch."),
                each.device.type,
                each.requires_grad,
            ]
            for each in self.tensors
        ]
        return {"tensors": tensors, "objects": [_name_of(type(o)) for o in self.objects], **parts}

    def _size(self, size: int, dim: int) -> Any:
        """One of the inputs' sizes, or the product of an input's first few, or else a constant."""
        for index, shape in enumerate(each.shape for each in self._inputs if size > 1):
            dims = sorted(range(len(shape)), key=lambda d: d != dim)
            for start, stop in [(d, d + 1) for d in dims] + [(0, d + 1) for d in sorted(dims)]:
                if math.prod(shape[start:stop]) == size:
                    return [index, start, stop]
        return size


def decode(code: list[Any], leaves: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`leaves` makes each kind that has an index: input, tensor, number, numpy, object or path."""
    kind, *rest = code
    if kind in ("constant", "missing"):
        return rest[0] if rest else MISSING
    if kind in leaves:
        return leaves[kind](rest[0])
    cls = class_of(rest[0])
    if kind == "sequence":
        return getattr(cls, "_make", cls)([decode(each, leaves) for each in rest[1]])
    entries = {decode(key, leaves): decode(value, leaves) for key, value in rest[1]}
    if issubclass(cls, dict):  # as transformers' outputs are
        return entries if cls is dict else cls(**entries)
    vars(made := object.__new__(cls)).update(entries)
    return made
