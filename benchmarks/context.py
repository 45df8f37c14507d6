"""Compares ContextParallel with one rank on one long sequence: `python -m benchmarks.context`."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import spmd
from benchmarks import memory
from benchmarks.ranks import launch, say_row
from benchmarks.turns import over_ranks
from spmd.backends.attention import KERNELS

VOCABULARY = 4096
WARM_UP = 2  # the first step makes the optimizer's state, and the second is compiled


def llama(heads: int, length: int) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64 * heads,
        intermediate_size=224 * heads,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2 if heads % 2 == 0 else 1,
        max_position_embeddings=length,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def train_step(model: Any, opt: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def watched_kernels(work: list[float]) -> Any:
    """Adds up the scores that the causal mask leaves to this rank, and attention's CPU seconds."""

    def watched(kernel: Any) -> Any:
        def run(query: Tensor, key: Tensor, value: Tensor, spec: Any, saved: Any) -> Any:
            rows, heads, length, _ = query.shape
            work[0] += rows * heads * length * ((spec.start or 0) + (length + 1) / 2)
            start = time.thread_time()
            results = kernel(query, key, value, spec, saved)
            work[1] += time.thread_time() - start
            return results

        return run

    return mock.patch.dict(KERNELS, {name: watched(each) for name, each in KERNELS.items()})


def measure(args: argparse.Namespace, scratch: str) -> None:
    model = llama(args.heads, args.length)
    opt = torch.optim.AdamW(model.parameters(), 1e-3)
    step = spmd.compile(parallel_mode=spmd.ContextParallel(), backend=args.backend)(train_step)
    data = torch.Generator().manual_seed(0)
    batches = torch.randint(VOCABULARY, (WARM_UP + args.steps, 1, args.length), generator=data)
    losses, seconds, work = [], [], [0.0, 0.0]
    with watched_kernels(work):
        for tokens in batches:
            dist.barrier()
            start = time.perf_counter()
            losses.append(step(model, opt, tokens).item())
            seconds.append(time.perf_counter() - start)
    before = memory.settled()
    peak = memory.peak_during(lambda: step(model, opt, batches[0])) - before
    most, least = over_ranks(work), over_ranks(work, dist.ReduceOp.MIN)
    result = {
        "losses": losses,
        "seconds": statistics.median(over_ranks(seconds[WARM_UP:])),
        "bytes": over_ranks([peak])[0],
        "spread": [high / low for high, low in zip(most, least, strict=True)],
    }
    if dist.get_rank() == 0:
        args.result.write_text(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="of one thread each")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=4, help="of 64 features each")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    args = parser.parse_args()
    if min(args.ranks, args.length, args.heads, args.steps) < 1:
        parser.error("all numbers must be at least 1")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        args.result = Path(folder, "result.json")
        for ranks in dict.fromkeys((1, args.ranks)):
            launch(measure, args, ranks)
            results[ranks] = json.loads(args.result.read_text())
    one = results[1]
    for ours, theirs in zip(results[args.ranks]["losses"], one["losses"], strict=True):
        if not math.isclose(ours, theirs, rel_tol=1e-4):
            raise SystemExit(f"The ranks' loss is {ours}, and one rank's {theirs}.")
    titles = ["Ranks", "Median step, s", "Speed", "Peak above the state, MiB", "Share"]
    say_row(*titles, "Causal scores, most over least", "Attention's CPU time, most over least")
    say_row(*["---"] * 7)
    for ranks, each in results.items():
        speed = f"{each['seconds']:.2f}", f"{one['seconds'] / each['seconds']:.2f}"
        held = f"{each['bytes'] / 2**20:.0f}", f"{each['bytes'] / one['bytes']:.2f}"
        say_row(ranks, *speed, *held, *(f"{ratio:.3f}" for ratio in each["spread"]))


if __name__ == "__main__":
    main()
