"""Small models with the things that make a cut hard."""

import torch
from hypothesis import strategies as st
from torch import nn

from spmd.pipelining import pipe_split


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(self.norm(x)).tanh())


class Tied(nn.Module):
    """A language model whose head is its embedding."""

    def __init__(self, blocks=4, width=6, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(blocks))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.linspace(0, 1, 64))
        self.double()

    def forward(self, ids, labels=None):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x + self.positions[: ids.size(1), None])
        logits = self.head(x)
        if labels is None:
            return logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(call, rank=0, rows=4, length=5):
    """Ids and labels. Each row has a number of labels of its own, and the first has none."""
    generator = torch.Generator().manual_seed(100 * call + rank)
    ids, labels = torch.randint(11, (2, rows, length), generator=generator)
    counts = torch.randint(1, length + 1, (rows, 1), generator=generator)
    counts[0] = 0
    return ids, labels.masked_fill(torch.arange(length) >= counts, -100)


def train(model, opt, ids, labels):
    loss = model(ids, labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    opt.step()
    opt.zero_grad()
    return loss


ROW_WISE = ["linear", "shared", "product", "detach", "no_grad", "pick", "look_up", "mask", "relu_"]


def wirings(kinds=(*ROW_WISE, "batch_norm")):
    """Layers, each with the two earlier values that it reads and whether a cut comes before it."""
    layer = st.tuples(st.sampled_from(kinds), st.integers(0, 9), st.integers(0, 9), st.booleans())
    return st.lists(layer, min_size=1, max_size=8)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.wiring = wiring
        self.layers = nn.ModuleList(
            nn.BatchNorm1d(5) if kind == "batch_norm" else nn.Linear(5, 5) for kind, *_ in wiring
        )
        self.shared = nn.Parameter(torch.randn(5, 5))
        self.register_buffer("table", torch.randn(4, 5))
        self.double()

    def forward(self, x, *, ids):
        values, picks = [x], ids
        for (kind, first, second, cut), layer in zip(self.wiring, self.layers, strict=True):
            a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
            if cut:
                pipe_split()
            if kind in ("linear", "batch_norm"):
                value = layer(a).tanh() + b
            elif kind == "shared":
                value = (a @ self.shared.t()).sin()
            elif kind == "product":
                value = a * b.cos()
            elif kind == "detach":
                value = layer(a).detach() * b
            elif kind == "no_grad":
                with torch.no_grad():
                    value = layer(a)
            elif kind == "pick":
                value, picks = a + 1, b[:, :4].argmax(1)
            elif kind == "look_up":
                value = a + self.table[picks] + self.shared[ids]
            elif kind == "mask":
                value = a * (torch.arange(5, device=a.device) <= ids[:, None])
            else:
                value = layer(a)
                value[:, 1:].relu_()
            values.append(value)
        loss = sum(each.square().mean() for each in values) + self.shared[0].sum()
        return {"loss": loss, "last": values[-1], "picks": picks}
