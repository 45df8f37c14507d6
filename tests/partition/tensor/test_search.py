"""What the search finds and what that sends. Each plan is also run against one device."""

import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.distributed.tensor import Shard

import spmd
from spmd._torch.dtensor import StridedShard
from spmd.partition import Strategy
from tests import zoo
from tests.modes import tensor_models
from tests.modes.tensor_models import NanoGPT
from tests.oracle import randn
from tests.partition.tensor.steps import Step, tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FLOAT32 = 2e-5  # transformers computes its losses and norms in float32
# Around the blocks: the embedding's sum and two for the loss, the rows' largest logits, the
# head's input gradient, and the norm for clipping.
AROUND = {
    ("forward", "all_reduce"): 3,
    ("forward", "all_gather"): 1,
    ("backward", "all_reduce"): 1,
    ("update", "all_reduce"): 1,
}


def megatron(blocks, each=2):
    return {
        key: n + blocks * each * (key[1] == "all_reduce" and key[0] != "update")
        for key, n in AROUND.items()
    }


@functools.cache
def captured(name):
    return Step(tensor_models.build(name), tensor_models.batch(name, 0))


def decoder(kind, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    tokens = {"vocab_size": zoo.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=1, **{**sizes, **tokens, **options})
    return Step(hf.AutoModelForCausalLM.from_config(config).double(), zoo.batch("Llama", 0))


@pytest.mark.parametrize(
    ("name", "placements"),
    [
        (
            "GPT-2",
            {
                "c_attn.weight": StridedShard(1, split_factor=3),
                "c_attn.bias": StridedShard(0, split_factor=3),
                "attn.c_proj.weight": Shard(0),
                "attn.c_proj.bias": None,
                "c_fc.weight": Shard(1),
                "wte.weight": Shard(0),
                "ln_1.weight": None,
            },
        ),
        (
            "Llama",
            {"k_proj.weight": Shard(0), "o_proj.weight": Shard(1), "lm_head.weight": Shard(0)},
        ),
        ("Mixtral", {"gate_up_proj": StridedShard(1, split_factor=2), "down_proj": Shard(2)}),
        ("nanoGPT", {"mix.weight": StridedShard(0, split_factor=3), "shrink.weight": Shard(1)}),
    ],
)
def test_a_block_costs_two_all_reduces_each_way(name, placements):
    program = captured(name).split(tol=1e-9 if name == "nanoGPT" else FLOAT32)
    assert {key: program.placement(key) for key in placements} == placements
    assert program.sent() == megatron(2)
    # Only the routers see different gradients on the two ranks.
    assert program.sent("gradient").total() == (2 if name == "Mixtral" else 0)
    assert not program.sent("parameter")


def test_adapters_follow_their_layers_and_add_no_collective():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    program = Step(peft.get_peft_model(zoo.build("Llama"), config), zoo.batch("Llama", 0)).split(
        tol=FLOAT32
    )
    names = [
        f"{layer}.lora_{side}.default.weight" for layer in ("q_proj", "down_proj") for side in "AB"
    ]
    assert list(map(program.placement, names)) == [None, Shard(0), Shard(1), None]
    assert program.sent()["forward", "all_reduce"] == megatron(2)["forward", "all_reduce"]
    assert program.sent()["backward", "all_reduce"] <= megatron(2)["backward", "all_reduce"]


def test_cross_attention_and_position_bias_are_split_by_heads():
    program = captured("T5").split()
    assert program.placement("relative_attention_bias.weight") == Shard(1)
    assert program.placement("EncDecAttention.k.weight") == Shard(0)
    # Two embeddings and ten layers. All gradients of the encoder's output are summed once.
    assert program.sent()["forward", "all_reduce"] == 2 + 10 + 2
    assert program.sent()["backward", "all_reduce"] == 1 + 10 + 1


def test_attention_and_an_mlp_side_by_side_share_one_sum():
    program = decoder("gpt_neox", use_parallel_residual=True).split(tol=FLOAT32)
    assert program.placement("query_key_value.weight") == Shard(0)  # it is fused head by head
    assert program.sent()["forward", "all_reduce"] == megatron(1, 1)["forward", "all_reduce"]


def test_fused_parts_of_unequal_sizes_cost_one_more_exchange_each_way():
    program = decoder("phi3", num_key_value_heads=2).split(tol=FLOAT32)
    assert program.placement("qkv_proj.weight") == Shard(0)
    assert program.placement("gate_up_proj.weight") == StridedShard(0, split_factor=2)
    extra = {("forward", "all_gather"): 2, ("backward", "reduce_scatter"): 1}
    assert program.sent() == megatron(1) | extra


def test_a_long_table_of_positions_does_not_keep_the_vocabulary_whole():
    program = decoder("opt", ffn_dim=24, word_embed_proj_dim=16, dropout=0.0).split(tol=FLOAT32)
    assert program.placement("embed_tokens.weight") == Shard(0)


def test_fused_parts_that_are_sliced_cost_nothing_more():
    program = decoder("phi3").split(tol=FLOAT32)
    assert program.placement("qkv_proj.weight") == StridedShard(0, split_factor=3)
    assert program.sent() == megatron(1)


class Attention(nn.Module):
    def __init__(self, heads, shared, size=4):
        super().__init__()
        self.size = size
        self.q, self.k, self.v = (nn.Linear(8, n * size) for n in (heads, shared, shared))
        self.o = nn.Linear(heads * size, 8)

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


def regress(model, opt, x):
    loss = (model(x) - 1).tanh().square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def regression(model, *shape):
    return Step(model.double(), randn(0, *shape), step=regress)


@pytest.mark.parametrize("shared", [1, 2])
def test_heads_are_split_with_fewer_key_heads_than_ranks(shared):
    with pytest.warns(UserWarning, match=r"k\.weight, model\.v\.weight: "):
        program = regression(Attention(4, shared), 2, 5, 8).split([4])
    assert [program.placement(f"{n}.weight") for n in "qkvo"] == [Shard(0), None, None, Shard(1)]
    assert program.sent() == {("forward", "all_reduce"): 1}


def test_repeated_key_heads_cost_megatrons_count_too():
    with pytest.warns(UserWarning, match=r"layers\.\*\.self_attn\.k_proj.*viewed as 2 x 4"):
        assert captured("Llama").split([4], tol=FLOAT32).sent() == megatron(2)


def test_heads_that_do_not_divide_stay_whole_and_the_warning_says_why():
    step = Step(NanoGPT(1, width=12, heads=3).double(), zoo.batch("GPT-2", 0))
    with pytest.warns(UserWarning, match=r"merge\.weight: 2 ranks cannot share 12 .* as 3 x 4"):
        program = step.split()
    assert (program.placement("mix.weight"), program.placement("grow.weight")) == (None, Shard(0))


def test_a_model_with_nothing_to_split_is_said_to_be_replicated():
    with pytest.warns(UserWarning, match="keeps the whole model replicated"):
        assert not regression(nn.LayerNorm(4), 3, 4).split().collectives


def test_pairs_in_a_chain_meet_where_it_is_narrow():
    widths = [6, 24, 6, 25, 6]
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.Tanh())]
    program = regression(nn.Sequential(*layers), 3, 6).split()
    assert [program.placement(f"{i}.weight") for i in (0, 2, 4, 6)] == [Shard(0), Shard(1)] * 2
    assert program.sent() == {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 1}


