"""Asks a service, or decides locally from what it pulled from one."""

import contextlib
import io
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from .kernels.constraints import Constraints
from .kernels.devices import Device
from .kernels.errors import (
    DeviceError,
    KernelpickError,
    KernelpickWarning,
    NoKernelError,
    ProblemError,
)
from .kernels.fields import Fields
from .kernels.operations import checked_problem
from .kernels.problems import Problem
from .selector.bundle.file import Bundle, bundle_bytes, read_listed_rules
from .selector.choosing.choice import Choice
from .selector.choosing.dispatch import Selector, default_selector
from .selector.models.model import Model
from .selector.store.collector import Collector
from .selector.store.timings_csv import read_timings

_RETRY_AFTER_S = 5.0  # A service that failed is not asked again for this long.
_PULL_TIMEOUT_S = 120.0
_BATCH = 1024
_READER = Fields("ask the service")


class _Unavailable(KernelpickError):
    pass


class _NoSuchRoute(KernelpickError):
    pass


class Client:
    """Selects as `kernelpick.select` does, from what the service at `url` knows.

    A `device` of None, "cpu" or "cuda" is the service's own. A device that was pulled is answered
    in this process. While the service is down, this process's own selector answers the rest, after
    one warning; with `fallback=False`, they raise. Threads may share a client.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 2.0,
        fallback: bool = True,
    ) -> None:
        import httpx

        if not isinstance(url, str) or not url.lower().startswith(("http://", "https://")):
            _READER.reject("url", url, "url must begin with http:// or https://")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            _READER.reject("api_key", "...", "a key has only visible ASCII characters")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        try:
            self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        except httpx.InvalidURL as error:
            _READER.reject("url", url, str(error))
        self._unreachable = httpx.RequestError
        self._name = f"the service at {self._http.base_url.netloc.decode()}"
        self._fallback = fallback
        self._retry_at = 0.0
        self._pulled: dict[str | None, tuple[Device, Selector]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def select(
        self,
        problem: Problem,
        device: Device | str | None = None,
        max_workspace: float | None = None,
        max_error: float | None = None,
        exact: bool = False,
        *,
        explain: bool = False,
    ) -> Choice:
        """The fastest kernel for `problem` that the constraints allow."""
        constraints = Constraints(max_workspace, max_error, exact)
        if self._asks_for(device):
            body = _question(device, constraints) | {"explain": bool(explain)}
            if answer := self._ask("/v1/select", body | {"problem": _described(problem)}):
                return Choice.from_dict(answer)
        where, selector = self._local(device)
        return selector.select(problem, where, constraints, explain=explain)

    def select_many(
        self,
        problems: Iterable[Problem],
        device: Device | str | None = None,
        max_workspace: float | None = None,
        max_error: float | None = None,
        exact: bool = False,
    ) -> list[Choice]:
        """A choice for each problem, in far fewer requests."""
        constraints, todo = Constraints(max_workspace, max_error, exact), list(problems)
        choices: list[Choice] = []
        while len(choices) < len(todo) and self._asks_for(device):
            batch = [_described(problem) for problem in todo[len(choices) :][:_BATCH]]
            body = _question(device, constraints) | {"problems": batch}
            if answer := self._ask("/v1/select/batch", body):
                choices += map(Choice.from_dict, answer["choices"])
        for problem in todo[len(choices) :]:
            where, selector = self._local(device)
            choices.append(selector.select(problem, where, constraints))
        return choices

    def devices(self) -> list[Device]:
        """The devices that the service answers for, its own first."""
        listed = sorted(self._json("GET", "/v1/devices")["devices"], key=lambda d: not d["default"])
        fields = Device.__dataclass_fields__.keys()
        return [Device.from_dict({name: row[name] for name in fields & row}) for row in listed]

    def pull(self, device: Device | str | None = None) -> None:
        """Downloads a device's model, timings and rules, and from now on answers for it here:
        in this client, and in `kernelpick.select`, `plan` and all else in this process.

        The service's own device brings this CPU's with it, if the service knows that.
        """
        devices = self.devices()
        named = [other for other in devices if other.name == _name(device)]
        if not named:  # The service says what None or a back end's name stands for.
            name = self._json("GET", "/v1/rules", params=_question(device, None))["device"]
            named = [other for other in self.devices() if other.name == name]
        found, here = named[0], default_selector().device()
        also = [d for d in devices[1:] if device is None and d.name == here.name]
        pulled = [(each, self._download(each)) for each in (found, *also)]
        for each, bundle in pulled:
            names = {each.name, *((None, each.backend) if each == devices[0] else ())}
            names |= {_name(device)} if each is found else set()
            selector = Selector.without_database(bundle)
            selector.state(each)  # Reads it now, so that no select has to.
            self._pulled = self._pulled | dict.fromkeys(names, (each, selector))
            default_selector().adopt(bundle)

    def reload(self) -> None:
        """Pulls again what was pulled. If that fails, it raises, and the old copy goes on."""
        for device in {device for device, _ in self._pulled.values()}:
            stale = [name for name, (other, _) in self._pulled.items() if other == device]
            self.pull(device)
            self._pulled = self._pulled | dict.fromkeys(stale, self._pulled[device.name])

    def _download(self, device: Device) -> Bundle:
        def get(route: str) -> bytes:
            query = _question(device, None)
            return bytes(self._request("GET", route, params=query, timeout=_PULL_TIMEOUT_S).content)

        try:
            data = get("/v1/bundle")
        except _NoSuchRoute:
            data = _bundle_from_parts(device, get)
        bundle = Bundle(data, f"the bundle from {self._name}")
        bundle.check()
        return bundle

    def _asks_for(self, device: Device | str | None) -> bool:
        return _name(device) not in self._pulled and time.monotonic() >= self._retry_at

    def _local(self, device: Device | str | None) -> tuple[Device, Selector]:
        if pulled := self._pulled.get(_name(device)):
            return pulled
        try:
            return default_selector().device(device), default_selector()
        except DeviceError as error:
            raise DeviceError(f"{self._name} is down, and here {error}") from error

    def _ask(self, path: str, body: dict[str, Any]) -> Any:
        """The service's answer, or None if it is down and this client may fall back."""
        try:
            answer = self._json("POST", path, json=body)
        except _Unavailable as error:
            if not self._fallback:
                raise
            first, self._retry_at = not self._retry_at, time.monotonic() + _RETRY_AFTER_S
            if first:
                warnings.warn(f"answering locally: {error}", KernelpickWarning, stacklevel=3)
            return None
        self._retry_at = 0.0
        return answer

    def _json(self, method: str, path: str, **options: Any) -> Any:
        try:
            return self._request(method, path, **options).json()
        except KernelpickError:
            raise
        except ValueError as error:
            raise _Unavailable(f"cannot use {self._name}: its answer is not JSON") from error

    def _request(self, method: str, path: str, **options: Any) -> Any:
        try:
            response = self._http.request(method, path, **options)
        except self._unreachable as error:
            raise _Unavailable(f"cannot reach {self._name}: {error}") from error
        if response.is_success:
            return response
        try:
            refusal = response.json()
            message, field, kind = refusal["error"], refusal["field"] or "", refusal["type"]
        except (ValueError, KeyError, TypeError):
            message, field, kind = f"it answers {response.status_code}", "", ""
        if response.status_code in (408, 429) or response.is_server_error:
            raise _Unavailable(f"cannot use {self._name}: {message}")
        if field == "device":
            raise DeviceError(message)
        if kind == "NoKernelError":
            raise NoKernelError(message)
        if response.status_code == 422:
            raise ProblemError(message, field)
        failure = _NoSuchRoute if response.status_code == 404 else KernelpickError
        raise failure(f"cannot use {self._name}: {message}")


