"""The Open Inference Protocol, and the weights that its requests may name."""

import math
from collections.abc import Iterable
from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response

from ...kernels.operations import OPERATIONS, Operation
from ...kernels.operations.signature import Signature
from ...kernels.problems import Operand
from ...selector.store.weights import weight_sizes
from ..http.messages import VERSION, Tensors, run_request
from ..http.openapi import takes
from ..http.refusals import Refusal
from ..jobs.tensors import DATATYPES
from ..state import storing_state, worker_state

RELEASE = metadata.version("kernelpick")

router = APIRouter(tags=["run"])

Model = Annotated[str, Path(examples=list(OPERATIONS))]


def _described(signature: Signature) -> list[tuple[str, str, list[int]]]:
    """The name, datatype and shape of each input, and then of the output. The protocol can state
    only one datatype and one rank for a tensor, so these are the usual ones."""
    operands = (*signature.inputs, signature.output._replace(name="y"))
    return [(each.name, DATATYPES[each.dtype], [-1] * len(each.shape)) for each in operands]


def _tensors(operands: Iterable[Operand]) -> dict[str, Any]:
    inputs = [
        {
            "name": name,
            "shape": shape,
            "datatype": DATATYPES[dtype],
            "data": [2.0] * math.prod(shape),
        }
        for name, shape, dtype, *_ in operands
    ]
    return {"inputs": inputs}


def _example(operands: Iterable[Operand]) -> dict[str, Any]:
    """Each has one element."""
    return _tensors(each._replace(shape=(1,) * len(each.shape)) for each in operands)


def _call_example(operation: Operation[Any]) -> dict[str, Any]:
    """Where some parameters must be given, it is the operation's smallest case."""
    signature, required = operation.signature, operation.fields.keys() - operation.defaults.keys()
    if required.isdisjoint(signature.parameters):
        return _example(each for each in signature.inputs if not each.optional)
    case = min(operation.cases.values(), key=lambda problem: problem.nbytes)
    given = operation.stored_fields(case)
    parameters = {name: given[name] for name in signature.parameters if name in given}
    return _tensors(each for each in case.operands if not each.optional) | {
        "parameters": parameters
    }


def _weights_example() -> dict[str, Any]:
    signature = next(each.signature for each in OPERATIONS.values() if each.signature.weight)
    return _example(each for each in signature.inputs if each.name in (signature.weight, "bias"))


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
        {"name": name, "datatype": datatype, "shape": shape}
        for name, datatype, shape in _described(OPERATIONS[_known(model)].signature)
    )
    about = {"name": model, "versions": [VERSION], "platform": "kernelpick"}
    return about | {"inputs": inputs, "outputs": [output]}


@router.get("/v2/models/{model}/config")
@router.get(f"/v2/models/{{model}}/versions/{VERSION}/config", include_in_schema=False)
async def model_config(model: Model) -> dict[str, Any]:
    """Triton's ModelConfig. An input that stored weights may stand in for is optional. A
    `max_batch_size` of 0 means that no batch axis is implied."""
    signature = OPERATIONS[_known(model)].signature
    *tensors, output = (
        {"name": name, "data_type": f"TYPE_{datatype}", "dims": shape}
        for name, datatype, shape in _described(signature)
    )
    inputs = [
        tensor
        | {"format": "FORMAT_NONE", "is_shape_tensor": False}
        | {"optional": operand.optional or operand.name == signature.weight}
        for tensor, operand in zip(tensors, signature.inputs, strict=True)
    ]
    about = {"name": model, "platform": "kernelpick", "backend": "kernelpick", "max_batch_size": 0}
    return about | {"input": inputs, "output": [output]}


@router.get("/v2/models/{model}/ready")
@router.get(f"/v2/models/{{model}}/versions/{VERSION}/ready", include_in_schema=False)
async def model_ready(model: Model) -> dict[str, Any]:
    return {"name": _known(model), "ready": True}


def _add_infer_route(op: str) -> None:
    """Each operation has a route of its own, so that OpenAPI can describe its parameters."""
    described = takes(run_request(op), "Inferred", _call_example(OPERATIONS[op]))

    @router.post(f"/v2/models/{op}/infer", name=op, openapi_extra=described)
    async def infer(request: Request) -> Response:
        return worker_state(request).runs.response("infer", op=op)


for _op in OPERATIONS:
    _add_infer_route(_op)


@router.post("/v2/models/{model}/infer", include_in_schema=False)
@router.post(f"/v2/models/{{model}}/versions/{VERSION}/infer", include_in_schema=False)
async def any_model(model: Model, request: Request) -> Response:
    return worker_state(request).runs.response("infer", op=_known(model))


@router.api_route(
    "/v2/models/{model}/versions/{rest:path}", methods=["GET", "POST"], include_in_schema=False
)
async def other_version(model: Model) -> None:
    raise Refusal(404, f"the only version of {_known(model)} is {VERSION}")


@router.post("/v1/weights", openapi_extra=takes(Tensors, example=_weights_example()))
async def add_weights(request: Request) -> Response:
    """Stores constant inputs, and gives the id that an inference passes as `weights`."""
    return storing_state(request).runs.response("add_weights")


@router.get("/v1/weights")
def list_weights(request: Request) -> dict[str, Any]:
    selectors = worker_state(request).selectors
    sizes = {} if selectors.bundle else weight_sizes(selectors.database())
    return {"weights": [{"id": key, "bytes": size} for key, size in sizes.items()]}


@router.delete("/v1/weights/{id}")
async def remove_weights(id: str, request: Request) -> Response:
    return storing_state(request).runs.response("remove_weights", id=id)


def _known(model: str) -> str:
    if model not in OPERATIONS:
        raise Refusal(404, f"there is no model {model!r:.100}: they are {', '.join(OPERATIONS)}")
    return model
