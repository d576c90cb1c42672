"""The service and its client, for an operation that only the tests define."""

import dataclasses

import numpy as np
import pytest
from servers import Server, output

import kernelpick as kp
from kernelpick.kernels.operations import OPERATIONS, Operation
from kernelpick.kernels.operations.signature import Call, InputError
from kernelpick.kernels.problems import Operand, Problem


def test_it_is_selected_described_and_run(toy, tmp_path):
    with Server(tmp_path) as server, kp.Client(server.url, timeout=300, fallback=False) as client:
        assert client.select(toy.Gated(5, 6)).kernel.startswith("cpu.custom.gated.")
        assert_described(server)
        assert_run(server)


def assert_described(server):
    document = server.http.get("/openapi.json").json()
    schemas, route = document["components"]["schemas"], "/v2/models/gated/infer"
    ops = [problem["properties"]["op"]["const"] for problem in schemas["Problem"]["oneOf"]]
    assert ops == list(OPERATIONS)
    assert "gated" in ops
    common = schemas["MatmulParameters"]["properties"].keys()
    assert schemas["GatedParameters"]["properties"].keys() - common == {"by_column"}
    example = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]
    assert output(server.http.post(route, json=example["example"])).tolist() == [[8]]

    metadata, config = (server.http.get(f"/v2/models/gated{end}").json() for end in ("", "/config"))
    ranks = {tensor["name"]: len(tensor["shape"]) for tensor in metadata["inputs"]}
    assert ranks == {"x": 2, "gate": 2, "table": 2, "offset": 1}
    assert [tensor["optional"] for tensor in config["input"]] == [False, False, False, True]


def assert_run(server):
    rng, shapes = np.random.default_rng(0), {"x": (5, 6), "gate": (5, 6), "table": (6, 3)}
    given = {name: rng.integers(-9, 9, shape).astype(np.float16) for name, shape in shapes.items()}
    expected, offset = (
        (given["x"] * given["gate"]).astype(float) @ given["table"],
        given["x"][0, :3],
    )
    np.testing.assert_array_equal(output(server.infer("gated", **given)), expected)
    response = server.infer("gated", {"by_column": True}, **given, offset=offset)
    np.testing.assert_array_equal(output(response), expected + offset)
    assert response.json()["outputs"][0]["datatype"] == "FP32"

    for parameters, changed, field, rule in [
        ({}, {"gate": given["table"]}, "gate", "gate of shape [6, 3]: it must be [5, 6]"),
        ({}, {"x": offset}, "x", "it needs an axis 1, for terms"),
        ({}, {"bias": offset}, "bias", "its inputs are x, gate, table and, optionally, offset"),
        ({"rows": 5}, {}, "parameters.rows", "unknown field"),
        ({"activation": "relu"}, {}, "activation", "the problem has none"),
    ]:
        refusal = server.infer("gated", parameters, **given | changed)
        assert (refusal.status_code, refusal.json()["field"]) == (422, field)
        assert rule in refusal.json()["error"]


@dataclasses.dataclass(frozen=True)
class Repeated(Problem):
    op = "repeated"

    size: int
    times: int
    dtype: str = "float16"

    @property
    def operands(self):
        return Operand("x", (self.size,), self.dtype), Operand("scale", (1,), "float32")


CASES = {"only": Repeated(1, 1)}


class RepeatedOperation(Operation[Repeated]):
    problem_class = Repeated
    cases = CASES
    reference = None


def test_a_field_that_only_happens_to_equal_a_size_is_a_parameter():
    signature, shapes = RepeatedOperation().signature, {"x": (7,), "scale": (1,)}
    assert list(signature.parameters) == ["times"]
    dtype = signature.common_dtype({"scale": "float32", "x": "bfloat16"})
    assert signature.arrange(Call(shapes, dtype, {"times": 3})).problem == Repeated(
        7, 3, "bfloat16"
    )
    with pytest.raises(InputError, match="without parameter times"):
        signature.arrange(Call(shapes, dtype, {"times": None}))
