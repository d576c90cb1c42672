"""Uploads and downloads. What comes in is checked whole before any of it is stored."""

import io
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ...kernels.devices import Device
from ...kernels.errors import DataError
from ...selector.bundle.gathering import gather
from ...selector.choosing.dispatch import Selector
from ...selector.choosing.frozen import frozen_by_environment
from ...selector.models.model import Model
from ...selector.store.collector import Collector
from ...selector.store.database import Store
from ...selector.store.timings_csv import read_timings, write_timings
from ..capacity import limited_store
from ..http.refusals import Refusal, Reply, check_limit
from ..settings import Settings
from .frames import Job


def add_timings(settings: Settings, job: Job, body: bytes) -> tuple[Reply, None]:
    collector = Collector()
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        file.write(body)
        file.flush()
        try:
            read_timings(Path(file.name), collector)
        except DataError as error:
            raise Refusal(422, str(error).replace(file.name, "the timings")) from error
    store, found = limited_store(settings, "max_timings"), collector.collected()
    _check_devices(settings, store, [timings.device for timings in found])
    added = store.add(found, replace=job.arguments["replace"] == "True")
    read = sum(map(len, found))
    return _json({"read": read, "added": added, "skipped": collector.skipped})


def export_timings(settings: Settings, job: Job, body: bytes) -> tuple[Reply, None]:
    text, selector = io.StringIO(), Selector()
    write_timings(text, [(selector.bundle() or selector.store()).timings(job.arguments["device"])])
    return _download(text.getvalue().encode(), "text/csv; charset=utf-8", "timings.csv")


def add_model(settings: Settings, job: Job, body: bytes) -> tuple[Reply, None]:
    store, model = limited_store(settings, "max_models_bytes"), Model.from_bytes(body)
    _check_devices(settings, store, [model.device])
    from ...selector.training.promotion import submit  # XGBoost is slow to import.

    outcome = submit(store, model)
    verdict = {name: getattr(outcome, name) for name in ("promoted", "reason", "version")}
    return _json({"device": model.device.name, **verdict})


def export_model(settings: Settings, job: Job, body: bytes) -> tuple[Reply, None]:
    selector, device = Selector(), Device.from_dict(json.loads(job.arguments["description"]))
    selector.reload(device)
    if not (model := selector.model(device)):
        raise Refusal(404, f"{device.name} has no model", "device")
    return _download(model.to_bytes(), "application/gzip", "model.json.gz")


def export_bundle(settings: Settings, job: Job, body: bytes) -> tuple[Reply, None]:
    selector = Selector()
    selector.use_frozen(frozen_by_environment())
    selector.reload()  # A database that is down must not give an empty bundle.
    data = gather(selector, list(map(Device.from_dict, json.loads(job.arguments["descriptions"]))))
    return _download(data, "application/octet-stream", "kernelpick.bundle")


def _check_devices(settings: Settings, store: Store, devices: Iterable[Device]) -> None:
    """Limits the number of devices, because every worker holds them all in memory. Also refuses an
    upload that would change a stored device's description."""
    known = store.devices()
    for device in devices:
        stored = known.get(device.name)
        if stored and not (stored.imported or device.imported) and stored != device:
            rule = "its description differs from the stored one, so give it another name"
            raise Refusal(422, f"cannot store anything for {device.name}: {rule}", "device")
        if not stored:
            known[device.name] = device
            check_limit(settings, "max_devices", len(known), "cannot store device number {}", 413)


def _json(answer: dict[str, object]) -> tuple[Reply, None]:
    return Reply(json.dumps(answer).encode()), None


def _download(data: bytes, media_type: str, name: str) -> tuple[Reply, None]:
    disposition = ("content-disposition", f'attachment; filename="{name}"')
    return Reply(data, headers=(("content-type", media_type), disposition)), None
