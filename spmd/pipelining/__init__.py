"""Cuts a model into the stages of a pipeline: by hand here, or with `spmd.PipelineParallel`."""

from spmd.pipelining.forward import MultiUseParameterConfig
from spmd.pipelining.marks import SplitPoint, annotate_split_points, pipe_split
from spmd.pipelining.pipe import Pipe, pipeline
from spmd.pipelining.wrappers import LossWrapper, PipeSequential, TrivialLossWrapper

__all__ = [
    "LossWrapper",
    "MultiUseParameterConfig",
    "Pipe",
    "PipeSequential",
    "SplitPoint",
    "TrivialLossWrapper",
    "annotate_split_points",
    "pipe_split",
    "pipeline",
]
