"""Vision-language models, with text alone on one rank, in the mode that joins the batches."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

import spmd
from tests.oracle import assert_same, snapshot, with_sgd
from tests.runtime.test_unused import llava, train


def _with_every_tensor(batches):
    empty = {name: value[:0] for name, value in max(batches, key=len).items()}
    return [empty | batch for batch in batches]


def test_a_rank_may_have_no_rows_of_pictures(ranks):
    def job():
        warnings.simplefilter("ignore")
        model, batch = llava()
        ours, theirs = (with_sgd(copy.deepcopy(model.double()), momentum=0) for _ in range(2))
        compiled, rank = spmd.compile(backend="eager")(train), dist.get_rank()
        with pytest.raises(spmd.PartitionError, match="with no rows"):
            compiled(*ours, batch(0, rank), True)
        for call in (0, 2):
            batches = _with_every_tensor([batch(call, 0), batch(call, 1)])
            whole = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
            expected = train(*theirs, whole, True)
            actual = compiled(*ours, batches[rank], True)
            assert_same(snapshot([actual, ours]), snapshot([expected, theirs]), 1e-6)

    ranks(2).run(job, deadline=60)
