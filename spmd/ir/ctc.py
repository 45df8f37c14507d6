"""The CTC loss as an op whose shapes do not depend on the lengths that it is given.

torch's own op leaves its backward pass a table as wide as the longest target. This one returns each
sequence's loss together with that loss's gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from spmd._torch.autograd import differentiating

torch.library.define(
    "spmd::ctc_loss",
    "(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank,"
    " bool zero_infinity, bool with_gradient) -> (Tensor, Tensor?)",
)
_op = torch.ops.spmd.ctc_loss.default


@torch.library.impl("spmd::ctc_loss", "default")
def _(log_probs: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
    *given, zero_infinity, with_gradient = args
    with differentiating():
        leaf = log_probs.detach().requires_grad_(with_gradient)
        losses = torch.nn.functional.ctc_loss(leaf, *given, "none", zero_infinity)  # type: ignore[call-arg]
        if not with_gradient:
            return losses, None
        (gradient,) = torch.autograd.grad(losses, leaf, torch.ones_like(losses))
    return losses.detach(), gradient.contiguous()


@torch.library.register_fake("spmd::ctc_loss")
def _(log_probs: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
    gradient = log_probs.new_empty(log_probs.shape) if args[-1] else None
    return log_probs.new_empty(log_probs.shape[1]), gradient


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, grad: Tensor, _: Any) -> Any:
    return ctx.saved_tensors[0] * grad[:, None], *[None] * 6


torch.library.register_autograd("spmd::ctc_loss", _backward, setup_context=_save)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """In place of `torch.ctc_loss` and of `torch.nn.functional.ctc_loss`."""
    reduction = ("none", "mean", "sum")[reduction] if isinstance(reduction, int) else reduction
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if log_probs.itemsize < 4 and torch.is_autocast_enabled(log_probs.device.type):
        log_probs = log_probs.float()
    is_batched = log_probs.dim() == 3
    lengths = [
        (each if isinstance(each, Tensor) else torch.tensor(each, device="cpu")).reshape(-1)
        for each in (input_lengths, target_lengths)
    ]
    with_gradient = torch.is_grad_enabled() and log_probs.requires_grad
    batch = log_probs if is_batched else log_probs[:, None]
    losses, _ = _op(batch, targets, *lengths, blank, zero_infinity, with_gradient)
    if reduction == "mean":
        return (losses / lengths[1].to(losses).clamp_min(1)).mean()
    return losses.sum() if reduction == "sum" else losses if is_batched else losses[0]
