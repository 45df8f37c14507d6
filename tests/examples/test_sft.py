def test_it_trains_and_saves_a_local_model(tmp_path, monkeypatch):
    """The compiled trainer itself is tested with the integrations."""
    import torch
    import transformers

    from examples import sft
    from tests.integrations import trainers, trl_runs

    tokenizer, compiled = trl_runs.tokenizer(), []
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    trl_runs.llama(dtype=torch.float32).save_pretrained(tmp_path / "model")
    monkeypatch.setenv("CI", "1")  # TRL then sends no usage report
    monkeypatch.setattr(sft, "compile_trainer", compiled.append)
    with trainers.launched():
        folders = ["--model", str(tmp_path / "model"), "--output_dir", str(tmp_path / "out")]
        sft.main([*folders, "--max_steps", "2", "--use_cpu", "true", "--bf16", "false"])
    state = compiled[0].state
    assert state.global_step == 2 and state.log_history[-1]["eval_loss"] > 0
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(saved.lm_head.weight, compiled[0].model.lm_head.weight)
