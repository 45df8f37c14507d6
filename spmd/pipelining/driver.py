"""Cuts one rank's partitioned step into microbatches and stages."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd._torch.tracing import graph_module
from spmd.comm.mesh import groups_along
from spmd.cost.work import mark_costly
from spmd.errors import PartitionError
from spmd.ir import collectives
from spmd.ir.effects import is_collective
from spmd.partition import Partitioned
from spmd.passes.context import Context
from spmd.passes.manager import cutting_passes, microbatching_passes, run_passes
from spmd.pipelining import microbatches as micro
from spmd.pipelining.cuts import Cuts, automatic_cuts, cuts_at, is_partial, named_points
from spmd.pipelining.marks import SplitPoint
from spmd.pipelining.places import StageAssignment
from spmd.pipelining.program import Pipeline, stage

_MICROBATCHES_PER_RANK = 4  # by default; a rank then waits for less than a fifth of the step


def cut_into_stages(
    partitioned: Partitioned,
    mesh: DeviceMesh | None,
    dim: int,
    device: torch.device,
    microbatches: int | None,
    schedule: str,
    split_spec: Mapping[str, SplitPoint],
    shared_rows: int | None = None,
) -> Partitioned:
    """`dim` is the pipeline's dimension of the mesh. The rest is as for `PipelineParallel`.

    The default number of microbatches follows `shared_rows`, or else this rank's own.
    """
    gm = partitioned.gm
    points = named_points(gm, split_spec)
    if mesh is None or mesh.size(dim) == 1:
        return partitioned
    ranks = mesh.size(dim)
    others = [d for d in range(mesh.ndim) if d != dim]
    is_foreign = _foreign({mesh.get_group(d).group_name for d in others})
    cuts = cuts_at(gm, points)
    stages = _stage_count(cuts, ranks, schedule, gm)
    known = {name: at for name, (at, of) in gm.meta["stages"].items() if of == stages}
    run_passes(gm, microbatching_passes(), Context())  # first, as they save work that cuts weigh
    if cuts.stages == 1:
        cuts = automatic_cuts(gm, stages, ranks, known)

    mark_costly(gm.graph)
    micro.count_labels_first(gm.graph)
    if is_partial(gm) and not micro.batch_rows(gm.graph):  # it has not come to the batch
        microbatches = None
    sizes, graphs = _microbatches(gm.graph, ranks, microbatches, is_foreign, shared_rows)
    placements = {}
    # Weight gradients that wait would keep all the activations that checkpointing recomputes.
    splits = schedule == "zero_bubble" or not gm.meta["recomputes"]
    scattered = partitioned.scattered if len(sizes) > 1 else frozenset()
    for size, graph in graphs.items():
        run_passes(graph_module(graph), cutting_passes(), Context())
        placements[size] = StageAssignment(
            graph, cuts, stages, ranks, known, is_foreign, splits, scattered
        )
    group, peers = mesh.get_group(dim).group_name, groups_along(mesh, others)
    pipeline = Pipeline(mesh.get_local_rank(dim), group, peers, device, schedule)
    return stage(partitioned, placements, sizes, pipeline)


def _stage_count(marked: Cuts, ranks: int, schedule: str, gm: fx.GraphModule) -> int:
    if is_partial(gm):  # it may end before some of the marks
        needed = -(-marked.stages // ranks) * ranks
        counts = [of for _, of in gm.meta["stages"].values() if of >= needed and not of % ranks]
        if counts or marked.stages > 1:
            return max(counts, default=needed)
    if marked.stages == 1:
        return 2 * ranks if schedule == "interleaved" else ranks
    loops = schedule in ("interleaved", "zero_bubble")
    if marked.stages % ranks if loops else marked.stages != ranks:
        wanted = f"a multiple of {ranks}" if loops else ranks
        raise PartitionError(
            f"`split_spec` and pipe_split() cut the step into {marked.stages} stages, but the "
            f"{schedule!r} schedule on {ranks} ranks needs {wanted}.\n"
            "  Change the cuts, or leave them all out to have them chosen."
        )
    return marked.stages


def _microbatches(
    graph: fx.Graph,
    ranks: int,
    microbatches: int | None,
    is_foreign: Callable[[fx.Node], bool],
    shared_rows: int | None,
) -> tuple[list[int], dict[int, fx.Graph]]:
    """The number of rows in each microbatch, and a graph for each of those numbers."""
    rows, name = micro.batch_rows(graph) or (1, "the step, which is given no batch,")
    count = microbatches or default_count(rows if shared_rows is None else shared_rows, ranks)
    if count > max(rows, 1):
        raise PartitionError(
            f"`microbatches` is {count}, but {name} has only {rows} row{'s' * (rows != 1)}.\n"
            "  Pass a larger batch, or leave `microbatches` out to have it follow the batch."
        )
    if count > 1:
        sizes = micro.microbatch_sizes(rows, count)
        try:
            parts = micro.Microbatches(graph, sizes)
            return sizes, {size: parts.graph(size) for size in dict.fromkeys(sizes)}
        except micro.MixesRows as error:
            if microbatches:
                raise PartitionError(
                    f"{error}\n  With microbatches=1 the result is exact, but the stages take "
                    "turns. The default mode runs such a step in parallel."
                ) from None
            warnings.warn(
                f"{error}\n  It runs as one batch, so the stages take turns. Pass "
                "microbatches=1 to silence this.",
                stacklevel=2,
            )
    return [rows], {rows: micro.whole_batch(graph, is_foreign)}


def default_count(rows: int, ranks: int) -> int:
    """Microbatches of one size share their compiled graphs."""
    most = max(1, min(rows, _MICROBATCHES_PER_RANK * ranks))
    return next((count for count in range(most, most // 2, -1) if rows % count == 0), most)


def _foreign(groups: set[str]) -> Callable[[fx.Node], bool]:
    """A test for the user's own collectives, whose groups may span stages."""

    def is_foreign(node: fx.Node) -> bool:
        node = node.all_input_nodes[0] if node.target is collectives.wait else node
        return is_collective(node) and node.kwargs.get("group_name", node.args[-1]) not in groups

    return is_foreign
