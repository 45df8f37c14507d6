"""Trades a summary's activations for time, as the budget's pass would: the cheapest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spmd.planning.summary import ACTIVATIONS, GraphSummary, Ladder, bytes_of


def recomputed(
    graph: GraphSummary, ladders: Mapping[str, Ladder], limit: int, scale: float = 1
) -> GraphSummary:
    """Returns the graph itself if it fits. It has `scale` times the rows that the ladders had."""
    over = np.array([span.peak.sum() - limit for span in graph.spans])
    index = {(span.phase, span.block): i for i, span in enumerate(graph.spans)}
    moves = []
    for name, rungs in ladders.items():
        if ("forward", name) in index and ("backward", name) in index:
            place = index["forward", name], index["backward", name]
            moves += [(price, place, i, rungs[i]) for i, price in enumerate(_prices(rungs))]
    freed, left, added = np.zeros((3, len(over)))
    for _, (first, last), _, (seconds, nbytes) in sorted(moves) if over.max() > 0 else ():
        if (over - freed)[first + 1 : last].max(initial=0) > 0:
            freed[first + 1 : last] += int(nbytes * scale)
            left[first:last] += int(nbytes * scale)
            added[last] += seconds * scale
    spans = []
    for span, *saved, seconds in zip(graph.spans, freed, left, added, strict=True):
        peak, after = (span.peak, span.after) - np.array([bytes_of(ACTIVATIONS, n) for n in saved])
        spans.append(replace(span, seconds=span.seconds + float(seconds), peak=peak, after=after))
    return GraphSummary(graph.before, spans, graph.collectives) if freed.any() else graph


class Savings(NamedTuple):
    """Of one microbatch in a pipeline's stage."""

    nbytes: int = 0
    block_bytes: int = 0  # the most that one block's backward pass makes again
    seconds: float = 0


def stage_savings(ladders: Sequence[Ladder], over: int, in_flight: int, scale: float) -> Savings:
    """What brings down a stage that is `over` its limit, and has a block for each ladder."""
    moves = [
        (price, rung, block, ladder[rung])
        for block, ladder in enumerate(ladders)
        for rung, price in enumerate(_prices(ladder))
    ]
    freed, found = [0] * len(ladders), Savings()
    for _, _, block, (seconds, nbytes) in sorted(moves):
        if in_flight * found.nbytes - found.block_bytes >= over:
            break
        freed[block] += int(nbytes * scale)
        found = Savings(sum(freed), max(freed), found.seconds + seconds * scale)
    return found


def _prices(ladder: Ladder) -> Iterator[float]:
    """Seconds for each byte. A rung is taken only after those before it."""
    return itertools.accumulate((seconds / nbytes for seconds, nbytes in ladder), max)
