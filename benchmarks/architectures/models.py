"""Finds a tiny model and a batch layout, for an architecture, on which the plain step runs."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.models.auto import modeling_auto as auto

from benchmarks.architectures import batches, configs
from benchmarks.architectures.batches import Layout

TASKS = {
    "image-text": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "sequence-to-sequence": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
MOST_ELEMENTS = 30_000_000
_NO_FLOAT64 = "[Dd]ouble|float64|overflow|not finite"


class DoesNotRun(Exception):
    """No plain step was found."""


def architectures() -> dict[str, str]:
    """The name of each model class, with the first task that lists it."""
    found: dict[str, str] = {}
    for task, mapping in TASKS.items():
        for names in mapping.values():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, task)
    return dict(sorted(found.items()))


class WithLoss(nn.Module):
    """The model's own loss, or a cross-entropy of its logits if it gives none."""

    def __init__(self, model: Any, takes_labels: bool) -> None:
        super().__init__()
        self.model, self.takes_labels = model, takes_labels

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        if self.takes_labels:
            return self.model(**batch).loss.mean()
        logits = self.model(**{k: v for k, v in batch.items() if k != "labels"}).logits
        return nn.functional.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())


def _model(name: str, size: configs.Size, layers: int) -> Any:
    kind = getattr(hf, name)
    config = configs.shrink(kind.config_class(), size, layers)
    if architectures()[name] == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        outline = kind(copy.deepcopy(config))
    count = sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))
    if count > MOST_ELEMENTS:
        largest = max(outline.named_parameters(), key=lambda item: item[1].numel())[0]
        raise MemoryError(f"{count:,} elements, most in {largest}")
    torch.manual_seed(0)
    model = kind(config).train()
    for parameter in model.parameters():  # a gate that starts at zero would hide all behind it
        if parameter.is_floating_point():
            spread = 0.5 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1
            parameter.detach().add_(torch.randn_like(parameter), alpha=min(spread, 0.1))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def _layouts(model: Any, task: str, errors: list[Exception]) -> Iterator[Layout]:
    """With pictures. A model that was given too few placeholders says how many it wants."""
    for picture in batches.pictures(model):
        layout = Layout(picture, 0, has_text=False) if task == "image" else Layout(picture, 4)
        yield layout
        if wanted := re.search(r"features:? (\d+)", str(errors[-1])):
            count = int(wanted[1]) // batches.ROWS
            width = model.get_input_embeddings().weight.size(1)
            yield replace(layout, placeholders=count if count % width else count // width)


def _try(model: Any, layout: Layout, takes_labels: bool) -> None:
    wrapped, batch = WithLoss(model, takes_labels), layout.batch(model, 1, 1)  # the most padded
    loss = wrapped(batch)
    loss.backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    if not all(each.isfinite().all() for each in (loss, *gradients)):
        raise FloatingPointError("the loss or a gradient is not finite")
    if layout.picture and layout.has_text:
        name = next(iter(layout.picture))
        if wrapped(batch | {name: torch.ones_like(batch[name])}) == loss:
            raise ValueError("the loss does not depend on the pictures")


def _first_that_runs(model: Any, layout: Layout, errors: list[Exception]) -> WithLoss | None:
    trial = copy.deepcopy(model)  # the model that is compared has never run
    dtype, takes_labels = torch.float64, True
    while True:
        try:
            _try(trial.to(dtype), layout, takes_labels)
            return WithLoss(model.to(dtype), takes_labels)
        except Exception as error:
            errors.append(error)
            if dtype == torch.float64 and re.search(_NO_FLOAT64, str(error)):
                dtype = torch.float32
            elif takes_labels and re.search("labels|'mean'|'loss'|batch_size", str(error)):
                takes_labels = False
            else:
                return None


def build(name: str, layers: int) -> tuple[WithLoss, Layout]:
    """Prefers pictures to text alone, then a small size, and then float64."""
    task, errors = architectures()[name], list[Exception]()
    text_only = None
    for size in configs.SIZES:
        try:
            model = _model(name, size, layers)
        except Exception as error:
            errors.append(error)
            continue
        for layout in _layouts(model, task, errors) if task.startswith("image") else ():
            if found := _first_that_runs(model, layout, errors):
                return found, layout
        if task != "image" and not text_only:
            text_only = _first_that_runs(model, Layout(), errors)
        if text_only and (task != "image-text" or not any(batches.pictures(model))):
            break
    if text_only:
        return text_only, Layout()
    if not errors:
        raise DoesNotRun("It takes no pixels.")
    raise DoesNotRun(f"{type(errors[0]).__name__}: {errors[0]}") from errors[0]
