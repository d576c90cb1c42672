"""The Open Inference Protocol, through NVIDIA's client and as plain JSON."""

import gzip
import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from servers import DATATYPES, output, tensors
from tritonclient.utils import InferenceServerException

from kernelpick import __version__, select
from kernelpick.kernels import registry
from kernelpick.kernels.operations import OPERATIONS, Conv2d
from kernelpick.kernels.operations.conv2d.reference import conv2d_reference

TOLERANCE = {"float32": 1e-4, "float64": 1e-11, "float16": 4e-3, "bfloat16": 3e-2}


def random(*shape, dtype="float32"):
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(kind)


def assert_close(y, expected, dtype="float32"):
    assert y.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(y.astype(float), expected, rtol=0, atol=TOLERANCE[dtype] * scale)


def convolved(x, w, bias=None, **geometry):
    x, w = x.astype(float), w.astype(float)
    bias = None if bias is None else bias.astype(float)
    return conv2d_reference(Conv2d(x.shape, w.shape, dtype="float64", **geometry), x, w, bias)


def triton_inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, list(a.shape), DATATYPES[a.dtype.name]).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://"), network_timeout=300) as c:
        yield c


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("matmul")
    assert client.is_model_ready("matmul", "1")
    assert not client.is_model_ready("resnet")
    assert not client.is_model_ready("matmul", "2")
    assert client.get_server_metadata() == {
        "name": "kernelpick",
        "version": __version__,
        "extensions": ["binary_tensor_data", "model_configuration"],
    }
    metadata = client.get_model_metadata("conv2d")
    assert metadata == client.get_model_metadata("conv2d", *metadata["versions"])
    assert [tensor["name"] for tensor in metadata["inputs"]] == ["x", "weight", "bias"]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1] * 4}]
    for call in (
        client.get_model_metadata,
        client.get_model_config,
        lambda name: client.infer(name, []),
    ):
        with pytest.raises(InferenceServerException, match=r"404.*no model 'resnet'"):
            call("resnet")


@pytest.mark.parametrize("model", OPERATIONS)
def test_a_models_configuration_agrees_with_its_metadata(client, model):
    config, metadata = client.get_model_config(model), client.get_model_metadata(model)
    assert config == client.get_model_config(model, "1")
    assert (config["name"], config["max_batch_size"]) == (model, 0)
    for side in ("input", "output"):
        assert [(t["name"], t["data_type"], t["dims"]) for t in config[side]] == [
            (t["name"], f"TYPE_{t['datatype']}", t["shape"]) for t in metadata[f"{side}s"]
        ]


@pytest.mark.parametrize("model", ["conv2d", "matmul"])
def test_an_input_that_may_be_stored_is_optional(client, model):
    inputs = client.get_model_config(model)["input"]
    assert [tensor["optional"] for tensor in inputs] == [False, True, True]


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_operation_is_selected_and_runs_its_documented_example(server, op):
    for case in OPERATIONS[op].cases.values():
        assert server.select(case.to_dict()).json()["kernel"] == select(case).kernel
    route = f"/v2/models/{op}/infer"
    described = server.http.get("/openapi.json").json()["paths"][route]["post"]["requestBody"]
    response = server.http.post(route, json=described["content"]["application/json"]["example"])
    assert np.isfinite(output(response).item())
    assert response.json()["parameters"]["kernel"] in registry.kernels("cpu", op)


@pytest.mark.parametrize("whole", ["np", "pd", None])
def test_mlservers_content_types_are_accepted_at_every_level(server, whole):
    a, b, array = random(2, 3), random(3, 4), {"content_type": "np", "headers": None}
    body = {
        "parameters": {"content_type": whole, "headers": None},
        "inputs": [tensor | {"parameters": array} for tensor in tensors(a=a, b=b)],
        "outputs": [{"name": "y", "parameters": array}],
    }
    assert_close(output(server.http.post("/v2/models/matmul/infer", json=body)), a @ b)


