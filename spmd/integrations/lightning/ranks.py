"""Keeps the ranks in step between Lightning's collectives and spmd's."""

from __future__ import annotations

import contextlib
import enum
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule

import spmd
from spmd.integrations.common import wait_in_spmd
from spmd.integrations.lightning.hooks import replaced


class Meeting(enum.Enum):
    HOOKS = "between batches"
    BUFFERS = "at the start of an evaluation"
    BARRIER = "in a barrier"
    BROADCAST = "in a broadcast"
    DECISION = "deciding whether to go on"
    REDUCTION = "reducing or gathering a value"
    SAVE = "saving a checkpoint"


def meet(meeting: Meeting, device: torch.device, timeout: float) -> None:
    """Waits for all ranks inside spmd, where this one sends its shards to any that ask.

    Ranks that save a checkpoint without the others go on, and those wait for them again.
    """
    kinds = list(Meeting)
    own = torch.full((1,), kinds.index(meeting), device=device)
    found = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    while True:
        wait_in_spmd(timeout)
        dist.all_gather(found, own)
        meetings = [kinds[index] for index in torch.cat(found).tolist()]
        if meeting is Meeting.SAVE or Meeting.SAVE not in meetings:
            break
    if meeting is not Meeting.SAVE and len(set(meetings)) > 1:
        places = (
            f"rank {meetings.index(each)} is {each.value}" for each in dict.fromkeys(meetings)
        )
        raise spmd.RankError(
            f"The ranks are out of step: {', and '.join(places)}.\n  Where only some ranks call "
            "`self.log`, pass `rank_zero_only=True` in place of `sync_dist=True`."
        )


class AfterHooks(Callback):
    """Has the ranks meet after the last hook ahead of each batch.

    Lightning starts a batch with a broadcast that no strategy sees. Ranks that waited there could
    not send their shards to one that reads a weight or a gradient alone, as for a log.
    """

    def on_train_epoch_start(self, trainer: Any, model: LightningModule) -> None:
        self._meet_after(model, "on_train_epoch_start")

    def on_train_batch_end(self, trainer: Any, model: LightningModule, *_: Any) -> None:
        self._meet_after(model, "on_train_batch_end")

    @staticmethod
    def _meet_after(model: Any, name: str) -> None:
        """The model's own hook is called next."""
        stack = contextlib.ExitStack()

        def hook(*args: Any) -> None:
            stack.close()
            getattr(model, name)(*args)
            model.trainer.strategy.meet(Meeting.HOOKS)

        stack.enter_context(replaced(model, name, hook))


class AfterBatches(Callback):
    """Has a rank that runs out of batches send its shards to those that have more."""

    def on_validation_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.strategy.serve_other_ranks()

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end
