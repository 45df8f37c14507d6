"""Finds a model's run of alike blocks, and takes most of them out for a while."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from spmd.capture.captured import Captured

_NUMBER = re.compile(r"(^|_)(id|idx|index|number|num)$")
_DEPTH, _WIDTH = 3, 64  # of the search for modules among a step's values


class NotRepeated(Exception):
    """The step cannot be told from a few of its blocks, so all must be compiled."""


def _reached(value: Any, depth: int = _DEPTH) -> Iterator[nn.Module | Optimizer]:
    if isinstance(value, nn.Module | Optimizer):
        yield value
    elif depth and not inspect.ismodule(value) and not callable(value):
        inner = (
            value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        )
        if len(inner) <= _WIDTH or depth == _DEPTH:
            for each in inner.values() if isinstance(inner, Mapping) else inner:
                yield from _reached(each, depth - 1)


@dataclass(frozen=True)
class Stack:
    """The blocks of `blocks` from `first` on are alike."""

    root: nn.Module
    name: str
    blocks: nn.ModuleList | nn.Sequential
    first: int
    count: int
    optimizers: list[Optimizer]

    @property
    def block_bytes(self) -> int:
        return sum(p.numel() * p.element_size() for p in self.blocks[self.first].parameters())

    def path(self, captured: Captured) -> str:
        """What the step calls the list."""
        ours = set(map(id, self.optimizers))
        if all(id(opt) in ours for opt in captured.all_optimizers):
            for path, read in captured.modules.items():
                if read.value is self.root:
                    return f"{path}.{self.name}".rstrip(".")
        raise NotRepeated

    @contextlib.contextmanager
    def shortened(self, kept: int) -> Iterator[None]:
        """Only that many of the alike blocks are in the model and its optimizers."""
        removed = list(self.blocks.named_children())[self.first + kept :]
        gone = {id(p) for _, module in removed for p in module.parameters()}
        lists = [group["params"] for opt in self.optimizers for group in opt.param_groups]
        contents = [(each, list(each)) for each in lists]
        states = [(opt.state, dict(opt.state)) for opt in self.optimizers]
        try:
            for name, _ in removed:
                delattr(self.blocks, name)
            for each, content in contents:
                each[:] = [p for p in content if id(p) not in gone]
            for state, entries in states:
                for parameter in (p for p in entries if id(p) in gone):
                    del state[parameter]
            yield
        finally:
            for name, module in removed:
                self.blocks.add_module(name, module)
            for each, content in contents:
                each[:] = content
            for state, entries in states:
                state.clear()
                state.update(entries)


def _settings(module: nn.Module, index: int) -> dict[str, Any]:
    """Its plain attributes, such as a window or a flag for checkpointing, apart from its number."""
    plain = bool | int | float | str | tuple | None
    return {
        name: repr(value)
        for name, value in vars(module).items()
        if isinstance(value, plain) and not (_NUMBER.search(name) and value in (index, index + 1))
    }


def find_stack(fn: Callable[..., Any], arguments: Mapping[str, Any]) -> Stack | None:
    """The longest run that ends a list of modules, in the models that the step is likely to use."""
    values = list(arguments.values())
    if inspect.isfunction(inner := inspect.unwrap(fn)):
        with contextlib.suppress(ValueError):  # an empty cell
            found = inspect.getclosurevars(inner)
            values += [*found.nonlocals.values(), *found.globals.values()]
    reached = list({id(each): each for each in _reached(values)}.values())
    optimizers = [each for each in reached if isinstance(each, Optimizer)]
    groups = (group for opt in optimizers for group in opt.param_groups)
    group_of = {id(p): index for index, group in enumerate(groups) for p in group["params"]}

    def outline(index: int, module: nn.Module) -> Any:
        tensors = (*module.named_parameters(), *module.named_buffers())
        kinds = [(n, t.shape, t.dtype, t.requires_grad, group_of.get(id(t))) for n, t in tensors]
        return kinds, [(type(each), _settings(each, index)) for each in module.modules()]

    stacks = []
    for root in (each for each in reached if isinstance(each, nn.Module)):
        for name, blocks in root.named_modules():
            is_list = isinstance(blocks, nn.ModuleList | nn.Sequential)
            if not is_list or any(part.isdigit() for part in name.split(".")):
                continue
            children = dict(blocks.named_children())
            outlines = [outline(*each) for each in enumerate(children.values())]
            owned = [id(p) for each in children.values() for p in each.parameters()]
            is_numbered = list(children) == list(map(str, range(len(blocks))))  # type: ignore[arg-type]
            if owned and is_numbered and len(set(owned)) == len(owned):
                first = len(outlines) - 1
                while first and outlines[first - 1] == outlines[-1]:
                    first -= 1
                stacks.append(Stack(root, name, blocks, first, len(outlines) - first, optimizers))  # type: ignore[arg-type]
    return max(stacks, key=lambda stack: stack.count, default=None)
