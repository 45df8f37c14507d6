"""Teaches a small chat model to convert units, with TRL. Two lines here are spmd's.

torchrun --standalone --nproc-per-node 2 examples/sft.py

It takes the options of `SFTConfig`, such as `--max_steps 5`, and `--model` with a name or a folder.
"""

import random

import torch
from datasets import Dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

from spmd.integrations.transformers import compile_trainer

UNITS = [
    ("hours", "minutes", 60),
    ("weeks", "days", 7),
    ("feet", "inches", 12),
    ("kilometres", "metres", 1000),
]
QUESTIONS = [
    "How many {small} are there in {count} {large}?",
    "Convert {count} {large} to {small}.",
    "I have measured {count} {large}, but the form asks for {small}. What do I write?",
]


def conversations(rows: int, seed: int) -> Dataset:
    """Questions and answers, made from the templates above."""
    draw, examples = random.Random(seed), []
    for _ in range(rows):
        (large, small, factor), count = draw.choice(UNITS), draw.randint(2, 99)
        question = draw.choice(QUESTIONS).format(large=large, small=small, count=count)
        answer = f"{count} x {factor} = {count * factor}, so that is {count * factor} {small}."
        examples.append(
            {
                "prompt": [{"role": "user", "content": question}],
                "completion": [{"role": "assistant", "content": answer}],
            }
        )
    return Dataset.from_list(examples)


def main(arguments: list[str] | None = None) -> None:
    has_gpu = torch.cuda.is_available()
    parser = HfArgumentParser(SFTConfig)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.set_defaults(output_dir="sft-output", num_train_epochs=1, learning_rate=1e-4)
    parser.set_defaults(per_device_train_batch_size=4, use_cpu=not has_gpu, bf16=has_gpu)
    config, options = parser.parse_args_into_dataclasses(arguments)

    trainer = SFTTrainer(
        model=options.model,
        args=config,
        train_dataset=conversations(256, seed=0),
        eval_dataset=conversations(16, seed=1),
    )
    compile_trainer(trainer)
    trainer.evaluate()
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.evaluate()
    trainer.save_model()


if __name__ == "__main__":
    main()
