"""Other libraries' convolutions and products, of any rank and type, as entries of a workload."""

import itertools
import math
import re
from collections.abc import Sequence

from ...kernels.operations import Conv2d, Matmul
from .workload import Entry

BACKWARD = "backward pass"
THREE_D = "3-D convolution"
TRANSPOSED = "transposed convolution"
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
    """A 1-D convolution becomes a 2-D one of height 1."""
    if len(weight) > 4:
        return THREE_D
    if (dtype := dtype_name(dtype)) not in _COMPUTED:
        return f"{dtype} convolution"
    if len(weight) == 3:
        input, weight = ((*shape[:2], 1, *shape[2:]) for shape in (input, weight))
        stride, dilation = (1, *stride), (1, *dilation)
        padding = padding if isinstance(padding, str) else ((0, 0), *padding)
    return Conv2d(input, weight, stride, padding, dilation, groups, dtype, layout)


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
    *a_stack, m, k = (1, *a) if len(a) == 1 else a
    *b_stack, depth, n = (*b, 1) if len(b) == 1 else b
    axes = list(itertools.zip_longest(a_stack[::-1], b_stack[::-1], fillvalue=1))
    if k != depth or any(1 not in pair and pair[0] != pair[1] for pair in axes):
        raise ValueError(f"shapes {tuple(a)} and {tuple(b)} cannot be multiplied")
    batch = math.prod(right if left == 1 else left for left, right in axes)
    if not b_stack and not trans_a:
        m, batch = batch * m, 1
    return Matmul(m, n, k, batch, trans_a, trans_b, dtype, constant_b=constant_b)
