"""Rules for matrix products, attention, convolution, pooling, normalisation and losses."""

from __future__ import annotations

from spmd.ir.calls import body_of
from spmd.ir.extents import Shape, product, scaled
from spmd.partition.call import Call
from spmd.partition.rule import Builder, Factors, Rule, needing_elements, parse, rule
from spmd.partition.rules.elementwise import MEAN, NONE
from spmd.partition.rules.head import head_rule
from spmd.partition.rules.shapes import except_for


def _spatial(ndim: int, linear: bool, shape_argument: str | None = None) -> Builder:
    """An op on the last `ndim` dimensions of each of its tensors."""

    def build(call: Call) -> Rule | None:
        term = "..." + "_" * ndim
        formula = "->".join(",".join([term] * len(side)) for side in (call.inputs, call.outputs))
        return rule(formula, linear_in=(0,) if linear else (), shape_argument=shape_argument)(call)

    return build


def _convolution(call: Call) -> Rule | None:
    space = "_" * (len(call.input_shapes[0]) - 2)
    o = "o" if call["groups"] == 1 and not call["transposed"] else "_"
    x, w, y = f"n_{space}", f"{o}_{space}", f"n{o}{space}"
    if call.name == "convolution":
        return rule(f"{x},{w},{o}->{y}", linear_in=((0, 2), (1, 2)))(call)

    def bias_sizes(shapes: list[Shape]) -> dict[str, object]:
        return {} if call["bias_sizes"] is None else {"bias_sizes": [shapes[0][1]]}

    return rule(f"{y},{x},{w}->{x},{w},{o}", linear_in=(0,), local_arguments=bias_sizes)(call)


def _layer_norm(formula: str, **options: object) -> Builder:
    """In `formula`, `x` is the shape of the input and `w` that of the weight."""

    def build(call: Call) -> Rule | None:
        whole = "_" * len(call["normalized_shape"])
        return rule(formula.replace("x", f"...{whole}").replace("w", whole), **options)(call)

    return build


def _group_norm(call: Call) -> Rule | None:
    x = "ng" + "_" * (len(call.input_shapes[0]) - 2)
    groups, channels = call["group"], call.input_shapes[0][1]
    if groups == 1:
        x = x.replace("g", "_")
    g = x[1]

    def sizes(shapes: list[Shape]) -> dict[str, object]:
        n, c, *space = shapes[0]
        return {"N": n, "C": c, "HxW": product(space), "group": scaled(groups, c, channels)}

    if call.name == "native_group_norm":
        return rule(f"{x},{g},{g}->{x},n{g},n{g}", local_arguments=sizes)(call)
    formula = f"{x},{x},n{g},n{g},{g}->{x},{g},{g}"
    return rule(formula, linear_in=(0,), local_arguments=sizes)(call)


def _batch_norm(call: Call) -> Rule:
    """In training only channels can be split: a split batch is decomposed into sums."""
    backward = call.name.endswith("backward")
    training = call.get("training", call.get("train", False))
    ndim = len(call.input_shapes[0])
    x = except_for([d for d in range(ndim) if (d == 1) != training], ndim)
    inputs = [x if len(shape) == ndim else x[1:2] for shape in call.input_shapes]
    statistics = [x[1:2] if training or backward else None] * (len(call.outputs) - 1)
    return Rule(inputs, [x, *statistics], linear_in=(0,) if backward else ())


def _nll_loss(call: Call) -> Rule | None:
    backward = call.name.endswith("backward")
    rows = "nhw"[: len(call.input_shapes[1 + backward])] if call["self"].ndim > 1 else ""
    if not rows:
        return None
    x, loss = f"n_{rows[1:]}", rows if call["reduction"] == NONE else ""
    if backward:  # a mean divides by `total_weight`, which is the whole batch's
        return rule(f"{loss},{x},{rows},_,->{x}", linear_in=(0,))(call)
    if call["reduction"] == MEAN:
        return None
    return rule(f"{x},{rows},_->{loss},{'*' if loss else ''}")(call)


def _attention(formula: str) -> Builder:
    """In `formula`, `x` is a tensor that leads with batch and heads, and `m` is a mask."""

    def build(call: Call) -> Rule | None:
        if len(call.input_shapes[0]) != 4 or call.get("return_debug_mask"):
            return None
        inputs, outputs = parse(formula.replace("x", "bh...").replace("m", "bh__"), call)

        def leading(factors: Factors) -> Factors:
            return [factor if factor in ("b", "h") else None for factor in factors]

        linear_in = (0,) if call.name.endswith("backward") else ()
        return Rule([*map(leading, inputs)], [f and leading(f) for f in outputs], linear_in)

    return build


def _grouped_product(call: Call) -> Rule | None:
    """Each group of rows, which the offsets mark off, has a matrix of its own."""
    formulas = {
        (2, 3): "_k,_kn,_,*->_n",
        (2, 2): "m_,_n,_,*->_mn",
        (3, 2): "_mk,k_,_,*->m_",
        (3, 3): "_mk,_kn,*,*->_mn",
    }
    left, right, _, bias = call.inputs
    if left is None or right is None or bias is not None:
        return None
    # The kernel wants rows that start at multiples of 16 bytes.
    multiple = 16 // left.itemsize
    return rule(formulas[left.ndim, right.ndim], linear_in=(0, 1), multiple=multiple)(call)


def _rnn(call: Call) -> Rule:
    """Sequences and states have the batch second. The weights, which follow them, stay whole."""

    def terms(tensors: list[Shape]) -> str:
        return ",".join("_n_" if len(shape) == 3 else "_" * len(shape) for shape in tensors)

    formula = f"{terms(call.input_shapes[:-1])},n->{terms(call.output_shapes)}"  # `lengths` is last
    return Rule(*parse(formula, call), needs_elements=True)


