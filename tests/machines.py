"""Makes the ranks of a pool act as if they were on several machines."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

from spmd.ranks import control
from spmd.ranks.neighbours import SWITCH


@contextlib.contextmanager
def apart(*ranks):
    """Gives a new channel, on which those ranks (by default all) have no neighbours."""
    switch = {SWITCH: "0"} if not ranks or dist.get_rank() in ranks else {}
    world = dist.group.WORLD
    with mock.patch.dict(control._channels, {world: control.Channel(world)}):
        with mock.patch.dict(os.environ, switch):
            control.channel().exchange("connecting", [])
        yield control.channel()
