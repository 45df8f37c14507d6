"""Runs the CUDA tests and the race on one GPU, within a time limit: `python -m benchmarks.gpu`.

It downloads nothing. The tests may take half of the time, and the race has the rest.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
GRACE_SECONDS = 5  # for an interrupted pytest to print what it has
CORES_FOR_A_WORKER = 4
MOST_WORKERS = 4  # they take turns on the GPU


def run(arguments: list[str], seconds: float) -> str:
    """Runs a module on the first GPU, and ends it and all of its ranks when the time is up."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": first}
    variables |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    command, start = [sys.executable, "-m", *arguments], time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True) as process:
        try:
            outcome = "failed" if process.wait(max(0, seconds - GRACE_SECONDS)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"{outcome} after {time.monotonic() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--minutes", type=float, default=9.5, help="the limit for both parts")
    add("--tests", default="not four_ranks", help="which tests, as for pytest's -k")
    add("--workloads", nargs="+", default=["llama_1b"], help="the race's")
    add("--json", type=Path, default=Path("race-gpu.json"), help="where the race's figures go")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error(f"--minutes must be more than 0, not {args.minutes}")
    if not torch.cuda.device_count():
        parser.error("torch finds no GPU. docs/internals/testing.md says how to test without one.")
    if args.json.is_dir() or not args.json.parent.is_dir():
        parser.error(f"--json must name a file in a folder that exists, not {args.json}")
    end = time.monotonic() + 60 * args.minutes
    tests = ["pytest", "tests/cuda", "-q", "-o", "addopts=", "-m", "not no_gpu", "-k", args.tests]
    # The tests' time goes on tracing and compiling. Each worker has two ranks of its own.
    tests += ["-n", str(min(len(os.sched_getaffinity(0)) // CORES_FOR_A_WORKER, MOST_WORKERS))]
    race = ["benchmarks.race", "--device", "cuda", "--ranks", "1", "--workloads", *args.workloads]
    outcomes = {"tests": run(tests, 30 * args.minutes)}
    outcomes["race"] = run([*race, "--json", str(args.json.resolve())], end - time.monotonic())
    for name, outcome in outcomes.items():
        print(f"The {name} {outcome}.")
    sys.exit(not all(outcome.startswith("passed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
