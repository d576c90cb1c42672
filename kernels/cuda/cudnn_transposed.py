"""cuDNN's transposed convolution as a candidate, through torch."""

import dataclasses
from typing import Any

from ..devices import Device
from ..kernel import Constants, Runner
from . import driver
from .arrays import GpuArray
from .cudnn import Cudnn3d, _tensor, on_current_stream
from .elementwise import epilogue_of, finish
from .snapshots import Weights


class CudnnTransposed(Cudnn3d):
    """Its limits, error and estimate are those of cuDNN's other convolutions."""

    op = "conv_transpose2d"

    def refuses(self, problem: Any, device: Device) -> str | None:
        pairs = zip(problem.output_padding, problem.stride, strict=True)
        if any(extra >= step for extra, step in pairs):
            return "it needs output_padding smaller than the stride"
        return super().refuses(problem, device)

    def build(self, problem: Any, device: Device, constants: Constants) -> Runner:
        torch, layout = driver.torch(), problem.layout
        weights = _tensor(Weights(constants.weight, constants.shared).dense(layout), layout)
        padding = [before for before, _ in problem.padding]
        geometry = padding, problem.output_padding, problem.stride, problem.dilation, problem.groups
        constants = dataclasses.replace(constants, weight=None, shared=None)

        def run(x: GpuArray, residual: GpuArray | None, y: GpuArray) -> GpuArray:
            host = torch.backends.cudnn
            deterministic = host.deterministic or torch.are_deterministic_algorithms_enabled()
            modes = (host.benchmark, deterministic, self._tf32)
            with driver.attempt("run cuDNN"), on_current_stream(x.gpu):
                torch.ops.aten.cudnn_convolution_transpose.out(
                    _tensor(x, layout), weights, *geometry, *modes, out=_tensor(y, layout)
                )
            finish(y, y, epilogue_of(constants, residual), 1)
            return y

        return run


KERNELS = tuple(CudnnTransposed("transposed", tf32=tf32) for tf32 in (False, True))
