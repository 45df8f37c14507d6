"""Records `torch.cond` and `flex_attention` as nodes that hold their functions as graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch import flex, tracing
from spmd.capture.aten.autocast import autocast
from spmd.capture.aten.builder import same_sizes
from spmd.capture.aten.subgraphs import Differentiable, Subgraphs, is_tensor
from spmd.capture.inputs import Inputs
from spmd.capture.python.scalars import pinned
from spmd.ir.calls import Body
from spmd.ir.nodes import wide_dtype

_USE_IF = "Write it with Python's `if`, which a compiled step follows."
_COMPUTE_FIRST = "Do that before the call, and index the resulting tensor in the function."


def _choice(name: str, graphs: Sequence[fx.GraphModule]) -> Body:
    """Its first tensor says which graph gets the other operands."""

    def run(graph: fx.GraphModule, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        results = graph.forward(*tensors[1:], *numbers)
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    return Body(
        name,
        lambda tensors, numbers: run(graphs[not tensors[0]], tensors, numbers),
        functools.partial(run, graphs[0]),
    )


def _kinds(tensors: Sequence[Tensor]) -> list[Any]:
    return [(each.dtype, each.device) for each in tensors]


class HigherOrderOps:
    """`modes` are the trace's function modes, which are off while one of their handlers runs."""

    def __init__(self, inputs: Inputs, modes: Sequence[Any]) -> None:
        self._inputs, self._modes = inputs, modes
        self.handlers = {tracing.COND: self._cond, flex.OP: self._flex_attention}

    def _cond(self, pred: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        if not isinstance(pred, Tensor):  # a test of sizes, which in the plain step is a bool
            with self._modes[0], self._modes[1]:
                return (if_true if pred else if_false)(*operands)
        inside = Subgraphs(self._inputs, "torch.cond", _USE_IF)
        sides, checks, trees = [], [], []
        for function in (if_true, if_false):
            with inside.recording(*self._modes):
                leaves, rebuild = tracing.flattened(function(*operands))
            sides.append([inside.lift(each) for each in leaves if isinstance(each, Tensor)])
            trees.append(rebuild([... if isinstance(each, Tensor) else each for each in leaves]))
            checks.append(inside.take_checks())
        shapes = (same_sizes(a.shape, b.shape) for a, b in zip(*sides, strict=True))
        if trees[0] != trees[1] or _kinds(sides[0]) != _kinds(sides[1]) or not all(shapes):
            inside.refuse("returns results of different shapes, dtypes or values")
        results = [list(map(inside.node, side)) for side in sides]
        used = inside.operands([node for each in (*results, *checks) for node in each])
        graphs = [inside.graph(used, *each) for each in zip(results, checks, strict=True)]
        forward = _choice("torch.cond", graphs)
        tensors, numbers = inside.values(used)
        if trained := inside.trained(used):
            # As in torch, the backward pass runs the side again, and the other's tensors get zeros.
            grads = [torch.empty_like(each) for each in sides[0]]
            wanted, given = [each.inner for each in trained], list(map(inside.node, grads))
            with inside.recording(*self._modes[:1]):
                found = [inside.gradients(side, grads, wanted) for side in sides]
            inside.take_checks()
            results = [list(map(inside.node, each)) for each in found]
            needed = inside.operands(results[0] + results[1], given)
            graphs = [inside.graph(given + needed, each) for each in results]
            backward, (saved, sizes) = _choice("torch.cond", graphs), inside.values(needed)
            outputs = Differentiable.apply(
                lambda: (inside.call(forward, [pred, *tensors], numbers), [pred, *saved]),
                lambda kept, grads: inside.call(backward, [kept[0], *grads, *kept[1:]], sizes),
                *(each.outer for each in trained),
            )
        else:
            outputs = inside.call(forward, [pred, *tensors], numbers)
        remaining = iter(outputs)
        return rebuild([next(remaining) if isinstance(each, Tensor) else each for each in leaves])

    def _flex_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Callable[..., Tensor],
        block_mask: tuple[Any, ...],
        scale: Any,
        options: dict[str, Any],
        score_args: tuple[Any, ...],
        mask_args: tuple[Any, ...],
    ) -> Any:
        qkv = [autocast(each) for each in (query, key, value)]
        # The functions look their row and head up in these, which are split as the query is.
        places = [torch.arange(n, dtype=torch.int32, device=query.device) for n in query.shape[:2]]
        inside = Subgraphs(
            self._inputs, "a function of flex_attention", _COMPUTE_FIRST, flex.indexed
        )
        score, grad = (query.new_empty((), dtype=wide_dtype(query.dtype)) for _ in range(2))
        at = [query.new_empty((), dtype=torch.int32) for _ in range(4)]
        inputs, of_grad = [inside.node(each) for each in (score, *at)], inside.node(grad)
        with flex.indexing(), inside.recording(*self._modes):
            position = places[0][at[0]], places[1][at[1]], *at[2:]
            is_seen = block_mask[-1](*position, *mask_args)
            new = score_mod(score.requires_grad_(torch.is_grad_enabled()), *position, *score_args)
        is_seen, new = inside.lift(is_seen), inside.lift(new)
        mask, scored = inside.node(is_seen), inside.node(new)
        of_mask, of_score = inside.operands([mask], inputs), inside.operands([scored], inputs)
        trained, joint = inside.trained(of_score), None
        if trained or (torch.is_grad_enabled() and any(each.requires_grad for each in qkv)):
            with inside.recording(*self._modes[:1]):
                found = inside.gradients([new], [grad], [score, *(t.inner for t in trained)])
            first, *others = map(inside.node, found)
            of_score = inside.operands([scored, first, *others], [*inputs, of_grad])
            by_node = {each.node: other for each, other in zip(trained, others, strict=True)}
            if len(by_node) < len(trained):
                inside.refuse("trains two tensors that share memory")
            results = [first, *[None] * 4, *map(by_node.get, of_score)]
            joint = inside.graph([*inputs, of_grad, *of_score], results)
        if inside.take_checks():
            inside.refuse("checks a tensor's values")

        layout = [*block_mask[2:-1]]
        blocks = [each for each in layout if isinstance(each, Tensor)]
        kernel = flex.kernel(
            inside.graph(inputs + of_score, scored),
            joint,
            inside.graph(inputs[1:] + of_mask, mask),
            tuple(... if isinstance(each, Tensor) else pinned(each) for each in layout),
            tuple(tuple(map(is_tensor, nodes)) for nodes in (of_score, of_mask)),
            float(scale),
            tracing.tree_map(pinned, dict(options)),
        )
        captured, numbers = inside.values(of_score + of_mask)
        letters = dict(zip(map(inside.node, places), "bh", strict=True))
        terms = ["bh__"] * 3 + ["bh".ljust(each.dim(), "_") for each in blocks]
        nodes = filter(is_tensor, of_score + of_mask)
        terms += [letters.get(node) or "_" * node.meta["val"].dim() for node in nodes]
        sizes = (pair for each in blocks for pair in zip(each.shape, query.shape[:2], strict=False))
        splits = all(each.dim() > 2 for each in blocks) and all(a == 1 or a == b for a, b in sizes)

        def body(run: Any, fake: Any, more: list[str], results: list[str]) -> Body:
            formula = f"{','.join(terms + more)}->{','.join(results)}" if splits else None
            return Body("flex_attention", run, fake, formula=formula)

        def forward() -> Any:
            tensors = [*qkv, *blocks, *captured]
            op = body(kernel.forward, kernel.fake_forward, [], ["bh__", "bh_", "bh_"])
            results = inside.call(op, tensors, numbers)
            return results, [*tensors, *results[:2]]

        trained.sort(key=lambda each: of_score.index(each.node))
        whole = ["_" * each.outer.dim() for each in trained]

        def backward(saved: Any, grads: Any) -> Any:
            more = ["bh__", "bh_"] * 2
            op = body(kernel.backward, kernel.fake_backward, more, ["bh__"] * 3 + whole)
            return inside.call(op, [*saved, *grads[:2]], numbers)

        if joint is None:
            return tuple(forward()[0])
        out, lse, peak = Differentiable.apply(forward, backward, *qkv, *(t.outer for t in trained))
        return out, lse, peak.detach()
