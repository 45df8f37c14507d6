"""Checks, before a call runs, that what each rank's own collectives send is what others expect."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sympy
import torch.distributed as dist
from torch import fx

from spmd._torch.distributed import resolve_group
from spmd.capture.captured import Captured
from spmd.comm import channel
from spmd.errors import RankError
from spmd.ir import collectives
from spmd.ir.sizes import expression
from spmd.partition.call import Call, origin
from spmd.partition.user_collectives import called_as

# Which collective of which group; the sender; the receiver; the number of elements.
Message = tuple[str, int, int, Any]


class Messages:
    """This rank's ends of them. Each is listed by its sender and by its receiver."""

    def __init__(self, captured: Captured) -> None:
        self._lines: dict[Message, str] = {}
        counts: Counter[str] = Counter()
        for node in captured.graph.gm.graph.nodes:
            if (group := collectives.group_of(node)) is not None:
                counts[group] += 1
                messages = _messages(node, group, f"{group} {counts[group]}")
                self._lines |= dict.fromkeys(
                    messages, f"{called_as(node)} at {origin(node).source}"
                )
        symbols = {expression(size): expr.index for expr, size in captured.symbols.items()}
        used = {symbol for message in self._lines for symbol in message[3].free_symbols}
        self._symbols = {symbol: index for symbol, index in symbols.items() if symbol in used}
        self._sized = functools.lru_cache(maxsize=64)(self._with_sizes)

    def _with_sizes(self, *sizes: int) -> dict[Message, str]:
        known = dict(zip(self._symbols, map(sympy.Integer, sizes), strict=True))
        sized = ((m, m[3].xreplace(known), line) for m, line in self._lines.items())
        return {(*m[:3], int(n) if n.is_Integer else -1): line for m, n, line in sized}

    def __call__(self, values: list[Any]) -> dict[Message, str]:
        """Each with its line, for a call with these values on its tape."""
        return self._lines and self._sized(*(values[index] for index in self._symbols.values()))

    def check(self, step: str, values: list[Any]) -> None:
        """Raises on all ranks unless each message has both its ends."""
        rows = channel().gather(step, [[*message, line] for message, line in self(values).items()])
        ends = [{tuple(each[:3]): each[3:] for each in row} for row in rows]
        for key in (key for each in ends for key in each):
            sent, expected = (ends[rank].get(key, [None, "no such call"]) for rank in key[1:])
            if sent[0] != expected[0]:
                raise RankError(
                    f"{step} calls a collective that does not fit between ranks {key[1]} and "
                    f"{key[2]}.\n  rank {key[1]} sends {sent[0] or 0} elements: {sent[1]}\n"
                    f"  rank {key[2]} expects {expected[0] or 0}: {expected[1]}\n"
                    "  Make the same calls on every rank, and pad the tensors to one size."
                )


def _messages(node: fx.Node, group: str, key: str) -> Iterator[Message]:
    """A collective in which all ranks have one size counts as a message around their ring."""
    ranks, own, call = (
        dist.get_process_group_ranks(resolve_group(group)),
        dist.get_rank(),
        Call(node),
    )
    tensors = [each for each in call.inputs if each is not None]
    if call.name == "all_to_all_single":
        row = math.prod(tensors[0].shape[1:])
        splits = zip(ranks, call["input_split_sizes"], call["output_split_sizes"], strict=True)
        pairs = [(rank, sent * row, rank, received * row) for rank, sent, received in splits]
    else:
        place, numel = ranks.index(own), sum(each.numel() for each in tensors)
        pairs = [(ranks[(place + 1) % len(ranks)], numel, ranks[place - 1], numel)]
    for target, sent, source, received in pairs:
        if target != own:
            yield key, own, target, expression(sent)
            yield key, source, own, expression(received)
