"""The Open Inference Protocol, and the weights that its requests may name."""

from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response

from ...selector.store.weights import weight_sizes
from ..http.messages import VERSION, Conv2dRequest, MatmulRequest, Tensors
from ..http.openapi import takes
from ..http.refusals import Refusal
from ..state import worker_state

RELEASE = metadata.version("kernelpick")

router = APIRouter(tags=["run"])

# The protocol's metadata can state only one datatype and one rank for a tensor, so it gives the
# usual ones. Requests may use others.
_RANKS = {
    "conv2d": {"x": 4, "weight": 4, "bias": 1, "y": 4},
    "matmul": {"a": 2, "b": 2, "bias": 1, "y": 2},
}

Model = Annotated[str, Path(examples=list(_RANKS))]


def _example(**shapes: int) -> dict[str, Any]:
    inputs = [
        {"name": name, "shape": [1] * rank, "datatype": "FP32", "data": [2.0]}
        for name, rank in shapes.items()
    ]
    return {"inputs": inputs}


@router.get("/v2")
async def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "kernelpick", "version": RELEASE, "extensions": extensions}


@router.get("/v2/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
async def server_ready() -> dict[str, bool]:
    """A worker listens only once it has loaded. It stays ready while the database is down."""
    return {"live": True, "ready": True}


@router.get("/v2/models/{model}")
@router.get(f"/v2/models/{{model}}/versions/{VERSION}", include_in_schema=False)
async def model_metadata(model: Model) -> dict[str, Any]:
    *inputs, output = (
        {"name": name, "datatype": "FP32", "shape": [-1] * rank}
        for name, rank in _RANKS[_known(model)].items()
    )
    about = {"name": model, "versions": [VERSION], "platform": "kernelpick"}
    return about | {"inputs": inputs, "outputs": [output]}


@router.get("/v2/models/{model}/config")
@router.get(f"/v2/models/{{model}}/versions/{VERSION}/config", include_in_schema=False)
async def model_config(model: Model) -> dict[str, Any]:
    """Triton's ModelConfig. Only the first input is required, since stored weights may stand in
    for the others. A `max_batch_size` of 0 means that no batch axis is implied."""
    first, *others, output = (
        {"name": name, "data_type": "TYPE_FP32", "dims": [-1] * rank}
        for name, rank in _RANKS[_known(model)].items()
    )
    inputs = [
        tensor | {"format": "FORMAT_NONE", "is_shape_tensor": False, "optional": tensor in others}
        for tensor in (first, *others)
    ]
    about = {"name": model, "platform": "kernelpick", "backend": "kernelpick", "max_batch_size": 0}
    return about | {"input": inputs, "output": [output]}


@router.get("/v2/models/{model}/ready")
@router.get(f"/v2/models/{{model}}/versions/{VERSION}/ready", include_in_schema=False)
async def model_ready(model: Model) -> dict[str, Any]:
    return {"name": _known(model), "ready": True}


@router.post(
    "/v2/models/conv2d/infer",
    openapi_extra=takes(Conv2dRequest, "Inferred", _example(x=4, weight=4)),
)
async def conv2d(request: Request) -> Response:
    return worker_state(request).runs.response("infer", op="conv2d")


@router.post(
    "/v2/models/matmul/infer", openapi_extra=takes(MatmulRequest, "Inferred", _example(a=2, b=2))
)
async def matmul(request: Request) -> Response:
    return worker_state(request).runs.response("infer", op="matmul")


@router.post("/v2/models/{model}/infer", include_in_schema=False)
@router.post(f"/v2/models/{{model}}/versions/{VERSION}/infer", include_in_schema=False)
async def any_model(model: Model, request: Request) -> Response:
    return worker_state(request).runs.response("infer", op=_known(model))


@router.api_route(
    "/v2/models/{model}/versions/{rest:path}", methods=["GET", "POST"], include_in_schema=False
)
async def other_version(model: Model) -> None:
    raise Refusal(404, f"the only version of {_known(model)} is {VERSION}")


@router.post("/v1/weights", openapi_extra=takes(Tensors, example=_example(weight=4, bias=1)))
async def add_weights(request: Request) -> Response:
    """Stores constant inputs, and gives the id that an inference passes as `weights`."""
    return worker_state(request).runs.response("add_weights")


@router.get("/v1/weights")
def list_weights(request: Request) -> dict[str, Any]:
    sizes = weight_sizes(worker_state(request).selectors.database())
    return {"weights": [{"id": key, "bytes": size} for key, size in sizes.items()]}


@router.delete("/v1/weights/{id}")
async def remove_weights(id: str, request: Request) -> Response:
    return worker_state(request).runs.response("remove_weights", id=id)


def _known(model: str) -> str:
    if model not in _RANKS:
        raise Refusal(404, f"there is no model {model!r:.100}: they are {' and '.join(_RANKS)}")
    return model
