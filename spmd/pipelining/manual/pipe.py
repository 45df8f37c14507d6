"""A module cut into stages, for a loop that the user writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from spmd.pipelining.manual.forward import (
    MultiUseParameterConfig,
    SplitOptions,
    Traced,
    leaves,
    stand_ins,
)
from spmd.pipelining.manual.stage import autocast_as_traced, stage_modules
from spmd.pipelining.marks import SplitPoint, check_names, checked_spec
from spmd.pipelining.messages import TensorMeta

_MOST_TRACES = 8  # besides the first; the oldest beyond this are dropped


@dataclass(frozen=True)
class PipeInfo:
    graph: fx.Graph  # the whole forward pass, with a `pipe_split` node at each cut
    num_stages: int
    has_loss_and_backward: bool  # whether one of the outputs is known to be the loss


class Pipe(nn.Module):
    """What `pipeline` returns. Calling it runs the stages in turn, and equals the module."""

    def __init__(
        self, module: nn.Module, traced: Traced, options: SplitOptions, loss_path: Any
    ) -> None:
        super().__init__()
        self.module = module
        self.num_stages = len(traced.stages)
        self._traces, self._options, self._loss_path = [traced], options, loss_path
        self._stages = list(stage_modules(traced, module))
        self._copies: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = stand_ins(self.module, args, kwargs)
        traced = next((each for each in self._traces if each.matches(arguments)), None)
        if traced is None:  # other shapes, or another mode
            traced = Traced(arguments, self._options)
            self._traces[1:] = [traced, *self._traces[1:_MOST_TRACES]]
        given = leaves(args, kwargs)
        values = [given[position] for position in traced.positions.values()]
        with autocast_as_traced(traced):
            for stage in traced.stages:
                values = stage.gm(*map(traced.value, stage.held), *values)
        return traced.result(values)

    def get_stage_module(self, i: int) -> nn.Module:
        """It shares the module's parameters and buffers, under their original names."""
        return self._stage(i, "i")

    def _stage(self, index: int, argument: str) -> nn.Module:
        if type(index) is not int or not 0 <= index < self.num_stages:
            raise ValueError(
                f"`{argument}` must be from 0 to {self.num_stages - 1}, not {index!r}."
            )
        return self._stages[index]

    def info(self) -> PipeInfo:
        return PipeInfo(self._traces[0].gm.graph, self.num_stages, self._loss_path is not None)

    def print_readable(self, print_output: bool = True) -> str:
        """Prints and returns each stage's code."""
        stages = enumerate(self._traces[0].stages)
        text = "\n\n".join(f"# Stage {index}\n{stage.gm.code.strip()}" for index, stage in stages)
        if print_output:
            print(text)
        return text

    def loss_fn(self, output: Any, target: Any = None) -> Tensor:
        """Picks the loss from the module's output. It serves as a schedule's `loss_fn`."""
        if self._loss_path is None:
            raise ValueError(
                "No output is known to be the loss. Give `pipeline` an `output_loss_value_spec`, "
                "or a LossWrapper."
            )
        return _pick(output, self._loss_path)

    def build_stage(
        self, stage_index: int, device: torch.device | str, group: dist.ProcessGroup | None = None
    ) -> Any:
        """Moves one stage to `device`, for a schedule of `torch.distributed.pipelining` to run."""
        # Imported late, as torch's pipelining is slow to import.
        from spmd.pipelining.manual.scheduled import Copies, ScheduledStage

        module, traced = self._stage(stage_index, "stage_index"), self._traces[0]
        if not dist.is_initialized():
            raise RuntimeError("build_stage needs a process group. Call init_process_group first.")
        if self._copies is None:
            names: dict[int, dict[int, str]] = {}
            for index, each in enumerate(self._stages):
                for name, parameter in each.named_parameters():
                    names.setdefault(id(parameter), {})[index] = name
            self._copies = Copies([each for each in names.values() if len(each) > 1])

        def examples(nodes: Sequence[fx.Node]) -> tuple[Tensor, ...]:
            blanks = (TensorMeta.of(node).empty({}, torch.device("meta")) for node in nodes)
            pairs = zip(blanks, nodes, strict=True)
            return tuple(blank.requires_grad_(node in traced.needs_grad) for blank, node in pairs)

        stage, is_last = traced.stages[stage_index], stage_index == self.num_stages - 1
        # Given these, torch runs no trial pass, whose blank tensors might be taken for indices.
        inputs = examples(stage.taken)
        outputs = (torch.empty((), device="meta"),) if is_last else examples(stage.given)
        arguments = stage_index, self.num_stages, torch.device(device), inputs, outputs
        return ScheduledStage(self._copies, module.to(device), *arguments, group=group)


