"""`spmd.load_pretrained`: gives a model its tensors from safetensors files."""

from __future__ import annotations

import contextlib
import re
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spmd.checkpoint import files
from spmd.checkpoint.conversions import is_transformers, keep_in_float32, under_own_names
from spmd.checkpoint.locating import locate
from spmd.checkpoint.objects import StrPath
from spmd.checkpoint.ties import untie
from spmd.checkpoint.weights import WeightLoader, check_shape, hooked_modules, listed
from spmd.comm import Channel, name_ranks, signals
from spmd.comm.deferred import arrive
from spmd.errors import CheckpointError, RankError
from spmd.state import sources

_ACTIVITY = "spmd.load_pretrained"


def _require_same_files(control: Channel, opened: list[files.File], where: object) -> None:
    """Each machine may have its own copy, and each rank reads a different part."""
    crc = zlib.crc32(repr([file.sample_crc() for file in opened]).encode())
    rows = control.exchange(_ACTIVITY, [crc])
    if odd := [rank for rank, row in enumerate(rows) if row != rows[0]]:
        raise RankError(
            f"The weights in {where} differ between rank 0 and {name_ranks(odd)}.\n"
            "  Give every machine the same files."
        )


def _refuse_quantised(
    stored: Iterable[files.Stored], live: Mapping[str, Any], config: Any, where: object
) -> None:
    """A cast is no way to read such values: they need their scales, and often unpacking."""
    ours = {each.dtype for each in live.values() if isinstance(each, Tensor)}
    declared = getattr(config, "quantization_config", None)
    for each in stored:
        kind = each.dtype
        narrow = kind.itemsize == 1 if kind.is_floating_point else declared and kind.itemsize <= 4
        if narrow and kind not in ours and kind != torch.bool:
            raise _quantised(each.name, kind, where)


def _quantised(key: str, dtype: torch.dtype, where: object) -> CheckpointError:
    return CheckpointError(
        f"The weights in {where} are quantised ({key} is {dtype}), and the model is not.\n"
        "  Load weights that are not quantised, or use transformers' from_pretrained."
    )


def _unused(model: nn.Module, live: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Leaves out what older files hold and the model now works out for itself."""
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    known = live.keys() | dict(model.named_buffers(remove_duplicate=False))
    return [key for key in keys if key not in known and not any(re.search(i, key) for i in ignored)]


def _refuse_parts_of_layers(
    stored: Mapping[str, files.Stored], unused: list[str], where: object
) -> None:
    """Another head may be left out, but not the bias or the scale of a weight that is loaded."""
    used = stored.keys() - unused
    parts = [
        key
        for key in unused
        if key in stored and stored[key].dtype.is_floating_point
        if f"{key.rpartition('.')[0].removesuffix('.weight')}.weight" in used
    ]
    if parts:
        raise CheckpointError(
            f"{where} has {listed(parts)}, but those layers of the model have no such tensor.\n"
            "  Check the model's config. To load the layers without them, pass strict=False."
        )


def _generation_config(model: Any, published: dict[str, Any] | None) -> Any:
    """The published settings for `generate`, unless the program has made its own."""
    own = getattr(model, "generation_config", None)
    if not (published and own and is_transformers(model)):
        return None
    if own == type(own).from_model_config(model.config):
        return type(own).from_dict(published)
    return None


@signals.held
def load_pretrained(
    model: nn.Module, name_or_folder: StrPath, *, strict: bool = True, revision: str | None = None
) -> nn.Module:
    """Gives the model the safetensors weights in a folder, a file or a hub repository.

    Call it on every rank, before building the optimizer. A model built on the meta device stays
    there until its first step, when each rank reads only what it keeps. Buffers that no file holds
    are initialised. So are missing parameters, such as a new head, if `strict` is false; otherwise
    they are an error.
    """
    control, where = arrive(_ACTIVITY), name_or_folder
    with contextlib.ExitStack() as undo:
        with control.together(_ACTIVITY):
            if not isinstance(model, nn.Module):
                raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
            config = model.config if is_transformers(model) else None
            file_name = getattr(config, "transformers_weights", None)
            published = locate(control, _ACTIVITY, where, revision, file_name)
            opened = [files.File(path) for path in published.weights]
            _require_same_files(control, opened, where)
            stored = {name: file.tensor(name) for file in opened for name in file.entries}
            live = model.state_dict(keep_vars=True)
            _refuse_quantised(stored.values(), live, config, where)
            available = under_own_names(model, live, stored)
            for key, tensor in live.items():
                if key in available and isinstance(tensor, Tensor):
                    check_shape(key, tensor, available[key].shape, where)
                    trained = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
                    if trained and not available[key].dtype.is_floating_point:
                        raise _quantised(key, available[key].dtype, where)
            keep_in_float32(model, live, undo)
            untie(control, model, available, where, undo)

            live, own = model.state_dict(keep_vars=True), sources.slots([model])
            found: dict[int, tuple[Tensor, sources.Source]] = {}
            others = {}  # extra state, and whatever a state dict hook made
            for key, value in live.items():
                if key in available and id(value) in own:
                    found[id(value)] = value, available[key]
                elif key in available:
                    others[key] = sources.read(available[key], available[key].dtype, None, "cpu")
            missing = [k for k, each in live.items() if id(each) not in found and k not in others]
            unused = _unused(model, live, available)
            parameters = [key for key in missing if isinstance(live[key], nn.Parameter)]
            if parameters and (strict or not found):
                raise CheckpointError(
                    f"{where} lacks {listed(parameters)}.\n"
                    + (f"  It has, unused: {listed(unused)}.\n" if unused else "")
                    + ("  If those are meant to be new, pass strict=False." if found else "")
                )
            if strict:
                _refuse_parts_of_layers(stored, unused, where)
            generation = _generation_config(model, published.generation_config)
            # from_pretrained runs no hooks
            hooked = [] if is_transformers(model) else hooked_modules(model)
            weights = WeightLoader(control, "model", model, list(found.values()), hooked, others)
        undo.pop_all()
    with control.together(_ACTIVITY), torch.no_grad():
        weights.apply()
    if generation:
        model.generation_config = generation
    if missing and control.rank == 0:
        warnings.warn(f"Not in {where}, so not loaded: {listed(missing)}.", stacklevel=2)
    if unused and control.rank == 0:
        warnings.warn(f"In {where}, but not in the model: {listed(unused)}.", stacklevel=2)
    return model
