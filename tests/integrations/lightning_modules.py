"""Lightning modules, and a way to fit them on a pool's ranks."""

import logging
import os
import signal
import warnings
from unittest import mock

import lightning
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spmd
from spmd.integrations.lightning import SpmdStrategy
from tests.oracle import randn, snapshot

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({k: torch.tensor(v).double() for k, v in metrics.items()} | {"at": step})

    def log_hyperparams(self, *args, **kwargs):
        pass


class Classifier(lightning.LightningModule):
    def __init__(self, optimizer="sgd", norm=True):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        middle = nn.BatchNorm1d(4) if norm else nn.Tanh()
        self.net = nn.Sequential(nn.Linear(6, 4, bias=False), middle, nn.Linear(4, 3))
        self.seen = torchmetrics.SumMetric(nan_strategy="disable")
        self.all = torchmetrics.CatMetric(nan_strategy="disable")
        self.outputs, self.zeroed = [], 0

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self(x), y)
        self.seen.update(y.sum())
        self.all.update(y)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("labels", y.sum().double(), reduce_fx="sum", sync_dist=True)
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        self.log_dict({"index": batch_idx * 1.0, "updates": float(self.global_step)})
        return {"loss": loss, "twice": 2 * loss.detach()}

    def on_before_zero_grad(self, optimizer):
        self.zeroed += 1

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", grad_norm(self, 2)["grad_2.0_norm_total"])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs.append(outputs)
        if self.trainer.is_global_zero:
            self.log("weight", self.net[0].weight.norm(), rank_zero_only=True)

    def on_train_epoch_end(self):
        self.log("all", self.all.compute().double().exp().sum())
        self.all.reset()

    def validation_step(self, batch, batch_idx):
        self.log("val", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        if self.hparams.optimizer == "sgd":
            opt = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        else:
            opt = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
        return [opt], [{"scheduler": scheduler, "interval": "step"}]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(6, 2)

    def training_step(self, batch):
        return self.layer(batch[0]).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125)  # which bfloat16 multiplies by exactly


class Gan(lightning.LightningModule):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Linear(6, 6), nn.Linear(6, 2)
        self.outputs = []

    def training_step(self, batch, batch_idx):
        (x, _), (first, second) = batch, self.optimizers()
        with self.toggled_optimizer(first):
            loss = self.critic(self.generator(x)).square().mean()
            first.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(first, 0.05, "value")
            first.step()
        self.log("generator", loss)
        self.lr_schedulers().step()
        if batch_idx % 2:
            self.toggle_optimizer(second)
            self.manual_backward((self.critic(self.generator(x)) - self.critic(x)).exp().mean())
            second.step()
            second.zero_grad()
            self.untoggle_optimizer(second)

    def configure_optimizers(self):
        first = torch.optim.SGD(self.generator.parameters(), lr=0.1)
        second = torch.optim.AdamW(self.critic.parameters(), lr=0.01)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.9)]


def loader(rows=24, batch_size=4):
    x = randn(rows, rows, 6).float()
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=batch_size)


class Started(LightningEnvironment):
    """The ranks of a pool."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


def strategy(style=None, **options):
    """Lightning's own DDP if there is no style or mode. Else one that lists its `programs`."""
    if style is None:
        return DDPStrategy(find_unused_parameters=True)
    programs = []
    mode = spmd.DataParallel(style) if isinstance(style, str) else style
    made = SpmdStrategy(
        parallel_mode=mode, backend=lambda gm, _: programs.append(gm) or gm, **options
    )
    made.programs = programs
    return made


def trainer(strategy, plugins=(), **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    defaults = dict(max_epochs=2, enable_checkpointing="callbacks" in options, log_every_n_steps=1)
    defaults |= dict(enable_progress_bar=False, enable_model_summary=False, logger=Rows())
    defaults |= {} if plugins else {"precision": "64-true"}
    plugins = [*plugins, *[Started()] * (ranks > 1)]
    return lightning.Trainer(
        accelerator="cpu", devices=ranks, strategy=strategy, plugins=plugins, **defaults | options
    )


def contained(job, *args):
    """Runs it without leaving Lightning's settings in a process that other tests share."""
    handler = signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return job(*args)
        finally:
            signal.signal(signal.SIGTERM, handler)


def result(trainer):
    model = trainer.lightning_module
    state = [model, trainer.optimizers, model.outputs, getattr(model, "zeroed", 0)]
    return snapshot([*state, trainer.global_step, trainer.logger.rows])
