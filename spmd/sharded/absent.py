"""A meta tensor that stands for another stage's, and refuses to give a real one its values.

Torch takes a plain meta tensor for a dry run: `average.add_(p)` does nothing, and `x @ p` may give
uninitialised memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from spmd._torch.dtensor import tree_leaves, tree_map_only
from spmd._torch.subclasses import as_subclass, no_torch_dispatch, written_tensors
from spmd.errors import SpmdError


class AbsentTensor(Tensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        written = written_tensors(op, args, kwargs)
        _refuse_real(op, written)
        with no_torch_dispatch():
            result = op(*args, **kwargs)
        if written:
            return result
        if kwargs.get("device") is None:  # `zeros_like(p, device=...)` needs no values
            _refuse_real(op, tree_leaves(result))
        return tree_map_only(Tensor, lambda t: marked(t) if t.is_meta else t, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds a plain meta tensor, which `torch.load` accepts with `weights_only`."""
        plain = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        plain = nn.Parameter(plain, False) if isinstance(self, nn.Parameter) else plain
        plain.__dict__.update(self.__dict__)
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def marked(meta: Tensor) -> AbsentTensor:
    return meta if isinstance(meta, AbsentTensor) else as_subclass(meta, AbsentTensor)


def _refuse_real(op: Any, results: list[Any]) -> None:
    if any(isinstance(each, Tensor) and not each.is_meta for each in results):
        raise SpmdError(
            f"{op} needs the values of a tensor that another stage of the pipeline holds.\n"
            "  Do this inside the compiled step, or take the weights from spmd.full_state_dict."
        )
