"""Measures the share of a step that goes to checking its guards.

torchrun --standalone --nproc-per-node 2 -m benchmarks.guards
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
from spmd.capture.captured import Captured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="bert")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS[args.workload]
    trainer = CONTENDERS["replicate"](workload)
    batches = [workload.batch(2 * i + dist.get_rank()) for i in range(args.steps)]
    for batch in batches[:3]:
        trainer(batch)

    guards, steps, match = [], [], Captured.match

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        values = match(*arguments)
        guards.append(time.perf_counter() - start)
        return values

    with mock.patch.object(Captured, "match", timed):
        for batch in batches:
            start = time.perf_counter()
            trainer(batch)
            steps.append(time.perf_counter() - start)
    guard, step = statistics.median(guards), statistics.median(steps)
    if dist.get_rank() == 0:
        print(f"guards {guard * 1e3:.2f} ms of a {step * 1e3:.1f} ms step: {guard / step:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
