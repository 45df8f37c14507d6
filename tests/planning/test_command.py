import json
import re

import pytest

import spmd
from spmd.planning.command import main
from tests.planning.models import HARDWARE

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    return str(tmp_path / "config.json")


def test_llama_3_is_planned_from_its_configuration(config, tmp_path, capsys):
    hardware, html = tmp_path / "lab.toml", tmp_path / "plan.html"
    hardware.write_text(HARDWARE.replace("ranks = 4", "ranks = 2"))
    options = f"--world-size 63 --batch 1 --seq 2048 --json --hardware {hardware} --html {html}"
    assert main(["plan", config, *options.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameter_count"] == 8_030_261_248 and "4 of the 32" in plan["notes"][0]
    order = [(not each["compiled"], each["step_seconds"]) for each in plan["layouts"]]
    assert len(order) > 1 and order == sorted(order)
    assert plan["layouts"][0]["compiled"] and plan["layouts"][0]["peak_bytes"] == plan["peak_bytes"]
    for each in plan["layouts"]:
        assert each["peak_bytes"] <= 2**34
        assert callable(eval(each["python"].removeprefix("@"), {"spmd": spmd}))
    assert plan["peak_bytes"] <= 2**34 and 'id="layouts"' in html.read_text()


def test_the_layouts_are_printed_with_their_lines(tmp_path, capsys):
    tiny = {"model_type": "gpt2", "n_layer": 1, "n_embd": 32, "n_head": 2}
    tiny["attn_implementation"] = "not an implementation"  # it could name code to fetch
    (tmp_path / "config.json").write_text(json.dumps(tiny))
    command = ["plan", str(tmp_path), "--world-size", "11", "--seq", "8", "--hardware", "a100"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "3 layouts are predicted to fit" in printed
    assert printed.count("    @spmd.compile(parallel_mode=spmd.") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hardware v100", "no file. The built-in names are a100, h100, h200"),
        ("--memory-budget much", "must be a number and a unit"),
        ("--html no/such/folder.html", "whose folder does not exist"),
    ],
)
def test_bad_options_get_one_line(config, capsys, options, message):
    assert main(["plan", config, "--world-size", "2", "--seq", "8", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_options_cannot_be_abbreviated(config, capsys):
    with pytest.raises(SystemExit):
        main(["plan", config, "--world-size", "2", "--seq", "8", "--hard", "a100"])
    assert "unrecognized arguments: --hard" in capsys.readouterr().err


def test_a_configuration_s_own_code_is_not_run(tmp_path, capsys):
    remote = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(remote))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert main(["plan", str(tmp_path), "--world-size", "2", "--seq", "8"]) == 2
    assert "cannot be read" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_attention_heads": 4, "num_key_value_heads": 3}, "is 3, and must divide .* is 4"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1, and must be from 0 to 4096"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**12}, "from 0 to 4096"),
        ({"model_type": "t5", "num_decoder_layers": 10**6}, "num_decoder_layers is 1000000"),
        ({"model_type": "bart", "decoder_layers": 10**6}, "decoder_layers is 1000000"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": -1}}, "text_config.num_"),
        ({"model_type": "switch_transformers", "num_experts": 10**6}, "more than 500 modules"),
        ({"num_hidden_layers": 1, "head_dim": 3}, "fails on 8 tokens, with RuntimeError"),
    ],
)
def test_an_impossible_model_is_refused(tmp_path, capsys, monkeypatch, fields, message):
    monkeypatch.setattr("spmd.planning.configs._MOST_MODULES", 500)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | fields))
    command = ["plan", str(tmp_path), "--world-size", "2", "--seq", "8", "--hardware", "a100"]
    assert main(command) == 2
    assert re.search(message, capsys.readouterr().err)
