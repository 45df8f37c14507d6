"""The rules of a routing's ops.

An op may split its sorted rows only as its `route` has split them, so the table's rules keep them
whole. `partition/routing.py` splits them, by `with_rows`.
"""

from __future__ import annotations

from typing import Any

from spmd.ir import routing
from spmd.partition.call import Call
from spmd.partition.rule import Builder, Rule, parse, rule

_MOVES = {"linear_in": (0,), "moves": True}
_FORMULAS: dict[Any, tuple[str, dict[str, Any]]] = {
    routing.dispatch: ("n...,n->n...", _MOVES),
    routing.expert_lookup: ("_...,n->n...", _MOVES),
    routing.expert_mm: ("nk,_kj,n->nj", {"linear_in": (0, 1)}),
    routing.combine: ("n...,n->n...", {"linear_in": (0,)}),
    routing.expert_outer: ("nk,nj,n->_kj", {"linear_in": (0, 1), "shape_argument": "size"}),
    routing.expert_sum: ("n...,n->_...", {"linear_in": (0,), "shape_argument": "size"}),
}


def with_rows(call: Call) -> Rule:
    return Rule(*parse(_FORMULAS[call.op][0], call))


RULES: dict[str, Builder] = {
    "spmd::route": rule("n->n,n,n,*"),
    **{op.name(): rule(text.replace("n", "_"), **how) for op, (text, how) in _FORMULAS.items()},
}
