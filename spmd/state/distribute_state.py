"""Shards, broadcasts or initialises the user's tensors into the layout that a program expects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from spmd._torch.dtensor import local
from spmd._torch.modules import put_tensor
from spmd.comm import channel, lost_ranks_explained, name_ranks
from spmd.comm.checksums import bytes_of
from spmd.errors import RankError, SpmdError
from spmd.ir.signature import digest
from spmd.state import aliases, forward_hooks, remote_tensor, sources
from spmd.state.layout import TensorLayout, layout_of
from spmd.state.meta_init import buckets, initial_values
from spmd.state.parameter_swap import current, redirect, swap
from spmd.state.parts import home_of
from spmd.state.tensors import is_laid_out, laid_out

_BUCKET_BYTES = 16 << 20
_SYNCED = "_spmd_synced"
_ACTIVITY = "taking rank 0's weights"


def needs_sync(tensor: Tensor) -> bool:
    """Whether the tensor has yet to take rank 0's values."""
    return tensor.__dict__.get(_SYNCED) != _mark(tensor) and home_of(tensor) is None


def mark_synced(tensor: Tensor) -> None:
    tensor.__dict__[_SYNCED] = _mark(tensor)


def _mark(tensor: Tensor) -> tuple[int, ...]:
    """Identifies a synced tensor. A copy or a resized one does not match, and so syncs again."""
    return id(tensor), *tensor.shape


def replace(
    old: Tensor, value: Tensor, held: list[sources.ModuleSlot], others: Sequence[aliases.Alias] = ()
) -> Tensor:
    """Puts `value` in the place of `old` and its aliases. Returns the object that now holds it."""
    sources.unbind(old, held)
    synced = not needs_sync(old)
    new = swap(old, value)
    if synced:
        mark_synced(new)
    for module, name in held:
        put_tensor(module, name, new)
    for alias, remake in others:
        with torch.enable_grad():
            (swap if isinstance(alias, nn.Parameter) else redirect)(alias, remake(new))
    return new


def _agree(tensors: list[Tensor]) -> list[bool]:
    """Raises unless all ranks have the same shapes. Returns which of rank 0's are not meta."""
    kinds = [(list(each.shape), each.dtype, _layout_name(each)) for each in tensors]
    real = "".join("0" if each.is_meta else "1" for each in tensors)
    rows = channel().gather(_ACTIVITY, [digest(kinds), real])
    if odd := [rank for rank, row in enumerate(rows) if row[0] != rows[0][0]]:
        raise RankError(
            f"The tensors on {name_ranks(odd)} differ from rank 0's in number, shape or dtype.\n"
            "  Build the same model and optimizer on every rank."
        )
    if odd := [r for r, row in enumerate(rows) if int(row[1], 2) & ~int(rows[0][1], 2)]:
        raise RankError(
            f"All ranks take rank 0's weights, but those are on the meta device, and those of "
            f"{name_ranks(odd)} are not.\n  Load the weights on rank 0."
        )
    return [flag == "1" for flag in rows[0][1]]


def _layout_name(tensor: Tensor) -> str:
    layout = layout_of(tensor)
    return repr(layout and layout.placements)


def _copies(tensor: Tensor, mesh: Any) -> list[dist.ProcessGroup]:
    """The groups whose ranks hold copies of the same values."""
    layout = layout_of(tensor)
    mesh = layout.mesh if layout else mesh
    dims = [d for d in range(mesh.ndim) if not layout or layout.placements[d].is_replicate()]
    return [mesh.get_group(d) for d in dims if mesh.size(d) > 1]


def _broadcast(pieces: list[Tensor], group: dist.ProcessGroup, device: torch.device) -> None:
    pieces = [piece for piece in pieces if piece.numel()]
    if not pieces:
        return
    raw = [bytes_of(piece.to(device)) for piece in pieces]
    flat = torch.cat(raw) if len(raw) > 1 else raw[0]
    dist.broadcast(flat, group=group, group_src=0)
    if group.rank() == 0 or flat.data_ptr() == pieces[0].data_ptr():
        return
    for piece, part in zip(pieces, flat.split([piece.nbytes for piece in pieces]), strict=True):
        distinct = tuple(slice(None if stride else 1) for stride in piece.stride())  # `expand`
        piece[distinct] = part.clone().view(piece.dtype).view(piece.shape)[distinct]


