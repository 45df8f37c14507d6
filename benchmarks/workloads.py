"""The models that the benchmarks train, their batches, and the step that trains them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]
IGNORED = -100


@dataclass(frozen=True)
class Workload:
    build: Callable[..., nn.Module]
    draw: Callable[[torch.Generator], Batch]
    block: str  # the class of the repeated block, which FSDP2 wraps
    comparable_steps: int | None = None  # after these, rounding alone parts PyTorch's own trainers
    tolerance: float = 1e-3  # of the losses, relative
    has_convolutions: bool = False
    has_batch_norm: bool = False
    has_large_vocabulary: bool = False
    is_mostly_experts: bool = False
    device: str = "cpu"
    autocast: torch.dtype | None = None

    def model(self) -> nn.Module:
        """The model in training mode, with the same weights on every call."""
        devices = [torch.cuda.current_device()] if self.device == "cuda" else []
        with torch.random.fork_rng(devices), torch.device(self.device):
            torch.manual_seed(0)
            return self.build().train()

    def batch(self, seed: int) -> Batch:
        """One rank's batch."""
        batch = self.draw(torch.Generator().manual_seed(seed))
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    @property
    def step(self) -> Callable[..., Tensor]:
        return partial(train_step, autocast=self.autocast, device=self.device)


def train_step(
    model: Any,
    opt: torch.optim.Optimizer,
    batch: Batch,
    autocast: torch.dtype | None = None,
    device: str = "cpu",
) -> Tensor:
    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss = model(**batch).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return loss.detach()


def check_losses(workload: Workload, rows: dict[str, Any]) -> None:
    """All must have trained alike, but the default mode normalises over the global batch."""
    names = [name for name in rows if name != "default" or not workload.has_batch_norm]
    tolerance = max(workload.tolerance, 1e-2 if workload.autocast else 0)
    for name in names[1:]:
        mine, theirs = rows[name]["losses"], rows[names[0]]["losses"]
        pairs = list(zip(mine, theirs, strict=True))[: workload.comparable_steps]
        error = max(abs(a / b - 1) for a, b in pairs)
        if not math.isfinite(sum(mine) + sum(theirs)) or error > tolerance:
            raise SystemExit(f"The losses of {name} and {names[0]} differ:\n{mine}\n{theirs}")


def _build(name: str, **settings: Any) -> nn.Module:
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings))
    if name.endswith("LMHeadModel"):
        model.loss_type = "ForCausalLM"  # what transformers would assume, with a warning
    return model