@pytest.mark.parametrize("dtype", DATATYPES)
@pytest.mark.parametrize("binary", [True, False])
def test_a_convolution_in_each_datatype_and_encoding(client, dtype, binary):
    x, w, bias = (random(*s, dtype=dtype) for s in ((2, 6, 9, 8), (4, 3, 3, 2), (4,)))
    result = client.infer(
        "conv2d",
        triton_inputs(binary or dtype == "bfloat16", x=x, weight=w, bias=bias),
        outputs=[triton.InferRequestedOutput("y", binary_data=binary)],
        request_id="r-1",
        parameters={"stride_h": 2, "pad_w": 1, "dilation_w": 2, "groups": 2},
    )
    expected = convolved(x, w, bias, stride=(2, 1), padding=(0, 1), dilation=(1, 2), groups=2)
    assert_close(result.as_numpy("y"), expected, dtype)
    assert result.get_response()["id"] == "r-1"
    assert ("data" in result.get_output("y")) != binary


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_binary_and_json_inputs_mix(client, compression):
    a, b = random(300, 500), random(500, 400)
    inputs = triton_inputs(False, bias=b[0]) + triton_inputs(b=b, a=a)
    result = client.infer(
        "matmul", inputs, "1", request_compression_algorithm=compression, timeout=9
    )
    assert_close(result.as_numpy("y"), a.astype(float) @ b + b[0])


def test_nan_and_infinity_cross_json_both_ways(client, server):
    a, b = np.float32([[np.nan], [np.inf], [-np.inf], [1]]), np.float32([[2]])
    outputs = [triton.InferRequestedOutput("y", binary_data=False)]
    y = client.infer("matmul", triton_inputs(False, a=a, b=b), outputs=outputs).as_numpy("y")
    np.testing.assert_array_equal(y, 2 * a)
    (y,) = server.infer("matmul", a=a, b=b).json()["outputs"]
    assert y["data"] == ["NaN", "Infinity", "-Infinity", 2]


@pytest.mark.parametrize(
    ("parameters", "geometry"),
    [
        ({"padding": "same", "stride": 2}, {"padding": "same", "stride": 2}),
        ({"padding": 2, "pad_w": 0, "pad_bottom": 1}, {"padding": ((2, 1), (0, 0))}),
        ({"dilation": 2, "layout": "nhwc"}, {"dilation": 2}),
        ({"max_pool": True}, {"max_pool": True}),
    ],
)
def test_the_geometry_of_a_convolution(server, parameters, geometry):
    x, w = random(1, 3, 10, 9), random(5, 3, 3, 3)
    y = output(server.infer("conv2d", parameters, x=x, weight=w))
    assert_close(y, convolved(x, w, **geometry))


def test_channels_last_tensors_travel_as_they_lie(server):
    x, w = random(2, 3, 7, 6), random(5, 3, 3, 3)
    parameters = {"channels_last": True, "activation": "relu"}
    y = output(server.infer("conv2d", parameters, x=x.transpose(0, 2, 3, 1), weight=w))
    assert_close(y, np.maximum(convolved(x, w), 0).transpose(0, 2, 3, 1))


