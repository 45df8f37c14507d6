"""`spmd plan`: the layouts in which a transformers model fits."""

from __future__ import annotations

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spmd import backends
from spmd.cost import hardware as hardwares
from spmd.errors import SpmdError
from spmd.modes import DTensorExpandMode
from spmd.planning.api import MOST_RANKS, planner_for, searched
from spmd.planning.configs import build_model
from spmd.planning.report import Report, tables
from spmd.planning.report.report import aligned, printable
from spmd.runtime.compiler import Options
from spmd.runtime.step import Step
from spmd.runtime.tuning import format_bytes, parse_budget

_MOST_PRINTED = 3  # layouts, each of which is compiled first


def train_step(model: nn.Module, opt: torch.optim.Optimizer, batch: dict[str, Tensor]) -> Tensor:
    loss = model(**batch).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return loss


def _count(most: int) -> Any:
    def count(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a number from 1 to {most}, not {text!r}")
        return int(text)

    return count


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("spmd", description="A compiler for distributed training.")
    about = "Predict the layouts in which a language model fits, with AdamW. Nothing is launched."
    plan = parser.add_subparsers(dest="command", required=True).add_parser(
        "plan", help=about, description=about, allow_abbrev=False
    )
    add = plan.add_argument
    add("model", metavar="MODEL", help="a transformers name, a folder or a config.json")
    add("--world-size", type=_count(MOST_RANKS), required=True, metavar="N", help="ranks in all")
    add("--hardware", help="a100, h100, h200 or a TOML file (default: measure this machine)")
    batch = plan.add_mutually_exclusive_group().add_argument
    batch("--batch", type=_count(2**16), metavar="B", help="sequences for each rank (default: 1)")
    batch(
        "--global-batch", type=_count(2**24), metavar="G", help="sequences for all ranks together"
    )
    add("--seq", type=_count(2**22), required=True, metavar="S", help="tokens in a sequence")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the stored state")
    dtypes = ["bfloat16", "float16", "float32"]
    add("--param-dtype", choices=dtypes, help="of the forward and backward passes, and the gathers")
    add("--tf32", action="store_true", help="float32 products run at TF32's rate")
    add("--accumulate", type=_count(2**16), default=1, metavar="N", help="calls for each update")
    add("--memory-budget", metavar="BYTES", help="for each rank, such as 70GB")
    add("--json", action="store_true", help="print the report as JSON, with every layout")
    add("--html", metavar="FILE", help="write the first layout's report as a page")
    return parser


def _plan(options: argparse.Namespace) -> tables.Facts:
    hardware = hardwares.resolve(options.hardware)
    hardware = hardware.with_tf32() if hardware and options.tf32 else hardware
    budget = parse_budget(options.memory_budget)
    if options.html and not Path(options.html).absolute().parent.is_dir():
        raise ValueError(f"--html is {options.html!r}, whose folder does not exist.")
    model = build_model(options.model, getattr(torch, options.dtype))
    rows = options.global_batch or (options.batch or 1) * options.world_size
    ids = torch.empty(
        max(rows // options.world_size, 1), options.seq, dtype=torch.long, device="meta"
    )
    args = model, torch.optim.AdamW(model.parameters()), {"input_ids": ids, "labels": ids.clone()}
    param_dtype = options.param_dtype and getattr(torch, options.param_dtype)
    settings = Options(backends.resolve("inductor"), param_dtype=param_dtype)
    step = Step(train_step, DTensorExpandMode(), settings, {}, 1)
    try:
        with planner_for(step, args, None, options.world_size, hardware) as planner:
            limit = budget or planner.dry_run.costs.hardware.usable_memory
            return searched(
                planner, options.world_size, rows, limit, _MOST_PRINTED, options.accumulate
            )
    except Exception as error:
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, SpmdError) or train_step.__code__ not in codes:
            raise
        raise ValueError(
            f"The model of {options.model!r} fails on {options.seq} tokens, with "
            f"{type(error).__name__}: {error}\n  Check the sizes in its configuration, and --seq."
        ) from None


def _listing(facts: tables.Facts) -> str:
    heads, rows = tables.layout_table(facts)
    shown = [pair for pair in zip(rows, facts["layouts"], strict=True) if pair[1]["compiled"]]
    rows, counts = [row for row, _ in shown], ["Rows", *(str(each["rows"]) for _, each in shown)]
    head, *lines = aligned([[*row[:-2], n] for row, n in zip([heads, *rows], counts, strict=False)])
    return "\n".join(
        [
            f"{len(facts['layouts'])} layouts are predicted to fit in "
            f"{format_bytes(facts['limit_bytes'])}. The fastest, once compiled:",
            "",
            head,
            *(f"{line}\n    {row[-1]}" for line, row in zip(lines, rows, strict=True)),
            "",
            "Pipeline is stages x microbatches. Rows is the batch that each rank passes.",
            "",
            "The parameters, their gradients and AdamW's state are stored in the dtype of --dtype.",
            "",
            f"The first: {Report(facts)}",
        ]
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if nothing fits, and 2 for bad input."""
    options = _parser().parse_args(argv)
    try:
        report = Report(facts := _plan(options))
        if options.html:
            report.to_html(options.html)
    except (SpmdError, ValueError, OSError) as error:
        print("spmd plan:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        return 1 if type(error) is SpmdError else 2
    print(json.dumps(report.to_json()) if options.json else _listing(facts))
    return 0
