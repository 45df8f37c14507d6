"""Gives a model's tensors their values from files: at once, or when a meta tensor is laid out."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from spmd._torch.modules import has_load_hooks
from spmd.comm import Channel
from spmd.errors import CheckpointError
from spmd.state import forward_hooks, home_of, is_remote, laid_out, local, sources
from spmd.state.distribute_state import replace
from spmd.state.layout import layout_of
from spmd.state.meta_init import initial_values
from spmd.state.parts import part_of
from spmd.state.sources import Source


def listed(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def check_shape(key: str, tensor: Tensor, shape: Iterable[int], where: object) -> None:
    if list(tensor.shape) != list(shape):
        raise CheckpointError(
            f"{key} has shape {list(tensor.shape)}, but {list(shape)} in {where}."
        )


def overwrite(tensor: Tensor, source: Source) -> None:
    sources.fill(tensor, source)
    if part := part_of(tensor):
        part.last_write = 0
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(local(tensor))


def hooked_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if has_load_hooks(module)]


class WeightLoader:
    """A change to a model, prepared first so that applying it can only fail on I/O or in a hook.

    `others`, and the tensors of the `hooked` modules, go through the model's `load_state_dict`.
    """

    def __init__(
        self,
        control: Channel,
        name: str,
        model: nn.Module,
        found: list[tuple[Tensor, Source]],
        hooked: list[nn.Module],
        others: dict[str, Any],
    ) -> None:
        self._name, self._model, self._hooked, self._others = name, model, hooked, others
        self._sources = {id(tensor): source for tensor, source in found}
        self._found = [(tensor, source) for tensor, source in found if not is_remote(tensor)]
        self._remote = [tensor for tensor, _ in found if is_remote(tensor)]
        self._alone = control.size == 1
        self._slots = sources.slots([model])
        self._unset = [
            tensor
            for tensor in (*model.parameters(), *model.buffers())
            if tensor.is_meta and id(tensor) not in self._sources and not is_remote(tensor)
            if not sources.source_of(tensor, self._slots[id(tensor)])
        ]
        seed = control.exchange("loading weights", [torch.initial_seed() % 2**31])[0][0]
        self._initial: dict[int, Tensor] = {}
        if self._unset:
            device = sources.default_device()
            self._initial = initial_values(
                model,
                {id(tensor) for tensor in self._unset},
                seed,
                lambda tensor, value: laid_out(value.to(device), layout_of(tensor)),
            )

    def _state_for_hooks(self, seen: Container[int]) -> dict[str, Any]:
        live = self._model.state_dict(keep_vars=True)
        state = copy.copy(live)  # with the modules' versions, which hooks look at
        for key, tensor in live.items():
            if key in self._others:
                state[key] = self._others[key]
            elif id(tensor) in seen and id(tensor) in self._sources:
                layout = None if home_of(tensor) else layout_of(tensor)
                device = sources.default_device() if tensor.is_meta else tensor.device
                state[key] = sources.read(self._sources[id(tensor)], tensor.dtype, layout, device)
            else:
                del state[key]
        return state

    def apply(self) -> None:
        seen = sources.slots(self._hooked).keys()
        state = self._state_for_hooks(seen) if self._hooked or self._others else None
        for part in filter(None, map(part_of, self._remote)):
            part.last_write = 0
        for tensor in self._unset:
            replace(tensor, self._initial[id(tensor)], self._slots[id(tensor)])
        waiting = False
        for tensor, source in self._found:
            slots, layout = self._slots[id(tensor)], layout_of(tensor)
            can_wait = isinstance(tensor, nn.Parameter) and not self._alone and not layout
            if not tensor.is_meta:
                if id(tensor) not in seen:
                    overwrite(tensor, source)
            elif can_wait and id(tensor) not in seen:
                sources.bind(tensor, slots, source)  # only the first step knows this rank's share
                waiting = True
            else:
                value = sources.read(source, tensor.dtype, layout, sources.default_device())
                replace(tensor, value, slots)
        if state is not None and state.keys() == self._model.state_dict().keys():
            self._model.load_state_dict(state)  # an override may not take `strict`
        elif state is not None:
            self._model.load_state_dict(state, strict=False)
        if waiting:
            forward_hooks.support_calls(self._name, self._model)