SHAPES = [
    ((3, 4), (4, 5)),
    ((2, 3, 4), (2, 4, 5)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((4,), (4,)),
    ((0, 3, 4), (4, 5)),
    ((3, 0), (0, 5)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_products_broadcast_as_numpys_do(server, left, right):
    a, b = random(*left), random(*right)
    assert_close(output(server.infer("matmul", a=a, b=b)), a.astype(float) @ b)
    key = server.http.post("/v1/weights", json={"inputs": tensors(b=b)}).json()["id"]
    assert_close(output(server.infer("matmul", {"weights": key}, a=a)), a.astype(float) @ b)


def test_a_kernel_can_be_forced(server):
    x, w = random(1, 8, 12, 12), random(8, 8, 3, 3)
    problem = {"op": "conv2d", "input": x.shape, "weight": w.shape}
    name = server.select(problem, vendor=False).json()["alternatives"][-1]["kernel"]
    response = server.infer("conv2d", {"kernel": name}, x=x, weight=w)
    assert response.json()["parameters"]["kernel"] == name
    assert_close(output(response), convolved(x, w))
    other = next(iter(registry.kernels("cpu", "matmul")))
    refusal = server.infer("conv2d", {"kernel": other}, x=x, weight=w)
    assert refusal.status_code == 422
    assert "it computes matmul" in refusal.json()["error"]


def test_weights_are_uploaded_once_and_run_many_times(server, client):
    w, bias = random(4, 3, 3, 3), random(4)
    body, length = client.generate_request_body(triton_inputs(weight=w))
    binary = {"Inference-Header-Content-Length": str(length)}
    key = server.http.post("/v1/weights", content=body, headers=binary).json()["id"]
    assert server.http.post("/v1/weights", json={"inputs": tensors(weight=w)}).json() == {"id": key}
    assert key in [row["id"] for row in server.http.get("/v1/weights").json()["weights"]]
    for size, extra in [(8, {}), (8, {"bias": bias}), (8, {"bias": -bias}), (8, {}), (11, {})]:
        x = random(1, 3, size, size)
        result = client.infer("conv2d", triton_inputs(x=x, **extra), parameters={"weights": key})
        assert_close(result.as_numpy("y"), convolved(x, w, **extra))
    assert server.infer("conv2d", {"weights": key}, x=x, weight=w).json()["field"] == "weight"
    assert server.http.delete(f"/v1/weights/{key}").status_code == 200
    assert server.http.delete(f"/v1/weights/{key}").status_code == 404
    assert server.infer("conv2d", {"weights": key}, x=x).status_code == 404


A, B = tensors(a=np.ones((2, 2), np.float32), b=np.ones((2, 2), np.float32))
NO_DATA = {"name": "a", "shape": [2, 2], "datatype": "FP32"}


@pytest.mark.parametrize(
    ("body", "field", "rule"),
    [
        ({"inputs": [A]}, "b", "without input b"),
        ({"inputs": [A, A]}, "a", "given twice"),
        ({"inputs": [A, B, B | {"name": "c"}]}, "c", "its inputs are a, b"),
        ({"inputs": [A, B, B | {"name": "bias"}]}, "bias", "must be [2]"),
        ({"inputs": [A | {"data": [1, 2, 3]}, B]}, "a", "the 4 numbers of shape [2, 2]"),
        ({"inputs": [A | {"data": [[1], [2, 3, 4]]}, B]}, "a", "the 4 numbers"),
        ({"inputs": [A | {"data": [[1, 2, 3, 4]]}, B]}, "a", "the 4 numbers"),
        ({"inputs": [A | {"data": [1, 2, None, 4]}, B]}, "a", "got `null`"),
        ({"inputs": [A | {"data": [1, 2, True, 4]}, B]}, "a", "got `bool`"),
        ({"inputs": [A | {"data": [1, 2, "3", 4]}, B]}, "a", "'3'"),
        ({"inputs": [A | {"datatype": "INT8"}, B]}, "a", "not one of FP32"),
        ({"inputs": [A | {"datatype": "FP64"}, B]}, "b", "float32, with a in float64"),
        ({"inputs": [A | {"shape": [1, 4]}, B]}, "b", "a has 4 columns, but b has 2 rows"),
        ({"inputs": [A | {"shape": [-2, -2]}, B]}, "inputs[0].shape[0]", ">= 0"),
        ({"inputs": [NO_DATA, B]}, "a", "either data or"),
        ({"inputs": [NO_DATA | {"parameters": {"binary_data_size": 16}}, B]}, "a", "0 bytes are"),
        ({"inputs": [A, B], "outputs": [{"name": "z"}]}, "outputs", "the only output is y"),
        ({"inputs": [A, B], "parameters": {"groups": 2}}, "parameters.groups", "unknown field"),
        (
            {"inputs": [A, B], "parameters": {"content_type": "str"}},
            "parameters.content_type",
            "str",
        ),
        ({"inputs": [A, B], "parameters": {"activation": "step"}}, "activation", "one of relu"),
        ({"inputs": [A, B], "parameters": {"device": "abacus"}}, "device", "one of cpu"),
    ],
)
def test_a_bad_request_names_the_field_and_the_rule(server, body, field, rule):
    response = server.http.post("/v2/models/matmul/infer", json=body)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert rule in response.json()["error"]


HEAD = json.dumps({"inputs": [NO_DATA | {"parameters": {"binary_data_size": 12}}, B]}).encode()
WHOLE = json.dumps({"inputs": [A, B]}).encode()


@pytest.mark.parametrize(
    ("body", "headers", "status", "rule"),
    [
        (HEAD + bytes(12), {"inference-header-content-length": len(HEAD)}, 422, "16 bytes, not 12"),
        (WHOLE + bytes(3), {"inference-header-content-length": len(WHOLE)}, 422, "to no input"),
        (WHOLE, {"inference-header-content-length": 9999}, 400, "within the body's"),
        (WHOLE, {"inference-header-content-length": -1}, 400, "within the body's"),
        (WHOLE, {"content-encoding": "br"}, 415, "gzip or deflate"),
        (
            gzip.compress(WHOLE, mtime=0)[:-9],
            {"content-encoding": "gzip"},
            400,
            "one whole gzip stream",
        ),
    ],
)
def test_a_badly_framed_body_is_refused(server, body, headers, status, rule):
    headers = {name: str(value) for name, value in headers.items()}
    response = server.http.post("/v2/models/matmul/infer", content=body, headers=headers)
    assert response.status_code == status
    assert rule in response.json()["error"]
