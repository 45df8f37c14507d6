"""Puts the end of a step off until the next call, so that its communication goes on meanwhile."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch import tracing
from spmd._torch.tensors import version
from spmd._torch.tracing import graph_module
from spmd.comm import deferred
from spmd.cost.memory import output_bytes, predict_memory
from spmd.ir.blocks import spans
from spmd.ir.collectives import bucketed, buffers, collective_of, finish, start
from spmd.ir.effects import Effects
from spmd.ir.graphs import extract
from spmd.ir.nodes import erase, insert_call
from spmd.passes.context import Context

_TRAINED = (ir.Role.PARAMETER, ir.Role.OPTIMIZER)


def defer_updates(gm: fx.GraphModule, context: Context) -> None:
    """Return once the last reductions have started. The next call waits for them and updates."""
    context.choices.defer = not context.setting.once


class Tail:
    """The end of the last call: the update, then a wait for each exchange of updated rows."""

    def __init__(self) -> None:
        self.run: Callable[..., Any] = lambda: None
        self.waits: list[Callable[[], Any]] = []
        self.copied: set[int] = set()
        self._inputs: list[Any] | None = None
        self._versions: list[tuple[Tensor, int]] = []

    @property
    def is_waiting(self) -> bool:
        return self._inputs is not None

    def watch(self, parameters: Sequence[Tensor]) -> None:
        self._versions = [(p, version(p)) for p in parameters if not p.is_inference()]

    def put_off(self, inputs: Sequence[Any]) -> None:
        self._inputs = [x.clone() if i in self.copied else x for i, x in enumerate(inputs)]
        deferred.pending.append(self)

    def resume(self) -> None:
        inputs, self._inputs = self._inputs, None
        if inputs is not None:
            is_changed = any(version(p) != seen for p, seen in self._versions)
            self._versions = []
            with torch.inference_mode(False), torch.no_grad(), tracing.no_autocast():
                self.run(*inputs)
            if is_changed:  # no error: the other ranks may have seen nothing, and would wait
                warnings.warn(
                    "A parameter was changed while its update was deferred, so that update came "
                    "on top. Pass last_train_step=True to the call before such a change.",
                    stacklevel=2,
                )

    def flush(self) -> None:
        if self in deferred.pending:
            deferred.pending.remove(self)
            self.resume()
            with torch.no_grad():
                for wait in self.waits:
                    wait()


def _can_wait(node: fx.Node, effects: Effects) -> bool:
    """Whether the node reads nothing that the caller may change, and writes only trained state."""
    inputs = [root for root in effects.sources(node) if root.op == "placeholder"]
    if any(ir.role_of(each) not in (*_TRAINED, ir.Role.SCALAR) for each in inputs):
        return False
    is_call = "runtime" in node.meta and "commit" not in node.meta
    return is_call or node in effects.write_backs or effects.is_free(node)


def _find_tail(graph: fx.Graph, effects: Effects) -> list[fx.Node]:
    """What follows the last reduction's start and can wait. The rest is moved before it."""
    output = graph.output_node()
    found = bucketed(graph)
    starts = [nodes[start] for each, nodes in found.items() if each.purpose == "gradient"]
    if not starts or any(ir.role_of(root) in _TRAINED for root in effects.sources(output)):
        return []
    needed, tail, early = set(output.all_input_nodes), [], []
    node = output.prev
    while node is not starts[-1]:
        if node not in needed and _can_wait(node, effects):
            tail.append(node)
        else:
            writes = ir.is_write(node) or str(node.target).startswith("write_back")
            targets = effects.roots(node.all_input_nodes[0]) if writes else ()
            is_loose = effects.is_free(node) or "commit" in node.meta
            if (c := collective_of(node)) and c.purpose in ("buffer", "scalars"):
                is_loose = True
                needed.add(found[c][start])
            if not is_loose and (not writes or any(ir.role_of(t) in _TRAINED for t in targets)):
                break  # all before it runs now
            needed.update(node.all_input_nodes)
            early.append(node)
        node = node.prev
    tail.reverse()
    for each in reversed(early) if tail else ():
        tail[0].prepend(each)
    return tail


def mark_deferred(gm: fx.GraphModule, context: Context) -> None:
    """Give the nodes to defer `meta["deferred"]`, and resume the last call's where it is needed."""
    if not context.choices.defer:
        return
    graph = gm.graph
    effects = Effects(graph)
    nodes = _find_tail(graph, effects)
    if not nodes:
        return
    tail = Tail()
    shares = {
        c: n for c, n in bucketed(graph).items() if c.purpose == "update" and n[start] in nodes
    }
    first = next(node for node in graph.nodes if node.op != "placeholder")
    held = [buffer for each in shares.values() for buffer in buffers(each[start])]
    meta: Any = {"buffers": held, "tail": tail, "communicates": True}
    resume, _ = insert_call(gm, "resume", tail.resume, before=first, **meta)
    settled = []
    for collective, each in shares.items():
        # Rows in shared memory are read at once. Ranks read them together, and one that has
        # flushed its tail could not wait for another's forward pass.
        if not context.transport(collective.group, collective.device).shares_memory:
            nodes.remove(each[finish])
            readers = [r for whole in each[start].all_input_nodes for r in effects.readers(whole)]
            settled.append((min(*readers, nodes[0]), each[finish]))
    heads = {node: max(span[0], resume.next) for span in spans(graph) for node in span}
    for reader, wait in settled:
        heads[reader].prepend(wait)
    insert_call(gm, "resumed", tail.flush, before=nodes[0], communicates=True)
    for node in nodes:
        node.meta["deferred"] = True


def split_tail(gm: fx.GraphModule) -> Tail | None:
    """Moves the marked nodes of a finished graph into a graph of their own."""
    graph = gm.graph
    nodes = [node for node in graph.nodes if "deferred" in node.meta]
    if not nodes:
        return None
    tail: Tail = next(node.meta["tail"] for node in graph.nodes if "tail" in node.meta)
    effects = Effects(graph)
    found: dict[Any, dict[Any, fx.Node]] = bucketed(graph)
    early = [each[finish] for each in found.values() if each[finish] < each[start]]
    tail.waits = [node.meta["runtime"] for node in early]
    for node in nodes:
        if "slot" in node.meta and "lives_in" not in node.meta:
            meta = found[collective_of(node.all_input_nodes[0])][start].meta
            meta["holds"] = meta.get("holds", 0) + output_bytes(node)
            node.meta["elsewhere"] = True

    inner, inputs, _ = extract(nodes, [], [])
    written = {root for node in nodes if ir.is_write(node) for root in effects.roots(node)}
    for index, node in enumerate(inputs):
        value = node.meta.get("val")
        # By the next call, a rate has its next value, and the caller may have changed a result.
        is_rate = isinstance(value, Tensor) and not value.dim() and node not in written
        if is_rate or (isinstance(value, Tensor) and effects.is_returned(node)):
            tail.copied.add(index)
    module = graph_module(inner, gm)
    tail.run = module.forward
    memory = predict_memory(module)
    held = [buffer for node in nodes for buffer in buffers(node)]
    needs: Any = {"buffers": held, "workspace": memory.peak - memory.before[0]}
    insert_call(gm, "put_off", tail.put_off, (inputs,), before=nodes[0], transfer=tail, **needs)
    erase(nodes)
    gm.recompile()
    return tail
