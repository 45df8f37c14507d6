"""Padded batches for a model, in each of the layouts that its `forward` might take."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.architectures.configs import LARGE_PICTURE, PATCH, PICTURE, WORDS

ROWS, LENGTH = 2, 11
_SIDE = PICTURE // PATCH
_PIXELS = 3 * PATCH * PATCH
_PATCHES = _SIDE * _SIDE

# What a row has under each name: the shape of random pixels, or a tensor that describes them.
Picture = dict[str, tuple[int, ...] | Tensor]


def _setting(config: Any, *names: str) -> Any:
    """The first value under one of those names, in the config or else in its sub-configs."""
    parts = [config]
    for part in parts:
        for name in names:
            if getattr(part, name, None) is not None:
                return getattr(part, name)
        parts += [getattr(part, key) for key in getattr(part, "sub_configs", ())]
    return None


def pictures(model: Any) -> Iterator[Picture]:
    takes = inspect.signature(model.forward).parameters
    if hasattr(model.config, "vocabulary_map"):  # only a checkpoint knows its pictures' tokens
        return
    side = _setting(model.config, "image_size") or LARGE_PICTURE
    side = side if isinstance(side, int) else side[0]
    image = 3, side, side
    cells = torch.cartesian_prod(torch.arange(_SIDE), torch.arange(_SIDE))
    described: Picture = {
        "image_grid_thw": torch.tensor([[1, _SIDE, _SIDE]]),
        "image_grid_hw": torch.tensor([[_SIDE, _SIDE]]),
        "image_merge_sizes": torch.tensor([2]),
        "image_sizes": torch.tensor([[side, side]]),
        "spatial_shapes": torch.tensor([[_SIDE, _SIDE]]),
        "image_position_ids": cells[None],
        "aspect_ratio_ids": torch.tensor([[1]]),
        "aspect_ratio_mask": torch.tensor([[[1, 0, 0, 0]]]),
        "high_res_pixel_values": (1, *image),
    }
    shapes = [(1, *image), (1, 1, *image), (1, 2, *image), (1, _PATCHES, _PIXELS)]
    if "aspect_ratio_ids" in takes:
        shapes = [(1, 1, 4, *image)]
    if "image_grid_thw" in takes or "image_grid_hw" in takes:
        shapes = [(_PATCHES, 2 * _PIXELS), (_PATCHES, _PIXELS), (_PATCHES, 3, PATCH, PATCH)]
    if "spatial_shapes" in takes:
        described["pixel_attention_mask"] = torch.ones(1, _PATCHES, dtype=torch.int64)
    described = {name: value for name, value in described.items() if name in takes}
    if "flattened_patches" in takes:  # each starts with its row and column
        pixels = torch.ones(_PATCHES, _setting(model.config, "patch_embed_hidden_size")).tril()
        yield {"flattened_patches": torch.cat([cells + 1, pixels], 1)[None]}
    for name in ("pixel_values_images", "pixel_values"):
        if name in takes:
            if described.keys() == {"image_sizes"}:
                yield {name: shapes[0]}
            yield from ({name: shape, **described} for shape in shapes)


@dataclass(frozen=True)
class Layout:
    picture: Picture = field(default_factory=dict)
    placeholders: int = 0  # the tokens in each row that stand for its picture
    has_text: bool = True

    def batch(self, model: Any, call: int, rank: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(10 * call + rank)
        dtype = next(model.parameters()).dtype
        batch = {}
        for name, row in self.picture.items():
            if isinstance(row, tuple):
                batch[name] = torch.randn(ROWS * row[0], *row[1:], generator=generator).to(dtype)
            else:
                batch[name] = torch.cat([row] * ROWS).to(dtype if row.is_floating_point() else None)
        if self.has_text:
            # Many models loop over the tokens to find a picture, and are traced for each length.
            return batch | self._text(model, generator, 1 + rank + (0 if self.picture else call))
        return batch | {"labels": torch.randint(2, (ROWS,), generator=generator)}

    def _text(self, model: Any, generator: torch.Generator, padding: int) -> dict[str, Tensor]:
        config, length = model.config, LENGTH + self.placeholders
        takes = inspect.signature(model.forward).parameters
        ids = torch.randint(WORDS.start, WORDS.stop, (ROWS, length), generator=generator)
        positions = torch.arange(length).expand(ROWS, length)
        mask = positions < length
        mask[-1, -padding:] = False
        is_picture = (positions >= 2) & (positions < 2 + self.placeholders)
        labels = ids.masked_fill(is_picture | ~mask, -100)
        optional = {
            "attention_mask": mask.long(),
            "labels": labels,
            "decoder_input_ids": ids.roll(1, 1),
            "qformer_input_ids": ids[:, :3].clone(),
            "bbox": positions[..., None].repeat(1, 1, 4) / length if self.picture else None,
        }
        if self.picture:
            optional["mm_token_type_ids"] = is_picture.long()
            optional["image_embeds_position_mask"] = is_picture.long()
            optional["image_attention_mask"] = mask[..., None].long()
            optional["token_type_ids"] = is_picture.long()
        ids = ids.masked_fill(~mask, max(_setting(config, "pad_token_id") or 0, 0))
        for names, where in {
            ("image_token_id", "image_token_index", "video_token_id"): is_picture,
            ("image_start_token_id", "vision_start_token_id"): positions == 1,
            ("image_end_token_id", "vision_end_token_id"): positions == 2 + self.placeholders,
        }.items():
            if self.placeholders and (token := _setting(config, *names)) is not None:
                ids = ids.masked_fill(where, token)
        optional["input_ids"] = ids
        if "decoder_input_ids" in takes and not config.is_encoder_decoder:
            del optional["decoder_input_ids"]
        if "flattened_patches" in takes and "input_ids" not in takes:
            del optional["attention_mask"]  # it would be the picture's
        return {
            name: value
            for name, value in optional.items()
            if value is not None and (name in takes or name == "labels")
        }
