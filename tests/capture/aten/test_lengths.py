"""Layers that take their sequences' lengths: RNNs on packed sequences, and the CTC loss."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import spmd
from tests import oracle


class Speech(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, dropout=dropout)
        self.gru, self.rnn = nn.GRU(4, 4, bias=False), nn.RNN(4, 4)
        self.double()

    def forward(self, packed):
        packed, (_, cell) = self.lstm(packed)
        packed, state = self.gru(packed, cell[:1])
        return self.rnn(packed._replace(data=packed.data.sin()), state)[0]


def step(model, opt, x, lengths, targets):
    out = model(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    longest, found = pad_packed_sequence(out, batch_first=True, padding_value=0.5)
    scores = pad_packed_sequence(out, total_length=x.shape[1])[0].log_softmax(2)
    loss = nn.CTCLoss(zero_infinity=True)(scores, targets, found, (targets > 0).sum(1))
    loss = loss + longest.square().mean() + out.data.mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


LENGTHS = [[2, 5, 4], [5, 1, 3], [3, 4, 2], [2, 1, 3]]


def batch(call, rank):
    targets = torch.tensor([[1, 2], [3, 0], [2, 2]]).roll(call + rank, 0)
    lengths = torch.tensor(LENGTHS[call]).roll(rank)
    return oracle.randn(10 * call + rank, 3, 5, 3), lengths, targets


def build(**options):
    return oracle.with_sgd(Speech(**options), momentum=0)


def _in_each_mode():
    warnings.filterwarnings("ignore", "spmd cannot run")
    rows = set()
    for name, calls in (("replicate", 2), ("fully_shard", 2), ("default", 4)):
        programs = []

        def backend(gm, example_inputs):
            programs.append(gm)  # noqa: B023
            return gm.forward

        oracle.check(step, build, batch, mode=oracle.MODES[name](), calls=calls, backend=backend)
        assert len(programs) == calls // 2  # by whether or not some sequence fills the batch
        for op, dim in ((torch.ops.spmd.rnn.default, 1), (torch.ops.spmd.ctc_loss.default, 0)):
            first = programs[0].graph.find_nodes(op="call_function", target=op)[0]
            rows.add(first.meta["val"][0].shape[dim])
    return rows


def test_new_lengths_need_no_new_program_and_each_rank_runs_its_rows(ranks):
    assert ranks(2).run(_in_each_mode) == [{3}, {3}]


def test_a_sequence_packed_outside_with_dropout_and_other_forms_of_ctc():
    def step(model, opt, packed, lengths):
        scores = pad_packed_sequence(model(packed))[0].log_softmax(2)
        labels = torch.tensor([1, 2, 3, 1])
        loss = F.ctc_loss(scores, labels, lengths, torch.tensor([2, 1, 1]), reduction="sum")
        loss = loss + torch.ctc_loss(scores[:, 0], labels[:1], [2], [1], 0, 0)
        loss.backward()
        opt.step()
        return loss

    compiled, ours, theirs = (
        spmd.compile(backend="eager")(step),
        build(dropout=0.5),
        build(dropout=0.5),
    )
    for call in range(2):
        x, lengths, _ = batch(call, 0)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        for fn, objects in ((compiled, ours), (step, theirs)):
            torch.manual_seed(call)
            fn(*objects, packed, lengths)
        oracle.assert_same(oracle.snapshot(ours), oracle.snapshot(theirs))


def test_a_hook_on_the_packed_data_takes_effect():
    def step(rnn, x):
        packed = pack_padded_sequence(x.requires_grad_(), [3, 2])
        packed.data.register_hook(lambda grad: -grad)
        return torch.autograd.grad(rnn(packed)[1].sum(), x)

    rnn = nn.RNN(2, 2).double()
    oracle.check(step, lambda: [rnn], lambda call, _: [oracle.randn(call, 3, 2, 2)], calls=1)


def test_a_bad_length_raises_and_changes_nothing():
    objects, (x, _, targets) = build(), batch(0, 0)
    before = oracle.snapshot(objects)
    with pytest.raises(RuntimeError, match="must be above 0"):
        spmd.compile(backend="eager")(step)(*objects, x, torch.tensor([5, 0, 2]), targets)
    oracle.assert_same(oracle.snapshot(objects), before)
