"""Races TRL's `SFTTrainer` with and without `compile_trainer`: `python -m benchmarks.sft`.

Each contender runs `trainer.train()` on two ranks of its own, and waits between steps for its turn.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl

import spmd
from benchmarks import memory, race
from benchmarks.jobs import Job, prepare_processes
from benchmarks.ranks import say_row
from benchmarks.workloads import WORKLOADS, Workload, check_losses
from spmd.integrations.transformers import compile_trainer

PEERS = ["ddp", "ddp_compiled"]
STYLES = ["replicate", "fully_shard"]
RANKS, ROWS, VOCABULARY = 2, 4, 32000
# Of each batch. The first epoch meets them all, so no contender compiles during its turns.
LONGEST = [288, 352, 416]


def examples() -> datasets.Dataset:
    """Random tokens, in the order of the batches. The ranks' lengths differ in each step."""
    draw, rows = random.Random(0), []
    for step in range(len(LONGEST)):
        for rank in range(RANKS):
            longest = LONGEST[(step + rank) % len(LONGEST)]
            lengths = [longest, *(draw.randint(longest // 2, longest) for _ in range(ROWS - 1))]
            rows += [{"input_ids": draw.choices(range(2, VOCABULARY), k=n)} for n in lengths]
    return datasets.Dataset.from_list(rows)


def llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_attention_heads=4,
        tie_word_embeddings=True,
        eos_token_id=1,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config)


def build(contender: str, model: torch.nn.Module, folder: str) -> Any:
    """TRL's defaults, with its activation checkpointing, but in float32."""
    words = tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<eos>"
    )
    args = trl.SFTConfig(
        folder,
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=ROWS,
        train_sampling_strategy="sequential",
        max_steps=10_000,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        torch_compile=contender == "ddp_compiled",
        ddp_find_unused_parameters=False,
    )
    trainer = trl.SFTTrainer(model, args, train_dataset=examples(), processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    if contender in STYLES:
        compile_trainer(trainer, parallel_mode=spmd.DataParallel(contender))
    return trainer


class Turns(transformers.TrainerCallback):
    """Answers a `Job` from inside the trainer's loop."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._done = pipe, threading.Event()
        self.peak: Any = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        request, *steps = self._pipe.recv()
        if request == "weigh":
            memory.settled()
            self.peak = ThreadPoolExecutor().submit(memory.peak_during, self._done.wait)
        self._steps, self._losses = steps[0] if steps else 1, list[float]()
        dist.barrier()
        self._start = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        self._losses += [logs["loss"]] if "loss" in logs else []
        if self.peak is not None:
            self._done.set()
            control.should_training_stop = True
        elif len(self._losses) == self._steps:
            self._pipe.send((time.perf_counter() - self._start, self._losses))
            self.on_train_begin()


def serve(pipe: Connection, contender: str, workload: Workload) -> None:
    """The peak is the most in use during a step, less what outlives the trainer."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ["CI"] = "1"  # TRL then sends no usage report
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        trainer, turns = build(contender, workload.model(), folder), Turns(pipe)
        trainer.add_callback(turns)
        trainer.train()
    trainer.accelerator.free_memory()
    del trainer
    pipe.send((turns.peak.result() - memory.settled(), 0))


def report(rows: dict[str, Any]) -> None:
    peers = [name for name in PEERS if name in rows]
    over = [f"{what} {name}" for what in ("Speed over", "Peak over") for name in peers]
    say_row("Contender", "Start, s", "Median ms", "Peak MiB", *over)
    say_row(*["---"] * (4 + len(over)))
    for name, row in rows.items():
        pairs = (zip(row["seconds"], rows[peer]["seconds"], strict=True) for peer in peers)
        ratios = [statistics.median(b / a for a, b in each) for each in pairs]
        ratios += [row["peak"] / rows[peer]["peak"] for peer in peers if rows[peer]["peak"]]
        figures = row["start"], 1e3 * statistics.median(row["seconds"]), row["peak"] / 2**20
        say_row(name, *(f"{each:.0f}" for each in figures), *(f"{each:.2f}" for each in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=PEERS + STYLES, default=PEERS + STYLES)
    parser.add_argument("--rounds", type=int, default=6, help="timed steps of each contender")
    parser.add_argument("--layers", type=int, default=4, help="with more, the head counts for less")
    args = parser.parse_args()
    if min(args.rounds, args.layers) < 1:
        parser.error("--rounds and --layers must be at least 1")
    prepare_processes(builds_header=False)
    workload = dataclasses.replace(WORKLOADS["llama"], build=functools.partial(llama, args.layers))
    rows: dict[str, Any] = {}
    with ExitStack() as stack:
        jobs = {}
        for name in dict.fromkeys(args.contenders):
            print(f"preparing {name}", flush=True)
            jobs[name] = stack.enter_context(Job(name, workload, RANKS, serve=serve))
            seconds, losses = jobs[name].train(len(LONGEST) + 1)
            rows[name] = {"start": seconds, "losses": losses, "seconds": []}
        race.take_turns(jobs, rows, args.rounds, 1)
        for name, job in jobs.items():
            rows[name]["peak"], _ = job.weigh()
    report(rows)
    check_losses(workload, rows)


if __name__ == "__main__":
    main()
