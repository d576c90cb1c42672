"""What runs between the layers natively, and that it gives eager PyTorch's results."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import kernelpick as kp
from kernelpick.torch import optimize
from kernelpick.torch._program import interceptor


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv, self.linear = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 8)
        self.scale, self.shift = nn.Parameter(torch.rand(8) + 0.5), nn.Parameter(torch.randn(8))
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def last(x):
    return x.permute(0, 2, 3, 1)


def in_place(m, x):
    y = x * 2
    y += x
    y.mul_(y).tanh_()
    return F.leaky_relu(y, 0.2, inplace=True)


def shuffle_channels(m, x):
    n, _, h, w = x.shape
    return x.view(n, 2, 4, h, w).transpose(1, 2).contiguous().view(n, -1, h, w)


def long_chain(m, x):
    y = x
    for step in range(25):
        y = y * 0.9 + x * (0.01 * step)
    return y


def gate(m, x):
    value, opening = x.chunk(2, 1)
    return torch.cat([F.silu(opening) * value, F.glu(x, 1)], 1)


# Each takes and gives an image of 8 channels and at least 2x2 pixels.
CALLS = [
    lambda m, x: m.conv(x),
    lambda m, x: m.linear(last(x)).permute(0, 3, 1, 2),
    lambda m, x: (x - 2) / 3 + torch.add(x, x, alpha=0.5) * -x.abs().sqrt() + (1 - x),
    lambda m, x: torch.maximum(x.sigmoid(), x.tanh()) - torch.minimum(x.erf(), (-x.square()).exp()),
    lambda m, x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.hardswish(x) * F.hardsigmoid(x),
    lambda m, x: F.prelu(x, m.shift).clamp(-1, 2) + F.relu6(x) + F.hardtanh(x) + x.relu() ** 3 / 9,
    lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1) * m.scale[:, None, None],
    lambda m, x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(),
    lambda m, x: x - x.sum((0, 3), keepdim=True) / 20 + x.mean() + x.mean(2).unsqueeze(2),
    lambda m, x: F.layer_norm(last(x), (8,), m.scale, m.shift, 1e-2).permute(0, 3, 1, 2),
    lambda m, x: F.rms_norm(last(x), (8,), m.scale, 1e-2).permute(0, 3, 1, 2),
    lambda m, x: F.layer_norm(x, x.shape[1:], eps=1e-2) + F.normalize(x, eps=1e-2),
    lambda m, x: F.silu(F.group_norm(x, 2, m.scale, m.shift, 1e-2)),
    lambda m, x: F.instance_norm(x, eps=1e-2) + F.batch_norm(x, m.shift, m.scale, m.scale, m.shift),
    lambda m, x: x.softmax(1) + F.softmax(x, -1) + F.log_softmax(x, 2),
    lambda m, x: F.pad(F.avg_pool2d(x, 3, 2, 1, True, False), (1, 0, 0, 1), value=0.5),
    lambda m, x: F.avg_pool2d(x, 2, 1, 1) + F.max_pool2d(x, 2, 1, 1),
    lambda m, x: F.adaptive_avg_pool2d(x, (5, 3)),
    lambda m, x: F.interpolate(x, scale_factor=(2, 1)),
    lambda m, x: F.interpolate(x, (5, 9)) + F.interpolate(x, (5, 9), mode="bilinear"),
    lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    lambda m, x: F.pad(x, (1, 0, 1, 1), "reflect") + F.pad(x, (0, 1, 2, 0), "replicate"),
    lambda m, x: F.avg_pool1d(F.max_pool1d(x.flatten(2), 3, 1, 1), 3, 1, 1).view_as(x),
    lambda m, x: F.pixel_shuffle(torch.cat([x, -x, x, x * x], 1), 2)[:, :, 1:, ::2],
    lambda m, x: torch.cat([x[..., -1:], x, x[:, :1, :, :2].expand(-1, 8, -1, -1)], 3),
    lambda m, x: torch.cat([x, m.conv(x)])[1:],
    lambda m, x: torch.stack(x.unbind(1)[::-1], 1).mT,
    lambda m, x: torch.cat(x.split([3, 1, 4], 1)[::-1], 1).transpose(2, 3).clone(),
    lambda m, x: x.roll((1, -3), (-1, 1)) + torch.roll(x, -1, 2),
    lambda m, x: F.pad(x, (0, -x.shape[3] % 4, x.shape[2] % 2, 0)),
    lambda m, x: x.masked_fill(torch.arange(x.shape[3]) % 2 == 1, -torch.inf).softmax(3),
    lambda m, x: torch.where(m.shift[:, None, None] > 0, x, x * 2).masked_fill_(m.shift[0] > 0, 1),
    lambda m, x: x / (1 + torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True) + x.norm()),
    lambda m, x: x * torch.norm(x, 1, 1, True) + x.norm(p=2, dim=-1).unsqueeze(3),
    lambda m, x: x[:, :2].repeat(1, 4, 2, 1) + x[0, 0].repeat((x.shape[0], 8, 2, 1)),
    lambda m, x: x + torch.sin(x * m.scale[:, None, None]) ** 2 + x.cos() * (x.abs() + 1).log(),
    lambda m, x: x.flip(1, -1) + torch.flip(x, dims=[2]) * x.flip([0]),
    in_place,
    shuffle_channels,
    long_chain,
    gate,
]


def write_under_a_view(m, x):
    y = x + 1
    part = y[:, :4]
    y.mul_(2)
    return torch.cat([part, y[:, 4:]], 1)


def write_to_a_part(m, x):
    y = x * 1
    y[:, 2:5] = 0.5
    y[:, :2] += 1
    return y


# PyTorch keeps some part of each of these.
INTERRUPTIONS = [
    lambda m, x: x.atan(),
    lambda m, x: x + x[:, :, 0].cumsum(1).unsqueeze(2),
    lambda m, x: x.double().cos().float() * torch.ones(x.shape[3]),
    lambda m, x: torch.where(x.round() > 100, torch.nan, x) + (x > 100).where(x < 100, x),
    write_under_a_view,
    write_to_a_part,
]


@pytest.mark.parametrize("first", range(0, len(CALLS), 8))
def test_each_call_is_native_in_both_layouts(first, check, stretches):
    calls = CALLS[first : first + 8]
    model = Net(lambda m, x: [call(m, y) for y in (x, m.conv(x)) for call in calls])
    fast = optimize(model, torch.randn(2, 8, 5, 6), exact=True)  # Winograd's error would show.
    for shape in ((2, 8, 5, 6), (1, 8, 2, 3), (3, 8, 37, 70)):
        stretches.clear()
        check(fast, model, torch.randn(shape), tolerance=1e-5)
        assert len(stretches) == 1
        assert stretches[0]


@pytest.mark.parametrize("from_image", [False, True])
def test_indices_that_are_written_through_views(from_image, check, stretches):
    """Those made from a layer's result have its layout, which the write could show."""

    def function(m, x):
        y = m.conv(x)
        index = (y > 1e9).long() if from_image else torch.zeros(x.shape, dtype=torch.long)
        flat = index.contiguous().view(-1)
        index[:, 1] += 3
        return (y * m.scale[flat].view_as(y)).tanh().softmax(1)

    model, x = Net(function), torch.randn(2, 8, 5, 6)
    check(optimize(model, x), model, x)
    assert bool(stretches) != from_image


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed, check, stretches):
    rng = random.Random(seed)
    steps = [(rng.choice(CALLS + INTERRUPTIONS), rng.randrange(1, 3)) for _ in range(7)]
    kept = {-1, *rng.sample(range(-7, 0), 2)}

    def function(m, x):
        values = [x, m.conv(x)]
        for call, back in steps:
            values.append(call(m, values[-back]))
        return [values[index] for index in kept]

    model = Net(function)
    fast = optimize(model, torch.randn(2, 8, 4, 5))
    for _ in range(3):
        x = torch.randn(rng.randint(1, 3), 8, rng.randint(3, 20), rng.randint(3, 20))
        check(fast, model, x)
    assert stretches
    assert None not in stretches


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, y: y * y.mean((2, 3), keepdim=True).sigmoid(), "mean element-wise element-wise"),
        (lambda m, y: F.silu(F.group_norm(y, 2)) + y, "group_norm element-wise"),
        (lambda m, y: torch.cat([y.tanh(), F.avg_pool2d(y, 3, 1, 1)], 1)[:, 4:12] * 2, None),
        (lambda m, y: torch.cat([y, m.conv(y)]), "layer"),
        (lambda m, y: y.flatten(2).mT.reshape(-1, 8).view(last(y).shape).permute(0, 3, 1, 2), ""),
    ],
)
def test_passes_over_memory(function, expected, check, stretches):
    expected = "element-wise average_pool element-wise" if expected is None else expected
    model = Net(lambda m, x: m.conv(function(m, m.conv(x))))
    x = torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    check(optimize(model, x), model, x)
    assert stretches[-1] == ["layer", *expected.split(), "layer"]


