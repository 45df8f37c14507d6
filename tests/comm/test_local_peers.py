"""Ranks of one machine, which use shared memory and pipes in place of gloo."""

import contextlib
import gc
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spmd
from spmd.comm import channel, lost_ranks_explained, shared_memory
from spmd.comm.local_peers import STAGING_BYTES
from spmd.comm.shm_collectives import Window
from tests import oracle
from tests.machines import apart, on_machines
from tests.passes.graphs import transports
from tests.passes.test_optional import build


def routes(step):
    return {each.shares_memory for each in transports(step._spmd_step.latest[0].executable)}


def shared_files():
    gc.collect()
    names = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            names.append(os.readlink(link))
    names += Path("/proc/self/maps").read_text().splitlines()
    return sum("memfd:spmd " in name for name in names)


@contextlib.contextmanager
def forked_child():
    """Such as a data loader's worker."""
    running, started = os.pipe()
    if not (child := os.fork()):
        os.write(started, b"!")
        time.sleep(60)
        os._exit(0)
    try:
        os.read(running, 1)
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(running)
        os.close(started)


@pytest.fixture
def doomed(ranks):
    """Two ranks for a job that ends their communication."""
    yield ranks(2)
    ranks(2).close()


@contextlib.contextmanager
def own_channel():
    """One whose ranks are all local peers, and which a test may break."""
    with apart(-1) as control:
        yield control


@pytest.mark.rotate("style", keep=2)
@pytest.mark.parametrize("style", ["replicate", "shard_update", "fully_shard", "tensor"])
@pytest.mark.parametrize("machines, is_near", [((0, 0, 1, 1), True), ((0, 0, 0, 1), False)])
def test_ranks_of_several_machines_train_alike(ranks, style, machines, is_near):
    def job():
        with on_machines(machines) as control:
            near = control.local_peers
            assert near.include([0, 1]) and not near.include([0, 3]) and not near.serve([0, 2])
            assert near.serve([0, 1]) == near.serve([2, 3]) == is_near
            is_tensor = style == "tensor"
            inner = spmd.TensorParallel(size=2) if is_tensor else spmd.DataParallel(style, size=2)
            mode = spmd.Hybrid(spmd.DataParallel("shard_update"), inner)
            # Wide enough for several gathers and buckets.
            oracle.check(build=lambda: build(width=128, depth=3), mode=mode, calls=3)

    ranks(4).run(job)


def test_a_rank_that_cannot_reach_the_others_makes_all_use_gloo(ranks):
    def job():
        denied = mock.patch("spmd.comm.local_peers.MappedFile", side_effect=PermissionError)
        with denied if dist.get_rank() == 1 else contextlib.nullcontext(), own_channel():
            step = spmd.compile(parallel_mode=spmd.DataParallel("shard_update"), backend="eager")(
                oracle.train
            )
            step(*oracle.with_sgd(), *oracle.regression(0, dist.get_rank()))
            assert routes(step) == {False}

    ranks(2).run(job)


def test_a_step_shares_memory_and_leaves_none_behind(ranks):
    def job():
        before = shared_files()
        mode = spmd.DataParallel("fully_shard")
        step = spmd.compile(parallel_mode=mode, backend="eager")(oracle.train)
        objects = oracle.with_sgd()
        for call in range(2):
            step(*objects, *oracle.regression(call, dist.get_rank()))
        assert routes(step) == {True} and shared_files() > before
        del step, objects
        assert shared_files() <= before

    ranks(2).run(job)


def test_a_rank_that_moves_its_buffers_alone_is_followed(ranks):
    def job():
        pools = []
        pool = spmd.runtime.step.BufferPool

        def move(call, *objects):
            if call % 2 == dist.get_rank():
                with pools[0].released():
                    pass

        with mock.patch("spmd.runtime.step.BufferPool", lambda: pools.append(pool()) or pools[-1]):
            for style in ["replicate", "shard_update", "fully_shard"]:
                pools.clear()
                oracle.check(mode=spmd.DataParallel(style), between=move)

    ranks(2).run(job)


