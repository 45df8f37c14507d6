"""Keeps a sharded model usable outside the step.

While it is being called, a torch function that is given a sharded weight gets the whole one. Ranks
ask for weights as they need them and serve each other until all have finished, so they may take
different paths (experts, generated lengths), and only the weights in use take memory.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spmd._torch.modules import forward_pre_hooks, load_pre_hooks, own_tensors
from spmd._torch.shapes import has_fake_mode
from spmd._torch.tensors import tree_leaves, tree_map_only, version
from spmd.comm import channel, deferred, shard_counts
from spmd.errors import RankError, SpmdError
from spmd.state import sources
from spmd.state.parameter_swap import current
from spmd.state.parts import check_loaded, is_distributed, part_of
from spmd.state.tensors import DistributedTensor, matching

_KEPT_BYTES = 512 << 20  # whole weights that `generate` keeps from one token to the next
_DONE = -1
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA_METHODS = {
    *("__set__", "__hash__", "__len__", "size", "dim", "numel", "nelement", "stride"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "requires_grad_"),
}

# Pickled models name `_Label`, `_Generate`, `_after_forward` and `_before_load`: keep those names.
_thread = threading.local()  # `.call` is the call in progress
_serials = itertools.count()  # tells apart models that were given the same name


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise SpmdError(
            "backward() reached a sharded parameter outside a compiled step.\n"
            "  Compute these gradients in a function decorated with spmd.compile."
        )


class _Call(TorchFunctionMode):
    """One outermost call of a module whose weights are sharded, or still in their files."""

    def __init__(self, module: nn.Module, label: _Label, room: int = 0) -> None:
        super().__init__()
        self.module, self.depth = module, 0
        self._label, self._room = label, room
        tensors = [*module.parameters(), *module.buffers()]
        self._sharded = [each for each in tensors if is_distributed(each)]
        self._parts: list[Any] = [part_of(each) for each in self._sharded]
        self._index = {id(each): i for i, each in enumerate(self._sharded)}
        held = sources.slots([module]) if any(each.is_meta for each in tensors) else {}
        bound = {id(t): sources.source_of(t, held[id(t)]) for t in tensors if t.is_meta}
        self._sources = {key: source for key, source in bound.items() if source}
        self._kept: dict[int, tuple[Tensor, Tensor, int]] = {}  # weight, whole value, its version
        self._passing: set[int] = set()
        self.failed = False

    def __bool__(self) -> bool:
        return bool(self._sharded or self._sources)

    def _ask(self, index: int) -> tuple[Tensor | None, bool]:
        """Gathers the weights that any rank wants. Returns this rank's, and whether any did."""
        activity = f"calling {self._label.name} outside the step"
        self.failed = True
        rows = channel().exchange(activity, [index, self._label.serial, len(self._sharded)])
        if any(row[1:] != rows[0][1:] for row in rows):
            raise RankError(f"The ranks are {activity}, but not the same model.")
        asked, mine = sorted({row[0] for row in rows} - {_DONE}), None
        for each in asked:
            value = self._parts[each].gather().to(self._sharded[each].device)
            mine = value if each == index else mine
        self.failed = False
        return mine, bool(asked)

    def _drop(self, keys: list[int]) -> None:
        """Frees gathered weights. One that was written to is first stored in the shards."""
        for key in keys:
            _, value, before = self._kept.pop(key)
            self._passing.discard(key)
            if version(value) != before and key in self._index:
                self._parts[self._index[key]].store(value)

    def _value(self, weight: Tensor) -> Tensor:
        weight = current(weight)
        key = id(weight)
        if key not in self._index and key not in self._sources:
            return weight
        if key not in self._kept:
            if key in self._index:
                value = self._ask(self._index[key])[0]
                assert value is not None
            else:
                device = sources.default_device()
                with torch.inference_mode(False):
                    value = sources.read(self._sources[key], weight.dtype, None, device)
            self._kept[key] = weight, value, version(value)
            if value.nbytes <= self._room:
                self._room -= value.nbytes
            else:
                self._passing.add(key)
        value = self._kept[key][1]
        if weight.requires_grad and torch.is_grad_enabled():
            return _NoGradient.apply(weight, [value])
        return value

    def values(self, tree: Any) -> Any:
        keys = {id(current(leaf)) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}
        wanted = {key for key in keys if key in self._index or key in self._sources}
        if wanted - self._kept.keys():
            self._drop([key for key in self._passing if key not in wanted])
        return tree_map_only(Tensor, self._value, tree) if wanted else tree

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if attribute == "device" and id(args[0]) in self._sources:
                return sources.default_device()
            if attribute not in _VALUE_PROPERTIES:
                return func(*args)
            if attribute == "data":  # `detach` lets a write through it be seen
                func = Tensor.detach
        if func is setattr and id(args[0]) in self._index:  # of `.data`
            self._drop([*self._kept.keys() & {id(args[0])}])
            func(*args)
            self._parts[self._index[id(args[0])]] = part_of(args[0])
            return None
        if name not in _METADATA_METHODS:
            args, kwargs = self.values((args, kwargs))
        return func(*args, **kwargs)

    def start(self) -> None:
        check_loaded(self._parts)
        if self._sharded:
            deferred.arrive(f"calling {self._label.name} outside the step")
        deferred.before_call()
        _thread.call = self.__enter__()

    def finish(self, output: Any) -> Any:
        _thread.call = None
        self.__exit__(None, None, None)
        if self.failed:
            return output
        output = self.values(output)
        self._drop(list(self._kept))
        while self._sharded and self._ask(_DONE)[1]:
            pass
        return output


