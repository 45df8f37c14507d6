from unittest import mock

import pytest
import torch
import torch.distributed as dist

from spmd import SpmdError
from spmd.comm import channel
from spmd.comm.transports import GlooTransport, ShmTransport, Transport
from spmd.ir import collectives
from spmd.passes import manager
from spmd.passes.context import Context
from spmd.runtime.buffers import BufferPool
from tests.passes import graphs
from tests.passes.graphs import (
    all_reduce,
    calls,
    check,
    executable,
    language_model,
    ops,
    randn,
    trace,
    transport,
    transports,
)

STYLES = ["replicate", "shard_update", "fully_shard"]
SMALL = {"bucket_bytes": 30_000, "gather_bytes": 30_000}
ROUTES = {  # small pieces, so that the scratch is reused
    "memory": transport(piece_bytes=1024),
    "sends": transport(GlooTransport, piece_bytes=1024, message_bytes=2_000),
    "collectives": transport(Transport),
}


def run(style, route="memory", layers=4, **options):
    gm, state, rest = language_model(style, layers)
    channel().exchange("finding neighbours", [])
    exe = check(gm, state, *rest, transport=ROUTES[route], **options)
    kinds = {"memory": ShmTransport, "sends": GlooTransport, "collectives": Transport}
    assert transports(exe) <= {kinds[route]}
    return exe


@pytest.mark.rotate("style", keep=2)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "size, route", [(2, "memory"), (4, "memory"), (2, "sends"), (4, "sends"), (4, "collectives")]
)
def test_results_are_unchanged_and_ranks_with_different_batches_agree(ranks, style, size, route):
    assert len(set(ranks(size).run(lambda: run(style, route, **SMALL).signature))) == 1


@pytest.mark.parametrize("style", STYLES)
def test_each_pass_can_be_left_out(ranks, style):
    needed = {"plan_memory", "bind_collectives", "restore_meta", "place_commit"}

    def job():
        for owner, name, passes in (
            (graphs, "preparing_passes", manager.preparing_passes(Context().target)),
            (manager, "lowering_passes", manager.lowering_passes()),
        ):
            for skipped in passes:
                if skipped.__name__ in needed or "compute" in skipped.__module__:
                    continue
                rest = [each for each in passes if each is not skipped]
                with mock.patch.object(owner, name, lambda *_, rest=rest: rest):
                    run(style, layers=1, steps=2, **SMALL)

    ranks(2).run(job)


@pytest.mark.parametrize("style", STYLES)
def test_two_mesh_dimensions_reduce_in_one_chain(ranks, style):
    def job():
        inner, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        outer, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        gm, state, rest = language_model(style, 2, inner, outer)
        exe = check(gm, state, *rest, **SMALL)
        assert len(ops(exe, collectives.direct_sum)) == (style != "replicate")  # the norm's
        return exe.signature

    assert len(set(ranks(4).run(job))) == 1


def check_overlap():
    exe = run("replicate", **SMALL)
    products = ops(exe, torch.ops.aten.mm.default)
    assert sum(start < products[-1] for start in calls(exe, "bucket_start")) >= 3
    assert len(products) == 2 + 4  # the head both ways, and each layer's input gradient
    assert not ops(exe, torch.ops.aten.embedding_dense_backward.default)
    assert not ops(exe, collectives.all_reduce) and not ops(exe, collectives.direct_sum)


def test_reductions_start_during_backward_and_weight_gradients_are_not_copied(ranks):
    ranks(2).run(check_overlap)


def test_sharded_clipping_takes_one_collective(ranks):
    def job():
        exe = run("shard_update", **SMALL)
        assert len(ops(exe, collectives.direct_sum)) == len(calls(exe, "norm")) == 1
        assert not ops(exe, collectives.all_gather) and not calls(exe, "coalesced")

    ranks(2).run(job)


def test_a_fully_sharded_model_needs_no_more_buffer_when_it_is_deeper(ranks):
    def arena(layers):
        pool = BufferPool()
        gm, _, _ = language_model("fully_shard", layers)
        executable(gm, pool=pool, **SMALL)
        return pool.nbytes

    for shallow, deep in ranks(2).run(lambda: (arena(5), arena(10))):
        assert 0 < deep <= shallow


def test_results_are_unchanged_under_inductor(ranks):
    ranks(2).run(lambda: run("shard_update", layers=1, backend="inductor") and None)


def test_the_signature_tells_collectives_apart(ranks):
    def signature(length, op):
        gm = trace(lambda _, x: [all_reduce(x, "gradient", op)], [], randn(length))
        return executable(gm).signature

    cases = [(3, "sum"), (4, "sum"), (3, "max"), (4, "max")]
    first, second = ranks(2).run(lambda: [signature(*case) for case in cases])
    assert first == second and len(set(first)) == len(cases)


def test_a_pass_that_breaks_the_graph_is_named():
    def use_before_definition(gm, context):
        *_, first, second, _ = gm.graph.nodes
        first.prepend(second)

    gm = trace(lambda _, x: [x.sin().cos()], [], randn(3))
    with pytest.raises(SpmdError, match="use_before_definition"):
        manager.run_passes(gm, [use_before_definition], Context())
