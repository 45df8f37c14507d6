import pytest
import torch

from benchmarks import model_table, zoo
from tests.oracle import MODES, Counting, check


def matches_the_plain_step(name, mode, length=lambda call, rank: 7, calls=3, **options):
    def build():
        model = zoo.build(name)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def batch(call, rank):
        return (zoo.batch(name, 10 * call + rank, length(call, rank)),)

    tol = zoo.ZOO[name].tolerance
    check(zoo.train_step, build, batch, mode=MODES[mode](), calls=calls, tol=tol, **options)


@pytest.mark.rotate("mode")
@pytest.mark.parametrize("mode", model_table.MODES)
@pytest.mark.parametrize("name", zoo.ZOO)
def test_unmodified_model_matches_the_plain_step(ranks, name, mode):
    assert max(ranks(2).run(model_table.difference, name, mode)) <= zoo.ZOO[name].tolerance


def test_a_config_that_the_first_call_fills_in_costs_no_second_compile():
    backend = Counting()
    matches_the_plain_step("ViT", "replicate", backend=backend)
    assert backend.count == 1


def _many_lengths(name, mode, calls):
    backend = Counting()

    def length(call, rank):
        return 3 + (call + 7 * rank) % 50

    matches_the_plain_step(name, mode, length, calls, backend=backend)
    assert backend.count <= 2


@pytest.mark.parametrize(
    ("name", "mode", "calls"),
    [
        ("GPT-2", "default", 50),
        ("Llama", "default", 4),
        ("BERT", "replicate", 4),
        ("T5", "fully_shard", 4),
    ],
)
def test_lengths_may_change_between_calls_and_ranks(ranks, name, mode, calls):
    ranks(2).run(_many_lengths, name, mode, calls)
