"""Unmodified models, and how closely they match one device under tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import spmd
from spmd.state import whole
from tests import zoo

STEPS = 5
MODELS = ["GPT-2", "Llama", "Qwen", "Phi", "Mixtral", "BERT", "T5", "ViT", "nanoGPT"]
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
}


def _inside(outer: Any, **options: Any) -> spmd.ParallelMode:
    return spmd.Hybrid(outer, spmd.TensorParallel(size=2, **options))


LAYOUTS: dict[str, Callable[[], spmd.ParallelMode]] = {
    "tensor": spmd.TensorParallel,
    "sequence": lambda: spmd.TensorParallel(sequence_parallel=True),
    "default": lambda: _inside(spmd.DTensorExpandMode()),
    "default_sequence": lambda: _inside(spmd.DTensorExpandMode(), sequence_parallel=True),
    "replicate": lambda: _inside(spmd.DataParallel("replicate")),
    "shard_update": lambda: _inside(spmd.DataParallel("shard_update")),
    "fully_shard": lambda: _inside(spmd.DataParallel("fully_shard")),
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.grow, self.shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        parts = self.mix(self.before(x)).split(width, dim=2)
        q, k, v = (each.view(rows, length, self.heads, -1).transpose(1, 2) for each in parts)
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        mixed = self.drop(scores.masked_fill(future, -math.inf).softmax(-1)) @ v
        x = x + self.drop(self.merge(mixed.transpose(1, 2).contiguous().view(rows, length, width)))
        return x + self.drop(self.shrink(F.gelu(self.grow(self.between(x)))))


class NanoGPT(nn.Module):
    """A decoder written out by hand, with a tied head. No library has a plan for it."""

    def __init__(
        self,
        layers: int = 2,
        width: int = 16,
        heads: int = 4,
        vocabulary: int = zoo.VOCABULARY,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(32, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.last, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, input_ids: Tensor, labels: Tensor, **unused: Any) -> dict[str, Tensor]:
        places = torch.arange(input_ids.size(1), device=input_ids.device)
        logits = self.head(self.last(self.blocks(self.tokens(input_ids) + self.places(places))))
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    return NanoGPT().double() if name == "nanoGPT" else zoo.build(name)


def batch(name: str, seed: int) -> Any:
    return zoo.batch("GPT-2" if name == "nanoGPT" else name, seed)


def _state(model: nn.Module, opt: torch.optim.Optimizer) -> list[Tensor]:
    states = [value for state in opt.state_dict()["state"].values() for value in state.values()]
    return [whole(each) for each in (*model.state_dict().values(), *states)]


def _plain_step(
    model: nn.Module, opt: torch.optim.Optimizer, batches: list[Any], mode: spmd.ParallelMode
) -> Tensor:
    """One device on the batches joined. Under DataParallel, on the mean of their losses."""
    if len(mode.joined_ranks) == len(batches):
        joined = {key: torch.cat([each[key] for each in batches]) for key in batches[0]}
        return zoo.train_step(model, opt, joined)
    losses = [model(**each)["loss"] for each in batches]
    torch.stack(losses).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return losses[mode.data_rank]


def difference(name: str, layout: str, optimizer: str, backend: str = "eager") -> float:
    """The most that a loss, a parameter or optimizer state differs, on any rank."""
    mode = LAYOUTS[layout]()
    step = spmd.compile(parallel_mode=mode, backend=backend)(zoo.train_step)
    ours, theirs = build(name), build(name)
    our_opt, their_opt = (OPTIMIZERS[optimizer](model.parameters()) for model in (ours, theirs))
    actual, expected = [], []
    for call in range(STEPS):
        batches = [batch(name, 10 * call + rank) for rank in range(mode.data_size)]
        actual.append(step(ours, our_opt, batches[mode.data_rank]))
        expected.append(_plain_step(theirs, their_opt, batches, mode).detach())
    pairs = zip(actual + _state(ours, our_opt), expected + _state(theirs, their_opt), strict=True)
    largest = torch.stack([(a - b).abs().max().double() for a, b in pairs]).max()
    largest = largest.nan_to_num(torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()
