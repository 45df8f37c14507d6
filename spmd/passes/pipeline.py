"""The default passes, in order, and the check that follows each."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from torch import fx

from spmd.errors import SpmdError
from spmd.fx import get_output_node
from spmd.passes.coalesce import coalesce_collectives
from spmd.passes.compute import COMPUTE_PASSES
from spmd.passes.context import Context, Pass
from spmd.passes.gradients import bucket_gradients, order_gradients
from spmd.passes.leases import plan_memory
from spmd.passes.norms import merge_norms
from spmd.passes.parameters import prefetch, regather, share_updates
from spmd.passes.prepare import drop_aliases, restore_meta
from spmd.passes.schedule import sink_update, write_back_early
from spmd.passes.update import flat_update

logger = logging.getLogger("spmd")
graph_logger = logging.getLogger("spmd.graphs")


def default_passes() -> list[Pass]:
    return [
        restore_meta,
        drop_aliases,
        order_gradients,
        *COMPUTE_PASSES,
        regather,
        bucket_gradients,
        prefetch,
        merge_norms,
        coalesce_collectives,
        share_updates,
        sink_update,
        flat_update,
        write_back_early,
        plan_memory,
    ]


def _interface(graph: fx.Graph) -> tuple[int, int]:
    outputs = get_output_node(graph).args[0]
    count = len(outputs) if isinstance(outputs, (list, tuple)) else -1
    return len(graph.find_nodes(op="placeholder")), count


def _verify(gm: fx.GraphModule, expected: tuple[int, int]) -> None:
    gm.graph.lint()
    if (found := _interface(gm.graph)) != expected:
        raise RuntimeError(f"the graph has {found} inputs and outputs, and had {expected}")
    if next(reversed(gm.graph.nodes)).op != "output":
        raise RuntimeError("there are nodes after the output")


def run_passes(gm: fx.GraphModule, passes: Sequence[Pass], context: Context) -> fx.GraphModule:
    """Apply the passes in turn. One that fails, or leaves a broken graph, is named."""
    expected = _interface(gm.graph)
    for apply in passes:
        name = getattr(apply, "__name__", repr(apply))
        start = time.perf_counter()
        try:
            result = apply(gm, context)
            gm = gm if result is None else result
            _verify(gm, expected)
        except Exception as error:
            raise SpmdError(f"The pass {name} failed: {error}") from error
        logger.debug(
            "%s left %d nodes in %.2f s", name, len(gm.graph.nodes), time.perf_counter() - start
        )
        if graph_logger.level == logging.DEBUG:
            graph_logger.debug("after %s:%s", name, gm.graph.python_code("self").src)
    gm.recompile()
    return gm
