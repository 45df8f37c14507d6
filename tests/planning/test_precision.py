"""`spmd plan` with mixed precision and accumulation."""

import json

import pytest

from spmd.planning.command import main

CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 1024}


def test_a_plan_counts_earlier_gradients_and_names_the_dtype(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def plan(options):
        common = "--world-size 11 --seq 64 --hardware h100 --json --dtype float32"
        assert main(["plan", str(tmp_path), *common.split(), *options.split()]) == 0
        found = json.loads(capsys.readouterr().out)
        sharded = next(each for each in found["layouts"] if "fully_shard" in each["python"])
        return found, sharded

    (_, alone), (whole, sharded) = (
        plan(f"--param-dtype bfloat16 --accumulate {calls}") for calls in (1, 4)
    )
    assert all("param_dtype=torch.bfloat16" in each["python"] for each in whole["layouts"])
    gradients = 4 * whole["parameter_count"]
    assert abs(sharded["peak_bytes"] - alone["peak_bytes"] - gradients / 11) < gradients / 100
    assert sharded["step_seconds"] < alone["step_seconds"]  # three of four calls do not update
    assert whole["memory"]["at_peak"]["gradients"] >= gradients / 11


def test_a_report_gives_dtypes_speed_and_the_models_lines(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def plan(options):
        common = "--world-size 11 --seq 4096 --json --dtype float32 --hardware"
        assert main(["plan", str(tmp_path), *common.split(), *options.split()]) == 0
        return json.loads(capsys.readouterr().out)

    mixed = plan("h200 --param-dtype bfloat16 --memory-budget 3GiB")
    dtypes = {(each["purpose"], each["dtype"]) for each in mixed["collectives"]}
    assert {("parameter", "bfloat16"), ("gradient", "float32")} <= dtypes
    files = {each["source"].partition(":")[0] for each in mixed["collectives"]}
    assert "modeling_llama.py" in files and "test_precision.py" not in files

    plain, fast = plan("h100"), plan("h100 --tf32")
    assert plain["limit_bytes"] == (81_559 - 3 * 1024) * 2**20
    assert fast["step_seconds"] < plain["step_seconds"] / 3
    assert plain["tokens_per_second"] == pytest.approx(11 * 4096 / plain["step_seconds"])
    weights = plain["parameter_count"] - 1024 * 4096  # the embedding is no product
    flops = 4096 * (6 * weights + 7 * 4096 * 4096)  # causal attention makes its scores twice
    assert plain["utilisation"] == pytest.approx(flops / 67e12 / plain["step_seconds"], rel=0.01)
