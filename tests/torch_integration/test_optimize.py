"""The promises of `optimize` and the back end: weights, sizes, threads and gradients."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.autograd import forward_ad

from kernelpick.kernels import registry
from kernelpick.kernels.errors import DeviceError, KernelpickWarning, OperandError
from kernelpick.selector.choosing.choice import Alternative, Choice
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.workloads.recording import record
from kernelpick.torch import _program, _tiny, explain, optimize


def network():
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*stem, nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 4, 1)).eval()


def compiled(model, _example):
    return torch.compile(model, backend="kernelpick")


both = pytest.mark.parametrize("wrap", [optimize, compiled])


@pytest.fixture
def x():
    return torch.randn(1, 3, 16, 16)


@both
def test_results_are_never_overwritten_and_the_model_is_unchanged(wrap, x, steps):
    model = network()
    state, text = copy.deepcopy(model.state_dict()), repr(model)
    with torch.no_grad():
        fast = wrap(model, x)
        inputs = [torch.randn_like(x).to(memory_format=torch.channels_last) for _ in range(3)]
        results = [fast(each) for each in inputs]
        torch.testing.assert_close(results, [model(each) for each in inputs], atol=1e-5, rtol=0)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert repr(model) == text
    assert steps


@both
def test_every_way_of_changing_weights_is_followed(wrap, x, check):
    model = network()
    fast = wrap(model, x)
    last_value = {name: value.clone() for name, value in model.state_dict().items()}
    last_value["3.weight"][-1, -1, 1, 1] = 9
    changes = [
        lambda: model.load_state_dict(last_value),
        lambda: model.load_state_dict(network().state_dict(), assign=True),
        lambda: model[1].running_var.mul_(3),
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[3].weight, "data", torch.randn(16, 16, 3, 3)),
        lambda: model.__setitem__(4, nn.Conv2d(16, 4, 1).eval()),
        lambda: model.train()(x) is model.eval(),
    ]
    for change in (lambda: None, *changes):
        change()
        check(fast, model, x)
        check(fast, model, x)


def test_weights_that_change_before_every_call_are_not_transformed(x, check, steps):
    model = network()
    fast = optimize(model, x)
    steps.clear()
    for _ in range(3):
        model.load_state_dict(network().state_dict())
        check(fast, model, x)
    assert not steps
    check(fast, model, x)
    assert steps


def test_weights_without_a_version_are_warned_of(x, check):
    with torch.inference_mode():
        model = network()
        with pytest.warns(KernelpickWarning, match="inference_mode"):
            fast = optimize(model, x)
        model.load_state_dict(network().state_dict())
        with pytest.warns(KernelpickWarning):
            check(fast, model, x)


def test_models_of_one_class_keep_their_own_weights(x, check):
    models = [network(), network()]
    for model in models * 2:
        check(compiled(model, x), model, x)


@both
def test_transformed_weights_go_with_the_model(wrap, x, steps):
    with torch.no_grad():
        wrap(network(), x)(x)
    layer = weakref.ref(steps[0].operation)
    steps.clear()
    for _ in range(3):
        gc.collect()
    assert layer() is None


def test_a_new_size_is_not_traced_and_old_ones_are_forgotten(x, check, steps):
    model = network()
    fast = optimize(model, x)
    first, layers = weakref.ref(steps[0]), [step.operation for step in steps]
    traces = counters["stats"]["unique_graphs"]
    for size in range(2, _program.MAX_SIZES + 4):
        steps.clear()
        check(fast, model, torch.randn(size % 20 + 1, 3, size, 7))
        assert [step.operation for step in steps] == layers
    assert counters["stats"]["unique_graphs"] == traces
    assert first() is None


def test_dynamic_compilation_still_folds_the_norm(x, check, steps):
    model = network()
    check(torch.compile(model, backend="kernelpick", dynamic=True), model, x)
    assert steps[0].operation.norm.eps == model[1].eps


def test_weights_are_transformed_again_only_for_a_size_that_recurs(monkeypatch, steps, check):
    old, new = map(registry.kernel, ("cpu.implicit_gemm.b96.pixels", "cpu.im2win.b96.channels"))

    def select(_selector, problem, device, _constraints):
        best, other = (old, new) if problem.input[2] == 8 else (new, old)
        return Choice(best.name, "model", 1.0, (Alternative(other.name, 1.0),), device.name)

    monkeypatch.setattr(Selector, "select", select)
    model = nn.Conv2d(16, 16, 3).eval()
    fast = optimize(model, torch.randn(1, 16, 8, 8))
    for _ in range(_program.SETTLE_AFTER + 2):
        check(fast, model, torch.randn(1, 16, 9, 9))
    expected = [old.name] * (1 + _program.SETTLE_AFTER) + [new.name] * 2
    assert [step.prepared.plan.kernel for step in steps] == expected


@pytest.mark.parametrize(("vendor", "kept"), [("torch", False), ("numpy", True)])
def test_a_product_that_pytorch_does_faster_stays_with_it(vendor, kept, monkeypatch, steps, check):
    ours = (Alternative("cpu.gemm.packed", 2.0),)
    choice = Choice(f"cpu.vendor.{vendor}", "measured", 1.0, ours, "cpu")
    monkeypatch.setattr(Selector, "select", lambda *_: choice)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(4, 8)
    check(optimize(model, x), model, x)
    assert (steps[0].prepared is not None) == kept


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: optimize(model, x, exact=True),
        lambda model, x: torch.compile(model, backend="kernelpick", options={"exact": True}),
    ],
)
def test_exact_keeps_a_nan_where_it_is(wrap):
    model, x = nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(1, 64, 24, 24)
    x[0, 0, 9, 9] = torch.nan
    with torch.no_grad():
        assert wrap(model, x)(x).isnan().sum() == 64 * 9


@pytest.mark.parametrize(("ours", "kept"), [(5, False), (1, True)])
def test_inputs_on_which_the_whole_model_loses_stay_with_pytorch(ours, kept, x, steps, monkeypatch):
    times = iter([ours, 1])
    monkeypatch.setattr(_tiny, "_MOST_ELEMENTS", x.numel())
    monkeypatch.setattr(_tiny, "_seconds", lambda *_: next(times))
    fast = optimize(network(), x)
    for images, traced in ((x, kept), (x[..., 2:], kept), (x.repeat(2, 1, 1, 1), True)):
        steps.clear()
        fast(images)
        assert bool(steps) == traced


def test_an_exported_module(x, check, steps):
    model = network()
    check(optimize(torch.export.export(model, (x,)).module(), x), model, x)
    assert (steps[0].operation.activation, steps[0].operation.norm.eps) == ("relu", 1e-5)


def test_buffers_are_reused(x, steps):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(7))).eval()
    optimize(model, x)
    assert len({step.result.data_ptr() for step in steps[:-1]}) == 2


def test_threads_share_a_model(x):
    model = network()
    fast, inputs = optimize(model, x), torch.randn(40, *x.shape)
    with ThreadPoolExecutor(10) as pool:
        results = list(pool.map(torch.no_grad()(fast), inputs))
    torch.testing.assert_close(torch.cat(results), model(inputs[:, 0]), atol=1e-5, rtol=0)


@both
@pytest.mark.parametrize(("training", "wanted"), [(True, False), (False, True), (False, False)])
def test_gradients_are_pytorchs(wrap, training, wanted, x):
    model = network()
    twin, fast = copy.deepcopy(model), wrap(model, x)
    found = []
    for module in (fast, twin):
        images = x.clone().requires_grad_(wanted)
        module.train(training)(images).relu_().square().sum().backward()
        found.append([images.grad, *(p.grad for p in module.parameters()), *module.buffers()])
    exact = {"atol": 0, "rtol": 0} if training or wanted else {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(*found, **exact)


def test_inference_is_fast_without_no_grad(x, steps):
    fast = optimize(network(), x)
    steps.clear()
    assert fast(x).requires_grad
    assert len(steps) == 3


def test_late_gradients_see_the_same_input_and_random_numbers(x):
    class Noisy(nn.Conv2d):
        def forward(self, images):
            return {"y": super().forward(images.mul_(2)) * torch.rand(4, 1, 1), "step": 1}

    model, found = Noisy(3, 4, 1).eval(), []
    for module in (optimize(model, x), model):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(module(x.clone())["y"].sum(), model.weight))
    torch.testing.assert_close(*found)


def test_what_a_call_leaves_behind_has_its_gradients(x):
    class Keeping(nn.Conv2d):
        def forward(self, images):
            self.features = super().forward(images)
            return self.features.sum()

    model = Keeping(3, 4, 1).eval()
    [gradient] = torch.autograd.grad(optimize(model, x)(x), model.features)
    assert gradient.eq(1).all()


def test_hooks_see_gradients_once(x):
    model, seen = network(), []
    fast = optimize(model, x)
    with model[0].weight.register_hook(seen.append):
        fast(x).sum().backward()
    with model[3].register_forward_hook(lambda m, args, y: y.register_hook(seen.append) and None):
        fast(x).sum().backward()
    assert [gradient.shape for gradient in seen] == [(16, 3, 3, 3), (1, 16, 16, 16)]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_function_transforms_go_to_pytorch(x):
    def transformed(module):
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.vmap(module)(x[None])

    model = network()
    torch.testing.assert_close(transformed(optimize(model, x)), transformed(model), atol=0, rtol=0)


@pytest.mark.parametrize("error", [TypeError, IndexError])
def test_a_model_that_cannot_be_traced_is_tried_once(error, x, check, monkeypatch):
    def fail(*_):
        raise error("the cause")

    monkeypatch.setattr("kernelpick.torch._compiler.fuse", fail)
    model = network()
    with pytest.warns(KernelpickWarning, match="cannot trace the model.*the cause"):
        fast = optimize(model, x)
    check(fast, model, x, tolerance=0)


def test_an_input_that_is_broadcast(x, check, steps):
    class Shifted(nn.Conv2d):
        def forward(self, images, shift):
            return super().forward(images + shift) * self.plain_tensor

    model = Shifted(3, 4, 3).eval()
    model.plain_tensor = torch.randn(1, 4, 1, 1)
    fast = optimize(model, (x, torch.randn(1, 3, 1, 1)))
    for batch, shifts in ((3, 1), (3, 3), (1, 1)):
        steps.clear()
        check(fast, model, torch.randn(batch, 3, 9, 8), torch.randn(shifts, 3, 1, 1))
        assert steps


def test_the_example_leaves_no_trace(x):
    class Counting(nn.Conv2d):
        def forward(self, images):
            self.calls += 1
            return super().forward(images.relu_())

    model, training, before = Counting(3, 4, 1).eval(), network().train(), x.clone()
    model.register_buffer("calls", torch.zeros(1))
    optimize(model, x), optimize(training, x)
    assert model.calls == training[1].num_batches_tracked == 0
    assert torch.equal(x, before)


def test_it_stands_in_for_the_model(x, check):
    model = network()
    model.labels = ["cat"]
    fast = optimize(model, {"input": x})
    fast.load_state_dict(network().state_dict())
    assert (fast.labels, list(fast.state_dict())) == (["cat"], list(model.state_dict()))
    check(pickle.loads(pickle.dumps(fast)), model, x)
    model[3].register_forward_hook(lambda module, args, y: -y)
    check(fast, model, x)


def test_wrong_inputs_get_pytorchs_error(x, check):
    model = network()
    fast = optimize(model, x)
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 5"):
        fast(torch.ones(1, 5, 8, 8))
    check(fast, model, torch.ones(0, 3, 8, 8))
    with pytest.raises(OperandError, match=r"must be a torch\.nn\.Module"):
        optimize("model.pt", x)


def test_explain_and_record_see_the_problems_that_run(x, capsys):
    fast = optimize(network(), x)
    reports = explain(fast)
    with record() as workload:
        fast(x)
    assert [report.name for report in reports] == ["0", "3", "4"]
    assert workload.counts == {report.problem: 1 for report in reports}
    for report, line in zip(reports, capsys.readouterr().out.splitlines()[1:], strict=False):
        assert f"{report.kernel} " in line
        assert f" {report.source} " in line
        assert line.endswith(f"{report.pytorch_ms / report.time_ms:.2f}x")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: optimize(model, x, max_error=1e-12),
        lambda model, x: torch.compile(model, backend="kernelpick", options={"max_error": 1e-12}),
    ],
)
def test_limits_that_no_kernel_meets_are_warned_of_once(wrap, x, check):
    model = network()
    with pytest.warns(KernelpickWarning, match="PyTorch runs each layer.*max_error") as caught:
        fast = wrap(model, x)
        check(fast, model, x)
    assert [each.category for each in caught].count(KernelpickWarning) == 1
    check(fast, model, x)


@both
def test_a_device_that_cannot_be_used_is_warned_of(wrap, x, check, monkeypatch):
    def missing():
        raise DeviceError("CuPy is not installed")

    monkeypatch.setattr(registry.backend("cpu"), "device", missing)
    model = network()
    with pytest.warns(KernelpickWarning, match="PyTorch runs each layer.*CuPy is not installed"):
        check(wrap(model, x), model, x)


@pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")
def test_torchscript_is_refused_but_may_be_a_part(x, check):
    for scripted in (torch.jit.script(network()), torch.jit.trace(network(), x)):
        with pytest.raises(OperandError, match="cannot optimize a TorchScript module"):
            optimize(scripted, x)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), scripted).eval()
    check(optimize(model, x), model, x)


@pytest.mark.parametrize("decorate", [lambda f: f, functools.partial, torch.no_grad()])
def test_its_forward_can_replace_the_models(decorate, x, check, steps):
    model = network()
    twin = copy.deepcopy(model)
    for _ in range(2):  # As after a tune.
        fast = optimize(model, x)
        model.forward = decorate(fast.forward)
    for module in (model, fast):
        steps.clear()
        check(module, twin, x)
        assert len(steps) == 3
    for module in (model, twin):
        module.register_forward_hook(lambda module, args, y: y + 1)
    check(model, twin, x)
    check(fast, twin, x)


def test_a_model_whose_forward_was_replaced_trains_and_nests(x, check):
    model = network()
    twin, fast = copy.deepcopy(model), optimize(model, x)
    model.forward = fast.forward
    assert [report.name for report in explain(fast)] == ["0", "3", "4"]
    with pytest.raises(OperandError, match="forward was replaced"):
        copy.deepcopy(model)
    check(optimize(nn.Sequential(model).eval(), x), twin, x)
    for training in (False, True):
        found = [
            torch.autograd.grad(m.train(training)(x).sum(), m[3].weight) for m in (model, twin)
        ]
        torch.testing.assert_close(*found)
