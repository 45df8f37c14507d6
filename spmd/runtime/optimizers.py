"""Stops an optimizer from stepping, outside a compiled step, on gradients that are not reduced."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from spmd._torch import tracing
from spmd.capture.results import UNREDUCED
from spmd.capture.trace import is_tracing
from spmd.errors import SpmdError


def forbid_unreduced_step(opt: Optimizer) -> None:
    if _check_reduced not in tracing.step_pre_hooks(opt):
        opt.register_step_pre_hook(_check_reduced)


def _check_reduced(opt: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = (p for group in opt.param_groups for p in group["params"])
    if not is_tracing() and any(hasattr(p.grad, UNREDUCED) for p in parameters):
        raise SpmdError(
            "opt.step() was called outside a compiled step, on gradients that are still each "
            "rank's own: a step that is given the optimizer leaves the reduction to the call that "
            "updates.\n  Call opt.step() inside the step, or keep the optimizer out of it."
        )
