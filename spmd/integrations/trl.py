"""What TRL's trainers need beside `compile_trainer`. It imports nothing of TRL's unless in use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spmd.integrations.versions import require_attributes


class _PlainHead:
    """TRL's head as the formula that it computes, which the compiler then runs in chunks.

    TRL's own walks over tiles of the logits by hand, so no pass could tell what it does.
    """

    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        cap: float | None,
        scale: float,
        outputs: tuple[str, ...],
        *subsets: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if "log_sum_sq_probs" in outputs or any(each is not None for each in subsets):
            # The compiler would need whole logits for these.
            settings = temperature, chunk_size, cap, scale, outputs
            tiled = sys.modules["trl.kernels"].ChunkedLogProbFunction
            return tiled.apply(hidden, weight, bias, targets, *settings, *subsets)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        logits = F.linear(hidden, weight, bias).float()
        logits = logits if scale == 1 else logits * scale
        logits = logits if cap is None else cap * torch.tanh(logits / cap)
        logits = logits if temperature == 1 else logits / temperature
        log_probs = logits.log_softmax(-1)
        return (
            log_probs.gather(-1, targets[:, None]).squeeze(-1),
            -(log_probs.exp() * log_probs).sum(-1) if "entropy" in outputs else None,
            None,
            logits.detach().mean(-1) if "mean_logits" in outputs else None,
            logits.argmax(-1) == targets if "is_top1" in outputs else None,
            None,
        )


def _never(device: torch.device) -> bool:
    return False


def _untimed(trainer: Any, name: str) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


_REPLACEMENTS: dict[str, dict[str, Any]] = {
    # On a GPU, TRL first picks the rows that have labels, for which the host must wait.
    "trl.trainer.utils": {"_ChunkedLogProbFunction": _PlainHead, "_use_triton": _never},
    # A part of a compiled step has no time of its own.
    "trl.extras.profiling": {"profiling_context": _untimed},
}


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """For each call of a compiled step. Evaluation and generation keep TRL's own code."""
    undo = []
    try:
        for module, replacements in _REPLACEMENTS.items():
            names = vars(sys.modules[module]) if module in sys.modules else {}
            if replacements.keys() <= names.keys():
                undo.append((names, {name: names[name] for name in replacements}))
                names.update(replacements)
        yield
    finally:
        for names, originals in undo:
            names.update(originals)


def prepare(trainer: Any) -> None:
    """Does nothing unless the trainer is one of TRL's."""
    if not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        return
    for module, names in _REPLACEMENTS.items():
        require_attributes("trl", "1.20", importlib.import_module(module), names)
    for each in trainer.model.modules():
        if hasattr(type(each), "enable_input_require_grads"):
            vars(each)["enable_input_require_grads"] = functools.partial(_hook_once, each)


def _hook_once(model: Any) -> None:
    """TRL turns checkpointing off and on around generation and reference passes. Each time,
    transformers would add the same hook to the embeddings, and the step would be traced anew."""
    if not getattr(model, "_require_grads_hooks", None):
        type(model).enable_input_require_grads(model)
