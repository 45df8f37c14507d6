"""What all ranks must have in common before they run a program, and the errors if they do not."""

from __future__ import annotations

import functools
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd._torch.dtensor import version
from spmd.capture.reads import TensorRead
from spmd.capture.scalars import Expr
from spmd.errors import RankError
from spmd.ir import Role
from spmd.passes.signature import signature
from spmd.ranks import Channel, channel, name_ranks
from spmd.runtime.program import Program

_JOINED = (
    "In this mode the ranks act as one device, so only their batches may differ. Pass what "
    "differs as a batch tensor, or use spmd.DataParallel."
)
_GROUPED = (
    "The ranks of a tensor or pipeline group act as one device, so they must pass the same batch "
    "and values. Choose the batch by the mode's data_rank and data_size, not by the process's rank."
)
# A group's batches are compared by value in a program's first calls, and always where it is cheap.
_CHECKED_CALLS = 4
_CHEAP_BYTES = 256 * 1024


def digest(value: Any) -> int:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def _content(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0


class Facts:
    """One program's side of the agreement."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._is_joined = len(program.joined) > 1
        sources = program.captured.graph.sources
        used = [(i, sources[i.name]) for i in program.inputs if i.name in program.used]
        self._scalars: list[Expr] = [s for i, s in used if i.role is Role.SCALAR]  # type: ignore[misc]
        self._shared = [expr.index for expr in program.captured.shared]
        self._groups = program.batch_groups
        self._batches: list[Any] = [s for i, s in used if i.role is Role.BATCH]
        acts_as_one = self._is_joined or bool(self._groups)
        given = [(i, s) for i, s in used if i.role in (Role.TENSOR, Role.ARGUMENT) and acts_as_one]
        self._tensors = [(s, i.name) for i, s in given if isinstance(s, TensorRead)]
        self._constants = [
            f"a tensor made from Python data, with checksum {_content(source):x}"
            for _, source in given
            if isinstance(source, Tensor)
        ]
        self._checksums: dict[TensorRead, tuple[Tensor, tuple[int, int], int]] = {}
        # Unlike any other rank's, until `check_programs` has found what the ranks have in common.
        self._fixed = channel().rank

    def fingerprint(self, values: list[Any]) -> int:
        """Equal on all ranks only if `check_models` and `check_programs` would pass."""
        given = self._given(values, thorough=False) if self._is_joined else []
        return digest([self._fixed, [*map(values.__getitem__, self._shared)], given])

    def group_fingerprint(self, values: list[Any]) -> int:
        """What the ranks that must pass one batch have in common."""
        if not self._groups:
            return 0
        batch = self._batch(thorough=self._program.calls < _CHECKED_CALLS)
        return digest([batch, self._given(values, thorough=False), self._baked])

    def groups_agree(self, fingerprints: list[int]) -> bool:
        return all(len({fingerprints[rank] for rank in group}) == 1 for group in self._groups)

    @functools.cached_property
    def _baked(self) -> int:
        staged = self._program.staged
        return digest([self._program.literals, self._constants, staged and staged.messages])

    def _batch(self, thorough: bool) -> list[str]:
        lines = []
        for read in self._batches:
            tensor = read.value
            line = f"{read.path} of {tensor.dtype}{list(tensor.shape)}"
            is_checked = thorough or (tensor.is_cpu and tensor.nbytes <= _CHEAP_BYTES)
            if is_checked and not isinstance(tensor, DTensor):  # whose ranks hold different parts
                line += f" with checksum {_content(tensor):x}"
            lines.append(line)
        return lines

    def _collectives(self) -> list[str]:
        assert self._program.executable is not None
        staged = self._program.staged
        pieces = staged.loop.microbatches[0][1].pieces.values() if staged else ()
        signatures = [self._program.executable.signature, *(signature(p.gm.graph) for p in pieces)]
        return [line for each in signatures for line in each.splitlines()]

    def _literals(self) -> list[str]:
        return self._program.literals + self._constants if self._is_joined else []

    def _settings(self, values: list[Any]) -> list[str]:
        captured = self._program.captured
        return [f"{captured.leaves[e][0].path} = {values[e.index]}" for e in captured.shared]

    def _given(self, values: list[Any], thorough: bool) -> list[str]:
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
        if self._groups:
            _compare(
                channel,
                step,
                self._batch(thorough=True),
                lambda ranks: f"{step} is given another batch on {ranks} than",
                _GROUPED,
                self._groups,
            )
        if self._program.staged is not None:
            self._agree_on_stages(channel, step)

    def _homes(self) -> dict[str, Any]:
        staged = self._program.staged
        return {name: home[:2] for name, home in staged.homes.items()} if staged else {}

    def _agree_on_stages(self, channel: Channel, step: str) -> None:
        """Pipelines with batches of different shapes may find different cuts. Rank 0's counts."""
        digests = [
            row[0] for row in channel.exchange(step, [digest(sorted(self._homes().items()))])
        ]
        if len(set(digests)) == 1:
            return
        held = channel.gather(step, self._homes() if channel.rank == 0 else None)[0]
        if digests[channel.rank] != digests[0] and self._program.executable is None:
            self._program.partition(held)
        _compare(
            channel,
            step,
            [f"{name} on stage {home[0]}" for name, home in sorted(self._homes().items())],
            lambda ranks: f"{step} is cut otherwise on {ranks} than",
            "Take the same branches, and give the same `split_spec`, on every rank.",
        )

    def check_programs(self, channel: Channel, step: str, values: list[Any]) -> None:
        staged = self._program.staged
        if staged is not None:
            _compare(
                channel,
                step,
                staged.messages,
                lambda ranks: f"{step} would pass other values between stages on {ranks} than",
                "Take the same branches, and give the mode the same arguments, on every rank.",
                list(zip(*staged.peers, strict=True)),
            )
        collectives = _compare(
            channel,
            step,
            self._collectives(),
            lambda ranks: f"{step} would communicate otherwise on {ranks} than",
            "Take the same branches, and train the same parameters, on every rank.",
            staged.peers if staged else (),
        )
        captured = self._program.captured
        settings = [captured.leaves[expr][0].path for expr in captured.shared]
        self._fixed = digest([self._program.kinds, collectives, self._literals(), settings])
        _compare(
            channel,
            step,
            self._settings(values),
            lambda ranks: f"{step} would update with other settings on {ranks} than",
            "Step the scheduler, and load the optimizer's state, on every rank alike.",
        )
        given = [*self._given(values, thorough=True), *self._program.literals, *self._constants]
        _compare(
            channel,
            step,
            given if self._is_joined or self._groups else [],
            lambda ranks: f"{step} computes with other values on {ranks} than",
            _JOINED if self._is_joined else _GROUPED,
            () if self._is_joined else self._groups,
        )


def _compare(
    channel: Channel,
    step: str,
    lines: list[str],
    headline: Callable[[str], str],
    fix: str,
    groups: Sequence[Sequence[int]] = (),
) -> list[int]:
    """Raises on all ranks unless all have the same lines, blaming those outside the majority.

    With `groups`, only the ranks of each must agree. Returns each rank's digest.
    """
    digests = [row[0] for row in channel.exchange(step, [digest(lines)])]
    for group in groups or [range(channel.size)]:
        usual = Counter(digests[rank] for rank in group).most_common(1)[0][0]
        if odd := [rank for rank in group if digests[rank] != usual]:
            break
    else:
        return digests
    shown = (next(rank for rank in group if digests[rank] == usual), odd[0])
    gathered = channel.gather(step, lines if channel.rank in shown else None)
    pairs = itertools.zip_longest(*(gathered[rank] for rank in shown), fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    raise RankError(
        f"{headline(name_ranks(odd))} on rank {shown[0]}.\n"
        f"  rank {shown[0]}: {ours[:300]}\n  rank {shown[1]}: {theirs[:300]}\n  {fix}"
    )
