"""`compile_trainer` gives the weights and logs of the plain `Trainer`."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import Trainer, TrainerCallback

import spmd
from spmd.integrations.transformers import compile_trainer
from tests import oracle
from tests.integrations import trainers
from tests.integrations.trainers import assert_same, check, launched, run, trainer

ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "weight_decay": 0.1}


def accuracy(prediction):
    logits, labels = prediction
    return {"right": (logits.argmax(-1) == labels).sum(), "rows": len(labels)}


def train_and_predict(trainer):
    trainer.train()
    batch = trainer.get_total_train_batch_size(trainer.args)
    return trainer.predict(trainers.texts(5, seed=2)).predictions, batch


def evaluated(folder, **options):
    given = {"compute_metrics": accuracy}
    options |= {"eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    return partial(trainer, folder, given=given, warmup_steps=1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rows": 18, "gradient_accumulation_steps": 3, "max_grad_norm": 0.5},  # groups of 3 and 2
        {"rows": 11, "max_grad_norm": 0.0, "eval_on_start": True, **ADAMW},
    ],
    ids=["sgd", "adamw"],
)
def test_it_equals_ddp(ranks, tmp_path, options):
    def job():
        model = partial(trainers.tiny, seed=dist.get_rank())
        modes = spmd.DataParallel(), spmd.DataParallel("fully_shard")
        build = evaluated(tmp_path, model=model, **options)
        assert check(build, *modes, use=train_and_predict)["logs"][-2]["eval_rows"] == 7

    ranks(2).run(job)


def test_ranks_that_share_a_batch_equal_one_device(ranks, tmp_path):
    def job():
        build = evaluated(tmp_path, rows=6, **ADAMW)
        check(build, spmd.TensorParallel(), alone=True, use=train_and_predict)
        options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.0}
        build = evaluated(tmp_path, rows=8, train_sampling_strategy="batch_rebalance", **options)
        check(build, spmd.PipelineParallel(), alone=True, use=train_and_predict)

    ranks(2).run(job)


class Counting(Trainer):
    """Gathers in the step, as TRL's trainers do."""

    tokens = 0

    def compute_loss(self, model, inputs, *args, **kwargs):
        count = inputs["attention_mask"].sum()
        both = self.accelerator.gather(count).sum() + self.accelerator.reduce(count)
        self.tokens += both.item() // 2
        return super().compute_loss(model, inputs, *args, **kwargs)


def counted(folder, **options):
    def use(trainer):
        trainer.train()
        return trainer.tokens

    return {"build": partial(trainer, folder, Counting, max_grad_norm=0.0, **options), "use": use}


def test_ranks_that_join_their_batches_equal_one_device(ranks, tmp_path):
    def job():
        expected = run(**counted(tmp_path, per_device_train_batch_size=4), alone=True)
        for is_averaged in (True, False):
            options = counted(tmp_path, average_tokens_across_devices=is_averaged)
            assert_same(run(**options, parallel_mode=spmd.DTensorExpandMode()), expected)

    ranks(2).run(job)


