"""What earlier traces of a step found out, so that the next bakes in less. Keyed by path."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from spmd.capture.python.scalars import same

_MISREAD = re.compile(r"takes 1 positional argument but|invalid combination .* got \(Scalar, ")


@dataclass
class RetraceHints:
    changing: set[str] = field(default_factory=set)  # values that differ between calls
    needed: set[str] = field(default_factory=set)  # values that no opaque proxy can replace
    on_host: dict[str, bool] = field(default_factory=dict)  # whether a 0-d tensor is a number
    pin_text: bool = False  # a formatted number is used for more than printing
    # The places whose sizes depend on data, and which the step needs as constants all the same.
    # Also the paths of inputs that hold such sizes, as a batch's picture sizes.
    sized: set[Hashable] = field(default_factory=set)
    size_lists: set[Hashable] = field(default_factory=set)  # calls such as `zeros(n, 3)`
    skips_in_python: bool = False  # in this capture a `GradScaler`'s skip must be a branch
    hooks_update: bool = False  # the backward pass writes to parameters, as a hook's optimizer does
    pins_truths: bool = False  # the step has an `is True`, which no stand-in would pass
    first_steps: int = 0  # traces that created state
    _last: dict[str, Any] = field(default_factory=dict)

    def learn_size_list(self, error: BaseException) -> bool:
        """Notes a call whose sizes torch may have misread for a proxy's sake. True if it is new."""
        if type(error) is not TypeError or not _MISREAD.search(str(error)):
            return False
        last: Any = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        is_new = (call := (last.tb_frame.f_code, last.tb_lasti)) not in self.size_lists
        self.size_lists.add(call)
        return is_new

    def changes(self, path: str, summary: Any) -> bool:
        """Records the value at the path. Returns whether it has ever changed."""
        if not same(self._last.setdefault(path, summary), summary):
            self.changing.add(path)
        return path in self.changing
