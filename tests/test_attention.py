"""`attention` as callers use it, against PyTorch's function in float64."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.dtypes import DEFAULT_MAX_ERROR, spelled

OURS = ["cpu.attention.tiled", "cpu.attention.plain", "cpu.attention.rows", "cpu.attention.direct"]


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def pytorch(q, k, v, mask=None, causal=False, scale=None):
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.double()
    grouped = min(q.ndim, k.ndim) > 2 and q.shape[-3] > k.shape[-3] > 1
    return scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def assert_as_pytorch(q, k, v, *others, kernel=None, **options):
    result = kp.attention(q, k, v, *others, kernel=kernel, **options)
    expected = pytorch(q, k, v, *others, **options)
    assert (result.shape, result.dtype) == (expected.shape, q.dtype)
    budget = DEFAULT_MAX_ERROR[spelled(q.dtype)]
    assert (result.double() - expected).norm() <= budget * expected.norm()
    return result


@settings(max_examples=120)
@given(st.data())
def test_any_shape_mask_and_memory_order(data):
    def size(most):
        return data.draw(st.integers(1, 4) | st.integers(1, most))

    batch, key_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    queries, keys, width = size(300), size(300), size(70)
    dtype = data.draw(st.sampled_from([torch.float32] * 3 + [torch.float16, torch.bfloat16]))

    def tokens(heads, count, width, seed):
        if data.draw(st.booleans()):
            return normal(batch, count, heads, width, dtype=dtype, seed=seed).transpose(1, 2)
        return normal(batch, heads, count + 3, width, dtype=dtype, seed=seed)[:, :, :count]

    q, k = tokens(key_heads * group, queries, width, 1), tokens(key_heads, keys, width, 2)
    v = tokens(key_heads, keys, data.draw(st.sampled_from([width, size(70)])), 3)
    kind = data.draw(st.sampled_from(["none", "causal", "added", "boolean"]))
    scores = (batch, key_heads * group, queries, keys)
    mask = normal(*(data.draw(st.sampled_from([1, whole])) for whole in scores), dtype=dtype)
    mask = {"added": mask, "boolean": mask > -0.5}.get(kind)
    assert_as_pytorch(q, k, v, mask, kind == "causal", kernel=data.draw(st.sampled_from(OURS)))


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 3)],
        [(4, 5, 8), (4, 7, 8), (4, 7, 8)],
        [(2, 3, 4, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8)],
        [(2, 4, 5, 8), (7, 8), (1, 4, 7, 8)],
        [(1, 1, 5, 8), (3, 4, 7, 8), (3, 4, 7, 8)],
    ],
)
def test_other_ranks_broadcast_as_in_pytorch(shapes):
    q, k, v = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
    result = assert_as_pytorch(q, k, v, scale=0.2)
    assert_as_pytorch(q, k, v, normal(*result.shape[:-2], 1, 7) > -1)
    out = np.full(result.shape, np.nan, np.float32)
    assert kp.attention(q.numpy(), k.numpy(), v.numpy(), scale=0.2, out=out) is out
    np.testing.assert_allclose(out, result, atol=1e-6)


@pytest.mark.parametrize("kernel", [*OURS, "cpu.vendor.torch_attention"])
def test_hidden_keys_large_scores_and_nan(kernel):
    q, k, v = (normal(1, 2, 150, 16, seed=seed) for seed in range(3))
    seen = normal(150, 150) > 0
    seen[3], seen[4, :140] = False, False
    result = assert_as_pytorch(q, k, v, seen, kernel=kernel)
    assert not result[:, :, 3].any()
    np.testing.assert_array_equal(
        kp.attention(*(t.numpy() for t in (q, k, v, seen)), kernel=kernel), result
    )
    # Scores that keep rising make an online softmax rescale at every block.
    assert_as_pytorch(q, k, v, torch.arange(150.0)[None] / 4, kernel=kernel)
    assert_as_pytorch(q, k, v, torch.where(seen, 0, torch.finfo(torch.float32).min), kernel=kernel)
    assert kp.attention(1e4 * q, k, v, kernel=kernel).isfinite().all()
    q[0, 1, 7, 2] = torch.nan
    wrong = kp.attention(q, k, v, kernel=kernel).isnan()
    assert wrong[0, 1, 7].all() and wrong.sum() == 16


@pytest.mark.parametrize("keys", [5000, 1_000_000])
def test_equal_weights_over_a_long_cache(keys):
    q, k = np.zeros((1, 1, 2, 4), np.float32), np.ones((1, 1, keys, 4), np.float32)
    values = np.float32([0.1, 0.3, 0.7, 0.9])
    problem = kp.Attention(q.shape, k.shape)
    assert kp.select(problem).kernel != "cpu.attention.direct"
    for name in kp.candidates(problem, max_error=1):
        result = kp.attention(q, k, k * values, kernel=name, max_error=1)
        assert np.abs(result / values - 1).max() <= registry.kernel(name).error(problem), name


INT16 = "cpu.attention.tiled.int16"


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q, k, v),
        lambda q, k, v: (2 * q, 2 * k, v + 3),
        lambda q, k, v: (q, k + 300, v),
        lambda q, k, v: (1e-20 * q, 1e20 * k, v),
        lambda q, k, v: (0 * q, k, 1e-25 * v),
        lambda q, k, v: (q, k, v * torch.logspace(-15, 15, 40)),
    ],
    ids=["plain", "sharp", "shifted keys", "extreme scores", "tiny values", "unequal channels"],
)
def test_int16_keeps_its_bound_at_any_scale(change):
    q, k, v = change(*(normal(1, 2, 300, 40, seed=seed) for seed in range(3)))
    expected = pytorch(q, k, v, causal=True)
    wrong = kp.attention(q, k, v, causal=True, kernel=INT16, max_error=2e-3) - expected
    bound = registry.kernel(INT16).error(kp.Attention(q.shape, k.shape))
    assert (wrong.norm(dim=2) <= bound * expected.norm(dim=2)).all()


def test_int16_does_not_lose_many_small_weights():
    """One key takes nearly all the attention, and each of the others under half a step of int16."""
    q, v, mask = torch.zeros(1, 8), torch.ones(256, 8), torch.full((1, 256), -11.2)
    mask[0, 0] = 0
    result = kp.attention(q, v, v, mask, kernel=INT16, max_error=2e-3)
    assert (result - 1).abs().max() < 3e-4


@pytest.mark.parametrize("kernel", OURS[:2])
def test_masks_that_hide_whole_blocks(kernel):
    q, k, v = (normal(1, 1, 600, 8, seed=seed) for seed in range(3))
    distance = torch.arange(600)[:, None] - torch.arange(600)
    for seen in (distance >= 0, distance.abs() < 20, distance < -300):
        assert_as_pytorch(q, k, v, seen, kernel=kernel)


def test_memory_does_not_grow_with_the_square_of_the_length():
    device = registry.backend("cpu").device()
    for name in OURS:
        short, long = (kp.Attention((1, 8, n, 64), (1, 8, n, 64)) for n in (4096, 16384))
        kernel = registry.kernel(name)
        assert kernel.workspace(long, device) <= 4 * kernel.workspace(short, device)


def test_the_untuned_pick_suits_the_number_of_queries():
    assert kp.select(kp.Attention((1, 32, 1, 128), (1, 8, 2000, 128))).kernel.endswith("rows")
    assert kp.select(kp.Attention((1, 6, 1500, 64), (1, 6, 1500, 64))).kernel.endswith("tiled")


def test_empty_sizes():
    for queries, keys in itertools.product((0, 3), repeat=2):
        result = kp.attention(normal(2, 2, queries, 4), *[normal(2, 2, keys, 4)] * 2)
        assert result.shape == (2, 2, queries, 4) and bool(result.any()) == bool(queries and keys)


Q, K = normal(1, 4, 5, 8), normal(1, 2, 7, 8)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: kp.attention(Q, K[..., :4], K), "its batch and width must be those of the query"),
        (lambda: kp.attention(Q, K, K[:, :, :3]), "its batch, heads and keys must be those"),
        (lambda: kp.attention(Q[:, :3], K, K), "its heads must divide the query's 3"),
        (lambda: kp.attention(Q[0, 0, 0], K, K), "at least two axes"),
        (lambda: kp.attention(Q, K.double(), K), "k is float64"),
        (lambda: kp.attention(Q, K, K, normal(5, 6)), r"must broadcast to \(1, 4, 5, 7\)"),
        (lambda: kp.attention(Q, K, K, torch.ones(5, 7, dtype=int)), "mask is int64"),
        (lambda: kp.attention(Q, K, K, scale=np.nan), "scale must be a finite number"),
        (lambda: kp.plan(kp.Attention(Q.shape, K.shape, mask=True))(Q, K, K), "mask is required"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(kp.KernelpickError, match=words):
        call()
