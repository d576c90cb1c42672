"""The operators that winograd.cu gives: fused, fused with the channels split, and staged."""

import functools
import math
from typing import Any, NamedTuple

from ..devices import Device
from ..dtypes import ITEMSIZE, UNIT_ROUNDOFF
from ..operations import Conv2d
from ..winograd import header, transform
from . import costs, cublas, tiling
from .arrays import GpuArray, chunk, empty
from .base import exceeds
from .convolution import ConvKernel, Convolve, images_per_pass, in_passes, is_planar
from .costs import ceil_div, round_up
from .driver import CHUNK_BYTES
from .elementwise import NO_EPILOGUE, Epilogue, dense_copy, finish, finish_ms
from .maths import HALVES, MMA, SIMT, TF32, TF32X3, Math, vendor_math
from .programs import CTYPE, Divisor, Int, Long, Pointer, Program, Word, divisor, instance
from .snapshots import Weights
from .tiling import Extent, Tiling
from .windows import Images, Sliding, Windows, grouped, images_of

_TILES = 32
# A block's tiles as (images, down, across). The first overlaps most, the last fits small images.
_PATCHES = ((1, 4, 8), (2, 4, 4), (8, 2, 2))
_MIN_STEPS_PER_PART = 4

Patch = tuple[int, int, int]


class Transformed(NamedTuple):
    data: Pointer
    lines: Long
    length: Long


class FilterBank(NamedTuple):
    data: Pointer
    filters: Word
    channels: Word


class Schedule(NamedTuple):
    weights: Pointer
    part_stride: Long
    filter_tiles: Divisor
    patches: Divisor
    steps: Int
    part_steps: Int
    positions: Int


@functools.cache
def _program(kind: str, outputs: int, records: tuple[Any, ...], shared_bytes: int = 0) -> Program:
    generated = header([transform(outputs, 3)], "DEVICE").removeprefix("#pragma once\n")
    return Program("winograd.cu", kind, records, shared_bytes=shared_bytes, generated=generated)


def _transformed(matrices: GpuArray) -> Transformed:
    return Transformed(matrices.address, matrices.shape[1], matrices.shape[2])


class Winograd(ConvKernel):
    family = "winograd"
    exact = False
    pools = True

    def __init__(self, form: str, outputs: int, *variant: str) -> None:
        super().__init__(form, f"f{outputs}", *variant)
        self._outputs, self._positions = outputs, (outputs + 2) ** 2

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        shape = (*problem.weight[2:], *problem.stride, *problem.dilation, problem.groups)
        if shape != (3, 3, 1, 1, 1, 1, 1):
            return "it takes 3x3 filters with no stride, dilation or groups"
        if problem.dtype == "float64":
            return "it transforms in float32, which is too coarse for float64"
        if problem.dtype in HALVES and self._outputs > 2:
            return f"F({self._outputs}) is not accurate enough for {problem.dtype}"
        return None

    def _error(self, problem: Conv2d, product: Math) -> float:
        """Half types round both transformed operands."""
        amplification = transform(self._outputs, 3).amplification ** 2
        rounding = 0.5 * UNIT_ROUNDOFF[problem.dtype] * amplification
        return product.error(problem.dtype, problem.input[1], amplification) + rounding

    def estimate_prepare_ms(self, problem: Conv2d, device: Device) -> float:
        nbytes = problem.weight[0] * problem.weight[1] * self._positions * ITEMSIZE[problem.dtype]
        return 2 * costs.pass_ms(device, 2 * nbytes)

    def _sliding(self, problem: Conv2d, down: int = 1, across: int = 1) -> Sliding:
        """A window for every `down` x `across` tiles."""
        sliding, steps = Sliding.of(problem), (self._outputs * down, self._outputs * across)
        counts = ceil_div(sliding.counts[0], steps[0]), ceil_div(sliding.counts[1], steps[1])
        return sliding._replace(stride=steps, counts=counts)

    def _filters(self, weight: GpuArray, filters: int, channels: int) -> GpuArray:
        """(position, filters, channels), filled up with zeros."""
        matrices = empty((self._positions, filters, channels), weight.dtype)
        stage = instance("FilterStage", CTYPE[weight.dtype], self._outputs)
        bank = FilterBank(weight.address, weight.shape[0], weight.shape[1])
        program = _program(stage, self._outputs, (FilterBank, Transformed))
        program.cover(filters * channels, bank, _transformed(matrices))
        return matrices


