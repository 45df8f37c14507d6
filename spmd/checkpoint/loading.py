"""`spmd.load`: checks everything on every rank, and only then changes the objects."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from spmd.checkpoint import values
from spmd.checkpoint.background import finish_last
from spmd.checkpoint.objects import (
    StrPath,
    checked_arguments,
    object_kind,
    parameter_names,
    require_same,
    set_random_state,
    set_state,
    state_of,
)
from spmd.checkpoint.reading import Checkpoint
from spmd.checkpoint.weights import WeightLoader, check_shape, hooked_modules, listed, overwrite
from spmd.comm import Channel, signals
from spmd.comm.deferred import arrive
from spmd.errors import CheckpointError
from spmd.state import current, from_piece, home_of, local, sources, update_optimizer
from spmd.state.layout import layout_of

_ACTIVITY = "spmd.load"


def _keys_in(data: Any) -> list[str]:
    """The keys of the tensors that part of the index refers to."""
    if isinstance(data, list):
        return [key for item in data for key in _keys_in(item)]
    if not isinstance(data, dict):
        return []
    if len(data) == 1 and data.keys() <= {"tensor", "ndarray", "numpy"}:
        (key,) = data.values()
        if isinstance(key, str):
            return [key]
    return _keys_in(list(data.values()))


def _counterparts(data: Any, live: Any) -> dict[str, Tensor]:
    """For each saved tensor, the one in the same place in the live state, if there is one."""
    found: dict[str, Tensor] = {}
    kind, body = next(iter(data.items())) if isinstance(data, dict) else ("tuple", data)
    if kind == "tensor" and isinstance(live, Tensor):
        found[body] = current(live)
    elif kind in ("dict", "OrderedDict") and isinstance(live, Mapping):
        for key, item in body:
            if isinstance(key, str | int):
                found |= _counterparts(item, live.get(key))
    elif kind == "tuple" and isinstance(body, list) and isinstance(live, list | tuple):
        for item, each in zip(body, live, strict=False):
            found |= _counterparts(item, each)
    return found


class _Loader:
    """Plans a load. `tries` run the objects' code and can be undone; `fills` only read files."""

    def __init__(self, control: Channel, saved: Checkpoint, objects: Mapping[str, Any]) -> None:
        self._control, self._saved = control, saved
        self._names = parameter_names(objects)
        self.tries: list[Callable[[contextlib.ExitStack], None]] = []
        self.fills: list[Callable[[], None]] = []
        self.notes: list[str] = []
        self._unfilled: set[int] = set()  # optimizer state that gets its values in place, later

    def decode(self, data: Any, live: Any = None) -> Any:
        """New tensors, laid out like those in `live`."""
        like = _counterparts(data, live)

        def fetch(key: str) -> Tensor:
            source, old = self._saved.tensor(key), like.get(key)
            if old is None or old.is_meta or home_of(old):
                return sources.read(source, source.dtype, None, "cpu")
            layout = layout_of(old) if old.shape == source.shape else None
            device = layout.mesh.device_type if layout else old.device
            return sources.read(source, source.dtype, layout, device)

        return values.decode(data, functools.cache(fetch))

    def own(self, name: str) -> Any:
        """This rank's entry of a state that was saved once for each rank."""
        states, size = self._saved.objects[name]["ranks"], self._control.size
        if len(states) not in (1, size):
            self.notes.append(
                f"{name} differed between the {len(states)} ranks that saved it, and there are now "
                f"{size}: each rank r takes that of rank r % {len(states)}."
            )
        return states[self._control.rank % len(states)]

    def _same_keys(self, name: str, ours: list[str], theirs: list[str]) -> None:
        faults = []
        if missing := sorted(set(ours) - set(theirs)):
            faults.append(f"\n  Missing from the checkpoint: {listed(missing)}")
        if extra := sorted(set(theirs) - set(ours)):
            faults.append(f"\n  Only in the checkpoint: {listed(extra)}")
        if faults:
            raise CheckpointError(f"{name} does not match {self._saved.path}.{''.join(faults)}")

    def plan(self, name: str, value: Any) -> None:
        saved, kind = self._saved.objects[name]["class"], type(value).__name__
        if isinstance(value, Optimizer | LRScheduler) and saved != kind:
            raise CheckpointError(f"{name} is {kind}, but {saved} in {self._saved.path}.")
        if isinstance(value, nn.Module):
            self._module(name, value)
        elif isinstance(value, Optimizer):
            self._optimizer(name, value)
        elif isinstance(value, Tensor):
            self._parameter(name, value)
        else:
            self._stateful(name, value)

    def _module(self, name: str, model: nn.Module) -> None:
        saved, live = self._saved.objects[name]["state"], model.state_dict(keep_vars=True)
        self._same_keys(name, list(live), list(saved))
        own = sources.slots([model])
        per_rank = self.own(name)["dict"] if "ranks" in self._saved.objects[name] else []
        mine = {saved[key]["tensor"]: each["tensor"] for key, each in per_rank if key in saved}
        found: dict[int, tuple[Tensor, Any]] = {}
        others = {}  # extra state, lazy parameters, and whatever a state dict hook made
        for key, value in live.items():
            stored = saved[key].get("tensor") if isinstance(saved[key], dict) else None
            if id(value) not in own or nn.parameter.is_lazy(value) or stored is None:
                others[key] = self.decode(saved[key], value if id(value) not in own else None)
                continue
            source = self._saved.tensor(mine.get(stored, stored))
            check_shape(f"{name}.{key}", value, source.shape, self._saved.path)
            if found.setdefault(id(value), (value, source))[1] != source:
                raise CheckpointError(
                    f"{name}.{key} is tied to another tensor, but not in {self._saved.path}.\n"
                    "  Build the model as the saving job did, with load_pretrained if it used that."
                )
        for value, source in found.values():
            source.prepare(value)
        # Hooks must run once, on the whole state. Without them `others` can be tried, and undone.
        hooked = hooked_modules(model)
        later = others if hooked else {}
        weights = WeightLoader(self._control, name, model, list(found.values()), hooked, later)
        self.fills.append(weights.apply)

        def load_others(undo: contextlib.ExitStack) -> None:
            before = copy.deepcopy({key: live[key] for key in others if id(live[key]) not in own})
            undo.callback(model.load_state_dict, before, strict=False)
            model.load_state_dict(others, strict=False)

        if others and not hooked:
            self.tries.append(load_others)

    def _parameter(self, name: str, tensor: Tensor) -> None:
        source = self._saved.tensor(self._saved.objects[name]["state"]["tensor"])
        check_shape(name, tensor, source.shape, self._saved.path)
        if tensor.is_meta:
            raise CheckpointError(f"{name} is on the meta device: load it as part of a module.")
        source.prepare(current(tensor))
        self.fills.append(lambda: overwrite(current(tensor), source))

    def _members(self, name: str, live: list[Tensor], saved: list[Any]) -> list[Any]:
        """The saved entries in the order of a group's parameters: by name, or else by position."""
        ours, theirs = [self._names.get(id(p)) for p in live], [each["name"] for each in saved]
        if all(ours) and all(theirs):
            self._same_keys(name, ours, theirs)  # type: ignore[arg-type]
            by_name = dict(zip(theirs, saved, strict=True))
            saved = [by_name[key] for key in ours]
        elif len(live) != len(saved):
            raise CheckpointError(
                f"{name} has {len(live)} parameters, but {len(saved)} in {self._saved.path}."
            )
        for index, (parameter, entry) in enumerate(zip(live, saved, strict=True)):
            key = entry["name"] or f"Parameter {index} of {name}"
            check_shape(key, parameter, entry["shape"], self._saved.path)
        return saved

    def _parameter_state(self, parameter: Tensor, entry: Any, live: Any, fused: bool) -> Any:
        """One parameter's optimizer state, in its layout. Fitting tensors are reused."""
        like = _counterparts(entry["state"], live)
        waiting = parameter.is_meta and self._control.size > 1
        device = sources.default_device() if parameter.is_meta else parameter.device

        def fetch(key: str) -> Tensor:
            source, old = self._saved.tensor(key), like.get(key)
            full = bool(source.shape) and source.shape == parameter.shape
            count = key.endswith(".step")  # which optimizers keep on the CPU, unless fused
            follows = str(source.dtype) == entry["dtype"] and not count
            dtype = parameter.dtype if follows else source.dtype
            fits = old is not None and (old.shape, old.dtype) == (source.shape, dtype)
            if old is not None and fits and not old.is_meta:
                source.prepare(old)
                self.fills.append(lambda: overwrite(old, source))
                self._unfilled.add(id(old))
                return old
            if source.shape and (home := home_of(parameter)):
                layout = layout_of(old if old is not None and fits else parameter)
                layout = layout if fits or full else None
                piece = sources.read(source, dtype, layout, device) if home.is_here else None
                meta = torch.empty(source.shape, dtype=dtype, device="meta")
                return from_piece(None if piece is None else local(piece), meta, layout, home)
            if full and waiting:
                value = torch.empty(source.shape, dtype=dtype, device="meta")
                source.prepare(value)
                sources.bind(value, [], source)
                return value
            layout = layout_of(parameter) if full else None
            return sources.read(source, dtype, layout, "cpu" if count and not fused else device)

        return values.decode(entry["state"], fetch)

    def _optimizer(self, name: str, optimizer: Optimizer) -> None:
        saved = self._saved.objects[name]
        if len(saved["groups"]) != len(optimizer.param_groups):
            raise CheckpointError(
                f"{name} has {len(optimizer.param_groups)} parameter groups, but "
                f"{len(saved['groups'])} in {self._saved.path}."
            )
        packed = self.decode(saved["rest"])
        parameters: list[Tensor] = []
        # An optimizer's own loading code may copy or read the state, so it needs the real values.
        in_place = type(optimizer).load_state_dict is Optimizer.load_state_dict
        groups = zip(saved["groups"], optimizer.param_groups, strict=True)
        for number, (group, live) in enumerate(groups):
            first, members = len(parameters), [current(each) for each in live["params"]]
            entries = self._members(f"Group {number} of {name}", members, group["parameters"])
            options = self.decode(group["options"], live)
            fused = bool(options.get("fused") or options.get("capturable"))
            for parameter, entry in zip(live["params"], entries, strict=True):
                if entry["state"] is not None:
                    old = optimizer.state.get(parameter) if in_place else None
                    packed["state"][len(parameters)] = self._parameter_state(
                        current(parameter), entry, old, fused
                    )
                parameters.append(parameter)
            packed["param_groups"].append(options | {"params": list(range(first, len(parameters)))})

        def attempt(undo: contextlib.ExitStack) -> None:
            before = {"state": optimizer.state, "param_groups": optimizer.param_groups}
            undo.callback(optimizer.__dict__.update, before)
            optimizer.load_state_dict(packed)
            # That cast all state to its parameter's dtype and device, which may be meta.
            for index, parameter in enumerate(parameters):
                ours, theirs = packed["state"].get(index), optimizer.state.get(parameter)
                for key, value in ours.items() if isinstance(ours, dict) else ():
                    cast = theirs.get(key) if theirs else None
                    if not (isinstance(cast, Tensor) and isinstance(value, Tensor)):
                        continue
                    if cast.is_meta or cast.dtype != value.dtype or id(value) in self._unfilled:
                        theirs[key] = value  # type: ignore[index]

        self.tries.append(attempt)

    def _stateful(self, name: str, value: Any) -> None:
        live = state_of(value)
        state = self.decode(self.own(name), live)

        def attempt(undo: contextlib.ExitStack) -> None:
            undo.callback(set_state, value, copy.deepcopy(live))
            set_state(value, state)

        self.tries.append(attempt)

    def value(self, name: str, given: Any) -> Any:
        value = self.decode(self.own(name), given)
        tensors = isinstance(given, Tensor) and isinstance(value, Tensor)
        if tensors and object_kind(given) == "parameter":
            check_shape(name, given, value.shape, self._saved.path)
        if tensors and given.shape == value.shape:
            self.fills.append(lambda: given.detach().copy_(value))
        elif tensors and given.numel():
            self.notes.append(
                f"{name} has shape {list(given.shape)}, but {list(value.shape)} in "
                f"{self._saved.path}, so it was not filled: use the one that load returns."
            )
        return value