def test_ranks_that_share_a_stream_and_random_numbers(ranks, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(trainers.texts(4))

    def job():
        given = {"train_dataset": Stream(), "data_collator": trainers.masked}
        options = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
        build = partial(trainer, tmp_path, given=given, max_steps=2, **options)
        check(build, spmd.TensorParallel(), alone=True)

    ranks(2).run(job)


def test_a_hybrid_follows_its_data_ranks(ranks, tmp_path):
    def job():
        expected = run(**counted(tmp_path, per_device_train_batch_size=4), alone=True)
        mode = spmd.Hybrid(spmd.TensorParallel(2), spmd.DataParallel("fully_shard"))
        assert_same(run(**counted(tmp_path), parallel_mode=mode), expected)

    ranks(4).run(job)


class Watching(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        weight = model.lm_head.weight
        state.log_history.append({"grad": weight.grad.norm().item(), "weight": weight.sum().item()})
        weight.grad.mul_(0.5)

    def on_optimizer_step(self, args, state, control, **kwargs):
        self.on_pre_optimizer_step(args, state, control, **kwargs)
        control.should_training_stop = state.global_step == 1


class Scaling(Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        model.lm_head.weight.grad.mul_(3)  # before clipping
        return loss


def test_callbacks_and_overrides_see_what_they_do_in_the_plain_loop(ranks, tmp_path):
    class StaysSplit(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if hasattr(model.lm_head.weight, "to_local"):
                grads = [each.grad.to_local() for each in model.parameters()]
                held = torch.tensor(sum(each.numel() for each in grads if not each.is_meta))
                dist.all_reduce(held)
                assert held == model.num_parameters()

    def job():
        given = {"callbacks": [Watching, StaysSplit]}
        logs = check(partial(trainer, tmp_path, given=given), spmd.DataParallel("fully_shard"))
        assert logs["logs"][-1]["step"] == 2
        build = partial(trainer, tmp_path, Scaling, given=given, max_grad_norm=0.1)
        check(build, spmd.PipelineParallel(microbatches=2), alone=True)

    ranks(2).run(job)


def test_a_callback_of_rank_0_alone_reads_sharded_weights(ranks, tmp_path):
    def use(trainer):
        norms = []

        class Reading(TrainerCallback):
            def read(self, *_, **__):
                norms.append(trainer.model.lm_head.weight.norm().item())

            on_epoch_begin = on_step_end = on_log = on_evaluate = on_train_end = read

        if trainer.is_world_process_zero():
            trainer.add_callback(Reading)
        trainer.train()
        return norms

    def job():
        options = {"rows": 8, "num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 3}
        check(partial(trainer, tmp_path, **options), spmd.DataParallel("fully_shard"), use=use)

    ranks(2).run(job, deadline=120)


class OwnLoss(Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs.pop("labels")
        return model(**inputs).logits.square().mean() / (1 + self.state.global_step)


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        first = super().training_step(model, inputs, num_items_in_batch)
        self.accelerator.backward(model(**inputs).logits.mean())
        return first


def test_subclasses_equal_their_ddp_runs(ranks, tmp_path):
    def job():
        build = partial(trainer, tmp_path, OwnLoss, gradient_accumulation_steps=2)
        check(build, spmd.DataParallel())
        check(partial(trainer, tmp_path, OwnBackward), spmd.DataParallel())

    ranks(2).run(job)


def test_a_scaler_skips_the_update_and_the_scheduler(ranks, tmp_path):
    def build():
        built = trainer(tmp_path, rows=12, model=lambda: trainers.tiny().float())
        # Accelerate makes a scaler only for GPUs. This one overflows once it has grown.
        options = {"growth_factor": 2.0**127, "backoff_factor": 2.0**-127, "growth_interval": 1}
        built.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0, **options)
        built.accelerator.native_amp, built.accelerator.state._mixed_precision = True, "fp16"
        built.compute_loss_func = lambda outputs, *_, **__: outputs.logits.float().square().sum()
        return built

    def job():
        expected, actual = run(build), run(build, parallel_mode=spmd.DataParallel())
        rates = [[each.get("learning_rate") for each in r["logs"]] for r in (actual, expected)]
        assert rates[0] == rates[1] and rates[0][1] == rates[0][2]
        assert_same(actual["weights"], expected["weights"], 1e-3)

    ranks(2).run(job)


def test_one_process_trains_twice_with_few_programs(tmp_path, caplog):
    def build():
        return trainer(
            tmp_path,
            rows=14,  # the last batch is short
            given={"data_collator": trainers.padded},
            per_device_train_batch_size=4,
            save_strategy="steps",
            eval_strategy="steps",
            save_steps=2,
            eval_steps=2,
            num_train_epochs=2,
            activation_checkpointing=True,
            neftune_noise_alpha=5.0,
            label_smoothing_factor=0.1,
            **ADAMW,
        )

    def use(trainer):
        trainer.train()
        assert caplog.text.count("is traced again") <= 2, caplog.text  # three programs
        caplog.clear()
        trainer.train()

    with caplog.at_level("INFO", "spmd"):
        assert_same(run(build, use=use), run(build, use=use, backend="eager"))
    assert caplog.text.count("is traced again") == 1  # checkpointing adds a hook each time


def test_the_longest_packed_sequence_adds_no_program(tmp_path):
    def packed(rows):
        longest = max(len(row["input_ids"]) for row in rows)
        return trainers.padded(rows, 12) | {"max_length_q": longest, "max_length_k": longest}

    class Reading(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            assert isinstance(inputs["max_length_q"], int)
            weight = inputs["max_length_q"] * inputs["max_length_k"] / 50
            return weight * super().compute_loss(model, inputs, **kwargs)

    build, backend = (
        partial(trainer, tmp_path, Reading, given={"data_collator": packed}),
        oracle.Counting(),
    )
    assert_same(run(build, backend=backend), run(build))
    assert backend.count == 1


def test_generation_with_sharded_weights(ranks, tmp_path):
    def build():
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=32, dropout_rate=0, **sizes)
        config.decoder_start_token_id = 0
        kind = transformers.Seq2SeqTrainingArguments
        args = trainers.arguments(tmp_path, kind, predict_with_generate=True)
        model = transformers.T5ForConditionalGeneration(config).double()
        return transformers.Seq2SeqTrainer(model, args, trainers.padded, trainers.texts(4))

    def use(trainer):
        trainer.train()
        result = trainer.predict(trainers.texts(5, seed=1), max_length=4)
        return result.predictions, result.metrics["test_loss"]

    ranks(2).run(lambda: check(build, spmd.DataParallel("fully_shard"), use=use))


def test_a_backward_pass_that_the_step_cannot_see_raises(tmp_path):
    def attack(model, inputs):
        model(**inputs).loss.backward()

    class Hidden(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            attack(model, inputs)
            return super().training_step(model, inputs, num_items_in_batch)

    with pytest.raises(spmd.SpmdError, match="outside the trainer's compiled step"):
        run(partial(trainer, tmp_path, Hidden), backend="eager")


def test_conflicts_say_what_to_write(tmp_path, monkeypatch):
    conflicts = [
        ("fsdp", True, '`fsdp`.*DataParallel\\("fully_shard"\\)'),
        ("deepspeed", "zero.json", "`deepspeed`.*fully_shard"),
        ("torch_compile", True, "`torch_compile`.*Remove it"),
        ("optim", transformers.training_args.OptimizerNames.LOMO, "lomo.*another optimizer"),
        ("_n_gpu", 2, "2 GPUs.*torchrun"),
    ]
    with launched():
        plain = trainer(tmp_path)
        args = plain.args
        for name, value, message in conflicts:
            plain.args = copy.copy(args)
            setattr(plain.args, name, value)
            with pytest.raises(ValueError, match=f"(?s){message}"):
                compile_trainer(plain)
        plain.args = args
        with pytest.raises(TypeError, match="must be a transformers"):
            compile_trainer(plain.model)
        with pytest.raises(TypeError, match="parallel_mode"):
            compile_trainer(plain, parallel_mode="fully_shard")
        with monkeypatch.context() as patch:
            patch.delattr(Trainer, "_clip_grad_norm")
            with pytest.raises(
                spmd.SpmdError, match=f"_clip_grad_norm.*{transformers.__version__}"
            ):
                compile_trainer(plain)
        assert type(plain) is Trainer
        assert compile_trainer(plain) is plain
        with pytest.raises(ValueError, match="compiled already"):
            compile_trainer(plain)
