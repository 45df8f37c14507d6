import pytest
import torch
import torch.distributed as dist

import spmd
from tests import zoo
from tests.oracle import MODES, Counting, check


def matches_the_plain_step(name, mode, length=lambda call, rank: 7, calls=3, **options):
    def build():
        model = zoo.build(name)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def batch(call, rank):
        return (zoo.batch(name, 10 * call + rank, length(call, rank)),)

    tol = zoo.ZOO[name].tolerance
    check(zoo.train_step, build, batch, mode=MODES[mode](), calls=calls, tol=tol, **options)


def _train(model, step, batches):
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    return {f"loss {i}": step(model, opt, batch).detach() for i, batch in enumerate(batches)}


def _plain(name, is_joined, batches):
    """One device on the joined batches, or DDP on each rank's own."""
    model = zoo.build(name)
    if is_joined:
        whole = [{key: torch.cat([b[key] for b in step]) for key in step[0]} for step in batches]
        return _train(model, zoo.train_step, whole) | model.state_dict()
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    losses = _train(ddp, zoo.train_step, [step[dist.get_rank()] for step in batches])
    for buffer in model.buffers():  # rank 0's are the ones that are saved
        dist.broadcast(buffer, 0)
    return losses | model.state_dict()


def difference(name, mode_name):
    """The most that a loss, parameter or buffer differs from the plain step's, on any rank."""
    mode = MODES[mode_name]()
    ranks = range(mode.data_size)
    batches = [[zoo.batch(name, 10 * step + rank) for rank in ranks] for step in range(3)]
    model = zoo.build(name)
    step = spmd.compile(parallel_mode=mode, backend="eager")(zoo.train_step)
    actual = _train(model, step, [each[mode.data_rank] for each in batches])
    actual |= spmd.full_state_dict(model)
    expected = _plain(name, mode_name == "default", batches)
    gaps = [(actual[key] - value).abs().max().double() for key, value in expected.items()]
    largest = torch.stack(gaps).max().nan_to_num(torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()


@pytest.mark.rotate("mode")
@pytest.mark.parametrize("mode", ["replicate", "fully_shard", "default"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_unmodified_model_matches_the_plain_step(ranks, name, mode):
    assert max(ranks(2).run(difference, name, mode)) <= zoo.ZOO[name].tolerance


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
