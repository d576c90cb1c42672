"""Every window written out as a row of a matrix, which cuBLAS multiplies by the filters."""

from ..devices import Device
from ..dtypes import ITEMSIZE
from ..operations import Conv2d
from . import costs, cublas
from .arrays import GpuArray
from .convolution import MAX_ELEMENTS, ConvKernel, Convolve, images_per_pass, in_passes, is_planar
from .elementwise import Epilogue, finish
from .maths import vendor_math
from .snapshots import Weights
from .windows import Sliding, extent_of, grouped


def lowered_bytes(problem: Conv2d, sliding: Sliding) -> int:
    """Of one image."""
    down, across = sliding.counts
    return problem.groups * down * across * sliding.padded_depth * ITEMSIZE[problem.dtype]


def pass_images(problem: Conv2d) -> int:
    """im2win takes as many images at once, so that the two workspaces can be compared."""
    return images_per_pass(problem, lowered_bytes(problem, Sliding.of(problem, dense=True)))


def too_large(problem: Conv2d, sliding: Sliding) -> str | None:
    if (
        pass_images(problem) * lowered_bytes(problem, sliding)
        > MAX_ELEMENTS * ITEMSIZE[problem.dtype]
    ):
        return f"the windows of one image would have over {MAX_ELEMENTS} elements"
    return None


def _is_pointwise(problem: Conv2d) -> bool:
    """Then the input already is the matrix."""
    return problem.weight[2:] == problem.stride == (1, 1) and not any(map(any, problem.padding))


def _flat(images: GpuArray, groups: int, planar: bool) -> GpuArray:
    """(group, image, pixel, channel) of dense images."""
    n, c, h, w = images.shape
    pixel, channel = (1, h * w) if planar else (c, 1)
    axes = [(groups, c // groups * channel), (n, c * h * w), (h * w, pixel), (c // groups, channel)]
    return images.view([(size, step * images.itemsize) for size, step in axes])


class Im2col(ConvKernel):
    family = "im2col"
    replays = False

    def __init__(self, tf32: bool) -> None:
        super().__init__("cublas", *["tf32"] * tf32)
        self._tf32 = tf32

    def _image_bytes(self, problem: Conv2d) -> int:
        return 0 if _is_pointwise(problem) else lowered_bytes(problem, Sliding.of(problem, True))

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        reason = vendor_math(problem.dtype, self._tf32).declines(problem.dtype, device)
        return reason or too_large(problem, Sliding.of(problem, dense=True))

    def scratch(self, problem: Conv2d, device: Device) -> int:
        return pass_images(problem) * self._image_bytes(problem) + cublas.workspace_bytes(device)

    def arithmetic(self, problem: Conv2d) -> str:
        return vendor_math(problem.dtype, self._tf32).arithmetic(problem.dtype)

    def error(self, problem: Conv2d) -> float:
        return cublas.vendor_error(problem.dtype, problem.depth, self._tf32)

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        lowering = costs.pass_ms(device, problem.input[0] * self._image_bytes(problem))
        return lowering + cublas.gemm_ms(device, extent_of(problem, problem.depth), self._tf32)

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        cublas.load()
        sliding, groups, planar = Sliding.of(problem, True), problem.groups, is_planar(problem)
        pointwise = _is_pointwise(problem)
        if pointwise:
            filters = weights.dense().reshape(groups, -1, problem.depth)
        else:
            sliding.lower_program().load()
            filters = sliding.filter_matrix(weights, groups)

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            images, results = x.shape[0], _flat(y, groups, planar)
            if pointwise:
                windows = _flat(x, groups, planar)
            else:
                windows = sliding.lower(grouped(x, groups))
                windows = windows.reshape(groups, images, -1, sliding.padded_depth)
            if planar:
                self._by_planes(filters, windows, results, pointwise)
            else:
                a, c = (stack.reshape(groups, -1, stack.shape[3]) for stack in (windows, results))
                cublas.gemm(a, filters.swapaxes(1, 2), c, (False, True), tf32=self._tf32)
            finish(y, y, epilogue, 1)

        return convolve if pointwise else in_passes(convolve, pass_images(problem))

    def _by_planes(
        self, filters: GpuArray, windows: GpuArray, results: GpuArray, pointwise: bool
    ) -> None:
        """A product for each group of each image. cuBLAS batches the longer of those axes."""
        groups, images = results.shape[:2]
        left = filters[:, None].broadcast((groups, images, *filters.shape[1:]))
        stacks = [left, windows.swapaxes(2, 3), results.swapaxes(2, 3)]
        if groups > images:
            stacks = [stack.swapaxes(0, 1) for stack in stacks]
        for i in range(min(groups, images)):
            a, b, c = (stack[i] for stack in stacks)
            cublas.gemm(a, b, c, (False, not pointwise), tf32=self._tf32)


KERNELS = (Im2col(tf32=False), Im2col(tf32=True))
