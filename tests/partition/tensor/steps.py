"""Captures a real step once, and runs it on simulated ranks against the same graph on one."""

from collections import Counter
from dataclasses import dataclass

import torch

import spmd
from spmd import ir
from spmd.ir import collectives
from spmd.partition import Strategy, TensorOptions
from tests import zoo
from tests.partition.simulate import coordinates, partition_all, piece, run_all


def tensor(**options):
    return Strategy("same", tensor_parallel=TensorOptions(**options))


class _Keeping(spmd.DTensorExpandMode):
    def partition(self, gm):
        self.gm = gm
        return super().partition(gm)


class Step:
    """The plain step's graph, with its inputs before and after one call, and its outputs."""

    def __init__(self, model, *batch, step=zoo.train_step, optimizer=torch.optim.SGD):
        def recording(gm):
            def run(*inputs):
                self.before = [_copy(each) for each in inputs]
                self.outputs = gm(*inputs)
                self.after = [_copy(each) for each in inputs]
                return self.outputs

            return run

        mode = _Keeping()
        compiled = spmd.compile(parallel_mode=mode, gm_transformation=recording, backend="eager")
        compiled(step)(model, optimizer(model.parameters(), lr=0.1), *batch)
        self.gm = mode.gm

    def split(self, sizes=(2,), strategies=None, tol=1e-9):
        """The first rank's program, once all ranks are seen to give what one device does."""
        strategies = strategies or [tensor()]
        inputs = ir.inputs(self.gm.graph)
        joined = next((i for i, each in enumerate(strategies) if each.joins_batches), None)
        for node, source in inputs.items():
            if source.role is ir.Role.BATCH and joined is not None:
                rows = node.meta["val"].tensor_split(sizes[joined])
                node.meta["rows"] = tuple(map(len, rows))
        parts, ranks = partition_all(self.gm, sizes, strategies), coordinates(sizes)

        def share(values, part, rank):
            for value, source, how in zip(values, inputs.values(), part.inputs, strict=True):
                if source.role is ir.Role.BATCH and joined is not None:
                    value = value.tensor_split(sizes[joined])[rank[joined]]
                yield piece(value, how, sizes, rank) if torch.is_tensor(value) else value

        given = [list(share(self.before, *each)) for each in zip(parts, ranks, strict=True)]
        results = run_all(parts, sizes, given) if tol is not None else []
        for part, rank, state, outputs in zip(parts, ranks, given, results, strict=False):
            expected = [
                piece(x, how, sizes, rank)
                for x, how in zip(self.outputs, part.outputs, strict=True)
            ]
            torch.testing.assert_close(outputs, expected, rtol=tol, atol=tol)
            torch.testing.assert_close(
                state, list(share(self.after, part, rank)), rtol=tol, atol=tol
            )
        return Program(parts[0], [source.name for source in inputs.values()])


@dataclass
class Program:
    part: spmd.modes.Partitioned
    names: list

    def placement(self, suffix):
        """Along the last axis, for the first input whose name ends so. None if it is plain."""
        shown = next(
            p for n, p in zip(self.names, self.part.inputs, strict=True) if n.endswith(suffix)
        )
        return shown and shown[-1]

    @property
    def collectives(self):
        starts = {*collectives.COLLECTIVES} - {collectives.wait}
        return [n for n in self.part.gm.graph.nodes if n.target in starts]

    def sent(self, purpose="activation"):
        """How many collectives of each kind each phase has."""
        return Counter(
            (node.meta["origin"].phase, node.target.overloadpacket.__name__)
            for node in self.collectives
            if node.meta["purpose"] == purpose
        )


def _copy(value):
    return value.detach().clone() if torch.is_tensor(value) else value
