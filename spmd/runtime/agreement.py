"""Checks that the ranks' models, programs and inputs agree, and names the first difference.

The usual call compares one fingerprint. Only if those differ do the `check_` methods run.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from spmd import ir
from spmd._torch.dtensor import local
from spmd._torch.tensors import version, versions
from spmd.capture.python.reads import Read, TensorRead
from spmd.capture.python.scalars import Expr
from spmd.comm import channel, checksums, name_ranks, shard_counts
from spmd.errors import RankError
from spmd.ir import Role
from spmd.ir.nodes import packet
from spmd.ir.signature import digest
from spmd.ir.sizes import Symbolic
from spmd.partition.divergence import state_nodes, update_nodes
from spmd.runtime.compiler import Options, partition_step
from spmd.runtime.program import Program
from spmd.runtime.user_collectives import Messages
from spmd.state import is_distributed

aten = torch.ops.aten

_JOINED = (
    "In this mode the ranks act as one device, so only their batches may differ. Pass what "
    "differs as a batch tensor, or use spmd.DataParallel."
)
_GROUPED = (
    "The ranks of a tensor or pipeline group act as one device, so they must pass the same batch "
    "and values. Choose the batch by the mode's data_rank and data_size, not by the process's rank."
)
_SAME_OPS = (
    "These ranks act as one device. Take the same branches, and call train() or eval() alike, on "
    "all of them."
)
_UPDATE = (
    "This value goes into the update or has placements, so the ranks would drift apart. Make it "
    "the same on every rank, for example with dist.broadcast."
)
SAME_UPDATE = (
    "Ranks must agree on whether and how to update. Branch on a value that they share, such as "
    "the gradient norm that clip_grad_norm_ returns, and call backward() on every rank."
)


def xor(digests: Iterable[int]) -> int:
    return functools.reduce(operator.xor, digests, 0)


class _Inputs:
    """The numbers and tensors that a program is given, and that `peers` must have in common."""

    def __init__(self, peers: Sequence[int]) -> None:
        self.peers = peers
        self.numbers: list[Expr] = []
        self.constants: list[str] = []  # what is baked into the graph
        self.tensors: list[TensorRead] = []
        # Buffers and what the step writes. They are compared once something else has written them.
        self.kept: list[TensorRead] = []
        self.on_device: list[TensorRead] = []  # those that the last `lines` left out
        self._left: list[Any] = []

    def note_versions(self) -> None:
        self._left = [_version(read.value) for read in self.kept]

    def lines(self, values: list[Any], thorough: bool) -> list[str]:
        """Describes the values. Unless `thorough`, those on a GPU are left for `before_run`."""
        lines = [f"the number {values[expr.index]}" for expr in self.numbers]
        self.on_device = []
        kept = itertools.zip_longest(self.kept, () if thorough else self._left)
        changed = [read for read, left in kept if left is None or left != _version(read.value)]
        for read in (*self.tensors, *changed):
            tensor = read.value
            lines.append(f"{read.path} of {tensor.dtype}{list(tensor.shape)}")
            if isinstance(tensor, DTensor) and all(p.is_replicate() for p in tensor.placements):
                tensor = local(tensor)
            if is_distributed(tensor) or tensor.is_meta:  # ranks hold different parts
                continue
            if thorough or checksums.is_on_host(tensor):
                lines[-1] += f" with checksum {checksums.checksum(tensor):x}"
            elif tensor.numel():
                self.on_device.append(read)
        return lines


def _version(tensor: Tensor) -> tuple[int, int] | None:
    return None if tensor.is_inference() else (tensor.data_ptr(), version(tensor))


# Each parameter's version after the last call of any step that used it, by its id.
_versions: dict[int, int] = {}


class _Parameters:
    """Tells which parameters something other than a step has written to."""

    def __init__(self) -> None:
        self.reads: list[TensorRead] = []
        self.verified = {0}  # writes that left the ranks equal, as an outer optimizer's keep doing

    def note_versions(self) -> None:
        tensors = [read.value for read in self.reads]
        _versions.update(zip(map(id, tensors), versions(tensors), strict=True))

    def writes(self, moved: set[Read]) -> int:
        """A digest of how often each was written since then, or 0 if none was."""
        tensors = [read.value for read in self.reads]
        now = versions(tensors)
        before = list(map(_versions.get, map(id, tensors), now))
        if now == before and moved.isdisjoint(self.reads):
            return 0
        return digest(
            [(a - b, r in moved) for a, b, r in zip(now, before, self.reads, strict=True)]
        )


class Agreement:
    """What this rank's program must have in common with the other ranks'."""

    def __init__(self, program: Program) -> None:
        self._program = program
        control, captured = channel(), program.captured
        self._is_joined = len(program.joined) > 1
        self._shared = [expr.index for expr in captured.shared]
        self._groups = program.batch_groups
        group = next((each for each in self._groups if control.rank in each), [control.rank])
        self._is_one_device = len(program.joined) * len(group) == control.size
        self._of_all = _Inputs(range(control.size))
        self._of_group, self._batch = _Inputs(group), _Inputs(group)
        self._parameters = _Parameters()
        self._messages = Messages(captured)
        self._trained: list[str] = []
        self._ops: list[str] = []
        self._update: list[str] = []
        if control.size > 1:
            self._sort_inputs(captured.graph.gm.graph)
        # Unlike any other rank's, until `check_programs` has found what the ranks have in common.
        self._fixed = control.rank

    def _sort_inputs(self, graph: fx.Graph) -> None:
        """Picks the inputs to compare: all if ranks act as one device, else the update's."""
        program, update = self._program, update_nodes(graph)
        sources, written = program.captured.graph.sources, program.captured.graph.written
        for node, info in ir.inputs(graph).items():
            source: Any = sources[info.name]
            if info.role is Role.PARAMETER:
                state = "trained" if source.forms[0]["requires_grad"] else "frozen"
                state += ", and updated" if info.name in written else ""
                self._trained.append(f"{info.name} is {state}")
                if self._is_joined or self._groups:
                    self._parameters.reads.append(source)
            if not node.users or (info.role is Role.BUFFER and program.staged):
                continue
            is_written = info.role is Role.TENSOR and info.name in written
            is_kept = info.role is Role.BUFFER or is_written
            is_common = node in update or (self._is_one_device if is_kept else self._is_joined)
            is_common |= "placements" in node.meta  # the user has said that it is one tensor
            if not self._groups and (not is_common or info.role is Role.BATCH):
                continue
            inputs = self._of_all if is_common else self._of_group
            if info.role is Role.BATCH:
                self._batch.tensors.append(source)
            elif info.role is Role.SCALAR:
                inputs.numbers.append(source)
            elif isinstance(source, Tensor):
                checksum = checksums.checksum(source)
                inputs.constants.append(f"a tensor of Python data, with checksum {checksum:x}")
            elif info.role in (Role.BUFFER, Role.TENSOR, Role.ARGUMENT):
                (inputs.kept if is_kept else inputs.tensors).append(source)
        # Whole numbers in an update are sizes, which one rank may have traced as symbols.
        numbers = [number for number, _ in _literals(update) if isinstance(number, float)]
        self._of_all.constants += sorted({f"{number!r} in the update" for number in numbers})
        if not self._is_one_device:
            self._update = _maths(update)
        if self._is_joined or self._groups:
            inputs = self._of_all if self._is_joined else self._of_group
            literals = {f"{n!r} at {line}" for n, line in _literals(graph.nodes)}
            inputs.constants += sorted(_without_files(literals))
            inputs.constants += _without_files(program.captured.choices)
            self._ops = _ops(state_nodes(graph))

    def fingerprint(self, values: list[Any]) -> int:
        """Equal on all ranks only if `check_models` and `check_programs` would pass."""
        late = [each.read() for each in checksums.pending if each.peers != self._batch.peers]
        writes = self._parameters.writes(self._program.moved)
        if writes not in self._parameters.verified:
            return channel().rank
        settings = [*map(values.__getitem__, self._shared), shard_counts.loaded, writes]
        return digest([self._fixed, settings, self._of_all.lines(values, thorough=False), late])

    def group_fingerprint(self, values: list[Any]) -> int:
        """What the ranks that must pass one batch have in common."""
        if not self._groups:
            return 0
        late = [each.read() for each in checksums.pending if each.peers == self._batch.peers]
        lines = [each.lines(values, thorough=False) for each in (self._batch, self._of_group)]
        return digest([lines, self._baked, late])

    def balance(self, values: list[Any]) -> int:
        """The ranks' numbers cancel if the step's own collectives have sizes that fit together."""
        return xor(map(digest, self._messages(values)))

    def groups_agree(self, fingerprints: list[int]) -> bool:
        return all(len({fingerprints[rank] for rank in group}) == 1 for group in self._groups)

    def before_run(self) -> None:
        """Starts the checksums of GPU tensors, which the next call compares."""
        checksums.pending[:] = [
            checksums.PendingChecksum(read.path, local(read.value), inputs.peers)
            for inputs in (self._of_all, self._batch, self._of_group)
            for read in inputs.on_device
        ]

    def after_run(self) -> None:
        self._of_all.note_versions()
        self._of_group.note_versions()
        self._parameters.note_versions()

    @functools.cached_property
    def _baked(self) -> int:
        staged = self._program.staged
        return digest([self._of_group.constants, self._ops, staged and staged.messages])

    def check_models(self, step: str) -> None:
        """Raises on all ranks if their models, batches or stages differ. Before any state moves."""
        checksums.compare_pending(channel(), step)
        tensors = [f"{name} of {dtype}{shape}" for name, shape, dtype in self._program.kinds]
        _compare(step, tensors, "is given another model", "Build the same model on every rank.")
        if self._groups:
            batch = self._batch.lines([], thorough=True)
            _compare(step, batch, "is given another batch", _GROUPED, self._groups)
        if self._program.staged is not None:
            self._agree_on_stages(step)

    def _homes(self) -> dict[str, Any]:
        staged = self._program.staged
        return {name: home[:2] for name, home in staged.homes.items()} if staged else {}

    def _agree_on_stages(self, step: str) -> None:
        """Pipelines with batches of different shapes may find different cuts. Rank 0's counts."""
        control = channel()
        digests = [
            row[0] for row in control.exchange(step, [digest(sorted(self._homes().items()))])
        ]
        if len(set(digests)) == 1:
            return
        held = control.gather(step, self._homes() if control.rank == 0 else None)[0]
        if digests[control.rank] != digests[0] and self._program.executable is None:
            captured, mode = self._program.captured, self._program.mode
            self._program.place(partition_step(captured, mode, Options(), held))  # already fused
        homes = [f"{name} on stage {home[0]}" for name, home in sorted(self._homes().items())]
        fix = "Take the same branches, and give the same `split_spec`, on every rank."
        _compare(step, homes, "is cut otherwise", fix)

    def _check_replicas(self, step: str) -> None:
        """Compares unsharded state, after a new kind of write, or a load on only some ranks."""
        writes, verified = self._parameters.writes(self._program.moved), self._parameters.verified
        rows = channel().exchange(step, [shard_counts.loaded, writes, writes not in verified])
        if rows.count(rows[0]) < len(rows) or rows[0][2]:
            replicas, slots = _Inputs(()), self._program.state.slots.values()
            roles = Role.PARAMETER, Role.OPTIMIZER
            replicas.tensors = [slot.read for slot in slots if slot.info.role in roles]
            fix = "Call load_state_dict on every rank, and write the same values on each."
            _compare(step, replicas.lines([], thorough=True), "is given other state", fix)
            shard_counts.loaded = max(row[0] for row in rows)
            verified.add(writes)

    def check_programs(self, step: str, values: list[Any]) -> None:
        """Raises on all ranks unless their programs fit together, and are given what they must."""
        self._check_replicas(step)
        program, staged, captured = self._program, self._program.staged, self._program.captured
        if self._is_joined or self._groups:
            groups: Any = () if self._is_joined else self._groups
            choices = _without_files(captured.choices)
            _compare(step, choices, "takes another branch", _SAME_OPS, groups)
        if staged is not None:
            fix = "Take the same branches, and give the mode the same arguments, on every rank."
            what, pipelines = (
                "would pass other values between stages",
                zip(*staged.peers, strict=True),
            )
            _compare(step, staged.messages, what, fix, list(pipelines))

        lines = program.signature + program.module_buffers.signature
        fix = "Take the same branches, and train the same parameters, on every rank."
        fix += f" {SAME_UPDATE}" if captured.path.checks or captured.choices else ""
        peers = staged.peers if staged else ()
        collectives = _compare(step, lines, "would communicate otherwise", fix, peers)
        if xor(row[0] for row in channel().exchange(step, [self.balance(values)])):
            self._messages.check(step, values)
        paths = [captured.leaves[expr][0].path for expr in captured.shared]
        baked = self._of_all.constants, self._ops if self._is_one_device else self._update
        self._fixed = digest([program.kinds, self._trained, collectives, baked, paths])

        fix = "Freeze the same parameters, and give the optimizer the same ones, on every rank."
        _compare(step, self._trained, "trains other parameters", fix)

        lines = [f"{path} = {values[i]}" for path, i in zip(paths, self._shared, strict=True)]
        fix = "Step the scheduler, and load the optimizer's state, on every rank alike."
        _compare(step, lines, "would update with other settings", fix)

        everywhere = _JOINED if self._is_joined else _GROUPED if self._is_one_device else _UPDATE
        scopes = (self._of_all, everywhere, ()), (self._of_group, _GROUPED, self._groups)
        for inputs, fix, groups in scopes:
            lines = inputs.lines(values, thorough=True) + inputs.constants
            _compare(step, lines, "computes with other values", fix, groups)
        if self._is_one_device or self._groups:
            groups = () if self._is_one_device else self._groups
            _compare(step, self._ops, "computes otherwise", _SAME_OPS, groups)
        if not self._is_one_device:
            _compare(step, self._update, "would update otherwise", SAME_UPDATE)


