import copy

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import spmd
from spmd.fx.functional import decompose_and_functionalize
from tests import zoo

aten = torch.ops.aten


class Module(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.body = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def traced(module, *args, options=(), **kwargs):
    """The graph, once it is seen to do what the module does, to its inputs and state too."""
    ours, theirs = (copy.deepcopy((module, args, kwargs)) for _ in range(2))
    graph = decompose_and_functionalize(ours[0], **dict(options))(*ours[1], **ours[2])
    torch.testing.assert_close(ours[0].state_dict(), module.state_dict(), rtol=0, atol=0)
    graph.lint()
    actual, expected = (
        fx.GraphModule(ours[0], graph)(*ours[1], **ours[2]),
        theirs[0](*theirs[1], **theirs[2]),
    )
    assert type(actual) is type(expected) or isinstance(actual, dict)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        (ours[0].state_dict(), *ours[1:]), (theirs[0].state_dict(), *theirs[1:])
    )
    assert all("traced_from" in node.meta for node in graph.nodes)
    return graph


def ops(graph):
    return [node.target for node in graph.nodes if hasattr(node.target, "_schema")]


def modules(graph):
    return [node.target for node in graph.nodes if node.op == "call_module"]


def writes_through_views(self, x):
    y = self.layers(x)
    y[:, :2].mul_(3)
    y.view(-1)[1::2] += self.scale
    y.t()[0] = torch.tensor([1.0, 2.0, 3.0])
    return F.silu(y, inplace=True), {"sum": y.sum()}


def writing():
    layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    return Module(writes_through_views, layers=layers, scale=nn.Parameter(torch.tensor(2.0)))


def test_writes_are_gone_and_the_ops_are_core_aten():
    graph = traced(writing(), torch.randn(3, 4))
    assert modules(graph) == ["layers.0", "layers.1", "layers.2"]
    assert [op for op in ops(graph) if op._schema.is_mutable or torch.Tag.core not in op.tags] == []


def test_each_node_says_where_it_came_from():
    graph = traced(Module(lambda self, x: self.inner(x), inner=writing()), torch.randn(3, 4))
    origin = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)[0].meta[
        "traced_from"
    ]
    assert origin.module == "inner" and '{"sum": y.sum()}' in origin.source
    leaves = [node.meta["traced_from"].module for node in graph.nodes if node.op == "call_module"]
    assert leaves == modules(graph)


def test_a_graph_module_is_traced_too():
    def forward(self, x):
        return self.linear(x).relu_().add_(1)

    class Plain(Module):
        def forward(self, x):
            return forward(self, x)

    graph = traced(fx.symbolic_trace(Plain(None, linear=nn.Linear(4, 4))), torch.randn(3, 4))
    assert (modules(graph), ops(graph)) == (["linear"], [aten.relu.default, aten.add.Tensor])


def halved(x):
    return x / 2


def attends(self, q, labels):
    mixed = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    return F.cross_entropy(halved(F.gelu(mixed)).flatten(0, 2), labels, label_smoothing=0.1)


@pytest.mark.parametrize("targets", [None, [F.gelu, halved], []])
def test_leaf_functions_stay_whole(targets):
    inputs = torch.randn(1, 2, 3, 4), torch.randint(4, (6,))
    graph = traced(Module(attends), *inputs, options={"leaf_function_targets": targets})
    known = [F.scaled_dot_product_attention, F.gelu, halved, F.cross_entropy]
    expected = known[::3] if targets is None else targets
    assert [node.target for node in graph.nodes if node.target in known] == expected


def test_the_table_says_what_is_decomposed():
    module, x = Module(lambda self, x: F.silu(x)), torch.randn(3)
    assert ops(traced(module, x, options={"decomposition_table": {}})) == [aten.silu.default]
    assert aten.silu.default not in ops(traced(module, x))


def test_changes_to_inputs_and_buffers_are_written_back_last():
    def counts(self, x):
        self.seen += 1
        return self.norm(x.mul_(self.seen + 1))

    module = Module(counts, seen=nn.Buffer(torch.zeros(())), norm=nn.BatchNorm1d(4))
    graph = traced(module, torch.randn(3, 4))
    assert [op._schema.is_mutable for op in ops(graph)] == [False] * 3 + [True] * 2


