"""Gives zeros to the parameters that only other ranks used, as DDP's `find_unused_parameters`.

A *round* is the backward passes up to the next use of a `.grad`, or to the step's end. After each,
the same parameters have a gradient on every rank.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from spmd import ir
from spmd.capture.aten.gradients import Gradients
from spmd.capture.aten.recorder import Recorder
from spmd.capture.origins import Origins
from spmd.ir.branches import no_gradient

aten = torch.ops.aten

Rounds = list[list[str]]  # for each, the parameters that it gives a gradient
UNUSED = "<unused>"  # the module in the origin of such zeros


class PaddedGradients(Gradients):
    """`padding` has the rounds of all ranks together, if they differ."""

    def __init__(
        self,
        recorder: Recorder,
        origins: Origins,
        padding: Rounds | None,
        name: Callable[[int], str],
    ) -> None:
        super().__init__(recorder, origins)
        self.rounds: Rounds = []
        self._padding, self._name = padding or [], name
        self._used: set[int] | None = None  # in the round that is open

    @property
    def discarded(self) -> set[int]:
        """The ids of the tensors whose gradients the step has started by clearing, so far."""
        return {key for key, is_discarded in self._discarded.items() if is_discarded}

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """For a backward pass that adds to `.grad`."""
        before = self._states()
        yield
        used = {key for key, state in self._states().items() if before.get(key) != state}
        self._used = used.union(self._used or ())

    def get(self, owner: Tensor) -> Tensor | None:
        self.end_round()
        return super().get(owner)

    def set(self, owner: Tensor, grad: Tensor | None) -> None:
        self.end_round()
        super().set(owner, grad)

    def end_round(self) -> None:
        if self._used is None or self._origins.backward_depth:
            return
        used, self._used, index = self._used, None, len(self.rounds)
        self.rounds.append(sorted(map(self._name, used)))
        wanted = frozenset(self._padding[index] if index < len(self._padding) else ())
        for key, owner in self._owners.items() if wanted else ():
            if key not in used and self._name(key) in wanted:
                self._add_zeros(owner, f"{self._name(key)}, round {index}")

    def _add_zeros(self, owner: Tensor, name: str) -> None:
        recorder = self._recorder
        with recorder.editing() as builder:
            if not owner.requires_grad:  # the ranks' comparison names it
                return
            builder.origin = ir.Origin("backward", UNUSED)
            zeros = builder.emit(no_gradient, list(owner.shape), owner.dtype, owner.device, name)
            if (grad := owner.grad) is None:
                owner.grad = recorder.tensor(zeros)
            else:
                recorder.write(grad, builder.emit(aten.add.Tensor, recorder.value(grad), zeros))
        self._unreduced.add(id(owner))
        self._trained.add(id(owner))
        self._discarded.setdefault(id(owner), False)
