"""Trades a summary's activations for time, as the budget's pass would: the cheapest first."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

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
            prices = itertools.accumulate((seconds / nbytes for seconds, nbytes in rungs), max)
            place = index["forward", name], index["backward", name]
            moves += [(price, place, i, rungs[i]) for i, price in enumerate(prices)]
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
