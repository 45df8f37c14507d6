"""One stage of a `Pipe` as a module, with its share of the original's parameters and buffers."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from spmd._torch import tracing
from spmd._torch.tracing import graph_module
from spmd.partition.call import origin
from spmd.pipelining.manual.forward import ROOT, Traced, TracedStage, leaves, store
from spmd.pipelining.microbatches import is_random

_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def autocast_as_traced(traced: Traced) -> contextlib.AbstractContextManager[Any]:
    """A graph that was traced under autocast has its casts already."""
    return tracing.no_autocast() if traced.autocast else contextlib.nullcontext()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    result = nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        dropout_p=dropout_p,
        is_causal=is_causal,
        enable_gqa=query.size(1) != key.size(1),
        **options,
    )
    return result, None


def _on_device(gm: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    for node in graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
        if node.target is _CPU_ATTENTION and device.type != "cpu":
            node.target = _attention
    return graph_module(graph)


def _state_names(module: nn.Module) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for table in (module.named_parameters, module.named_buffers):
        for name, tensor in table(remove_duplicate=False):
            names.setdefault(id(tensor), []).append(name)
    return names


def _shares(traced: Traced, module: nn.Module) -> list[dict[str, Tensor]]:
    """Each stage's state under its original names. What no stage uses goes with its neighbour."""
    names = _state_names(module)
    shares: list[dict[str, Tensor]] = [{} for _ in traced.stages]
    holders: dict[int, list[int]] = {}
    for index, stage in enumerate(traced.stages):
        for node in stage.held:
            holders.setdefault(id(traced.value(node)), []).append(index)
    called = [
        {origin(node).module.removeprefix(ROOT)[1:] for node in stage.gm.graph.nodes}
        for stage in traced.stages
    ]
    latest = 0
    for path, owner in module.named_modules(remove_duplicate=False):
        own = [
            *owner.named_parameters(path, recurse=False, remove_duplicate=False),
            *owner.named_buffers(path, recurse=False, remove_duplicate=False),
        ]
        here = [index for index, modules in enumerate(called) if path and path in modules]
        for name, tensor in own:
            stages = holders.get(id(tensor)) or here[:1] or [latest]
            if len(names[id(tensor)]) > 1:  # each name of a tied tensor goes with its own module
                stages = [index for index in stages if index in here] or stages[:1]
            latest = stages[0]
            for index in stages:
                shares[index][name] = tensor
    for index, stage in enumerate(traced.stages):
        present = set(map(id, shares[index].values()))
        for tensor in map(traced.value, stage.held):
            if id(tensor) in names and id(tensor) not in present:
                shares[index][names[id(tensor)][0]] = tensor
    return shares


def stage_modules(traced: Traced, module: nn.Module) -> Iterator[StageModule]:
    saved = set(module.state_dict(keep_vars=True))
    for index, share in enumerate(_shares(traced, module)):
        yield StageModule(traced, index, share, saved)


class StageModule(nn.Module):
    """The first takes the module's arguments, and the last gives its result.

    Each of the others takes the tuple of tensors that the one before it gives.
    """

    def __init__(
        self, traced: Traced, index: int, state: dict[str, Tensor], saved: set[str]
    ) -> None:
        super().__init__()
        stage: TracedStage = traced.stages[index]
        names = {id(tensor): name for name, tensor in state.items()}
        for name, tensor in state.items():
            self._register(name, tensor, name in saved)
        paths: list[str] = []
        for tensor in map(traced.value, stage.held):
            paths.append(names.get(id(tensor), f"_constant{len(paths)}"))
            if id(tensor) not in names:
                self._register(paths[-1], tensor, False)
        self.train(traced.training)
        self._traced, self._index, self._paths = traced, index, paths
        self._graphs = {None: stage.gm}  # by device

    def _register(self, name: str, tensor: Tensor, is_saved: bool) -> None:
        owner: Any = self
        *path, leaf = name.split(".")
        for part in path:
            if part not in dict(owner.named_children()):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(leaf, tensor)
        else:
            owner.register_buffer(leaf, tensor, persistent=is_saved)

    def __deepcopy__(self, memo: dict[int, Any]) -> StageModule:
        memo.update({id(each): each for each in (self._traced, self._graphs)})
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        traced, given = self._traced, leaves(args, kwargs)
        if sorted(kwargs) != traced.keywords or len(given) != len(traced.examples):
            raise TypeError(
                f"The first stage was traced with {len(traced.examples)} values and the keywords "
                f"{traced.keywords}, but is given {len(given)} and {sorted(kwargs)}."
            )
        for ours, theirs in zip(map(_kind, traced.examples), map(_kind, given), strict=True):
            if ours != theirs:
                raise ValueError(
                    f"The first stage was traced on {ours}, but is given {theirs}.\n"
                    "  Give `pipeline` one microbatch as its example, and pass others like it."
                )
        return [given[position] for position in traced.positions.values()]

    def _check_mode(self, gm: fx.GraphModule) -> None:
        """A graph from training mode shows whether the mode mattered. One from eval mode cannot."""
        if self.training == self._traced.training:
            return
        if self.training or any(node.target is store or is_random(node) for node in gm.graph.nodes):
            traced, call = ("eval", "train") if self.training else ("training", "eval")
            raise RuntimeError(
                f"Stage {self._index} was traced in {traced} mode, and {call}() cannot change its "
                f"graph.\n  Call {call}() on the module, and then `pipeline` again."
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        traced = self._traced
        taken = self._arguments(args, kwargs) if self._index == 0 else list(args)
        held = [operator.attrgetter(path)(self) for path in self._paths]
        # A device that the trace baked in follows the stage's tensors.
        device = next((each.device for each in (*held, *taken) if each.ndim), None)
        if device not in self._graphs:
            self._graphs[device] = _on_device(self._graphs[None], device)  # type: ignore[index, arg-type]
        self._check_mode(self._graphs[None])
        with autocast_as_traced(traced):
            outputs = self._graphs[device](*held, *taken)  # type: ignore[index]
        if self._index == len(traced.stages) - 1:
            return traced.result(outputs)
        return tuple(each.contiguous() for each in outputs)


def _kind(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)
