"""Describes a cluster: one rank's device, and the levels of the network between ranks."""

from __future__ import annotations

import difflib
import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_MOST_FILE_BYTES = 2**20
_RESERVED_BYTES = 3 * 2**30  # of a GPU: CUDA's context, NCCL's buffers and the allocator's slack


@dataclass(frozen=True)
class Link:
    bandwidth: float  # bytes a second that one rank sends, while it receives as many
    latency: float


@dataclass(frozen=True)
class Level:
    """The links within each run of `ranks` consecutive ranks. None stands for all of them."""

    ranks: int | None
    link: Link  # as the back end's own collectives and sends find it
    # A measured level has these too, and its figures include the work of packing and adding.
    exchanges: Link | None = None  # as buckets of gradients and parameters find it
    sums: Link | None = None  # as other sums do, where ranks share memory

    def link_for(self, kind: str, purpose: str) -> Link:
        if purpose in ("gradient", "parameter", "update") and kind not in ("send", "recv"):
            return self.exchanges or self.link
        return (kind in ("all_reduce", "broadcast") and self.sums) or self.link


@dataclass(frozen=True)
class Hardware:
    name: str
    source: str  # where the figures come from
    memory: int
    memory_bandwidth: float
    flops: Mapping[str, float]  # by dtype
    network: tuple[Level, ...]  # innermost first
    efficiency: float = 0.7  # the share of each rate above that a step reaches
    op_latency: float = 5e-6
    backend: str = "nccl"
    overlap: bool = True  # whether compute goes on at full speed while messages travel
    is_here: bool = False  # it is this machine, so ops can be timed by running them

    @property
    def device_type(self) -> str:
        return "cpu" if self.backend == "gloo" else "cuda"

    @property
    def node_size(self) -> int | None:
        return self.network[0].ranks

    @property
    def usable_memory(self) -> int:
        """What tensors may take."""
        return self.memory - min(_RESERVED_BYTES, self.memory // 8) * (self.device_type == "cuda")

    def with_tf32(self) -> Hardware:
        """With float32 products on the tensor cores, where that rate is known."""
        if "tf32" not in self.flops:  # a measured rate already follows torch's setting
            return self
        return replace(self, flops={**self.flops, "float32": self.flops["tf32"]})

    def rate(self, dtype: str) -> float:
        """Floating-point operations a second. Measured rates are filled in as they are read."""
        return self.flops[dtype if self.is_here or dtype in self.flops else "float32"]


def _dgx(
    name: str, mebibytes: int, flops: tuple[float, ...], hbm: float, link: float, card: float
) -> Hardware:
    dtypes = "bfloat16", "float16", "tf32", "float32", "float64"
    return Hardware(
        name,
        "the vendor's published figures",
        memory=mebibytes * 2**20,
        memory_bandwidth=hbm,
        flops={dtype: rate * 1e12 for dtype, rate in zip(dtypes, flops, strict=True)},
        network=(Level(8, Link(link, 5e-6)), Level(None, Link(card, 15e-6))),
    )


# The SXM parts, eight to a machine with a network card for each. Memory is what nvidia-smi shows.
# Rates are dense, and for one direction. The latencies and the efficiency are assumptions.
BUILT_IN = {
    "a100": _dgx("A100 80GB SXM", 81_920, (312, 312, 156, 19.5, 19.5), 2.039e12, 300e9, 25e9),
    "h100": _dgx("H100 SXM", 81_559, (989, 989, 495, 67, 67), 3.35e12, 450e9, 50e9),
    "h200": _dgx("H200 SXM", 143_771, (989, 989, 495, 67, 67), 4.8e12, 450e9, 50e9),
}

_CPU = Hardware("a CPU core", "assumptions", 2**33, 1e10, {"float32": 8e10}, (), 1.0, 0.0, "gloo")


def reference(device_type: str) -> Hardware:
    """Typical figures for a device, where only the ratios of costs matter."""
    return _CPU if device_type == "cpu" else BUILT_IN["a100"]


_DECIMAL = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BYTES = {f"{prefix}B": scale for prefix, scale in _DECIMAL.items()}
_BYTES |= {f"{prefix}iB": 1024.0**power for power, prefix in enumerate("KMGT", 1)}
_RATES = {f"{unit}/s": scale for unit, scale in _BYTES.items()}
_RATES |= {f"{p}{bit}/s": _DECIMAL[p] / 8 for p in "MGT" for bit in ("b", "bit")}
_FLOPS = {f"{p}{unit}": s for p, s in _DECIMAL.items() for unit in ("FLOP/s", "FLOPS")}
_TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ns": 1e-9}
DTYPES = ("bfloat16", "float16", "float32", "float64")
_NEEDED = ("memory", "memory_bandwidth", "flops", "network")
_OPTIONAL = ("name", "efficiency", "op_latency", "backend", "overlap")


def resolve(given: Any) -> Hardware | None:
    """What `hardware=` names. None stands for this machine."""
    if given is None or isinstance(given, Hardware):
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"`hardware` must be {', '.join(BUILT_IN)} or a TOML file, not {given!r}.")
    if isinstance(given, str) and given.lower() in BUILT_IN:
        return BUILT_IN[given.lower()]
    if not os.path.isfile(given):
        raise ValueError(
            f"`hardware` is {os.fspath(given)!r}, which is no file. "
            f"The built-in names are {', '.join(BUILT_IN)}."
        )
    path = Path(given)
    try:
        with path.open("rb") as file:
            return _described(_parsed(file.read(_MOST_FILE_BYTES + 1)), path)
    except (ValueError, OSError) as error:
        raise ValueError(f"The hardware file {path}: {error}") from None


