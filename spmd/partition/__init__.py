"""The partitioner: turns the captured step into one rank's program."""

from spmd.partition.axis import Axis, Batches, Cut, Splitting, Strategy, Style
from spmd.partition.driver import Partitioned, partition
from spmd.partition.rules import register_rule

__all__ = [
    "Axis",
    "Batches",
    "Cut",
    "Partitioned",
    "Splitting",
    "Strategy",
    "Style",
    "partition",
    "register_rule",
]
