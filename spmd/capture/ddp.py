"""Traces a model in `DistributedDataParallel` as the plain one, since the mode does DDP's work."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from spmd._torch import ddp
from spmd.capture.aten.gradients import Gradients
from spmd.capture.python.reads import Read
from spmd.capture.python.tracking import Tracker
from spmd.errors import TraceError


class NeedsDataParallel(TraceError):
    """The step calls a model in DDP, under a mode that gives another result than DDP."""


class DdpCalls:
    def __init__(self, tracker: Tracker, gradients: Gradients) -> None:
        self.models: list[Read] = []
        self._tracker, self._gradients = tracker, gradients
        # The models last called under `no_sync`, each with the number of gradients read until then.
        self._unsynced: dict[DistributedDataParallel, int] = {}

    def forward(self, _: Any, model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        read = self._tracker.known[id(model)][0]
        if option := ddp.unsupported_option(model):
            self._tracker.origins.refuse(
                f"calls {read.path}, a DistributedDataParallel with {option}",
                "Leave that out. To send gradients in another dtype, give the mode `reduce_dtype`.",
            )
        if read not in self.models:
            self.models.append(read)
        if torch.is_grad_enabled():
            self._end_no_sync(model)
            if not model.require_backward_grad_sync:
                self._unsynced[model] = len(self._gradients.markers)
        args, kwargs = ddp.moved_inputs(model, args, kwargs)
        return model.module(*args, **kwargs)

    def finish(self) -> None:
        for model in list(self._unsynced):
            self._end_no_sync(model)

    def _end_no_sync(self, model: DistributedDataParallel) -> None:
        """Under DDP such gradients are each rank's own, and here their first use reduces them."""
        if model not in self._unsynced:
            return
        markers = list(self._gradients.markers.items())[self._unsynced.pop(model) :]
        used = {id(owner) for marker, owner in markers if marker.users}
        if not used.isdisjoint(map(id, model.parameters())):
            self._tracker.origins.refuse(
                "uses gradients that DDP's `no_sync` leaves different on each rank",
                "Clip and update only in the call that synchronises them: with Accelerate, "
                "under `if accelerator.sync_gradients:`.",
            )
