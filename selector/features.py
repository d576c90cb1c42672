"""What a model sees of a problem.

Trees do not care about scale, so nothing is normalised. A stored model lists the names that it was
trained on: features may be appended, but never changed, reordered or removed.
"""

from ..kernels.dtypes import ITEMSIZE
from ..kernels.problems import Conv2d, Matmul, Problem

_PRODUCT = """rows columns depth count flops bytes intensity itemsize bfloat16
    rows_alignment columns_alignment depth_alignment columns_fill_16 columns_fill_64 rows_fill_64
    waves_64 last_wave_64 waves_128 last_wave_128 tile_fill_128"""

NAMES = {
    "conv2d": f"""{_PRODUCT} n c h w k r s stride_h stride_w pad_h pad_w dilation groups nhwc
    max_pool group_c taps out_h out_w pixels input_bytes weight_bytes output_bytes n_alignment
    c_alignment pixels_alignment channel_ratio channel_mean tiles_2 tiles_4 tiles_6
    fill_2 fill_3 fill_4 fill_5 fill_6 fill_6_to_4 fill_5_to_4 fill_5_to_6 column_bytes""".split(),
    "matmul": f"""{_PRODUCT} trans_a trans_b constant_b a_size b_size c_size volume smallest largest
    depth_ratio aspect""".split(),
}


def features(problem: Problem, units: int) -> list[float]:
    """`units` is the device's threads or multiprocessors, or 0 if that is not known."""
    if isinstance(problem, Conv2d):
        return _conv(problem, units or 1)
    return _matmul(problem, units or 1)


def _product(
    m: int, n: int, k: int, count: int, nbytes: int, dtype: str, units: int
) -> list[float]:
    """Of the equivalent batch of products. A wave is one tile of the result for each unit."""
    flops = 2.0 * m * n * k * count
    down_64, across_64 = (m + 63) >> 6, (n + 63) >> 6
    area_128 = ((m + 127) >> 7) * ((n + 127) >> 7)
    tiles_64, tiles_128 = count * down_64 * across_64, count * area_128
    return [
        m,
        n,
        k,
        count,
        flops,
        nbytes,
        flops / nbytes,
        ITEMSIZE[dtype],
        dtype == "bfloat16",
        m & -m,
        n & -n,
        k & -k,
        n / ((n + 15) & -16),
        n / (64 * across_64),
        m / (64 * down_64),
        tiles_64 / units,
        ((tiles_64 - 1) % units + 1) / units,
        tiles_128 / units,
        ((tiles_128 - 1) % units + 1) / units,
        m * n / (16384 * area_128),
    ]


def _conv(p: Conv2d, units: int) -> list[float]:
    n, c, h, w = p.input
    k, group_c, r, s = p.weight
    _, _, out_h, out_w = p.unpooled
    n = n or 1
    groups, itemsize, pixels = p.groups, ITEMSIZE[p.dtype], out_h * out_w
    group_k, depth = k // groups, group_c * r * s
    x_bytes, w_bytes = n * c * h * w * itemsize, k * depth * itemsize
    y_bytes = n * k * pixels * itemsize
    # A dilated convolution is tiled as that many interleaved smaller ones.
    dilation_h, dilation_w = p.dilation
    down, across = (out_h - 1) // dilation_h, (out_w - 1) // dilation_w
    phases = dilation_h * dilation_w
    tiles_2, tiles_3, tiles_4, tiles_5, tiles_6 = [
        (down // size + 1) * (across // size + 1) * phases for size in (2, 3, 4, 5, 6)
    ]
    return [
        *_product(n * pixels, group_k, depth, groups, x_bytes + w_bytes + y_bytes, p.dtype, units),
        n,
        c,
        h,
        w,
        k,
        r,
        s,
        *p.stride,
        p.padding[0][0],
        p.padding[1][0],
        phases,
        groups,
        p.layout == "nhwc",
        p.max_pool,
        group_c,
        r * s,
        out_h,
        out_w,
        pixels,
        x_bytes,
        w_bytes,
        y_bytes,
        n & -n,
        group_c & -group_c,
        pixels & -pixels,
        group_k / group_c,
        group_c * group_k / (group_c + group_k),
        n * tiles_2,
        n * tiles_4,
        n * tiles_6,
        pixels / (4 * tiles_2),
        pixels / (9 * tiles_3),
        pixels / (16 * tiles_4),
        pixels / (25 * tiles_5),
        pixels / (36 * tiles_6),
        tiles_4 / tiles_6,
        tiles_4 / tiles_5,
        tiles_6 / tiles_5,
        pixels * depth * groups * itemsize,
    ]


def _matmul(p: Matmul, units: int) -> list[float]:
    m, n, k = p.m or 1, p.n or 1, p.k or 1
    return [
        *_product(m, n, k, p.batch or 1, p.nbytes or 1, p.dtype, units),
        p.trans_a,
        p.trans_b,
        p.constant_b,
        m * k,
        k * n,
        m * n,
        m * n * k,
        min(m, n, k),
        max(m, n, k),
        k * k / (m * n),
        m / n,
    ]
