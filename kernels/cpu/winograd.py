"""Fused Winograd: one template, by tile, tile block and parallel split."""

import math

from ..devices import Device
from ..operations import Conv2d
from ..winograd import Transform, transform
from .machine import MR, Machine, ceil_div, round_up
from .native_kernel import NativeConv, sliced_error

SPLITS = ("tiles", "channels", "images")
_SLICE_DEPTH = 256
_POINT = transform(1, 1)


class WinogradBase(NativeConv):
    """Tiles that are transformed by `down` along their height and by `across` along their width."""

    family = "winograd"
    exact = False
    form_tuning = 2

    def __init__(self, down: Transform, across: Transform, *variant: str) -> None:
        tile = f"f{down.outputs}" if down == across else f"f{down.outputs}x{across.outputs}"
        taps = "" if down.taps == across.taps == 3 else f"k{down.taps}x{across.taps}"
        super().__init__(tile + taps + ("s2" if down.stride == 2 else ""), *variant)
        self.down, self.across = down, across
        self.products = down.products * across.products

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        down, across = self.down, self.across
        if problem.weight[2:] != (down.taps, across.taps):
            return f"it needs a {down.taps}x{across.taps} filter"
        if problem.stride != (down.stride, across.stride):
            return f"it needs stride {down.stride}"
        if down.stride > 1 and problem.dilation != (1, 1):
            return "it cannot combine stride with dilation"
        if problem.dtype == "float64":
            return "it computes in float32"
        return None

    def error(self, problem: Conv2d) -> float:
        amplification = self.down.amplification * self.across.amplification
        # A tile's error does not shrink where padding leaves a sum with few of its terms.
        for taps, size, dilation in zip(
            problem.weight[2:], problem.input[2:], problem.dilation, strict=True
        ):
            amplification *= math.sqrt(taps / min(taps, max(1, size // dilation)))
        return sliced_error(problem.dtype, problem.weight[1], _SLICE_DEPTH, amplification)

    def pools(self, problem: Conv2d) -> bool:
        return self.down.outputs % 2 == self.across.outputs % 2 == 0

    def tiles(self, problem: Conv2d) -> int:
        n, _, *sizes = problem.unpooled
        for size, dilation, axis in zip(
            sizes, problem.dilation, (self.down, self.across), strict=True
        ):
            n *= ceil_div(ceil_div(size, dilation), axis.outputs) * min(dilation, size)
        return n

    def tile_scratch(self, problem: Conv2d, machine: Machine, block: int) -> int:
        block = min(block, round_up(self.tiles(problem), MR))
        inputs = machine.block_bytes(block * machine.padded(problem.input[1]))
        return self.products * (inputs + machine.block_bytes(block * machine.nr))

    def transform_cycles(self, problem: Conv2d, machine: Machine, channels: int) -> float:
        return 3.5 * self.products * self.tiles(problem) * ceil_div(channels, machine.lanes)


class Winograd(WinogradBase):
    algorithm = "winograd"

    def __init__(self, down: Transform, across: Transform, block: int, split: str) -> None:
        super().__init__(down, across, f"b{block}", split)
        self.block, self.split = block, split
        self.tuning = (down.outputs, across.outputs, block, SPLITS.index(split))

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        return self.tile_scratch(problem, machine, self.block)

    def packed_weights(self, problem: Conv2d, machine: Machine) -> int:
        taps = self.down.taps * self.across.taps
        return (
            super().packed_weights(problem, machine) // taps * len(self.down.G) * len(self.across.G)
        )

    def tasks(self, problem: Conv2d, machine: Machine) -> int | None:
        return problem.input[0] if self.split == "images" else None

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        k, c = problem.weight[:2]
        groups, tiles = problem.groups, self.tiles(problem)
        across = min(machine.threads, ceil_div(k, machine.nr)) if self.split == "channels" else 1
        down = machine.threads // across
        products = groups * self.products * machine.product_cycles(tiles, k // groups, c)
        weights = self.packed_weights(problem, machine) * machine.itemsize
        passes = down * ceil_div(ceil_div(tiles, down), self.block)
        scratch = self.scratch(problem, machine)
        streaming = machine.weight_cycles(weights, passes, weights + scratch)
        spills = machine.stream_cycles(passes * across * scratch, scratch)
        transforms = self.transform_cycles(
            problem, machine, across * c * groups + groups * machine.padded(k // groups)
        )
        return math.hypot(products, streaming) + transforms + spills


class Streamed(WinogradBase):
    """Transforms its 3x3 weights in registers, on every use."""

    algorithm = "winograd_streamed"
    _BLOCK = 12

    def __init__(self) -> None:
        super().__init__(transform(4, 3), transform(4, 3), "streamed")
        self.tuning = (4, 4, self._BLOCK)

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        reason = super().declines(problem, device)
        return reason or ("it needs groups=1" if problem.groups > 1 else None)

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        channels = machine.padded(problem.input[1]) + machine.lanes
        return machine.block_bytes(
            self.products * min(self._BLOCK, self.tiles(problem) + 3) * channels
        )

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        k, c = problem.weight[:2]
        tiles = self.tiles(problem)
        steps = 20 * tiles + 34 * ceil_div(tiles, machine.registers // 8)
        weights = self.packed_weights(problem, machine) * machine.itemsize
        streaming = machine.weight_cycles(weights, ceil_div(tiles, self._BLOCK), weights)
        transforms = self.transform_cycles(problem, machine, machine.threads * c + k)
        return math.hypot(steps * c * ceil_div(k, machine.lanes), streaming) + transforms


def _square(outputs: int, taps: int, stride: int, *variants: tuple[int, str]) -> list[Winograd]:
    axis = transform(outputs, taps, stride)
    return [Winograd(axis, axis, block, split) for block, split in variants]


# native/core/tiling.cpp instantiates the same shapes.
KERNELS = [
    *_square(2, 3, 1, (24, "tiles"), (54, "channels")),
    *_square(3, 3, 1, (54, "channels")),
    *_square(
        4, 3, 1, (12, "tiles"), (24, "tiles"), (54, "tiles"), (54, "channels"), (24, "images")
    ),
    Streamed(),
    *_square(5, 3, 1, (24, "tiles"), (54, "channels")),
    *_square(6, 3, 1, (12, "tiles"), (36, "tiles"), (54, "channels")),
    *_square(2, 5, 1, (54, "channels")),
    *_square(4, 5, 1, (24, "tiles"), (54, "channels")),
    *_square(2, 3, 2, (54, "channels")),
    *_square(4, 3, 2, (12, "tiles"), (54, "channels")),
    *_square(4, 5, 2, (12, "tiles")),
    *_square(4, 7, 2, (12, "tiles")),
    Winograd(_POINT, transform(2, 7), 96, "tiles"),
    Winograd(transform(2, 7), _POINT, 96, "tiles"),
    Winograd(_POINT, transform(6, 3), 54, "channels"),
    Winograd(transform(6, 3), _POINT, 54, "channels"),
]
