"""Works out what `TensorParallel(plan=...)` asks of each parameter."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import fx

from spmd.errors import PartitionError
from spmd.ir.blocks import any_block
from spmd.partition.axis import LayerSplit
from spmd.partition.call import origin
from spmd.partition.tensor.weights import Weights, is_forward


def planned_dims(weights: Weights, plan: Mapping[str, LayerSplit]) -> dict[fx.Node, int | None]:
    """The dimension to split for each parameter that the plan names, or None to keep it whole."""
    held = _held_by(weights) if plan else {}
    dims: dict[fx.Node, int | None] = {}
    for pattern, split in plan.items():  # a later pattern overrides an earlier one
        paths = _matching(pattern, held)
        if not paths:
            raise PartitionError(_no_match(pattern, held))
        found: dict[fx.Node, int | None] = {}
        for path in paths:
            for node in held[path]:
                if split == "replicate":
                    found[node] = None
                elif (dim := _dim_for(weights, node, split, path)) is not None:
                    found[node] = dim
        # Another step of the mode's may be the one that uses them.
        unplaced = (node for path in paths for node in held[path] if "placements" not in node.meta)
        if not found and any(is_forward(user) for node in unplaced for user in node.users):
            raise PartitionError(
                f"`plan` makes {pattern!r} {split}, but {paths[0]} has no matrix that the step "
                "uses in a product which can be split that way.\n"
                "  Name linear layers or embeddings, or leave the entry out."
            )
        dims |= found
    return dims


def _held_by(weights: Weights) -> dict[str, dict[fx.Node, None]]:
    """The parameters under each path. A tied one is also under each module that uses it."""
    held: dict[str, dict[fx.Node, None]] = {}
    for node in weights.parameters:
        users = (origin(user).module for user in node.users if is_forward(user))
        for name in (node.meta["input"].name, *filter(None, users)):
            parts = name.split(".")
            for end in range(1, len(parts) + 1):
                held.setdefault(".".join(parts[:end]), {})[node] = None
    return held


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """The paths that match from the model's root, or failing that by their last parts."""
    rooted = [path for path in paths if fnmatchcase(_below_root(path), pattern)]
    return rooted or [path for path in paths if fnmatchcase(f".{path}", f"*.{pattern}")]


def _below_root(path: str) -> str:
    return path.partition(".")[2]


def _dim_for(weights: Weights, node: fx.Node, split: LayerSplit, path: str) -> int | None:
    uses = [(dim, use) for dim, each in weights.matrices.get(node, {}).items() for use in each]
    here = [(d, use) for d, use in uses if f"{origin(use.node).module}.".startswith(f"{path}.")]
    # The last such dimension, as a stack of matrices has its own before it.
    return max((dim for dim, use in here or uses if use.split == split), default=None)


def _no_match(pattern: str, paths: Iterable[str]) -> str:
    names = {_below_root(any_block(f"{path}.")[:-1]) for path in paths}
    nearest = difflib.get_close_matches(pattern, sorted(names - {""}), n=3, cutoff=0)
    hint = f" The nearest are {', '.join(map(repr, nearest))}." if nearest else ""
    return f"The pattern {pattern!r} in `plan` matches no module that has parameters.\n {hint}"
