"""Python values as JSON, and back. Decoding builds only the types listed here.

Anything that JSON lacks is an object with one key, its type: `{"tuple": [1, 2]}`.
"""

from __future__ import annotations

import base64
import collections
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
_FACTORIES = {each.__name__: each for each in (int, float, list, set, dict)}


def encode(value: Any, path: str, store: Callable[[str, Tensor], str]) -> Any:
    """`store(path, tensor)` keeps a tensor and returns its key."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}.{i}", store) for i, item in enumerate(items)]

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "ndarray" if isinstance(value, np.ndarray) else "numpy"
        return {kind: store(path, torch.from_numpy(np.array(value)))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(path, value)}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, collections.defaultdict):
        for name, factory in _FACTORIES.items():
            if value.default_factory is factory:
                return {"defaultdict": [name, encode(dict(value), path, store)]}
    if isinstance(value, Mapping):
        kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        pairs = value.items()
        return {kind: [[encode(k, path, store), encode(v, f"{path}.{k}", store)] for k, v in pairs]}
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {name: each(value if name == "tuple" else sorted(value, key=repr))}  # type: ignore[call-overload]
    if isinstance(value, collections.deque):
        return {"deque": [each(value), value.maxlen]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value)}
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold.\n"
        "  Give it state_dict() and load_state_dict() and a key of its own in `objects`, or turn "
        "it into numbers, strings, tensors, lists and dicts."
    )


def decode(data: Any, fetch: Callable[[str], Any]) -> Any:
    """`fetch(key)` returns a stored tensor."""
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, body),) = data.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(body, fetch)))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(body, fetch))
    builders: dict[str, Callable[[Any], Any]] = {
        "tensor": fetch,
        "ndarray": lambda key: fetch(key).numpy(),
        "numpy": lambda key: fetch(key).numpy()[()],
        "float": float,
        "complex": complex,
        "deque": lambda body: collections.deque(*decode(body, fetch)),
        "defaultdict": lambda body: collections.defaultdict(
            _FACTORIES[body[0]], decode(body[1], fetch)
        ),
        "bytes": base64.b64decode,
        "path": Path,
        "device": torch.device,
        "dtype": _dtype,
    }
    return builders[kind](body)


def _dtype(name: str) -> torch.dtype:
    return {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}[name]
