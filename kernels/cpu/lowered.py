"""Convolutions lowered to a product: implicit GEMM, im2win and im2col."""

import math

from ..devices import Device
from ..operations import Conv2d
from .machine import MR, Machine, ceil_div, round_up
from .native_kernel import NativeConv

_POINTER = 8


class _Lowered(NativeConv):
    """A row of A for each output pixel, `block` at a time."""

    def __init__(self, block: int, split: str, *variant: str) -> None:
        super().__init__(*variant, f"b{block}", split)
        self.block, self.split = block, split
        self.tuning = (block, ("pixels", "channels").index(split))

    def _block(self, problem: Conv2d) -> int:
        return min(self.block, round_up(_pixels(problem), MR))

    def _cycles(
        self, problem: Conv2d, machine: Machine, segments: int, lowering: float, share: float = 1
    ) -> float:
        """`lowering` is the cost of finding or building one pixel's row, of which `share` is
        multiplied."""
        k, groups, pixels = problem.weight[0], problem.groups, _pixels(problem)
        across = min(machine.threads, ceil_div(k, machine.nr)) if self.split == "channels" else 1
        down = machine.threads // across
        products = groups * machine.product_cycles(
            pixels, k // groups, round(share * problem.depth) + 2 * segments
        )
        weights = self.packed_weights(problem, machine) * machine.itemsize
        passes = down * ceil_div(ceil_div(pixels, down), self.block)
        streaming = machine.weight_cycles(weights, passes, weights / across)
        return math.hypot(products, streaming) + across * pixels * lowering


class ImplicitGemm(_Lowered):
    family = algorithm = "implicit_gemm"

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        return _taps(problem) * self._block(problem) * _POINTER + machine.block_bytes(0)

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        taps = _taps(problem)
        return self._cycles(problem, machine, taps, 2 * taps, _share_multiplied(problem))


class ImplicitRows(_Lowered):
    """A pointer for each row of the filter, not for each tap."""

    family = "implicit_gemm"
    algorithm = "implicit_rows"

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        if problem.groups > 1 or problem.dilation[1] > 1:
            return "it needs groups=1, and no dilation across"
        if problem.weight[1] > 32 or problem.weight[3] == 1:
            return "it needs at most 32 input channels, and a filter wider than 1"
        return None

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        block = self._block(problem)
        table = problem.weight[2] * block * _POINTER + machine.block_bytes(0)
        return table + machine.block_bytes(block * problem.depth)

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        return self._cycles(problem, machine, problem.weight[2], problem.weight[2])


class Im2col(_Lowered):
    family = algorithm = "im2col"

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        return "it needs groups=1" if problem.groups > 1 else None

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        row = machine.block_bytes(problem.depth) + _POINTER
        return self._block(problem) * row + machine.block_bytes(0)

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        copying = 6 * problem.weight[2] + 2 * problem.depth / machine.lanes
        return self._cycles(problem, machine, 1, copying)


class Im2win(_Lowered):
    """Builds its windows from either layout, and writes that layout."""

    family = algorithm = "im2win"
    layout = None

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        if problem.groups > 1:
            return "it needs groups=1"
        if problem.dilation[1] > 1 or problem.stride[1] > problem.weight[3]:
            return "its windows must be contiguous and touch: no dilation across, stride at most S"
        return None

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        _, c, r, s = problem.weight
        block, stride = self._block(problem), problem.stride[1]
        runs = min(block, block // problem.unpooled[3] + 2)
        windows = machine.block_bytes((block * stride + runs * (s - stride)) * r * c)
        turned = machine.block_bytes(block * machine.nr) if problem.layout == "nchw" else 0
        return windows + turned + block * _POINTER

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        _, c, r, _ = problem.weight
        copying = r * problem.stride[1] * (1 + 2 * c / machine.lanes)
        if problem.layout == "nchw":
            vectors = r * problem.stride[1] * ceil_div(c, machine.lanes)
            copying = 5 * (vectors + ceil_div(problem.weight[0], machine.lanes))
        return self._cycles(problem, machine, 1, copying)


class PlanarIm2col(NativeConv):
    """Computes in NCHW, with pixels across the vectors."""

    family = "im2col"
    algorithm = "im2col_planar"
    layout = "nchw"

    def __init__(self) -> None:
        super().__init__("planar")

    def packed_weights(self, problem: Conv2d, machine: Machine) -> int:
        return math.prod(problem.weight)

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        return machine.block_bytes(min(problem.depth, max(256, _taps(problem))) * machine.nr)

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        n, k, height, width = problem.unpooled
        products = machine.product_cycles(
            k, height * width, problem.depth, 1 + problem.depth // 256
        )
        runs = height * ceil_div(width, machine.lanes) * (1 if _taps(problem) == 1 else 5)
        gathering = runs * problem.depth * problem.groups * problem.stride[1] ** 2
        return n * (products + gathering)


def _pixels(problem: Conv2d) -> int:
    n, _, height, width = problem.unpooled
    return n * height * width


def _share_multiplied(problem: Conv2d) -> float:
    """A tile of MR pixels skips a tap that lies in the padding for all of them."""
    share = 1.0
    for axis, tile in enumerate((1, MR)):
        taps, stride = problem.weight[2 + axis], problem.stride[axis]
        outputs = problem.unpooled[2 + axis]
        for padding in problem.padding[axis]:
            # Tap by tap, the outputs that read padding fall evenly from this many to none.
            most = max(0.0, padding / stride - (tile - 1))
            reaching = min(taps, most * stride / problem.dilation[axis])
            share *= max(0.3, 1 - min(most, outputs) * (reaching + 1) / 2 / (taps * outputs))
    return share


def _taps(problem: Conv2d) -> int:
    return problem.weight[2] * problem.weight[3]


KERNELS = [
    ImplicitGemm(24, "pixels"),
    ImplicitGemm(96, "pixels"),
    ImplicitGemm(192, "channels"),
    ImplicitRows(192, "pixels", "rows"),
    Im2win(48, "pixels"),
    Im2win(96, "channels"),
    Im2col(48, "pixels"),
    PlanarIm2col(),
]
