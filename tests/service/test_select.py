import gc
import json
import weakref

import numpy as np
import pytest
from servers import LAYER, Server

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import Constraints
from kernelpick.kernels.operations import problem_from_dict
from kernelpick.selector.choosing.choice import Choice
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.service.selecting.answers import Answers
from kernelpick.service.settings import Settings

PRODUCT = {"op": "matmul", "m": 16, "n": 16, "k": 16, "batch": 4096}


@pytest.mark.parametrize("problem", [LAYER, LAYER | {"layout": "nhwc"}, PRODUCT])
@pytest.mark.parametrize("limits", [{}, {"exact": True}, {"max_error": 1e-2}])
def test_it_answers_as_the_embedded_selector_does(server, tmp_path, problem, limits):
    expected = Selector(tmp_path / "empty.db").select(
        problem_from_dict(problem), None, Constraints(**limits)
    )
    for _ in range(2):
        whole = server.select(problem, max_alternatives=None, **limits).json()
        assert Choice.from_dict(whole) == expected
        usual = whole | {"alternatives": whole["alternatives"][:3]}
        assert server.select(problem, **limits).json() == usual
        batch = server.http.post("/v1/select/batch", json={"problems": [problem], **limits})
        assert batch.json() == {"choices": [usual]}


def test_a_batch_keeps_its_order(server):
    problems = [PRODUCT, LAYER, PRODUCT | {"m": 3}, LAYER] * 50
    choices = server.http.post("/v1/select/batch", json={"problems": problems}).json()["choices"]
    assert choices == [server.select(problem).json() for problem in problems[:4]] * 50
    assert server.http.post("/v1/select/batch", json={"problems": []}).json() == {"choices": []}


def test_explain_accounts_for_every_kernel_that_is_ruled_out(server):
    excluded = server.select(exact=True, explain=True).json()["excluded"]
    inexact = {name for name, k in registry.kernels("cpu", "conv2d").items() if not k.exact}
    assert inexact
    assert inexact <= excluded.keys()


def test_explain_says_where_each_time_is_from():
    problem = problem_from_dict(LAYER)
    answers = Answers(Settings())
    answers.selectors.refresh()
    device, selector = answers.selectors.find(None)
    usual = selector.select(problem, device)
    assert usual.sources is None
    assert "source" not in usual.to_dict()["alternatives"][0]

    timed = usual.alternatives[-1].kernel
    row = Timing(timed, registry.kernel(timed).version, time_ms=1e3)
    answers.selectors.store().add([Timings(device, {problem: [row]})])
    kp.pin(problem, usual.kernel)
    answers.selectors.refresh()
    answer = json.loads(answers.one(json.dumps({"problem": LAYER, "explain": True}).encode()))
    choice = Choice.from_dict(answer)
    assert choice == kp.select(problem, explain=True)
    assert (choice.source, choice.sources[choice.kernel]) == ("pinned", usual.source)
    assert [k for k, source in choice.sources.items() if source == "measured"] == [timed]
    others = {other["kernel"]: other["source"] for other in answer["alternatives"]}
    assert others | {choice.kernel: usual.source} == choice.sources
    assert {*choice.sources, *choice.excluded} == set(registry.kernels("cpu", "conv2d"))


@pytest.mark.parametrize(
    ("body", "field", "rule"),
    [
        ({"problem": LAYER | {"groups": 3}}, "groups", "must divide 64 input channels"),
        ({"problem": LAYER | {"stride": 0}}, "stride", "an integer from 1"),
        ({"problem": LAYER | {"strides": 2}}, "strides", "the fields of conv2d are"),
        ({"problem": PRODUCT | {"m": 10**30}}, "m", "an integer from 0"),
        ({"problem": {"op": "pool"}}, "op", "one of conv2d, matmul"),
        ({"problem": None}, "problem", "an object with an op"),
        ({}, "problem", "missing required field"),
        ({"problem": LAYER, "max_workspce": 0}, "max_workspce", "unknown field"),
        ({"problem": LAYER, "max_error": -1}, "max_error", ">= 0"),
        ({"problem": LAYER, "exact": "no"}, "exact", "`bool`"),
        ({"problem": LAYER, "device": "abacus"}, "device", "no device named 'abacus'"),
    ],
)
def test_a_bad_request_names_the_field_and_the_rule(server, body, field, rule):
    response = server.http.post("/v1/select", json=body)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert rule in response.json()["error"]


def test_a_bad_problem_in_a_batch_is_named_by_its_place(server):
    problems = [LAYER, LAYER | {"groups": 3}]
    refusal = server.http.post("/v1/select/batch", json={"problems": problems}).json()
    assert refusal["field"] == "problems[1].groups"
    assert refusal["error"].startswith("problems[1]: cannot plan conv2d with groups=3")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff\xfe", b'{"problem": NaN}', b'{"problem":' + b"[" * 50000]
)
def test_what_is_not_json_is_a_400(server, body):
    assert server.http.post("/v1/select", content=body).status_code == 400


def test_curls_default_content_type_is_taken(server):
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = server.http.post("/v1/select", content=json.dumps({"problem": LAYER}), headers=form)
    assert response.json() == server.select().json()


def test_a_replaced_state_is_freed_without_a_collection():
    answers = Answers(Settings())
    answers.selectors.refresh()
    answers.one(json.dumps({"problem": LAYER}).encode())
    state = weakref.ref(answers.selectors.find(None).selector.state())
    gc.disable()
    try:
        answers.selectors.store().change_rules(answers.selectors.default)
        answers.selectors.refresh()
        assert state() is None
    finally:
        gc.enable()


def test_a_plan_file_holds_for_selects_and_runs(tmp_path):
    product, plan = kp.Matmul(8, 8, 8), tmp_path / "plan.json"
    slowest = kp.select(product).alternatives[-1].kernel
    kp.pin(product, slowest)
    kp.freeze([product], plan)
    with Server(tmp_path / "service", plan=plan) as server:
        choice = server.select(product.to_dict()).json()
        ran = server.infer("matmul", a=np.eye(8, dtype="f"), b=np.eye(8, dtype="f")).json()
    assert (choice["kernel"], choice["source"]) == (slowest, "pinned")
    assert ran["parameters"]["kernel"] == slowest