_TAKES_NUMBERS = {aten.full.default, aten.slice.Tensor, aten.select.int}


def _literals(nodes: Iterable[fx.Node]) -> Iterator[tuple[float, str]]:
    """The Python numbers that were baked into the nodes' maths, each with its line."""
    for node in nodes:
        is_maths = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if is_maths or node.target in _TAKES_NUMBERS:
            numbers = [a for a in (*node.args, *node.kwargs.values()) if isinstance(a, int | float)]
            yield from ((number, node.meta["origin"].source) for number in numbers)


def _without_files(lines: Iterable[str]) -> list[str]:
    """A launcher may give the script another name on each rank."""
    return [re.sub(r" at .*?:(\d+ in )", r" at line \1", line, count=1) for line in lines]


def _ops(nodes: Iterable[fx.Node]) -> list[str]:
    """Which ops each module runs. Copies and views depend on which sizes were traced as symbols."""
    found = {
        (node.meta["origin"].module, node.meta["origin"].phase, node.target)
        for node in nodes
        if not getattr(node.target, "is_view", True)
        and node.target is not aten.clone.default
        and not isinstance(node.meta.get("val"), Symbolic)
    }
    return sorted(f"{module or 'the step'} runs {op} ({phase})" for module, phase, op in found)


def _maths(nodes: Iterable[fx.Node]) -> list[str]:
    """Counts the elementwise ops. Unlike copies and views, they do not depend on the batch."""
    found = Counter(
        packet(node)
        for node in nodes
        if torch.Tag.pointwise in getattr(node.target, "tags", ())
        and node.target is not aten.clone.default
    )
    return sorted(f"{op}, {count} times in the update" for op, count in found.items())


def _compare(
    step: str, lines: list[str], problem: str, fix: str, groups: Sequence[Sequence[int]] = ()
) -> list[int]:
    """Raises on all ranks unless all have the same lines, blaming those outside the majority.

    With `groups`, only the ranks of each must agree. Returns each rank's digest.
    """
    control = channel()
    digests = [row[0] for row in control.exchange(step, [digest(lines)])]
    for group in groups or [range(control.size)]:
        usual = Counter(digests[rank] for rank in group).most_common(1)[0][0]
        if odd := [rank for rank in group if digests[rank] != usual]:
            break
    else:
        return digests
    shown = (next(rank for rank in group if digests[rank] == usual), odd[0])
    gathered = control.gather(step, lines if control.rank in shown else None)
    pairs = itertools.zip_longest(*(gathered[rank] for rank in shown), fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    raise RankError(
        f"{step} {problem} on {name_ranks(odd)} than on rank {shown[0]}.\n"
        f"  rank {shown[0]}: {ours[:300]}\n  rank {shown[1]}: {theirs[:300]}\n  {fix}"
    )
