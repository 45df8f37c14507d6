import contextlib
import io
import itertools
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import spmd
from examples import finetune
from tests.modes.mixtures import published

TEXT = "The café's “open”.\nCome in.\n"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
CRASH_AFTER_A_SAVE = """
import os
import spmd
from examples import finetune

def save_and_crash(*args, save=spmd.save):
    save(*args)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)

spmd.save = save_and_crash
finetune.main()
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """A tiny local model, and a text that it can learn."""
    folder = tmp_path_factory.mktemp("model")
    words = [f"w{index}" for index in range(32)]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=32,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(words[1:8] * 100))
    return ["--model", folder, "--text", folder / "text.txt", "--length", 8, "--lr", 0.02]


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    root = Path(finetune.__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def held_out(output, when):
    return float(re.search(rf"Held-out loss {when}: ([\d.]+)", output)[1])


def test_it_learns_under_torchrun_through_a_crash_and_resumes_in_one_process(options, tmp_path):
    saved, exported = tmp_path / "checkpoint", tmp_path / "export"
    options = [*options, "--backend", "eager"]
    script = ["--no-python", sys.executable, "-c", CRASH_AFTER_A_SAVE]
    outputs = ["--save", saved, "--save-every=1", "--export", exported]
    first = run(*TORCHRUN, *script, *options, "--mode=fully_shard", "--steps=8", *outputs)
    assert re.findall(r"step +(\d+)/8", first) == list("12345678")
    assert "after step 1" in first
    assert held_out(first, "after") < 0.7 * held_out(first, "before")
    assert "tokens a second" in first and "Sample: 'w" in first

    args = finetune.make_parser().parse_args(map(str, [*options, "--model", exported]))
    model, tokenizer = finetune.load_model(args)
    loss = finetune.evaluate(model, finetune.load_rows(args, tokenizer)[1])
    assert loss == pytest.approx(held_out(first, "after"), abs=1e-4)

    second = run("-m", "examples.finetune", *options, "--steps=9", "--resume", saved)
    assert held_out(second, "before") == pytest.approx(loss, abs=1e-4)
    assert re.findall(r"step +(\d+)/9", second) == ["9"]


def _run_main(arguments):
    with (
        mock.patch("sys.argv", ["finetune", *map(str, arguments)]),
        mock.patch("torch.distributed.destroy_process_group"),  # it is the pool's
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        finetune.main()
    return output.getvalue()


def test_every_mode_trains_to_the_same_loss(ranks, options):
    common = [*options, "--backend=eager", "--no-dropout", "--steps=3"]
    rows = {"tensor": 4, "pipeline": 4, "context": 4}  # both ranks pass the whole batch
    modes = [mode for mode in finetune.MODES if mode != "expert"]  # that needs a mixture
    runs = [[*common, "--mode", mode, "--batch", rows.get(mode, 2)] for mode in modes]
    outputs = [ranks(2).run(_run_main, arguments)[0] for arguments in runs]
    losses = [held_out(output, "after") for output in outputs]
    assert losses[0] < held_out(outputs[0], "before")
    assert losses == pytest.approx([losses[0]] * len(losses), abs=2e-4)


def test_a_mixture_learns_with_its_experts_shared(ranks, options, tmp_path):
    transformers.AutoTokenizer.from_pretrained(options[1]).save_pretrained(tmp_path)
    published("mixtral", vocab_size=32).save_pretrained(tmp_path)
    arguments = [*options, "--model", tmp_path, "--backend=eager", "--steps=3", "--mode=expert"]
    output = ranks(2).run(_run_main, arguments)[0]
    assert held_out(output, "after") < 0.9 * held_out(output, "before")


def test_a_preempted_and_requeued_job_ends_with_the_same_weights(ranks, options, tmp_path):
    common = [*options, "--backend=eager", "--no-dropout", "--steps=4", "--accumulate=2"]
    common += ["--mode=pipeline", "--warmup=4"]

    def preempted(call):
        """The signal reaches rank 0 just after a call, and rank 1 just before the next."""
        calls, compile = itertools.count(1), spmd.compile

        def signalling(**settings):
            def wrapped(*args):
                number, rank = next(calls), torch.distributed.get_rank()
                if rank == 1 and number == call + 1:
                    signal.raise_signal(signal.SIGTERM)
                loss = step(*args)
                if rank == 0 and number == call:
                    signal.raise_signal(signal.SIGTERM)
                return loss

            step = compile(**settings)(finetune.train_step)
            return lambda _: wrapped

        with mock.patch.object(spmd, "compile", signalling), pytest.raises(SystemExit, match="143"):
            _run_main([*common, "--save", tmp_path / "last"])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    ranks(2).run(preempted, 2)  # after an update
    ranks(2).run(preempted, 3)  # between the calls of one
    output = ranks(2).run(_run_main, [*common, "--save", tmp_path / "last"])[0]
    assert re.findall(r"step +(\d+)/4", output) == ["3", "4"]
    ranks(2).run(_run_main, [*common, "--save", tmp_path / "whole"])
    models = [transformers.AutoModelForCausalLM.from_pretrained(options[1]) for _ in range(2)]
    spmd.load(tmp_path / "last", {"model": models[0]})
    spmd.load(tmp_path / "whole", {"model": models[1]})
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert finetune.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read.*No such file"),
        (TEXT.encode("utf-16-le"), "Save it as UTF-8"),
        (TEXT.encode("utf-16"), "byte 0xff in position 0.*Save it as UTF-8"),
        (TEXT.encode("utf-32"), "byte 0xff in position 0.*Save it as UTF-8"),
        (TEXT.encode("cp1252"), "byte 0xe9 in position 7.*Save it as UTF-8"),
        ("w1 w2".encode("utf-16-le"), "NUL bytes"),
        (b"w1", "1 tokens"),
    ],
)
def test_unusable_text_is_refused_with_the_fix(options, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    args = finetune.make_parser().parse_args(map(str, [*options, "--text", tmp_path / "text"]))
    with pytest.raises(SystemExit, match=message):
        finetune.load_rows(args, transformers.AutoTokenizer.from_pretrained(args.model))


def test_a_job_starts_afresh_only_before_its_first_save(tmp_path):
    def start(*more):
        arguments = ["--save", str(tmp_path), *more]
        return finetune.starting_point(finetune.make_parser().parse_args(arguments))

    assert start() is None
    assert start("--resume", str(tmp_path)) is None
    assert start("--resume", "earlier") == Path("earlier")
    spmd.save(tmp_path, {})
    assert start() == start("--resume", "earlier") == tmp_path
