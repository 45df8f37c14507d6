"""Passes that make one rank's arithmetic cheaper, whatever the back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

COMPUTE_PASSES: list[Callable[[fx.GraphModule, Any], fx.GraphModule | None]] = []
