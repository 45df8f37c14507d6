"""Trains every architecture of transformers at a tiny size, compiled and plain."""
