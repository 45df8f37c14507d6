"""Tensors whose values lie on several ranks, and which act as the whole tensor between steps.

Copies, aliases and elementwise writes stay on each rank's piece. A view is replayed on the whole
tensor whenever it is used. Any other op runs on whole tensors, and gives plain ones.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.overrides import handle_torch_function, has_torch_function_unary

from spmd._torch import dtensor
from spmd._torch.dtensor import local
from spmd._torch.tensors import (
    before_set_data,
    tree_leaves,
    tree_map_only,
    wrapper,
    written_tensors,
)
from spmd.comm import channel, deferred, shard_counts
from spmd.errors import CheckpointError, SpmdError
from spmd.state import ops
from spmd.state.layout import PART, TensorLayout, boxes, local_piece, local_shape, whole
from spmd.state.parameter_swap import current, key_of
from spmd.state.parts import LocalPart, check_loaded, part_of, wrong_shard_error
from spmd.state.remote_tensor import Home, fetch


class DistributedTensor(Tensor):
    """The base class. It also overrides the methods that bypass torch's dispatcher."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        return torch.alias_copy(self)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # a write could not reach the shards
        return array

    def untyped_storage(self) -> Any:
        raise SpmdError(
            "This tensor is sharded, so no rank has its memory.\n"
            "  Use its full_tensor(), spmd.full_state_dict(model) or spmd.save."
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else super().__format__(spec)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if has_torch_function_unary(self):
            handle_torch_function(setattr, (self,), self, "data", value)
        else:
            _set_data(self, value)


class _Stored(DistributedTensor):
    """A distributed tensor that has a local piece of its own, unlike a view."""

    _spmd_part: LocalPart

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """Whether this rank holds none of it. Its `device` is the real one all the same."""
        return local(self).is_meta

    def __hash__(self) -> int:
        return id(key_of(self))

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        check_loaded([self._spmd_part])  # all that an optimizer does with the state that it loads
        return super().to(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if has_torch_function_unary(self):
            return handle_torch_function(copy.deepcopy, (self,), self, memo)
        piece = local(self)
        is_parameter = isinstance(self, nn.Parameter)
        new = _like(self, piece.clone() if is_parameter else copy.deepcopy(piece, memo))
        vars(new).update(copy.deepcopy(_attributes(self), memo))
        if not is_parameter and self.is_leaf:
            new.grad = copy.deepcopy(self.grad, memo)
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds this rank's piece, and says whose it is."""
        if has_torch_function_unary(self):
            reduce = operator.methodcaller("__reduce_ex__", protocol)
            return handle_torch_function(reduce, (self,), self)
        part, control = self._spmd_part, channel()
        if not part.is_complete:
            _refuse_one_file(part)
            shard_counts.serialised += 1
        layout, home = (each and tuple(each) for each in (part.layout, part.home))
        saved_by = part.saved_by or (control.rank, control.size)
        fields = local(self), self.shape, layout, home, part.name, saved_by
        return restore, (*fields, self.requires_grad, _attributes(self))

    # torch.distributed.checkpoint would take a strided shard for one block, and save a meta tensor.
    def _blocks(self) -> dict[torch.Size, Tensor]:
        """Views of the rank's piece, by where each starts in the whole."""
        part, piece = self._spmd_part, local(self).detach()
        if problem := wrong_shard_error(part):
            raise CheckpointError(problem)
        if _is_partial(part):
            raise ValueError("A gradient that is not yet reduced cannot go into a checkpoint.")
        if not self.numel():
            return {torch.Size([0] * self.dim()): torch.empty(self.shape, dtype=self.dtype)}
        found = () if piece.is_meta else boxes(self.shape, part.layout)
        return {torch.Size(each.start for each in there): piece[here] for there, here in found}

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(start, block.shape) for start, block in self._blocks().items()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(local(self))
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._blocks()[torch.Size(index.offset)]


class ShardedTensor(_Stored, DTensor):  # type: ignore[misc]
    """Split along mesh dimensions, perhaps within one stage of a pipeline."""

    # Without this method, `Module.to` assigns `data` instead of swapping the object's contents.
    __tensor_flatten__ = property()  # type: ignore[assignment]


class StagedTensor(_Stored):
    """Held whole by one stage of a pipeline."""

    __slots__ = ("_local_tensor",)

    def to_local(self) -> Tensor:
        return local(self).detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StagedTensor(local_tensor={local(self)}, stage={self._spmd_part.home.stage})"  # type: ignore[union-attr]


class ShardedView(DistributedTensor):
    """A view of a sharded tensor, which is computed as `replay(whole base)` on each use."""

    _spmd_base: Tensor
    _spmd_replay: Callable[[Tensor], Tensor]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedView(size={tuple(self.shape)}, base={self._spmd_base!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.alias_copy(self.detach()).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


def _tensor(
    part: LocalPart, device: torch.device | None = None, piece: Tensor | None = None
) -> Tensor:
    """`device` is for a piece that another stage holds."""
    piece = part.piece if piece is None else piece
    shown = piece
    if piece.is_meta and part.home:
        shown = torch.empty(0, dtype=piece.dtype, device=device or part.home.device_type)
    if part.layout:
        tensor: Tensor = dtensor.wrap(shown, *part.layout, part.shape, ShardedTensor)
    else:
        tensor = wrapper(StagedTensor, piece, shown.device)
    dtensor.set_local(tensor, piece)
    vars(tensor)[PART] = part
    return tensor


def _like(tensor: _Stored, piece: Tensor, device: torch.device | None = None) -> Tensor:
    """A tensor with the same layout and another piece."""
    part = tensor._spmd_part
    name = f"a copy of {part.name.removeprefix('a copy of ')}"
    piece = piece.contiguous() if part.layout else piece
    return _tensor(dataclasses.replace(part, piece=piece, name=name), device or tensor.device)


def from_piece(
    piece: Tensor | None,
    like: Tensor,
    layout: TensorLayout | None,
    home: Home | None,
    name: str = "",
) -> Tensor:
    """A tensor of the size and dtype of `like`, with `piece` on this rank, if this stage holds it.

    Nothing is copied or sent. With a name, call it on all ranks.
    """
    if piece is None or (home and not home.is_here):
        empty = torch.empty(local_shape(like.shape, layout), dtype=like.dtype, device="meta")
        piece = empty if layout else _geometry(like)
    if not layout and not home:
        return piece
    part = LocalPart(piece, like.shape, layout, home)
    if name:
        part.publish(name)
    return _tensor(part)


def wrap(
    piece: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> Tensor:
    """A DTensor of `shape` whose part on this rank is `piece`. Nothing is copied or sent."""
    return _tensor(LocalPart(piece, torch.Size(shape), TensorLayout(mesh, tuple(placements))))


def is_laid_out(tensor: Tensor, layout: TensorLayout | None, home: Home | None) -> bool:
    if isinstance(tensor, _Stored):
        part = tensor._spmd_part
        return (part.layout, part.home, part.saved_by) == (layout, home, None)
    return not (layout or home or isinstance(tensor, DTensor | ShardedView))


def laid_out(tensor: Tensor, layout: TensorLayout | None, home: Home | None = None) -> Tensor:
    """Returns the tensor in the given layout and stage. A rank that is to hold it must have it.

    Collective among the ranks that hold the tensor, if it is a DTensor in another layout.
    """
    if is_laid_out(tensor, layout, home):
        return tensor
    part, piece = part_of(tensor), local(tensor).detach()
    if (part and part.layout) != layout and not piece.is_meta:
        piece = whole(tensor)
        piece = local_piece(piece, *layout).to(layout.mesh.device_type) if layout else piece
    return from_piece(piece, tensor, layout, home)


def matching(value: Tensor, target: Tensor) -> Tensor:
    """The user's `value` in the layout of `target`. It shares memory only if it had that layout."""
    part, given = part_of(target), part_of(value)
    if not part:
        return _plain(value)
    if not given or (given.layout, given.home) != (part.layout, part.home):
        value = _plain(value)
        if not part.layout and not (value.is_meta and target.is_meta):
            value = value.to(target.device, copy=True)
    return laid_out(value, part.layout, part.home)


def restore(
    piece: Tensor,
    shape: torch.Size,
    layout: Any,
    home: Any,
    name: str,
    saved_by: tuple[int, int],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Tensor:
    """Unpickles a distributed tensor. Files name this function: keep its path and arguments."""
    part = LocalPart(
        piece, shape, layout and TensorLayout(*layout), home and Home(*home), name, saved_by
    )
    tensor = _tensor(part).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


torch.serialization.add_safe_globals([restore])


def _refuse_one_file(part: LocalPart) -> None:
    """The next call shows that one rank has saved alone, but none follows a job's last save."""
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "save")
    is_lone = any(each.f_globals.get("__name__", "").startswith("accelerate.") for each in callers)
    if is_lone and channel().size > 1:
        raise CheckpointError(
            f"Accelerate saves from one rank, which has only its own shard of {part.name}.\n"
            "  Call spmd.save on every rank, in place of `save_state` or `accelerator.save`."
        )


def _attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_spmd_")}


def _is_partial(part: LocalPart) -> bool:
    return bool(part.layout and any(each.is_partial() for each in part.layout.placements))


def _set_data(tensor: DistributedTensor, value: Tensor) -> None:
    """Implements `tensor.data = value`. Aliases keep the old memory, as a plain tensor's do."""
    if not isinstance(value, Tensor):
        raise TypeError(f"`data` must be a tensor, not {type(value).__name__}.")
    if not isinstance(tensor, _Stored):
        raise SpmdError("A view of a sharded tensor cannot be given new `data`.\n  Use copy_().")
    old, value = tensor._spmd_part, current(value).detach()
    if part_of(value) is old:  # as after a `Module.to` that changes nothing
        return
    if value.shape == tensor.shape:
        new = matching(value, tensor)
    else:
        value = _plain(value).to(tensor.device, copy=True)
        if deferred.arrive("Resizing a sharded tensor").size > 1:
            value = fetch(value, (0,), tensor.device)  # new rows are often random
        new = laid_out(value, old.layout and _fitted(old.layout, value.dim()), old.home)
    assert isinstance(new, _Stored)
    Tensor.data.__set__(tensor, new)  # type: ignore[attr-defined]
    piece, part = local(tensor), new._spmd_part
    if old.piece is piece:
        old.piece = piece.detach()
    piece.data = local(new)  # compiled steps watch this object
    part.piece = piece
    if isinstance(tensor, DTensor):
        dtensor.copy_spec(new, tensor)  # type: ignore[arg-type]
    tensor._spmd_part = part
    part.publish(old.name)
    part.count_write()


@before_set_data
def _refuse_as_data(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, DistributedTensor) and not isinstance(tensor, DistributedTensor):
        raise SpmdError(
            "A sharded tensor cannot be the `data` of a plain one.\n"
            "  Use `tensor.data.copy_(value)`, or `tensor.data = value.full_tensor()`."
        )


def _fitted(layout: TensorLayout, dims: int) -> TensorLayout:
    """The layout for a resized tensor: plain shards, as its fused parts may now be unequal."""
    placements = (
        (Shard(each.dim) if each.dim < dims else Replicate()) if hasattr(each, "dim") else each
        for each in layout.placements
    )
    return layout._replace(placements=tuple(placements))


def _geometry(tensor: Tensor, device: Any = "meta") -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _alias(tensor: Tensor) -> Tensor:
    if isinstance(tensor, _Stored):
        return _tensor(tensor._spmd_part, tensor.device, local(tensor).detach())
    return tensor.detach()


def view(source: Tensor, like: Tensor, replay: Callable[[Tensor], Tensor]) -> Tensor:
    """The view, with the sizes of `like`, that `replay` takes of the whole of `source`."""
    result = wrapper(ShardedView, like, source.device)
    if isinstance(source, ShardedView):
        earlier = source._spmd_replay
        result._spmd_base, result._spmd_replay = source._spmd_base, lambda t: replay(earlier(t))
    else:
        result._spmd_base, result._spmd_replay = _alias(source), replay
    return result


def _views(op: Any, source: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch.inference_mode(source.is_inference()):  # as views of a normal tensor are normal
        if op is ops.aten.detach.default and isinstance(source, _Stored):
            return _alias(source)
        likes = op(_geometry(source), *args, **kwargs)
        if isinstance(likes, Tensor):
            return view(source, likes, lambda t: op(t, *args, **kwargs))
        return [
            view(source, like, lambda t, i=i: op(t, *args, **kwargs)[i])  # type: ignore[misc]
            for i, like in enumerate(likes)
        ]


class _WholeValues:
    """Gathers the whole values for one op, once for each group of aliases."""

    def __init__(self) -> None:
        self._values: dict[Any, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedView):
            return tensor._spmd_replay(self(current(tensor._spmd_base)))
        part = part_of(tensor)
        if part is None:
            return tensor
        if part not in self._values:
            value = part.read().to(tensor.device)
            if value.stride() != tensor.stride() and 0 not in tensor.stride():
                value = _geometry(tensor, tensor.device).copy_(value)
            self._values[part] = value
        return self._values[part]

    def write_back(self, written: list[Tensor]) -> None:
        for tensor in written:
            base = current(tensor._spmd_base) if isinstance(tensor, ShardedView) else tensor
            if part := part_of(base):
                part.store(self._values[part])
                part.count_write()


def _plain(tensor: Tensor) -> Tensor:
    return _WholeValues()(tensor)


def _on_pieces(op: Any, args: Any, kwargs: dict[str, Any], target: _Stored) -> Any:
    """Runs an elementwise op on the elements that this rank holds of `target`."""
    part = target._spmd_part

    def piece(tensor: Tensor) -> Tensor:
        if tensor.shape == target.shape and is_laid_out(tensor, part.layout, part.home):
            return local(tensor)
        value = _plain(tensor)
        return part.cut(value.expand(target.shape)) if value.dim() else value

    args, kwargs = tree_map_only(Tensor, piece, (args, kwargs))
    if not target.is_meta:
        op(*args, **kwargs)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op on each rank's piece if that gives the right result, else on whole tensors."""
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
        return result
    if results := [op(*each, **kwargs) for each in ops.one_by_one(op, args)]:
        return results[0] and [result for (result,) in results]
    if "c10d" in op.namespace or torch.Tag.inplace_view in op.tags:
        raise SpmdError(
            f"{op} cannot be applied to a sharded tensor, which stands for the same whole tensor "
            "on every rank.\n  Leave it out, or apply it to the tensor's full_tensor()."
        )
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    check_loaded(part_of(each) for each in tensors)
    if op.is_view:
        return _views(op, args[0], args[1:], kwargs)
    written, device = written_tensors(op, args, kwargs), kwargs.get("device")
    first = (written or tensors)[0]
    part = part_of(first) if isinstance(first, _Stored) else None
    if part and (ops.is_linear(op, kwargs.get("dtype")) or not _is_partial(part)):
        assert isinstance(first, _Stored)
        if ops.copies(op, args, device) and device != torch.device("meta"):
            rest = [local(first).shape, *args[2:]] if op is ops.aten.new_empty.default else args[1:]
            kwargs = kwargs | {"device": None} if first.is_meta and device else kwargs
            return _like(first, op(local(first), *rest, **kwargs), device)
        is_alike = all(is_laid_out(each, part.layout, part.home) for each in written)
        if written and is_alike and ops.writes_elementwise(op):
            _on_pieces(op, args, kwargs, first)
            part.count_write()
            return None if isinstance(args[0], list) else first
    if not ops.needs_values(op, device):
        args = tree_map_only(DistributedTensor, lambda t: _geometry(t, device or t.device), args)
        return op(*args, **kwargs)
    wholes = _WholeValues()
    args, kwargs = tree_map_only(Tensor, wholes, (args, kwargs))
    result = op(*args, **kwargs)
    wholes.write_back(written)
    targets = dict(zip(map(id, written_tensors(op, args, kwargs)), written, strict=True))
    return tree_map_only(Tensor, lambda t: targets.get(id(t), t), result)
