"""The step's own collectives, and marked code, on a GPU."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn

import spmd
from tests import oracle
from tests.cuda import harness


def test_collectives_need_no_wait_and_marked_code_runs(gpus):
    def contrastive(model, opt, x, y):
        out = model(x)
        (out @ torch.cat(dist_nn.all_gather(out)).T).logsumexp(1).mean().backward()
        dist.broadcast(y := y.clone(), 0)
        opt.step()
        opt.zero_grad()

    def job():
        @torch.compiler.disable
        def noisy(layer, x):
            return torch.dropout(layer(x), 0.5, True), x.cpu().numpy().size

        def marked(model, opt, x, y):
            out, count = noisy(model[0], x)
            (model[1:](out).sum() / count).backward()
            opt.step()
            opt.zero_grad()

        syncs, batch = [], harness.to_gpu(oracle.regression(0, dist.get_rank()))
        for step in (contrastive, marked):
            model, opt = oracle.with_sgd(oracle.mlp().cuda(), momentum=0)
            run = spmd.compile(parallel_mode=spmd.DataParallel(), backend="eager")(step)
            run(model, opt, *batch)
            with harness.counting() as counts:
                run(model, opt, *batch)
            syncs.append(counts.syncs)
        return syncs[0] == 0 < syncs[1]

    assert gpus(2).run(job, deadline=60) == [True, True]
