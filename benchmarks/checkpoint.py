"""Loads and trains a model too big for one rank, then races save and load against torch's own.

    python -m benchmarks.checkpoint [--ranks 4] [--layers 24] [--json FILE]

The defaults give a Llama of about 500 M parameters, and need 12 GB of memory and 25 GB of disk.
Peak memory is read from Linux's /proc.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

import spmd
from benchmarks.ranks import launch
from benchmarks.workloads import train_step


def build(layers: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=1280,
        intermediate_size=3584,
        num_hidden_layers=layers,
        num_attention_heads=10,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def write_weights(folder: Path, layers: int) -> None:
    """Random weights in several files with an index, as a hub repository has them."""
    folder.mkdir()
    shapes = [(key, value.shape) for key, value in build(layers).state_dict().items()]
    noise = torch.randn(max(shape.numel() for _, shape in shapes)) * 0.02
    weight_map = {}
    for start in range(0, len(shapes), 30):
        name = f"model-{start:05}.safetensors"
        tensors = {
            key: noise[: shape.numel()].view(shape).roll(index) + (len(shape) == 1)
            for index, (key, shape) in enumerate(shapes[start : start + 30], start)
        }
        safetensors.torch.save_file(tensors, folder / name)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def resident(field: str) -> int:
    """The most that any rank has, in bytes: `VmRSS` now, or `VmHWM` ever."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    most = torch.tensor(int(found[1]) * 1024)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def race(model: nn.Module, opt: torch.optim.Optimizer, folder: Path, rounds: int) -> dict[str, Any]:
    """Both sides write and sync a new folder, and load in place from the page cache."""
    objects = {"model": model, "opt": opt}

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "opt": opt.state_dict()}

    path = folder / "checkpoint"
    sides = {
        "spmd": (lambda: spmd.save(path, objects), lambda: spmd.load(path, objects)),
        "torch": (
            lambda: dcp.save(state(), checkpoint_id=path),
            lambda: dcp.load(state(), checkpoint_id=path),
        ),
    }
    seconds: dict[str, dict[str, list[float]]] = {"save": {}, "load": {}}
    for turn in range(rounds):
        for name in sorted(sides, reverse=bool(turn % 2)):
            for action, work in zip(seconds, sides[name], strict=True):
                seconds[action].setdefault(name, []).append(timed(work))
            if dist.get_rank() == 0:
                shutil.rmtree(path)
    return seconds


def run(folder: Path, options: argparse.Namespace, scratch: str) -> None:
    rank = dist.get_rank()
    model = build(options.layers)
    count = sum(parameter.numel() for parameter in model.parameters())
    idle = resident("VmRSS")
    spmd.load_pretrained(model, folder / "weights")
    opt = torch.optim.AdamW(model.parameters(), lr=1e-5)
    mode = spmd.DataParallel("fully_shard")
    step = spmd.compile(parallel_mode=mode, backend=options.backend)(train_step)
    tokens = torch.randint(8192, (1, 16), generator=torch.Generator().manual_seed(rank))
    batch = {"input_ids": tokens, "labels": tokens}
    losses = [step(model, opt, batch).item() for _ in range(options.steps)]
    spmd.save(folder / "first", {"model": model, "opt": opt})
    spmd.load(folder / "first", {"model": model, "opt": opt})
    peak = resident("VmHWM")
    if rank == 0:  # or these crowd the race's files out of the page cache
        shutil.rmtree(folder / "first")
        shutil.rmtree(folder / "weights")
    seconds = race(model, opt, folder, options.rounds)
    if rank:
        return
    whole = count * 4 * 3  # float32 parameters, and AdamW's two moments
    print(f"{count / 1e6:.0f} M parameters on {options.ranks} ranks; losses {losses}")
    print(f"model and optimizer state      {whole / 1e9:.2f} GB")
    for label, size in (("whole process", peak), ("less imports", peak - idle)):
        print(f"fullest rank, {label:16} {size / 1e9:.2f} GB  ({size / whole:.3f} of it)")
    for action, times in seconds.items():
        ours, theirs = (statistics.median(times[name]) for name in ("spmd", "torch"))
        print(f"{action}: spmd {ours:.2f} s, torch {theirs:.2f} s  ({ours / theirs:.2f}x the time)")
    if options.json:
        sizes = {"parameters": count, "state_bytes": whole, "peak_bytes": peak, "idle_bytes": idle}
        options.json.write_text(json.dumps(sizes | {"losses": losses, "seconds": seconds}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3, help="saves and loads for each side")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="eager")
    parser.add_argument("--folder", type=Path, help="where to put temporary files")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).resolve()
        write_weights(folder / "weights", options.layers)
        launch(functools.partial(run, folder), options, options.ranks)


if __name__ == "__main__":
    main()