def test_values_that_are_not_finite_and_very_small_or_large():
    functions = [torch.exp, torch.tanh, torch.erf, torch.sigmoid, torch.sqrt, torch.rsqrt, F.relu]
    functions += [F.leaky_relu, F.hardtanh, F.hardsigmoid, lambda x: x.view(-1, 2).softmax(1)]
    model = Net(lambda m, x: (m.linear(x[:8]), [function(x) for function in functions]))
    sizes = torch.cat([torch.logspace(-20, 2.2, 400), torch.tensor([0, 88.6, 1e30, torch.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan, 1, -torch.inf, -torch.inf])])
    with torch.no_grad():
        got, wanted = optimize(model, x)(x)[1], model(x)[1]
    torch.testing.assert_close(got, wanted, rtol=5e-6, atol=2e-37, equal_nan=True)


def test_a_large_mean_costs_a_norm_no_digits():
    model = Net(lambda m, x: (m.conv(x), F.group_norm(x, 4), F.layer_norm(x, x.shape[2:])))
    for layout in (torch.contiguous_format, torch.channels_last):
        x = (torch.randn(1, 8, 150, 150) + 300).contiguous(memory_format=layout)
        with torch.no_grad():
            got = optimize(model, x)(x)[1:]
        wanted = F.group_norm(x.double(), 4), F.layer_norm(x.double(), x.shape[2:])
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4, check_dtype=False)


