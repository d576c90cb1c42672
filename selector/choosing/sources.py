"""Where a selector reads what is known of devices: a database, a bundle, or what was pulled."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ...kernels.devices import Device
from ...kernels.errors import DataError, KernelpickWarning
from ..store.outdated import answering
from ..store.records import Rule, Timings
from ..text.terminal import printable

# Models are imported where one is read: they need msgspec, which the GPU check does without.
if TYPE_CHECKING:
    from ..models.model import Model
    from ..store.database import Store


class Lender(NamedTuple):
    """A device that may have a model. Reading one takes long, so only those needed are read."""

    device: Device
    read: "Callable[[], Model | None]"


class Source(Protocol):
    def devices(self) -> dict[str, Device]: ...

    def answering(self, device: str) -> Timings:
        """Those of a device's timings that selects answer from."""

    def rules(self, device: str) -> list[Rule]: ...

    def lenders(self, device: str) -> list[Lender]:
        """Those whose models a device may use, itself included."""


def warn(message: str) -> None:
    warnings.warn(printable(message), KernelpickWarning, stacklevel=2)


class DatabaseSource:
    def __init__(self, store: "Store") -> None:
        self._store, self.devices, self.rules = store, store.devices, store.rules

    def answering(self, device: str) -> Timings:
        return answering(self._store.timings(device))

    def lenders(self, device: str) -> list[Lender]:
        stored = self.devices().values()
        return [Lender(each, functools.partial(self._model, each.name)) for each in stored]

    def _model(self, device: str) -> "Model | None":
        own = own_model(self._store, device)
        return own[1] if own else None


def own_model(store: "Store", device: str) -> "tuple[int, Model] | None":
    """The newest stored version that is active and whole."""
    from ..models.model import Model

    for stored in store.models(device):
        if stored.active:
            try:
                model = Model.from_bytes(store.model_data(stored.id))
            except DataError as error:
                warn(f"passing over version {stored.version} of the model of {device}: {error}")
                continue
            if model.device.name == device:
                return stored.version, model
            warn(f"passing over a model of {model.device.name}, stored for {device}")
    return None


class PulledSource:
    """A service's bundles, by device, in front of this process's own source.

    A pulled device is answered as the service answers it, but the process's own rules still bind.
    Other devices may borrow the pulled models.
    """

    def __init__(self, pulled: Mapping[str, Source], own: Source | None) -> None:
        self._pulled, self._own = pulled, [own] if own else []

    def devices(self) -> dict[str, Device]:
        sources = (*self._own, *self._pulled.values())
        return {name: device for source in sources for name, device in source.devices().items()}

    def answering(self, device: str) -> Timings:
        holders = [self._pulled[device]] if device in self._pulled else self._own
        return holders[0].answering(device) if holders else Timings(Device(device))

    def rules(self, device: str) -> list[Rule]:
        pulled = self._pulled[device].rules(device) if device in self._pulled else []
        return pulled + [rule for source in self._own for rule in source.rules(device)]

    def lenders(self, device: str) -> list[Lender]:
        if device in self._pulled:
            return self._pulled[device].lenders(device)
        sources = (*self._own, *self._pulled.values())
        return [lender for source in sources for lender in source.lenders(device)]
