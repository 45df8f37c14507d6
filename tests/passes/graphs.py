"""Partitioned graphs written by hand, and a check of an executable against the plain graph."""

import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from spmd import backends, ir
from spmd.backends import transport_for
from spmd.comm.transports.requests import Request
from spmd.ir import collectives
from spmd.ir.nodes import last_node
from spmd.passes.context import Context, Setting
from spmd.passes.manager import copy_module, optimise, preparing_passes
from spmd.runtime.buffers import BufferPool
from spmd.runtime.compiler import Options, build_executable

aten = torch.ops.aten


def _graph():
    return get_proxy_mode().tracer.graph


def enter(phase, module=""):
    """The ops traced from here on have this origin."""
    last_node(_graph()).meta["next_origin"] = ir.Origin(phase, module)


def _collective(op, purpose, *args):
    result = op(*args)
    last_node(_graph()).meta["purpose"] = purpose
    return result


def _group(group):
    return group or dist.group.WORLD


def all_reduce(value, purpose="activation", op="sum", group=None):
    name = _group(group).group_name
    return collectives.wait(_collective(collectives.all_reduce, purpose, value, op, name))


def broadcast(value):
    name = dist.group.WORLD.group_name
    return collectives.wait(_collective(collectives.broadcast, "buffer", value, 0, name))


