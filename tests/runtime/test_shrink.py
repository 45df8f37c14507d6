import gc
import weakref

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from spmd.ir import copy_graph
from spmd.runtime.shrink import shrink

aten = torch.ops.aten


def test_a_shrunk_graph_lets_go_of_erased_nodes_and_can_still_be_edited():
    def step(x):
        x.exp()
        return x.sin().sin().t()

    x = torch.randn(2, 3)
    gm = make_fx(step, tracing_mode="fake")(x)
    gm.graph = copy_graph(gm.graph)  # of the kind that a step has
    erased = weakref.ref(gm.graph.find_nodes(op="call_function", target=aten.exp.default)[0])
    gm.graph.eliminate_dead_code()
    layouts = [(n.meta["val"].shape, n.meta["val"].stride()) for n in list(gm.graph.nodes)[:-1]]
    shrink([gm.graph])
    gc.collect()
    assert erased() is None
    *nodes, output = gm.graph.nodes
    assert [(n.meta["val"].shape, n.meta["val"].stride()) for n in nodes] == layouts
    assert len({id(node.meta["val"]) for node in nodes}) == 2

    with gm.graph.inserting_before(output):
        output.args = (gm.graph.call_function(aten.sin.default, (nodes[-1],)),)
    gm.graph.lint()
    gm.recompile()
    torch.testing.assert_close(gm(x), step(x).sin())
