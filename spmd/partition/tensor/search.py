"""Chooses which weights to shard: the regions that communicate least for their weights' size."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from spmd.errors import PartitionError
from spmd.ir.attention import attention_nodes
from spmd.ir.blocks import any_block
from spmd.ir.extents import shape_of
from spmd.partition.axis import Axis, Policy, tensor_axis
from spmd.partition.call import Call
from spmd.partition.cross_entropy import fuse_split_cross_entropy
from spmd.partition.grouped_heads import has_too_few_key_heads, repeat_key_heads
from spmd.partition.io_specs import stay_policy
from spmd.partition.placement import Shard, stationary
from spmd.partition.propagate import Hints
from spmd.partition.tensor.regions import Region, even_split, region_of
from spmd.partition.tensor.user_plan import planned_dims
from spmd.partition.tensor.weights import Use, Weights

_NOTABLE = 0.02  # the share of all parameters from which those left whole are worth a warning


def choose_split_weights(graph: fx.Graph, axes: Sequence[Axis]) -> tuple[Sequence[Axis], Hints]:
    """Returns the axes with a "stay" policy for each weight to shard, and hints for the propagator.

    It may rewrite `graph`. The result follows from its structure, and not from batch sizes.
    """
    asked = [axis.strategy.tensor_parallel for axis in axes if axis.strategy.tensor_parallel]
    if len(asked) > 1:
        raise PartitionError("A Hybrid takes one TensorParallel. Give it the product of the sizes.")
    if (index := tensor_axis(axes)) is None:
        for options in asked:
            planned_dims(Weights(graph), options.plan)  # one rank refuses what several would
        return axes, Hints()
    axis = axes[index]
    for call in map(Call, attention_nodes(graph)):
        if has_too_few_key_heads(call, axis.size):
            repeat_key_heads(call, call["query"].shape[1])
    weights = Weights(graph)
    placed: dict[fx.Node, Shard | None] = {}  # the parameters that are DTensors already
    for node in weights.parameters:
        given, shape = node.meta.get("placements"), shape_of(node.meta["val"])
        if given is not None and len(given) == len(axes):
            kept = stay_policy(given[index], shape, axis.size)
            placed[node] = kept and stationary(shape, kept.dim, axis.size, kept.blocks)
    finder = _Search(weights, axis.size, planned_dims(weights, asked[0].plan), placed)
    chosen, hints = finder.run()
    if message := finder.warning(chosen):
        warnings.warn(message, stacklevel=2)
    fuse_split_cross_entropy(graph, hints.activations)
    policies = {_name(node): Policy("stay", s.dim, s.blocks) for node, s in chosen.items()}
    axis = replace(axis, strategy=replace(axis.strategy, policies=policies))
    return [*axes[:index], axis, *axes[index + 1 :]], hints


class _Candidate:
    """A region that can be sharded, with what that would save and send."""

    def __init__(self, region: Region, weights: Weights) -> None:
        self.region, self.weights = region, region.weights
        uses: dict[fx.Node, list[Use]] = {
            node: weights.matrices.get(node, {}).get(shard.dim, [])
            for node, shard in self.weights.items()
        }
        products = {use.split for each in uses.values() for use in each if not use.is_lookup}
        self.is_pair = len(products) == 2
        self.is_table = not products
        self._only_sums = products == {"rowwise"}
        self.elements = sum(node.meta["val"].numel() for node in self.weights)
        widths = {node: self._width(node) for node in uses if uses[node]}
        self.width = max(widths.values(), default=1)
        summed = [w for node, w in widths.items() if any(u.split == "rowwise" for u in uses[node])]
        # The numbers that cross the ranks for each token, one way. The way back is about as many.
        self.sent = max(sum(summed), self.width) * (2 if region.gathered or region.has_sums else 1)

    def _width(self, matrix: fx.Node) -> int:
        dim = self.weights[matrix].dim
        return max(size for d, size in enumerate(matrix.meta["val"].shape) if d != dim)

    def is_worthwhile(self, largest: int) -> bool:
        """Whether it saves enough to pay for its all-reduces, given the largest matrix's size."""
        if 4 * self.elements <= self.width**2:
            return False  # thin, as an adapter is
        if self.is_pair or self.is_table:
            return True
        # A layer on its own must be a large one, and narrow its input if its output is summed.
        narrows = self.elements > 2 * self.width**2
        return 8 * self.elements > largest and (narrows or not self._only_sums)


