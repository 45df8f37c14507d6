"""`spmd plan` with mixed precision and accumulation."""

import json

import pytest
import torch
from torch import nn

import spmd
from spmd.planning.command import main
from tests.planning.models import train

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
    dtypes = {(each["purpose"], each["dtype"]) for each in whole["collectives"]}
    assert ("gradient", "float32") in dtypes
    files = {each["source"].partition(":")[0] for each in whole["collectives"]}
    assert "loss_utils.py" in files and "test_precision.py" not in files  # the model's own lines
    reductions = [each for each in whole["collectives"] if each["purpose"] == "gradient"]
    assert all(each["source"] and each["phase"] != "forward" for each in reductions)


def test_a_report_gives_speed_utilisation_and_dtypes():
    def plan(hardware, **options):
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(64, 4096), nn.Linear(4096, 4096, bias=False))
            values = model, torch.optim.SGD(model.parameters()), torch.empty(4, 8192, dtype=int)
        step = spmd.compile(parallel_mode=spmd.DataParallel("fully_shard"), **options)(train)
        return spmd.plan(step, values, world_size=8, hardware=hardware).to_json()

    plain, mixed = plan("h100"), plan("h200", param_dtype=torch.bfloat16)
    assert plain["limit_bytes"] == (81_559 - 3 * 1024) * 2**20 < mixed["limit_bytes"]
    assert plain["tokens_per_second"] == pytest.approx(8 * 4 * 8192 / plain["step_seconds"])
    flops = 6 * 4 * 8192 * 4096**2
    assert plain["utilisation"] == pytest.approx(flops / 67e12 / plain["step_seconds"])
    dtypes = {(each["purpose"], each["dtype"]) for each in mixed["collectives"]}
    assert {("parameter", "bfloat16"), ("gradient", "float32")} <= dtypes
    with torch.backends.flags(fp32_precision="tf32"):
        assert plan("h100")["step_seconds"] < plain["step_seconds"] / 3
