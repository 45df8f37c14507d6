"""Fine-tunes a language model with a compiled train step.

torchrun --standalone --nproc-per-node 2 examples/finetune.py --mode fully_shard
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import spmd

MODES = {
    "replicate": lambda: spmd.DataParallel("replicate"),
    "shard_update": lambda: spmd.DataParallel("shard_update"),
    "fully_shard": lambda: spmd.DataParallel("fully_shard"),
    "default": lambda: spmd.DTensorExpandMode(),
    "pipeline": lambda: spmd.PipelineParallel(),
    "tensor": lambda: spmd.TensorParallel(),
    "expert": lambda: spmd.ExpertParallel(parallel_style="fully_shard"),  # for a mixture
    "context": lambda: spmd.ContextParallel(),
    "hybrid": lambda: spmd.Hybrid(
        spmd.DataParallel("replicate"), spmd.DataParallel("fully_shard", size=2)
    ),
}
HELD_OUT_ROWS = 8


def train_step(model, opt, tokens, accumulate, clip, update):
    """An ordinary step. Gradients add up over calls until one has `update` set."""
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    (loss / accumulate).backward()
    if update:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        opt.step()
        opt.zero_grad()
    return loss.detach()


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"--text: cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"--text: {path} is not UTF-8 ({error}). Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"--text: {path} has NUL bytes, so it is not plain text. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text)


def load_rows(args: argparse.Namespace, tokenizer) -> tuple[Tensor, Tensor]:
    """The text as shuffled rows of tokens: those to train on, and those held out."""
    # Many of Python's help topics repeat one another, which would leak into the held-out rows.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = read_text(args.text) if args.text else "\n".join(" ".join(p.split()) for p in paragraphs)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(tokens) // args.length
    if count < 2:
        sys.exit(
            f"The text has {len(tokens)} tokens, and two rows of --length {args.length} need "
            f"{2 * args.length}. Give a longer --text or a smaller --length."
        )
    rows = tokens[: count * args.length].view(count, args.length)
    rows = rows[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    held_out = min(HELD_OUT_ROWS, max(count // 10, 1))
    return rows[held_out:], rows[:held_out]


def batch_of(rows: Tensor, call: int, size: int, rank: int, ranks: int) -> Tensor:
    """A rank's rows for one call. They follow from the call's number, so a run can resume."""
    first = (call * ranks + rank) * size
    return rows[torch.arange(first, first + size) % len(rows)]


def load_model(args: argparse.Namespace):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        config = transformers.AutoConfig.from_pretrained(args.model)
        if args.no_dropout:
            for name, value in config.to_dict().items():
                if "drop" in name and isinstance(value, float):
                    setattr(config, name, 0.0)
        # On a GPU it would fetch kernels from the hub, for layers that spmd compiles anyway.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, config=config, dtype=torch.float32, use_kernels=False
        )
    except (OSError, ValueError) as error:
        sys.exit(f"--model: cannot load {args.model} as a causal language model.\n{error}")
    if args.length > (limit := getattr(config, "max_position_embeddings", args.length)):
        sys.exit(f"--length is {args.length}, but {args.model} takes at most {limit} tokens.")
    return model.train(), tokenizer


def make_schedule(opt: torch.optim.Optimizer, args: argparse.Namespace, done: int = 0):
    def factor(step: int) -> float:
        return min(1, (step + 1) / (args.warmup + 1))

    return torch.optim.lr_scheduler.LambdaLR(opt, factor, last_epoch=done - 1)


def steps_done(opt: torch.optim.Optimizer) -> int:
    """The optimizer's own count, which is right even before the loop has noted the last step."""
    return max((int(state["step"]) for state in opt.state.values()), default=0)


def make_optimizer(model: nn.Module, args: argparse.Namespace):
    opt = torch.optim.AdamW(model.parameters(), args.lr)
    return opt, make_schedule(opt, args)


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor) -> float:
    """Every rank calls this, as a sharded model gathers its weights from all of them."""
    loss = model.eval()(input_ids=rows, labels=rows, use_cache=False).loss.item()
    model.train()
    return loss


