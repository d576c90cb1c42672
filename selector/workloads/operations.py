"""Other libraries' layers, of any rank and type, as entries of a workload."""

import re
from collections.abc import Sequence

from ...kernels.operations import Attention, Conv2d, Conv3d, ConvTranspose2d, Matmul
from ...kernels.operations.attention.arranging import Stacking
from ...kernels.operations.conv3d.problem import VOLUME_LAYOUT
from ...kernels.operations.matmul.broadcasting import broadcast
from .workload import Entry

BACKWARD = "backward pass"
RECURRENT = "recurrent layer"
ATTENTION = "fused attention"

_SPELLINGS = {
    "float32": "float32|float|fp32|f32|tf32",
    "float64": "float64|double|fp64|f64",
    "float16": "float16|half|fp16|f16",
    "bfloat16": "bfloat16|bfp16|bf16",
    "int8": r"(q?u?int|[su])8.*",
    "int16": r"(u?int|[su])16",
    "int4": r"(q?u?int|[su])4.*",
    "float8": r"(float|b?fp|b?f)8.*",
    "complex": ".*complex.*",
}
_COMPUTED = ("float32", "float64", "float16", "bfloat16")


def dtype_name(spelling: str) -> str:
    """Our name for any library's spelling of a type, or else the spelling."""
    spelling = spelling.lower()
    known = (name for name, pattern in _SPELLINGS.items() if re.fullmatch(pattern, spelling))
    return next(known, spelling[:40])


def convolution(
    input: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int,
    dtype: str,
    layout: str = "nchw",
) -> Entry:
    """A 1-D convolution becomes a 2-D one of height 1. `layout` is named as an image's is."""
    if len(weight) > 5:
        return f"{len(weight) - 2}-D convolution"
    if (dtype := dtype_name(dtype)) not in _COMPUTED:
        return f"{dtype} convolution"
    if len(weight) == 5:
        layout = VOLUME_LAYOUT[layout]
        return Conv3d(input, weight, stride, padding, dilation, groups, dtype, layout)
    if len(weight) == 3:
        input, weight = ((*shape[:2], 1, *shape[2:]) for shape in (input, weight))
        stride, dilation = (1, *stride), (1, *dilation)
        padding = padding if isinstance(padding, str) else ((0, 0), *padding)
    return Conv2d(input, weight, stride, padding, dilation, groups, dtype, layout)


def transposed_convolution(
    input: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    dtype: str,
    layout: str = "nchw",
) -> Entry:
    """A 1-D one has height 1. `weight` starts with the input's channels, as in PyTorch."""
    if len(weight) > 4:
        return f"{len(weight) - 2}-D transposed convolution"
    if (dtype := dtype_name(dtype)) not in _COMPUTED:
        return f"{dtype} transposed convolution"
    if any(min(sides) < 0 for sides in padding):
        return "convolution with negative padding"
    if len(weight) == 3:
        input, weight = ((*shape[:2], 1, *shape[2:]) for shape in (input, weight))
        stride, dilation = (1, *stride), (1, *dilation)
        padding, output_padding = ((0, 0), *padding), (0, *output_padding)
    geometry = stride, padding, output_padding, groups, dilation
    return ConvTranspose2d(input, weight, *geometry, dtype, layout)


def cropping(before: int, after: int, stride: int) -> tuple[tuple[int, int], int]:
    """The padding and output padding of an axis, as PyTorch would spell them if it can.

    Other libraries crop less at the end, or a negative amount, where PyTorch has output padding.
    """
    if 0 < before - after < stride:
        return (before, before), before - after
    return ((before, 0), -after) if -stride < after < 0 else ((before, after), 0)


def product(
    a: Sequence[int],
    b: Sequence[int],
    dtype: str,
    trans_a: bool = False,
    trans_b: bool = False,
    constant_b: bool = False,
) -> Entry:
    """Broadcasts as numpy.matmul does. A stack times one matrix is one tall product."""
    if (dtype := dtype_name(dtype)) not in _COMPUTED:
        return f"{dtype} product"
    shapes = broadcast(tuple(a), tuple(b))
    if len(b) <= 2 and not trans_a:
        shapes = shapes.folded()
    m, n, k, batch = shapes.m, shapes.n, shapes.k, shapes.batch
    return Matmul(m, n, k, batch, trans_a, trans_b, dtype, constant_b=constant_b)


def attention(
    q: tuple[int, ...],
    k: tuple[int, ...],
    v: tuple[int, ...],
    mask: bool,
    causal: bool,
    scale: float | None,
    dtype: str,
    layout: str,
) -> Entry:
    """Broadcasts as PyTorch's function does."""
    if (dtype := dtype_name(dtype)) not in _COMPUTED:
        return f"{dtype} attention"
    stacking = Stacking.of(q, k, v)
    key, value = (stacking.four_axes(shape, stacking.key_heads) for shape in (k, v))
    query = stacking.four_axes(q, stacking.heads)
    return Attention(query, key, value, mask, causal, scale, dtype, layout)
