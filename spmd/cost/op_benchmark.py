"""Measures single ops and compiled segments, on tensors made for the purpose.

So a measurement writes no state, needs no other rank, and holds one op's tensors at a time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch import tracing
from spmd._torch.ops import OpOverload, given_arguments, is_kernel, returns_nothing
from spmd._torch.shapes import largest
from spmd._torch.tensors import has_profiler, recording
from spmd.backends import target_for
from spmd.backends.segments import SegmentCall
from spmd.cost.memory import alias_root, is_alias, output_bytes
from spmd.cost.work import ElementwiseLoop
from spmd.ir.nodes import device_of, tensors_in
from spmd.ir.routing import grouped_mm

aten = torch.ops.aten

_MARK = 7 * 512 + 1  # bytes, allocated and freed to show where in a recording the work lies
_REPEATS = 3  # after one run that prepares the kernel
_LONG = 0.05  # seconds; an op that takes this long is not repeated
_CHUNKS = 8  # of an elementwise loop, which stand for the rest
# Made-up integers are zeros. These ops could turn them into a bad index, or divide by them.
_INTEGER_MATHS = {aten.sub, aten.rsub, aten.neg, aten.add, aten.div, aten.floor_divide}
_INTEGER_MATHS |= {aten.remainder, aten.fmod}


class Trial(NamedTuple):
    """`prepare` makes up inputs of `nbytes`, and returns the call to time."""

    key: Hashable
    nbytes: int
    prepare: Callable[[], Callable[[], Any]]
    device: torch.device = torch.device("cpu")
    scale: float = 1.0  # how many such calls make up the work


def _number(size: Any) -> Any:
    if isinstance(size, torch.SymInt):
        return largest(size)
    return size.node.hint if isinstance(size, torch.SymFloat | torch.SymBool) else size


def _outline(value: Any) -> Any:
    """What is needed to make a value like this one."""
    if isinstance(value, Tensor):
        sizes, strides = (tuple(map(_number, each)) for each in (value.shape, value.stride()))
        return sizes, strides, value.dtype, value.device.type
    return _number(value)


def _make(value: Any, real: Tensor | None = None) -> Any:
    """A value like this one. It is a view of `real`, which is then only read, if that will do."""
    if not isinstance(value, Tensor):
        return _number(value)
    sizes, strides, dtype, _ = _outline(value)
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if real is not None and real.dtype == dtype and real.is_contiguous() and span <= real.numel():
        return real.detach().as_strided(sizes, strides)
    fill = 0.5 if dtype.is_floating_point else dtype is torch.bool
    flat = torch.empty(span if all(sizes) else 0, dtype=dtype, device=value.device).fill_(fill)
    return flat.as_strided(sizes, strides)


def _is_read_by_host(node: fx.Node) -> bool:
    """Efficient attention's random state lies on the CPU, though its fake values are on the GPU."""
    op = aten._scaled_dot_product_efficient_attention_backward.default
    given = [given_arguments(user) for user in node.users if user.target is op]
    return any(each[name] is node for each in given for name in ("philox_seed", "philox_offset"))


def op_key(node: fx.Node) -> str | None:
    """Equal for nodes that do the same work. None for those that are not run.

    Only kernels are: any other might communicate, or have effects.
    """
    op = node.target
    if not isinstance(op, OpOverload) or not is_kernel(op):
        return None
    if op is grouped_mm:  # made-up offsets would leave it nothing to do
        return None
    if returns_nothing(op) or is_alias(node) or not output_bytes(node):
        return None
    values = [arg.meta.get("val") for arg in node.all_input_nodes]
    if not all(isinstance(v, Tensor | int | float | torch.SymInt | torch.SymFloat) for v in values):
        return None
    if any(isinstance(value, Tensor) and value.layout != torch.strided for value in values):
        return None
    if node.kwargs.get("generator") is not None:
        return None
    arguments = fx.map_arg((node.args, node.kwargs), lambda arg: _outline(arg.meta["val"]))
    return f"{op}{arguments}"


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    with (
        target_for(device).fork_rng(),
        torch.no_grad(),
        tracing.no_autocast(),
        torch.accelerator.device_index(device.index),
    ):
        yield


