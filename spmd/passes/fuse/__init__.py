"""Passes that replace a pattern of ops with one composite op, before the step is partitioned."""
