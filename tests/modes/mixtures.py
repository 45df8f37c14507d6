"""Tiny mixtures of experts: transformers' own, and one written by hand."""

import itertools

import torch
import transformers
import transformers.integrations.moe  # it defines the grouped product that takes float64
from torch import nn

from tests import oracle

_SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CONFIGS = {
    "mixtral": {"num_local_experts": 4, **_BALANCED},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 8, "head_dim": 8, **_BALANCED},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "n_shared_experts": 1},
        **{"moe_intermediate_size": 8, "first_k_dense_replace": 0},
        **{"q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
    },
    "gpt_oss": {"num_local_experts": 6, "head_dim": 8, "sliding_window": 4, **_BALANCED},
}
TOLERANCE = 2e-6  # their routers, norms and losses work in float32


def published(name, experts="grouped_mm", **changes):
    torch.manual_seed(0)
    options = _SIZES | CONFIGS[name] | {"initializer_range": 0.3, "use_cache": False} | changes
    config = transformers.AutoConfig.for_model(name, **options)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)


def in_turn(name, optimizer=oracle.with_sgd, prepare=lambda model: None, **changes):
    """A `build` for the oracle. Its plain side loops over the experts, which takes float64."""
    kinds = itertools.cycle(["grouped_mm", "eager"])

    def build():
        model = published(name, next(kinds), **changes).double()
        prepare(model)
        return optimizer(model)

    return build


def with_adamw(model):
    return oracle.with_adamw(model, eps=1e-3)  # or float32's rounding of a tiny gradient shows


def tokens(call, rank, rows=2, length=6, masked=False):
    generator = torch.Generator().manual_seed(100 * call + rank)
    ids = torch.randint(1, 24, (rows, length), generator=generator)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if masked:
        batch["attention_mask"] = torch.ones_like(ids)
        batch["attention_mask"][:1, 3 + rank % 2 :] = 0
        batch["labels"][batch["attention_mask"] == 0] = -100
    return (batch,)


def train(model, opt, batch):
    loss = model(**batch).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return loss


class Experts(nn.Module):
    """`style` is how the rows get back: "copy", "inverse", or "add", which weights them first."""

    def __init__(self, count=5, style="copy", between=torch.tanh, width=6):
        super().__init__()
        self.router, self.shared = nn.Linear(width, count), nn.Linear(width, width)
        self.up = nn.Parameter(torch.randn(count, width, 4) / 2)
        self.bias = nn.Parameter(torch.randn(count, 4))
        self.scale = nn.Parameter(torch.ones(4))  # all experts share it
        self.down = nn.Parameter(torch.randn(count, width, 4) / 2)
        self.style, self.between = style, between

    def forward(self, x):
        count, multiply = len(self.up), torch.ops.transformers.grouped_mm_fallback
        weights, ids = self.router(x).softmax(-1).topk(2)
        experts, order = ids.flatten().sort(stable=self.style == "add")
        ends = experts.float().histc(count, 0, count).cumsum(0, dtype=torch.int32)
        hidden = multiply(x[order // 2], self.up, ends) + self.bias[experts]
        rows = multiply(self.between(hidden) * self.scale, self.down.mT, ends)
        if self.style == "add":
            rows = rows * weights.flatten()[order, None]
            return self.shared(x).index_add(0, order // 2, rows)
        if self.style == "copy":
            rows = torch.empty_like(rows).index_copy(0, order, rows)
        else:
            rows = rows[order.argsort()]
        return (rows.unflatten(0, (-1, 2)) * weights[..., None]).sum(1) + self.shared(x)


def by_hand(*layers):
    """A model for `oracle.train`, with a layer of `Experts` for each dict of options."""
    torch.manual_seed(0)
    return nn.Sequential(*(Experts(**each) for each in layers or [{}]), nn.Linear(6, 3)).double()