def _rise(prepare: Callable[[], Callable[[], Any]], device: torch.device) -> tuple[int, int]:
    """How far memory rises during the work that `prepare` returns, and where it ends up."""

    def mark() -> None:
        torch.empty(_MARK, dtype=torch.uint8, device=device)

    def measure() -> tuple[int, int]:
        if not target_for(device).is_host:
            with _undisturbed(device):
                prepare()()  # a library allocates its lasting workspace in its first call
        with _undisturbed(device), recording(device) as changes:
            work = prepare()
            mark()
            result = work()
            mark()
            del work, result
        # An allocator may round a mark's size up, so it is known by being freed at once.
        pairs = enumerate(itertools.pairwise(changes))
        first, *_, last = (i for i, (a, b) in pairs if a == -b and _MARK <= a < _MARK + 512)
        levels = list(itertools.accumulate(changes[first + 2 : last], initial=0))
        return max(levels), levels[-1]

    if not has_profiler():
        return measure()
    with ThreadPoolExecutor(1) as thread:  # only then, as cuBLAS keeps a workspace for each thread
        return thread.submit(measure).result()


def time_call(work: Callable[[], Any], device: torch.device) -> tuple[float, float]:
    """Seconds on the device, and until the result is there."""
    if not target_for(device).is_asynchronous:
        start = time.perf_counter()
        work()
        return (seconds := time.perf_counter() - start), seconds
    first, last = (torch.Event(device, enable_timing=True) for _ in range(2))
    torch.accelerator.synchronize(device)
    start = time.perf_counter()
    first.record()
    work()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1000, time.perf_counter() - start


def loop_trial(loop: ElementwiseLoop) -> Trial:
    """The first chunks of an uncompiled loop."""
    length = max(min(loop.numel, _CHUNKS * loop.chunk), 1)

    def prepare() -> Callable[[], Any]:
        made = functools.partial(torch.full, fill_value=0.5, device=loop.device)
        vectors = (made((length,), dtype=dtype).split(loop.chunk) for dtype in loop.vectors)
        chunks = list(zip(*vectors, strict=True))
        scalars = [made((), dtype=dtype) for dtype in loop.scalars]
        return lambda: [loop.gm.forward(*chunk, *scalars) for chunk in chunks]

    nbytes = length * sum(dtype.itemsize for dtype in loop.vectors)
    key = loop.gm.code, loop.vectors, length
    return Trial(key, nbytes, prepare, loop.device, loop.numel / length)


