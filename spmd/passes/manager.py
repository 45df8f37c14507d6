"""The compiler's passes, in order, and the one runner that applies and verifies them."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from spmd._torch.tracing import graph_module
from spmd.backends import Target
from spmd.comm import is_on_all_ranks
from spmd.errors import SpmdError
from spmd.ir import copy_graph
from spmd.ir.meta import Stage
from spmd.ir.verify import Verifier
from spmd.partition.cross_entropy import fuse_cross_entropy_backward
from spmd.passes.context import Context, Pass
from spmd.passes.fuse.attention import describe_masks, group_heads
from spmd.passes.fuse.head import fuse_heads
from spmd.passes.fuse.routing import fuse_routing
from spmd.passes.lower.bind import bind_collectives
from spmd.passes.lower.coalesce import coalesce_collectives
from spmd.passes.lower.commit import place_commit, sink_update, write_back_early
from spmd.passes.lower.defer import mark_deferred
from spmd.passes.lower.embeddings import add_rows_in_place
from spmd.passes.lower.fused_update import fuse_update
from spmd.passes.lower.gradient_buckets import (
    bucket_gradients,
    delay_waits,
    order_gradients,
    scatter_by_rows,
)
from spmd.passes.lower.gradient_shards import add_shards_early
from spmd.passes.lower.heads import sum_heads_in_buckets
from spmd.passes.lower.layouts import pin_layouts
from spmd.passes.lower.norms import merge_norms
from spmd.passes.lower.parameter_casts import merge_casts
from spmd.passes.lower.parameter_gathers import prefetch, regather
from spmd.passes.lower.spent_operands import reuse_spent_operands
from spmd.passes.lower.update_gathers import gather_updates, start_gathers_early
from spmd.passes.lower.uploads import upload_asynchronously
from spmd.passes.memory.activations import repeat_marked
from spmd.passes.memory.arena import plan_memory
from spmd.passes.memory.offload import copy_offloaded, update_offloaded
from spmd.passes.optimise.async_collectives import split_collectives
from spmd.passes.optimise.bounds_checks import add_bounds_checks
from spmd.passes.optimise.cheap_activations import recompute_cheap_activations
from spmd.passes.optimise.dedup import dedup_collectives
from spmd.passes.optimise.heads import join_heads, size_heads
from spmd.passes.optimise.prepare import drop_aliases, drop_idle_writes, restore_meta
from spmd.passes.optimise.routing import lower_routing
from spmd.passes.optimise.routing_overlap import overlap_routing
from spmd.passes.optimise.sums import overlap_weight_gradients, sum_directly
from spmd.passes.optimise.wire_dtypes import convert_wire_dtypes

logger = logging.getLogger("spmd")
graph_logger = logging.getLogger("spmd.graphs")

_STAGES: dict[Pass, Stage] = {place_commit: Stage.COMMITTED, plan_memory: Stage.PLANNED}


def fusing_passes() -> list[Pass]:
    """These work in place on the captured graph, which may be partitioned more than once."""
    return [
        describe_masks,
        group_heads,
        fuse_routing,
        fuse_heads,  # last: the copy that it keeps for `padding.py` must have the others' ops
    ]


def microbatching_passes() -> list[Pass]:
    """These get a pipeline's partitioned graph, before it is taken apart into microbatches."""
    return [join_heads]  # while the forward and backward passes are one graph


def cutting_passes() -> list[Pass]:
    """These get a pipeline's graph of one microbatch, before its ops are dealt to the stages."""
    return [drop_aliases]  # an alias would hide which sums of gradients can share a total


def checking_passes() -> list[Pass]:
    """These get the partitioned graph, before the user's transformations."""
    return [
        drop_idle_writes,  # first, so that they are no reason to keep or order anything
        dedup_collectives,  # before the checks, so that equal indices are checked once
        join_heads,  # after that, so that the two ops of a head have the same operands
        add_bounds_checks,  # before any rewrite hides an op that takes indices
        convert_wire_dtypes,  # after equal collectives are merged, as it gives each its own casts
    ]


def preparing_passes(target: Target) -> list[Pass]:
    """These leave a functional graph with plain collectives, which the user's passes then get."""
    return [
        restore_meta,  # first: the user's transformations may have added nodes without any
        drop_aliases,  # before anything that matches patterns
        lower_routing,  # before anything that predicts memory, as it makes the rows' real sizes
        overlap_routing,  # before the order of the gradients is noted
        size_heads,  # before anything that predicts memory
        scatter_by_rows,  # before the order of the gradients is noted, which looks for these
        order_gradients,  # before rewrites whose choices follow a rank's own shapes
        fuse_cross_entropy_backward,  # after the bounds checks, as it drops an op that takes labels
        *target.rewrites,  # after the passes above, which make products and drop aliases
        recompute_cheap_activations,  # after the rewrites, which change what is cheap
        split_collectives,  # once the compute that may go on beside them is in its place
        overlap_weight_gradients,  # last: it moves the products that the rewrites have left
    ]


