"""Follows a product through the forward and backward passes, with each op's result as terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import fx

from spmd.ir import Role, head, role_of
from spmd.ir.extents import extent, product, shape_of
from spmd.ir.nodes import ancestors, is_full_of, look_through, permutation
from spmd.partition.call import Call, origin
from spmd.partition.rules.elementwise import MEAN, NONE
from spmd.partition.rules.shapes import dims_of
from spmd.passes.fuse.head_rows import Path, Permutation, Slice, Value, is_constant
from spmd.passes.fuse.head_terms import Algebra, Terms, require

aten = torch.ops.aten

RESHAPES = ("reshape", "view", "unsqueeze", "squeeze")
COPIES = ("_to_copy", "clone", "alias", "detach")
PERMUTES = ("t", "transpose", "permute")


def matrix_of(node: fx.Node) -> tuple[fx.Node, bool]:
    """The matrix that the node is a view of, or repeats for a batch, and if it is transposed."""
    call, value = Call(node), node.meta["val"]
    if call.name in (*PERMUTES, *RESHAPES, "expand") and call["self"].ndim > 1 < value.ndim:
        source, is_transposed = matrix_of(call.operands[0])
        if call.name in PERMUTES:
            if permutation(node) == [*range(value.ndim - 2), value.ndim - 1, value.ndim - 2]:
                return source, not is_transposed
        elif call.input_shapes[0][-2:] == shape_of(value)[-2:]:
            return source, is_transposed
    return node, False


def _without(shape: Any, dim: int) -> list[Any]:
    return [*shape[:dim], *shape[dim + 1 :]]


def _rows(node: fx.Node, terms: Terms) -> list[Any]:
    """The shape of the value's rows."""
    return _without(node.meta["val"].shape, terms.dim)


def _before(path: Path | None, move: Slice | Permutation) -> Path | None:
    """The path without its last move, which must be this one."""
    if path is None or move.is_idle:
        return path
    require(path[-1:] == (move,))
    return path[:-1]


