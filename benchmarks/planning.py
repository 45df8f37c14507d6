"""Sets plans beside real runs: `python -m benchmarks.planning COMMAND`. It starts its own ranks.

match  collectives, state and peak memory, for each layout
time   step times, for each layout
choice AutoParallel's choice, under a loose budget and a tight one
"""

from __future__ import annotations

import argparse
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.optim import AdamW

import spmd
from benchmarks import memory
from benchmarks.ranks import launch
from benchmarks.ranks import say_row as say
from benchmarks.turns import over_ranks
from benchmarks.workloads import train_step
from spmd import state as sharded
from spmd._torch.tensors import recording
from spmd.comm import local_peers
from spmd.planning.layouts import Layout

MIB = 2**20
LAYOUTS = {
    2: {
        "replicate": Layout(2, 1, "replicate"),
        "shard_update": Layout(1, 2, "shard_update"),
        "fully_shard": Layout(1, 2, "fully_shard"),
        "tensor": Layout(1, 1, "replicate", tensor=2),
        "pipeline": Layout(1, 1, "replicate", stages=2, microbatches=4),
    },
    4: {
        "fully_shard": Layout(1, 4, "fully_shard"),
        "2 x fully_shard": Layout(2, 2, "fully_shard"),
        "fully_shard x tensor": Layout(1, 2, "fully_shard", tensor=2, sequence_parallel=True),
        "shard_update x pipeline": Layout(1, 2, "shard_update", stages=2, microbatches=2),
        "pipeline x tensor": Layout(1, 1, "replicate", stages=2, microbatches=4, tensor=2),
    },
}


def small_llama() -> tuple[Any, int, int]:
    """Its memory is mostly state. With the configuration come a rank's rows and their length."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=4096, num_hidden_layers=2)
    return config, 2, 128


def small_gpt2() -> tuple[Any, int, int]:
    """Its memory is mostly activations, and its first and last weights are tied."""
    sizes = {"n_embd": 128, "n_head": 4, "n_layer": 4, "n_positions": 256, "vocab_size": 2048}
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0), 4, 256


MODELS = {"llama": small_llama, "gpt2": small_gpt2}


def job(args: argparse.Namespace, group: int, seed: int, device: str = "cpu") -> tuple[Any, ...]:
    """`group` is the number of ranks that pass one batch."""
    config, rows, length = MODELS[args.model]()
    config.use_cache, generator = False, torch.Generator().manual_seed(seed)
    ids = torch.randint(config.vocab_size, (rows * group, length), generator=generator)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    return model, AdamW(model.parameters(), 1e-4), {"input_ids": ids, "labels": ids.clone()}


def chosen(args: argparse.Namespace) -> dict[str, Layout]:
    layouts = LAYOUTS[args.ranks].items()
    return {name: layout for name, layout in layouts if not args.only or name in args.only}


def planned(layout: Layout, args: argparse.Namespace) -> Any:
    step = spmd.compile(parallel_mode=layout.mode(), backend=args.backend)(train_step)
    values = job(args, layout.group, 0, "meta")
    return spmd.plan(step, values, world_size=dist.get_world_size()).to_json()


def written_bytes() -> int:
    """What this process has written, to sockets among the rest."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def state_bytes(model: torch.nn.Module, opt: torch.optim.Optimizer) -> int:
    held = [*model.parameters(), *(t for state in opt.state.values() for t in state.values())]
    tensors = map(sharded.local, [*held, *model.buffers()])
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_meta)


def match(args: argparse.Namespace) -> None:
    say(
        "Layout",
        "Collectives",
        "Equal",
        "Sent, planned / counted",
        "State equal",
        "Peak MiB",
        "Real",
    )
    for name, layout in chosen(args).items():
        plan, mode = planned(layout, args), layout.mode()
        step = spmd.compile(parallel_mode=mode, backend=args.backend)(train_step)
        memory.settled()
        with recording(torch.device("cpu")):
            values = job(args, layout.group, mode.data_rank)
            step(*values)
            step(*values)
            memory.settled()
        before = written_bytes()
        with recording(torch.device("cpu")) as changes:
            step(*values)
        is_shown = dist.get_rank() == plan["stage"] * layout.tensor
        own = written_bytes() - before, state_bytes(*values[:2])
        sent, state = over_ranks([each * is_shown for each in own])
        is_equal = spmd.explain(step).to_json()["collectives"] == plan["collectives"]
        # What gloo's threads free goes unseen, so what stays between calls is counted as it goes.
        with recording(torch.device("cpu")) as freed:
            del step, values
            memory.settled()
        (peak,) = over_ranks([max(itertools.accumulate(changes, initial=-sum(freed)))])
        share = sum(each["sent_bytes"] for each in plan["collectives"]) / sent
        counted = f"needs {local_peers.SWITCH}=0" if local_peers.is_possible() else f"{share:.3f}"
        sizes = f"{plan['peak_bytes'] / MIB:.1f}", f"{peak / MIB:.1f}"
        is_same = state == plan["state_bytes"]
        say(name, len(plan["collectives"]), is_equal, counted, is_same, *sizes)


