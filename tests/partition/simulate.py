"""Partitions a graph for every rank of a mesh and runs the ranks in step, in one process."""

import itertools
import math

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from spmd import ir
from spmd._torch.dtensor import StridedShard
from spmd.ir import collectives
from spmd.partition import Axis, Policy, Strategy, partition

aten = torch.ops.aten
FAKE = FakeTensorMode(shape_env=ShapeEnv())


def coordinates(sizes):
    return list(itertools.product(*map(range, sizes)))


def staying(batches, style="replicate", **dims):
    """A strategy under which the named parameters stay sharded along those dimensions."""
    return Strategy(batches, style, policies={name: Policy("stay", d) for name, d in dims.items()})


def partition_all(gm, sizes, strategies):
    def axes(coordinate):
        rows = zip(sizes, coordinate, strategies, strict=True)
        return [Axis(size, rank, str(i), strategy) for i, (size, rank, strategy) in enumerate(rows)]

    return [partition(gm, axes(coordinate)) for coordinate in coordinates(sizes)]


def _annotate(gm, sources, phase):
    """`sources` has the metadata of each placeholder."""
    for node, meta in zip(gm.graph.find_nodes(op="placeholder"), sources, strict=True):
        node.meta.update({"input": ir.Input(ir.Role.ARGUMENT, node.name), **meta})
    for node in gm.graph.nodes:
        node.meta["origin"] = ir.Origin(phase)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    output = gm.graph.output_node()
    output.meta["results"] = [ir.Result(ir.Role.ARGUMENT, "out") for _ in output.args[0]]
    return gm


def trace(fn, args, sources, phase="forward"):
    """The graph of `fn`, which returns a list of tensors."""
    gm = make_fx(torch.func.functionalize(fn), tracing_mode="fake")(*args)
    gm.graph.eliminate_dead_code()
    return _annotate(gm, sources, phase)


def single_op(op, args, kwargs, result, phase="backward"):
    """The graph of one call, and the tensors that it takes."""
    graph, tensors = fx.Graph(), []

    def fake(value):
        if not isinstance(value, torch.Tensor):
            return value
        with FAKE:
            return torch.empty(value.shape, dtype=value.dtype)

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        node = graph.placeholder(f"x{len(tensors)}")
        node.meta["val"] = fake(value)
        return node

    node = graph.call_function(op, *fx.node.map_aggregate((args, kwargs), lift))
    outputs = [node]
    if isinstance(result, torch.Tensor):
        node.meta["val"] = fake(result)
    else:
        node.meta["val"] = tuple(map(fake, result))
        outputs = [fx.Proxy(node)[i].node for i, each in enumerate(result) if each is not None]
        for item in outputs:
            item.meta["val"] = node.meta["val"][item.args[1]]
    graph.output(outputs)
    return _annotate(fx.GraphModule({}, graph), [{}] * len(tensors), phase), node, tensors


def piece(tensor, placements, sizes, coordinate):
    """A rank's part of a whole tensor. Partial sums are split at random, the same way each time."""
    for placement, size, rank in zip(placements or (), sizes, coordinate, strict=False):
        if isinstance(placement, StridedShard):
            runs = tensor.chunk(placement.split_factor, placement.dim)
            tensor = torch.cat(
                [run.chunk(size, placement.dim)[rank] for run in runs], placement.dim
            )
        elif placement.is_shard():
            length = math.ceil(tensor.shape[placement.dim] / size)
            tensor = aten.slice(tensor, placement.dim, rank * length, (rank + 1) * length)
        elif placement.is_partial():
            noise = torch.randn(size, *tensor.shape, generator=torch.Generator().manual_seed(0))
            noise = noise.to(tensor.dtype)
            tensor = tensor / size + (noise - noise.mean(0))[rank]
    return tensor.clone()


def _steps(gm, args, kernels):
    """Runs the graph, yielding at each collective."""
    values, args = {}, iter(args)
    for node in gm.graph.nodes:
        if node.op == "placeholder":
            value = next(args)
        elif node.op == "get_attr":
            value = getattr(gm, node.target)
        else:
            a, k = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return list(a[0])
            if node.target is collectives.wait:
                value = a[0]
            elif node.target in collectives.COLLECTIVES:
                value = yield node.target, a
            else:
                value = kernels.get(node.target, node.target)(*a, **k)
        expected = node.meta["val"]
        if isinstance(value, torch.Tensor) and all(type(n) is int for n in expected.shape):
            assert (value.shape, value.dtype) == (expected.shape, expected.dtype), (
                node.format_node()
            )
        values[node] = value


def _collective(op, calls):
    """The result for each member of a group."""
    tensors = [args[0] for args in calls]
    if op is collectives.broadcast:
        return [tensors[0].clone() for _ in calls]
    if op is collectives.all_reduce:
        return [torch.stack(tensors).sum(0, dtype=tensors[0].dtype) for _ in calls]
    dim, sizes = calls[0][1:3]
    assert [tuple(args[1:4]) for args in calls] == [(dim, sizes, r) for r in range(len(calls))]
    if op is collectives.all_gather:
        assert [tensor.shape[dim] for tensor in tensors] == list(sizes)
        return [torch.cat(tensors, dim) for _ in calls]
    return [each.clone() for each in torch.stack(tensors).sum(0).split(list(sizes), dim)]


def run_all(parts, sizes, inputs, kernels=None):
    """Each rank's outputs, given each rank's inputs."""
    ranks = coordinates(sizes)
    running = [_steps(p.gm, args, kernels or {}) for p, args in zip(parts, inputs, strict=True)]
    replies = [None] * len(ranks)
    while True:
        requests, results = [], []
        for steps, reply in zip(running, replies, strict=True):
            try:
                requests.append(steps.send(reply))
            except StopIteration as stop:
                results.append(stop.value)
        if not requests:
            return results
        assert not results, "some ranks have collectives that the others lack"
        ((op, axis),) = {(op, int(args[-1])) for op, args in requests}
        groups = {}
        for i, rank in enumerate(ranks):
            groups.setdefault((*rank[:axis], *rank[axis + 1 :]), []).append(i)
        for members in groups.values():
            for i, reply in zip(
                members, _collective(op, [requests[i][1] for i in members]), strict=True
            ):
                replies[i] = reply


def collectives_of(gm):
    """The kind and purpose of each collective."""
    nodes = [
        n for n in gm.graph.nodes if n.target in {*collectives.COLLECTIVES} - {collectives.wait}
    ]
    return [(node.target.overloadpacket.__name__, node.meta["purpose"]) for node in nodes]