def _pick(output: Any, path: Sequence[Any]) -> Any:
    for key in path:
        output = output[key]
    return output


def _marked(spec: Any) -> list[tuple[Any, ...]]:
    """The way to each True in a nest of booleans."""
    if isinstance(spec, Mapping | list | tuple):
        items = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        return [(key, *path) for key, item in items for path in _marked(item)]
    return [()] if spec is True else []


def _loss_path(spec: Any, traced: Traced) -> tuple[Any, ...] | None:
    if spec is None:
        return None
    paths = _marked(spec)
    try:
        loss = _pick(traced.captured.side_effects.result, paths[0]) if len(paths) == 1 else None
    except (LookupError, TypeError):
        loss = None
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            "`output_loss_value_spec` must mirror the module's output, with one True where that "
            f"has the loss, a tensor of one element. {spec!r} does not."
        )
    return paths[0]


def _replicated(spec: Any, module: nn.Module) -> Callable[[Tensor], bool]:
    config = MultiUseParameterConfig
    if spec is None or isinstance(spec, config):
        return lambda parameter: spec is config.REPLICATE
    if not isinstance(spec, Mapping) or not all(isinstance(each, config) for each in spec.values()):
        raise TypeError(
            "`multi_use_param_spec` must be a MultiUseParameterConfig, or map names of parameters "
            f"to them, not {spec!r}."
        )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    check_names(spec, parameters, "multi_use_param_spec", "parameter")
    chosen = {id(parameters[name]) for name, each in spec.items() if each is config.REPLICATE}
    return lambda parameter: id(parameter) in chosen


def pipeline(
    module: nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: Mapping[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
    split_policy: Callable[[fx.GraphModule], fx.GraphModule] | None = None,
    *,
    multi_use_param_spec: MultiUseParameterConfig | Mapping[str, Any] | None = None,
    output_loss_value_spec: Any = None,
) -> Pipe:
    """Traces the module on one microbatch, and cuts it into stages. The module is left as it is.

    Args:
        mb_args, mb_kwargs: One microbatch's arguments.
        split_spec: Cuts before or after the named submodules, besides those that are marked.
        split_policy: A function `gm -> gm` that adds `pipe_split` nodes to the traced graph.
        multi_use_param_spec: For parameters that several stages use. By default they are sent.
        output_loss_value_spec: Mirrors the module's output, with True in the place of the loss.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(mb_args, tuple | list):
        raise TypeError(f"`mb_args` must be a tuple such as (x,), not {type(mb_args).__name__}.")
    if not isinstance(mb_kwargs, Mapping | None):
        raise TypeError(f"`mb_kwargs` must be a dict, not {type(mb_kwargs).__name__}.")
    if split_spec is not None and split_policy is not None:
        raise ValueError("Give `split_spec` or `split_policy`, not both.")
    if split_policy is not None and not callable(split_policy):
        raise TypeError(f"`split_policy` must be a function gm -> gm, not {split_policy!r}.")
    spec = checked_spec({} if split_spec is None else split_spec, "split_spec")
    check_names(spec, dict(module.named_modules(remove_duplicate=False)), "split_spec", "submodule")
    options = SplitOptions(spec, split_policy, _replicated(multi_use_param_spec, module))
    traced = Traced(stand_ins(module, mb_args, mb_kwargs or {}), options)
    if output_loss_value_spec is None:
        output_loss_value_spec = getattr(module, "output_loss_value_spec", None)
    return Pipe(module, traced, options, _loss_path(output_loss_value_spec, traced))
