import torch
from torch.fx.experimental.proxy_tensor import make_fx

from spmd.backends.segments import split


def test_a_chain_of_views_is_right_for_every_layout_that_it_meets():
    def step(x):
        left, right = x.transpose(0, 1).split(2)
        return [left[1:].t().sin(), right.t().reshape(2, 6, 1).squeeze(2).cos(), x.view(-1)[3:]]

    gm = make_fx(step, tracing_mode="fake")(torch.ones(6, 4))
    for node in gm.graph.nodes:
        if node.target in (torch.ops.aten.sin.default, torch.ops.aten.cos.default):
            node.meta["eager"] = True
        elif node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default
    gm.recompile()
    outer, _ = split(gm)
    wide = torch.randn(9, 8)
    for x in [torch.randn(6, 4), torch.randn(4, 6).t(), wide[1:7, :4], wide[3:, 2:6]] * 2:
        torch.testing.assert_close(outer(x), gm(x), rtol=0, atol=0)
