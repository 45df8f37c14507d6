"""Passes that replace a pattern of ops with one composite op, before the step is partitioned."""

from spmd.passes.context import Pass
from spmd.passes.fuse.attention import describe_masks, group_heads
from spmd.passes.fuse.head import fuse_heads
from spmd.passes.fuse.routing import fuse_routing

# They work in place on the captured graph, which may be partitioned more than once.
FUSING_PASSES: list[Pass] = [describe_masks, group_heads, fuse_routing, fuse_heads]
