"""Saving and loading state, whatever its layout."""

from spmd.checkpoint.export import full_state_dict
from spmd.checkpoint.loading import load
from spmd.checkpoint.pretrained import load_pretrained
from spmd.checkpoint.saving import save

__all__ = ["full_state_dict", "load", "load_pretrained", "save"]