def test_the_board_sums_and_broadcasts_in_pieces_over_groups_in_turn(ranks):
    def job():
        channel().exchange("connecting", [])
        staging, rank = channel().staging, dist.get_rank()
        groups = [range(4), [rank % 2, rank % 2 + 2], [rank - rank % 2, rank - rank % 2 + 1]]
        for turn, length in enumerate([0, 1, 7, STAGING_BYTES // 16, STAGING_BYTES // 3] * 3):
            group = groups[turn % 3]
            terms = [oracle.randn(10 * turn + each, 2, length).t() for each in group]
            own = terms[group.index(rank)]
            time.sleep(0.002 * (turn % 4 == rank))
            assert torch.equal(staging.sum(own, group), sum(terms[1:], terms[0]))
            assert torch.equal(staging.broadcast(own, 1, group), terms[1])

    ranks(4).run(job)


def test_a_window_left_open_by_a_failed_step_is_not_taken_for_the_next(ranks):
    def job():
        with own_channel() as control:
            rank, seen = dist.get_rank(), []
            window, memory = Window([1 - rank]), shared_memory.allocate(8).fill_(1)
            for _ in range(1 + rank):  # one got further than the other
                window.open(control.local_peers, memory, 0)
            control.exchange("the next step", [])
            time.sleep(0.1 * rank)
            window.open(control.local_peers, memory.fill_(2), 0)
            window.read(lambda theirs: seen.extend(theirs[0].tolist()))
            window.leave()
            window.close()
            assert seen == [2] * 8

    ranks(2).run(job)


def test_ranks_in_different_collectives_raise(doomed):
    def job():
        refused = pytest.raises(spmd.RankError, match="another collective")
        with own_channel() as control, refused, lost_ranks_explained():
            control.staging.sum(torch.ones(1 + dist.get_rank()), [0, 1])

    doomed.run(job)


def test_a_rank_that_fails_and_calls_again_ends_the_wait_for_it(doomed):
    def job():
        with own_channel() as control:
            if dist.get_rank() == 0:
                with pytest.raises(spmd.RankError, match="rank 0 has left this step unfinished"):
                    control.exchange("the next step", [])
                return
            refused = pytest.raises(spmd.RankError, match="rank 0 has left this step unfinished")
            with refused, lost_ranks_explained():
                control.staging.sum(torch.ones(1), [0, 1])

    doomed.run(job, deadline=60)


def test_one_rank_may_finish_a_deferred_update_before_its_forward_pass(ranks):
    def step(model, opt, x, y, flag):
        return oracle.train(model, opt, x, y)

    def backwards():  # the parameters are declared in the reverse of their order of use
        model = build(width=128, depth=3)[0]
        model._modules = dict(reversed(model._modules.items()))
        return oracle.with_sgd(model, lr=0.01, momentum=0)

    def losses(passes):
        mode, objects, rank = spmd.DataParallel("shard_update"), backwards(), dist.get_rank()
        run = spmd.compile(parallel_mode=mode, backend="eager", passes=passes)(step)
        return [
            run(*objects, *oracle.regression(i, rank), flag, last_train_step=i == 4)
            for i, flag in enumerate([False, True, bool(rank), True, False])
        ]

    ranks(2).run(lambda: oracle.assert_same(losses(["defer_updates"]), losses([])), deadline=60)


def test_a_rank_that_comes_after_another_gave_up_raises_too(ranks):
    def job():
        with own_channel() as control, forked_child():
            if dist.get_rank() == 0:
                with pytest.raises(spmd.RankError, match="rank 1 did not come"):
                    control.exchange("step", [], timeout=0.1)
            dist.barrier()
            with pytest.raises(spmd.RankError, match=r"rank 0 left the job|lost touch earlier"):
                control.exchange("step", [])

    ranks(2).run(job, deadline=60)


def test_more_notes_than_a_pipe_holds_all_arrive(ranks):
    def job():
        with own_channel() as control:
            near, peer = control.local_peers, 1 - dist.get_rank()
            notes = [bytes([turn % 251]) * (turn * 7 % 3000) for turn in range(1000)]
            for turn, note in enumerate(notes):
                near.post(peer, 9, turn, note)
            assert [near.collect(peer, 9, turn) for turn in range(1000)] == notes

    ranks(2).run(job, deadline=60)
