"""An op that runs a Python function, for what no ATen op can say: a Triton kernel, a subgraph.

To the passes it is a custom op like any of the user's, so it is neither compiled nor repeated.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

Function = Callable[[list[Tensor], list[Any]], Sequence[Tensor]]  # of tensors and of numbers


@dataclass(frozen=True)
class Body:
    name: str  # for messages
    run: Function  # returns new tensors, or those that it has written
    fake: Function
    written: tuple[int, ...] = ()  # the tensors that `run` overwrites, and so gets copies of
    formula: str | None = None  # its sharding rule


class Key(str):
    """The argument by which a node finds its body, which lives as long as some node has it."""

    body: Body


_BODIES = weakref.WeakValueDictionary[str, Body]()
_NUMBERS = itertools.count()


def key_for(body: Body) -> Key:
    key = Key(f"{body.name} #{next(_NUMBERS)}")
    _BODIES[str(key)] = key.body = body
    return key


def _run(tensors: list[Tensor], numbers: list[Any], key: str, spent: Sequence[int] = ()) -> Any:
    """`spent` lists the tensors that nothing reads afterwards."""
    body = _BODIES[key]
    copied = set(body.written).difference(spent)
    return list(body.run([t.clone() if i in copied else t for i, t in enumerate(tensors)], numbers))


def _fake(tensors: list[Tensor], numbers: list[Any], key: str, spent: Sequence[int] = ()) -> Any:
    return list(_BODIES[key].fake(tensors, numbers))


def _define(name: str, *tags: torch.Tag) -> Any:
    schema = "(Tensor[] tensors, Scalar[] numbers, str key, int[] spent=[]) -> Tensor[]"
    torch.library.define(f"spmd_python::{name}", schema, tags=tags)
    torch.library.impl(f"spmd_python::{name}", "default", _run)
    torch.library.register_fake(f"spmd_python::{name}", _fake)
    return getattr(torch.ops.spmd_python, name).default


call = _define("call")
random_call = _define("random_call", torch.Tag.nondeterministic_seeded)


def body_of(node: fx.Node) -> Body | None:
    is_call = node.target is call or node.target is random_call
    return _BODIES[node.args[2]] if is_call else None  # type: ignore[index]
