"""Divides a graph into stretches: runs of nodes from one block of the model, in one phase."""

from __future__ import annotations

import functools

from torch import fx


@functools.lru_cache(maxsize=4096)
def block(module: str) -> str:
    """The module's path up to its first index, such as "model.layers.3"; "" if it has none."""
    parts = module.split(".")
    for count, part in enumerate(parts, 1):
        if part.isdigit():
            return ".".join(parts[:count])
    return ""


def stretches(graph: fx.Graph) -> list[list[fx.Node]]:
    """All the graph's nodes, in order. Outside blocks, each module has a stretch of its own."""
    found: list[list[fx.Node]] = [[]]
    labels: list[tuple[str, str] | None] = [None]
    latest_block: tuple[tuple[str, str], int] | None = None
    for node in graph.nodes:
        origin = node.meta.get("origin") if node.op != "placeholder" else None
        label = labels[-1]
        if origin is not None:
            label = origin.phase, block(origin.module) or origin.module
        if label is not None and label != labels[-1]:
            if latest_block is not None and latest_block[0] == label:
                # The block goes on, so what interrupted it (a sum of gradients) is part of it.
                index = latest_block[1]
                found[index:] = [[each for stretch in found[index:] for each in stretch]]
                del labels[index + 1 :]
            else:
                found.append([])
                labels.append(label)
                if block(label[1]):
                    latest_block = label, len(found) - 1
                elif latest_block is not None and latest_block[0][0] != label[0]:
                    latest_block = None
        found[-1].append(node)
    return [stretch for stretch in found if stretch]


def label(stretch: list[fx.Node]) -> tuple[str, str] | None:
    """A stretch's phase, and its block or module."""
    for node in stretch:
        if node.op != "placeholder" and (origin := node.meta.get("origin")) is not None:
            return origin.phase, block(origin.module) or origin.module
    return None


def stretch_numbers(found: list[list[fx.Node]]) -> dict[fx.Node, int]:
    return {node: number for number, stretch in enumerate(found) for node in stretch}