def test_a_squeeze_that_depends_on_the_size(check):
    model = Net(lambda m, x: m.conv(x).mean((2, 3)).squeeze().softmax(0).flatten() * 2)
    fast = optimize(model, torch.randn(2, 8, 4, 4))
    for batch in (1, 3):
        check(fast, model, torch.randn(batch, 8, 4, 4))


@pytest.mark.parametrize("shift", [0, 3, 4, -9])
def test_a_roll_may_go_all_the_way_round(shift, check):
    model = Net(lambda m, x: m.conv(m.conv(x).roll(shift, 3)))
    fast = optimize(model, torch.randn(1, 8, 4, 5))
    for width in (5, 4, 3, 1):
        check(fast, model, torch.randn(1, 8, 4, width))


def test_a_mask_hides_what_is_not_finite_and_keeps_the_sign_of_zero(stretches):
    model = Net(lambda m, x, mask: (m.linear(x.clamp(0, 1)), torch.where(mask, x, x.T)))
    model.forward = lambda *inputs: model.function(model, *inputs)
    values = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, 1, -2, 3])
    x, mask = values.repeat(8, 1), torch.rand(8, 8) > 0.5
    with torch.no_grad():
        got, wanted = optimize(model, (x, mask))(x, mask)[1], model(x, mask)[1]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit(), wanted.signbit())
    assert stretches[-1].count("element-wise") == 2


