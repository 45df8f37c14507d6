"""Private parts of `torch.distributed`: groups, real and fake, and pipeline schedules."""

from __future__ import annotations

import contextlib
import copy
import gc
import sys
import types
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor
from torch._C._distributed_c10d import (  # type: ignore[attr-defined]
    _create_work_from_future,
    _register_process_group,
    _unregister_process_group,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import ProcessGroup, _resolve_process_group, _world
from torch.distributed.distributed_c10d import _get_default_store as default_store

__all__ = ["default_store"]

functional = torch.ops._c10d_functional  # all_reduce, broadcast, wait_tensor and the rest
FUNCTIONAL_NAMESPACE = "_c10d_functional"
POINT_TO_POINT = {f"{FUNCTIONAL_NAMESPACE}::{op}" for op in ("isend", "irecv", "batch_p2p_ops")}
_PLANNED = "planned-"
_VERBS = (
    "all",
    "_all",
    "reduce",
    "_reduce",
    "broadcast",
    "gather",
    "scatter",
    "barrier",
    "send",
    "recv",
)
# Those that communicate, and through which the functions of `torch.distributed` do.
GROUP_METHODS = [n for n in vars(ProcessGroup) if n.startswith(_VERBS) and "alloc" not in n]


def resolve_group(name: str) -> ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def unboxed(group: torch.ScriptObject) -> ProcessGroup:
    """The group that an op of `torch.ops.c10d` was given."""
    return ProcessGroup.unbox(group)


def reduction_name(op: Any) -> str | None:
    """What the functional collectives call the reduction that such an op was given."""
    name = dist.ReduceOp.RedOpType(op.op()).name.lower()
    return None if name == "premul_sum" else name


def finished_work(tensors: list[Tensor]) -> torch.ScriptObject:
    """A handle for such an op to return, which needs no waiting."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future).boxed()


def all_gather_coalesced(group: Any, wholes: list[Tensor], shards: list[Tensor]) -> dist.Work:
    """Starts several gathers as one call."""
    start = getattr(group, "all_gather_single_coalesced", group.allgather_into_tensor_coalesced)
    return start(wholes, shards)


def reduce_scatter_coalesced(group: Any, shards: list[Tensor], terms: list[Tensor]) -> dist.Work:
    start = getattr(group, "reduce_scatter_single_coalesced", group.reduce_scatter_tensor_coalesced)
    return start(shards, terms, dist.ReduceScatterOptions())


def second_communicator(name: str) -> ProcessGroup:
    """Another NCCL group of the same ranks, with its own stream. It ends with all other groups.

    Unlike `new_group`, this needs no other rank of the job, and shifts no later group's name.
    """
    own: Any = f"{name}-second"
    with contextlib.suppress(RuntimeError):
        return resolve_group(own)
    first = resolve_group(name)
    store = dist.PrefixStore(f"{own}/", _world.pg_map[first][1])
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout, options.group_name = group_timeout(first), own
    options.global_ranks_in_group = dist.get_process_group_ranks(first)
    group, kind = dist.ProcessGroup(store, first.rank(), first.size()), first.BackendType.NCCL
    nccl = dist.ProcessGroupNCCL(store, first.rank(), first.size(), options)
    group._register_backend(torch.device("cuda"), kind, nccl)
    group._set_default_backend(kind)
    group._set_group_name(own)
    _register_process_group(own, group)
    _world.pg_names[group] = own
    return group


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """The timeout that the group was made with; the longest, if its back ends differ."""
    options = [getattr(group._get_backend(kind), "options", None) for kind in group._device_types]
    found = [each._timeout for each in options if each is not None]
    return max(found, default=dist.constants.default_pg_timeout)


def gloo_groups() -> list[dist.ProcessGroup]:
    return [group for group, config in _world.pg_backend_config.items() if "cpu:gloo" in config]


def disconnect(group: dist.ProcessGroup) -> None:
    """Makes the peers' collectives fail. Gloo closes all connections when a receive times out."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                work = group.recv([torch.empty(1, device="cpu")], peer, 2**30)
                work.wait(timedelta(milliseconds=1))


def release_meshes() -> None:
    """Takes their process groups from all meshes, which tensors keep alive to the very end."""
    for each in gc.get_objects():
        if type(each) is DeviceMesh:
            vars(each).get("_pg_registry", {}).clear()


def mesh_on(mesh: DeviceMesh, device_type: str) -> DeviceMesh:
    """The same ranks and groups, for another kind of device. Unlike making a mesh, it is local."""
    twin = copy.copy(mesh)
    twin._device_type, twin._hash = device_type, None
    return twin


def planned_sharing(name: str) -> bool | None:
    """Whether a fake group's ranks would share memory. None for a real group."""
    return name.startswith(f"{_PLANNED}near") if name.startswith(_PLANNED) else None


@contextlib.contextmanager
def fake_group(
    ranks: Sequence[int], rank: int, backend: str, shares_memory: bool = False
) -> Iterator[str]:
    """Gives the name of a group that passes for one of that back end. It cannot communicate."""
    name: Any = f"{_PLANNED}{'near' if shares_memory else 'far'}-{uuid.uuid4().hex}"
    store = dist.HashStore()
    group = dist.ProcessGroup(store, ranks.index(rank), len(ranks))
    tables: list[tuple[Any, Any]] = [
        (_world.pg_map, (backend, store)),
        (_world.pg_backend_config, f"cpu:{backend},cuda:{backend}"),
        (_world.pg_group_ranks, {each: index for index, each in enumerate(ranks)}),
    ]
    _register_process_group(name, group)
    for table, entry in tables:
        table[group] = entry
    try:
        yield name
    finally:
        for table, _ in tables:
            table.pop(group, None)
        _unregister_process_group(name)


@contextlib.contextmanager
def fake_world(size: int) -> Iterator[None]:
    """Makes this process rank 0 of that many, unless it is part of a real job."""
    if dist.is_initialized():
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook  # torch would go on putting the rank before each traceback
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


@contextlib.contextmanager
def thread_group(
    store: dist.Store, rank: int, size: int, seconds: float, shares_memory: bool
) -> Iterator[str]:
    """Gives the name of one thread's end of a gloo group over the loopback interface."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=seconds)
    with fake_group(range(size), rank, "gloo", shares_memory) as name:
        group, kind = resolve_group(name), dist.ProcessGroup.BackendType.GLOO
        group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))
        group._set_default_backend(kind)
        group._set_group_name(name)  # type: ignore[arg-type]
        yield name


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
