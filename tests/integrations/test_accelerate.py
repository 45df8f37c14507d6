"""A decorated step of an Accelerate loop equals the same loop under Accelerate's own DDP."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import spmd
from tests.oracle import assert_same, mlp, randn, regression, snapshot, train, with_sgd

EAGER = spmd.compile(backend="eager")
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
}


@contextlib.contextmanager
def accelerating(**options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def reset():  # other tests share the process
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    names = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (names | {"OMP_NUM_THREADS": "1", "MASTER_PORT": "0"}).items():
            patch.setenv(name, value)
        try:
            yield Accelerator(cpu=True, **options)
        finally:
            reset()


def loop(decorate, optimizer, epochs, folder=None, precision="no"):
    """Each epoch has five batches on a rank, so it ends with a short group."""
    dtype = torch.float64 if precision == "no" else torch.float32
    with accelerating(gradient_accumulation_steps=2, mixed_precision=precision) as accelerator:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 3)).to(
            dtype
        )
        opt = OPTIMIZERS[optimizer](model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.95)
        data = TensorDataset(randn(1, 37, 6).to(dtype), randn(2, 37, 3).to(dtype))
        model, opt, loader, scheduler = accelerator.prepare(
            model, opt, DataLoader(data, batch_size=4), scheduler
        )

        @decorate
        def step(x, y):
            with accelerator.accumulate(model):
                out = model(x.to(accelerator.device))
                loss = (out - y + torch.ones(3, device=accelerator.device)).square().mean()
                accelerator.backward(loss)
                norm = None
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                opt.step()
                scheduler.step()
                opt.zero_grad()
            loss, out = loss.detach(), accelerator.gather_for_metrics(out.detach())
            return out, accelerator.gather(loss), accelerator.reduce(loss, "mean"), norm

        objects, logs = {"model": model, "opt": opt, "scheduler": scheduler}, []
        if folder and folder.exists():
            spmd.load(folder, objects)
        for _ in range(epochs):
            logs += [[*snapshot(step(*batch)), accelerator.sync_gradients] for batch in loader]
        if folder:
            spmd.save(folder, objects)
        with torch.no_grad():
            evaluated = model.eval()(data.tensors[0])
        return logs, snapshot([evaluated, objects]), model


def counting(**options):
    """A decorator, and the list of the programs that reach its back end."""
    programs = []
    return spmd.compile(backend=lambda gm, _: programs.append(gm) or gm, **options), programs


def _equals_ddp(optimizer, style, folder):
    logs, state, _ = loop(lambda step: step, optimizer, 3)
    options = {} if style is None else {"parallel_mode": spmd.DataParallel(style)}
    decorate, programs = counting(**options)
    is_resumed = (optimizer, style) == ("adamw", "fully_shard")
    ours = loop(decorate, optimizer, 2 if is_resumed else 3, folder)
    assert len(programs) <= 4
    assert (ours[2].reducer is None) == (style == "fully_shard")
    if is_resumed:
        rest = loop(decorate, optimizer, 1, folder)
        ours = ours[0] + rest[0], rest[1]
    assert_same(ours[0], logs)
    assert_same(ours[1], state)


@pytest.mark.parametrize("optimizer, style", [("sgd", None), ("adamw", "fully_shard")])
def test_a_prepared_loop_equals_its_ddp_run(ranks, optimizer, style, tmp_path):
    ranks(2).run(_equals_ddp, optimizer, style, tmp_path / "saved", deadline=60)


def _save_state(folder):
    for style in ("replicate", "shard_update", "fully_shard"):
        with accelerating() as accelerator:
            model, opt = accelerator.prepare(*with_sgd())
            step = spmd.compile(parallel_mode=spmd.DataParallel(style), backend="eager")(train)
            step(model, opt, *regression(0, dist.get_rank()))
            try:
                accelerator.save_state(folder / style)
            except spmd.SpmdError as error:
                assert style != "replicate" and "spmd.save" in str(error)
            else:
                assert style == "replicate" or not accelerator.is_main_process


def test_save_state_refuses_to_write_only_the_first_ranks_shards(ranks, tmp_path):
    ranks(2).run(_save_state, tmp_path, deadline=60)


def test_a_wrapper_with_state_of_its_own_and_no_hook_tables():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, {}
            self.defaults = inner.defaults

        @torch.no_grad()
        def step(self):
            self.inner.step()
            for p in self.param_groups[0]["params"]:
                p.copy_(self.state.setdefault(p, {"slow": p.clone()})["slow"].lerp_(p, 0.5))

        def zero_grad(self):
            self.inner.zero_grad()

    runs = []
    for step in (EAGER(train), train):
        model, inner = with_sgd()
        opt = Lookahead(inner)
        runs.append([[step(model, opt, *regression(call, 0)) for call in range(3)], model])
    assert_same(*snapshot(runs))


def _mixed_precision():
    sharded = spmd.compile(parallel_mode=spmd.DataParallel("fully_shard"), backend="eager")
    ours, theirs = (loop(d, "sgd", 1, precision="bf16") for d in (sharded, lambda step: step))
    assert_same(list(ours[:2]), list(theirs[:2]), 1e-5)


def test_mixed_precision(ranks):
    ranks(2).run(_mixed_precision, deadline=60)


def _ddp_options():
    rank = dist.get_rank()
    runs = []
    for step in (train, EAGER(train)):
        plain = nn.Sequential(mlp(), nn.BatchNorm1d(3, affine=False)).double()
        model, opt = with_sgd(DistributedDataParallel(plain))
        model.broadcast_buffers = False
        losses = [step(model, opt, *regression(call, rank)) for call in range(2)]
        train(model, opt, *regression(2, rank))  # DDP itself still works
        runs.append(snapshot([losses, model]))
    assert_same(*runs)
    with model.no_sync(), pytest.raises(spmd.TraceError, match="sync_gradients"):
        step(model, opt, *regression(0, rank))
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(spmd.TraceError, match="a communication hook"):
        step(model, opt, *regression(0, rank))


def test_ddps_options_are_followed_or_refused(ranks):
    ranks(2).run(_ddp_options, deadline=60)