def lowering_passes() -> list[Pass]:
    """These carry out the context's choices, and turn collectives and the update into calls."""
    return [
        pin_layouts,  # before the passes that give a kernel other operands
        repeat_marked,  # early: it copies ops, so the graph must still be functional
        copy_offloaded,  # after recomputation, whose ops also read offloaded values
        regather,  # after both, which add uses of parameters
        bucket_gradients,  # before calls cut up the gradients' terms
        sum_heads_in_buckets,  # once each gradient has its slot
        add_rows_in_place,  # takes the tied embeddings that no bucket took
        delay_waits,  # moves the buckets' waits, before gathers are put between them
        add_shards_early,  # follows those waits
        prefetch,  # after the buckets, which look for the gathers that this replaces
        merge_casts,  # takes the casts that the gathers have left
        merge_norms,  # reads the buckets' results, and leaves one scalar to sum
        coalesce_collectives,  # after the norms, to merge that scalar with others
        gather_updates,  # turns gathers into writes of rows, which the update can then fuse
        place_commit,  # before the update moves, so that all its writes follow
        sink_update,  # once the update holds no gather, and before it is fused
        fuse_update,  # orders its kernels by the exchanges of updated rows
        write_back_early,  # for the writes that no kernel took
        start_gathers_early,  # once every write is in its place
        update_offloaded,  # needs the update's kernels
        upload_asynchronously,  # after the passes that move the update's scalars
        mark_deferred,  # once the order is final
        sum_directly,  # takes the sums that nothing has merged, and drops their waits
        reuse_spent_operands,  # once no value gains a reader
        plan_memory,  # no node moves after it, so lifetimes are known
        bind_collectives,  # last: until here, collectives are data
    ]


def optimise(
    graphs: list[fx.GraphModule], passes: Sequence[Pass], context: Context
) -> list[fx.GraphModule]:
    """Applies each pass to all of a program's graphs, before the next."""
    if context.loop is None:
        return [run_passes(graphs[0], passes, context)]
    graphs = list(graphs)
    context = replace(context, graphs=graphs)
    # Passes may communicate, and a rank with other rows may have one more size of microbatch.
    missing = context.profiler.largest(len(graphs)) - len(graphs)
    for apply in passes:
        for index, gm in enumerate(graphs):
            for _ in range(missing if gm is graphs[-1] else 0):
                run_passes(copy_module(graphs[index - 1]), [apply], context)
            graphs[index] = run_passes(gm, [apply], context)
    return graphs


def lower(graphs: list[fx.GraphModule], context: Context, bind: bool = True) -> fx.GraphModule:
    """Lowers a program's graphs in place. Returns the last, whose loop has taken the others."""
    if context.loop is not None:
        lowered = [run_passes(gm, [pin_layouts, repeat_marked], context) for gm in graphs[:-1]]
        context.loop.load(lowered, context.choices.whole_backward)
    return run_passes(graphs[-1], lowering_passes()[: None if bind else -1], context)


def copy_module(gm: fx.GraphModule) -> fx.GraphModule:
    return graph_module(copy_graph(gm.graph), gm)


def run_passes(gm: fx.GraphModule, passes: Sequence[Pass], context: Context) -> fx.GraphModule:
    """Apply the passes in turn. One that fails, or leaves a broken graph, is named."""
    verifier = Verifier(gm)
    for apply in passes:
        name = getattr(apply, "__name__", repr(apply))
        start = time.perf_counter()
        is_users = not (apply.__module__ or "").startswith("spmd.")
        verifier.before(gm, is_users)
        try:
            result = apply(gm, replace(context, gm=gm))
            if result is not None and not isinstance(result, fx.GraphModule):
                raise TypeError(f"it returned {type(result).__name__}, not a GraphModule or None")
            gm = gm if result is None else result
            if not is_users and apply in _STAGES:
                gm.meta["stage"] = _STAGES[apply]
            verifier.after(gm)
        except Exception as error:
            if is_on_all_ranks(error):  # another rank's, which names its own
                raise
            raise SpmdError(f"The pass {name} failed: {error}") from error
        logger.debug(
            "%s left %d nodes in %.2f s", name, len(gm.graph.nodes), time.perf_counter() - start
        )
        if graph_logger.level == logging.DEBUG:
            graph_logger.debug("after %s:%s", name, gm.graph.python_code("self").src)
        if context.dump is not None:
            context.dump(name, gm)
    gm.recompile()
    return gm
