"""The action lists of torch's pipeline schedules, which it offers only for real stages."""

from __future__ import annotations

import types
from typing import Any


def action_lists(
    name: str, ranks: int, stages: int, microbatches: int
) -> list[list[tuple[str, int]]]:
    """For each rank, its actions in order: "F", "B", "I" or "W", and a stage.

    `name` is that of a schedule's class. Each kind of action on a stage takes the microbatches in
    order. Their numbers are left out, as `Schedule1F1B` counts its last rank's from 1.
    """
    from torch.distributed.pipelining import schedules

    kind = getattr(schedules, name)
    stand_ins: Any = [
        types.SimpleNamespace(
            stage_index=index, num_stages=stages, group_size=ranks, group_rank=0, submod=None
        )
        for index in range(0, stages, ranks)
    ]
    is_single = issubclass(kind, schedules.PipelineScheduleSingle)
    order = kind(stand_ins[0] if is_single else stand_ins, microbatches).pipeline_order
    actions = [[each for each in order[rank] if each is not None] for rank in range(ranks)]
    return [
        [
            (each.computation_type.value, each.stage_index)
            for each in row
            if each.computation_type.value in ("F", "B", "I", "W")
        ]
        for row in actions
    ]
