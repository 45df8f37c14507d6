"""Makes a call take effect on every rank, or on none."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Mapping
from typing import Any

from torch import fx

from spmd.comm import channel, is_on_all_ranks, lost_ranks_explained, on_all_ranks
from spmd.comm.drain_collectives import Drain
from spmd.ir.collectives import collective_of


class Transaction:
    """The ranks meet at the graph's commit node, before the first write to the user's state.

    One that fails earlier communicates zeros up to there, and then tells the others.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._activity: str | None = None  # without one it runs outside a step, as in a plan
        self._error: BaseException | None = None
        self._is_committed = False
        nodes = list(graph.nodes)
        end = next(index for index, node in enumerate(nodes) if "commit" in node.meta)
        nodes[end].meta["runtime"] = self._commit
        # Reductions that a deferred update would wait for are under way at the commit.
        late = [
            n
            for n in nodes[end:]
            if "deferred" in n.meta and (c := collective_of(n)) and c.purpose == "gradient"
        ]
        self.drain = Drain([*nodes[: end + 1], *late])

    def __deepcopy__(self, memo: dict[int, Any]) -> Transaction:
        return self

    def begin(self, activity: str) -> None:
        self._activity, self._error, self._is_committed = activity, None, False
        self.drain.reset()

    def _commit(self) -> None:
        if self._activity is None:
            return
        if self._error is None:
            channel().finish(self._activity)
            self._is_committed = True
        else:
            with contextlib.suppress(Exception), channel().together(self._activity):
                raise self._error

    def roll_back(
        self, error: BaseException, sizes: Mapping[Any, int], all_have_stopped: bool
    ) -> bool:
        """Brings the ranks back in step after an error. False if that cannot be done."""
        control, drain = channel(), self.drain
        is_midway = drain.started > drain.finished and not is_on_all_ranks(error)
        if self._is_committed or is_midway or not isinstance(error, Exception):
            return False
        traceback.clear_frames(error.__traceback__)  # they hold activations
        self._error = error
        try:
            while not control.is_broken:
                try:
                    with lost_ranks_explained():
                        drain.run_the_rest(sizes, all_have_stopped)
                    break
                except Exception as later:
                    if not is_on_all_ranks(later):
                        return False
                    on_all_ranks(error)  # a pipeline's stages have met, and all are raising
        finally:
            self._error = None
        return not control.is_broken
