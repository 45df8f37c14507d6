"""The metadata of graphs: the records, and each key with who writes it -> who reads it.

The verifier refuses a key that is not declared here, unless a user's pass wrote it. Notes that
never leave one pass or package are not listed.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

Phase = Literal["forward", "backward", "update"]
Purpose = Literal["activation", "gradient", "parameter", "update", "buffer", "scalars"]


class Stage(enum.IntEnum):
    """How far the passes have taken a graph. `verify.py` has the rules of each."""

    FUNCTIONAL = 0
    COMMITTED = 1  # it has its commit node
    PLANNED = 2  # its buffers have their offsets


class Role(enum.IntEnum):
    """What an input or a result is to the user."""

    PARAMETER = 0
    BUFFER = 1
    GRADIENT = 2  # a `.grad` that outlives the call
    OPTIMIZER = 3
    TENSOR = 4  # any other tensor that the step reaches, such as a global
    ARGUMENT = 5  # a tensor argument that is no batch; as a result, a value that is returned
    BATCH = 6
    SCALAR = 7  # a Python number that may change, as a float64 CPU tensor with no dimensions
    SIZE = 8  # one symbol of the symbolic shapes, as an int

    @property
    def is_state(self) -> bool:
        return self <= Role.TENSOR


@dataclass(frozen=True)
class Input:
    role: Role
    name: str  # unique in the graph and equal on all ranks, such as "model.fc.weight"
    owner: str | None = None  # for a gradient or optimizer state, the name of its tensor
    batch_dim: int | None = None


@dataclass(frozen=True)
class Result:
    """An output: returned, or new state that the runtime stores in the user's objects."""

    role: Role
    name: str
    owner: str | None = None
    accumulating: bool = False  # a gradient that a later call reduces


@dataclass(frozen=True)
class Origin:
    """Where an op came from. A backward op has the module and line of its forward op."""

    phase: Phase  # "update" is whatever runs without grad outside modules and the backward pass
    module: str = ""  # the innermost module, such as "model.layers.3.mlp"
    source: str = ""  # "train.py:41 in train_step:  loss = model(x)"
    tick: int = field(default=0, compare=False)  # how many `Event`s came before it


class Event(NamedTuple):
    """A place in the forward pass at which a pipeline could be cut, or is marked to be."""

    kind: Literal["enter", "exit", "split"]
    module: str
    depth: int  # how many module calls are under way around it


SPLIT_POINTS = "_spmd_split_points"  # a module's attribute: the kinds of its events to split at