def _parsed(data: bytes) -> dict[str, Any]:
    if len(data) > _MOST_FILE_BYTES:
        raise ValueError("it is larger than 1 MiB, so it is no description of hardware.")
    if b"\0" in data:
        wide = "UTF-32" if b"\0\0\0" in data else "UTF-16"
        raise ValueError(f"its encoding seems to be {wide}. Save it as UTF-8.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"its encoding is not UTF-8: line {line} has the byte "
            f"{error.object[error.start]:#x}. Save it as UTF-8."
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML: {error}.") from None


def _table(value: Any, at: str, needed: Collection[str], optional: Collection[str]) -> Any:
    if not isinstance(value, dict):
        raise ValueError(f"`{at.rstrip('.')}` must be a table, not {value!r}.")
    known = [*needed, *optional]
    for key in value:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(known)}."
            raise ValueError(f"`{at}{key}` is an unknown key. {hint}")
    for key in needed:
        if key not in value:
            raise ValueError(f"`{at}{key}` is missing.")
    return value


def _quantity(value: Any, key: str, units: Mapping[str, float], example: str) -> float:
    """Units are case-sensitive, as Gb/s is an eighth of GB/s."""
    pattern = r"\s*([0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?)\s*([^\s0-9.]\S*)\s*"
    match = re.fullmatch(pattern, value) if isinstance(value, str) else None
    if match is None:
        raise ValueError(
            f'`{key}` must be a positive number and a unit, such as "{example}", not {value!r}.'
        )
    unit = match[2].replace("\N{GREEK SMALL LETTER MU}", "u")
    if unit not in units:
        raise ValueError(f"`{key}` has the unit {unit!r}. Use one of {', '.join(units)}.")
    number = float(match[1]) * units[unit]
    if not math.isfinite(number) or (number < 1 and units is not _TIMES):
        raise ValueError(f"`{key}` is {value!r}, which is out of range.")
    return number


def _levels(given: Any) -> tuple[Level, ...]:
    if not isinstance(given, list) or not given:
        raise ValueError("`network` must be one or more [[network]] tables, innermost first.")
    levels, inner = [], 1
    for index, entry in enumerate(given):
        at, is_last = f"network[{index}].", index == len(given) - 1
        entry = _table(entry, at, ["bandwidth", "latency", *["ranks"] * (not is_last)], ["ranks"])
        ranks = entry.get("ranks")
        if ranks is not None and (type(ranks) is not int or ranks <= inner or ranks % inner):
            raise ValueError(
                f"`{at}ranks` must be a multiple of {inner} and above it, not {ranks!r}."
            )
        bandwidth = _quantity(entry["bandwidth"], f"{at}bandwidth", _RATES, "400 Gb/s")
        latency = _quantity(entry["latency"], f"{at}latency", _TIMES, "5 us")
        levels.append(Level(ranks, Link(bandwidth, latency)))
        inner = ranks or inner
    return tuple(levels)


def _described(table: dict[str, Any], path: Path) -> Hardware:
    _table(table, "", _NEEDED, _OPTIONAL)
    flops = _table(table["flops"], "flops.", ["float32"], {*DTYPES, "tf32"} - {"float32"})
    options = {key: table[key] for key in _OPTIONAL if key in table}
    if "op_latency" in options:
        options["op_latency"] = _quantity(options["op_latency"], "op_latency", _TIMES, "5 us")
    share = options.get("efficiency", 1)
    for key, is_valid, wanted in (
        ("name", isinstance(options.get("name", ""), str), "text"),
        ("efficiency", type(share) in (int, float) and 0.001 <= share <= 1, "from 0.001 to 1"),
        ("backend", options.get("backend", "nccl") in ("nccl", "gloo"), '"nccl" or "gloo"'),
        ("overlap", isinstance(options.get("overlap", True), bool), "true or false"),
    ):
        if not is_valid:
            raise ValueError(f"`{key}` must be {wanted}, not {options[key]!r}.")
    return Hardware(
        options.pop("name", path.stem),
        f"the file {path.name}",
        memory=int(_quantity(table["memory"], "memory", _BYTES, "80 GB")),
        memory_bandwidth=_quantity(table["memory_bandwidth"], "memory_bandwidth", _RATES, "2 TB/s"),
        flops={k: _quantity(v, f"flops.{k}", _FLOPS, "312 TFLOP/s") for k, v in flops.items()},
        network=_levels(table["network"]),
        **options,
    )
