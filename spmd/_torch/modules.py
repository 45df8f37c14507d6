"""The private tables of modules and optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own parameters and buffers, ties included."""
    for table in (module._parameters, module._buffers):
        yield from ((name, each) for name, each in list(table.items()) if each is not None)


def put_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or buffer."""
    table: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
    table[name] = tensor
    if isinstance(module, nn.RNNBase) and name in module._flat_weights_names:
        module._flat_weights[module._flat_weights_names.index(name)] = tensor


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def load_pre_hooks(module: nn.Module) -> list[Any]:
    return [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]


def plain_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer itself or, if it is a wrapper with no state of its own, those that it wraps."""
    own = vars(optimizer)
    inner = [each for each in own.values() if isinstance(each, Optimizer)]
    if inner and ("state" not in own or any(each.state is own["state"] for each in inner)):
        return [plain for each in inner for plain in plain_optimizers(each)]
    return [optimizer]


def add_optimizer_load_hook(optimizer: Optimizer, hook: Any, prepend: bool = False) -> None:
    """Adds a pre-hook once. A class that skips `Optimizer.__init__` has no table, and runs none."""
    table = vars(optimizer).get("_optimizer_load_state_dict_pre_hooks")
    if table is not None and hook not in table.values():
        optimizer.register_load_state_dict_pre_hook(hook, prepend=prepend)


def has_load_hooks(module: nn.Module) -> bool:
    """Whether it runs any besides spmd's and torch.nn's, which leave the values as they are."""
    hooks = [
        *load_pre_hooks(module),
        *module._load_state_dict_post_hooks.values(),
        type(module)._load_from_state_dict,
        type(module).load_state_dict,
    ]
    origins = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return not all(origin.startswith(("torch.nn.", "spmd.")) for origin in origins)
