"""Checks that an installed library has what an integration builds on."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import metadata
from typing import Any

import spmd


def require_attributes(package: str, tested: str, owner: Any, names: Iterable[str]) -> None:
    """An override of a method that the library lacks would never be called, with no error."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        kind = getattr(owner, "__name__", type(owner).__name__)
        raise spmd.SpmdError(
            f"spmd needs {kind}.{missing[0]}, which {package} "
            f"{metadata.version(package)} lacks.\n"
            f"  Install a version that is tested: pip install '{package}=={tested}.*'"
        )
