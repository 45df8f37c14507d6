"""What a pass is, and what it is told."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import fx

from spmd import ir
from spmd.backends import Target, target_for, transport_for
from spmd.comm.transports import Transport
from spmd.cost.memory import Memory
from spmd.cost.profiler import Profile, Profiler
from spmd.state.offload_store import Store

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class Choices:
    """What the optional passes have decided. The default passes that follow carry it out.

    Choices about single values are marks on their nodes: `meta["recompute"]`, `meta["offload"]`.
    """

    bucket_bytes: int = 0  # 0 leaves it to the context
    reductions_in_flight: int = 1
    prefetch_depth: int = 1
    kept: frozenset[str] = frozenset()  # the parameters that stay gathered
    offloaded: frozenset[str | int] = frozenset()  # inputs by name, and outputs by position
    defer: bool = False
    replay: bool = False  # from CUDA graphs
    whole_backward: bool = False  # a pipeline's weight gradients do not wait, which takes memory


@dataclass(frozen=True, kw_only=True)
class ChunkLogits:
    """In `passes`, says how a head and its loss are run a chunk of rows at a time.

    Args:
        enabled: False computes the logits whole, as the step is written.
        rows: The most rows in a chunk. By default it follows from the device and the classes.
        min_classes: A head with fewer classes is left as it is.
    """

    enabled: bool = True
    rows: int | None = None
    min_classes: int = 4096

    def __post_init__(self) -> None:
        if not isinstance(self.enabled, bool):
            raise TypeError(f"`enabled` must be True or False, not {self.enabled!r}.")
        rows = 1 if self.rows is None else self.rows
        for name, value, least in (("rows", rows, 1), ("min_classes", self.min_classes, 2)):
            if type(value) is not int:
                raise TypeError(f"`{name}` must be an int, not {value!r}.")
            if not least <= value < 2**62:
                raise ValueError(f"`{name}` must be from {least} to 2**62, not {value}.")


class Loop(Protocol):
    """What passes need of a pipeline's loop over the microbatches: see `pipelining/loop.py`."""

    absent: frozenset[str]

    @property
    def in_flight(self) -> list[int]: ...

    def load(self, graphs: Sequence[fx.GraphModule], merges: bool) -> None: ...

    def predict_memory(self, gm: fx.GraphModule, predict: Callable[..., Memory]) -> Memory: ...


@dataclass
class Setting:
    """What the runtime tells the passes about a program, beyond its graph."""

    profiler: Profiler | None = None
    store: Store | None = None
    fused: bool = False  # whether the back end fuses pointwise ops
    is_plan: bool = False  # whether its figures are modelled, with no compiled code to measure
    once: bool = False  # whether the program creates the optimizer's state
    movable: frozenset[str] = frozenset()  # the inputs that may be offloaded
    other_bytes: int = 0  # of state that the graph does not take
    rooms: dict[Any, int] = field(default_factory=dict)  # the other programs' pooled buffers
    limit: int | None = None  # what to aim for: the budget, less what predictions have missed
    # Ranks may run different programs of a step together, so choices that shape collectives hold
    # for all of them. They can only be lowered, which retires the programs made before.
    inherited: dict[str, int] = field(default_factory=dict)
    settled: dict[str, int] = field(default_factory=dict)
    forecasts: list[tuple[Any, Any]] = field(default_factory=list)  # the latest few

    @property
    def is_compatible(self) -> bool:
        """Whether the step's other programs communicate as this one does."""
        return all(self.settled.get(key, old) == old for key, old in self.inherited.items())


@dataclass(frozen=True)
class Context:
    """What the compiler's own passes are told. Users' get the part of it in `public.Context`."""

    # A gradient bucket or a gather takes whole blocks until it holds this many bytes. By default
    # it is a share of the model: small models pay for each message, large ones for each byte held.
    bucket_bytes: int | None = None
    gather_bytes: int | None = None
    transport: Callable[[str, torch.device], Transport] = transport_for  # of a group

    target: Target = target_for(torch.device("cpu"))  # noqa: RUF009
    chunking: ChunkLogits = ChunkLogits()
    tensor_plan: Mapping[str, Any] = field(default_factory=dict)  # for the passes that fuse
    memory_budget: int | None = None
    mesh: DeviceMesh | None = None
    passes: Sequence[Pass] = ()  # those that the user has listed

    choices: Choices = field(default_factory=Choices, repr=False)
    setting: Setting = field(default_factory=Setting, repr=False)
    loop: Loop | None = field(default=None, repr=False)
    graphs: Sequence[fx.GraphModule] = field(default=(), repr=False)  # the loop's, then its caller
    dump: Callable[[str, fx.GraphModule], Any] | None = field(default=None, repr=False)
    gm: fx.GraphModule | None = field(default=None, repr=False)  # each pass gets its own context

    def graphs_beside(self, gm: fx.GraphModule) -> list[fx.GraphModule]:
        """All of the program's graphs, given the one that a pass is working on."""
        return [gm] if self.loop is None else list(self.graphs)

    @property
    def parameters(self) -> dict[fx.Node, str]:
        """The placeholders that are parameters, with their names."""
        assert self.gm is not None
        found = ir.inputs(self.gm.graph, ir.Role.PARAMETER)
        absent = self.loop.absent if self.loop else ()
        return {node: info.name for node, info in found.items() if info.name not in absent}

    @property
    def profiler(self) -> Profiler:
        if self.setting.profiler is None:
            self.setting.profiler = Profiler()
        return self.setting.profiler

    @functools.cached_property
    def profile(self) -> Profile:
        """The graph's figures, as it stands when a pass first reads them. Read it on all ranks."""
        assert self.gm is not None
        return self.profiler.profile(self.gm)


Pass = Callable[[fx.GraphModule, Context], fx.GraphModule | None]
