"""The messages that follow the loop: those of clipping, of results, and of what else is left."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from spmd.pipelining.messages import Link, Sizes, Spec
from spmd.ranks import channel

ACTIVITY = "The pipeline"
_FLAG = Spec((), torch.bool, torch.device("cpu"))  # leads a message: whether its sender has failed


class _SenderFailed(Exception):
    pass


@dataclass
class Transfers:
    """One rank's, in order."""

    link: Link
    is_guarded: bool  # a rank that waits in another mode's collective is out of reach
    sizes: Sizes = field(default_factory=dict)
    members: list[Transfer] = field(default_factory=list)
    done: int = 0

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Raises an exception on all ranks. Each of them stops at its next message."""
        self.done = 0
        if not self.is_guarded:
            yield
            return
        with channel().together(ACTIVITY):
            try:
                yield
            except Exception as error:
                if not getattr(error, "_spmd_on_all_ranks", False):
                    for transfer in self.members[self.done :]:
                        transfer.abandon()
                if not isinstance(error, _SenderFailed):  # otherwise the sender's is raised
                    raise


class Transfer:
    """Both ranks wait for the message, so its memory is free to be reused."""

    def __init__(
        self, among: Transfers, specs: list[Spec], rank: int, tag: int, sends: bool
    ) -> None:
        self._among, self._specs, self._sends = among, specs, sends
        self._route = rank, tag
        among.members.append(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Transfer:
        return self

    def send(self, *values: Tensor, failed: bool = False) -> None:
        self._among.done += 1
        self._among.link.send([torch.tensor(failed, device="cpu"), *values], *self._route).wait()

    def receive(self) -> list[Tensor]:
        among, specs = self._among, [_FLAG, *self._specs]
        among.done += 1
        failed, *values = among.link.receive(
            specs, among.link.listen(specs, among.sizes, *self._route)
        )
        if failed:
            raise _SenderFailed
        return values

    def abandon(self) -> None:
        if self._sends:
            self.send(*(spec.empty(self._among.sizes) for spec in self._specs), failed=True)
        else:
            with contextlib.suppress(_SenderFailed):
                self.receive()
