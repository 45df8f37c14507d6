"""Inductor's private settings."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any


def inductor_option_names() -> list[str]:
    import torch._inductor

    return torch._inductor.list_options()


def inductor_options(options: Mapping[str, Any]) -> AbstractContextManager[Any]:
    from torch._inductor import config

    return config.patch(dict(options))
