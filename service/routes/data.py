"""What the service knows: devices, kernels, models, timings, rules and demand."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from ...kernels import registry
from ...kernels.errors import DeviceError, KernelpickError
from ...selector.store.demand import KEPT, Demand, most_asked
from ..http.openapi import takes
from ..http.refusals import Refusal
from ..selecting.device_selectors import DeviceSelectors, LoadedDevice
from ..state import worker_state

router = APIRouter(prefix="/v1", tags=["data"])

DeviceName = Annotated[str | None, Query(description="A device's name, cpu or cuda.")]


@router.get("/devices")
async def devices(request: Request) -> dict[str, Any]:
    """Every device that can be asked about. `model` names the device whose model answers for it."""
    selectors = worker_state(request).selectors
    return {
        "devices": [
            loaded.device.to_dict()
            | {"default": name == selectors.default.name}
            | {"model": loaded.model and loaded.model.device.name}
            for name, loaded in selectors.loaded.items()
        ]
    }


@router.get("/kernels")
def kernels() -> dict[str, Any]:
    return {"kernels": [kernel.describe() for kernel in registry.all_kernels().values()]}


@router.get("/models")
def models(request: Request) -> dict[str, Any]:
    """The models in force, with their report cards."""
    found = (loaded.model for loaded in worker_state(request).selectors.loaded.values())
    cards = {model.device.name: model.card for model in found if model}
    return {"models": [{"device": name, "card": card} for name, card in cards.items()]}


@router.get("/models/download", response_class=Response)
def download_model(request: Request, device: DeviceName = None) -> Response:
    """The file of the model that answers for a device."""
    description = json.dumps(_loaded_device(request, device).device.to_dict())
    return worker_state(request).data.response("export_model", description=description)


@router.post("/models", openapi_extra=takes("application/octet-stream"))
async def submit_model(request: Request) -> Response:
    """Checks a model's file, and puts it in force if it passes the gate."""
    return worker_state(request).data.response("add_model")


@router.get("/timings", response_class=Response)
def export_timings(request: Request, device: DeviceName = None) -> Response:
    """A device's timings, as CSV."""
    name = _loaded_device(request, device).device.name
    return worker_state(request).data.response("export_timings", device=name)


@router.post("/timings", openapi_extra=takes("text/csv"))
async def submit_timings(request: Request, replace: bool = False) -> Response:
    """Stores all of a CSV file's timings, or none. Those already stored stay, unless `replace`."""
    return worker_state(request).data.response("add_timings", replace=str(replace))


@router.get("/rules")
def rules(request: Request, device: DeviceName = None) -> dict[str, Any]:
    """A device's pins and denials."""
    name = _loaded_device(request, device).device.name
    found = worker_state(request).selectors.store().rules(name)
    listed = [
        rule._asdict() | {"problem": rule.problem and rule.problem.to_dict()} for rule in found
    ]
    return {"device": name, "rules": listed}


@router.get("/demand")
def demand(
    request: Request, device: DeviceName = None, limit: Annotated[int, Query(ge=1, le=KEPT)] = 50
) -> dict[str, Any]:
    """The most-asked problems of a device, or of all, with today's choice for each."""
    selectors = worker_state(request).selectors
    name = None if device is None else _loaded_device(request, device).device.name
    return {
        "problems": [_listed(selectors, d) for d in most_asked(selectors.database(), name, limit)]
    }


def _listed(selectors: DeviceSelectors, asked: Demand) -> dict[str, Any]:
    row = asked._asdict() | {"problem": asked.problem.to_dict(), "kernel": None, "source": None}
    try:
        device, selector = selectors.find_or_probe(asked.device)
        choice = selector.select(asked.problem, device)
    except KernelpickError:
        return row
    return row | {"kernel": choice.kernel, "source": choice.source}


def _loaded_device(request: Request, device: str | None) -> LoadedDevice:
    """This may block, so routes that call it are not `async`: FastAPI runs them in a thread."""
    try:
        return worker_state(request).selectors.find_or_probe(device)
    except DeviceError as error:
        raise Refusal(404, str(error), "device") from error