def test_a_buffer_that_is_replaced_is_refused():
    def counts(self, x):
        self.seen = self.seen + 1
        return x * self.seen

    with pytest.raises(spmd.TraceError, match="another tensor in the place of seen"):
        traced(Module(counts, seen=nn.Buffer(torch.ones(()))), torch.randn(3))


@pytest.mark.parametrize("weight_of", [lambda layer: layer.weight, lambda layer: layer.weight.data])
def test_a_leaf_sees_a_write_to_its_weight(weight_of):
    def forward(self, x):
        with torch.no_grad():
            weight_of(self.linear).clamp_(-0.01, 0.01)
        return self.linear(x)

    traced(Module(forward, linear=nn.Linear(4, 4)), torch.randn(3, 4))


def test_autocast_inside_the_module_reaches_its_leaves():
    def forward(self, x):
        with torch.autocast("cpu"):
            return self.linear(x)

    traced(Module(forward, linear=nn.Linear(4, 4)), torch.randn(3, 4))


def test_leaves_that_write_or_make_views_change_nothing():
    def forward(self, x):
        y = x * 2
        before = y + 1
        self.relu(y[0])
        self.flatten(y).add_(1)
        return before, y, self.flatten(y * 2), self.lstm(y)[1][0]

    leaves = {"relu": nn.ReLU(inplace=True), "flatten": nn.Flatten(), "lstm": nn.LSTM(4, 2)}
    graph = traced(Module(forward, **leaves), torch.randn(2, 3, 4))
    assert modules(graph) == ["relu", "flatten", "lstm"]  # the view that is written is opened


def test_nested_arguments_constants_and_tied_weights():
    constant = torch.randn(4)

    def forward(self, batch, ids):
        y = self.identity(batch["rows"][0] + constant)
        return self.attention(y, y, y)[0] + self.head(constant)[:4] + self.embed(ids), constant, 3

    leaves = {"identity": nn.Identity(), "attention": nn.MultiheadAttention(4, 2)}
    module = Module(forward, **leaves, head=nn.Linear(4, 5), embed=nn.Embedding(5, 4))
    module.head.weight = module.embed.weight
    graph = traced(module, {"rows": [torch.randn(3, 4)]}, ids=torch.tensor([1, 2, 3]))
    assert modules(graph) == ["identity", "attention", "head", "embed"]


def test_a_write_to_the_data_of_a_leafs_view_reaches_its_base():
    def forward(self, x):
        y = x * 2
        self.flatten(y).data.add_(1)
        return y

    traced(Module(forward, flatten=nn.Flatten()), torch.randn(2, 3, 4))


def test_gradients_stop_where_the_module_stops_them():
    def forward(self, x):
        with torch.no_grad():
            fixed = self.linear(x) * self.linear.bias
        return (self.linear(x) * fixed * self.linear.bias.detach()).sum()

    module, x = Module(forward, linear=nn.Linear(4, 4)), torch.randn(3, 4)
    runs = module, fx.GraphModule(module, decompose_and_functionalize(module)(x))
    torch.testing.assert_close(*(torch.autograd.grad(run(x), module.parameters()) for run in runs))


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_an_unmodified_model_equals_its_graph(name):
    model = zoo.build(name)
    model.config.use_cache = False
    graph = traced(model, **zoo.batch(name, 0))
    assert "lm_head" in modules(graph) and not any(op._schema.is_mutable for op in ops(graph))


def test_what_cannot_be_traced_is_refused():
    with pytest.raises(TypeError, match="`module` must be"):
        decompose_and_functionalize(halved)
    with pytest.raises(TypeError, match="`leaf_function_targets` must be a list"):
        decompose_and_functionalize(nn.Tanh(), leaf_function_targets=halved)
    module = Module(lambda self, x: x if self.linear(x).sum() > 0 else -x, linear=nn.Linear(2, 2))
    weight = module.linear.weight
    with pytest.raises(spmd.TraceError, match="branches on a tensor's value"):
        decompose_and_functionalize(module)(torch.ones(2))
    assert module.linear.weight is weight and module(torch.ones(2)).shape == (2,)
