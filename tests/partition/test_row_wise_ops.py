"""Ops of linear attention, packing and Fourier mixing run on a rank's or a microbatch's rows."""

import warnings

import torch

import spmd
from tests.oracle import check, randn


def _step(model, opt, x, y):
    hidden = model[0](x)
    solved = torch.linalg.solve_triangular(
        hidden @ hidden.mT / 7, hidden, upper=False, unitriangular=True
    )
    mixed = torch.fft.fftn(solved, dim=(1, 2)).real
    place = torch.searchsorted(x[..., 0].sort().values, y[..., 0].contiguous())
    loss = (model[2](mixed) - y * place[..., None]).square().mean() / 100
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def test_solves_searches_and_transforms_need_no_other_rows(ranks):
    def batch(call, rank):
        return randn(10 * call + rank, 4, 5, 6), randn(10 * call + rank + 5, 4, 5, 3)

    def job():
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # as of an op that runs replicated
            for mode in (spmd.DTensorExpandMode(), spmd.PipelineParallel(microbatches=2)):
                check(_step, batch=batch, mode=mode, calls=2)

    ranks(2).run(job, deadline=60)
