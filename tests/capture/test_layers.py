"""torch's own layers and losses, many in one step. Each takes rows of 4 channels by 4 by 4."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spmd
from tests import oracle


def rows(x):
    return x.flatten(1)[:, :4]


def shaped(dims):
    """Gives each channel that many dimensions."""
    return [rows, lambda x: x.flatten(2), lambda x: x, lambda x: x.unflatten(3, (2, 2))][dims]


def classes(x):
    return rows(x).detach().argmin(1)


def signs(x):
    return rows(x).detach().roll(1, 1).sign()


def on(*views):
    return lambda layer, x: layer(*(view(x) for view in views))


def other(x):
    return rows(x.flip(1)).sigmoid()


def _unpooled(dims):
    def call(layer, x):
        pool = getattr(F, f"max_pool{dims}d")
        return layer(*pool(shaped(dims)(x), 2, return_indices=True))

    return call


def _fractional(dims):
    def call(layer, x):
        samples = x.detach().flatten(2)[..., :dims].sigmoid()
        pool = getattr(F, f"fractional_max_pool{dims}d")
        return pool(shaped(dims)(x), 1, output_size=1, _random_samples=samples)

    return call


def _bags(layer, x):
    tokens = x.detach().argmax(1).flatten(1)
    weights = x[:, 0].flatten(1) if layer.mode == "sum" else None
    return layer(tokens, per_sample_weights=weights)


def _uneven_bags(layer, x):
    tokens = x.detach().argmax(1).flatten()
    return layer(tokens, torch.arange(x.shape[0]) * 15)


def _transformer(layer, x):
    x = x[:, 0]
    padding = (x[..., 0] > 0) & (torch.arange(4) > 0)
    causal = nn.Transformer.generate_square_subsequent_mask(4, dtype=x.dtype)
    return layer(x, x, tgt_mask=causal, src_key_padding_mask=padding)


def cases():
    """By name: a layer, and how to call it."""
    found = {}

    def add(name, call, *args, **kwargs):
        while name in found:
            name += "_"
        found[name] = getattr(nn, name.rstrip("_"))(*args, **kwargs), call

    for name in [
        "CELU",
        "ELU",
        "GELU",
        "GLU",
        "Hardshrink",
        "Hardsigmoid",
        "Hardswish",
        "Hardtanh",
        "LeakyReLU",
        "LogSigmoid",
        "Mish",
        "PReLU",
        "ReLU",
        "ReLU6",
        "SELU",
        "SiLU",
        "Sigmoid",
        "Softmax2d",
        "Softplus",
        "Softshrink",
        "Softsign",
        "Tanh",
        "Tanhshrink",
    ]:
        add(name, on(shaped(2)))
    for name in ("LogSoftmax", "Softmax", "Softmin"):
        add(name, on(shaped(2)), 1)
    for name in [
        "ChannelShuffle",
        "CrossMapLRN2d",
        "LocalResponseNorm",
        "PixelShuffle",
        "PixelUnshuffle",
        "Unfold",
    ]:
        add(name, on(shaped(2)), 2)
    add("Threshold", on(rows), 0.1, 2.0)
    add("RReLU", on(rows), 0.2, 0.2)
    add("Fold", on(shaped(1)), 5, 2)
    add("GroupNorm", on(shaped(2)), 2, 4)
    add("LayerNorm", on(shaped(2)), (4, 4))
    add("RMSNorm", on(shaped(2)), 4)
    add("Bilinear", on(rows, other), 4, 4, 2)
    for dims, smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
        call = on(shaped(dims))
        for name in ["AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool"]:
            add(f"{name}{dims}d", call, 3 if "Adaptive" in name else 2)
        for name in ["CircularPad", "ReflectionPad", "ReplicationPad", "ZeroPad"]:
            add(f"{name}{dims}d", call, 1)
        add(f"LPPool{dims}d", call, 2, 2)
        add(f"MaxUnpool{dims}d", _unpooled(dims), 2)
        add(f"Conv{dims}d", call, 4, 2, 2, padding="same", groups=2)
        add(f"ConvTranspose{dims}d", call, 4, 2, 2, stride=2)
        add(f"BatchNorm{dims}d", call, 4, momentum=None if dims == 1 else 0.1)
        add(f"InstanceNorm{dims}d", call, 4, affine=True, track_running_stats=dims == 2)
        for mode in ("nearest", "nearest-exact", "area", smooth):
            add("Upsample", call, scale_factor=1.5, mode=mode)
    add("Upsample", on(shaped(2)), 5, mode="bicubic")
    add("Identity", _fractional(2))
    add("Identity", _fractional(3))
    add("Embedding", on(classes), 4, 2, padding_idx=1, scale_grad_by_freq=True)
    add("Embedding", lambda layer, x: layer(torch.arange(4)), 4, 2, max_norm=0.5)
    for mode in ("sum", "mean", "max"):
        add("EmbeddingBag", _bags, 4, 2, mode=mode)
    add("EmbeddingBag", _uneven_bags, 4, 2, padding_idx=0)
    for name in ("RNN", "GRU", "LSTM"):
        add(name, on(lambda x: x[:, 0, :2]), 4, 2, batch_first=True)
        add(f"{name}Cell", on(rows), 4, 2)
    add("MultiheadAttention", on(*[lambda x: x[0:, 0].transpose(0, 1)] * 3), 4, 2, add_bias_kv=True)
    add("Transformer", _transformer, 4, 2, 1, 1, 4, 0.0, batch_first=True)

    for name in [
        "BCEWithLogitsLoss",
        "CosineSimilarity",
        "CrossEntropyLoss",
        "HuberLoss",
        "L1Loss",
        "MSELoss",
        "MultiLabelSoftMarginLoss",
        "PairwiseDistance",
        "PoissonNLLLoss",
        "SmoothL1Loss",
    ]:
        add(name, on(rows, other))
    add("KLDivLoss", on(rows, other), reduction="batchmean")
    add("BCELoss", on(other, lambda x: rows(x).sigmoid()))
    weight = torch.arange(1.0, 5)
    for name in ("CrossEntropyLoss", "NLLLoss", "MultiMarginLoss"):
        add(name, on(rows, classes), weight=weight.clone())
    add(
        "CrossEntropyLoss",
        on(shaped(2), lambda x: x.argmax(1)),
        ignore_index=1,
        label_smoothing=0.1,
    )
    for name in ("HingeEmbeddingLoss", "SoftMarginLoss"):
        add(name, on(rows, signs))
    add("MultiLabelMarginLoss", on(rows, lambda x: rows(x).argsort(1) - 1))
    add("MarginRankingLoss", on(rows, other, signs))
    add("CosineEmbeddingLoss", on(rows, other, lambda x: signs(x)[:, 0]))
    add("GaussianNLLLoss", on(rows, signs, other))
    for name in ("TripletMarginLoss", "TripletMarginWithDistanceLoss"):
        add(name, on(rows, other, signs), swap=True)
    add("AdaptiveLogSoftmaxWithLoss", on(rows, classes), 4, 4, [1, 2], 2.0)
    if hasattr(nn, "LinearCrossEntropyLoss"):
        add("LinearCrossEntropyLoss", on(rows, classes), 4, 4)
    return found


class Layers(nn.Module):
    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        chosen = {name: case for name, case in cases().items() if name in names}
        self.layers = nn.ModuleDict({name: layer for name, (layer, _) in chosen.items()})
        self.calls = {name: call for name, (_, call) in chosen.items()}
        self.weight = nn.Parameter(torch.randn(4, 4, 4))
        self.double()

    def forward(self, x):
        x, found = x * self.weight, {}
        for name, call in self.calls.items():
            out = call(self.layers[name], x)
            found[name] = (out[0] if isinstance(out, tuple) else out).sin().mean()
        return found


def step(model, opt, x):
    losses = model(x)
    sum(losses.values()).backward()
    opt.step()
    opt.zero_grad()
    return losses


def batch(call, rank):
    return [oracle.randn(10 * call + rank, 3, 4, 4, 4)]


def build(names):
    return oracle.with_sgd(Layers(names), momentum=0)


def _check(names, **options):
    oracle.check(step, functools.partial(build, names), batch, calls=1, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.rotate("part")
@pytest.mark.parametrize("part", range(5))
def test_layers_equal_the_plain_step(part):
    _check(list(cases())[part::5])


def test_layers_that_read_values_resize_or_decompose_wrongly_in_each_mode(ranks):
    def job():
        warnings.filterwarnings("ignore", "spmd cannot run")
        for name in ("replicate", "fully_shard", "default"):
            _check(
                ["CrossMapLRN2d", "GaussianNLLLoss", "MultiLabelMarginLoss"],
                mode=oracle.MODES[name](),
            )

    ranks(2).run(job)


def test_inductor_is_not_given_an_op_that_it_decomposes_wrongly():
    def loss(x):
        return F.multilabel_margin_loss(x, torch.tensor([[2, -1, 0, 1]]).expand(3, 4)) * 2

    oracle.check(
        loss, tuple, lambda call, rank: [oracle.randn(0, 3, 4)], calls=1, backend="inductor"
    )


def test_a_negative_variance_raises():
    compiled = spmd.compile(backend="eager")(lambda x: F.gaussian_nll_loss(x, x, x))
    compiled(torch.ones(2))
    with pytest.raises(ValueError, match="negative"):
        compiled(-torch.ones(2))