def sample(model, tokenizer, prompt: Tensor) -> str:
    """Greedy, so that every rank makes the same calls."""
    tokens = model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=min(16, getattr(model.config, "max_position_embeddings", 64) // 2),
        do_sample=False,
        repetition_penalty=1.3,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(tokens[0])


def starting_point(args: argparse.Namespace) -> Path | None:
    """A job goes on from its own checkpoint if there is one, however it was started again."""
    if args.save and (args.save / "checkpoint.json").exists():
        return args.save
    return None if args.resume == args.save else args.resume


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def at_least(low: float, kind: type = int):
    def number(text: str):
        if not kind(text) >= low:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {text}")
        return kind(text)

    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    add("--text", type=Path, help="a UTF-8 file to train on, in place of Python's help topics")
    add("--mode", choices=MODES, default="replicate", help="how the ranks share the work")
    add("--device", choices=["cpu", "cuda"], help="a GPU for each rank, if there are enough")
    add("--precision", choices=["float32", "bfloat16"], help="of the compute; bfloat16 on a GPU")
    add("--backend", choices=["inductor", "eager"], default="inductor", help="spmd's back end")
    add("--steps", type=at_least(1), default=12, help="optimizer steps")
    add("--batch", type=at_least(1), default=2, help="rows in a call, for each data rank")
    add("--length", type=at_least(2), default=64, help="tokens in a row")
    add("--lr", type=at_least(0, float), default=1e-4, help="the learning rate")
    add("--warmup", type=at_least(0), default=2, help="steps over which the rate rises")
    add("--accumulate", type=at_least(1), default=1, help="calls for each optimizer step")
    add("--clip", type=at_least(0, float), default=1.0, help="the largest gradient norm")
    add("--no-dropout", action="store_true", help="switch the model's dropout off")
    add("--save", type=Path, help="a checkpoint folder; the job resumes from it if it can")
    add("--save-every", type=at_least(1), default=100, help="steps between checkpoints")
    add("--resume", type=Path, help="a checkpoint to start from while --save has none")
    add("--export", type=Path, help="a folder for the result, as plain transformers loads it")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    mode = MODES[args.mode]()
    rank, ranks = mode.data_rank, mode.data_size
    torch.manual_seed(rank)

    world = dist.get_world_size() if dist.is_initialized() else 1
    device = torch.device("cpu") if args.device == "cpu" else mode.device
    if args.device not in (None, device.type):
        sys.exit(
            f"--device cuda needs a GPU for each of a machine's ranks, and torch finds "
            f"{torch.cuda.device_count()} here. Start fewer ranks, or pass --device cpu."
        )
    precision = args.precision or ("bfloat16" if device.type == "cuda" else "float32")
    say(f"Loading {args.model} on {world} rank{'s' * (world > 1)}, mode {args.mode}")
    say(f"Computing on {device.type} in {precision}")
    model, tokenizer = load_model(args)
    rows, held_out = (part.to(device) for part in load_rows(args, tokenizer))
    model.to(device)
    opt, _ = make_optimizer(model, args)
    dtype = torch.bfloat16 if precision == "bfloat16" else None  # the weights stay in float32
    step = spmd.compile(parallel_mode=mode, backend=args.backend, param_dtype=dtype)(train_step)

    objects = {"model": model, "opt": opt}
    if checkpoint := starting_point(args):
        spmd.load(checkpoint, objects)
        say(f"Resumed from {checkpoint} after step {steps_done(opt)}")
    done = steps_done(opt)
    schedule = make_schedule(opt, args, done)

    def save() -> None:
        spmd.save(args.save, objects)
        say(f"Saved step {steps_done(opt)} to {args.save}")

    def save_and_exit(number: int, frame: object) -> None:
        save()
        sys.exit(128 + number)

    before = evaluate(model, held_out)
    say(f"Held-out loss before: {before:.4f}")
    tokens_per_step = args.accumulate * ranks * args.batch * args.length
    seconds = []
    if args.save:
        signal.signal(signal.SIGTERM, save_and_exit)  # pre-emption
    for index in range(done, args.steps):
        if index == done:
            say("Compiling: the first two steps take a minute or two, less once cached...")
        start, loss = time.perf_counter(), 0.0
        for part in range(args.accumulate):
            tokens = batch_of(rows, index * args.accumulate + part, args.batch, rank, ranks)
            update = part == args.accumulate - 1
            loss += step(model, opt, tokens, args.accumulate, args.clip, update).item()
        schedule.step()
        seconds.append(time.perf_counter() - start)
        say(
            f"step {index + 1:>3}/{args.steps}  loss {loss / args.accumulate:.4f}  "
            f"{seconds[-1]:5.1f} s  {tokens_per_step / seconds[-1]:.0f} tokens/s"
        )
        if args.save and ((index + 1) % args.save_every == 0 or index + 1 == args.steps):
            save()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if steady := seconds[2:]:
        say(f"{tokens_per_step * len(steady) / sum(steady):.0f} tokens a second once compiled")
    say(f"Held-out loss after: {evaluate(model, held_out):.4f} (before: {before:.4f})")
    say(f"Sample: {sample(model, tokenizer, held_out[:1, :8])!r}")
    if args.export:
        weights = spmd.full_state_dict(model)
        if os.environ.get("RANK", "0") == "0":  # several ranks may have data rank 0
            model.save_pretrained(args.export, state_dict=weights)
            tokenizer.save_pretrained(args.export)
        say(f"Exported to {args.export}")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
