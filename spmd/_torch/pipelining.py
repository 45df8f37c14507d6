"""Private parts of torch.distributed.pipelining."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed import pipelining


class PipelineStage(pipelining.PipelineStage):
    if torch.__version__ < "2.13":  # it wants a gradient even for integers, such as labels

        def _create_grad_send_info(self, args_recv_info: Any) -> list[int | None]:
            stages = super()._create_grad_send_info(args_recv_info)
            gradients = self._stage_meta.input_grads or ()
            return [stage if each else None for stage, each in zip(stages, gradients, strict=True)]