@pytest.mark.parametrize(
    "results",
    [
        lambda m, y: (y, y[:, 0]),
        lambda m, y: (y[:, :4], y[:, 2:].mT, m.conv(y)),
        lambda m, y: (z := y.tanh() * 2 + 1, z.contiguous(), z.flatten(2), z.float()),
        lambda m, y: (z := y.mean((0, 2, 3)), z[::2, None]),
        lambda m, y: (z := torch.cat([y, -y], 1), z[:, 8:]),
        lambda m, y: ((z := m.linear(last(y)))[0], z, m.linear(last(y)).cumsum(1)),
    ],
)
def test_results_that_share_memory_still_do(results, stretches):
    model, x = Net(lambda m, x: results(m, m.conv(x))), torch.randn(2, 8, 4, 5)
    fast = optimize(model, x)
    with torch.no_grad():
        got, wanted = fast(x), model(x)
        fast(-x)
    for index in range(len(got)):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)
        got[index].add_(1), wanted[index].add_(1)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)
    assert stretches
    assert None not in stretches


def test_a_view_of_an_input_stays_one():
    model = Net(lambda m, x: (m.conv(y := x[:, :, 1:]).tanh(), y))
    x = torch.randn(1, 8, 4, 4)
    with torch.no_grad():
        assert optimize(model, x)(x)[1].data_ptr() == x[:, :, 1:].data_ptr()


@pytest.mark.parametrize(
    ("layers", "shape", "layout"),
    [
        (
            [nn.Conv2d(3, 3, (1, 7), groups=3), nn.Conv2d(3, 3, (7, 1), groups=3)],
            (3, 300, 400),
            "nchw",
        ),
        ([nn.Conv1d(512, 512, 4, groups=512), nn.SiLU()], (512, 2048), "nchw"),
        ([nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)], (64, 40, 40), "nhwc"),
    ],
)
def test_images_are_turned_only_where_the_layers_repay_it(layers, shape, layout, check, stretches):
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, *shape)
    fast = optimize(model, x)
    check(fast, model, x)
    assert ("copy" in stretches[-1]) == (layout == "nhwc")
    assert {report.problem.layout for report in fast.explain()} == {layout}


def test_a_dead_channel_leaves_no_subnormal_weights(check, steps):
    model = nn.Sequential(nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4)).eval()
    model[1].weight.data = torch.tensor([1, 1e-38, 1e-36, 1e-20])
    x = torch.randn(1, 8, 9, 9)
    check(optimize(model, x), model, x)
    weight, _ = steps[0].operation._constants()
    assert [bool(channel.any()) for channel in weight] == [True, False, False, True]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.filterwarnings("ignore::kernelpick.KernelpickWarning")
def test_one_region_serves_any_number_of_threads(threads, check):
    model = nn.Sequential(*(Net(lambda m, x: m.conv(x).tanh() + x.mean(1, True)) for _ in range(6)))
    model.eval()
    x, before = torch.randn(2, 8, 60, 70), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        fast = optimize(model, x)
        for _ in range(5):
            check(fast, model, x)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("kernel", ["gemm.packed", "gemm.packed.int16", "strassen.constant"])
def test_a_linear_layer_adds_its_own_residual(kernel, check, stretches):
    def blocks(m, x):
        y = x + m.wide(x)
        y = m.wide(y) + y
        twice = m.wide(y)
        return m.wide(y).relu() + y, twice + y, twice

    model, x = Net(blocks), torch.randn(3, 37, 600)
    model.wide = nn.Linear(600, 600).eval()
    kp.pin(kp.Matmul(111, 600, 600, trans_b=True, constant_b=True), f"cpu.{kernel}")
    fast = optimize(model, x, max_error=2e-3)
    check(fast, model, x, tolerance=2e-3 if "int16" in kernel else 1e-4)
    assert stretches[-1][:3] == ["layer"] * 3
    assert stretches[-1].count("element-wise") == 2
    token = interceptor.set(lambda step, *operands: step.operation.reference(*operands))
    try:
        check(fast, model, x)
    finally:
        interceptor.reset(token)