class Interleaved(nn.Sequential):
    def forward(self, x):
        both = self[0](x)
        return self[1](both[..., ::2].sigmoid() * both[..., 1::2])


def test_gate_and_up_features_may_alternate():
    program = regression(Interleaved(nn.Linear(6, 16), nn.Linear(8, 6)), 3, 6).split()
    assert (program.placement("0.weight"), program.placement("1.weight")) == (Shard(0), Shard(1))
    assert program.sent() == {("forward", "all_reduce"): 1}


class Experts(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.router = run, nn.Parameter(torch.randn(16, 3))
        self.up, self.down = (
            nn.Parameter(torch.randn(3, 16, 24) / 4),
            nn.Parameter(torch.randn(3, 24, 16) / 4),
        )

    def forward(self, x):
        return self.run(self, x, (x @ self.router).softmax(-1))


def in_a_loop(self, x, gates):
    return sum(gates[:, e, None] * (x @ self.up[e]).relu() @ self.down[e] for e in range(3))


def picked(self, x, gates):
    gate, expert = gates.max(-1)
    return gate[:, None] * (x[:, None].bmm(self.up[expert]).relu().bmm(self.down[expert]))[:, 0]


def grouped(self, x, gates):
    ends = torch.tensor([1, 4, 8], dtype=torch.int32)
    hidden = F.grouped_mm(x, self.up, offs=ends).relu()
    return gates[:, :1] * F.grouped_mm(hidden, self.down, offs=ends)


@pytest.mark.parametrize("run", [in_a_loop, picked, grouped])
def test_stacked_experts_are_split_by_their_hidden_features(run):
    dtype, tol = (torch.bfloat16, 2e-2) if run is grouped else (torch.float64, 1e-9)
    step = Step(Experts(run).to(dtype), randn(0, 8, 16).to(dtype), step=regress)
    with pytest.warns(UserWarning, match=r"ranks\.\n  model\.router: "):
        program = step.split([3], tol=tol)
    assert (program.placement("up"), program.placement("down")) == (Shard(2), Shard(1))
    assert program.sent() == {("forward", "all_reduce"): 1}


@pytest.mark.parametrize("name", ["nanoGPT", "Llama"])
def test_sequence_parallel_runs_norms_on_a_share_and_sends_no_more(name):
    tol = 1e-9 if name == "nanoGPT" else FLOAT32
    program = captured(name).split([2], [tensor(sequence_parallel=True)], tol=tol)
    ops = [torch.ops.aten.native_layer_norm.default, torch.ops.aten.mean.dim]
    norms = [node for node in program.part.gm.graph.nodes if node.target in ops]
    assert [node.args[0].meta["val"].shape for node in norms] == [(3, 3, 16)] * 5  # of 7 tokens
    # Each all-reduce of the five is now its two halves.
    assert program.sent() == {
        ("forward", "reduce_scatter"): 5,
        ("forward", "all_gather"): 5 + 1,
        ("forward", "all_reduce"): 2,
        ("backward", "reduce_scatter"): 5,
        ("backward", "all_gather"): 5 + (name == "nanoGPT"),  # for its table of positions
        ("update", "all_reduce"): 1,
    }


@pytest.mark.parametrize(("style", "order"), [("shard_update", 1), ("fully_shard", -1)])
def test_sharded_state_nests_in_either_order(style, order):
    step = Step(NanoGPT(1).double(), zoo.batch("GPT-2", 0), optimizer=torch.optim.AdamW)
    strategies = [Strategy("joined", style), tensor(sequence_parallel=order < 0)][::order]
    program = step.split([2, 2], strategies)
    index = program.names.index("model.blocks.0.grow.weight")
    rows = program.part.gm.graph.find_nodes(op="placeholder")[index].meta["val"].shape
    assert rows == ((16, 16) if style == "fully_shard" else (32, 16))


def planned(plan):
    return captured("nanoGPT").split([2], [tensor(plan=plan)])


def test_a_plan_keeps_layers_whole():
    with pytest.warns(UserWarning, match=r"grow\.weight: it goes with .*shrink.*`plan` places"):
        program = planned({"blocks.*.shrink": "replicate", "head": "replicate"})
    whole = ["grow.weight", "shrink.weight", "tokens.weight"]
    assert list(map(program.placement, whole)) == [None] * 3
    assert program.placement("merge.weight") == Shard(1)


def test_a_plan_that_agrees_with_the_search_keeps_fused_parts_aligned():
    program = planned({"mix": "colwise", "*.merge": "rowwise", "model.tokens": "rowwise"})
    assert program.placement("mix.weight") == StridedShard(0, split_factor=3)
    assert program.sent() == megatron(2)


def test_a_plan_for_one_layer_leaves_the_other_pairs_alone():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = captured("Llama").split([2], [tensor(plan={"embed_tokens": "colwise"})], FLOAT32)
    names = ["embed_tokens.weight", "q_proj.weight", "down_proj.weight"]
    assert list(map(program.placement, names)) == [Shard(1), Shard(0), Shard(1)]
    assert program.sent()["forward", "all_reduce"] <= megatron(2)["forward", "all_reduce"] + 1


def test_a_plan_may_name_a_layer_that_this_step_does_not_use():
    model = Interleaved(nn.Linear(6, 16), nn.Linear(8, 6), nn.Linear(6, 6))
    program = regression(model, 3, 6).split([2], [tensor(plan={"2": "colwise"})])
    assert program.placement("0.weight") == Shard(0)


def test_a_plan_is_followed_even_where_it_is_slower():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = planned({"grow": "rowwise", "shrink": "colwise", "blocks.1.grow": "replicate"})
    names = ["0.grow.weight", "0.shrink.weight", "1.grow.weight"]
    assert list(map(program.placement, names)) == [Shard(1), Shard(0), None]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (
            {"blocks.*.grew": "colwise"},
            r"'blocks\.\*\.grew' in `plan` matches no.*\n.*'blocks\.\*\.grow'",
        ),
        ({"last": "rowwise"}, "model.last has no matrix"),
    ],
)
def test_a_plan_that_fits_nothing_is_refused(plan, message):
    with pytest.raises(spmd.PartitionError, match=message):
        planned(plan)


def test_a_slice_may_start_where_the_data_says():
    class Late(Interleaved):
        def forward(self, x):
            return self[1](self[0](x)[(x[:, 0] > 0).nonzero().shape[0] :])

    def step(model, opt, x):
        model(x).square().sum().backward()
        opt.step()
        opt.zero_grad()

    model = Late(nn.Linear(6, 8), nn.Linear(8, 6)).double()
    assert Step(model, randn(0, 5, 6), step=step).split().placement("0.weight") == Shard(0)
