"""`spmd.save`: each rank writes its share of the state, and rank 0 commits."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections import ChainMap, Counter
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spmd._torch.ddp import ignored_buffers
from spmd.checkpoint import files, folder, values
from spmd.checkpoint.background import finish_last, in_background
from spmd.checkpoint.objects import (
    StrPath,
    checked_arguments,
    object_kind,
    parameter_names,
    random_state,
    state_of,
)
from spmd.checkpoint.replicas import LiveTensor, source_ranks
from spmd.comm import Channel, signals
from spmd.comm.deferred import arrive
from spmd.state import current, is_distributed, local, sources
from spmd.state.layout import boxes, layout_of

_ACTIVITY = "spmd.save"
_RUN_BYTES = 64 << 20  # replicas take turns of this size, so that a small load opens few files


class _Snapshot:
    """The objects as JSON, and the tensors that it refers to."""

    def __init__(self, control: Channel, objects: Mapping[str, Any]) -> None:
        self._control = control
        self._shared: dict[str, LiveTensor] = {}  # one value for the whole job
        self._own: dict[str, Tensor] = {}  # this rank's alone
        self._keys: dict[int, str] = {}
        self.writers: set[int] = set()  # the ranks that write what this one holds
        self._slots = sources.slots(
            each for each in objects.values() if object_kind(each) == "module"
        )
        self._names = parameter_names(objects)
        described = {name: self._describe(name, objects[name]) for name in sorted(objects)}
        self.contents = {"objects": described, "random": self._per_rank("random", random_state())}

    def _key(self, path: str, tensor: Tensor, taken: Mapping[str, Any]) -> str:
        layout = layout_of(tensor)
        if tensor.dtype not in files.DTYPE_NAMES or tensor.layout != torch.strided:
            raise TypeError(f"{path} is {tensor.layout} {tensor.dtype}, which safetensors lacks.")
        if layout and any(each.is_partial() for each in layout.placements):
            raise ValueError(f"{path} is a Partial DTensor: redistribute it before saving.")
        while path in taken:
            path += "'"
        return path

    def _share(self, path: str, tensor: Tensor) -> str:
        """Registers a tensor that is saved once for the whole job. Returns its key."""
        tensor = current(tensor)
        if id(tensor) not in self._keys:
            key = self._keys[id(tensor)] = self._key(path, tensor, self._shared)
            self._shared[key] = LiveTensor.of(tensor, self._slots)
        return self._keys[id(tensor)]

    def _per_rank(self, name: str, value: Any) -> list[Any]:
        """One state if all ranks agree, else one for each."""
        own: dict[str, Tensor] = {}
        digest = hashlib.sha256()

        def store(path: str, tensor: Tensor) -> str:
            if is_distributed(current(tensor)) or tensor.is_meta:
                return self._share(path, tensor)
            path = f"rank {self._control.rank}/{path}"
            own[key := self._key(path, tensor, ChainMap(own, self._own))] = tensor
            return key

        def absorb(path: str, tensor: Tensor) -> str:
            if not (is_distributed(current(tensor)) or tensor.is_meta):
                digest.update(files.raw(tensor).data)
            return f"{tensor.dtype}{list(tensor.shape)}"

        state = values.encode(value, name, store)
        if self._control.size > 1:
            digest.update(json.dumps(values.encode(value, name, absorb)).encode())
        same = len(set(self._control.gather(_ACTIVITY, digest.hexdigest()))) == 1
        if same and self._control.rank:
            state, own = None, {}
        self._own |= own
        return self._control.gather(_ACTIVITY, state)[: 1 if same else None]

    def _rank_buffers(self, name: str, module: nn.Module) -> dict[str, Any]:
        """The buffers that a step leaves to each rank, such as a meter's, if they differ."""
        is_model = next(module.parameters(), None) is not None
        ignored = set(ignored_buffers(module))
        buffers = {
            key: each
            for key, each in module.named_buffers()
            if (key in ignored or not is_model) and id(current(each)) in self._keys
            if not (each.is_meta or is_distributed(each))
        }
        before = dict(self._own)
        states = self._per_rank(name, buffers)
        if len(states) > 1:
            return {"ranks": states}
        self._own = before
        return {}

    def _optimizer(self, name: str, optimizer: Optimizer) -> dict[str, Any]:
        packed = optimizer.state_dict()
        state = dict(packed["state"])
        groups: list[dict[str, Any]] = []
        for group, live in zip(packed["param_groups"], optimizer.param_groups, strict=True):
            members = []
            for index, parameter in zip(group["params"], map(current, live["params"]), strict=True):
                known = self._names.get(id(parameter))
                path = f"{name}.state.{known or index}"
                own = values.encode(state.pop(index, None), path, self._share)
                shape, dtype = list(parameter.shape), str(parameter.dtype)
                members.append({"name": known, "shape": shape, "dtype": dtype, "state": own})
            options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            options = values.encode(options, f"{name}.group.{len(groups)}", self._share)
            groups.append({"options": options, "parameters": members})
        rest = {**packed, "state": state, "param_groups": []}
        return {"groups": groups, "rest": values.encode(rest, name, self._share)}

    def _describe(self, name: str, value: Any) -> dict[str, Any]:
        kind = object_kind(value)
        head = {"kind": kind, "class": type(value).__name__}
        if isinstance(value, nn.Module):
            items = value.state_dict(keep_vars=True).items()
            state = {key: values.encode(each, f"{name}.{key}", self._share) for key, each in items}
            return head | {"state": state} | self._rank_buffers(name, value)
        if isinstance(value, Optimizer):
            return head | self._optimizer(name, value)
        if kind == "parameter":
            return head | {"state": {"tensor": self._share(name, value)}}
        state = state_of(value) if kind == "stateful" else value
        return head | {"ranks": self._per_rank(name, state)}

    def share(self) -> dict[str, Tensor]:
        """The chunks that this rank writes. Completes `contents`."""
        control, chunks = self._control, {}
        turns: dict[tuple[int, ...], Counter[int]] = {}  # the bytes that each of a group writes
        for key, ranks in source_ranks(control, _ACTIVITY, self._shared).items():
            tensor, source = held = self._shared[key]
            if control.rank not in ranks:
                continue
            copies = tuple(sorted(set(ranks).intersection(held.replicas(control.size))))
            written = turns.setdefault(copies, Counter())
            _, writer = min((written[rank] // _RUN_BYTES, rank) for rank in copies)
            written[writer] += local(tensor).numel() * tensor.element_size()
            self.writers.add(writer)
            if writer == control.rank:
                layout = layout_of(tensor)
                piece = sources.read(source, tensor.dtype, layout, "cpu") if source else tensor
                for there, here in boxes(tensor.shape, layout):
                    chunks[folder.chunk_name(key, there)] = local(piece).detach()[here]
        for key, tensor in self._own.items():
            for there, _ in boxes(tensor.shape, None):
                chunks[folder.chunk_name(key, there)] = tensor.detach()

        def kinds(tensors: dict[str, Tensor]) -> dict[str, Any]:
            return {key: [files.DTYPE_NAMES[t.dtype], list(t.shape)] for key, t in tensors.items()}

        table = kinds({key: held.tensor for key, held in self._shared.items()})
        for each in control.gather(_ACTIVITY, kinds(self._own)):
            table |= each
        self.contents["tensors"] = table
        return chunks


def _write(
    control: Channel, path: Path, chunks: dict[str, Tensor], contents: Any, writers: set[int]
) -> None:
    made = None
    try:
        with control.together(_ACTIVITY), folder.other_jobs_explained(path):
            made = folder.begin(path) if control.rank == 0 else None
            data = Path(control.gather(_ACTIVITY, made and str(made))[0])
            # Some network file systems are slow to show a folder that another machine made.
            with contextlib.suppress(FileExistsError):
                data.mkdir(parents=True)
            metadata = {folder.COPIES: json.dumps(sorted(writers - {control.rank}))}
            crc = files.write(folder.rank_file(data, control.rank), chunks, metadata)
            headers = [row[0] for row in control.exchange(_ACTIVITY, [crc])]
            if control.rank == 0:
                folder.commit(path, data, contents | {"headers": headers})
    except Exception:
        if made:
            folder.abandon(path, made)
        raise
    finally:
        chunks.clear()


@signals.held
def save(
    path: StrPath,
    objects: Mapping[str, Any],
    *,
    background: bool = False,
    timeout: float | None = None,
) -> Future[None] | None:
    """Saves the objects, and each rank's random state, in the folder `path`. Call it on every rank.

    `objects` maps names to modules, optimizers, anything else with `state_dict`, and plain values.
    A checkpoint already at `path` is replaced in one step, once the new one is whole.

    With `background`, the state is copied and a future is returned while a thread writes it. The
    next `save` or `load`, and the end of the program, wait for it.

    `timeout` is how many seconds to wait for the other ranks to call. By default rank 0 waits 60,
    and the others as long as the process group does.
    """
    control = arrive(_ACTIVITY, timeout)
    with control.together(_ACTIVITY):
        finish_last()
        target = checked_arguments(control, _ACTIVITY, path, objects)
        snapshot = _Snapshot(control, objects)
        chunks, contents, writers = snapshot.share(), snapshot.contents, snapshot.writers
        if background:
            chunks = {name: chunk.to("cpu", copy=True) for name, chunk in chunks.items()}
    if background:
        return in_background(control, lambda own: _write(own, target, chunks, contents, writers))
    _write(control, target, chunks, contents, writers)
    return None