def _initialised(
    modules: dict[str, nn.Module],
    tensors: list[Tensor],
    keep: Callable[[Tensor, Tensor], Tensor],
) -> dict[int, Tensor]:
    """Initial values, passed through `keep`, for meta tensors that no file will fill."""
    values: dict[int, Tensor] = {}
    control, activity = channel(), "initialising a meta model"
    with control.together(activity):
        for name, model in modules.items():
            held = sources.slots([model])
            wanted = {id(each) for each in tensors if id(each) in held} - values.keys()
            if not wanted:
                continue
            if any(sources.source_of(each, held[id(each)]) for each in model.parameters()):
                named = (*model.named_parameters(name), *model.named_buffers(name))
                raise SpmdError(
                    f"{next(key for key, each in named if id(each) in wanted)} was added on the "
                    "meta device after the model's weights were loaded, so it has no value.\n"
                    "  Create it on a real device."
                )
            seed = control.exchange(activity, [int(torch.randint(2**31, (), device="cpu"))])[0][0]
            values |= initial_values(model, wanted, seed, keep)
        if stray := [list(each.shape) for each in tensors if id(each) not in values]:
            raise SpmdError(
                f"The step reads a meta tensor of shape {stray[0]} that is no parameter or buffer, "
                "so nothing gives it a value.\n  Create it on a real device. An optimizer that "
                "makes its state when it is built (Adagrad) needs real parameters."
            )
    return values


def distribute(
    modules: dict[str, nn.Module],
    tensors: Sequence[Tensor],
    placements: Sequence[Sequence[Placement] | None],
    mesh: DeviceMesh | None,
    device: torch.device,
    sync: Sequence[bool],
    transfers: Sequence[remote_tensor.Transfer] | None = None,
) -> list[Tensor]:
    """Brings each tensor to its placements (None: plain), and returns the tensors to use.

    Those marked in `sync` take rank 0's values first, and meta tensors get their values. A tensor
    that has to be replaced is replaced in `modules` and as a `.grad`; other holders are the
    caller's. `transfers` says which belong to a stage of a pipeline. Collective, unless nothing is
    synced, initialised, resharded or moved.
    """
    tensors = [current(each) for each in tensors]
    layouts = {
        id(tensor): None if wanted is None or mesh is None else TensorLayout(mesh, tuple(wanted))
        for tensor, wanted in zip(tensors, placements, strict=True)
    }
    transfers = transfers or [remote_tensor.Transfer()] * len(tensors)
    transfer = dict(zip(map(id, tensors), transfers, strict=True))
    held = sources.slots(modules.values())
    gradients = [(each, each.grad) for each in tensors if each.is_leaf and each.grad is not None]
    synced = list({id(t): t for t, flag in zip(tensors, sync, strict=True) if flag}.values())
    sent = []
    if synced and mesh is not None and mesh.size() > 1:
        sent = [each for each, real in zip(synced, _agree(synced), strict=True) if real]
    done: dict[int, Tensor] = {}

    places = {key: (layout, transfer[key].home) for key, layout in layouts.items()}
    changing = [t for t in tensors if t.is_meta or not is_laid_out(t, *places[id(t)])]
    others = aliases.find(changing, tensors)

    def keep(tensor: Tensor, value: Tensor) -> Tensor:
        return laid_out(value.to(device), *places[id(tensor)])

    def settle(tensor: Tensor, value: Tensor) -> None:
        key, value = id(tensor), laid_out(value, *places[id(tensor)])
        if value is not tensor:
            value = replace(tensor, value, held.get(key, []), others.pop(key, ()))
        done[key] = value

    with torch.inference_mode(False), torch.no_grad(), lost_ranks_explained():
        receiving = {id(each) for each in sent}
        waiting = [each for each in tensors if each.is_meta and id(each) not in receiving]
        waiting = [each for each in waiting if not transfer[id(each)].owners]
        bound = {id(each): sources.source_of(each, held.get(id(each), [])) for each in waiting}
        unbound = [each for each in waiting if not bound[id(each)]]
        fresh = _initialised(modules, unbound, keep) if unbound else {}

        for bucket in buckets(sent, _BUCKET_BYTES, lambda tensor: _copies(tensor, mesh)):
            values = [torch.empty_like(t, device=device) if t.is_meta else t for t in bucket]
            for group in _copies(bucket[0], mesh):
                _broadcast([local(value).detach() for value in values], group, device)
            for tensor, value in zip(bucket, values, strict=True):
                settle(tensor, value)
        for tensor in tensors:
            if id(tensor) in done:
                continue
            if transfer[id(tensor)].is_needed:
                settle(tensor, remote_tensor.fetch(tensor, transfer[id(tensor)].owners, device))
            elif transfer[id(tensor)].here and (source := bound.get(id(tensor))):
                settle(tensor, sources.read(source, tensor.dtype, layouts[id(tensor)], device))
            else:
                settle(tensor, fresh.pop(id(tensor), tensor))

    for tensor, gradient in gradients:
        if done.get(id(gradient), gradient) is not gradient:
            done[id(tensor)].grad = done[id(gradient)]
    for tensor in synced:
        mark_synced(done[id(tensor)])
    if mesh is not None and (synced or any(done[id(each)] is not each for each in tensors)):
        for name, model in modules.items():
            forward_hooks.support_calls(name, model)
            forward_hooks.support_loading(model)
    return [done[id(each)] for each in tensors]