class _Search:
    def __init__(
        self,
        weights: Weights,
        count: int,
        planned: dict[fx.Node, int | None],
        kept: dict[fx.Node, Shard | None],
    ) -> None:
        self._weights, self._count, self._planned, self._kept = weights, count, planned, kept
        self._thin: set[fx.Node] = set()
        self._reasons: dict[tuple[fx.Node, int], str] = {}

    def run(self) -> tuple[dict[fx.Node, Shard], Hints]:
        chosen: dict[fx.Node, Shard] = {}
        hints = Hints()
        for candidate in self._choose(self._candidates()):
            chosen |= candidate.weights
            hints.activations |= candidate.region.shards
            hints.gathered |= candidate.region.gathered
        for node, dim in self._planned.items():
            if dim is not None and node not in chosen:
                chosen[node] = self._as_planned(node, dim)
        return chosen, hints

    def _as_planned(self, matrix: fx.Node, dim: int) -> Shard:
        shard = even_split(matrix, dim, self._count)
        if 0 in shard.sizes:
            raise PartitionError(
                f"`plan` splits the {sum(shard.sizes)} features of {_name(matrix)}, which leaves "
                f'one of {self._count} ranks with none.\n  Make it "replicate".'
            )
        return shard

    def _candidates(self) -> list[_Candidate]:
        found = []
        reached: set[tuple[fx.Node, Shard]] = set()
        for matrix, uses in self._weights.matrices.items():
            for dim in uses:
                if (matrix, even_split(matrix, dim, self._count)) in reached:
                    continue
                region = region_of(self._weights, matrix, dim, self._count)
                reached.update(region.weights.items())
                reason = region.obstacle or self._against_plan(region)
                if reason is None:
                    found.append(_Candidate(region, self._weights))
                for node, shard in {**region.weights, matrix: Shard(dim, ())}.items():
                    if reason is not None:
                        self._reasons.setdefault((node, shard.dim), reason)
                    else:
                        self._reasons.pop((node, shard.dim), None)
        return found

    def _against_plan(self, region: Region) -> str | None:
        for node, shard in region.weights.items():
            if node not in self._kept and self._planned.get(node, shard.dim) != shard.dim:
                return f"it goes with {_name(node)}, which `plan` places otherwise"
        return None

    def _choose(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Greedily, since no two may share a weight. One that rules out others counts them."""
        fixed = self._planned.keys() | {node for node, shard in self._kept.items() if shard}
        asked = {each for each in candidates if not fixed.isdisjoint(each.weights)}
        largest = self._weights.largest_product()
        left = dict.fromkeys(c for c in candidates if c in asked or c.is_worthwhile(largest))
        self._thin = {node for c in candidates if c.is_pair and c not in left for node in c.weights}
        left = {
            c: None for c in left if all(self._kept.get(n, s) == s for n, s in c.weights.items())
        }
        holders = defaultdict(set)
        for candidate in left:
            for node in candidate.weights:
                holders[node].add(candidate)
        rivals = {c: set().union(*(holders[node] for node in c.weights)) for c in left}

        def price(each: _Candidate) -> tuple[bool, bool, float]:
            ruled_out = sum(rival.is_pair for rival in rivals[each] if rival in left)
            cost = each.sent * max(ruled_out, 1) / each.elements
            # Partners of what the plan names come first, unless they would undo many other pairs.
            return not each.is_pair, each.is_table, cost / 2 if each in asked else cost

        chosen = []
        while left:
            chosen.append(min(left, key=price))
            left = {each: None for each in left if each not in rivals[chosen[-1]]}
        return chosen

    def warning(self, chosen: dict[fx.Node, Shard]) -> str | None:
        """A warning about the matrices that could not be split, with alike layers on one line."""
        alike: dict[tuple[str, str], int] = defaultdict(int)
        for node, uses in self._weights.matrices.items():
            if node in chosen or self._kept.get(node) or node in self._planned:
                continue
            if reason := self._reason(node, uses):
                alike[any_block(_name(node)), any_block(reason)] += node.meta["val"].numel()
        total = sum(node.meta["val"].numel() for node in self._weights.parameters)
        is_idle = not chosen and not any(self._kept.values()) and not self._planned
        names = defaultdict(list)
        for (name, reason), elements in alike.items():
            if is_idle or elements >= _NOTABLE * total:
                names[reason].append(name)
        if not names and not is_idle:
            return None
        what = "the whole model" if is_idle else "some weights"
        lines = [f"{_listed(each)}: {reason}" for reason, each in names.items()]
        lines = lines or [
            "The search found no parameter that enters a product as it is, and is large enough."
        ]
        details = "\n".join(lines).replace("\n", "\n  ")
        return f"TensorParallel keeps {what} replicated on its {self._count} ranks.\n  {details}"

    def _reason(self, matrix: fx.Node, uses: dict[int, list[Use]]) -> str | None:
        """None if nothing stood in the way, or if it is in a pair that is too thin to split."""
        reasons = [self._reasons[matrix, dim] for dim in uses if (matrix, dim) in self._reasons]
        # Heads that do not divide, or a plan, say more than the norm that ends the other dimension.
        reasons.sort(key=lambda reason: "needs all" in reason)
        return reasons[0] if reasons and matrix not in self._thin else None


def _name(parameter: fx.Node) -> str:
    return parameter.meta["input"].name


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
