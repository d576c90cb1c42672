"""What a model sees of a problem. native/features.h computes it.

Trees do not care about scale, so nothing is normalised. A stored model lists the names that it was
trained on: features may be appended, but never changed, reordered or removed.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..kernels.dtypes import ITEMSIZE
from ..kernels.operations import Conv2d, Matmul
from ..kernels.problems import Problem
from . import _forest

_PRODUCT = """rows columns depth count flops bytes intensity itemsize bfloat16
    rows_alignment columns_alignment depth_alignment columns_fill_16 columns_fill_64 rows_fill_64
    waves_64 last_wave_64 waves_128 last_wave_128 tile_fill_128"""

NAMES = {
    "conv2d": f"""{_PRODUCT} n c h w k r s stride_h stride_w pad_h pad_w dilation groups nhwc
    max_pool group_c taps out_h out_w pixels input_bytes weight_bytes output_bytes n_alignment
    c_alignment pixels_alignment channel_ratio channel_mean tiles_2 tiles_4 tiles_6
    fill_2 fill_3 fill_4 fill_5 fill_6 fill_6_to_4 fill_5_to_4 fill_5_to_6 column_bytes
    image_flops image_bytes image_outputs outputs lowered depth_to_rows columns_to_rows
    depth_to_columns pixels_to_n depth_to_pixels columns_to_pixels area aspect tap_flops n_c n_k
    coverage pixels_fill_64 c_fill_8 columns_fill_32 taps_fill_3 taps_fill_2 channel_alignment
    """.split(),
    "matmul": f"""{_PRODUCT} trans_a trans_b constant_b a_size b_size c_size volume smallest largest
    depth_ratio aspect""".split(),
}


def feature_row(p: Problem, units: int) -> bytes:
    """`units` is the device's threads or multiprocessors, or 0 if that is not known."""
    size, bfloat16 = ITEMSIZE[p.dtype], p.dtype == "bfloat16"
    if isinstance(p, Conv2d):
        return _forest.conv_features(
            p.input,
            p.weight,
            p.unpooled,
            p.stride,
            p.padding,
            p.dilation,
            p.groups,
            p.layout == "nhwc",
            p.max_pool,
            size,
            bfloat16,
            units,
        )
    assert isinstance(p, Matmul)
    sizes = p.batch, p.m, p.n, p.k
    return _forest.matmul_features(sizes, p.trans_a, p.trans_b, p.constant_b, size, bfloat16, units)


def feature_matrix(op: str, problems: Iterable[Problem], units: int) -> NDArray[np.float32]:
    rows = b"".join(feature_row(problem, units) for problem in problems)
    return np.frombuffer(rows, np.float32).reshape(-1, len(NAMES[op]))
