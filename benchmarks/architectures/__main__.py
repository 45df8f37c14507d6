"""Trains every architecture of transformers at a tiny size on 2 ranks, against the plain step.

python -m benchmarks.architectures

Results are kept in a file, so a run goes on where the last one stopped.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path

from benchmarks.architectures import compare, models
from benchmarks.architectures.compare import CRASHED, MODES, NO_STEP, OUTCOMES, WORKS, Result
from benchmarks.ranks import say_row
from tests.pool import Pool

SAMPLE = 40
DEADLINE = 120  # seconds, after which the ranks count as hung

Results = dict[tuple[str, str], Result]  # by mode and architecture


def read(path: Path) -> Results:
    """A later line takes the place of an earlier one."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {(mode, name): Result(*result) for mode, name, *result in rows}


def chosen(mode: str) -> list[str]:
    names = list(models.architectures())
    return names if mode == "fully_shard" else sorted(random.Random(0).sample(names, SAMPLE))


def run(pool: Pool, mode: str, name: str) -> Result:
    """The worse of the two ranks' results."""
    try:
        results = pool.run(compare.compare, name, mode, deadline=DEADLINE)
    except (AssertionError, EOFError) as error:
        return Result(CRASHED, repr(error))
    result = max(results, key=lambda each: OUTCOMES.index(each.outcome))
    if any(each.outcome != result.outcome for each in results) or result.outcome == CRASHED:
        pool.close()  # the ranks may be out of step
    pool.restart_if_crowded()
    return result


def report(results: Results) -> None:
    tasks = models.architectures()
    groups: dict[tuple[str, str], Counter[str]] = {}
    for mode in MODES:
        for name in chosen(mode):
            if (result := results.get((mode, name))) is None:
                continue
            kind = tasks[name]
            if kind == "image-text" and result.outcome != NO_STEP and not result.has_pictures:
                kind += ", with text alone"
            for each in ("all", kind) if mode == "fully_shard" else (f"{SAMPLE}, seeded",):
                groups.setdefault((mode, each), Counter())[result.outcome] += 1
    say_row("Mode", "Architectures", *(outcome.capitalize() for outcome in OUTCOMES))
    say_row(*["---"] * (2 + len(OUTCOMES)))
    for key in sorted(groups, key=lambda key: (list(MODES).index(key[0]), key[1])):
        say_row(*key, *(groups[key][outcome] for outcome in OUTCOMES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model classes to run, or to run again")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--results", type=Path, default=Path("architectures.jsonl"))
    parser.add_argument("--again", nargs="+", choices=OUTCOMES, default=[], help="outcomes to redo")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    args = parser.parse_args()
    if unknown := set(args.names) - set(models.architectures()):
        parser.error(f"not among transformers' architectures: {', '.join(sorted(unknown))}")

    results, pool, end = read(args.results), Pool(2), time.monotonic() + args.seconds
    try:
        for mode, name in [(m, name) for m in args.modes for name in args.names or chosen(m)]:
            known, start = results.get((mode, name)), time.monotonic()
            if start > end or (known and not args.names and known.outcome not in args.again):
                continue
            result = results[mode, name] = run(pool, mode, name)
            with args.results.open("a") as file:
                print(json.dumps([mode, name, *result]), file=file)
            seconds, reason = (
                time.monotonic() - start,
                "" if result.outcome == WORKS else result.reason,
            )
            print(f"{mode}, {name}: {result.outcome} ({seconds:.1f} s) {reason}", flush=True)
    finally:
        pool.close()
    report(results)


if __name__ == "__main__":
    main()
