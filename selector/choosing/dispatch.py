"""The selector: finds a request's device, and keeps that device's state and answers in memory."""

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import _native
from ...kernels import registry
from ...kernels.constraints import DEFAULT, Constraints
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ...kernels.fields import Fields
from ...kernels.operations import checked_problem
from ...kernels.problems import Problem
from ..store.location import bundle_location, default_location
from ..store.records import Rule, Timing, Timings
from .choice import Choice
from .chooser import Chooser, Request
from .frozen import Frozen, frozen_by_environment
from .sources import DatabaseSource, PulledSource, Source, warn
from .state import DeviceState, existing_store, open_store, read_state

if TYPE_CHECKING:
    from ..bundle.file import Bundle
    from ..models.model import Model
    from ..store.database import Store

CACHED_CHOICES = 8192  # For each device.
MAX_DEVICES = 64

DeviceLike = Device | str | None

_READER = Fields("select")
_SELECTORS: "weakref.WeakSet[Selector]" = weakref.WeakSet()


class Selector:
    """A device's first select reads its state. Later ones never wait, even during a `reload`."""

    def __init__(self, location: str | Path | None = None) -> None:
        self._bundle_path = None if location else bundle_location()
        self.location = None if self._bundle_path else location or default_location()
        """None for a selector without a database."""
        self.frozen: Frozen | None = None
        self._bundle: Bundle | None = None
        self._pulled: dict[str, Source] = {}
        """Bundles from services, by device."""
        self._given: Model | None = None
        self._stored_devices: dict[str, Device] | None = None
        self._choosers: dict[str | None, Chooser] = {}
        """By device name, and this CPU's also under None."""
        self._lock = threading.RLock()
        self._complaint = ""
        _SELECTORS.add(self)

    @classmethod
    def without_database(cls, bundle: "Bundle | None" = None) -> "Selector":
        """It answers from `bundle` and the shipped models, whatever the environment names."""
        selector = cls()
        selector.location, selector._bundle_path, selector._bundle = None, None, bundle
        return selector

    @classmethod
    def from_model(cls, model: "Model") -> "Selector":
        """A selector that has no database, and answers for the model's device."""
        selector = cls.without_database()
        selector._given = model
        selector._stored_devices = {model.device.name: model.device}
        return selector

    def select(
        self,
        problem: Problem,
        device: DeviceLike = None,
        constraints: Constraints = DEFAULT,
        *,
        one_shot: bool = False,
        vendor: bool = True,
        explain: bool = False,
    ) -> Choice:
        """`one_shot` adds the cost of preparing weights; `vendor=False` keeps to our kernels."""
        if not isinstance(problem, Problem):
            checked_problem("select", problem)
        chooser = (device is None and self._choosers.get(None)) or self._chooser(device)
        key: object = problem._packed or problem  # Bytes hash and compare without Python's help.
        request = None
        if constraints is not DEFAULT or one_shot or not vendor:
            request = Request(constraints, one_shot, vendor)
            key = (key, request)
        if explain:
            return chooser.explain(problem, request)
        cache = chooser.cache
        if (choice := cache.get(key)) is None:
            if len(cache) >= CACHED_CHOICES:
                cache.clear()  # An answer takes microseconds: keeping the recent ones costs more.
            choice = cache[key] = chooser.choose(problem, request)
        return choice

    def asking(
        self,
        device: DeviceLike,
        constraints: Constraints,
        one_shot: bool,
        vendor: bool,
        explain: bool,
    ) -> Callable[[Problem], Choice]:
        """`select` without its cache, for many problems that share the other arguments."""
        chooser = self._chooser(device)
        plain = constraints is DEFAULT and not one_shot and vendor
        request = None if plain else Request(constraints, one_shot, vendor)
        choose = chooser.explain if explain else chooser.choose
        return lambda problem: choose(problem, request)

    def select_measuring(
        self,
        problem: Problem,
        device: DeviceLike = None,
        constraints: Constraints = DEFAULT,
        **options: Any,
    ) -> Choice:
        """As `select`, but first races the best few kernels if the answer is uncertain."""
        from ..profiling.refine import refine  # Most processes never measure.

        select = functools.partial(Selector.select, self)
        return refine(select, self.record, problem, self.device(device), constraints, **options)

    def state(self, device: DeviceLike = None) -> DeviceState:
        return self._chooser(device).state

    def store(self) -> "Store":
        if self._bundle_path:
            raise DataError(
                "cannot use the database: KERNELPICK_BUNDLE is set, and a bundle is read-only; "
                "unset it for this"
            )
        if self.location is None:
            raise DataError("cannot store anything: this selector has no database")
        return open_store(self.location)

    def bundle(self) -> "Bundle | None":
        """The one that answers in place of a database."""
        if self._bundle_path and not self._bundle:
            self._read_bundle(self._bundle_path)
        return self._bundle

    def source(self) -> Source | None:
        """What it reads devices from, or None if nothing is stored."""
        store = existing_store(self.location)
        return self._behind_pulled(DatabaseSource(store) if store else self.bundle())

    def adopt(self, pulled: "Bundle") -> None:
        """Answers for a bundle's devices from it, in place of what is stored for them."""
        with self._lock:
            self._pulled = self._pulled | dict.fromkeys(pulled.devices(), pulled)
            self._stored_devices, self._choosers = None, {}

    def model(self, device: DeviceLike = None) -> "Model | None":
        """The model in force, which may be another device's."""
        return self._chooser(device).state.model

    def device(self, device: DeviceLike = None) -> Device:
        """The device that None (this CPU), "cpu", "cuda" or a device's name stands for."""
        if isinstance(device, Device):
            return device
        if device is not None and not isinstance(device, str):
            _READER.reject("device", device, "device must be cpu, cuda or a device's name")
        if device is None or device.lower() in registry.BACKENDS:
            return registry.backend((device or "cpu").lower()).device()
        if chooser := self._choosers.get(device):
            return chooser.device
        known = {other.name: other for other in self.devices()}
        if device not in known:
            names = ", ".join((*registry.BACKENDS, *list(known)[:20]))
            raise DeviceError(f"there is no device named {device!r:.100}: choose from {names}")
        return known[device]

    def devices(self) -> list[Device]:
        """This CPU, those that anything is stored for, and those that a back end describes."""
        if (stored := self._stored_devices) is None:
            with self._lock:
                try:
                    stored = self._read_devices()
                except DataError as error:
                    self._complain(error)
                    pulled = self._behind_pulled(None)
                    stored = self._stored_devices = pulled.devices() if pulled else {}
        described = [d for name in registry.BACKENDS for d in registry.backend(name).described()]
        best: dict[str, Device] = {}
        for device in (self.device(), *stored.values(), *described):
            if device.name not in best or best[device.name].imported:
                best[device.name] = device
        return list(best.values())

    def reload(self, device: DeviceLike = None) -> None:
        """Takes up what has been stored since: for `device`, or for all that are in use.

        If the database or the bundle fails, this raises DataError and the old state goes on.
        """
        with self._lock:
            if self._bundle_path:
                self._read_bundle(self._bundle_path)
            elif self.location is None:
                return
            self._read_devices()
            in_use = {name: chooser.device for name, chooser in self._choosers.items() if name}
            if device is not None:
                named = self.device(device)
                in_use = {named.name: named}
            known = {other.name: other for other in self.devices()}
            for name, old in in_use.items():
                self._install(self._read(known.get(name, old) if old.imported else old))

    def change_rules(
        self, device: DeviceLike, add: Sequence[Rule] = (), remove: Sequence[Rule] = ()
    ) -> int:
        """Stores the change, and returns how many rules were removed."""
        with self._lock:
            state, store = self._chooser(device).state, self.store()
            removed = store.change_rules(state.device, add, remove)
            rules = PulledSource(self._pulled, DatabaseSource(store)).rules(state.device.name)
            self._install(dataclasses.replace(state, rules=rules))
            return removed

    def remember(self, device: Device, problem: Problem, timings: list[Timing]) -> None:
        """Answers from new timings at once, without storing them."""
        with self._lock:
            self._chooser(device).remember(problem, timings)

    def record(self, device: Device, problem: Problem, timings: list[Timing]) -> None:
        """Answers from new timings at once, and stores them if the database allows."""
        with self._lock:
            self._chooser(device).remember(problem, timings)
            if self._bundle_path:
                return
            try:
                self.store().add([Timings(device, {problem: timings})], replace=True)
            except DataError as error:
                self._complain(error)

    def use_frozen(self, frozen: Frozen | None) -> None:
        with self._lock:
            self.frozen = frozen
            self._rebuild()

    def _chooser(self, device: DeviceLike) -> Chooser:
        wanted = self.device(device)
        chooser = self._choosers.get(wanted.name)
        if chooser and (chooser.device is wanted or chooser.device == wanted):
            return chooser
        with self._lock:
            chooser = self._choosers.get(wanted.name)
            if chooser and chooser.device == wanted:
                return chooser
            try:
                return self._install(self._read(wanted))
            except DataError as error:
                self._complain(error)
                return self._install(read_state(self._behind_pulled(None), wanted))

    def _read(self, device: Device) -> DeviceState:
        if self._given and self._given.device.name == device.name:
            return DeviceState(device, model=self._given)
        state = read_state(source := self.source(), device)
        if (
            self._bundle
            and source
            and device.backend == "cpu"
            and device.name not in source.devices()
        ):
            warn(
                _native.nothing_in_bundle(
                    device.name, state.model.device.name if state.model else ""
                )
            )
        return state

    def _read_devices(self) -> dict[str, Device]:
        source = self.source()
        self._stored_devices = devices = source.devices() if source else {}
        return devices

    def _read_bundle(self, path: Path) -> None:
        from ..bundle.file import read_bundle  # It needs msgspec, which the GPU check does without.

        self._bundle = read_bundle(path)

    def _behind_pulled(self, own: Source | None) -> Source | None:
        return PulledSource(self._pulled, own) if self._pulled else own

    def _install(self, state: DeviceState) -> Chooser:
        chooser = Chooser(state, self.frozen)
        choosers = self._choosers | {state.device.name: chooser}
        if state.device == self.device():
            choosers[None] = chooser
        if len(choosers) > MAX_DEVICES:
            del choosers[next(name for name in choosers if name not in (None, state.device.name))]
        self._choosers = choosers
        return chooser

    def _rebuild(self) -> None:
        with self._lock:
            for name, chooser in self._choosers.items():
                if name:
                    self._install(chooser.state)

    def _complain(self, error: DataError) -> None:
        """A database may be down for a while, but a bundle that fails is a mistake to report."""
        if self._bundle_path or self._bundle:
            raise error
        if str(error) != self._complaint:
            self._complaint = str(error)
            warn(f"answering without the database: {error}")


class MeasuringSelector(Selector):
    """The default selector under KERNELPICK_MEASURE=1."""

    select = Selector.select_measuring


def _after_registration() -> None:
    for selector in list(_SELECTORS):
        selector._rebuild()


def _after_fork() -> None:
    """The thread that held a lock does not exist in the child."""
    for selector in list(_SELECTORS):
        selector._lock = threading.RLock()


registry.observers.append(_after_registration)
os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def default_selector() -> Selector:
    """The process's own. `default_selector.cache_clear()` makes the next call start afresh."""
    measuring = os.environ.get("KERNELPICK_MEASURE") or "0"
    measures = _READER.one_of("KERNELPICK_MEASURE", measuring, ("0", "1")) == "1"
    selector = MeasuringSelector() if measures else Selector()
    selector.use_frozen(frozen_by_environment())
    return selector
