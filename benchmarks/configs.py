"""The configurations of published models."""

from __future__ import annotations

from typing import Any

import transformers


def _llama_3(hidden: int, inner: int, layers: int, heads: int) -> Any:
    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        use_cache=False,
    )


def _qwen3_30b() -> Any:
    return transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        use_cache=False,
    )


CONFIGS = {
    "llama3-8b": lambda: _llama_3(4096, 14336, 32, 32),
    "llama3-70b": lambda: _llama_3(8192, 28672, 80, 64),
    "llama3-405b": lambda: _llama_3(16384, 53248, 126, 128),
    "qwen3-30b-a3b": _qwen3_30b,
    "deepseek-v3": lambda: transformers.DeepseekV3Config(use_cache=False),
}
