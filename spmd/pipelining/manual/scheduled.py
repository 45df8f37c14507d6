"""A stage that torch's schedules can run, and that keeps the copies of a parameter equal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spmd._torch.pipelining import PipelineStage


@dataclass
class Copies:
    """The replicated parameters of one `Pipe`, on one rank."""

    # For each parameter, its name on each stage that has a copy.
    names: list[dict[int, str]]
    stages: dict[int, ScheduledStage] = field(default_factory=dict)  # those built on this rank
    finished: set[int] = field(default_factory=set)
    earlier: dict[int, Tensor | None] = field(default_factory=dict)  # gradients before this step
    are_equal: bool = False

    def own(self) -> dict[int, nn.Parameter]:
        return {
            number: self.stages[index].submod.get_parameter(name)
            for number, names in enumerate(self.names)
            for index, name in names.items()
            if index in self.stages
        }

    def _ranks(self, number: int, stage: ScheduledStage) -> list[int]:
        """Those with a copy, starting with the first stage's."""
        return list(dict.fromkeys(map(stage.stage_index_to_group_rank.get, self.names[number])))  # type: ignore[arg-type]

    def _make_equal(self, stage: ScheduledStage) -> None:
        """The ranks may have built the model from different seeds."""
        for number, parameter in self.own().items():
            first, *others = self._ranks(number, stage)
            value = parameter.detach().contiguous()
            if stage.group_rank == first:
                for rank in others:
                    dist.send(value, group=stage.group, group_dst=rank)
            else:
                dist.recv(value, group=stage.group, group_src=first)
                parameter.detach().copy_(value)
        self.are_equal = True

    def start(self, stage: ScheduledStage) -> None:
        """Sets aside what earlier steps left, which is summed already."""
        if not self.are_equal:
            self._make_equal(stage)
        self.finished.clear()
        for number, parameter in self.own().items():
            if number not in self.earlier:
                self.earlier[number], parameter.grad = parameter.grad, None

    def finish(self, stage: ScheduledStage, divisor: int) -> None:
        """Sums the gradients once all of this rank's stages are done, so that none waits for it."""
        self.finished.add(stage.stage_index)
        if self.finished != self.stages.keys():
            return
        for number, parameter in self.own().items():
            earlier = self.earlier.pop(number, None)
            if not stage.has_backward or not parameter.requires_grad:
                parameter.grad = earlier
                continue
            ours = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            total = _summed(ours.contiguous(), self._ranks(number, stage), stage)
            parameter.grad = (total if earlier is None else total + earlier) / divisor


def _summed(ours: Tensor, ranks: list[int], stage: ScheduledStage) -> Tensor:
    """The first of the ranks adds, so that all get the same bits."""
    if stage.group_rank != ranks[0]:
        dist.send(ours, group=stage.group, group_dst=ranks[0])
        dist.recv(ours, group=stage.group, group_src=ranks[0])
        return ours
    for rank in ranks[1:]:
        theirs = torch.empty_like(ours)
        dist.recv(theirs, group=stage.group, group_src=rank)
        ours += theirs
    for rank in ranks[1:]:
        dist.send(ours, group=stage.group, group_dst=rank)
    return ours


class ScheduledStage(PipelineStage):
    def __init__(self, copies: Copies, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._copies = copies
        copies.stages[self.stage_index] = self

    def clear_runtime_states(self) -> None:
        super().clear_runtime_states()
        self._copies.start(self)

    def scale_grads(self, grad_scale_factor: int) -> None:
        copied = set(map(id, self._copies.own().values()))
        for parameter in self.submod.parameters():
            if parameter.grad is not None and id(parameter) not in copied:
                parameter.grad.div_(grad_scale_factor)

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        super().perform_reduce_grad(grad_scale_factor)
        self._copies.finish(self, grad_scale_factor)
