"""What the compiler needs to know of the hardware."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, fx

from spmd.comm.transports import Transport, best_transport
from spmd.ir.routing import new_grouped
from spmd.state.offload_store import Store

Rewrite = Callable[[fx.GraphModule, Any], fx.GraphModule | None]  # a pass, given its context
Launch = Callable[..., torch.Tensor | None]
MultiTensor = Callable[[Sequence[tuple[list[int], int]]], Launch]


class DeviceGraph(Protocol):
    def replay(self) -> None: ...


@dataclass(frozen=True)
class Target:
    """Any accelerator that `torch.accelerator` drives. A subclass adds what is its hardware's own.

    Making one does not touch the device, so a plan can have the target of another machine.
    """

    device: torch.device

    # Passes that make a rank's arithmetic cheaper. They choose by shapes and never by timings, so
    # that every rank and every resumed run rounds alike.
    rewrites: ClassVar[Sequence[Rewrite]] = ()
    is_host: ClassVar[bool] = False  # whether a machine's ranks share its memory and its cores
    is_asynchronous: ClassVar[bool] = True  # whether an op returns before its work is done
    library_bytes: ClassVar[int] = 0  # what libraries take from the allocator once, and keep
    has_deterministic_index_add: ClassVar[bool] = False
    has_graphs: ClassVar[bool] = False  # whether it can `record`

    @property
    def eager_chunk(self) -> int:
        """How many elements an uncompiled update takes at a time. Each op makes a temporary."""
        return 2**24

    def multiply(self, out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
        """Writes `left @ right` to `out`, or adds it, with the device's fastest kernel."""
        if out.dtype is not left.dtype:
            (out.add_ if add else out.copy_)(left @ right)
        elif add:
            (out.addmm_ if out.dim() == 2 else out.baddbmm_)(left, right)
        else:
            (torch.mm if out.dim() == 2 else torch.bmm)(left, right, out=out)

    def multiplies_groups(self, dtype: torch.dtype) -> bool:
        """Whether `multiply_groups` can do without `host_ends`, and not wait for the device."""
        return not self.is_asynchronous

    def multiply_groups(
        self, left: Tensor, right: Tensor, ends: Tensor, host_ends: Tensor | None = None
    ) -> Tensor:
        """Groups of rows by a weight each or, of two matrices, one product for each group."""
        result = new_grouped(left, right, ends)
        bounds = [0, *(ends if host_ends is None else host_ends).tolist()]
        for group, (start, end) in enumerate(itertools.pairwise(bounds)):
            if right.dim() == 3:
                self.multiply(result[start:end], False, left[start:end], right[group])
            else:
                self.multiply(result[group], False, left[:, start:end], right[start:end])
        if right.dim() == 3:
            result[bounds[-1] :].zero_()
        return result

    def multi_tensor_kernel(self, gm: fx.GraphModule) -> MultiTensor | None:
        """Compiles an elementwise chain to run on many tensors at once, if the device can.

        The result takes, for each set of vectors, their addresses and their length. It gives a
        function of the chain's scalars, which for a norm returns those of some parts.
        """
        return None

    def record(
        self, function: Callable[..., Any], allocate: Callable[[], list[Any]], beside: Any
    ) -> tuple[DeviceGraph, Any]:
        """Records the work of `function(*allocate())`, and gives the results that a replay fills.

        It may reuse the memory that the graph `beside`, if any, is done with.
        """
        raise NotImplementedError

    def syncs_refused(self) -> contextlib.AbstractContextManager[None]:
        """In it, an op raises where it would make the host wait for the device."""
        return contextlib.nullcontext()

    def exponentiate(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Makes each row `exp(row - peak)` in place. Returns columns of the peaks and the sums."""
        peak = rows.amax(1, keepdim=True).clamp_min(torch.finfo(rows.dtype).min)  # not -inf
        return peak, rows.sub_(peak).exp_().sum(1, keepdim=True)

    def transport(self, group: str) -> Transport:
        """What moves this device's tensors between the group's ranks."""
        return best_transport(group, self.device)

    def offload_store(self, folder: Path | None) -> Store | None:
        """Where offloaded tensors go, or None if there is no such place."""
        return None

    def generators(self) -> list[torch.Generator]:
        """Those that a step's random ops may draw from."""
        module = torch.get_device_module(self.device)
        return [torch.default_generator, module.default_generators[self.device.index]]

    @contextlib.contextmanager
    def fork_rng(self) -> Iterator[list[torch.Generator]]:
        """Gives the generators, and puts their states back at the end."""
        generators = self.generators()
        states = [generator.get_state() for generator in generators]
        try:
            yield generators
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def total_memory(self) -> int:
        module = torch.get_device_module(self.device)
        return int(module.get_device_properties(self.device).total_memory)

    def synchronize(self) -> None:
        """Waits for the device's work."""
        torch.accelerator.synchronize(self.device)
