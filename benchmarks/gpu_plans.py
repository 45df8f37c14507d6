"""Runs `spmd plan` on published models, for H100s with float32 state and bfloat16 compute.

    python -m benchmarks.gpu_plans scale
    python -m tests.cuda.nullgpu python -m benchmarks.gpu_plans peaks

scale  the command's own time and memory, and the layout that it finds
peaks  that layout's planned peak with accumulation, beside the caching allocator's in a run of it
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

import spmd
from benchmarks import gpu_memory
from benchmarks.configs import CONFIGS
from benchmarks.ranks import say_row
from spmd.comm import mesh
from spmd.comm.transports import rows

GIB, CALLS = 2**30, 2


class Case(NamedTuple):
    model: str
    ranks: int
    tokens: int  # of each rank's one sequence


CASES = {
    "scale": [
        Case("llama3-8b", 64, 8192),
        Case("llama3-8b", 64, 131072),
        Case("llama3-70b", 1024, 8192),
        Case("llama3-405b", 1024, 4096),
        Case("qwen3-30b-a3b", 64, 4096),
        Case("deepseek-v3", 1024, 4096),
    ],
    "peaks": [Case("llama3-8b", 8, 8192), Case("qwen3-30b-a3b", 64, 4096)],
}


def planned(case: Case, calls: int = 1) -> tuple[Any, float, int]:
    """The command's report, its seconds from the start of Python, and its resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        CONFIGS[case.model]().save_pretrained(folder)
        options = f"--world-size {case.ranks} --seq {case.tokens} --accumulate {calls} --json"
        options += " --hardware h100 --dtype float32 --param-dtype bfloat16"
        command = [sys.executable, "-m", "spmd", "plan", folder, *options.split()]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            text = process.stdout.read()  # type: ignore[union-attr]
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"spmd plan failed for {case}.")
    return json.loads(text), time.perf_counter() - start, usage.ru_maxrss * 1024


def scale(cases: list[Case]) -> None:
    say_row("Model", "Ranks", "Tokens", "Seconds", "GB", "Step, s", "Peak, GiB", "Layout")
    for case in cases:
        report, seconds, nbytes = planned(case)
        first = report["layouts"][0]
        figures = seconds, nbytes / 1e9, first["step_seconds"], first["peak_bytes"] / GIB
        say_row(*case, *(f"{each:.1f}" for each in figures), first["python"])


def allocated(case: Case, layout: Any) -> int:
    """The most bytes in any call of an update. One process stands for rank 0."""
    config = CONFIGS[case.model]()
    routed = layout["rows"] * case.tokens * getattr(config, "num_experts_per_tok", 0)

    def balanced(counts: Tensor) -> Tensor:
        return torch.full(counts.shape, routed // counts[0].numel(), dtype=counts.dtype)

    with (
        gpu_memory.job(case.ranks),
        mock.patch.object(mesh, "default_device_type", lambda: "cuda"),
        mock.patch.object(rows, "read_counts", balanced),
    ):
        decorator = eval(layout["python"].removeprefix("@"), {"spmd": spmd, "torch": torch})
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        model.to_empty(device="cuda")  # the first call shards it
        step, opt = decorator(gpu_memory.train_step), torch.optim.AdamW(model.parameters())
        ids = torch.zeros(layout["rows"], case.tokens, dtype=torch.long, device="cuda")
        for _ in range(2):  # the first update makes the optimizer's state
            torch.cuda.reset_peak_memory_stats()
            for call in range(CALLS):
                step(model, opt, ids, call == CALLS - 1)
        return torch.cuda.max_memory_allocated()


def peaks(cases: list[Case]) -> None:
    os.environ["NULLGPU_GIB"] = "200"  # room for the whole model, before it is sharded
    say_row("Model", "Ranks", "Tokens", "Planned, GiB", "Allocated, GiB", "Ratio", "Layout")
    for case in cases:
        layout = planned(case, CALLS)[0]["layouts"][0]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            real = fresh.submit(allocated, case, layout).result()
        figures = layout["peak_bytes"] / GIB, real / GIB, layout["peak_bytes"] / real
        say_row(*case, *(f"{each:.2f}" for each in figures), layout["python"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=CASES)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    args = parser.parse_args()
    cases = [case for case in CASES[args.command] if case.model in args.models]
    {"scale": scale, "peaks": peaks}[args.command](cases)


if __name__ == "__main__":
    main()