class NodeMeta(TypedDict, total=False):
    """`node.meta`. A key of type `Literal[True]` is a flag: it is present or absent."""

    # Capture ->
    val: Any  # all. Fake tensors or `SymInt`s: global shapes as captured, then this rank's.
    origin: Origin  # all. On every op.
    input: Input  # all. On placeholders, which come in the order of `Role`.
    results: list[Result]  # all. On the output.
    owner: str | None  # partition, signature. The state that it moves, or whose gradient.
    rows: tuple[Any, ...]  # partition. On a joined batch: how many rows each rank passed.
    placements: tuple[Any, ...]  # partition. On an input that the user has sharded.
    mesh: Any  # modes. The `DeviceMesh` of those placements.
    called_as: str  # partition, passes. On a call of `torch.distributed`, which never moves.
    traced_from: Origin  # users of `spmd.fx`

    # Partition ->
    sharding: tuple[Any, ...]  # verifier. The value's placement on each mesh dimension.
    reshard: Any  # partition, pipelining. On a `reshard` node, until it is lowered.
    purpose: Purpose  # passes, cost. What a collective moves.
    even_numel: int  # passes. What a collective would move if the other axes' shards were even.
    shares_work: Literal[True]  # passes. On a sum between tensor-parallel layers.
    moves_tokens: Literal[True]  # passes, pipelining. On a context group's, of activations.
    accumulates: Literal[True]  # lowering, cost. It makes a total of a gradient's shards.
    per_microbatch: Literal[True]  # pipelining. On a random draw that each microbatch repeats.
    joined: Literal[True]  # `join_heads`. On a head that it has seen.

    # Cut ->
    each: bool  # pipelining. The op runs for each microbatch.
    piece: Any  # pipelining. The `Place` in the schedule at which the op runs.

    # Optimise ->
    eager: bool  # back ends, cost. The op is not compiled. Users may set it.
    kernel: Any  # back ends. A faster op to call in its place, with the same arguments.
    ready: int  # lowering. On a gradient's collective: the span in which the gradient is whole.
    recompute: bool  # lowering. The backward pass makes the value again.
    offload: bool  # lowering. The value waits for the backward pass in the offload store.
    pinned: frozenset[str]  # lowering. On a gather: the blocks that may recompute with it.
    place: int  # budgets. The node's position, by which it is found in a lowered copy.
    costly: Literal[True]  # pipelining. The op is not worth running on several stages.

    # Lower, on calls ->
    runtime: Any  # all. The function that it calls. Such a node is never moved or compiled.
    unbound: tuple[Any, dict[str, Any]]  # `collectives`. The target and kwargs before binding.
    communicates: Literal[True]  # runtime. Other ranks rely on it, though it is no collective.
    commit: Literal[True]  # runtime, verifier. Nothing fails after it, or is written before it.
    writes: Literal[True]  # lowering, verifier. It writes to the user's state.
    tail: Any  # lowering. On the call that resumes a deferred update.
    buffers: list[Any]  # `collectives`. The `BufferAllocation`s that it holds.
    owners: list[str | None]  # signature. The `owner` of each result.
    origins: list[Origin | None]  # planning. On a bucket's start: that of each gradient.
    transfer: Any  # cost. It only moves data. Equal for a start and its wait.
    starts: Literal[True]  # verifier, cost. A transfer that reads its arguments until its wait.
    workspace: int  # cost. The bytes of its temporaries.
    holds: int  # cost. The bytes that it allocates for a deferred update.
    elementwise: Any  # cost. The `ElementwiseLoop` that it runs.
    terms: list[tuple[Any, bool]]  # cost. For each argument: the op applied, and if it is added.

    # Lower, on other nodes ->
    unit: tuple[int, int]  # lowering. On a gather: its group, and how many gathers follow it.
    lives_in: Any  # arena, verifier, cost. The `BufferAllocation` that holds the value.
    slot: tuple[int, int]  # runtime, cost. On a reduced gradient: its bucket, and its index there.
    deferred: Literal[True]  # runtime. It runs at the start of the next call.
    of_parameter: Literal[True]  # cost. A call made it as a parameter's cast.
    reuses: int  # cost. The call wrote this result over that argument.
    elsewhere: Literal[True]  # cost. The value takes none of this program's memory.


class ModuleMeta(TypedDict, total=False):
    """`gm.meta`."""

    timeline: list[Event]  # capture -> pipelining, planning
    recomputes: bool  # capture -> pipelining. The backward pass runs some forward ops again.
    is_prefix: Literal[True]  # capture -> pipelining. It is the step up to a branch.
    is_aligned: Literal[True]  # runtime -> partition. Its reductions fit other ranks' graphs.
    models: list[str]  # compiler -> pipelining. The paths of the step's models.
    joined_ranks: Any  # compiler -> modes. The ranks on whose batches the step was traced.
    whole_gradients: bool  # compiler -> partition. "fully_shard" reduces once for each update.
    stages: dict[str, Any]  # compiler -> pipelining. The stages of tensors that must not move.
    chunking: Any  # fusing -> itself. The `ChunkLogits` with which the graph was first fused.
    unfused: Any  # fusing -> partition. The graph with its loss in it, if sizes are symbolic.
    unrouted: list[str]  # fusing -> partition. Why each mixture with no `route` has none.
    stage: Stage  # pass runner -> verifier
    bound: list[Any]  # lowering -> runtime. What must attach to the arenas.
    memory: Any  # budgets -> planning. The predicted `Memory`.
    parts: list[Any]  # back ends -> cost. The eager nodes and compiled segments, in order.