def _bundle_from_parts(device: Device, get: Callable[[str], bytes]) -> bytes:
    """For a service of version 0.1.0, which offers no bundle."""
    _, rules = read_listed_rules(get("/v1/rules"), "the service's rules")
    collector, models = Collector(), []
    collector.describe(device)
    table = io.StringIO(get("/v1/timings").decode())
    read_timings(Path("the service's timings"), collector, lines=table)
    with contextlib.suppress(DeviceError):  # It has no model.
        models.append(Model.from_bytes(get("/v1/models/download")))
    return bundle_bytes([(collector.collected()[0], rules)], models)


def _name(device: Device | str | None) -> str | None:
    if not isinstance(device, Device | str | None):
        _READER.reject("device", device, "device must be cpu, cuda or a device's name")
    return device.name if isinstance(device, Device) else device


def _described(problem: Problem) -> dict[str, Any]:
    return checked_problem("ask the service", problem).to_dict()


def _question(device: Device | str | None, constraints: Constraints | None) -> dict[str, Any]:
    question: dict[str, Any] = {} if device is None else {"device": _name(device)}
    if constraints:
        for name in ("max_workspace", "max_error"):
            if (limit := getattr(constraints, name)) is not None:
                question[name] = float(min(limit, sys.float_info.max))  # JSON has no infinity.
        question |= {"exact": bool(constraints.exact), "max_alternatives": None}
    return question
