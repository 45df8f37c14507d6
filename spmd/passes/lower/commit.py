"""Orders the end of a step: the commit, then an update that keeps few temporaries alive."""

from __future__ import annotations

from torch import fx

from spmd import ir
from spmd._torch.tensors import copy_all
from spmd.ir.effects import Effects, is_collective, move_write_backs_last
from spmd.ir.nodes import ancestors, erase, insert_call, move_after, phase
from spmd.passes.context import Context
from spmd.passes.lower.elementwise_chains import is_elementwise
from spmd.passes.lower.multi_tensor_apply import NORM

_SOLVERS = ("linalg", "cholesky", "solve")


def place_commit(gm: fx.GraphModule, context: Context) -> None:
    """Marks the point before which no input is written, and after which nothing is refused.

    It follows all communication but that of updated rows, so the ranks can meet there. Optimizer
    arithmetic that cannot fail goes after it, so that each new value can be stored at once.
    """
    effects = Effects(gm.graph)
    end = move_write_backs_last(gm.graph, effects)
    commit, _ = insert_call(gm, "commit", lambda: None, before=end, commit=True, communicates=True)
    trained = (ir.Role.PARAMETER, ir.Role.OPTIMIZER)
    writes = [
        w for w in effects.write_backs if any(ir.role_of(r) in trained for r in effects.roots(w))
    ]
    values = [arg for write in writes for arg in write.all_input_nodes]
    for node in reversed(ancestors(values, lambda node: _cannot_fail(node, effects))):
        if all(user > commit for user in node.users):
            commit.append(node)


def _cannot_fail(node: fx.Node, effects: Effects) -> bool:
    """Whether it is local arithmetic of the update. A solver, such as `eigh`, may not converge."""
    is_solver = any(word in str(node.target) for word in _SOLVERS) and node.target is not NORM
    is_local = not is_collective(node) and not node.meta.get("eager")
    return phase(node) == "update" and is_local and effects.is_free(node) and not is_solver


def sink_update(gm: fx.GraphModule, context: Context) -> None:
    """Run the update's elementwise ops just before they are needed.

    A foreach optimizer takes one op over all tensors before the next, and so holds several copies
    of the model. This finishes one tensor at a time.
    """
    effects = Effects(gm.graph)
    lazy = {node for node in gm.graph.nodes if is_elementwise(node, effects)}
    end = move_write_backs_last(gm.graph, effects)
    for node in [node for node in gm.graph.nodes if node not in lazy]:
        for arg in node.all_input_nodes:
            for each in ancestors([arg], lazy.__contains__):
                lazy.remove(each)
                min(node, end).prepend(each)


def write_back_early(gm: fx.GraphModule, context: Context) -> None:
    """Store each new value right after the last read of the old one, which frees it.

    What the forward pass changes, such as batch norm's statistics, is small, and is stored in one
    call.
    """
    effects, small = Effects(gm.graph), []
    commit = [node for node in gm.graph.find_nodes(op="call_module") if "commit" in node.meta]
    for write in effects.write_backs:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if any(root.op == "placeholder" for root in effects.roots(value)):
            continue
        old, new = (getattr(each.meta.get("val"), "ndim", None) for each in (target, value))
        if phase(value) == "forward" and old is not None and old == new:
            small.append(write)
            continue
        earlier = [reader for reader in effects.readers(target) if reader < write]
        place = move_after(max(value, target, *earlier, *commit), write)
        if "origin" in place.meta:
            write.meta["origin"] = place.meta["origin"]
    if small:
        pairs = [write.args[0] for write in small], [write.args[1] for write in small]
        insert_call(gm, "write_back", copy_all, pairs, before=small[-1], writes=True)
        erase(small)
