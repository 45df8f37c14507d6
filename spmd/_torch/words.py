"""Reads many words of this process's memory at once.

A call for each object waits for one cache miss after another. NumPy's gather overlaps them.
"""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable
from typing import Any

import numpy as np

Words = np.ndarray[Any, np.dtype[np.int64]]

WORD = 8  # bytes
# All addresses but the null pointer. No process has more than 2**52.
_MEMORY = {"version": 3, "data": (WORD, True), "shape": (2**52 // WORD,), "typestr": "=i8"}


class HoldsAddresses:
    """A copy would go on reading the original's objects, even once they are freed."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "What spmd has traced cannot be copied or pickled. Copy the model, and compile or "
            "split the copy."
        )


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def place(address: Any) -> Any:
    """What `gather` takes for an address, or for an array of them."""
    return address // WORD - 1


# The words at these places, which must be in live objects. The array itself gets no name: a
# debugger that printed it would end the process.
gather: Callable[[Words], Words] = np.asarray(
    types.SimpleNamespace(__array_interface__=_MEMORY)
).take
