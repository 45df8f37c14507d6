"""`spmd plan`: the layouts in which a transformers model fits."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spmd.errors import SpmdError
from spmd.planning import hardware as hardwares
from spmd.planning.api import MOST_RANKS, rehearsed, searched
from spmd.report import Report, tables
from spmd.report.text import aligned, printable
from spmd.runtime.tuning import format_bytes, parse_budget

_MOST_BLOCKS = 4096
_MOST_PRINTED = 10  # layouts
_TASKS = ("MaskedLM", "Seq2SeqLM", "CausalLM")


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
    add("--hardware", help="a100, h100 or a TOML file (default: measure this machine)")
    batch = plan.add_mutually_exclusive_group().add_argument
    batch("--batch", type=_count(2**16), metavar="B", help="sequences for each rank (default: 1)")
    batch(
        "--global-batch", type=_count(2**24), metavar="G", help="sequences for all ranks together"
    )
    add("--seq", type=_count(2**22), required=True, metavar="S", help="tokens in a sequence")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of all the state")
    add("--memory-budget", metavar="BYTES", help="for each rank, such as 70GB (default: all)")
    add("--json", action="store_true", help="print the report as JSON, with every layout")
    add("--html", metavar="FILE", help="write the first layout's report as a page")
    return parser


def build_model(name: str, dtype: torch.dtype) -> nn.Module:
    """On the meta device. Only the configuration is read, and no code from it is run."""
    try:
        import transformers
    except ImportError:
        raise ValueError("`spmd plan` needs transformers: pip install transformers") from None
    if not os.path.exists(name) and (name.endswith(".json") or name.startswith((".", os.sep))):
        raise ValueError(f"MODEL is {name!r}, which is no file or folder.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"The configuration of {name!r} cannot be read: {error}") from None
    blocks = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if isinstance(blocks, int) and blocks > _MOST_BLOCKS:
        raise ValueError(f"{name!r} has {blocks} layers, and the limit is {_MOST_BLOCKS}.")
    config.use_cache = False
    # These may name a kernel on the hub, which would be fetched and imported.
    config._attn_implementation = config._experts_implementation = None
    stated = " ".join(config.architectures or ())
    failure = None
    for task in sorted(_TASKS, key=lambda task: task not in stated):
        try:
            with torch.device("meta"):
                kind = getattr(transformers, f"AutoModelFor{task}")
                return kind.from_config(config, dtype=dtype, trust_remote_code=False).train()
        except Exception as error:
            failure = failure if "Unrecognized configuration" in str(error) else error
    raise ValueError(
        f"No language model can be built from {name!r}: {failure or config.model_type}.\n"
        "  For any other model, call spmd.plan on your own step."
    )


def _plan(options: argparse.Namespace) -> tables.Facts:
    hardware = hardwares.resolve(options.hardware)
    budget = parse_budget(options.memory_budget)
    if options.html and not Path(options.html).absolute().parent.is_dir():
        raise ValueError(f"--html is {options.html!r}, whose folder does not exist.")
    model = build_model(options.model, getattr(torch, options.dtype))
    rows = options.global_batch or (options.batch or 1) * options.world_size
    ids = torch.empty(
        max(rows // options.world_size, 1), options.seq, dtype=torch.long, device="meta"
    )
    args = model, torch.optim.AdamW(model.parameters()), {"input_ids": ids, "labels": ids.clone()}
    with rehearsed(train_step, args, None, options.world_size, hardware) as planner:
        limit = budget or planner.rehearsal.costs.hardware.memory
        return searched(planner, options.world_size, rows, limit, 1)


def _listing(facts: tables.Facts) -> str:
    heads, rows = tables.layout_table(facts)
    rows = rows[:_MOST_PRINTED]
    counts = ["Rows", *(str(each["rows"]) for each in facts["layouts"])]
    head, *lines = aligned([[*row[:-1], n] for row, n in zip([heads, *rows], counts, strict=False)])
    return "\n".join(
        [
            f"{len(facts['layouts'])} layouts are predicted to fit in "
            f"{format_bytes(facts['limit_bytes'])}. The fastest, by estimate:",
            "",
            head,
            *(f"{line}\n    {row[-1]}" for line, row in zip(lines, rows, strict=True)),
            "",
            "Pipeline is stages x microbatches. Rows is the batch that each rank passes.",
            "",
            "AdamW's state and the gradients are in the parameters' dtype, with no float32 copy.",
            "",
            f"The leader by estimate, compiled: {Report(facts)}",
        ]
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 1 if nothing fits, and 2 for bad input."""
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
