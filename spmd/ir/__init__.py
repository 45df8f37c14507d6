"""The graph that every stage reads and writes.

A step is one FX graph of ATen ops. It is functional, apart from `aten.copy_(placeholder, value)`
nodes just before the output, which write to inputs. Nothing in it depends on strides (`reshape`
stands for `view`) except `as_strided`. Its output is a flat list of tensors and sizes.

`meta.py` declares its metadata, `collectives.py` its communication, `blocks.py` how it divides
into the model's layers, and `verify.py` what must hold after each pass.
"""

from spmd.ir.graphs import (
    copy_graph,
    inputs,
    is_marker,
    is_write,
    placeholders,
    read_grad,
    role_of,
    sync_buffer,
)
from spmd.ir.meta import SPLIT_POINTS, Event, Input, Origin, Phase, Result, Role
