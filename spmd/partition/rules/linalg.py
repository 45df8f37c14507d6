"""Rules for batches of linear systems, and for Fourier transforms."""

from __future__ import annotations

from spmd.partition.call import Call
from spmd.partition.rule import Builder, Rule, needing_elements, rule
from spmd.partition.rules.shapes import along


def _solve_triangular(call: Call) -> Rule | None:
    """Each right-hand side is solved for by itself."""
    sides = "..._k" if call["left"] else "...k_"
    return rule(f"...__,{sides}->{sides}", linear_in=(1,))(call)


RULES: dict[str, Builder] = {
    "linalg_solve_triangular": _solve_triangular,
    **dict.fromkeys(["_fft_c2c", "_fft_r2c", "_fft_c2r"], needing_elements(along())),
}
