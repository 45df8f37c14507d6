"""The private state of `DistributedDataParallel`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel


def unsupported_option(model: Any) -> str | None:
    """One that makes it do more than average all gradients over all ranks."""
    ignored = model.parameters_to_ignore
    options = {
        "a communication hook": model._comm_hooks or hasattr(model, "buffer_hook"),
        "`mixed_precision`": model.mixed_precision is not None,
        "a group of only some ranks": model.process_group.size() != dist.get_world_size(),
        "`Join` for uneven inputs": model._join_config.enable,
        "parameters to ignore": ignored and ignored & dict(model.module.named_parameters()).keys(),
    }
    return next((name for name, is_set in options.items() if is_set), None)


def moved_inputs(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments as it passes them on."""
    if not model.device_ids or not (args or kwargs):
        return args, kwargs
    device = torch.device(model.device_type, model.device_ids[0])
    (args,), (kwargs,) = _to_kwargs(args, kwargs, device, False)
    return args, kwargs


def ignored_buffers(root: nn.Module) -> Iterator[str]:
    """The names of the buffers that DDP has been told to leave to each rank."""
    yield from vars(root).get("_ddp_params_and_buffers_to_ignore", ())
    for path, model in root.named_modules():
        if isinstance(model, DistributedDataParallel):
            for name, _ in model.module.named_buffers():
                if not model.broadcast_buffers or name in model.parameters_to_ignore:
                    yield f"{path}.module.{name}".removeprefix(".")


def reduced_parameters(model: Any) -> list[Tensor]:
    return model._module_parameters


def drop_reducer(model: Any) -> None:
    """Frees its buckets, which are as large as all gradients. It then only calls its module."""
    model._use_python_reducer = True
    model.reducer = model.logger = None
    model._module_parameters = []
