"""The ways for a user to say where a model is cut."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from spmd import ir
from spmd.capture.trace import note_split


class SplitPoint(enum.Enum):
    """Whether a cut comes before a submodule or after it."""

    BEGINNING = "enter"
    END = "exit"


def pipe_split() -> None:
    """Marks a cut between two stages, inside `forward`. It does nothing in eager code."""
    if not torch.compiler.is_dynamo_compiling():
        note_split()


def annotate_split_points(module: nn.Module, spec: Mapping[str, SplitPoint]) -> None:
    """Marks a cut at each named submodule. The module computes and pickles as before."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, not {type(module).__name__}.")
    spec = checked_spec(spec, "spec")
    children = dict(module.named_modules(remove_duplicate=False))
    check_names(spec, children, "spec", "submodule")
    for name, point in spec.items():
        child = children[name]
        while isinstance(child, nn.ModuleList | nn.ModuleDict) and len(child):  # never called
            child = list(child.children())[0 if point is SplitPoint.BEGINNING else -1]
        kinds = {*vars(child).get(ir.SPLIT_POINTS, ()), point.value}
        vars(child)[ir.SPLIT_POINTS] = tuple(sorted(kinds))


def checked_spec(spec: Any, argument: str) -> dict[str, SplitPoint]:
    """Takes torch's `SplitPoint` too."""

    def is_point(value: Any) -> bool:
        return isinstance(value, enum.Enum) and value.name in SplitPoint.__members__

    if not isinstance(spec, Mapping) or not all(
        isinstance(name, str) and is_point(point) for name, point in spec.items()
    ):
        raise TypeError(
            f"`{argument}` must map names of submodules to SplitPoint.BEGINNING or "
            f"SplitPoint.END, not {spec!r}."
        )
    return {name: SplitPoint[point.name] for name, point in spec.items()}


def check_names(given: Iterable[str], names: Collection[str], argument: str, kind: str) -> None:
    for name in given:
        if not name or name not in names:
            raise ValueError(
                f"`{argument}` names {name!r}, which is no {kind}.{nearest_names(name, names)}"
            )


def nearest_names(name: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, [each for each in names if each], 3, 0.4)
    return f" The nearest names are {', '.join(map(repr, close))}." if close else ""
