"""Gives a model's tensors their values from files: at once, or when a meta tensor is laid out."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from spmd.errors import CheckpointError
from spmd.ranks import Channel
from spmd.sharded import local, outside, sources
from spmd.sharded.adoption import replace
from spmd.sharded.initialise import initial_values
from spmd.sharded.layout import laid_out, layout_of
from spmd.sharded.sources import Source
from spmd.sharded.stages import is_absent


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
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(local(tensor))


class Weights:
    """A change to a model that is prepared first, so that applying it can only fail on I/O."""

    def __init__(
        self, control: Channel, name: str, model: nn.Module, found: list[tuple[Tensor, Source]]
    ) -> None:
        self._name, self._model = name, model
        self._found = [(tensor, source) for tensor, source in found if not is_absent(tensor)]
        self._alone = control.size == 1
        self._slots = sources.slots([model])
        loaded = {id(tensor) for tensor, _ in found}
        self._unset = [
            tensor
            for tensor in (*model.parameters(), *model.buffers())
            if tensor.is_meta and id(tensor) not in loaded and not is_absent(tensor)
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

    def apply(self) -> None:
        for tensor in self._unset:
            replace(tensor, self._initial[id(tensor)], self._slots[id(tensor)])
        waiting = False
        for tensor, source in self._found:
            slots, layout = self._slots[id(tensor)], layout_of(tensor)
            if not tensor.is_meta:
                overwrite(tensor, source)
            elif isinstance(tensor, nn.Parameter) and not self._alone and not layout:
                sources.bind(tensor, slots, source)  # only the first step knows this rank's share
                waiting = True
            else:
                value = sources.read(source, tensor.dtype, layout, sources.default_device())
                replace(tensor, value, slots)
        if waiting:
            outside.support_calls(self._name, self._model)
