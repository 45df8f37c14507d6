"""Small steps that every layout can run."""

import torch
from torch import nn

from tests.oracle import randn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class Net(nn.Module):
    def __init__(self, width=8, depth=2, stem=False):
        super().__init__()
        self.stem = nn.Linear(width, width) if stem else nn.Identity()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x


def train(model, opt, x):
    loss = model(x).square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


def job(width=8, depth=2, rows=4, device="cpu", seed=0, stem=False):
    torch.manual_seed(0)
    with torch.device(device):
        model = Net(width, depth, stem)
    x = randn(seed, rows, width, dtype=torch.float32).to(device)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), x


def volume(plan, kind, phase=None):
    """The bytes of those collectives, leaving out the loss's."""
    chosen = [each for each in plan["collectives"] if each["kind"] == kind and each["bytes"] > 8]
    return sum(each["bytes"] for each in chosen if phase in (None, each["phase"]))


HARDWARE = """\
name = "Lab"
memory = "16 GiB"
memory_bandwidth = "900 GB/s"

[flops]
float32 = "15 TFLOP/s"

[[network]]
ranks = 4
bandwidth = "100 GB/s"
latency = "5 us"

[[network]]
bandwidth = "100 Gb/s"
latency = "20 us"
"""
