"""Rules for ops that work element by element. Those that torch tags as pointwise need no entry."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from spmd.partition.call import Call
from spmd.partition.rule import Builder, Rule, rule

NONE, MEAN, TOTAL = range(3)  # the values of a loss's `reduction`


def pointwise(**options: Any) -> Builder:
    def build(call: Call) -> Rule:
        inputs = [range(-len(shape), 0) for shape in call.input_shapes]
        outputs = [range(-len(shape), 0) for shape in call.output_shapes]
        size = "size" if "size" in call.arguments else None
        return Rule(inputs, outputs, shape_argument=size, **options)

    return build


def _linear(*groups: int | tuple[int, ...]) -> Builder:
    """Drops a group of which the overload takes a member as a `Scalar`."""

    def build(call: Call) -> Rule | None:
        count = len(call.operands)
        whole = [g for g in groups if max((g,) if isinstance(g, int) else g) < count]
        return pointwise(linear_in=whole)(call)

    return build


def _div(call: Call) -> Rule | None:
    is_linear = call.get("rounding_mode") is None
    return pointwise(linear_in=(0,) if is_linear else ())(call)


def _masked_fill(call: Call) -> Rule | None:
    if len(call.operands) == 3:
        return pointwise(linear_in=((0, 2),))(call)
    return pointwise(linear_in=(0,) if call.arguments["value"] == 0 else ())(call)


def _unreduced_loss(call: Call) -> Rule | None:
    """A loss that reduces is decomposed into this form and a sum."""
    if call["reduction"] != NONE:
        return None
    return pointwise(linear_in=(0,) if call.name.endswith("backward") else ())(call)


def _log_sigmoid(call: Call) -> Rule | None:
    built = pointwise(linear_in=(0,) if call.name.endswith("backward") else ())(call)
    assert built is not None
    if call.outputs[-1] is not None and call.output_shapes[-1] != call.input_shapes[0]:
        return replace(built, outputs=[built.outputs[0], None])  # only the CPU fills the buffer
    return built


# These read only the shape and type of their first operand.
LIKE = frozenset(
    [f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")]
    + ["zero", "fill", "uniform", "normal_functional", "exponential"]
)
LOSSES = [f"{kind}_loss" for kind in ("mse", "smooth_l1", "huber", "soft_margin")]
LOSSES += ["binary_cross_entropy", "binary_cross_entropy_with_logits"]
LOSS_GRADIENTS = [f"{name}_backward" for name in LOSSES if not name.endswith("logits")]
_GRADIENTS = ["elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"]
_GRADIENTS += ["logit", "mish", "native_dropout", "sigmoid", "silu", "softplus", "softshrink"]
_GRADIENTS += ["tanh", "threshold"]

RULES: dict[str, Builder] = {
    **dict.fromkeys(sorted(LIKE), pointwise()),
    **dict.fromkeys(["alias", "clone", "detach"], pointwise(linear_in=(0,), moves=True)),
    **dict.fromkeys(["add", "sub", "rsub", "lerp"], _linear((0, 1))),
    **dict.fromkeys(["neg", "_to_copy", "_conj", "_neg_view"], _linear(0)),
    **dict.fromkeys([f"{name}_backward" for name in _GRADIENTS], _linear(0)),
    **dict.fromkeys(["bernoulli", "normal", "poisson"], pointwise()),
    **dict.fromkeys(["floor_divide", "hardswish", "complex", "polar"], pointwise()),
    **dict.fromkeys(["_prelu_kernel", "_prelu_kernel_backward"], pointwise()),
    **dict.fromkeys(["log_sigmoid_forward", "log_sigmoid_backward"], _log_sigmoid),
    **dict.fromkeys([*LOSSES, *LOSS_GRADIENTS], _unreduced_loss),
    "native_dropout": pointwise(needs_elements=True),
    "mul": _linear(0, 1),
    "div": _div,
    "addcmul": _linear((0, 1), (0, 2)),
    "addcdiv": _linear((0, 1)),
    "where": _linear((1, 2)),
    "masked_fill": _masked_fill,
    "copy": _linear((0, 1)),
    "view_as_real": rule("...->..._", linear_in=(0,)),
    "view_as_complex": rule("..._->...", linear_in=(0,)),
}
