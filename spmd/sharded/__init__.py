"""The user's tensors and modules while their state is sharded."""

from spmd._torch.dtensor import local
from spmd.sharded.adoption import adopt, needs_sync
from spmd.sharded.layout import local_piece, whole
from spmd.sharded.strided import wrap
from spmd.sharded.successors import current, follow_successors

__all__ = [
    "adopt",
    "current",
    "follow_successors",
    "local",
    "local_piece",
    "needs_sync",
    "whole",
    "wrap",
]
