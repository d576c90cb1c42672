"""Only an error budget admits the 16-bit kernels, on every way into the service."""

import numpy as np
import pytest
from servers import Server, output, tensors

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import Constraints
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.kernels.operations.operation import widened
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Rule

BUDGET = 2e-3
HOST = registry.backend("cpu").device()
LAYER = kp.Conv2d((1, 32, 10, 10), (16, 32, 3, 3))
PRODUCT = kp.Matmul(12, 32, 64)
LINEAR = kp.Matmul(12, 32, 64, constant_b=True)

each_problem = pytest.mark.parametrize("problem", [LAYER, PRODUCT, LINEAR], ids=repr)


def sixteen_bit(problem):
    """The name of a kernel that computes the problem in int16, within the budget."""
    return next(
        name
        for name, kernel in registry.kernels("cpu", problem.op).items()
        if name.endswith(".int16")
        and not Constraints(max_error=BUDGET).exclusion(kernel, problem, HOST)
    )


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    """Pins put a 16-bit kernel first wherever it is allowed, whatever its speed here."""
    home = tmp_path_factory.mktemp("budgets")
    pins = [Rule("pin", sixteen_bit(problem), problem) for problem in (LAYER, PRODUCT, LINEAR)]
    Store(home / "kernelpick.db").change_rules(HOST, add=pins)
    with Server(home) as server:
        yield server


@each_problem
def test_a_select_offers_them_only_within_a_budget(pinned, problem):
    asked, narrow = problem.to_dict(), sixteen_bit(problem)
    # The default comes again last, since the service remembers its answers.
    for limits, admitted in (
        ({}, False),
        ({"max_error": BUDGET}, True),
        ({"max_error": BUDGET, "exact": True}, False),
        ({}, False),
    ):
        choice = pinned.select(asked, max_alternatives=None, **limits).json()
        ranked = [row["kernel"] for row in (choice, *choice["alternatives"])]
        assert (ranked[0] == narrow) == admitted
        assert any(name.endswith(".int16") for name in ranked) == admitted
        batch = pinned.http.post("/v1/select/batch", json={"problems": [asked], **limits})
        assert batch.json()["choices"][0]["kernel"] == ranked[0]


@pytest.mark.parametrize("pull", [False, True])
def test_the_client_passes_the_budget_on(pinned, pull):
    with kp.Client(pinned.url, timeout=300, fallback=False) as client:
        if pull:
            client.pull()
        for problem in (LAYER, LINEAR):
            for budget in (BUDGET, None):
                choice = client.select(problem, max_error=budget)
                assert choice.kernel.endswith(".int16") == (budget is not None)
                assert client.select_many([problem], max_error=budget) == [choice]


@each_problem
def test_a_run_is_as_accurate_as_it_asks_to_be(pinned, problem):
    rng, narrow, stored = np.random.default_rng(0), sixteen_bit(problem), {}
    arrays = {
        operand.name: rng.standard_normal(operand.shape, np.float32)
        for operand in problem.operands
        if not operand.optional
    }
    expected = OPERATIONS[problem.op].reference(problem, widened(arrays))
    if problem == LINEAR:
        reply = pinned.http.post("/v1/weights", json={"inputs": tensors(b=arrays.pop("b"))})
        stored = {"weights": reply.json()["id"]}

    def run(**parameters):
        response = pinned.infer(problem.op, stored | parameters, **arrays)
        error = np.linalg.norm(output(response) - expected) / np.linalg.norm(expected)
        return response.json()["parameters"]["kernel"], error

    for parameters in ({}, {"kernel": narrow}):
        kernel, error = run(max_error=BUDGET, **parameters)
        assert kernel == narrow
        assert 2e-6 < error < BUDGET  # More than float32's, so the narrow kernel did run.
    kernel, error = run()
    assert not kernel.endswith(".int16")
    assert error < 2e-6
    refusal = pinned.infer(problem.op, stored | {"kernel": narrow}, **arrays)
    assert refusal.status_code == 422
    assert "max_error" in refusal.json()["error"]
