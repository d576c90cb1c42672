"""A tune's budget, device and training, for the command and the function alike."""

import math
import time
from typing import TYPE_CHECKING, NamedTuple

from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.fields import Fields
from ..choosing.dispatch import DeviceLike, Selector
from ..choosing.state import is_here
from ..store.records import is_disturbed
from ..text.figures import FEW
from ..training.versions import kernel_versions
from .pacing import slowness
from .profiler import Progress

if TYPE_CHECKING:
    from ..training.promotion import Outcome

MAX_BUDGET_S = 7 * 24 * 3600
_PASSING = 0.1  # Of the problems. So many may be disturbed without a word.


def check_budget(seconds: float) -> float:
    number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not number or not 0 < seconds <= MAX_BUDGET_S:
        rule = f"budget must be a number of seconds, above 0 and at most {MAX_BUDGET_S}"
        Fields("tune").reject("budget", seconds, rule)
    return seconds


class Schedule(NamedTuple):
    """When a tune's steps end, on the monotonic clock."""

    profiling: float
    training: float

    @classmethod
    def of(cls, budget_s: float, refines: bool) -> "Schedule":
        """It keeps about what training takes: less, if that only `refines` a model."""
        end, root = time.monotonic() + check_budget(budget_s), math.sqrt(budget_s)
        kept = (9 + 1.2 * root) * slowness() if refines else 12 + 2 * root
        return cls(end - min(budget_s * (0.4 if refines else 1 / 3), kept), end)


def learn(selector: Selector, device: Device, deadline: float, timed_any: bool) -> "Outcome | None":
    """A tune's second step. Nothing is trained if the timings could not improve on what answers."""
    store = selector.store()
    rows = store.timings(device.name).current().rows
    if selector.model(device):
        too_few = sum(not is_disturbed(its) for its in rows.values()) < FEW
        if too_few or (store.models(device.name) and not timed_any):
            return None
    from ..training.promotion import retrain  # XGBoost is slow to import.

    return retrain(store, device.name, deadline, {"kernels": kernel_versions(device)})


def busy_warning(progress: Progress) -> str | None:
    """What to tell the user if other work competed for the processor, beyond a passing moment."""
    kept, discarded = len(progress.disturbed), progress.discarded
    if not kept and discarded <= _PASSING * (progress.problems + discarded):
        return None
    words = ["the machine was busy, which makes timings too long"]
    if discarded:
        words.append(f"those of {discarded:,} problems were thrown away")
    if kept:
        words.append(f"those of {kept:,} problems are stored, and the next tune takes them again")
    return f"{'; '.join(words)}. Tune again when it is idle."


def local_device(selector: Selector, name: DeviceLike) -> Device:
    if not is_here(device := selector.device(name)):
        raise DeviceError(f"cannot profile {device.name}: only this machine's devices can be timed")
    return device
