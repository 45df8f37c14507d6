"""Shows what the compiler did, or would do."""

from spmd.report.report import Report

__all__ = ["Report"]
