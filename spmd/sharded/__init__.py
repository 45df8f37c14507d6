"""The user's tensors and modules while their state is sharded."""

from spmd._torch.dtensor import local, wrap
from spmd.sharded.adoption import adopt, needs_sync
from spmd.sharded.layout import local_piece, whole
from spmd.sharded.successors import current

__all__ = ["adopt", "current", "local", "local_piece", "needs_sync", "whole", "wrap"]
