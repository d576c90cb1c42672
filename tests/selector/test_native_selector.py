"""The selector of the libraries without Python gives Python's choices, among the same kernels."""

import dataclasses
import random

import pack_models
import pytest

import kernelpick as kp
from kernelpick import _native
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import Constraints
from kernelpick.kernels.cpu.host import with_threads
from kernelpick.kernels.devices import Device
from kernelpick.kernels.dtypes import STORAGE
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.bundle.file import bundle_bytes
from kernelpick.selector.bundle.gathering import gather
from kernelpick.selector.choosing.chooser import Request
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models import shipped
from kernelpick.selector.store.records import Rule, Timing, Timings

SHIPPED = shipped.model_files()
NOTHING_SHIPPED = pack_models.contents([])
LIMITS = (
    Constraints(),
    Constraints(max_error=2e-3),
    Constraints(exact=True),
    Constraints(max_workspace=1 << 16),
    Constraints(max_error=0),
)


def cpu(processor, isa="avx2", threads=2, capabilities=()):
    return with_threads(Device("", "cpu", processor, isa, capabilities=capabilities), threads)


def sampled(count):
    rng = random.Random(0)
    return [
        problem
        for operation in OPERATIONS.values()
        for problem in (
            *operation.cases.values(),
            *(operation.arbitrary(rng, rng.choice(["float32", *STORAGE])) for _ in range(count)),
        )
    ]


def sources_agreed_on(native, python, device, problems):
    sources = set()
    for number, problem in enumerate(problems):
        for limits in LIMITS:
            request = Request(limits, one_shot=number % 4 == 0, vendor=False)
            try:
                choice = python.select(problem, device, limits, one_shot=request[1], vendor=False)
                expected = choice.kernel, choice.source, choice.predicted_ms
            except kp.NoKernelError:
                expected = None
            assert native.choose(problem, request) == expected, (problem, request)
            sources.add(expected and expected[1])
    return sources


@pytest.fixture
def all_shipped(monkeypatch):
    monkeypatch.setattr(shipped, "model_files", lambda: SHIPPED)
    return pack_models.contents(SHIPPED)


def test_they_agree_from_the_shipped_models(all_shipped):
    devices = (
        shipped.read_model(SHIPPED[0]).device,
        cpu("Intel Xeon f6m143", "avx512", 16, ("avx512_vnni", "avx512_bf16")),
        cpu("aarch64 0x41 0xd0c", "neon", 4),
    )
    python, problems = Selector(), sampled(60)
    for device in devices:
        native = _native.Selector(device, b"", all_shipped)
        assert {"model", None} <= sources_agreed_on(native, python, device, problems)
        assert native.warnings() == []
        for op in OPERATIONS:  # Whichever model lacks an operation, another has it.
            assert native.model_device(op) == python.state(device).model_of(op).device.name


def test_they_agree_on_pins_denials_and_measurements_of_every_operation(store, model_scoring):
    device, rng, problems = cpu("Acme One"), random.Random(1), list(dict.fromkeys(sampled(12)))
    rows, rules = {}, [Rule("deny", "*.strassen*")]
    for problem in problems:
        kernels = [k for k in registry.kernels("cpu", problem.op).values() if k.family != "vendor"]
        able = [k for k in kernels if not Constraints().exclusion(k, problem, device)] or kernels
        if rng.random() < 0.6:
            failed, *timed = rng.sample(kernels, len(kernels))
            rows[problem] = [Timing(failed.name, failed.version, failure="it crashed")] + [
                Timing(k.name, k.version, rng.random(), prepare_ms=rng.random()) for k in timed[:30]
            ]
        if rng.random() < 0.5:
            rules.append(Rule(rng.choice(("pin", "deny")), rng.choice(able).name, problem))
    store.add([Timings(device, rows)])
    store.change_rules(device, add=rules)
    names = list(registry.kernels("cpu", "conv2d"))[:4]
    model = model_scoring(device, dict(zip(names, (0.3, 0.9, 0.5, 0.7), strict=True)))
    store.add_model(device, model.to_bytes())
    python = Selector()
    native = _native.Selector(device, gather(python), NOTHING_SHIPPED)
    seen = sources_agreed_on(native, python, device, problems)
    assert seen == {"pinned", "measured", "model", "heuristic", None}
    for op in OPERATIONS:
        its = [problem for problem in problems if problem.op == op]
        assert {"pinned", "measured"} <= {(native.choose(p, None) or "  ")[1] for p in its}


@pytest.mark.parametrize(
    ("device", "lender"),
    [
        (cpu("Acme One", threads=8), "acme-one-avx2-8t"),
        (cpu("Acme One", threads=3), "acme-one-avx2-2t"),
        (cpu("Acme Two", threads=2), "acme-two-avx2-64t"),
        (cpu("Zenith Two", threads=8), "zenith-one-avx2-8t"),
        (cpu("Acme One", "avx512", 8), "zenith-one-avx512-2t"),
    ],
)
def test_they_borrow_the_same_model(store, model_scoring, layer, device, lender):
    stored = [cpu("Acme One"), cpu("Acme One", threads=8), cpu("Acme Two", threads=64)]
    stored += [cpu("Zenith One", threads=8), cpu("Zenith One", "avx512")]
    name = kp.select(layer).kernel
    for each in (*stored, Device("imported")):
        store.add_model(each, model_scoring(each, {name: 0.9}).to_bytes())
    native = _native.Selector(device, gather(Selector()), NOTHING_SHIPPED)
    assert native.model_device("conv2d") == Selector().model(device).device.name == lender
    assert native.model_device("matmul") == ""
    warning = f"no measurements or rules of {device.name}, so the model of {lender} answers"
    assert [warning in text for text in native.warnings()] == [True] * (device not in stored)


def test_an_operation_that_a_model_lacks_falls_to_the_next(
    all_shipped, store, model_scoring, layer
):
    device = cpu("Acme One")
    name = Selector().select(layer, device, vendor=False).kernel
    store.add_model(device, model_scoring(device, {name: 0.9}).to_bytes())
    python = Selector()
    native = _native.Selector(device, gather(python), all_shipped)
    product = python.select(kp.Matmul(64, 64, 64), device)
    assert python.select(layer, device).borrowed_from is None
    assert native.model_device("conv2d") == device.name
    assert (product.source, product.borrowed_from) == ("model", native.model_device("matmul"))
    assert len(gather(python)) < 10_000  # The shipped model is not in it.


def test_it_passes_over_what_it_cannot_use(store, layer, toy):
    device = cpu("Acme One")
    kernel = registry.kernel(Selector().select(layer, device, vendor=False).kernel)
    other = dataclasses.replace(layer, stride=2)
    rows = {
        layer: [Timing(kernel.name, kernel.version + 1, 1.0)],
        other: [Timing("cpu.vendor.some", 1, 1e-9)],
        list(OPERATIONS.values())[-1].example: [Timing("toy", 1, 1.0)],
    }
    data = bundle_bytes([(Timings(device, rows), [Rule("pin", "cpu.vendor.some", other)])], [])
    native = _native.Selector(device, data, NOTHING_SHIPPED)
    assert {native.choose(problem, None)[1] for problem in (layer, other)} == {"heuristic"}
    assert native.warnings() == [
        "passing over the pins of cpu.vendor.some: this library has no kernel of that name"
    ]
