"""Lets ranks that each bring their own rows form tensor, context and pipeline groups."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from fractions import Fraction
from typing import Any

import torch.distributed as dist
from torch import Tensor, fx

from spmd import ir
from spmd.capture.inputs import Batch
from spmd.comm import channel, lost_ranks_explained
from spmd.errors import PartitionError
from spmd.ir import collectives
from spmd.ir.nodes import insert_call
from spmd.ir.signature import digest
from spmd.modes import Hybrid, Partitioned, PipelineParallel
from spmd.partition import Axis, Strategy
from spmd.partition.placement import Shard
from spmd.partition.propagate import returned_specs
from spmd.pipelining.microbatches import take_rows
from spmd.planning.layouts import Layout
from spmd.runtime.batches import Batches, describe

_WHY = "AutoParallel chose a layout in which ranks pool their rows"
_FIX = "or use spmd.DTensorExpandMode"


class Pooled(Hybrid):
    """Each group joins its rows before the step, and each rank takes its own of the results."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(*layout.modes())
        self._layout = layout
        self._rows = [1] * layout.group  # of each rank of this group, in the call under way
        self._ranks = next(ranks for ranks in layout.groups if dist.get_rank() in ranks)
        self._member = self._ranks.index(dist.get_rank())

    @functools.cached_property
    def _group(self) -> str:
        return dist.new_subgroups_by_enumeration(self._layout.groups)[0].group_name

    @contextlib.contextmanager
    def pooling(
        self, step: str, arguments: dict[str, Any], dims: Mapping[str, int | None]
    ) -> Iterator[None]:
        """Within the block, the arguments hold the group's batch. Collective."""
        control, finder = channel(), Batches(dims, self.input_batch_dim)
        with control.together(step):
            batches = finder.own(arguments, is_joined=True)
            if trained := [batch.name for batch in batches if batch.tensor.requires_grad]:
                raise PartitionError(
                    f"{_WHY}, so {trained[0]} cannot get a gradient.\n  Detach it, {_FIX}."
                )
            own = describe(batches)
            described = [own] * control.size
            if len({row[0] for row in control.exchange(step, [digest(own)])}) > 1:
                described = control.gather(step, own)
            batches, ragged = finder.join(batches, dict(enumerate(described)))
            if ragged:
                raise PartitionError(
                    f"{_WHY}, but {next(iter(ragged.values()))}.\n"
                    f"  Pad to one length on all ranks, {_FIX}."
                )
            if not in_proportion(batches):
                listed = ", ".join(f"{each.name} has {list(each.rows)}" for each in batches)
                raise PartitionError(
                    f"{_WHY}, but those are not in one proportion: {listed}.\n"
                    f"  Pad to the same rows on all ranks, {_FIX}."
                )
            rows = [[batch.rows[rank] for rank in self._ranks] for batch in batches]
            self._rows = min((each for each in rows if any(each)), key=sum, default=self._rows)
        with lost_ranks_explained():
            pooled = {
                id(batch.tensor): collectives.all_gather(
                    batch.tensor.to(self.device), batch.dim, sizes, self._member, self._group
                ).to(batch.tensor.device)
                for batch, sizes in zip(batches, rows, strict=True)
            }
        for mode in self.modes:
            if isinstance(mode, PipelineParallel):  # a short last batch has fewer
                mode.microbatches = max(min(self._layout.microbatches, sum(self._rows)), 1)
        try:
            _replaced(arguments, pooled)
            yield
        finally:
            _replaced(arguments, {id(pooled[id(each.tensor)]): each.tensor for each in batches})
            for each in batches:  # the step may have returned or stored it, untouched
                pooled[id(each.tensor)].data = each.tensor

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        for write in filter(ir.is_write, gm.graph.nodes):
            if (info := write.args[0].meta["input"]).role is ir.Role.BATCH:
                raise PartitionError(
                    f"{_WHY}, so the step cannot write to {info.name}.\n  Write to a clone, {_FIX}."
                )
        shards = _batch_shards(gm.graph)
        partitioned = super().partition(gm)
        local = partitioned.gm
        output = local.graph.output_node()
        values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        with local.graph.inserting_before(output):
            for index, shard in shards.items():
                take = functools.partial(self._own_rows, shard.dim, shard.blocks)
                value = values[index]
                _, (values[index],) = insert_call(local, "own_rows", take, (value,), [value])
        output.args = (values,)
        return partitioned

    def _own_rows(self, dim: int, blocks: Any, value: Tensor) -> list[Tensor]:
        rows, member = self._rows, self._member
        return [take_rows(value, sum(rows[:member]), rows[member], sum(rows) or 1, dim, blocks)]

    def __repr__(self) -> str:
        return f"AutoParallel, as {self._layout.mode()!r}"


def in_proportion(batches: Sequence[Batch]) -> bool:
    """Whether each rank has the same share of every tensor's rows, and so of every result's."""
    rows = [batch.rows for batch in batches if any(batch.rows)]
    return len({tuple(Fraction(count, sum(each)) for count in each) for each in rows}) <= 1


def _batch_shards(graph: fx.Graph) -> dict[int, Shard]:
    """The results of which, in the default mode, each rank would get its rows."""
    graph = ir.copy_graph(graph)
    for node, info in ir.inputs(graph).items():
        node.meta.pop("placements", None)
        if info.role is ir.Role.BATCH and info.batch_dim is not None:
            rows = node.meta["val"].shape[info.batch_dim]
            node.meta["rows"] = rows - rows // 2, rows // 2
    specs = returned_specs(graph, [Axis(2, 0, "", Strategy("joined"))])
    placements = {index: spec.placements[0] for index, spec in specs.items()}
    return {index: each for index, each in placements.items() if isinstance(each, Shard)}


def _replaced(value: Any, tensors: Mapping[int, Tensor]) -> Any:
    """Swaps tensors. Containers change in place, as the step may change them too."""
    if isinstance(value, Tensor):
        return tensors.get(id(value), value)
    if isinstance(value, Mapping):
        old = dict(value.items())
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        old = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        old = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    else:
        return value
    new = {key: _replaced(item, tensors) for key, item in old.items()}
    changed = {key: item for key, item in new.items() if item is not old[key]}
    if not changed:
        return value
    kind: Any = type(value)
    if isinstance(value, tuple):
        return kind(*new.values()) if hasattr(value, "_fields") else kind(new.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind(new)
    for key, item in changed.items():
        if isinstance(value, Mapping | Sequence):
            value[key] = item  # type: ignore[index]
        else:
            object.__setattr__(value, key, item)
    return value
