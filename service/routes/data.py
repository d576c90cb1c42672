"""What the service knows: devices, kernels, models, timings, rules, bundles and demand."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from ...kernels import registry
from ...kernels.errors import DeviceError, KernelpickError
from ...selector.store.demand import KEPT, Demand, most_asked
from ..http.openapi import takes
from ..http.refusals import Refusal
from ..selecting.device_selectors import DeviceSelectors, LoadedDevice
from ..state import storing_state, worker_state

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
    loaded = worker_state(request).selectors.loaded.values()
    states = [selector.state(device) for device, selector in loaded]
    found = (model for state in states for model in (state.model, *state.further_models))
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
    return storing_state(request).data.response("add_model")


@router.get("/timings", response_class=Response)
def export_timings(request: Request, device: DeviceName = None) -> Response:
    """A device's timings, as CSV."""
    name = _loaded_device(request, device).device.name
    return worker_state(request).data.response("export_timings", device=name)


@router.post("/timings", openapi_extra=takes("text/csv"))
async def submit_timings(request: Request, replace: bool = False) -> Response:
    """Stores all of a CSV file's timings, or none. Those already stored stay, unless `replace`."""
    return storing_state(request).data.response("add_timings", replace=str(replace))


@router.get("/rules")
def rules(request: Request, device: DeviceName = None) -> dict[str, Any]:
    """A device's pins and denials."""
    name = _loaded_device(request, device).device.name
    selectors = worker_state(request).selectors
    found = (selectors.bundle or selectors.store()).rules(name)
    return {"device": name, "rules": [rule.to_dict() for rule in found]}


@router.get("/bundle", response_class=Response)
def download_bundle(
    request: Request,
    device: Annotated[
        list[str] | None, Query(description="A device's name, cpu or cuda. It may be repeated.")
    ] = None,
) -> Response:
    """One file with the models, measurements and rules of some devices, or of all."""
    named = [_loaded_device(request, name).device.to_dict() for name in dict.fromkeys(device or ())]
    return worker_state(request).data.response("export_bundle", descriptions=json.dumps(named))


@router.get("/demand")
def demand(
    request: Request, device: DeviceName = None, limit: Annotated[int, Query(ge=1, le=KEPT)] = 50
) -> dict[str, Any]:
    """The most-asked problems of a device, or of all, with today's choice for each."""
    state = worker_state(request)
    selectors = state.selectors
    name = None if device is None else _loaded_device(request, device).device.name
    if selectors.bundle:
        asked = state.answers.tally.most_asked(name, limit)
    else:
        asked = most_asked(selectors.database(), name, limit)
    return {"problems": [_listed(selectors, each) for each in asked]}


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
