"""Measurements of spmd beside its peers."""
