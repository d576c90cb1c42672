import dataclasses
import re

import pytest

import kernelpick as kp
from kernelpick.cli._shared import print_card
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.models.model import Model
from kernelpick.selector.report.page import render
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.selector.training.dataset import datasets
from kernelpick.selector.workloads.summary import label

DENSE = kp.Conv2d((1, 8, 8, 8), (8, 8, 3, 3), padding=1)
DEPTHWISE = kp.Conv2d((1, 64, 8, 8), (64, 1, 3, 3), padding=1, groups=64)
FAR = Device("far")


def report(winners, device=FAR, scores=(), asked=None, **card):
    """On timings in which each problem's only kernel is its winner."""
    rows = {problem: [Timing(kernel, 1, 1.0)] for problem, kernel in winners.items()}
    data = list(datasets(Timings(FAR, rows)).values())
    held_out = dict(zip((digest for d in data for digest in d.digests), scores, strict=False))
    blank = {"problems": len(rows), "tested": len(rows), "best_single_kernel": "a", "ops": {}}
    card = blank | {"started_from": [], "worst_picks": []} | card
    return render(Model(device, {}, card, held_out), data, [], asked or device)


def dot(page, problem):
    """Its height and its colour."""
    pattern = rf'cy="([\d.]+)" r="[\d.]+" class="(\w+)"><title>{re.escape(label(problem))}:'
    return re.search(pattern, page).groups()


def test_a_grouped_layer_is_plotted_by_all_of_its_multiplications():
    assert DENSE.flops == DEPTHWISE.flops
    page = report({DENSE: "a", DEPTHWISE: "a"})
    assert dot(page, DEPTHWISE) == dot(page, DENSE)


def test_a_family_keeps_its_colour_from_chart_to_chart():
    wider = dataclasses.replace(DENSE, input=(2, 8, 8, 8))
    products = {kp.Matmul(size, 8, 8): "b" if size > 1 else "a" for size in (1, 2, 3)}
    page = report({DENSE: "a", wider: "a", DEPTHWISE: "b"} | products)
    a, b = (dot(page, problem)[1] for problem in (DENSE, DEPTHWISE))
    assert a != b
    assert [dot(page, product)[1] for product in products] == [a, b, b]
    assert set(re.findall(r'class="key (\w+)">(\w)', page)) == {(a, "a"), (b, "b")}


def test_every_colour_is_in_the_style_sheet():
    page = report({kp.Matmul(size, 8, 8): f"kernel{size}" for size in range(1, 20)})
    colours = set(re.findall(r'class="key (\w+)"', page))
    assert "others" in colours
    assert all(f".{colour} {{ --colour:" in page for colour in colours)


def test_winners_by_kind_of_layer():
    dense = [dataclasses.replace(DENSE, input=(n, 8, 8, 8)) for n in (1, 2, 3, 4)]
    winners = dict(zip([*dense, DEPTHWISE], ["a", "a", "a", "<b>", "<b>"], strict=True))
    page = report(winners, scores=[1, 1, 0.8, 0.8, None])
    body = re.search(r"Winners by kind of layer.*?<tbody>(.*?)</tbody>", page)[1]
    assert [" ".join(re.sub("<.*?>", " ", row).split()) for row in body.split("</tr><tr>")] == [
        "conv2d: 3x3 4 a 75% &lt;b&gt; 25% 90.0%",
        "conv2d: depthwise 1 &lt;b&gt; 100% -",
    ]


@pytest.mark.parametrize(
    ("problem", "kind"),
    [
        (kp.Conv2d((1, 8, 8, 8), (8, 4, 1, 1), groups=2), "grouped"),
        (kp.Conv2d((1, 1, 8, 8), (8, 1, 3, 3)), "up to 4 input channels"),
        (kp.Conv2d((1, 8, 8, 8), (8, 8, 1, 1), stride=2), "1x1"),
        (kp.Conv2d((1, 8, 8, 8), (8, 8, 3, 3), stride=2), "strided"),
        (kp.Conv2d((1, 8, 8, 8), (8, 8, 3, 3), dilation=2), "dilated"),
        (kp.Conv2d((1, 8, 8, 8), (8, 8, 1, 7)), "other filters"),
        (kp.Matmul(64, 64, 64, batch=2), "batched, sides up to 64"),
        (kp.Matmul(64, 64, 65, batch=2), "batched, larger"),
        (kp.Matmul(16, 99, 99, constant_b=True), "up to 16 rows or columns"),
        (kp.Matmul(17, 99, 99, constant_b=True), "linear layer"),
        (kp.Matmul(17, 99, 99), "other products"),
    ],
)
def test_kinds_of_layer(problem, kind):
    assert OPERATIONS[problem.op].kind(problem) == kind


def test_it_says_whose_figures_these_are_and_what_the_model_had_seen(here):
    elsewhere, leaked = "may not hold on", "model of lender, which may have seen the held-out"
    own = report({DENSE: "a"}, here)
    assert "<dfn>oracle</dfn> always runs" in own
    assert 'class="notice"' not in own
    other = dataclasses.replace(here, name="x")
    assert f"{elsewhere} x," in report({DENSE: "a"}, here, asked=other)
    assert elsewhere not in report({DENSE: "a"}, other)
    assert leaked in report({DENSE: "a"}, here, started_from=["lender"])
    assert 'class="notice"' not in report({DENSE: "a"}, FAR, started_from=["lender"])


def test_the_terminals_card_also_says_what_the_model_had_seen(here, capsys):
    card = {"problems": 99, "tested": 99, "ops": {}, "best_single_kernel": "a"}
    for device, lenders, warns in ((here, ["x"], True), (here, [], False), (FAR, ["x"], False)):
        print_card(device, card | {"started_from": lenders})
        assert ("x, which may have seen the held-out" in capsys.readouterr().out) == warns