class OpBenchmark:
    """This rank's measurements. Each distinct op is run once, and remembered.

    Work that needs more than `room` bytes is not run. Ops whose inputs fit in `turn_bytes` together
    take turns, as in a step: an op that is repeated at once finds its inputs in the cache.
    """

    def __init__(self, room: float = math.inf, turn_bytes: int = 0) -> None:
        self.room, self._turn_bytes = room, turn_bytes
        self.state: Mapping[str, Tensor] = {}  # by name; ops read these, and so need no copy
        self._times: dict[Hashable, tuple[float, float]] = {}
        self._extras: dict[Hashable, tuple[int, int]] = {}
        self._rises: dict[Hashable, int] = {}

    def _real(self, node: fx.Node) -> Tensor | None:
        info = alias_root(node).meta.get("input")
        # Not buffers: batch norm's kernels write theirs without saying so.
        is_safe = info is not None and info.role in (ir.Role.PARAMETER, ir.Role.OPTIMIZER)
        return self.state.get(info.name) if info is not None and is_safe else None

    def has_room(self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bool:
        made = [node for node in inputs if self._real(node) is None]
        return sum(map(output_bytes, [*made, *outputs])) <= self.room

    def _inputs(self, nodes: Sequence[fx.Node], written: Collection[int] = ()) -> list[Any]:
        """As in the step, views of one tensor share their memory."""
        made, flats = [], dict[fx.Node, Tensor]()
        for index, node in enumerate(nodes):
            root, real = alias_root(node), self._real(node)
            given = None if index in written else flats.get(root) if real is None else real
            made.append(value := _make(node.meta["val"], given))
            if isinstance(value, Tensor) and given is None and index not in written:
                flats[root] = value.as_strided(
                    [value.untyped_storage().nbytes() // value.itemsize], [1]
                )
        return [v.cpu() if _is_read_by_host(n) else v for n, v in zip(nodes, made, strict=True)]

    def _call(self, node: fx.Node) -> Callable[[], Any]:
        made = dict(zip(node.all_input_nodes, self._inputs(node.all_input_nodes), strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        op: Any = node.target
        return lambda: op(*args, **kwargs)

    def trial(self, node: fx.Node) -> Trial | None:
        if (key := op_key(node)) is None:
            return None
        inputs, prepare = node.all_input_nodes, functools.partial(self._call, node)
        return Trial(key, sum(map(output_bytes, inputs)), prepare, device_of([node, *inputs]))

    def run(self, trials: Iterable[Trial]) -> None:
        group, held = list[Trial](), 0
        for trial in {each.key: each for each in trials if each.key not in self._times}.values():
            if group and (
                held + trial.nbytes > self._turn_bytes or trial.device != group[0].device
            ):
                self._in_turns(group)
                group, held = [], 0
            group.append(trial)
            held += trial.nbytes
        if group:
            self._in_turns(group)

    def _in_turns(self, trials: list[Trial]) -> None:
        device, works = trials[0].device, {}
        runs = {trial.key: list[tuple[float, float]]() for trial in trials}
        with _undisturbed(device):
            for trial in trials:
                # An op may refuse made-up values, as a factorisation does a singular matrix.
                with contextlib.suppress(Exception):
                    work = trial.prepare()
                    work()
                    works[trial.key] = work
            for key, work in [*works.items()] * _REPEATS:
                if not runs[key] or runs[key][-1][1] < _LONG:
                    with contextlib.suppress(Exception):
                        runs[key].append(time_call(work, device))
        for key, each in runs.items():
            self._times[key] = statistics.median_low(each or [(0.0, 0.0)])

    def seconds(self, trial: Trial) -> float:
        """The device time of a trial that has been run. Zero if it failed."""
        return self._times[trial.key][0] * trial.scale

    def wall_seconds(self, node: fx.Node) -> float:
        return self._times.get(op_key(node), (0.0, 0.0))[1]

    def extras(self, node: fx.Node) -> tuple[int, int]:
        """The bytes that the op holds for a while, and those that stay on with its result."""
        if (trial := self.trial(node)) is None:
            return 0, 0
        key = trial.key
        if key not in self._extras:
            size = output_bytes(node)
            if not self.has_room(node.all_input_nodes, [node]):
                return size, 0
            try:
                rise, end = _rise(trial.prepare, trial.device)
            except Exception:
                rise, end = 2 * size, size
            self._extras[key] = max(rise - max(end, size), 0), max(end - size, 0)
        return self._extras[key]

    def can_run(self, call: SegmentCall) -> bool:
        """Whether made-up inputs are safe. A compiled kernel may end the process on a bad one."""
        if call.unit.kernel is None or not self.has_room(call.sources, call.results):
            return False
        made_up = {
            node
            for node in call.sources
            if any(not value.is_floating_point() for value in tensors_in(node.meta["val"]))
        }

        def is_made_up(node: fx.Node) -> bool:
            return node in made_up or (is_alias(node) and is_made_up(node.all_input_nodes[0]))

        for node in call.segment:
            if isinstance(node.target, OpOverload) and returns_nothing(node.target):
                return False
            is_integer = any(not v.is_floating_point() for v in tensors_in(node.meta["val"]))
            if is_integer and any(map(is_made_up, node.all_input_nodes)):
                if (
                    getattr(node.target, "overloadpacket", None) in _INTEGER_MATHS
                    and output_bytes(node) > 8
                ):
                    return False
                made_up.add(node)
        return True

    def rise(self, call: SegmentCall, dying: Sequence[bool]) -> int:
        unit, values = call.unit, [node.meta["val"] for node in call.sources]
        key = unit.key, repr(list(map(_outline, values))), tuple(dying)

        def prepare() -> Callable[[], Any]:
            box = self._inputs(call.sources, unit.written)
            strides = [each.stride() for each in box if isinstance(each, Tensor)]
            staying = [each for each, dies in zip(box, dying, strict=True) if not dies]
            return lambda: (unit.run(box, strides), staying)

        if key not in self._rises:
            try:
                self._rises[key] = _rise(prepare, device_of(call.sources))[0]
            except Exception:
                self._rises[key] = sum(map(output_bytes, call.segment))
        return self._rises[key]