def _transformer(
    name: str, vocabulary: int, layers: int, width: int, inner: int, heads: int, **settings: Any
) -> Callable[..., nn.Module]:
    sizes = {"vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width}
    sizes |= {"intermediate_size": inner, "num_attention_heads": heads}
    return partial(_build, name, use_cache=False, **sizes, **settings)


def _tokens(vocabulary: int, rows: int, length: int, generator: torch.Generator) -> Batch:
    ids = torch.randint(vocabulary, (rows, length), generator=generator)
    return {"input_ids": ids, "labels": ids.clone()}


def _answers(vocabulary: int, rows: int, length: int, generator: torch.Generator) -> Batch:
    """A quarter to three quarters of each row is a prompt, whose labels are ignored."""
    batch = _tokens(vocabulary, rows, length, generator)
    prompts = torch.randint(length // 4, 3 * length // 4 + 1, (rows, 1), generator=generator)
    batch["labels"][torch.arange(length) < prompts] = IGNORED
    return batch


def _tagged(vocabulary: int, rows: int, length: int, generator: torch.Generator) -> Batch:
    """Each real token has one of 9 tags. Rows are at least a quarter full, and one is full."""
    lengths = torch.randint(length // 4, length + 1, (rows, 1), generator=generator)
    lengths[0] = length
    is_real = torch.arange(length) < lengths
    ids = torch.randint(3, vocabulary, (rows, length), generator=generator)
    tags = torch.randint(9, (rows, length), generator=generator)
    return {
        "input_ids": ids.where(is_real, 1),
        "attention_mask": is_real.long(),
        "labels": tags.where(is_real, IGNORED),
    }


def _images(rows: int, side: int, generator: torch.Generator) -> Batch:
    return {
        "pixel_values": torch.randn(rows, 3, side, side, generator=generator),
        "labels": torch.randint(10, (rows,), generator=generator),
    }


def _decoder(
    family: str, sizes: tuple[int, ...], batch: tuple[int, int], draw: Any = _tokens, **rest: Any
) -> Workload:
    """`sizes` are the vocabulary, layers, width, inner width, heads and key/value heads."""
    build = _transformer(f"{family}ForCausalLM", *sizes[:5], num_key_value_heads=sizes[5], **rest)
    block, is_large = f"{family}DecoderLayer", sizes[0] >= 32_000
    return Workload(build, partial(draw, sizes[0], *batch), block, has_large_vocabulary=is_large)


def _roberta(sizes: tuple[int, ...], batch: tuple[int, int]) -> Workload:
    """Its dropout is on, and each contender draws other masks."""
    build = _transformer("RobertaForTokenClassification", *sizes, num_labels=9)
    return Workload(build, partial(_tagged, sizes[0], *batch), "RobertaLayer", tolerance=2e-2)


def _convnext(depths: list[int], batch: tuple[int, int]) -> Workload:
    build = partial(_build, "ConvNextForImageClassification", depths=depths, num_labels=10)
    return Workload(build, partial(_images, *batch), "ConvNextLayer", has_convolutions=True)


_TIED = {"tie_word_embeddings": True}

# Real batches, on models that are shallow enough for a step of about a second on one core.
REAL = {
    "qwen3": _decoder("Qwen3", (32_000, 4, 192, 576, 4, 2), (2, 1024), head_dim=64, **_TIED),
    "finetune": _decoder("Llama", (8192, 4, 256, 896, 4, 2), (4, 512), _answers),
    "roberta": _roberta((8192, 3, 384, 1536, 6), (16, 128)),
    "mixtral": _decoder("Mixtral", (4096, 3, 256, 512, 4, 2), (4, 512), num_local_experts=8),
    "convnext": _convnext([1, 1, 3, 1], (16, 128)),
}

_VIT = {"hidden_size": 320, "intermediate_size": 1280, "num_attention_heads": 5, "image_size": 192}
_NEOX = _transformer("GPTNeoXForCausalLM", 16_384, 4, 128, 512, 4)

# These show whether the gains carry over, so the compiler is never tuned on them.
UNSEEN = {
    "vit": Workload(
        partial(_build, "ViTForImageClassification", num_hidden_layers=4, num_labels=10, **_VIT),
        partial(_images, 16, 192),
        "ViTLayer",
    ),
    "pythia": Workload(_NEOX, partial(_tokens, 16_384, 1, 2048), "GPTNeoXLayer"),
}

# 92% of its weights are in 64 narrow experts for each layer, of which a token takes four.
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
_QWEN3_MOE = _decoder("Qwen3Moe", (2048, 2, 512, 192, 8, 2), (4, 512), **_EXPERTS)
MIXTURES = {"qwen3_moe": replace(_QWEN3_MOE, is_mostly_experts=True)}

# Published sizes, but for the mixture of experts.
LARGE = {
    "llama_1b": _decoder("Llama", (128_256, 16, 2048, 8192, 32, 8), (2, 2048), **_TIED),
    "qwen3_finetune": _decoder(
        "Qwen3", (151_936, 28, 1024, 3072, 16, 8), (4, 1024), _answers, head_dim=128, **_TIED
    ),
    "roberta_base": _roberta((50_265, 12, 768, 3072, 12), (64, 256)),
    "mixtral_1b": _decoder(
        "Mixtral", (32_000, 12, 1024, 3584, 16, 4), (4, 2048), num_local_experts=8
    ),
    "convnext_tiny": _convnext([3, 3, 9, 3], (64, 224)),
}

_GPT2 = {"vocab_size": 32768, "n_embd": 256, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
_GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
_RESNET18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
_NO_DROPOUT = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}

# Small batches, where the update and the exchange of gradients are much of a step.
SMALL = {
    "llama": _decoder("Llama", (8192, 8, 256, 1024, 4, 4), (2, 128)),
    "gpt2": Workload(
        partial(_build, "GPT2LMHeadModel", num_hidden_layers=6, **_GPT2),
        partial(_tokens, 32768, 2, 64),
        "GPT2Block",
    ),
    "bert": Workload(
        _transformer("BertForMaskedLM", 2048, 8, 128, 512, 4, **_NO_DROPOUT),
        partial(_tokens, 2048, 4, 32),
        "BertLayer",
    ),
    "resnet": Workload(
        partial(_build, "ResNetForImageClassification", num_labels=10, **_RESNET18),
        partial(_images, 8, 64),
        "ResNetBasicLayer",
        comparable_steps=6,
        has_convolutions=True,
        has_batch_norm=True,
    ),
}

WORKLOADS = REAL | MIXTURES | UNSEEN | LARGE | SMALL