class _Label:
    """The forward pre-hook that starts a `_Call`. Ranks tell modules apart by its name."""

    def __init__(self, name: str, serial: int) -> None:
        self.name, self.serial = name, serial

    def __reduce__(self) -> tuple[Any, ...]:
        return _Label, (f"a copy of {self.name}", self.serial)

    def __call__(self, module: nn.Module, args: Any) -> None:
        call = getattr(_thread, "call", None)
        if call is None and not has_fake_mode() and (call := _Call(module, self)):
            call.start()
        if call and call.module is module:
            call.depth += 1


def _after_forward(module: nn.Module, args: Any, output: Any) -> Any:
    call = getattr(_thread, "call", None)
    if call is not None and call.module is module:
        call.depth -= 1
        if not call.depth:
            return call.finish(output)
    return None


class _Method:
    """Takes the place of one of a module's methods. Unlike a closure, it can be pickled."""

    name: str

    def __init__(self, module: nn.Module, label: _Label) -> None:
        self._module, self._label = module, label

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return getattr(type(self._module), self.name).__get__(self._module)


class _Generate(_Method):
    """Makes all of `generate` one call, so that ranks may stop at different lengths."""

    name = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inside = getattr(_thread, "call", None) is not None or has_fake_mode()
        if inside or not (call := _Call(self._module, self._label, _KEPT_BYTES)):
            return self.__wrapped__(*args, **kwargs)
        call.depth = 1
        call.start()
        try:
            output = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            call.failed |= not isinstance(error, Exception)  # an interrupt waits for nobody
            with contextlib.suppress(RankError):
                call.finish(None)
            raise
        return call.finish(output)


class _SavePretrained(_Method):
    """Gives `save_pretrained` whole tensors. Ranks other than the first may never look at them."""

    name = "save_pretrained"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is not None:
            given = kwargs["state_dict"]
            return self.__wrapped__(*args, **kwargs | {"state_dict": given | _gathered(given)})
        whole = _gathered(self._module.state_dict())
        hook = self._module.register_state_dict_post_hook(lambda _, state, *__: state.update(whole))
        with hook:
            return self.__wrapped__(*args, **kwargs)


class _Apply(_Method):
    """Lets `to`, `cuda` and the like pass over meta tensors, which the first step will place."""

    name = "_apply"

    def __call__(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            try:
                return fn(tensor)
            except NotImplementedError:
                if not tensor.is_meta:
                    raise
                return tensor.to(fn(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)

        return self.__wrapped__(convert, *args, **kwargs)


def _gathered(state: dict[str, Any]) -> dict[str, Tensor]:
    """The sharded entries as plain CPU tensors, with ties kept."""
    keys = {
        key: part_of(value) or key
        for key, value in state.items()
        if isinstance(value, Tensor) and isinstance(current(value), DistributedTensor)
    }
    distinct = {part: key for key, part in keys.items()}
    values = {part: state[key].full_tensor().cpu() for part, key in distinct.items()}
    return {key: values[part] for key, part in keys.items()}


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lays out what `load_state_dict` was given like the tensors that it goes into."""
    deferred.before_load()
    shard_counts.count_load()
    check_loaded(part_of(each) for each in state.values() if isinstance(each, Tensor))
    for name, tensor in own_tensors(module):
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and given.shape == tensor.shape:
            state[prefix + name] = matching(current(given), tensor)


def support_calls(name: str, model: nn.Module) -> None:
    """Hooks each module above a sharded or meta tensor. Doing so again changes nothing."""
    serial = None
    for path, module in model.named_modules(prefix=name):
        if any(isinstance(hook, _Label) for hook in forward_pre_hooks(module)):
            continue
        tensors = itertools.chain(module.parameters(), module.buffers())
        if any(is_distributed(each) or each.is_meta for each in tensors):
            serial = next(_serials) if serial is None else serial
            label = _Label(path, serial)
            module.register_forward_pre_hook(label, prepend=True)
            module.register_forward_hook(_after_forward, always_call=True)
            is_waiting = any(p.is_meta and not is_distributed(p) for p in module.parameters())
            for method in (_Generate, _SavePretrained, *[_Apply] * is_waiting):
                if callable(getattr(type(module), method.name, None)):
                    vars(module).setdefault(method.name, method(module, label))


def support_loading(model: nn.Module) -> None:
    """Lets `load_state_dict` take whole tensors. Doing so again changes nothing."""
    for module in model.modules():
        if _before_load not in load_pre_hooks(module):
            module.register_load_state_dict_pre_hook(_before_load)