class Fused(Winograd):
    """Its name gives a block's share as tiles by filters."""

    def __init__(self, outputs: int, product: Math, filters: int, form: str = "fused") -> None:
        super().__init__(form, outputs, product.name, f"{_TILES}x{filters}")
        self._math, self._width = product, filters
        self._chunks = 2 if product.tensor_unit else 1

    def _shared_bytes(self, patch: Patch) -> int:
        """As winograd.cu pads it."""
        (images, down, across), m = patch, self._outputs
        image_pitch = ((m * down + 2) * (m * across + 2 + (m == 4)) + 1) // 4 * 4 + 2
        slots = (images * image_pitch + 3) // 8 * 8 + 4
        return 2 * self._chunks * CHUNK_BYTES * (self._positions * (_TILES + self._width) + slots)

    def _patches(self, problem: Conv2d, patch: Patch) -> int:
        counts = self._sliding(problem, *patch[1:]).counts
        return ceil_div(problem.input[0], patch[0]) * math.prod(counts)

    def _patch(self, problem: Conv2d, device: Device) -> Patch:
        """The shape that wastes the fewest tiles, of those that fit."""
        fitting = [patch for patch in _PATCHES if not exceeds(device, self._shared_bytes(patch))]
        return min(fitting or _PATCHES, key=lambda patch: self._patches(problem, patch))

    def _blocks(self, problem: Conv2d, device: Device) -> int:
        patches = self._patches(problem, self._patch(problem, device))
        return patches * ceil_div(problem.weight[0], self._width)

    def _steps(self, problem: Conv2d) -> int:
        return ceil_div(problem.input[1], self._chunks * chunk(problem.dtype))

    def _parts(self, problem: Conv2d, device: Device) -> int:
        return 1

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        if reason := super().refuses(problem, device) or self._math.declines(problem.dtype, device):
            return reason
        if self._math == SIMT and problem.dtype != "float32":
            return f"it takes float32, not {problem.dtype}"
        shared_bytes = self._shared_bytes(self._patch(problem, device))
        return exceeds(device, shared_bytes, self._blocks(problem, device))

    def scratch(self, problem: Conv2d, device: Device) -> int:
        parts = self._parts(problem, device)
        return tiling.parts_bytes(parts, math.prod(problem.unpooled), problem.dtype)

    def arithmetic(self, problem: Conv2d) -> str:
        return self._math.arithmetic(problem.dtype)

    def error(self, problem: Conv2d) -> float:
        return self._error(problem, self._math)

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        parts, dtype = self._parts(problem, device), problem.dtype
        blocks = costs.whole_waves(device, self._blocks(problem, device) * parts)
        # Filling the pipeline and finishing the sums are counted as six more steps.
        depth = (ceil_div(self._steps(problem), parts) + 6) * self._chunks * chunk(dtype)
        flops = 2 * blocks * self._positions * _TILES * self._width * depth
        share = (
            self._math.share * (0.4 if self._math.tensor_unit else 0.7) * (self._width / 64) ** 0.25
        )
        products = costs.roofline_ms(device, flops, self._math.unit(dtype), share, problem.nbytes)
        return products + finish_ms(device, parts, math.prod(problem.unpooled))

    def _fused_program(self, problem: Conv2d, patch: Patch, aligned: bool) -> Program:
        kind = instance(
            "Fused", CTYPE[problem.dtype], CTYPE[problem.dtype] if self.pools else "float",
            self._math.product, self._outputs, instance("Patch", self._outputs, *patch),
            self._width, self._chunks,
            is_planar(problem), aligned, problem.max_pool and self.pools,
        )  # fmt: skip
        records = (Windows, Schedule, Images, Epilogue)
        return _program(kind, self._outputs, records, self._shared_bytes(patch))

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        patch, parts = self._patch(problem, device), self._parts(problem, device)
        sliding, patches = self._sliding(problem, *patch[1:]), self._patches(problem, patch)
        self._fused_program(problem, patch, sliding.is_aligned()).load()
        tiles, steps = ceil_div(problem.weight[0], self._width), self._steps(problem)
        step = (self._chunks, chunk(problem.dtype))

        def in_blocks(weight: GpuArray) -> GpuArray:
            plain = self._filters(weight, tiles * self._width, steps * math.prod(step))
            plain = plain.reshape(self._positions, tiles, self._width, steps, *step)
            return dense_copy(plain.transpose(1, 3, 0, 4, 2, 5))

        blocks = weights.formed(("fused", self._outputs, self._width, self._chunks), in_blocks)
        counts = divisor(tiles), divisor(patches), steps, ceil_div(steps, parts)

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            sums, to, fused = y, y, epilogue
            if parts > 1:
                sums, fused = empty((parts, y.size), "float32"), NO_EPILOGUE
                to = sums.view(
                    [(size, 4 * step) for size, step in zip(y.shape, y.steps, strict=True)]
                )
            self._fused_program(problem, patch, sliding.is_aligned(x.address)).launch(
                tiles * patches * parts,
                sliding.over(grouped(x, 1))._replace(count=patches),
                Schedule(blocks.address, y.size, *counts, self._positions),
                images_of(to, problem, fused, self._outputs),
                fused,
            )
            if parts > 1:
                finish(y, sums, epilogue, 1)

        return convolve


