"""The models that the benchmark trains, and the step that trains them.

Dropout is off, so that every contender must produce the same losses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    draw: Callable[[torch.Generator], Batch]
    block: str  # the class of the repeated block, which FSDP2 wraps
    comparable_steps: int | None = None  # after these, rounding alone parts PyTorch's own trainers

    def model(self) -> nn.Module:
        """The model in training mode, with the same weights on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.build().train()

    def batch(self, seed: int) -> Batch:
        """One rank's batch."""
        return self.draw(torch.Generator().manual_seed(seed))


def train_step(model: Any, opt: torch.optim.Optimizer, batch: Batch) -> Tensor:
    loss = model(**batch).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return loss.detach()


def _llama() -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=8,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _gpt2() -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=32768,
        n_embd=256,
        n_layer=6,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # what transformers would assume, with a warning
    return model


def _bert() -> nn.Module:
    config = transformers.BertConfig(
        vocab_size=2048,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=8,
        num_attention_heads=4,
        attention_probs_dropout_prob=0.0,
        hidden_dropout_prob=0.0,
    )
    return transformers.BertForMaskedLM(config)


def _resnet() -> nn.Module:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


def _t5() -> nn.Module:
    config = transformers.T5Config(
        vocab_size=4096,
        d_model=256,
        d_kv=64,
        d_ff=1024,
        num_layers=4,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config)


def _vit() -> nn.Module:
    config = transformers.ViTConfig(
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=12,
        num_attention_heads=3,
        image_size=64,
        patch_size=8,
        num_labels=10,
    )
    return transformers.ViTForImageClassification(config)


def _tokens(vocabulary: int, rows: int, length: int) -> Callable[[torch.Generator], Batch]:
    def draw(generator: torch.Generator) -> Batch:
        ids = torch.randint(vocabulary, (rows, length), generator=generator)
        return {"input_ids": ids, "labels": ids.clone()}

    return draw


def _images(rows: int, side: int) -> Callable[[torch.Generator], Batch]:
    def draw(generator: torch.Generator) -> Batch:
        return {
            "pixel_values": torch.randn(rows, 3, side, side, generator=generator),
            "labels": torch.randint(10, (rows,), generator=generator),
        }

    return draw


WORKLOADS = {
    "llama": Workload(_llama, _tokens(8192, 2, 128), "LlamaDecoderLayer"),
    "gpt2": Workload(_gpt2, _tokens(32768, 2, 64), "GPT2Block"),
    "bert": Workload(_bert, _tokens(2048, 4, 32), "BertLayer"),
    "resnet": Workload(_resnet, _images(8, 64), "ResNetBasicLayer", comparable_steps=6),
}

# These show whether the gains carry over, so the compiler is never tuned on them.
UNSEEN = {
    "t5": Workload(_t5, _tokens(4096, 2, 64), "T5Block"),
    "vit": Workload(_vit, _images(4, 64), "ViTLayer"),
}
