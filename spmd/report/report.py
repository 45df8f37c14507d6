"""The report that users hold."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from spmd.report.page import page
from spmd.report.text import text


class Report:
    """What `spmd.explain` and `spmd.plan` return. `str()` gives a short table."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def __str__(self) -> str:
        return text(self._facts)

    def __repr__(self) -> str:
        return str(self)

    def to_json(self) -> dict[str, Any]:
        """Plain data, for the fullest rank. `"predicted"` lists the keys that are predictions."""
        return copy.deepcopy(self._facts)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no network."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"`path` must be the path of a file, not {path!r}.")
        Path(path).write_bytes(page(self._facts).encode("utf-8", "backslashreplace"))
