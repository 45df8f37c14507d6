"""What each rank tells the others at the start of a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    """Numbers that describe the program which a rank has found, or zeros if it has none."""

    is_ready: int = 0
    fingerprint: int = 0  # what all ranks must have in common
    group_fingerprint: int = 0  # what those that pass one batch must
    balance: int = 0  # cancels out between the ranks
    shapes: int = 0  # a digest of a joined batch's sizes
    even_shapes: int = 0  # of those that must be equal, if the program lets others differ
    usage: int = 0  # this and the next two are its route's
    all_usages: int = 0
    has_checks: int = 0
    written: int = 0  # this and the next are `shard_counts`
    serialised: int = 0
    is_last: int = 0


def are_compatible(offers: Sequence[Offer]) -> bool:
    """Whether every rank has a program, and they can run together on their batches."""
    shapes, even_shapes = {each.shapes for each in offers}, {each.even_shapes for each in offers}
    return all(each.is_ready and each.fingerprint == offers[0].fingerprint for each in offers) and (
        len(shapes) == 1 or (len(even_shapes) == 1 and 0 not in even_shapes)
    )
