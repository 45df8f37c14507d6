import torch

from benchmarks.architectures import compare, configs, models


def test_a_shrunk_config_keeps_each_kind_of_layer():
    fields = {
        "num_hidden_layers": 12,
        "layer_types": ["linear", "linear", "linear", "full"] * 3,
        "mlp_only_layers": [0, 1],
        "hidden_size": 4096,
        "attention_dropout": 0.1,
    }
    assert configs._Shrinker(configs.SIZES[0]).fields(fields, 1) == {
        "num_hidden_layers": 2,
        "layer_types": ["linear", "full"],
        "mlp_only_layers": [0],
        "hidden_size": 64,
        "attention_dropout": 0.0,
    }


def test_a_small_gradient_that_is_missing_or_wrongly_scaled_is_found():
    start = {"large": torch.ones(3), "small": torch.ones(3)}

    def after(factor):
        return {"large": start["large"] - 0.01, "small": start["small"] - 1e-5 * factor}

    assert compare.difference(start, after(1), after(1)) is None
    assert all("small" in compare.difference(start, after(f), after(1)) for f in (0, 0.5, 2))


def test_an_architecture_is_built_and_compared(ranks):
    assert models.build("LlavaForConditionalGeneration", 1)[1].placeholders == 16
    results = ranks(2).run(compare.train_both, "LlamaForCausalLM", "fully_shard")
    assert [each.outcome for each in results] == [compare.WORKS] * 2
