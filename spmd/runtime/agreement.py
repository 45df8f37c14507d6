"""What all ranks must have in common before they run a program, and the errors if they do not."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd._torch.dtensor import version
from spmd.capture.reads import TensorRead
from spmd.capture.scalars import Expr
from spmd.errors import RankError
from spmd.ir import Role
from spmd.ranks import Channel, name_ranks
from spmd.runtime.program import Program

_JOINED = (
    "In this mode the ranks act as one device, so only their batches may differ. Pass what "
    "differs as a batch tensor, or use spmd.DataParallel."
)


def digest(value: Any) -> int:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def _content(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return digest(flat.view(torch.uint8).numpy().tobytes()) if flat.numel() else 0


class Facts:
    """One program's side of the agreement."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._is_joined = len(program.joined) > 1
        sources = program.captured.graph.sources
        used = [(i, sources[i.name]) for i in program.inputs.values() if i.name in program.used]
        self._scalars: list[Expr] = [s for i, s in used if i.role is Role.SCALAR]  # type: ignore[misc]
        given = [
            (i, s) for i, s in used if i.role in (Role.TENSOR, Role.ARGUMENT) and self._is_joined
        ]
        self._tensors = [(s, i.name) for i, s in given if isinstance(s, TensorRead)]
        self._constants = [
            f"a tensor made from Python data, with checksum {_content(source):x}"
            for _, source in given
            if isinstance(source, Tensor)
        ]
        self._checksums: dict[TensorRead, tuple[Tensor, tuple[int, int], int]] = {}
        self._fixed: int | None = None

    def fingerprint(self, values: list[Any]) -> int:
        """Equal on all ranks only if `check_models` and `check_programs` would pass."""
        if self._fixed is None:
            self._fixed = digest([self._program.kinds, self._collectives(), self._literals()])
        return digest([self._fixed, self._settings(values), self._given(values, thorough=False)])

    def _collectives(self) -> list[str]:
        assert self._program.executable is not None
        return self._program.executable.signature.splitlines()

    def _literals(self) -> list[str]:
        return self._program.literals + self._constants if self._is_joined else []

    def _settings(self, values: list[Any]) -> list[str]:
        captured = self._program.captured
        return [f"{captured.leaves[e][0].path} = {values[e.index]}" for e in captured.shared]

    def _given(self, values: list[Any], thorough: bool) -> list[str]:
        if not self._is_joined:
            return []
        found = [f"the number {values[expr.index]}" for expr in self._scalars]
        for read, name in self._tensors:
            tensor = read.value
            if isinstance(tensor, DTensor):
                continue
            # What the step itself writes stays equal. Other changes are checked when they happen.
            is_ours = name in self._program.captured.graph.written or tensor.is_inference()
            state = tensor.data_ptr(), 0 if is_ours else version(tensor)
            held, seen, _ = self._checksums.get(read, (None, None, 0))
            if thorough or held is not tensor or seen != state:
                self._checksums[read] = tensor, state, _content(tensor)
            found.append(f"{read.path} with checksum {self._checksums[read][2]:x}")
        return found

    def check_models(self, channel: Channel, step: str) -> None:
        _compare(
            channel,
            step,
            [f"{name} of {dtype}{shape}" for name, shape, dtype in self._program.kinds],
            lambda ranks: f"{step} is given another model on {ranks} than",
            "Build the same model on every rank.",
        )

    def check_programs(self, channel: Channel, step: str, values: list[Any]) -> None:
        _compare(
            channel,
            step,
            self._collectives(),
            lambda ranks: f"{step} would communicate otherwise on {ranks} than",
            "Take the same branches, and train the same parameters, on every rank.",
        )
        _compare(
            channel,
            step,
            self._settings(values),
            lambda ranks: f"{step} would update with other settings on {ranks} than",
            "Step the scheduler, and load the optimizer's state, on every rank alike.",
        )
        _compare(
            channel,
            step,
            [*self._given(values, thorough=True), *self._literals()],
            lambda ranks: f"{step} computes with other values on {ranks} than",
            _JOINED,
        )


def _compare(
    channel: Channel, step: str, lines: list[str], headline: Callable[[str], str], fix: str
) -> None:
    """Raises on all ranks unless all have the same lines, blaming those outside the majority."""
    digests = [row[0] for row in channel.exchange(step, [digest(lines)])]
    usual = Counter(digests).most_common(1)[0][0]
    odd = [rank for rank, each in enumerate(digests) if each != usual]
    if not odd:
        return
    shown = (digests.index(usual), odd[0])
    gathered = channel.gather(step, lines if channel.rank in shown else None)
    pairs = itertools.zip_longest(*(gathered[rank] for rank in shown), fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    raise RankError(
        f"{headline(name_ranks(odd))} on rank {shown[0]}.\n"
        f"  rank {shown[0]}: {ours[:300]}\n  rank {shown[1]}: {theirs[:300]}\n  {fix}"
    )
