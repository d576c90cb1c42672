"""A tune's budget and device, for the command and the function alike."""

import math

from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.fields import Fields
from ..choosing.dispatch import DeviceLike, Selector
from ..choosing.state import is_here

MAX_BUDGET_S = 7 * 24 * 3600


def check_budget(seconds: float) -> float:
    number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not number or not 0 < seconds <= MAX_BUDGET_S:
        rule = f"budget must be a number of seconds, above 0 and at most {MAX_BUDGET_S}"
        Fields("tune").reject("budget", seconds, rule)
    return seconds


def profiling_share(budget_s: float) -> float:
    """Of a tune's budget. The rest is about what training takes."""
    return check_budget(budget_s) - min(budget_s / 3, 12 + 2 * math.sqrt(budget_s))


def local_device(selector: Selector, name: DeviceLike) -> Device:
    if not is_here(device := selector.device(name)):
        raise DeviceError(f"cannot profile {device.name}: only this machine's devices can be timed")
    return device
