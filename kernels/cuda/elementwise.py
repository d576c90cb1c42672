"""Copies, and the epilogue for sums that were stored without it."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ..devices import Device
from ..kernel import ACTIVATIONS, Constants
from . import costs
from .arrays import GpuArray, address_of, empty, merged_axes, quad
from .driver import CHUNK_BYTES
from .programs import CTYPE, Int, Long, Pointer, Program, instance

_MAX_RANK = 6
_Axes = Annotated[Sequence[Long], _MAX_RANK]


class Transfer(NamedTuple):
    target: Pointer
    source: Pointer
    elements: Long
    sizes: _Axes
    target_strides: _Axes
    source_strides: _Axes
    rank: Int


class Epilogue(NamedTuple):
    bias: Pointer
    residual: Pointer
    activation: Int


class Partials(NamedTuple):
    sums: Pointer
    result: Pointer
    elements: Long
    plane: Long
    channels: Long
    parts: Int


class Block(NamedTuple):
    data: Pointer
    batch_stride: Long
    row_stride: Long


NO_EPILOGUE = Epilogue(0, 0, -1)


def block_of(matrices: GpuArray) -> Block:
    return Block(matrices.address, *matrices.steps[:2])


def epilogue_of(constants: Constants, residual: GpuArray | None = None) -> Epilogue:
    activation = -1 if constants.activation is None else ACTIVATIONS.index(constants.activation)
    return Epilogue(address_of(constants.bias), address_of(residual), activation)


def copy(target: GpuArray, source: GpuArray) -> None:
    """Copies between arrays of one dtype that do not overlap, in the widest unit that fits."""
    if target.size == 0:
        return
    source = source.broadcast(target.shape)
    order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    target, source = (
        array.view([*array.transpose(order).axes(), (array.itemsize, 1)])
        for array in (target, source)
    )
    (run, _), *axes = merged_axes(target, source)
    outer = (stride for _, strides in axes for stride in strides)
    unit = math.gcd(CHUNK_BYTES, run, target.address, source.address, *outer)
    if run > unit or not axes:
        axes.insert(0, (run // unit, (unit, unit)))
    _copy_units(unit, target.address, source.address, axes)


def _copy_units(
    unit: int, target: int, source: int, axes: list[tuple[int, tuple[int, ...]]]
) -> None:
    if len(axes) > _MAX_RANK:
        size, (target_stride, source_stride) = axes[-1]
        for i in range(size):
            _copy_units(unit, target + i * target_stride, source + i * source_stride, axes[:-1])
        return
    rows = [(size, *strides) for size, strides in axes] + [(1, 0, 0)] * (_MAX_RANK - len(axes))
    sizes, target_strides, source_strides = (list(column) for column in zip(*rows, strict=True))
    count = math.prod(sizes)
    transfer = Transfer(target, source, count, sizes, target_strides, source_strides, len(axes))
    Program("elementwise.cu", instance("Copy", unit), (Transfer,)).cover(count, transfer)


def dense_copy(source: GpuArray, layout: str = "nchw") -> GpuArray:
    target = empty(source.shape, source.dtype, layout)
    copy(target, source)
    return target


@functools.cache
def _finish_program(dtype: str, part_dtype: str, width: int) -> Program:
    finishing = instance("Finish", CTYPE[dtype], CTYPE[part_dtype], width)
    return Program("elementwise.cu", finishing, (Partials, Epilogue))


def finish(result: GpuArray, sums: GpuArray, epilogue: Epilogue, channel_axis: int) -> None:
    """result = epilogue(sums). `sums` is `result` itself, or dense parts in its memory order."""
    if sums is result and epilogue == NO_EPILOGUE:
        return
    count, channels = result.size, result.shape[channel_axis]
    plane = result.steps[channel_axis] or count
    width = quad(result.dtype)
    addresses = math.gcd(sums.address, result.address, epilogue.residual)
    if (channels if plane == 1 else plane) % width or addresses % CHUNK_BYTES:
        width = 1
    partials = Partials(sums.address, result.address, count, plane, channels, sums.size // count)
    _finish_program(result.dtype, sums.dtype, width).cover(count // width, partials, epilogue)


def finish_ms(device: Device, parts: int, elements: int) -> float:
    """The cost of adding up parts, which a kernel that makes one does not pay."""
    return 0.0 if parts == 1 else costs.pass_ms(device, 8 * parts * elements)