class Logits:
    """Raises `NoMatch` unless the op can give all that the step makes of the product.

    It changes no node of the step. Each method named for ops gives terms, or a value for each row.
    """

    def __init__(self, product: fx.Node, algebra: Algebra) -> None:
        self.replaced: dict[fx.Node, fx.Node] = {}
        self.gradients: list[tuple[fx.Node, str, Terms]] = []  # each with the op's name for it
        self._algebra, self._rows = algebra, algebra.rows
        self._x, self._weight = (matrix_of(each) for each in Call(product).operands[-2:])
        self._terms = {product: Terms(product.meta["val"].ndim - 1, {"t": 1}, path=())}
        self._log_sums: dict[fx.Node, Path | None] = {}
        followed = {product}
        for node in list(product.graph.nodes):
            if not followed.isdisjoint(node.all_input_nodes):
                self._rows.place = node
                self._visit(node)
                followed |= {node} & self._terms.keys()
        require(all(algebra.is_current(terms) for *_, terms in self.gradients))

    def _visit(self, node: fx.Node) -> None:
        call = Call(node)
        require(call.name in self._METHODS)
        result = self._METHODS[call.name](self, call)
        if isinstance(result, Terms):
            value = node.meta["val"]
            # Casts are left out, and one to eight bits does more than round.
            require(value.is_floating_point() and 1 < value.itemsize <= self._rows.dtype.itemsize)
            self._terms[node] = result
        elif isinstance(result, tuple):
            for item in node.users:
                self._replace(item, result[item.args[1]])  # type: ignore[index]
        elif result is not None:
            self._replace(node, result)

    def _replace(self, node: fx.Node, value: Value) -> None:
        like = node.meta["val"]
        self.replaced[node] = self._rows.cast(self._rows.shaped(value, like.shape), like.dtype)

    def _of(self, node: Any, dim: int | None = None) -> Terms:
        """A gradient may start from nothing but zeros and labels, so that is followed back."""
        if node not in self._terms:
            require(isinstance(node, fx.Node))
            self._visit(node)
        terms = self._terms.get(node)
        require(terms is not None and self._algebra.is_current(terms))
        assert terms is not None
        require(dim is None or dim % node.meta["val"].ndim == terms.dim)
        return terms

    def _whole(self, node: Any, dim: int | None = None) -> Terms:
        """As `_of`, unless zeros have been put back for classes that were cut off."""
        terms = self._of(node, dim)
        require(node.meta["val"].shape[terms.dim] == self._algebra.classes)
        return terms

    def _per_row(self, node: Any, shape: Any) -> Value:
        if not isinstance(node, fx.Node):
            require(isinstance(node, int | float))
            return node
        require(isinstance(node.meta["val"], torch.Tensor) and not node.meta["val"].is_complex())
        node = self._rows.cast(node, self._rows.dtype)
        if set(shape_of(node.meta["val"])) <= {1} and _is_shared(node, 0):
            return self._rows.reshape(node, [])
        return node if is_constant(node) else self._rows.flat(self._rows.expand(node, shape))

    def _operands(self, call: Call) -> list[Any]:
        """Of a pointwise op: terms, a vector over the classes in a tuple, or a value per row."""
        shape = list(call.outputs[0].shape)  # type: ignore[union-attr]
        given = [call.arguments[name] for name in ("self", "other")]
        known = [self._terms[each].dim for each in given if each in self._terms]
        dim = known[0] if known else self._of(given[0]).dim
        require(all(each.meta["val"].ndim == len(shape) for each in given if each in self._terms))
        found: list[Any] = []
        for each in given:
            value = each.meta["val"] if isinstance(each, fx.Node) else None
            sizes = shape_of(value) if isinstance(value, torch.Tensor) else ()
            sizes = (*[1] * (len(shape) - len(sizes)), *sizes)
            if each not in self._terms and sizes[dim] == 1:
                found.append(self._per_row(each, [*shape[:dim], 1, *shape[dim + 1 :]]))
            elif (
                each not in self._terms and set(_without(sizes, dim)) <= {1} and _is_shared(each, 1)
            ):
                found.append((self._rows.flat(each),))
            else:
                require(sizes == tuple(map(extent, shape)))
                found.append(self._of(each, dim))
        return found

    # Arithmetic

    def _copy(self, call: Call) -> Terms:
        require(call["self"].device == call.node.meta["val"].device)
        return self._of(call.operands[0])

    def _neg(self, call: Call) -> Terms:
        return self._algebra.scaled(self._of(call.operands[0]), -1)

    def _mul(self, call: Call) -> Terms:
        algebra, (a, b) = self._algebra, self._operands(call)
        if call.name == "div":
            require(not isinstance(b, Terms | tuple) and b != 0 and not call.get("rounding_mode"))
            b = self._rows.inverse(b)
        a, b = (a, b) if isinstance(a, Terms) else (b, a)
        if not isinstance(b, Terms | tuple):
            return algebra.scaled(a, b)
        require(call.output_shapes[0][a.dim] == algebra.classes)
        if isinstance(b, tuple):
            vector = self._rows.cast(b[0], self._rows.dtype)
            require(algebra.class_weight in (None, vector))
            algebra.class_weight, b = vector, Terms(a.dim, {"c": 1})
        return algebra.mul(a, b)

    def _add(self, call: Call) -> Terms:
        algebra, (a, b) = self._algebra, self._operands(call)
        require(call.arguments["alpha"] == 1)
        if call.name == "sub":
            require(not isinstance(a, tuple) and not isinstance(b, tuple))
            if isinstance(a, Terms) and a.only("t") is not None and self._is_log_sum(call, a):
                return algebra.softmax(a, "l")
            b = algebra.scaled(b, -1) if isinstance(b, Terms) else self._rows.mul(b, -1)
        a, b = (a, b) if isinstance(a, Terms) else (b, a)
        if isinstance(b, tuple):
            require(algebra.bias is None and algebra.inner is None and a.only("t") == 1)
            algebra.bias = b[0]
            return algebra.redefined(a, 1)
        if not isinstance(b, Terms):
            require(call.output_shapes[0][a.dim] == algebra.classes)
            b = Terms(a.dim, {"": b})
        return algebra.add(a, b)

    def _is_log_sum(self, call: Call, terms: Terms) -> bool:
        """Whether what is subtracted is each row's own `logsumexp`."""
        other, shape = call.operands[1], list(call.output_shapes[0])
        shape[terms.dim] = 1
        fits = list(call.input_shapes[1]) == shape
        while isinstance(other, fx.Node) and Call(other).name in RESHAPES:
            other = other.args[0]
        return fits and other in self._log_sums and self._log_sums[other] == terms.path

    def _exp(self, call: Call) -> Terms:
        require((terms := self._of(call.operands[0])).only("l") == 1)
        return replace(terms, dense={"p": 1})

    def _tanh(self, call: Call) -> Terms:
        require(self._algebra.inner is None)
        self._algebra.inner = (terms := self._of(call.operands[0])).only("t")
        return self._algebra.redefined(terms, 1)

    def _tanh_backward(self, call: Call) -> Terms:
        capped = self._whole(call.operands[1])
        gradient = self._of(call.operands[0], capped.dim)
        require(self._algebra.inner is not None and capped.only("t") == 1)
        require(not gradient.through_cap)
        return replace(self._algebra.add(gradient, replace(capped, dense={})), through_cap=True)

    def _softmax(self, call: Call) -> Terms:
        terms = self._of(call.operands[0], call["dim"])
        return self._algebra.softmax(terms, "l" if call.name == "_log_softmax" else "p")

    def _softmax_backward(self, call: Call) -> Terms:
        algebra, is_log = self._algebra, "log" in call.name
        gradient, result = (self._whole(each, call["dim"]) for each in call.operands)
        require(result.only("l" if is_log else "p") == 1)
        p = replace(result, dense={"p": 1})
        gradient = gradient if is_log else algebra.mul(gradient, p)
        return algebra.add(gradient, algebra.scaled(p, self._rows.mul(algebra.sum(gradient), -1)))

    # Reductions

    def _logsumexp(self, call: Call) -> Value:
        require(len(call["dim"]) == 1)
        terms = self._of(call.operands[0], call["dim"][0])
        require(terms.only("t") is not None)
        self._log_sums[call.node] = terms.path
        return self._algebra.log_sum_exp(self._algebra.softmax(terms, "l"))

    def _sum(self, call: Call) -> Value:
        source, ndim = call.operands[0], call["self"].ndim
        terms, dims = self._of(source), dims_of(call.get("dim"), ndim)
        require(call.node.meta["val"].is_floating_point())
        if terms.dim not in dims:
            require(call.name == "sum" and len(dims) == ndim - 1)
            return self._gradient(call, "bias", terms)
        total = self._algebra.sum(self._whole(source))
        total = self._rows.mul(total, 1 / self._algebra.classes if call.name == "mean" else 1)
        if not (others := [dim - (dim > terms.dim) for dim in sorted(dims - {terms.dim})]):
            return total
        op = aten.mean.dim if call.name == "mean" else aten.sum.dim_IntList
        return self._rows(op, self._rows.shaped(total, _rows(source, terms)), others)

    def _argmax(self, call: Call) -> Any:
        require(call.get("dim") is not None)
        algebra, terms = self._algebra, self._whole(call.operands[0], call["dim"])
        factor = terms.only("t")
        if call.name == "argmax" and 1 in (terms.only("l"), terms.only("p")):
            factor = algebra.scale
        require(isinstance(factor, int | float) and factor > 0)
        best, where = (algebra.statistic(terms, i, "argmax") for i in (head.BEST, head.BEST_CLASS))
        return where if call.name == "argmax" else (self._rows.mul(best, factor), where)

    def _labels(self, index: fx.Node, like: fx.Node, dim: int) -> fx.Node:
        shape = list(shape_of(like.meta["val"]))
        shape[dim] = 1
        require(list(shape_of(index.meta["val"])) == shape and index not in self._terms)
        return self._rows.flat(self._rows.cast(index, torch.int64))

    def _gather(self, call: Call) -> Value:
        source, index = call.operands
        terms = self._whole(source, call["dim"])
        return self._algebra.pick(terms, self._labels(index, source, terms.dim))

    def _scatter_add(self, call: Call) -> Terms:
        base, index, values = call.operands
        dim = call["dim"] % call["self"].ndim
        require(is_full_of(base, 0))
        require(call.input_shapes[1] == call.input_shapes[2])
        require(call.input_shapes[0][dim] == self._algebra.classes)
        one_hot = self._labels(index, base, dim), self._per_row(values, call["src"].shape)
        return Terms(dim, one_hot=(one_hot,))

    def _targets(self, call: Call) -> tuple[fx.Node, Callable[[Value], fx.Node]]:
        """A loss's labels, and what weighs a value by each row's class."""
        rows, weight = self._rows, call.arguments["weight"]
        self._whole(call.arguments["self"], 1)
        target = rows.flat(call.arguments["target"])
        ignored = rows(aten.eq.Scalar, target, call["ignore_index"])
        if weight is not None:
            classes = rows(aten.masked_fill.Scalar, target, ignored, 0)
            weight = rows(aten.index_select.default, rows.cast(weight, rows.dtype), 0, classes)

        def weighed(value: Value) -> fx.Node:
            value = rows.shaped(rows.mul(value, weight or 1), target.meta["val"].shape)
            return rows(aten.masked_fill.Scalar, value, ignored, 0)

        return rows(aten.masked_fill.Scalar, target, ignored, head.NO_LABEL), weighed

    def _nll_loss(self, call: Call) -> tuple[Value, Value]:
        rows, (labels, weighed) = self._rows, self._targets(call)
        each = weighed(rows.mul(self._algebra.pick(self._of(call.operands[0]), labels), -1))
        if call["reduction"] == NONE:
            return each, 0
        total, count = (rows(aten.sum.default, value) for value in (each, weighed(1)))
        return rows(aten.div.Tensor, total, count) if call["reduction"] == MEAN else total, count

    def _nll_loss_backward(self, call: Call) -> Terms:
        rows, (labels, weighed) = self._rows, self._targets(call)
        gradient = self._per_row(call.operands[0], call["target"].shape)
        if call["reduction"] == MEAN:
            count = rows.cast(call.arguments["total_weight"], rows.dtype)
            gradient = rows(aten.div.Tensor, gradient, count)
        return Terms(1, one_hot=((labels, weighed(rows.mul(gradient, -1))),))

    # The product's own gradients

    def _product(self, call: Call) -> None:
        left, right = call.operands
        require((left in self._terms) != (right in self._terms))
        (x, _), (weight, is_transposed) = self._x, self._weight
        terms = self._of(left if left in self._terms else right)
        is_last = terms.dim == len(call.input_shapes[0]) - 1
        if left in self._terms and is_last:
            require(matrix_of(right) == (weight, not is_transposed))
            return self._gradient(call, "x", terms)
        require(call.name == "mm")
        if left in self._terms:
            require(matrix_of(right) == self._x)
            return self._gradient(call, "weight", terms)
        require(is_last and matrix_of(left) == (x, not self._x[1]))
        return self._gradient(call, "transposed weight", terms)

    def _gradient(self, call: Call, name: str, terms: Terms) -> None:
        require(terms.path == ())
        self.gradients.append((call.node, name, terms))

    # Views, and their gradients

    def _reshape(self, call: Call) -> Terms:
        terms, old, new = self._of(call.operands[0]), call.input_shapes[0], call.output_shapes[0]
        require(call["self"].dtype == call.node.meta["val"].dtype)
        tail = old[terms.dim], product(old[terms.dim + 1 :])
        dims = [dim for dim in range(len(new)) if (new[dim], product(new[dim + 1 :])) == tail]
        require(dims)
        return replace(terms, dim=dims[-1])

    def _expand(self, call: Call) -> Terms:
        shape, given = list(call.node.meta["val"].shape), call.input_shapes[0]
        given = (*[1] * (len(shape) - len(given)), *given)
        pairs = enumerate(zip(given, call.output_shapes[0], strict=True))
        dims = [dim for dim, sizes in pairs if sizes == (1, self._algebra.classes)]
        require(dims and call.operands[0] not in self._terms)
        shape[dims[-1]] = 1
        return Terms(dims[-1], {"": self._per_row(call.operands[0], shape)})

    def _moved(self, terms: Terms, move: Slice | Permutation) -> Terms:
        if move.is_idle:
            return terms
        apply = functools.partial(move.apply, self._rows)
        moved = terms.mapped(lambda each: each if is_constant(each) else apply(each), apply)
        if terms.path is None:
            return moved
        is_back = isinstance(move, Permutation) and terms.path[-1:] == (move.inverse,)
        return replace(moved, path=terms.path[:-1] if is_back else (*terms.path, move))

    def _permute(self, call: Call) -> Terms:
        terms, order = self._of(call.operands[0]), permutation(call.node) or []
        others = [dim - (dim > terms.dim) for dim in order if dim != terms.dim]
        moved = self._moved(terms, Permutation.of(_rows(call.operands[0], terms), others))
        return replace(moved, dim=order.index(terms.dim))

    def _slice(self, call: Call) -> Terms:
        """A slice or a selection, or the gradient of one."""
        terms, is_backward = self._of(call.operands[0]), call.name.endswith("backward")
        values = call.inputs[0], call.outputs[0]
        whole, piece = (each.shape for each in values[:: -1 if is_backward else 1])  # type: ignore[union-attr]
        dim, classes = call["dim"] % len(whole), terms.dim
        bounds: tuple[Any, ...]
        if call.name.startswith("select"):
            classes += is_backward and dim <= classes
            require(dim != classes)
            start = call["index"]
            length, bounds = 1, (start, None if extent(start) == -1 else start + 1)
        else:
            start = 0 if call["start"] is None else call["start"]
            length, bounds = piece[dim], (start, call["end"], call["step"])
        if dim == classes:
            return self._slice_classes(call, terms, Slice.of(whole, dim, length, *bounds))
        move = Slice.of(_without(whole, classes), dim - (dim > classes), length, *bounds)
        if not is_backward:
            lost = call.name == "select" and dim < classes
            return replace(self._moved(terms, move), dim=classes - lost)
        if not move.is_idle:
            undo = functools.partial(move.undo, self._rows)
            terms = terms.mapped(undo, lambda labels: undo(labels, head.NO_LABEL))
        return replace(terms, dim=classes, path=_before(terms.path, move))

    def _slice_classes(self, call: Call, terms: Terms, move: Slice) -> Terms:
        """A vocabulary may be padded: the op then takes the weight's first rows."""
        algebra = self._algebra
        if move.is_idle:
            return terms
        require((move.start, move.step) == (0, 1) and isinstance(move.length, int))
        if call.name == "slice":
            require(move.length > 1 and algebra.class_weight is None)
            algebra.classes = move.length
            return algebra.redefined(terms, terms.only("t"))
        require(move.length == algebra.classes)
        return terms

    def _cat(self, call: Call) -> Terms:
        """The gradient of a loop over pieces of the logits."""
        rows, shape = self._rows, call.node.meta["val"].shape
        pieces, dim = [self._whole(each) for each in call.operands], call["dim"] % len(shape)
        require(len({(each.dim, each.through_cap) for each in pieces}) == 1)
        classes = pieces[0].dim + (call.name == "stack" and dim <= pieces[0].dim)
        require(dim != classes)
        whole, along = _without(shape, classes), dim - (dim > classes)
        shapes, paths, start = [], set(), 0
        for value, terms in zip(call.inputs, pieces, strict=True):
            length = 1 if call.name == "stack" else value.shape[dim]  # type: ignore[union-attr]
            paths.add(_before(terms.path, Slice.of(whole, along, length, start, start + length)))
            shapes.append([*whole[:along], length, *whole[along + 1 :]])
            start += length
        require(len(paths := paths - {None}) <= 1)

        def joined(values: Any) -> fx.Node:
            parts = [rows.shaped(*pair) for pair in zip(values, shapes, strict=True)]
            return rows.flat(rows(aten.cat.default, parts, along))

        def one_hot(index: int) -> tuple[fx.Node, fx.Node]:
            none = (rows.full([math.prod(each)], head.NO_LABEL, torch.int64) for each in shapes)
            pairs = zip(pieces, none, strict=True)
            found = [(*terms.one_hot[index:], (labels, 0))[0] for terms, labels in pairs]
            return joined(labels for labels, _ in found), joined(each for _, each in found)

        letters = dict.fromkeys(each for terms in pieces for each in terms.dense)
        return Terms(
            classes,
            {each: joined(terms.dense.get(each, 0) for terms in pieces) for each in letters},
            tuple(map(one_hot, range(max(len(terms.one_hot) for terms in pieces)))),
            next(iter(paths), None),
            max(terms.version for terms in pieces),
            pieces[0].through_cap,
        )

    _METHODS: ClassVar[dict[str, Callable[..., Any]]] = {
        **dict.fromkeys(COPIES, _copy),
        **dict.fromkeys(RESHAPES, _reshape),
        **dict.fromkeys(PERMUTES, _permute),
        **dict.fromkeys(["slice", "slice_backward", "select", "select_backward"], _slice),
        **dict.fromkeys(["cat", "stack"], _cat),
        **dict.fromkeys(["mul", "div"], _mul),
        **dict.fromkeys(["add", "sub"], _add),
        **dict.fromkeys(["_softmax", "_log_softmax"], _softmax),
        "_softmax_backward_data": _softmax_backward,
        "_log_softmax_backward_data": _softmax_backward,
        **dict.fromkeys(["sum", "mean"], _sum),
        **dict.fromkeys(["argmax", "max"], _argmax),
        **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll_loss),
        **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _nll_loss_backward),
        **dict.fromkeys(["mm", "bmm"], _product),
        "expand": _expand,
        "neg": _neg,
        "exp": _exp,
        "tanh": _tanh,
        "tanh_backward": _tanh_backward,
        "logsumexp": _logsumexp,
        "gather": _gather,
        "scatter_add": _scatter_add,
    }


def _is_shared(node: Any, ndim: int) -> bool:
    """Whether all rows share this number or vector in any batch. One row's shapes do not tell."""
    if origin(node).phase == "backward":
        return False
    node = look_through(node, lambda each: Call(each).name in (*RESHAPES, *COPIES))
    sources = () if node.meta["val"].ndim <= ndim else ancestors([node])
    return Role.BATCH not in map(role_of, sources)
