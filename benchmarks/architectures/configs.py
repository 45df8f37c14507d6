"""Shrinks a config of transformers by the names of its fields, and keeps each kind of layer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import transformers as hf

VOCABULARY = 128
WORDS = range(16, 64)  # special tokens lie below and above
PATCH, PICTURE, LARGE_PICTURE = 2, 8, 64  # sides, in pixels
EXPERTS = 4

Fields = dict[str, Any]


@dataclass(frozen=True)
class Size:
    """All widths become equal, so that those which must agree across sub-configs do."""

    width: int | None  # None leaves widths and heads as they are
    heads: int = 2
    head_dim: int | None = None
    fills: bool = False  # gives values to what the defaults leave unset, and turns the cache off


# In the order in which they are tried. The later ones suit code that assumes its usual head size.
SIZES = [Size(64, 4, 16), Size(64, 4, 16, fills=True), Size(256), Size(128)]
SIZES += [Size(256, fills=True), Size(None)]

# Some configs' defaults make no model: only a checkpoint sets these.
_FILLED = {
    **dict.fromkeys(["head_dim", "indexer_head_dim", "vocab_size", "moe_intermediate_size"], 128),
    **dict.fromkeys(["num_experts", "n_routed_experts", "sliding_window", "indexer_budget"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "top_k_experts"], 2),
    **dict.fromkeys(["indexer_n_heads", "indexer_compress_ratio"], 2),
    **dict.fromkeys(["n_shared_experts", "indexer_kv_heads"], 1),
    "attn_layer_indices": [1],
    "default_language": "en_XX",
    "vocabulary_map": {"<image>": VOCABULARY - 1},
}
_TURNED_OFF = "use_cache", "axial_pos_embds"
_DERIVED = r"out_(features|indices)|stage_names|attention_hidden_size|mamba_headdim"

_DEPTH = (
    r"(.*_)?(layers|n_layer|num_blocks|num_res_blocks|layers_per_stack|self_attends_per_block)"
    r"|(resampler_)?depth"
)
_NO_DEPTH = r".*(dense|shared|window|sparse|every|nextn|mtp).*"
_LAYER_INDICES = (
    r".*(_layers|_indexes|_idxs|layer_ids|layers_indices|layer_indices)|vision_feature_layer"
)
_STAGE_DEPTHS = r"depths?|.*(repeats|_blocks|numb_of_layers|block_sizes|focal_levels)"
_HEAD_DIM = r".*(head_?dim|head_size|d_head|dim_head)|d_kv|kv_channels|rotary_dim"
_WIDTH = (
    r".*(_size|_dim|_channels?|_rank|lowrank|_width|_dimension)(_.*)?"
    r"|dim(_ff)?|n_embd|d_(model|ff|inner|latents)|dff|.*d_state|num_(filters|latents|pos_feats)"
)
_NO_WIDTH = r".*(vocab|patch_size|image_size|img_size|kernel|window|chunk|position).*"
# The largest value that each number may keep. The first pattern that matches holds.
_LIMITS = {
    r".*(dropout|drop_path|pdrop|layerdrop|drop_rate|drop_connect|jitter).*": 0,
    r".*vocab(_size.*)?|codebook_size|num_embeddings": VOCABULARY,
    r".*(max_.*position.*|n_positions|n_ctx|max_seq_len|position_embedding_size)": 256,
    r".*(experts_per_tok(en)?|top_?k_experts|moe_k|moe_top_?k|n_groups?|expert_group)": 2,
    r".*(num|n)_(local_|routed_)?experts|zero_expert_num": EXPERTS,
    r"topk_group|first_k_dense_replace|.*dense_layers|.*layer_offset|.*layer_start_index": 1,
    r".*(layer_period|every_n_layers|_interval|window_pattern|sparse_step|layer_group_size)": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|insert_layer_id": 0,
    r"index_kpool|pooling_kernel_size": 2,
    r"depth_coefficient|channel_multiplier": 1,
    r"m(ax|in)_ima?ge?_size": 2 * PICTURE,
    r"sliding_window(_size)?|attention_window(_size)?|local_(attention|radius)|.*index_topk.*": 4,
    r"(mamba_|attention_)?chunk_size|window_size|block_size": 8,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|.*_n(um)?_latents": 4,
    r"num_image_tokens|num_patches|num_position_embeddings|image_seq_length": 16,
    r".*_iters|.*_cycles": 2,
}


def _is(pattern: str, name: object) -> bool:
    return re.fullmatch(pattern, str(name)) is not None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _kept_layers(fields: Fields, depth: int, least: int) -> list[int]:
    """Few layers among which each per-layer list shows each of its values."""
    kinds: list[set[Any]] = [set() for _ in range(depth)]
    for name, value in fields.items():
        if isinstance(value, list) and len(value) != depth and _is(_LAYER_INDICES, name):
            value = [layer in value for layer in range(depth)]
        if isinstance(value, list) and len(value) == depth and len(set(map(str, value))) <= 4:
            for layer, each in enumerate(value):
                kinds[layer].add((name, str(each)))
    kept = [0]
    least = max(least, len(fields.get("block_types", ())))  # a pattern that repeats
    if any(fields.get(name) for name in fields if _is(r".*(dense_|layer_period|_start_i).*", name)):
        least = max(least, 2)
    while len(kept) < depth:
        seen = set().union(*(kinds[layer] for layer in kept))
        best = max(sorted(set(range(depth)) - set(kept)), key=lambda i: len(kinds[i] - seen))
        if len(kept) >= least and kinds[best] <= seen:
            break
        kept.append(best)
    return sorted(kept)


def _cut_layers(fields: Fields, least: int) -> None:
    depths = {
        name: value
        for name, value in fields.items()
        if type(value) is int and value > 0 and _is(_DEPTH, name) and not _is(_NO_DEPTH, name)
    }
    before = dict(fields)
    for name, depth in sorted(depths.items(), key=lambda item: item[0] == "num_hidden_layers"):
        kept = _kept_layers(before, depth, least)
        fields[name] = len(kept)
        for key, value in before.items():
            if key == "per_layer_config" and value:
                fields[key] = {kept.index(int(i)): v for i, v in value.items() if int(i) in kept}
            elif not isinstance(value, list):
                continue
            elif _is(_LAYER_INDICES, key) and len(value) != depth:
                fields[key] = [kept.index(i) for i in value if i in kept]
            elif _is(_LAYER_INDICES, key) and len(set(value)) > 4:  # each layer names another
                fields[key] = [kept.index(value[i] if value[i] in kept else i) for i in kept]
            elif len(value) == depth > 4:
                fields[key] = [value[layer] for layer in kept]


class _Shrinker:
    def __init__(self, size: Size) -> None:
        self._size = size
        self._tokens: dict[Any, int] = {}

    def fields(self, fields: Fields, layers: int) -> Fields:
        fields = {name: value for name, value in fields.items() if not _is(_DERIVED, name)}
        if self._size.fills:
            fields |= {name: v for name, v in _FILLED.items() if fields.get(name, 0) is None}
            fields |= {name: False for name in _TURNED_OFF if name in fields}
            if "image_token_index" in fields:
                fields.setdefault("vision_start_token_id", VOCABULARY)
        is_staged = any(
            isinstance(value, list) and _is(_STAGE_DEPTHS, name) for name, value in fields.items()
        )
        _cut_layers(fields, layers)
        shrunk = {name: self._field(name, fields, layers, is_staged) for name in fields}
        if "qk_head_dim" in shrunk:
            shrunk["qk_head_dim"] = shrunk["qk_nope_head_dim"] + shrunk["qk_rope_head_dim"]
        if "pixel_shuffle_ratio" in shrunk:
            shrunk["intermediate_size"] = 4 * shrunk["hidden_size"]
        if "intermediate_layers_indices" in shrunk:
            outputs = 1 + len(shrunk["intermediate_layers_indices"])
            shrunk["vision_output_dim"] = outputs * shrunk["hidden_size"]
        if "vision_config" in shrunk and "out_hidden_size" in shrunk:  # of four merged patches
            shrunk["out_hidden_size"] = 4 * shrunk["vision_config"]["hidden_size"]
        return shrunk

    def _field(self, name: str, fields: Fields, layers: int, is_staged: bool) -> Any:
        value = fields[name]
        if isinstance(value, dict):
            is_tower = _is(".*(vis|audio|speech|former|sam|vq).*", name)
            is_config = "model_type" in value or _is(r".*config|\d+", name)
            return self.fields(value, 1 if is_tower else layers) if is_config else value
        if _is(r".*(token_(id|index)|_patch_id|im_.*_id)s?", name):
            return self._token(name, value)
        if name == "vision_feature_layer":
            return [-1] if isinstance(value, list) else -1
        if name == "image_grid_pinpoints":
            return [[PICTURE, PICTURE]]
        if isinstance(value, list) and value and all(map(_is_number, value)):
            if _is(_STAGE_DEPTHS, name):
                return [min(n, 1 + stage * self._size.fills) for stage, n in enumerate(value)]
            return [self._number(name, each, fields, is_staged) for each in value]
        return self._number(name, value, fields, is_staged) if _is_number(value) else value

    def _token(self, name: str, token: Any) -> Any:
        if isinstance(token, list):
            return [self._token(name, each) for each in token]
        if token is None and not _is("(image|video|pad|decoder_start)_token.*", name):
            return None
        if token is not None and token < WORDS.start:
            return token
        return self._tokens.setdefault(token or name, WORDS.stop + len(self._tokens))

    def _number(self, name: str, value: Any, fields: Fields, is_staged: bool) -> Any:
        size = self._size
        if name == "image_size":
            return LARGE_PICTURE if is_staged or "patch_size" not in fields else PICTURE
        if name == "patch_size" and not is_staged:
            return PATCH
        if name == "window_size" and is_staged:
            return 2
        for pattern, limit in _LIMITS.items():
            if _is(pattern, name):
                return type(value)(min(value, limit))
        if size.width is None or type(value) is not int:
            return value
        if is_staged and name != "out_hidden_size":  # the stages' widths keep their proportions
            is_width = _is(rf"{_WIDTH}|hidden_sizes|.*_dims", name) and value % 8 == 0
            return (
                value // (4 if size.fills else 8)
                if is_width and not _is(_NO_WIDTH, name)
                else value
            )
        if _is(_HEAD_DIM, name):
            return value and (size.head_dim or value)
        if _is(r".*(heads(_per_layer)?|n_head|query_groups)", name):
            return self._heads(name, value, fields)
        if _is(".*d_ssm", name):
            return 2 * size.width
        if _is(_WIDTH, name) and not _is(_NO_WIDTH, name):
            return min(value, size.width)
        return value

    def _heads(self, name: str, count: int, fields: Fields) -> int:
        heads = self._size.heads
        if "mamba" in name or (name == "num_heads" and "expand" in fields):
            return min(count, 2 * heads)  # they span twice the width
        is_grouped = _is(".*(key_value|kv|query_groups|key_heads).*", name)
        if is_grouped and count not in (fields.get("num_attention_heads"), fields.get("num_heads")):
            return min(count, 2)
        return heads


def shrink(config: hf.PreTrainedConfig, size: Size, layers: int) -> hf.PreTrainedConfig:
    """A stack keeps `layers` layers, or as many more as its kinds of layer need. Dropout is off."""
    if size.fills and getattr(config, "vision_config", 0) is None:
        config = type(config)(vision_config={})
    fields = _Shrinker(size).fields(config.to_dict(), max(layers, 1 + size.fills))
    del fields["model_type"]
    return type(config)(**fields)
