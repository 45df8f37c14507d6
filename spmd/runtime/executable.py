"""One rank's graph, optimised and ready to run."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd import backends, ir
from spmd._torch.autograd import plainly
from spmd._torch.guards import fetched
from spmd.ir import collectives
from spmd.ir.effects import Effects
from spmd.ir.signature import signature
from spmd.passes.context import Context
from spmd.passes.lower.defer import split_tail
from spmd.passes.lower.multi_tensor_apply import MultiTensorApply, Update
from spmd.passes.lower.replays import with_graphs
from spmd.runtime.buffers import SMALL_BYTES, BufferPool, ProgramBuffers, pack
from spmd.runtime.transaction import Transaction
from spmd.state.offload_store import can_move, is_offloaded, is_packed


class Executable:
    """A lowered graph, which runs op by op until its code is generated.

    `written` lists the inputs that it writes.
    """

    def __init__(self, gm: fx.GraphModule, context: Context, written: list[int]) -> None:
        self.gm, self.context, self._written = gm, context, written
        self.signature = signature(gm.graph)
        buffers = {buffer for node in gm.graph.nodes for buffer in collectives.buffers(node)}
        self.buffers = ProgramBuffers(list(buffers), gm.meta["bound"])
        self._to_pack = _to_pack(gm.graph)
        calls = {node: node.meta.get("runtime") for node in gm.graph.nodes}
        self._updates = {
            node: call for node, call in calls.items() if isinstance(call, MultiTensorApply)
        }
        roles = map(ir.role_of, ir.placeholders(gm.graph))
        gradients = [index for index, role in enumerate(roles) if role is ir.Role.GRADIENT]
        self._first_gradient = gradients[0] if gradients else None
        self._gradients = [index - gradients[0] for index in gradients]

        self.transaction = Transaction(gm.graph)
        self.tail = split_tail(gm)
        self.transaction.drain.instrument(gm)
        self._function: Callable[..., Any] | None = None

    def generate_code(self, backend: backends.Backend, pool: BufferPool) -> None:
        if compile_kernel := getattr(backend, "compile_kernel", None):
            for kernel in dict.fromkeys(call.kernel for call in self._updates.values()):
                kernel.compile(compile_kernel, backends.fuses_updates(backend))
            for node, call in self._updates.items():
                node.meta.update(call.meta)
        self._drop_erased_nodes()
        examples = [node.meta.get("val") for node in ir.placeholders(self.gm.graph)]
        self._function = backend(self.gm, examples)
        if self.context.choices.replay:
            self._function = with_graphs(self._function, self.gm, self.context, pool.graphs)

    def _drop_erased_nodes(self) -> None:
        """A graph keeps all that it ever had, and lowering has erased more than it has left."""
        while self._updates:
            self._updates.popitem()[1].operands = []  # any one node holds its whole graph
        self.gm.graph = ir.copy_graph(self.gm.graph)

    def bind(self, state: Sequence[Tensor]) -> None:
        """Takes the tensors of the state placeholders. Small ones may get a new `data_ptr`.

        The state before the first gradient is bound for good. The rest is passed each time.
        """
        bound = state[: self._first_gradient]
        self._function = self._function or backends.eager(self.gm, ())
        self._run = functools.partial(self._function, *bound)
        self._passed: list[Any] = list(state[len(bound) :])
        self._weak_gradients: list[tuple[int, weakref.ref[Tensor]]] = []
        self._written_state = [bound[i] for i in self._written if i < len(bound)]
        self._written_passed = [i - len(bound) for i in self._written if i >= len(bound)]
        with torch.no_grad():
            self._offload(state)
            for indices in self._to_pack:
                pack([state[index] for index in indices])

    def _offload(self, state: Sequence[Tensor]) -> None:
        store, chosen = self.context.setting.store, self.context.choices.offloaded
        if store is None or not chosen:
            return
        was_packed = False
        for info, tensor in zip(ir.inputs(self.gm.graph).values(), state, strict=False):
            if info.name not in chosen or is_offloaded(tensor) or not tensor.numel():
                continue
            if can_move(tensor):
                was_packed |= is_packed(tensor)
                store.move_here(tensor)
            else:
                warnings.warn(
                    f"{info.name} cannot be offloaded, as another tensor shares its memory. The "
                    "step may go over its memory_budget.",
                    stacklevel=2,
                )
        for tensor in state if was_packed else ():  # a pack is freed only with all its tensors
            if is_packed(tensor) and can_move(tensor):
                tensor.data = tensor.clone()

    def __call__(self, *rest: Any) -> list[Any]:
        passed = [*self._passed, *rest]
        for index, gradient in self._weak_gradients:
            passed[index] = gradient()
        if not self._weak_gradients:  # a step may drop a `.grad`, and its memory should go with it
            for index in self._gradients:
                self._weak_gradients.append((index, weakref.ref(passed[index])))
                self._passed[index] = None
        outputs = plainly(self._run, *passed)
        # Kernels write through addresses, which autograd's check for stale values cannot see.
        torch.autograd.graph.increment_version(fetched(self._written_state))
        if self._written_passed:
            torch.autograd.graph.increment_version([passed[i] for i in self._written_passed])
        return list(outputs)


def written_inputs(graph: fx.Graph) -> list[int]:
    """The inputs that the graph writes, and that autograd may have saved elsewhere."""
    effects = Effects(graph)
    written = {root for node in graph.nodes if ir.is_write(node) for root in effects.roots(node)}
    return [
        index
        for index, node in enumerate(graph.find_nodes(op="placeholder", sort=True))
        if node in written and ir.role_of(node) is not ir.Role.OPTIMIZER
    ]


def _to_pack(graph: fx.Graph) -> list[list[int]]:
    """Lists of small state inputs that the update takes as one if they lie in this order."""
    index = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder", sort=True))}
    lists = []
    for node in graph.nodes:
        if not isinstance(update := node.meta.get("runtime"), Update):
            continue
        rows = sorted(
            update.operands,
            key=lambda row: [each.node.meta["slot"] for each in row if "slot" in each.node.meta],
        )
        for column in zip(*rows, strict=True):
            small = [
                index[each.node]
                for each in column
                if ir.role_of(each.node) in (ir.Role.PARAMETER, ir.Role.BUFFER, ir.Role.OPTIMIZER)
                and each.numel == each.node.meta["val"].numel()
                and each.numel * each.node.meta["val"].dtype.itemsize <= SMALL_BYTES
            ]
            if len(small) > 1:
                lists.append(list(dict.fromkeys(small)))
    return lists
