"""The plan file, which freezes a workload's choices so that runs repeat."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError
from ...kernels.operations import problem_from_dict
from ...kernels.problems import Problem
from ..store.collector import check_name
from ..store.records import Rule, current_version
from ..store.unknown import unknown_part, warn_of_unknown
from ..text.tables import read_lines, replacing
from .sources import warn

FORMAT = 1


@dataclass(frozen=True)
class Frozen:
    device: Device
    kernels: Mapping[Problem, str]

    def covers(self, device: Device) -> bool:
        """The choices hold on any device that has the same kernels."""
        if device.imported or self.device.imported:
            return device.name == self.device.name
        return device.backend == self.device.backend

    def pins(self, device: Device) -> list[Rule]:
        planned = self.kernels if self.covers(device) else {}
        return [Rule("pin", kernel, problem) for problem, kernel in planned.items()]


def write_frozen(path: Path, frozen: Frozen) -> None:
    """One choice to a line, for readable diffs."""
    lines = ",\n".join(
        json.dumps({"problem": p.to_dict(), "kernel": name, "version": current_version(name)})
        for p, name in frozen.kernels.items()
    )
    device = json.dumps(frozen.device.to_dict())
    with replacing(path) as file:
        file.write(f'{{"format": {FORMAT}, "device": {device}, "choices": [\n{lines}\n]}}\n')


def read_frozen(path: Path) -> Frozen:
    """Loads whole or not at all."""
    text, failed = "".join(read_lines(path)), f"cannot read the plan file {path}"
    try:
        document = json.loads(text)
        if (found := document["format"]) != FORMAT:
            raise DataError(f"its format is {found!r:.20}, and this kernelpick reads {FORMAT}")
        device, changed = Device.from_dict(document["device"]), set()
        check_name("device", device.name)
        kernels: dict[Problem, str] = {}
        for entry in document["choices"]:
            if part := unknown_part(entry["problem"]):
                warn_of_unknown(part, str(path))
                continue
            problem, name = problem_from_dict(entry["problem"]), entry["kernel"]
            check_name("kernel", name)
            if kernels.setdefault(problem, name) != name:
                raise DataError(f"it gives both {kernels[problem]} and {name} for {problem}")
            if not device.imported and registry.kernel(name).version != entry["version"]:
                changed.add(name)
    except KeyError as error:
        raise DataError(f"{failed}: it lacks {error}") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{failed}: a field has the wrong type") from error
    except (ValueError, DataError) as error:
        raise DataError(f"{failed}: {error}") from error
    if changed:
        warn(f"{path} froze other versions of {', '.join(sorted(changed))}: results may differ")
    return Frozen(device, kernels)


def frozen_by_environment() -> Frozen | None:
    path = os.environ.get("KERNELPICK_PLAN")
    return read_frozen(Path(path).expanduser()) if path else None
