"""Lets a rank that fails midway through a graph finish its communication, so that no peer waits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from spmd._torch.shapes import symbols_of
from spmd.comm import channel
from spmd.ir.collectives import communicates, exchange_counts, return_rows, send_rows, wait
from spmd.ir.nodes import RuntimeCall, insert_call
from spmd.ir.sizes import expression


def _function(node: fx.Node) -> Any:
    return node.meta.get("runtime", node.target)


def _stand_in(node: fx.Node) -> Any:
    """A function that makes zeros like the node's value, from the values of the size symbols."""
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        shape = [expression(size) for size in value.shape]
        return functools.partial(_zeros, node.name, shape, value.dtype, value.device)
    size = expression(value) if isinstance(value, int | torch.SymInt) else sympy.nan
    return lambda sizes, results: int(size.xreplace(sizes))


def _zeros(name: str, shape: list[Any], dtype: Any, device: Any, sizes: Any, results: Any) -> Any:
    if name in results:  # a wait needs the very tensor that its start gave
        return results.pop(name)
    return torch.zeros([int(size.xreplace(sizes)) for size in shape], dtype=dtype, device=device)


class Drain:
    """Counts a graph's communication as it runs, and can run the rest of it on zeros.

    The ranks have agreed on how many rows a routing sends, so those counts are kept, by name.
    """

    def __init__(self, nodes: Iterable[fx.Node]) -> None:
        calls = list(filter(communicates, nodes))
        sent = [arg.meta.get("val") for node in calls for arg in node.all_input_nodes]
        self._symbols = symbols_of(sent)
        self._arriving: dict[str, sympy.Expr] = {}  # the symbol of the rows that arrive
        for node in calls:
            if node.target in (send_rows, return_rows):
                rows, counts = node.all_input_nodes[:2]
                arrived = node if node.target is send_rows else rows
                self._arriving[counts.name] = expression(arrived.meta["val"].shape[0])

        def stand_in(node: fx.Node) -> Any:
            name = node.name
            return (lambda *_: self._counts[name]) if name in self._arriving else _stand_in(node)

        self._calls = [
            (node.name, _function(node), fx.map_arg((node.args, node.kwargs), stand_in))
            for node in calls
        ]
        self.reset()

    def instrument(self, gm: fx.GraphModule) -> None:
        """Has the graph count its calls, and tell the watchdog when it waits."""
        for node in list(filter(communicates, gm.graph.nodes)):
            if node.op == "call_module":  # replaced, as other copies of the graph share the module
                name: Any = node.target
                counted = functools.partial(self._counted, _function(node))
                gm.add_module(name, RuntimeCall(counted, gm.get_submodule(name).name))  # type: ignore[arg-type]
                continue
            with gm.graph.inserting_before(node):
                insert_call(gm, "starting", self._start)
            with gm.graph.inserting_after(node):
                if any(user.target is wait for user in node.users):
                    insert_call(gm, "finished", functools.partial(self._hold, node.name), (node,))
                else:
                    start = node.all_input_nodes[0].name if node.target is wait else None
                    insert_call(gm, "finished", functools.partial(self._finish, start))
                if node.target is exchange_counts:
                    insert_call(gm, "counted", functools.partial(self._keep, node.name), (node,))
        gm.recompile()

    def __deepcopy__(self, memo: dict[int, Any]) -> Drain:
        return self

    def reset(self, counts: dict[str, Tensor] | None = None) -> None:
        """The graphs that a microbatch passes through share their `counts`."""
        self.started = self.finished = 0
        self._counts = {} if counts is None else counts
        self._in_flight: dict[str | None, Any] = {}  # what each start gave, until its wait
        self._watchdog = channel().watchdog

    def _start(self) -> None:
        self.started += 1
        self._watchdog.start_wait()

    def _finish(self, start: str | None = None) -> None:
        self.finished += 1
        self._watchdog.end_wait()
        self._in_flight.pop(start, None)

    def _hold(self, start: str, result: Tensor) -> None:
        """torch keeps a collective's buffers until the tensor that it gave is waited for."""
        self._in_flight[start] = result
        self._finish()

    def _keep(self, name: str, counts: Tensor) -> None:
        self._counts[name] = counts

    def _counted(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._start()
        result = function(*args, **kwargs)
        self._finish()
        return result

    def run_the_rest(self, sizes: Mapping[Any, int], all_have_stopped: bool = False) -> None:
        """Makes the calls that have not started. Raises if another size depends on data.

        If all ranks have stopped at the same place, any value will do for such a size.
        """
        guesses = dict.fromkeys(self._symbols, 1) if all_have_stopped else {}
        known = {symbol: sympy.Integer(size) for symbol, size in {**guesses, **sizes}.items()}
        results, self._in_flight = self._in_flight, {}
        for name, function, arguments in self._calls[self.started :]:
            for key in self._arriving.keys() & self._counts.keys():
                known[self._arriving[key]] = sympy.Integer(int(self._counts[key][1].sum()))
            args, kwargs = fx.node.map_aggregate(
                arguments, lambda arg: arg(known, results) if callable(arg) else arg
            )
            results[name] = self._counted(function, *args, **kwargs)
            if function is exchange_counts:
                self._keep(name, results[name])
