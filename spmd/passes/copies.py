"""Copies between tensors that stay where they are, with as little overhead for each as can be."""

from __future__ import annotations

import ctypes

from torch import Tensor

from spmd._torch.memory import copy_all


def _is_plain(destination: Tensor, source: Tensor) -> bool:
    alike = (destination.dtype, destination.shape) == (source.dtype, source.shape)
    return alike and all(each.is_cpu and each.is_contiguous() for each in (destination, source))


class Copies:
    """Calling it copies each source to its destination. The caller keeps their memory alive.

    On a CPU, `copy_` takes as long to set out as to move 20 KB, so there it moves the bytes itself.
    """

    def __init__(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        self._moves: list[tuple[int, int, int]] = []
        self._others: tuple[list[Tensor], list[Tensor]] = [], []
        for to, source in zip(destinations, sources, strict=True):
            if not _is_plain(to, source):
                self._others[0].append(to)
                self._others[1].append(source)
            elif to.nbytes:
                self._moves.append((to.data_ptr(), source.data_ptr(), to.nbytes))

    def __call__(self) -> None:
        copy_all(*self._others)
        for move in self._moves:
            ctypes.memmove(*move)
