"""The user's Triton kernels. Their values come from Triton's interpreter, on the CPU."""

import pytest
import torch

import spmd
from spmd._torch import triton as analysis
from spmd.ir import calls
from tests import oracle
from tests.cuda.harness import check, counting


def growing(call, rank):
    return oracle.regression(call, rank, rows=3 + call)


@pytest.mark.filterwarnings("ignore:spmd cannot run")
def test_kernels_give_the_plain_results_in_each_mode(gpus):
    def job():
        from tests.cuda import kernels

        def build():
            return oracle.with_sgd(kernels.Model())

        with kernels.interpreted(), pytest.MonkeyPatch.context() as patch:
            for name in ("replicate", "default"):
                backend, mode = oracle.Counting(), oracle.MODES[name]()
                oracle.check(build=build, batch=growing, mode=mode, calls=4, backend=backend)
                assert backend.count < 3  # a new size or factor needs no program of its own
            # As for a kernel that torch cannot analyse.
            patch.setattr(analysis, "written_parameters", lambda _, given: given.keys() - {""})
            oracle.check(build=build, mode=oracle.MODES["fully_shard"](), calls=2)

    gpus(2).run(job, deadline=90)


def test_trls_kernels_run_with_no_copy_of_what_they_overwrite():
    trl = pytest.importorskip("trl.kernels")
    spent = []

    def backend(gm, example_inputs):
        for node in gm.graph.find_nodes(op="call_function", target=calls.call):
            spent.append(node.args[3] == list(calls.body_of(node).written))
        return gm.forward

    def step(model, opt, x, labels):
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model[0](x)
            given = hidden, model[1].weight, None, labels, 1.0, 64
            loss = trl.ChunkedLogProbFunction.apply(*given)[0].mean()
        loss.backward()
        opt.step()
        opt.zero_grad()

    def build():
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 64, bias=False))
        return oracle.with_sgd(model.cuda(), momentum=0)

    def batch(call, rank):
        return oracle.randn(call, 4, 6).float(), torch.arange(4) + call

    check(step, build, batch, backend=backend, tol=1e-2)
    assert spent == [True, True]


def test_under_inductor_a_launch_costs_no_sync():
    from tests.cuda import kernels

    @spmd.compile
    def step(w, x):
        loss = kernels.Scale.apply(x, w, 2.0).sum()
        loss.backward()
        return loss

    w, x = torch.nn.Parameter(torch.ones(4, device="cuda")), torch.ones(3, 4, device="cuda")
    step(w, x)
    w.grad = None
    with counting() as counts:
        step(w, x)
    assert counts.syncs == 0 and counts.launches >= 2


def test_what_a_launch_cannot_take_is_refused():
    import triton

    from tests.cuda import kernels

    def step(x):
        wrapped = triton.reinterpret(x, triton.language.int32)
        kernels.scale_rows[(1,)](wrapped, 1, 1, x, x, 1, 4, 1, BLOCK=4)

    with pytest.raises(spmd.TraceError, match=r"(?s)TensorWrapper.*scale_rows\[.*Pass the tensor"):
        spmd.compile(backend="eager")(step)(torch.ones(4, device="cuda"))