def row_counts(rows, group=None):
    size = _group(group).size()
    most = -(-rows // size)
    return [max(0, min(most, rows - rank * most)) for rank in range(size)]


def own_rows(whole, group=None):
    counts, rank = row_counts(len(whole), group), _group(group).rank()
    return aten.slice.Tensor(whole, 0, sum(counts[:rank]), sum(counts[: rank + 1]))


def _by_rows(op, purpose, value, rows, group):
    group = _group(group)
    return _collective(
        op, purpose, value, 0, row_counts(rows, group), group.rank(), group.group_name
    )


def all_gather(shard, rows, purpose, group=None):
    return _by_rows(collectives.all_gather, purpose, shard, rows, group)


def reduce_scatter(whole, group=None):
    return _by_rows(collectives.reduce_scatter, "gradient", whole, len(whole), group)


def trace(fn, state, *rest):
    """The graph of `fn(state, *rest)`, whose first placeholders are the state."""

    def flat(*args):
        return list(fn(list(args[: len(state)]), *args[len(state) :]))

    gm = make_fx(flat, tracing_mode="fake")(*state, *rest)
    origin = ir.Origin("update")
    for index, node in enumerate(gm.graph.nodes):
        if node.op == "placeholder":
            role = ir.Role.PARAMETER if index < len(state) else ir.Role.BATCH
            node.meta["input"] = ir.Input(role, node.name)
        else:
            node.meta["origin"] = origin
        origin = node.meta.pop("next_origin", origin)
    return gm


def transport(kind=None, **settings):
    """For `Context.transport`: that kind, or else the group's own, with other sizes."""

    def make(group, device):
        made = kind(group) if kind else transport_for(group, device)
        vars(made).update(settings)
        return made

    return make


def executable(gm, backend="eager", pool=None, **options):
    """What the compiler's later stages make of a partitioned graph."""
    backend = backends.resolve(backend)
    context = Context(setting=Setting(fused=backends.fuses(backend)), **options)
    graphs = optimise([copy_module(gm)], preparing_passes(context.target), context)
    return build_executable(graphs, context, Options(backend, pool=pool or BufferPool()))


def check(gm, state, *rest, backend="eager", steps=3, **options):
    """Run the graph as it is and as an executable, and compare outputs and state."""
    expected = [tensor.clone() for tensor in state]
    exe = executable(gm, backend, **options)
    exe.bind(state)
    outputs = [(exe(*rest), gm(*expected, *rest)) for _ in range(steps)]
    for got, wanted in outputs:  # only now, so that an output which a later step overwrote shows
        torch.testing.assert_close(got, list(wanted), rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(list(state), expected, rtol=1e-9, atol=1e-11)
    return exe


def transports(exe):
    return {type(each.transport) for each in exe.buffers.bound if isinstance(each, Request)}


def calls(exe, name):
    return [n for n in exe.gm.graph.nodes if n.op == "call_module" and n.target.startswith(name)]


def ops(exe, op):
    return [node for node in exe.gm.graph.nodes if node.target is op]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


WIDTH, WORDS = 67, 101


def language_model(style, layers=4, group=None, replicas=None):
    """The graph, state and batch of a step: a tied embedding, clipping and SGD with momentum."""
    torch.manual_seed(0)
    shapes = [(WORDS, WIDTH), *[(WIDTH, WIDTH), (WIDTH,), (1,)] * layers]
    wholes = [randn(*shape) / 8 for shape in shapes]
    shards = [own_rows(whole, group).clone() for whole in wholes]
    parameters = shards if style == "fully_shard" else wholes
    momenta = [torch.zeros_like(each) for each in (wholes if style == "replicate" else shards)]
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(WORDS, (5 + dist.get_rank(),))
    tokens[0] = 0  # the padding row

    def step(state, tokens, rate):
        stored, momenta = state[: len(shapes)], state[len(shapes) :]
        enter("forward", "model.embed")
        weights = stored
        if style == "fully_shard":
            weights = [
                all_gather(p, s[0], "parameter", group) for p, s in zip(stored, shapes, strict=True)
            ]
        hidden, saved = aten.embedding(weights[0], tokens), []
        for index in range(layers):
            enter("forward", f"model.layers.{index}.mlp")
            weight, bias, gain = weights[1 + 3 * index : 4 + 3 * index]
            transposed = weight.t()
            saved.append((hidden, transposed, torch.addmm(bias, hidden, transposed).tanh(), gain))
            hidden = hidden + saved[-1][2] * gain
        enter("forward", "model.head")
        logits = hidden @ weights[0].t()
        loss = logits.square().sum() / 2
        enter("backward", "model.head")
        head, back, grads = (logits.t() @ hidden), logits @ weights[0], []
        for index in reversed(range(layers)):
            enter("backward", f"model.layers.{index}.mlp")
            before, transposed, active, gain = saved[index]
            inner = back * gain * (1 - active * active)
            grads = [
                (before.t() @ inner).t(),
                inner.sum(0),
                (back * active).sum().reshape(1),
                *grads,
            ]
            back = back + inner @ transposed.t()
        enter("backward", "model.embed")
        grads = [head + aten.embedding_dense_backward(back, tokens, WORDS, 0, False), *grads]

        enter("update")
        if style == "replicate":
            grads = [all_reduce(grad, "gradient", group=group) for grad in grads]
        else:
            grads = [reduce_scatter(grad, group) for grad in grads]
        if replicas is not None:
            grads = [all_reduce(grad, "gradient", group=replicas) for grad in grads]
        grads = [grad * (1 / dist.get_world_size()) for grad in grads]
        norms = [torch.linalg.vector_norm(grad) for grad in grads]
        norms = torch.stack(norms)
        if style != "replicate":
            norms = all_reduce(norms**2, group=group) ** 0.5
        total = torch.linalg.vector_norm(norms)
        factor = (1 / (total + 1e-6)).clamp(max=1)
        fresh = [m * 0.9 + grad * factor for m, grad in zip(momenta, grads, strict=True)]
        rows = [own_rows(p, group) for p in stored] if style == "shard_update" else stored
        updated = [p - rate * m for p, m in zip(rows, fresh, strict=True)]
        if style == "shard_update":
            updated = [
                all_gather(p, s[0], "update", group) for p, s in zip(updated, shapes, strict=True)
            ]
        for old, new in zip(state, updated + fresh, strict=True):
            old.copy_(new)
        return [loss, total, grads[1]]

    state, rest = parameters + momenta, (tokens, torch.tensor(0.1, dtype=torch.float64))
    return trace(step, state, *rest), state, rest
