"""Runs one elementwise chain over many tensors, treating neighbours in memory as one."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.tensors import copy_all, tensor_at
from spmd._torch.tracing import graph_module, new_fake_mode, new_symbol
from spmd.backends import target_for
from spmd.backends.target import Launch, MultiTensor
from spmd.cost.work import ElementwiseLoop
from spmd.passes.lower.elementwise_chains import Chain, Operand

NORM = torch.ops.aten.linalg_vector_norm.default

_LONGEST = 2**30  # compiled kernels may index with 32 bits
_TEMPORARIES = 5  # the most that an optimizer's chain holds at once


class ChainKernel:
    """A chain as a graph, which stores its results in its first vectors or returns their norm."""

    def __init__(self, chain: Chain, norm: tuple[float, torch.dtype] | None = None) -> None:
        graph = fx.Graph()
        vectors, results = chain.build(graph)
        if norm is None:
            for pair in zip(vectors, results, strict=False):
                graph.call_function(torch.ops.aten.copy_.default, pair)
            graph.output([])
        else:
            graph.output([graph.call_function(NORM, (results[0], norm[0]), {"dtype": norm[1]})])
        self.gm = graph_module(graph)
        self.inputs = [(value.dtype, value.device) for value in chain.examples]
        self._vectors = len(chain.vectors)
        self.written = 0 if norm else len(results)  # how many of its first vectors
        self.target = target_for(self.inputs[0][1])
        self.is_compiled = False
        self.at_once: MultiTensor | None = None  # if there is one, it takes the place of `run`
        self.run: Callable[..., Sequence[Tensor]] = self.gm.forward
        self.longest = self.target.eager_chunk

    def compile(self, compile_kernel: Callable[[fx.GraphModule], Any], is_fused: bool) -> None:
        """If the back end `is_fused`, the target's own kernel comes before the back end's."""
        mode = new_fake_mode()
        length = new_symbol(mode, "length", 2**20)
        placeholders = self.gm.graph.find_nodes(op="placeholder", sort=True)
        with mode:
            for index, (dtype, device) in enumerate(self.inputs):
                shape = (length,) if index < self._vectors else ()
                placeholders[index].meta["val"] = torch.empty(shape, dtype=dtype, device=device)
        try:
            self.at_once = self.target.multi_tensor_kernel(self.gm) if is_fused else None
        except Exception as error:  # raising on one rank would strand the others
            warnings.warn(f"The update will take a launch for each tensor: {error}", stacklevel=2)
        run = self.run if self.at_once else compile_kernel(self.gm)
        if self.at_once or run != self.gm.forward:  # the back end may decline
            self.run, self.longest, self.is_compiled = run, _LONGEST, True


class MultiTensorApply:
    """Calls a kernel on the vectors of several chains that have the same scalars."""

    def __init__(self, kernel: ChainKernel, chains: Sequence[Chain]) -> None:
        self.kernel = kernel
        self.allocate: Callable[..., Tensor] = torch.empty  # makes the new tensors
        self.columns = len(chains[0].vectors)
        self.operands = [chain.operands for chain in chains]
        given = [each for operands in self.operands for each in operands]
        new = [v.meta["val"] for chain in chains for v in chain.vectors if isinstance(v, fx.Node)]
        self._new = [(value.shape, value.dtype, value.device) for value in new]
        given_index, new_index = itertools.count(), itertools.count(len(given))
        # For each vector of each chain: which tensor holds it, its first element there, its length.
        self._ranges = [
            [
                (next(given_index), vector.start, vector.numel)
                if isinstance(vector, Operand)
                else (next(new_index), 0, vector.meta["val"].numel())
                for vector in chain.vectors
            ]
            for chain in chains
        ]
        self._loose = [
            index
            for index, vector in enumerate(given)
            if vector.node.op != "placeholder" or not vector.node.meta["val"].is_contiguous()
        ]
        self._types = [(v.dtype, v.device) for v in chains[0].examples[: self.columns]]
        self._groups = [(0, 0)] * len(chains)  # only chains of one group are joined
        self._addresses: list[int] = []
        self._launch: Launch | None = None
        self._batches: list[list[list[Tensor]]] = []  # each has runs, and each run its vectors
        self._flats: dict[tuple[int, int, int], Tensor] = {}

    @property
    def meta(self) -> dict[str, Any]:
        """What the cost model knows of the call. Once compiled, the kernel needs no workspace."""
        kernel, numel = self.kernel, sum(ranges[0][2] for ranges in self._ranges)
        dtypes = tuple(dtype for dtype, _ in kernel.inputs)
        vectors, scalars = dtypes[: self.columns], dtypes[self.columns :]
        loop = ElementwiseLoop(
            kernel.gm, vectors, scalars, numel, kernel.longest, self._types[0][1]
        )
        workspace = _TEMPORARIES * min(numel, kernel.longest) * max(d.itemsize for d in dtypes)
        return {"elementwise": loop, "workspace": workspace * (not kernel.is_compiled)}

    def _prepare(self, given: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Points the runs at the tensors. Gives the new ones, and all that the runs need alive."""
        new = [self.allocate(shape, dtype=dtype, device=at) for shape, dtype, at in self._new]
        tensors = [*given, *new]
        for index in self._loose:
            tensors[index] = tensors[index].contiguous()
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            self._plan(tensors, addresses)
        return new, tensors

    def _plan(self, tensors: list[Tensor], addresses: list[int]) -> None:
        """What it makes owns no memory, and is used only while tensors have these addresses."""
        widths = [dtype.itemsize for dtype, _ in self._types]
        members = []
        for group, ranges in zip(self._groups, self._ranges, strict=True):
            for (index, start, numel), (dtype, _) in zip(ranges, self._types, strict=True):
                assert tensors[index].dtype == dtype and tensors[index].is_contiguous()
                assert start + numel <= tensors[index].numel()
            starts = [addresses[i] + at * w for (i, at, _), w in zip(ranges, widths, strict=True)]
            members += [(group, starts, numel)] if numel else []
        if self.kernel.at_once is None:
            self._batches = self._batched(self._runs(members, widths))
        elif members:
            self._launch = self.kernel.at_once([member[1:] for member in members])
        self._addresses = addresses

    def _runs(self, members: list[Any], widths: list[int]) -> list[list[Tensor]]:
        """Joins chains whose vectors all follow each other in memory, and cuts up long ones."""
        joined: list[tuple[list[int], int]] = []
        ends = None
        for group, starts, numel in sorted(members):
            if (group, starts) == ends:
                joined[-1] = joined[-1][0], joined[-1][1] + numel
            else:
                joined.append((starts, numel))
            ends = group, [at + numel * width for at, width in zip(starts, widths, strict=True)]

        known, self._flats, runs = self._flats, {}, list[list[Tensor]]()
        for starts, numel in joined:
            for offset in range(0, numel, self.kernel.longest):
                length = min(self.kernel.longest, numel - offset)
                runs.append([])
                for column, start in enumerate(starts):
                    key = start + offset * widths[column], length, column
                    if key not in known:
                        known[key] = tensor_at(key[0], length, *self._types[column])
                    runs[-1].append(self._flats.setdefault(key, known[key]))
        return runs

    def _batched(self, runs: list[list[Tensor]]) -> list[list[list[Tensor]]]:
        """On an accelerator, copying short runs together costs less than each op's launches."""
        is_batched = self.kernel.target.is_asynchronous and not self.kernel.is_compiled
        # The copies are temporaries too, so a batch is shorter than a run may be.
        most = is_batched * self.kernel.longest * _TEMPORARIES // (_TEMPORARIES + self.columns)
        batches: list[list[list[Tensor]]] = []
        short, room = list[list[Tensor]](), 0
        for run in runs:
            if (length := len(run[0])) > most // 2:
                batches.append([run])
                continue
            if length > room:
                short, room = [], most
                batches.append(short)
            short.append(run)
            room -= length
        return batches

    def _apply(self, batch: list[list[Tensor]], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(batch) == 1:
            return self.kernel.run(*batch[0], *scalars)
        columns, lengths = list(zip(*batch, strict=True)), [len(run[0]) for run in batch]
        flats = [torch.cat(column) for column in columns]
        results = self.kernel.run(*flats, *scalars)
        for column, flat in zip(columns[: self.kernel.written], flats, strict=False):
            copy_all(list(column), list(flat.split(lengths)))
        return results


class Update(MultiTensorApply):
    """Writes each chain's results into its first vectors, and returns those that are new."""

    def __call__(self, given: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[Tensor]:
        new, _alive = self._prepare(given)
        if self._launch is not None:
            self._launch(*scalars)
        for batch in self._batches:
            self._apply(batch, scalars)
        return new


class Norm(MultiTensorApply):
    """The norm of all the chains' results together."""

    def __init__(
        self, kernel: ChainKernel, chains: Sequence[Chain], order: float, like: Tensor
    ) -> None:
        super().__init__(kernel, chains)
        # Replicas must round alike, so the order of the sum may not follow the allocator's luck.
        firsts = [chain.operands[0].node.meta for chain in chains]
        self._groups = [
            (0, meta["slot"][0]) if "slot" in meta and self.columns == 1 else (1, index)
            for index, meta in enumerate(firsts)
        ]
        self._order, self._dtype, self._device = order, like.dtype, like.device

    def __call__(self, given: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[Tensor]:
        _alive = self._prepare(given)
        if self._launch is not None:
            return [torch.linalg.vector_norm(self._launch(*scalars), self._order).to(self._dtype)]
        # A small tensor kept for each run would pin its freed temporaries, and grow the heap.
        norms = torch.zeros(max(len(self._batches), 1), dtype=self._dtype, device=self._device)
        for index, batch in enumerate(self._batches):
            norms[index] = self._apply(batch, scalars)[0]
        return [torch.linalg.vector_norm(norms, self._order)]


def call_arguments(chains: Sequence[Chain]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What a graph passes to the `MultiTensorApply` of these chains."""
    return [each.node for chain in chains for each in chain.operands], chains[0].scalars
