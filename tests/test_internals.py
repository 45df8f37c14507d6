"""Keeps the graphs of docs/internals/README.md true. `SPMD_UPDATE_DOCS=1` rewrites them."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch import fx

from spmd import DataParallel, backends
from spmd.ir.collectives import BucketedCollective, BufferAllocation

PAGE = Path(__file__).parents[1] / "docs" / "internals" / "README.md"
# Each graph of the page, in order, by the name that it is dumped under.
STAGES = ["captured", "partitioned", "drop_double_transposes", "plan_memory", "bind_collectives"]
SHOWN = ("collective", "into")  # of the keyword arguments


def _argument(value):
    if isinstance(value, BucketedCollective):
        return value.kind
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_argument, value))}]"
    if isinstance(value, BufferAllocation):
        return "buffer"
    return _name(value) if isinstance(value, fx.Node) else str(value).removeprefix("torch.")


def _name(node):
    return re.sub(r"^in_(model_)?|_default|_tensor|_scalar", "", node.name)


def printed(gm):
    """A line for each node, with the shape of its value and without dtypes and devices."""
    lines = []
    for node in gm.graph.nodes:
        value = node.meta.get("val")
        result = f"{_name(node)}: {list(value.shape)}" if isinstance(value, torch.Tensor) else ""
        op = getattr(node.target, "__name__", node.target).partition(".")[0]
        named = [f"{k}={_argument(v)}" for k, v in node.kwargs.items() if k in SHOWN]
        call = f"{op}({', '.join([*map(_argument, node.args), *named])})"
        if node.op == "placeholder":
            lines.append(f"{result} = input")
        elif node.op == "output":
            lines.append(f"return {_argument(node.args[0])}")
        else:
            lines.append(f"{result or _name(node)} = {call}" if node.users else call)
    return "".join(f"{line}\n" for line in lines)


def _graphs(source):
    found, partition = {}, DataParallel.partition

    def record(name, gm):
        found[name] = printed(gm)

    def dumper(backend, gm):
        record("partitioned", gm)
        return record

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "dumper", dumper)
        patch.setattr(
            DataParallel,
            "partition",
            lambda mode, gm: record("captured", gm) or partition(mode, gm),
        )
        exec(source, {})
    return [found[name] for name in STAGES]


def test_the_page_shows_the_graphs_that_the_compiler_makes(ranks):
    text = PAGE.read_text()
    source = re.search(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]
    graphs = ranks(2).run(_graphs, source)[0]
    block = re.compile(r"^```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
    if os.environ.get("SPMD_UPDATE_DOCS"):
        new = iter(graphs)
        PAGE.write_text(text := block.sub(lambda _: f"```text\n{next(new)}```", text))
    assert block.findall(text) == graphs
