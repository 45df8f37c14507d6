"""What `save` and `load` share: their argument checks, the kinds of object, and random state."""

from __future__ import annotations

import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spmd.comm import Channel, name_ranks
from spmd.errors import RankError
from spmd.state import current, is_distributed

StrPath = str | os.PathLike[str]


def require_same(control: Channel, activity: str, what: str, value: Any) -> None:
    found = control.gather(activity, value)
    if odd := [rank for rank, each in enumerate(found) if each != found[0]]:
        raise RankError(
            f"{activity} needs the same {what} on every rank, but rank 0 has {found[0]} and "
            f"{name_ranks(odd[:1])} has {found[odd[0]]}."
        )


def checked_arguments(control: Channel, activity: str, path: StrPath, objects: Any) -> Path:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise TypeError(
            f"objects must be a dict with string keys, such as {{'model': model, 'step': 100}}, "
            f"not this {type(objects).__name__}."
        )
    if not os.fspath(path):
        raise ValueError("path is empty: name the checkpoint's folder.")
    folder = Path(path).expanduser().resolve()
    require_same(control, activity, "path", str(folder))
    require_same(
        control, activity, "objects", {name: object_kind(objects[name]) for name in objects}
    )
    return folder


def object_kind(value: Any) -> str:
    if isinstance(value, nn.Module):
        return "module"
    if isinstance(value, Optimizer):
        return "optimizer"
    if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and is_distributed(value)):
        return "parameter"
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return "stateful" if stateful or isinstance(value, torch.Generator) else "value"


def state_of(value: Any) -> Any:
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def set_state(value: Any, state: Any) -> None:
    (value.set_state if isinstance(value, torch.Generator) else value.load_state_dict)(state)


def parameter_names(objects: Mapping[str, Any]) -> dict[int, str]:
    """The names by which optimizer state finds its parameter again, by the parameter's id."""
    names: dict[int, str] = {}
    for name in sorted(objects):
        value = objects[name]
        if isinstance(value, nn.Module):
            for key, parameter in value.named_parameters(name):
                names.setdefault(id(parameter), key)
        elif isinstance(value, Tensor):
            names.setdefault(id(current(value)), name)
    return names


def random_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "python": [version, torch.tensor(words, device="cpu"), gauss],
        "numpy": np.random.get_state(legacy=False),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    torch.set_rng_state(state["torch"])
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
