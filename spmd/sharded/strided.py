"""A DTensor whose rank holds several blocks, and which tells torch's checkpoints where each lies.

`torch.distributed.checkpoint` takes a strided shard for one block, and would load the wrong rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from spmd._torch import dtensor
from spmd._torch.subclasses import no_torch_function


def wrap(
    piece: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """A DTensor of `shape` whose part on this rank is `piece`. Nothing is copied or sent."""
    return _marked(dtensor.wrap(piece, mesh, placements, shape))


def _marked(tensor: Any) -> Any:
    if any(isinstance(each, dtensor.StridedShard) for each in tensor.placements):
        tensor.__class__ = StridedDTensor
    return tensor


class StridedDTensor(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """What is made from it, such as a cast, must not be a plain DTensor either."""
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented
        with no_torch_function():
            result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, list | tuple) else (result,):
            if type(each) is DTensor:
                _marked(each)
        return result

    # A deep copy needs a clone of the same class, and makes it where the hook above is off.
    def clone(self, **options: Any) -> Tensor:  # type: ignore[override]
        return _marked(super().clone(**options))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds a plain DTensor, which `torch.load` accepts with `weights_only`."""
        plain = self.detach().requires_grad_(self.requires_grad)
        plain.__class__ = DTensor
        plain.__dict__.update(self.__dict__)
        return plain.__reduce_ex__(protocol)

    def _blocks(self) -> dict[torch.Size, Tensor]:
        """Views of the rank's part, by where each starts in the whole."""
        from spmd.sharded.layout import boxes, layout_of  # which needs `wrap`

        if any(each.is_partial() for each in self.placements):
            raise ValueError("A gradient that is not yet reduced cannot go into a checkpoint.")
        piece = dtensor.local(self).detach()
        return {
            torch.Size(each.start for each in there): piece[here]
            for there, here in boxes(self.shape, layout_of(self))
        }

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(start, block.shape) for start, block in self._blocks().items()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(dtensor.local(self))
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
