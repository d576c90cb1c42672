"""Memory order of arrays."""

from .dtypes import ITEMSIZE
from .kernel import Array
from .problems import Operand, Shape

_CHANNELS_LAST = {"nhwc": (0, 2, 3, 1), "ndhwc": (0, 2, 3, 4, 1)}


def dense_strides(shape: Shape, itemsize: int, layout: str = "nchw") -> Shape:
    """Byte strides of a row-major array, or of a channels-last image or volume."""
    return _strides(shape, itemsize, _CHANNELS_LAST.get(layout))


def strides_of(operand: Operand) -> Shape:
    """Byte strides of a dense array in the operand's memory order."""
    return _strides(operand.shape, ITEMSIZE[operand.dtype], operand.order)


def _strides(shape: Shape, itemsize: int, order: Shape | None) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def has_strides(array: Array, strides: Shape) -> bool:
    """Whether the strides match on every axis on which they matter."""
    actual = array.strides
    return actual == strides or all(
        size == 1 or has == wanted
        for size, has, wanted in zip(array.shape, actual, strides, strict=True)
    )


def layout_of(array: Array) -> str:
    """The layout that an (N, C, H, W) or (N, C, D, H, W) array has, or is nearest to."""
    shape, strides = array.shape, array.strides
    planar, last = ("nchw", "nhwc") if len(shape) == 4 else ("ncdhw", "ndhwc")
    axis = len(shape) - 1  # The innermost that has more than one pixel, if any has.
    while axis > 2 and shape[axis] == 1:
        axis -= 1
    channel = abs(strides[1])
    if shape[1] == 1:  # Dense in both layouts: only the idle stride tells which was meant.
        return last if channel == array.itemsize and shape[axis] > 1 else planar
    return last if 0 < channel < abs(strides[axis]) else planar


def is_transposed(matrices: Array) -> bool:
    """Whether the last two axes are column-major, and not row-major as well."""
    rows, columns = matrices.shape[-2:]
    row, column = matrices.strides[-2:]
    return bool(rows > 1 and columns > 1 and row == matrices.itemsize != column)


def is_blas_ready(matrices: Array) -> bool:
    """Whether a stack of matrices has contiguous rows that follow each other without overlap."""
    batch, rows, columns = matrices.shape
    matrix, row, column = matrices.strides
    return bool(
        (columns == 1 or column == matrices.itemsize)
        and (rows == 1 or row >= columns * matrices.itemsize)
        and (batch == 1 or matrix >= 0)
    )
