"""The base classes of the parallel modes."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd._torch.distributed import mesh_on
from spmd.comm import mesh as meshes
from spmd.errors import PartitionError
from spmd.ir.nodes import device_of
from spmd.partition import Axis, LayerSplit, Partitioned, Strategy, partition


def checked_batch_dim(input_batch_dim: int) -> int:
    if type(input_batch_dim) is not int:
        raise TypeError(f"`input_batch_dim` must be an int, not {input_batch_dim!r}.")
    return input_batch_dim


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        names = ", ".join(map(repr, choices))
        raise ValueError(f"`{argument}` must be one of {names}, not {value!r}.")


class ParallelMode(abc.ABC):
    """How a step is spread over the ranks.

    A subclass needs `partition` and `transform_and_compile`. By default its mesh is one dimension
    over all ranks, and each rank's step is traced on that rank's own batch.
    """

    input_batch_dim: int = 0
    _given_mesh: DeviceMesh | None = None
    _sizes: tuple[int | None, ...] = (None,)

    def __init__(self, *, mesh: DeviceMesh | None = None, size: int | None = None) -> None:
        if mesh is not None and not isinstance(mesh, DeviceMesh):
            raise TypeError(f"`mesh` must be a DeviceMesh, not {type(mesh).__name__}.")
        if size is not None and type(size) is not int:
            raise TypeError(f"`size` must be a number of ranks, not {size!r}.")
        if size is not None and size < 1:
            raise ValueError(f"`size` must be at least 1, not {size}.")
        if mesh is not None and size not in (None, mesh.size()):
            raise ValueError(f"`size` is {size}, but `mesh` has {mesh.size()} ranks. Pass one.")
        self._given_mesh = mesh
        self._sizes = (size,) if mesh is None else tuple(mesh.shape)

    @abc.abstractmethod
    def partition(self, gm: fx.GraphModule) -> Partitioned:
        """Turns the captured step into this rank's program. The argument is provisional."""

    @abc.abstractmethod
    def transform_and_compile(self, gm: fx.GraphModule) -> fx.GraphModule:
        """Finishes this rank's program."""

    @property
    def mesh(self) -> DeviceMesh | None:
        """Built on first use. None with no process group and no launcher."""
        # None is not remembered, as the program may yet start a process group.
        if self.__dict__.get("_built_mesh") is None:
            if self._given_mesh is not None:
                meshes.check_mesh(self._given_mesh)
            self._built_mesh = self._given_mesh or meshes.world_mesh(self._sizes)
        return self._built_mesh

    @mesh.setter
    def mesh(self, mesh: DeviceMesh | None) -> None:
        self._given_mesh, self._built_mesh = mesh, None

    @property
    def device(self) -> torch.device:
        """Where this rank's model and batches belong."""
        mesh = self.mesh
        return meshes.current_device(mesh.device_type if mesh else meshes.default_device_type())

    @property
    def data_size(self) -> int:
        """How many different batches the ranks pass to one step."""
        mesh = self.mesh
        return math.prod(mesh.size(d) for d in self._data_dims(mesh)) if mesh else 1

    @property
    def data_rank(self) -> int:
        """Which of those batches is this rank's."""
        mesh = self.mesh
        return meshes.ranks_along(mesh, self._data_dims(mesh)).index(mesh.get_rank()) if mesh else 0

    @property
    def joined_ranks(self) -> list[int]:
        """The ranks whose batches the step sees as one, in the order that they are joined."""
        mesh = self.mesh
        if mesh is None:
            return [0]
        strategies = self._strategies(mesh.ndim)
        return meshes.ranks_along(mesh, [d for d, s in enumerate(strategies) if s.joins_batches])

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        """What each dimension of the mesh does."""
        return [Strategy("own")] * ndim

    def _pipeline_ranks(self) -> int:
        """How many ranks the step is cut over."""
        stages = [d for d, s in enumerate(self._strategies(len(self._sizes))) if s.pipeline]
        return self.mesh.size(stages[0]) if stages and self.mesh else 1

    def _tensor_plan(self) -> Mapping[str, LayerSplit]:
        """How the user wants layers split."""
        options = (each.tensor_parallel for each in self._strategies(len(self._sizes)))
        return next((each.plan for each in options if each), {})

    def _data_dims(self, mesh: DeviceMesh) -> list[int]:
        return [d for d, s in enumerate(self._strategies(mesh.ndim)) if s.batches != "same"]


class StrategyMode(ParallelMode):
    """A mode that only gives the partitioner a `Strategy` for each mesh dimension."""

    _has_run_on_accelerator = False

    def _require_one_dimension(self) -> None:
        if (ndim := len(self._sizes)) != 1:
            raise ValueError(
                f"`mesh` has {ndim} dimensions, and {type(self).__name__} takes one. Pass it to "
                "spmd.Hybrid, with a mode for each dimension."
            )

    def _follow_device(self, gm: fx.GraphModule) -> None:
        """Takes as the mode's device the one on which the user has put the model."""
        device, mesh = device_of(gm.graph.find_nodes(op="placeholder")), self.mesh
        if not isinstance(mesh, DeviceMesh) or self._has_run_on_accelerator:
            return
        if self._given_mesh is None and device.type != mesh.device_type:
            self._built_mesh = mesh_on(mesh, device.type)
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)  # a mesh's device is the current one
            self._has_run_on_accelerator = True

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        self._follow_device(gm)
        mesh = self.mesh
        if mesh is None:
            return partition(gm, [])
        if gm.meta.get("joined_ranks", self.joined_ranks) != self.joined_ranks:
            raise PartitionError(
                f"The step was traced on the batches of ranks {gm.meta['joined_ranks']}, but "
                f"{type(self).__name__} joins those of {self.joined_ranks}.\n  A mode that calls "
                "another's `partition` must subclass it, or give the same `joined_ranks`."
            )
        meshes.check_dtensors(gm, mesh)
        axes = []
        for dim, strategy in enumerate(self._strategies(mesh.ndim)):
            size, rank = (1, 0) if strategy.pipeline else (mesh.size(dim), mesh.get_local_rank(dim))
            axes.append(Axis(size, rank, mesh.get_group(dim).group_name, strategy))
        return partition(gm, axes)

    def transform_and_compile(self, gm: fx.GraphModule) -> fx.GraphModule:
        return gm
