import pytest

from spmd.cost.hardware import Level, Link, resolve
from spmd.cost.model import CostModel, Group
from tests.planning.models import HARDWARE


def _read(tmp_path, data):
    (tmp_path / "lab.toml").write_bytes(data)
    return resolve(tmp_path / "lab.toml")


def test_units_are_read(tmp_path):
    hardware = _read(tmp_path, HARDWARE.encode())
    assert (hardware.name, hardware.memory, hardware.memory_bandwidth) == ("Lab", 2**34, 9e11)
    assert hardware.flops == {"float32": 15e12}
    assert hardware.network == (
        Level(4, Link(1e11, pytest.approx(5e-6))),
        Level(None, Link(12.5e9, pytest.approx(2e-5))),
    )


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path):
    windows = HARDWARE.replace("\n", "\r\n").encode("utf-8-sig")
    assert _read(tmp_path, windows) == _read(tmp_path, HARDWARE.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_bandwidth", "memory_bandwith", "`memory_bandwith` is an unknown key. Did you"),
        ("ranks = 4", "rank = 4", r"`network\[0\].rank` is an unknown key"),
        ("float32", "fp32", "`flops.fp32` is an unknown key"),
        ('memory = "16 GiB"', "", "`memory` is missing"),
        ("16 GiB", "16 Gigs", "`memory` has the unit 'Gigs'"),
        ("900 GB/s", "900 GB", "`memory_bandwidth` has the unit 'GB'"),
        ("20 us", "20 GB/s", r"`network\[1\].latency` has the unit 'GB/s'"),
        ('"16 GiB"', "16", "`memory` must be a positive number and a unit"),
        ("100 GB/s", "0 GB/s", r"`network\[0\].bandwidth` is '0 GB/s', which is out of range"),
        ("ranks = 4", "ranks = true", r"`network\[0\].ranks` must be"),
        ('name = "Lab"', "efficiency = 70", "`efficiency` must be"),
        ('name = "Lab"', "name = Lab", "not valid TOML.*line 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"lab.toml: .*{message}"):
        _read(tmp_path, HARDWARE.replace(old, new).encode())


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("utf-32", "UTF-32"), ("latin-1", "line 1")],
)
def test_another_encoding_is_named(tmp_path, encoding, message):
    with pytest.raises(ValueError, match=f"encoding .*{message}.*Save it as UTF-8"):
        _read(tmp_path, HARDWARE.replace("Lab", "Café").encode(encoding))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'h10'.*a100, h100, h200"):
        resolve("h10")


@pytest.mark.parametrize(
    ("size", "stride", "bandwidth", "latency"),
    [(4, 1, 100e9, 5e-6), (8, 1, 4 * 12.5e9, 20e-6), (2, 4, 12.5e9, 20e-6)],
)
def test_a_group_pays_for_the_levels_that_it_crosses(tmp_path, size, stride, bandwidth, latency):
    costs = CostModel(_read(tmp_path, f"efficiency = 1\n{HARDWARE}".encode()), fused=True)
    expected = (size.bit_length() - 1) * latency + 2**30 * (size - 1) / size / bandwidth
    group = Group("data", size, stride)
    assert costs.collective_seconds("all_gather", 2**30, group) == pytest.approx(expected)
    assert costs.collective_seconds("all_reduce", 2**30, group) == pytest.approx(2 * expected)
