"""Unmodified models with small random configs, and padded batches for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

VOCABULARY = 53


@dataclass(frozen=True)
class Entry:
    model: Callable[[], nn.Module]
    batch: Callable[[torch.Generator, int], Any]  # from a generator and a sequence length
    tolerance: float = 1e-9  # transformers computes most losses and norms in float32


def _tokens(generator: torch.Generator, length: int) -> hf.BatchEncoding:
    ids = torch.randint(3, VOCABULARY, (3, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (3, 1), generator=generator)
    labels = ids.masked_fill(~mask, -100)
    return hf.BatchEncoding(
        {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}
    )


def _images(generator: torch.Generator, length: int) -> dict[str, Tensor]:
    pixels = torch.randn(3, 3, 16, 16, generator=generator, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.randint(0, 4, (3,), generator=generator)}


def _speech(generator: torch.Generator, length: int) -> dict[str, Tensor]:
    features = torch.randn(3, 8, 20, generator=generator, dtype=torch.float64)
    return {"input_features": features, "labels": _tokens(generator, length)["labels"]}


def _decoder(name: str, **options: Any) -> nn.Module:
    config = hf.AutoConfig.for_model(
        name,
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **options},
    )
    return hf.AutoModelForCausalLM.from_config(config)


def _gpt2() -> nn.Module:
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 64}
    config = hf.GPT2Config(
        vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes, **no_dropout
    )
    return hf.GPT2LMHeadModel(config)


_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def _t5() -> nn.Module:
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def _whisper() -> nn.Module:
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 24}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=10,
        max_target_positions=64,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    return hf.WhisperForConditionalGeneration(config)


def _resnet() -> nn.Module:
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=4
    )
    return hf.ResNetForImageClassification(config)


def _lora() -> nn.Module:
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(_decoder("llama"), config)


def _checkpointed() -> nn.Module:
    model: Any = _decoder("llama", use_cache=False)
    model.gradient_checkpointing_enable()
    return model


class _Language(nn.Module):
    """Gives one of torch's sequence modules an embedding, a head and a loss."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.body = body
        self.head = nn.Linear(16, VOCABULARY)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        x, padding = self.embedding(input_ids), attention_mask == 0
        if isinstance(self.body, nn.LSTM):
            x = self.body(x)[0]
        else:
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
            x = self.body(x, x, tgt_mask=future, src_key_padding_mask=padding)
        return {"loss": nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


_FLOAT32 = 2e-5
ZOO = {
    "GPT-2": Entry(_gpt2, _tokens, _FLOAT32),
    "Llama": Entry(lambda: _decoder("llama"), _tokens, _FLOAT32),
    "Llama, checkpointed": Entry(_checkpointed, _tokens, _FLOAT32),
    "Llama with LoRA": Entry(_lora, _tokens, _FLOAT32),
    "Qwen": Entry(lambda: _decoder("qwen3", head_dim=4), _tokens, _FLOAT32),
    "Gemma": Entry(lambda: _decoder("gemma2", head_dim=4), _tokens, _FLOAT32),
    "Phi": Entry(lambda: _decoder("phi3"), _tokens, _FLOAT32),
    "Mistral": Entry(lambda: _decoder("mistral", sliding_window=4), _tokens, _FLOAT32),
    "Mixtral": Entry(lambda: _decoder("mixtral", num_local_experts=4), _tokens, _FLOAT32),
    "BERT": Entry(
        lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **_ENCODER)), _tokens
    ),
    "T5": Entry(_t5, _tokens, _FLOAT32),
    "ViT": Entry(
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(image_size=16, patch_size=8, num_labels=4, **_ENCODER)
        ),
        _images,
    ),
    "ResNet": Entry(_resnet, _images),
    "Whisper": Entry(_whisper, _speech),
    "nn.Transformer": Entry(
        lambda: _Language(nn.Transformer(16, 4, 1, 1, 24, dropout=0.0, batch_first=True)), _tokens
    ),
    "nn.LSTM": Entry(lambda: _Language(nn.LSTM(16, 16, 2, batch_first=True)), _tokens),
}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    # torch's grouped matmul, which plain Mixtral calls, has no float64.
    return ZOO[name].model().to(torch.float32 if name == "Mixtral" else torch.float64).train()


def batch(name: str, seed: int, length: int = 7) -> Any:
    return ZOO[name].batch(torch.Generator().manual_seed(seed), length)


def train_step(model: nn.Module, opt: torch.optim.Optimizer, batch: Any) -> Tensor:
    loss = model(**batch)["loss"]
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return loss
