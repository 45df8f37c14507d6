"""What a pass is, and what it is told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import fx


@dataclass(frozen=True)
class Context:
    """The choices that passes leave open. They must be equal on all ranks."""

    # A gradient bucket or a gather takes whole blocks until it holds this many bytes. By default
    # it is a share of the model: small models pay for each message, large ones for each byte held.
    bucket_bytes: int | None = None
    gather_bytes: int | None = None
    # On gloo, a tensor with at least this many bytes for each rank travels in messages of its own.
    # One more message costs about as much as packing and unpacking this many.
    message_bytes: int = 256 * 1024


Pass = Callable[[fx.GraphModule, Context], fx.GraphModule | None]
