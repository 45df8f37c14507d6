"""`SpmdStrategy`, for `lightning.Trainer(strategy=...)`."""

from spmd.integrations.lightning.strategy import SpmdStrategy

__all__ = ["SpmdStrategy"]