class SplitChannels(Fused):
    """For small batches: blocks take parts of the channels, and a second pass adds them up."""

    pools = False

    def __init__(self, outputs: int, product: Math, filters: int) -> None:
        super().__init__(outputs, product, filters, "split_c")

    def _parts(self, problem: Conv2d, device: Device) -> int:
        steps, wanted = (
            self._steps(problem),
            device.threads // max(1, self._blocks(problem, device)),
        )
        parts = max(1, min(wanted, steps // _MIN_STEPS_PER_PART))
        return ceil_div(steps, ceil_div(steps, parts))

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        if reason := super().refuses(problem, device):
            return reason
        if self._parts(problem, device) == 1:
            return "it is for many channels with too few tiles to fill the GPU"
        return None


class Staged(Winograd):
    """The transforms are passes of their own, around a batched product: ours, or else cuBLAS's."""

    replays = False

    def __init__(self, outputs: int, tile: Tiling | None = None) -> None:
        super().__init__("staged", outputs, *(tile.variant if tile else ("cublas",)))
        self._tiling = tile

    def _math(self, dtype: str) -> Math:
        return self._tiling.math if self._tiling else vendor_math(dtype, tf32=False)

    def _extent(self, problem: Conv2d, images: int) -> Extent:
        """Tiles by filters. Whichever axes are contiguous in an operand are whole chunks long."""
        tiles, width = images * math.prod(self._sliding(problem).counts), chunk(problem.dtype)
        tiles = round_up(tiles, width if is_planar(problem) else 1)
        filters, channels, _, _ = problem.weight
        return Extent(self._positions, tiles, filters, round_up(channels, width), problem.dtype)

    def _bytes(self, problem: Conv2d, images: int) -> int:
        """Of the transformed inputs and the products."""
        positions, tiles, filters, channels, dtype = self._extent(problem, images)
        return positions * tiles * (channels * ITEMSIZE[dtype] + 4 * filters)

    def _pass_images(self, problem: Conv2d) -> int:
        return images_per_pass(problem, self._bytes(problem, 1))

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        if reason := super().refuses(problem, device):
            return reason
        if self._tiling is None:
            return self._math(problem.dtype).declines(problem.dtype, device)
        extent = self._extent(problem, self._pass_images(problem))
        return self._tiling.declines(extent, device, (True, not is_planar(problem)))

    def scratch(self, problem: Conv2d, device: Device) -> int:
        library = 0 if self._tiling else cublas.workspace_bytes(device)
        return self._bytes(problem, self._pass_images(problem)) + library

    def arithmetic(self, problem: Conv2d) -> str:
        return self._math(problem.dtype).arithmetic(problem.dtype)

    def error(self, problem: Conv2d) -> float:
        return self._error(problem, self._math(problem.dtype))

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        images = problem.input[0]
        extent, nbytes = self._extent(problem, images), self._bytes(problem, images)
        transforms = 2 * costs.pass_ms(device, (problem.nbytes + nbytes) / 2)
        if self._tiling:
            return transforms + self._tiling.estimate_ms(extent, device, nbytes)
        return transforms + cublas.gemm_ms(device, extent)

    def _multiply(self, a: GpuArray, b: GpuArray, c: GpuArray, trans_b: bool) -> None:
        if self._tiling:
            self._tiling.multiply(a, b, c, NO_EPILOGUE, (False, trans_b))
        else:
            cublas.gemm(a, b, c, (False, trans_b))

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        sliding, planar, m = self._sliding(problem), is_planar(problem), self._outputs
        form = (CTYPE[problem.dtype], m, planar)
        forward = _program(instance("InputStage", *form), m, (Windows, Transformed)).load()
        records = (Windows, Transformed, Images, Epilogue)
        back = _program(instance("OutputStage", *form, problem.max_pool), m, records).load()
        if self._tiling:
            self._tiling.matrix_program(problem.dtype, False, not planar, True).load()
        else:
            cublas.load()
        positions, _, filters, channels, _ = self._extent(problem, 1)
        matrices = weights.formed(
            ("staged", m), lambda each: self._filters(each, filters, channels)
        )

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            windows, tiles = sliding.over(grouped(x, 1)), self._extent(problem, x.shape[0]).rows
            inputs, sums = (
                empty((positions, size, tiles) if planar else (positions, tiles, size), dtype)
                for size, dtype in ((channels, x.dtype), (filters, "float32"))
            )
            forward.cover(tiles * channels, windows, _transformed(inputs))
            if planar:
                self._multiply(matrices, inputs, sums, trans_b=False)
            else:
                self._multiply(inputs, matrices.swapaxes(1, 2), sums, trans_b=True)
            images = images_of(y, problem, epilogue, m)
            back.cover(tiles * filters, windows, _transformed(sums), images, epilogue)

        return in_passes(convolve, self._pass_images(problem))


KERNELS = (
    Fused(2, SIMT, 64),
    Fused(4, SIMT, 32),
    Fused(2, MMA, 64),
    Fused(2, MMA, 32),
    Fused(2, TF32, 32),
    Fused(2, TF32X3, 32),
    Fused(4, TF32X3, 32),
    SplitChannels(2, SIMT, 64),
    SplitChannels(2, MMA, 32),
    Staged(2),
    Staged(4),
    Staged(4, tiling.TF32X3_128),
)
