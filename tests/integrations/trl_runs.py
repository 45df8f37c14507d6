"""TRL's trainers on a tiny random Llama, with made-up text and a tokenizer of its words."""

import os
import random
from unittest import mock

import datasets
import tokenizers
import torch
import transformers
import trl

from tests.integrations import trainers

WORDS = [f"w{index}" for index in range(13)]


def tokenizer():
    names = ["<pad>", "<eos>", "<unk>", *WORDS]
    words = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def llama(seed=0, layers=1, vocabulary=None, dtype=torch.float64):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary or len(WORDS) + 3,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def texts(rows, columns):
    draw = random.Random(0)

    def text():
        return "".join(f" {word}" for word in draw.choices(WORDS, k=draw.randint(2, 9)))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(rows)])


def reward(completion_ids, **_):
    return [sum(each) % 7 / 7 for each in completion_ids]


def build(kind, folder, *, lora=False, rows=16, model=None, **arguments):
    """A trainer of that kind. All that is not named here has TRL's default."""
    arguments = {"bf16": False, "max_steps": 4, "ddp_find_unused_parameters": False, **arguments}
    given = {"model": model or llama(), "processing_class": tokenizer()}
    if lora:
        import peft  # which the CUDA tests do without

        given["peft_config"] = peft.LoraConfig(r=2, init_lora_weights=False)
    if kind == "SFT":
        columns = ["prompt", "completion"]
    elif kind == "DPO":
        columns = ["prompt", "chosen", "rejected"]
        given["ref_model"] = None if lora else llama(seed=1)
    else:
        columns = ["prompt"]
        given["reward_funcs"] = reward
        arguments = {"num_generations": 2, "max_completion_length": 12, **arguments}
    datasets.disable_progress_bars()
    args = trainers.arguments(folder, getattr(trl, f"{kind}Config"), **arguments)
    with mock.patch.dict(os.environ, CI="1"):  # TRL then sends no usage report
        return getattr(trl, f"{kind}Trainer")(
            args=args, train_dataset=texts(rows, columns), **given
        )
