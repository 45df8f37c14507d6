"""What a step remembers of its compiles and calls, for `spmd.explain`."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Build:
    """One trace of the step."""

    call: int  # counted from 1
    reason: str  # why no earlier program would do; empty for the first
    seconds: dict[str, float] = field(default_factory=dict)  # by stage of the compiler
    runs: deque[float] = field(default_factory=lambda: deque(maxlen=32))  # the latest calls' times

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Adds the block's time to the stage, less that of the stages within it."""
        start = time.perf_counter() - sum(self.seconds.values())
        try:
            yield
        finally:
            own = time.perf_counter() - sum(self.seconds.values()) - start
            self.seconds[stage] = self.seconds.get(stage, 0.0) + own


class TimedBackend:
    """A back end whose time counts towards a build."""

    def __init__(self, backend: Callable[..., Any], build: Build) -> None:
        self.inner = getattr(backend, "inner", backend)
        self._backend = backend
        self._timed = build.timing("back end")
        kernel = getattr(backend, "compile_kernel", None)
        self.compile_kernel = kernel and self._timed(kernel)
        self.begin_dump = getattr(backend, "begin_dump", None)

    def __call__(self, *args: Any) -> Any:
        return self._timed(self._backend)(*args)
