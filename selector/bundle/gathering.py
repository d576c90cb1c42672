"""Makes a bundle of what a selector answers from."""

from collections.abc import Sequence

from ...kernels.devices import Device
from ..choosing.dispatch import Selector, default_selector
from ..choosing.state import stored_models_for
from ..store.records import Timings
from .file import bundle_bytes


def gather(selector: Selector, devices: Sequence[Device] = ()) -> bytes:
    """For `devices`, or else for all that anything is stored for, or else for this CPU.

    It holds the stored models that they borrow too, but no shipped one: every reader has those.
    """
    source, entries, models = selector.source(), [], {}
    stored = [selector.device(name) for name in source.devices()] if source and not devices else []
    for device in dict.fromkeys(devices or stored or [selector.device()]):
        timings = source.answering(device.name) if source else Timings(device)
        rules = source.rules(device.name) if source else []
        planned = selector.frozen.pins(device) if selector.frozen else []
        entries.append((Timings(device, timings.rows, timings.networks), rules + planned))
        for model in stored_models_for(source, device) if source else ():
            models[model.device.name] = model
    return bundle_bytes(entries, models.values())


def bundle_for_this_processor() -> bytes:
    """What this process knows of its processor, at any number of threads, for a library that
    selects without Python. It is empty if nothing is stored, and creates no database."""
    selector = default_selector()
    here, source = selector.device(), selector.source()
    stored = source.devices().values() if source else ()
    if not (stored or selector.frozen):
        return b""
    alike = [d for d in stored if d.processor == here.processor and d.name != here.name]
    return gather(selector, [here, *alike])
