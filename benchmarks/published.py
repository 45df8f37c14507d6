"""Sets `spmd.plan`'s predictions beside published runs, planned with the same recipe.

python -m benchmarks.published

The runs are from torchtitan's docs/performance.md: Llama 3 on 64 A100s of 80 GB under FSDP2, with
float32 state, bfloat16 compute, one sequence of 8,192 tokens on each, and no compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import spmd
from benchmarks.configs import CONFIGS
from spmd.planning.command import train_step

RANKS, LENGTH = 64, 8192


def _selective() -> Any:
    """Keeps attention's results and every second product."""
    products = {False: 0, True: 0}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_product = op is torch.ops.aten.mm.default
        products[context.is_recompute] += is_product
        is_kept = products[context.is_recompute] % 2 if is_product else "attention" in str(op)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _checkpoint(model: Any, **options: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False, **options})


RUNS: list[tuple[str, str, Callable[[Any], None], int]] = [
    ("llama3-8b", "selective, by op", functools.partial(_checkpoint, context_fn=_selective), 2973),
    ("llama3-70b", "full", _checkpoint, 331),
]


def main() -> None:
    print("| Model | Checkpointing | Published | Predicted | Ratio | Peak |")
    for name, recipe, checkpoint, published in RUNS:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).train()
            ids = torch.empty(1, LENGTH, dtype=torch.long)
        checkpoint(model)
        options: Any = {"backend": "eager", "param_dtype": torch.bfloat16}
        step = spmd.compile(parallel_mode=spmd.DataParallel("fully_shard"), **options)(train_step)
        args = model, torch.optim.AdamW(model.parameters()), {"input_ids": ids, "labels": ids + 0}
        plan = spmd.plan(step, args, world_size=RANKS, hardware="a100").to_json()
        speed, peak = plan["tokens_per_second"] / RANKS, plan["peak_bytes"] / 2**30
        figures = f"{published:,} | {speed:,.0f} | {speed / published:.2f} | {peak:.1f} GiB"
        print(f"| {name} | {recipe} | {figures} |")


if __name__ == "__main__":
    main()
