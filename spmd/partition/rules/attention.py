"""The rule of the attention op, which runs on shards of the batch and of the heads."""

from __future__ import annotations

from spmd.ir.attention import attention
from spmd.partition.call import Call
from spmd.partition.rule import Builder, Rule, parse

_MASKS = "x,x,x,x,x"


def _attention(call: Call) -> Rule:
    if call.op is attention:
        formula, linear_in = f"x,x,x,{_MASKS}->x,bh_,*,*", False
    else:  # ranks that have drawn different masks cannot each take a term of the gradient
        formula, linear_in = f"x,x,x,x,x,bh_,*,*,{_MASKS}->x,x,x,x", not call["dropout_p"]
    terms = parse(formula.replace("x", "bh__"), call)
    return Rule(*terms, linear_in=(0,) if linear_in else (), needs_elements=True)


def by_queries(call: Call) -> Rule:
    """For context parallelism alone, which also tells the op where its run of queries starts."""
    if call.op is attention:
        formula = f"x,k,k,{_MASKS}->x,__q,*,*"
    else:
        formula = f"x,x,k,k,x,__q,*,*,{_MASKS}->x,k,k,x"
    return Rule(*parse(formula.replace("x", "__q_").replace("k", "____"), call))


RULES: dict[str, Builder] = dict.fromkeys(
    ["spmd::attention", "spmd::attention_backward"], _attention
)