@signals.held
def load(
    path: StrPath,
    objects: Mapping[str, Any],
    *,
    random_state: bool = True,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Fills the objects from the checkpoint at `path`. Call it on every rank.

    Returns the plain values that were saved. Saved objects that are not asked for are skipped. The
    random generators are restored too, unless `random_state` is false. If the checkpoint is damaged
    or does not fit, every rank raises and nothing changes. `timeout` is as for `save`.
    """
    control = arrive(_ACTIVITY, timeout)
    with contextlib.ExitStack() as undo:
        with control.together(_ACTIVITY):
            finish_last()
            folder = checked_arguments(control, _ACTIVITY, path, objects)
            saved = Checkpoint(folder, control.rank, control.size)
            require_same(control, _ACTIVITY, "checkpoint", saved.data.name)
            for name, value in objects.items():
                if name not in saved.objects:
                    raise CheckpointError(
                        f"{saved.path} has no {name!r}. It has: {listed(saved.objects)}."
                    )
                kind = saved.objects[name]["kind"]
                either = isinstance(value, Tensor) and kind in ("parameter", "value")
                if kind != object_kind(value) and not either:
                    raise CheckpointError(
                        f"{name!r} was saved in {saved.path} as a {kind} object "
                        f"({saved.objects[name]['class']}), but is now {type(value).__name__}."
                    )
            plain = [name for name, each in saved.objects.items() if each["kind"] == "value"]
            used = [saved.objects[name] for name in (*objects, *plain)]
            saved.verify(set(_keys_in([used, saved.random])))
            control.exchange(_ACTIVITY, [])

            loader = _Loader(control, saved, objects)
            for name in sorted(objects.keys() - plain):
                loader.plan(name, objects[name])
            result = {name: loader.value(name, objects.get(name)) for name in plain}
            # A new rank keeps its own generators: a copy of another's would repeat its dropout.
            restore = random_state and control.rank < saved.world_size
            mine = saved.random[control.rank % len(saved.random)]
            generators = loader.decode(mine) if restore else None
            control.exchange(_ACTIVITY, [])
            for attempt in loader.tries:
                attempt(undo)
        undo.pop_all()
    with control.together(_ACTIVITY), torch.no_grad():
        for fill in loader.fills:
            fill()
        loader.fills, loader.tries = [], []  # they refer to the loader, and keep its files open
        for value in objects.values():
            if isinstance(value, Optimizer):
                update_optimizer(value)
        if generators:
            set_random_state(generators)
    for note in loader.notes if control.rank == 0 else ():
        warnings.warn(note, stacklevel=2)
    return result