def _ctc_loss(call: Call) -> Rule | None:
    """Targets that lie end to end cannot be split by their shape."""
    is_padded = call["targets"].ndim == 2
    return rule("_n_,n_,n,n->n,_n_", needs_elements=True)(call) if is_padded else None


def _python_call(call: Call) -> Rule | None:
    body = body_of(call.node)
    return rule(body.formula, needs_elements=True)(call) if body and body.formula else None


def _if_it_fits(formula: str, **options: object) -> Builder:
    """For another library's op, whose signature a release may change."""
    ranks = [len(term) for term in formula.replace("->", ",").split(",")]

    def build(call: Call) -> Rule | None:
        fits = list(map(len, (*call.input_shapes, *call.output_shapes))) == ranks
        return rule(formula, **options)(call) if fits else None

    return build


def _spatial_rules() -> dict[str, Builder]:
    rules = {}
    for n in (1, 2, 3):
        pools = [f"avg_pool{n}d", f"_adaptive_avg_pool{n}d"] if n > 1 else []
        maxima = [f"max_pool{n}d_with_indices", f"adaptive_max_pool{n}d"] if n > 1 else []
        pads = [f"reflection_pad{n}d", f"replication_pad{n}d"]
        smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1]
        scalings = [f"upsample_{kind}{n}d" for kind in ["nearest", *smooth]]
        scalings.append(f"_upsample_nearest_exact{n}d")
        for name in (*pools, *maxima, *pads, *scalings):
            rules[name] = _spatial(n, linear=name not in maxima)
            rules[f"{name}_backward"] = _spatial(
                n, True, "input_size" if name in scalings else None
            )
    return rules


_SDPA = "_scaled_dot_product"

_KERNELS: dict[str, Builder] = {
    f"{_SDPA}_flash_attention_for_cpu": _attention("x,x,x,m->x,x"),
    f"{_SDPA}_flash_attention_for_cpu_backward": _attention("x,x,x,x,x,x,m->x,x,x"),
    f"{_SDPA}_flash_attention": _attention("x,x,x->x,x,*,*,*,*,*,*,*"),
    f"{_SDPA}_flash_attention_backward": _attention("x,x,x,x,x,x,*,*,*,*->x,x,x"),
    f"{_SDPA}_efficient_attention": _attention("x,x,x,m->x,x,*,*"),
    f"{_SDPA}_efficient_attention_backward": _attention("x,x,x,x,m,x,x,*,*->x,x,x,m"),
    f"{_SDPA}_cudnn_attention": _attention("x,x,x,m->x,x,*,*,*,*,*,*,*"),
    f"{_SDPA}_cudnn_attention_backward": _attention("x,x,x,x,x,x,*,*,m,*,*->x,x,x"),
    **dict.fromkeys(["convolution", "convolution_backward"], _convolution),
    **_spatial_rules(),
    "im2col": rule("...___->...__", linear_in=(0,)),
    "col2im": rule("...__->...___", linear_in=(0,)),
    "grid_sampler_2d": rule("n___,n___->n___"),
    "grid_sampler_2d_backward": rule("n___,n___,n___->n___,n___", linear_in=(0,)),
    "native_layer_norm": _layer_norm("x,w,w->x,x,x"),
    "native_layer_norm_backward": _layer_norm("x,x,x,x,w,w->x,w,w", linear_in=(0,)),
    "_fused_rms_norm": _layer_norm("x,w->x,x"),
    "_fused_rms_norm_backward": _layer_norm("x,x,x,w->x,w", linear_in=(0,)),
    **dict.fromkeys(["native_group_norm", "native_group_norm_backward"], _group_norm),
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "native_batch_norm_backward": _batch_norm,
}

RULES: dict[str, Builder] = {
    "mm": rule("mk,kn->mn", linear_in=(0, 1)),
    "bmm": rule("bmk,bkn->bmn", linear_in=(0, 1)),
    "mv": rule("mk,k->m", linear_in=(0, 1)),
    "dot": rule("k,k->", linear_in=(0, 1)),
    "addmm": rule("mn,mk,kn->mn", linear_in=((0, 1), (0, 2)), addends=(0,)),
    "addmv": rule("m,mk,k->m", linear_in=((0, 1), (0, 2)), addends=(0,)),
    "baddbmm": rule("bmn,bmk,bkn->bmn", linear_in=((0, 1), (0, 2)), addends=(0,)),
    "_grouped_mm": _grouped_product,
    **dict.fromkeys(["nll_loss_forward", "nll_loss_backward"], _nll_loss),
    **dict.fromkeys(["nll_loss2d_forward", "nll_loss2d_backward"], _nll_loss),
    **{name: needing_elements(builder) for name, builder in _KERNELS.items()},
}

# Ops outside ATen, by qualified name.
LIBRARY_RULES: dict[str, Builder] = {
    "spmd::head": head_rule,
    "spmd::merge_statistics": rule("__n->_n"),
    **dict.fromkeys(["spmd::rnn", "spmd::rnn_backward"], _rnn),
    "spmd::ctc_loss": _ctc_loss,
    "spmd_python::call": _python_call,
    "spmd::shared_bernoulli": rule("...,->..."),
    # transformers calls these in place of `_grouped_mm` where that has no kernel.
    "transformers::grouped_mm_fallback": _if_it_fits("_k,_kn,_->_n", linear_in=(0, 1)),
    "transformers::grouped_mm_fallback_backward": _if_it_fits(
        "_k,_kn,_,_n->_k,_kn", linear_in=(3,)
    ),
}