def warmed(args: argparse.Namespace, mode: Any, group: int, budget: int | None = None) -> Any:
    """A call of the step, which has been compiled."""
    step = spmd.compile(parallel_mode=mode, backend=args.backend, memory_budget=budget)(train_step)
    call = functools.partial(step, *job(args, group, mode.data_rank))
    for _ in range(3):
        call()
    return call


def step_times(call: Callable[[], Any], count: int) -> list[float]:
    """Of calls in a row, after one that brings the ranks into step."""
    runs = []
    for _ in range(1 + count):
        start = time.perf_counter()
        call()
        runs.append(time.perf_counter() - start)
    return over_ranks(runs[1:])


def timed(args: argparse.Namespace) -> None:
    """A machine's speed drifts, so each plan is made between two runs of its step."""
    say("Layout", "Measured ms", "Planned ms", "Ratio", "In each turn", "Compute, waits, bubble")
    for name, layout in chosen(args).items():
        call, turns = warmed(args, layout.mode(), layout.group), list[Any]()
        runs = step_times(call, 4)
        for _ in range(args.turns):
            plan = None if dist.get_rank() else planned(layout, args)  # on an idle machine
            runs = runs[-4:] + step_times(call, 4)
            turns.append((statistics.median(runs), plan))
        if dist.get_rank() == 0:
            ratios = [plan["step_seconds"] / real for real, plan in turns]
            real, plan = turns[ratios.index(ratio := statistics.median_low(ratios))]
            stage = plan["stages"][-1]
            parts = [stage[f"{part}_seconds"] for part in ("compute", "waiting", "bubble")]
            figures = f"{real * 1e3:.0f}", f"{real * ratio * 1e3:.0f}", f"{ratio:.2f}"
            each = " ".join(f"{ratio:.2f}" for ratio in ratios)
            say(name, *figures, each, " ".join(f"{part * 1e3:.0f}" for part in parts))


def choice(args: argparse.Namespace) -> None:
    calls = {name: warmed(args, each.mode(), each.group) for name, each in LAYOUTS[2].items()}
    peaks = {n: spmd.explain(call.func).to_json()["peak_bytes"] for n, call in calls.items()}
    (tight,) = map(int, over_ranks([args.tight * peaks["replicate"]]))
    for name, layout in LAYOUTS[2].items():
        if layout.stages == 1 and over_ranks([peaks[name]])[0] > tight:
            label = f"{name}, within the tight budget"
            try:
                calls[label], peaks[label] = warmed(args, layout.mode(), layout.group, tight), tight
            except spmd.SpmdError:
                say(name, "cannot keep the tight budget")
    limits = {"auto, loose": None, "auto, tight": tight}
    modes = {name: spmd.AutoParallel(limit) for name, limit in limits.items()}
    calls |= {name: warmed(args, mode, 1) for name, mode in modes.items()}
    order, runs = random.Random(0), {name: list[float]() for name in calls}
    for _ in range(args.turns * 2):
        for name in order.sample(list(calls), len(calls)):
            runs[name] += step_times(calls[name], 2)
    seconds = {name: statistics.median(each) for name, each in runs.items()}
    say("Layout", "Measured ms", "MiB at most")
    for name, peak in peaks.items():
        say(name, f"{seconds[name] * 1e3:.0f}", f"{peak / MIB:.0f}")
    for name, limit in limits.items():
        fastest = min(seconds[n] for n, peak in peaks.items() if peak <= (limit or peak))
        share = f"{seconds[name] / fastest:.3f} of the fastest that fits"
        say(name, f"{seconds[name] * 1e3:.0f}", share, modes[name].choice)


def _rank(args: argparse.Namespace, scratch: str) -> None:
    for model in args.models:
        args.model = model
        say(model, args.backend)
        {"match": match, "time": timed, "choice": choice}[args.command](args)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["match", "time", "choice"])
    parser.add_argument("--ranks", type=int, choices=list(LAYOUTS), default=2)
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--tight", type=float, default=0.65, help="of what replicas need")
    parser.add_argument("--only", nargs="*")
    args = parser.parse_args()
    launch(_rank, args, args.ranks)


if __name__ == "__main__":
    main()
