"""The one definition of a block, and the division of a graph into the blocks' spans.

A block is a numbered module, such as "model.layers.3". Numbered modules can nest, so a stage may
choose which of them count. An op belongs to the innermost chosen block around its module.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from torch import fx

from spmd.ir.nodes import nbytes, static_value

Label = tuple[str, str]  # a phase, and a block or a module

_LIGHT_BYTES = 4 * 2**20


@functools.lru_cache(maxsize=4096)
def _numbered(module: str) -> tuple[str, ...]:
    """A module's path up to each of its indices, outermost first."""
    parts = module.split(".")
    return tuple(".".join(parts[:count]) for count, part in enumerate(parts, 1) if part.isdigit())


def block(module: str, chosen: Collection[str] | None = None) -> str:
    """The module's block, or "" if it is in none. By default the outermost ones are chosen."""
    around = _numbered(module)[:1] if chosen is None else reversed(_numbered(module))
    return next((each for each in around if chosen is None or each in chosen), "")


def block_or_module(module: str) -> str:
    return block(module) or module


def any_block(text: str) -> str:
    """Puts `*` for the index of a repeated block in the paths, as in "layers.*.mlp"."""
    return re.sub(r"(?<=\w\.)\d+(?=\.)", "*", text)


def _totals(weights: Mapping[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for path, weight in weights.items():
        totals.update(dict.fromkeys(_numbered(path), weight))
    return totals


def light_blocks(modules: Collection[str], weights: Mapping[str, int], limit: int) -> list[str]:
    """The outermost blocks, in order. One over the limit is replaced by those in it, if several."""
    paths, totals = (
        [_numbered(each) for each in _totals(dict.fromkeys(modules, 1))],
        _totals(weights),
    )
    children = Counter(path[-2] for path in paths if len(path) > 1)
    heavy = {each for each, count in children.items() if count > 1 and totals[each] > limit}
    return [path[-1] for path in paths if path[-1] not in heavy and heavy.issuperset(path[:-1])]


def repeated_blocks(weights: Mapping[str, int], least: int) -> set[str]:
    """The blocks that weigh at least that much, as does another of the same list."""
    large = {each: each.rpartition(".")[0] for each, n in _totals(weights).items() if n >= least}
    lists = Counter(large.values())
    return {each for each, parent in large.items() if lists[parent] > 1}


def _by_origin(graph: fx.Graph) -> Callable[[fx.Node], Label | None]:
    """A block with over an eighth of the gathered parameters, as a ResNet's last, is too large."""
    sizes, modules = {}, set()
    for node in graph.nodes:
        if "origin" in node.meta:
            modules.add(node.meta["origin"].module)
        if node.meta.get("purpose") == "parameter" and static_value(node) is not None:
            shard = node
            while len(shard.all_input_nodes) == 1:
                shard = shard.all_input_nodes[0]
            if "input" in shard.meta:
                sizes[shard.meta["input"].name] = nbytes(node)
    chosen = set(light_blocks(modules, sizes, max(sum(sizes.values()) // 8, _LIGHT_BYTES)))
    names = {each: block(each, chosen) or (_numbered(each) or [each])[-1] for each in modules}

    def label(node: fx.Node) -> Label | None:
        origin = node.meta.get("origin") if node.op != "placeholder" else None
        return origin and (origin.phase, names[origin.module])

    return label


class BlockSpan(list[fx.Node]):
    """Consecutive nodes of one phase and one block or module. The first span has neither."""

    def __init__(self, label: Label | None) -> None:
        self.label = label
        self.phase, self.name = label or ("", "")


def spans(
    graph: fx.Graph, label_of: Callable[[fx.Node], Label | None] | None = None
) -> list[BlockSpan]:
    """All the graph's nodes, in order. A node with no label joins the span before it."""
    found, label_of = [BlockSpan(None)], label_of or _by_origin(graph)
    latest = 0  # the index of the last block's span in this phase, if any
    for node in graph.nodes:
        label = label_of(node) or found[-1].label
        if label is not None and label != found[-1].label:
            if label == found[latest].label:
                # The block goes on, so what interrupted it (a sum of gradients) is part of it.
                found[latest] += [each for span in found[latest + 1 :] for each in span]
                del found[latest + 1 :]
            else:
                found.append(BlockSpan(label))
                if block(label[1]) or label[0] != found[latest].phase:
                    latest = len(found) - 1 if block(label[1]) else 0
        found[-1].append(node)
    return [span for span in found if span]


def span_numbers(graph: fx.Graph) -> dict[fx.Node, int]:
    return {node: number for number, span in enumerate(spans(graph)) for node in span}


def span_ends(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the one that follows its span."""
    return {
        node: span[-1] if span[-1].op == "output" else span[-1].next
        for span in spans(graph)
        for node in span
    }
