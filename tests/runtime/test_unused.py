"""Ranks that use different parameters in one call, against DDP's `find_unused_parameters`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import spmd
from tests import oracle
from tests.oracle import assert_same, randn, snapshot

DEADLINE = 60
STYLES = ["replicate", "shard_update", "fully_shard"]


def train(model, opt, inputs, update):
    loss = model(**inputs)
    loss = getattr(loss, "loss", loss)
    loss.backward()
    if update:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        opt.zero_grad()
    return loss


def against_ddp(model, batch, style, calls, every=1, tol=1e-9, step=train, **options):
    """Weight decay and momentum tell a gradient of zeros from none."""
    options = {"weight_decay": 0.1, **options}
    ours, theirs = (oracle.with_sgd(copy.deepcopy(model), **options) for _ in range(2))
    wrapped = DistributedDataParallel(theirs[0], find_unused_parameters=True)
    compiled = spmd.compile(parallel_mode=spmd.DataParallel(style), backend="eager")(step)
    for call in range(calls):
        inputs, update = batch(call, dist.get_rank()), call % every == every - 1
        expected = step(wrapped, theirs[1], inputs, update)
        assert_same(snapshot(compiled(*ours, inputs, update)), snapshot(expected), tol)
        assert_same(snapshot(ours[1]), snapshot(theirs[1]), tol, f"call {call}")
        if dist.get_rank() == 0 or "pictures" in inputs:  # an unused buffer stays the rank's own
            assert_same(list(ours[0].buffers()), list(theirs[0].buffers()), tol)
        for a, b in zip(ours[0].parameters(), theirs[0].parameters(), strict=True):
            assert_same(snapshot(a), snapshot(b), tol, f"call {call}")
            assert (a.grad is None) == (b.grad is None)
            if call == 2 and a.grad is not None:
                assert_same(snapshot(a.grad), snapshot(b.grad), tol)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 6))
        self.eye = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6))
        self.embedding, self.never = nn.Embedding(9, 6), nn.Linear(2, 2)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, ids, pictures=None):
        x = self.embedding(ids)
        if pictures is not None:
            x = x + self.eye(pictures) + self.token[0]
        for layer in self.layers:
            x = layer(x).tanh()
        return F.cross_entropy(F.linear(x, self.embedding.weight), ids)


def captions(call, rank):
    inputs = {"ids": (torch.arange(4) * (call + 1) + rank) % 9}
    has_pictures = [(1, 0), (0, 0), (0, 1), (1, 1), (0, 0), (0, 1)][call % 6][rank]
    return inputs | ({"pictures": randn(2 * call + rank, 4, 6)} if has_pictures else {})


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_a_rank_with_no_pictures(ranks, style):
    def job():
        against_ddp(Captioner().double(), captions, style, calls=6, every=2)

    ranks(2).run(job, deadline=DEADLINE)


def test_known_companies_compile_nothing_more(ranks):
    def job():
        backend = oracle.Counting()
        model, opt = oracle.with_sgd(Captioner().double(), momentum=0)
        step = spmd.compile(parallel_mode=spmd.DataParallel("fully_shard"), backend=backend)(train)
        builds = []
        for call in range(12):
            step(model, opt, captions(call, dist.get_rank()), True)
            builds.append(len(step._spmd_step.builds))
        assert backend.count == 4 and builds[5] == builds[-1]

    ranks(2).run(job, deadline=DEADLINE)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 3)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = chosen == index
            if mask.any():
                out[mask] = expert(x[mask]) * weights[mask, None]
        return F.mse_loss(out, x)


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
def test_idle_experts(ranks, style):
    def job():
        batch = lambda call, rank: {"x": 3 * randn(2 * call + rank, 2, 6)}  # noqa: E731
        against_ddp(Mixture().double(), batch, style, calls=4, every=2, momentum=0)

    ranks(2).run(job, deadline=DEADLINE)


class Wired(nn.Module):
    """Each part of the wiring has a test, a layer for when it holds, and perhaps another."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        h = self.layers[0](x)
        for column, (of_batch, first, second) in enumerate(self.wiring):
            index = first if (x if of_batch else h)[0, column] > 0 else second
            h = h if index is None else self.layers[index](h).tanh()
        return h.square().mean()


def train_unless_steep(model, opt, inputs, update):
    model(**inputs).backward()
    if update:
        if nn.utils.clip_grad_norm_(model.parameters(), 5.0) < 1.2:
            opt.step()
        opt.zero_grad()


_PARTS = st.tuples(st.booleans(), st.integers(0, 3), st.none() | st.integers(0, 3))


@settings(max_examples=4)
@given(st.lists(_PARTS, min_size=1, max_size=3), st.sampled_from(STYLES), st.integers(1, 2))
def test_random_steps_with_branches_equal_ddp(ranks, wiring, style, every):
    def job():
        batch = lambda call, rank: {"x": randn(2 * call + rank, 2, 6)}  # noqa: E731
        against_ddp(
            Wired(wiring).double(), batch, style, 4, every, step=train_unless_steep, momentum=0
        )

    ranks(2).run(job, deadline=DEADLINE)


@settings(max_examples=3)
@given(st.lists(_PARTS, min_size=1, max_size=3))
def test_random_steps_with_branches_equal_one_device_in_the_default_mode(ranks, wiring):
    def build():
        torch.manual_seed(0)
        return oracle.with_sgd(Wired(wiring).double(), momentum=0)

    def batch(call, rank):
        return {"x": randn(2 * call + rank, 2, 6)}, call % 2 == 1

    ranks(2).run(oracle.check, train_unless_steep, build, batch, calls=4, deadline=DEADLINE)


TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
PICTURE = 31


def _ids(call, rank, has_picture):
    ids = (torch.arange(16).view(2, 8) * (call + 2) + rank) % 28
    if has_picture:
        ids[0, 1:5] = PICTURE
    return {"input_ids": ids, "labels": ids.masked_fill(ids == PICTURE, -100)}


def llava():
    vision = transformers.CLIPVisionConfig(
        **{"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "image_size": 4, "patch_size": 2},
    )
    text = transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_id=PICTURE
    )

    def batch(call, rank):
        pictures = {"pixel_values": randn(call, 1, 3, 4, 4)} if rank == call % 2 else {}
        return _ids(call, rank, pictures) | pictures

    return transformers.LlavaForConditionalGeneration(config), batch


def qwen2_vl():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, image_token_id=PICTURE
    )

    def batch(call, rank):
        inputs = _ids(call, rank, rank == 0)
        inputs["attention_mask"] = torch.ones(2, 8, dtype=torch.int64)
        if rank == 0:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == PICTURE).int()
            inputs["pixel_values"] = randn(call, 16, 24)
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        return inputs

    return transformers.Qwen2VLForConditionalGeneration(config), batch


@pytest.mark.parametrize("style", ["replicate", "fully_shard"])
@pytest.mark.parametrize("build", [llava, qwen2_vl])
def test_vision_language_models_with_text_alone_on_one_rank(ranks, build, style):
    def job():
        warnings.simplefilter("ignore")
        model, batch = build()
        against_ddp(
            model.double().train(), batch, style, calls=3, tol=1e-6, momentum=0
        )  # float32 inside

    ranks(2).run(job, deadline=DEADLINE)
