"""Runs the kernel that an inference request asks for."""

import contextlib
import functools
import json
import math
import threading
import time
from typing import Any

import numpy as np

from ...kernels import dtypes, registry
from ...kernels.constraints import Constraints
from ...kernels.devices import Device
from ...kernels.errors import DataError, NoKernelError
from ...kernels.fields import Fields
from ...kernels.kernel import Kernel
from ...kernels.operations import make_plan
from ...kernels.plans import Plan
from ...kernels.problems import Problem
from ...selector.store import weights
from ...selector.store.weights import Arrays
from ..http.messages import (
    VERSION,
    Conv2dParameters,
    Conv2dRequest,
    MatmulParameters,
    MatmulRequest,
    Tensors,
)
from ..http.refusals import Refusal, Reply, check_limit
from ..learning.run_lock import RunLock
from ..selecting.device_selectors import DeviceSelectors
from ..settings import Settings
from . import operations
from .frames import Job, KernelRun
from .operations import ArrangedProblem, Values
from .tensors import JSON_BYTES, bounding_bytes, read_request, write_response
from .weights_cache import CachedWeights, WeightsCache

_READER = Fields("run")


class Inference:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._run_lock = RunLock()
        self._cache = WeightsCache(settings.max_weights_bytes)
        self._stored: list[dict[str, int]] = []
        """At most one listing of the weights in the database, left here by the polling thread. The
        next request takes it, and drops from the cache whatever another process has removed."""

    @functools.cached_property
    def _selectors(self) -> DeviceSelectors:
        selectors = DeviceSelectors(self._settings, only_here=True)
        selectors.refresh()
        threading.Thread(target=self._watch, args=[selectors], daemon=True).start()
        return selectors

    def _watch(self, selectors: DeviceSelectors) -> None:
        while True:
            time.sleep(selectors.pause_s())
            if selectors.refresh():
                with contextlib.suppress(DataError):
                    self._stored[:] = [weights.weight_sizes(selectors.database())]

    def infer(self, job: Job, body: bytes) -> tuple[Reply, KernelRun]:
        op = job.arguments["op"]
        kind = Conv2dRequest if op == "conv2d" else MatmulRequest
        request, tensors = read_request(job, body, kind, self._settings)
        given = request.parameters or (Conv2dParameters if op == "conv2d" else MatmulParameters)()
        cached = CachedWeights({}) if given.weights is None else self._cached_weights(given.weights)
        if both := sorted(tensors.keys() & cached.arrays.keys()):
            raise Refusal(422, f"cannot run with input {both[0]}: the weights have it", both[0])
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        shapes |= {name: array.shape for name, array in cached.arrays.items()}
        dtype = _common_dtype(
            {name: tensor.dtype for name, tensor in tensors.items()}
            | {name: dtypes.NAMES[array.dtype] for name, array in cached.arrays.items()}
        )
        if isinstance(given, Conv2dParameters):
            arranged = operations.conv2d(shapes, dtype, given)
        else:
            arranged = operations.matmul(shapes, dtype, "b" in cached.arrays, given.kernel is None)
        binary = _wants_binary(request, given)
        self._check_limits(arranged, binary)
        name = _READER.one_of("device", given.device or self._settings.device, registry.BACKENDS)
        device = registry.backend(name).device()
        kernel, source = self._choose(arranged.problem, device, given)
        arrays = {name: tensor.array() for name, tensor in tensors.items()} | dict(cached.arrays)
        if "bias" in tensors:
            # A plan holds its bias, so this request's plan must not go into the cache.
            cached = CachedWeights(cached.arrays)
        y = self._run(arranged, arrays, cached, kernel, device, given.activation)
        self._cache.trim()
        told = {"kernel": kernel.name, "source": source or "forced", "device": device.name}
        head = {
            "model_name": op,
            "model_version": VERSION,
            "id": request.id or "",
            "parameters": told,
        }
        ran = KernelRun(device.name, arranged.problem, kernel.name, source)
        return write_response(head, y, binary), ran

    def add_weights(self, job: Job, body: bytes) -> tuple[Reply, None]:
        _, tensors = read_request(job, body, Tensors, self._settings)
        if tensors.keys() - {"bias"} not in ({"weight"}, {"b"}):
            rule = "the inputs are weight (for conv2d) or b (for matmul) and, optionally, bias"
            raise Refusal(422, f"cannot store {', '.join(tensors) or 'nothing'}: {rule}", "inputs")
        _common_dtype({name: tensor.dtype for name, tensor in tensors.items()})
        arrays = {name: tensor.array() for name, tensor in tensors.items()}

        def check_total(total: int) -> None:
            what = "the stored weights would take {} bytes"
            check_limit(self._settings, "max_weights_bytes", total, what, 413)

        key = weights.add_weights(self._selectors.database(), arrays, check_total)
        return Reply(json.dumps({"id": key}).encode()), None

    def remove_weights(self, job: Job, body: bytes) -> tuple[Reply, None]:
        database, key = self._selectors.database(), job.arguments["id"]
        if not key.isalnum() or not weights.remove_weights(database, key):
            raise _no_weights(key)
        self._cache.keep_only(weights.weight_sizes(database))
        return Reply(json.dumps({"id": key}).encode()), None

    def _cached_weights(self, key: str) -> CachedWeights:
        def load() -> Arrays:
            database = self._selectors.database()
            if not key.isalnum() or not (arrays := weights.load_weights(database, key)):
                raise _no_weights(key)
            self._stored.clear()
            return arrays

        if self._stored:
            self._cache.keep_only(self._stored.pop())
        self._cache.trim()
        return self._cache.get(key, load)

    def _check_limits(self, arranged: ArrangedProblem, binary: bool) -> None:
        settings, problem = self._settings, arranged.problem
        itemsize = dtypes.ITEMSIZE[problem.dtype]
        size = bounding_bytes(problem.output, itemsize if binary else JSON_BYTES)
        what = f"output y would take {{}} bytes {'in binary' if binary else 'as JSON'}"
        check_limit(settings, "max_output_bytes", size, what, 413, "y")
        for name, shape in arranged.copies.items():
            size, what = bounding_bytes(shape, itemsize), f"{name} would broadcast to {{}} bytes"
            check_limit(settings, "max_tensor_bytes", size, what, 413, name)
        check_limit(settings, "max_flops", problem.flops, "the run would take {} operations")

    def _choose(
        self, problem: Problem, device: Device, given: MatmulParameters
    ) -> tuple[Kernel[Any], str | None]:
        asked = math.inf if given.max_workspace is None else given.max_workspace
        workspace = int(min(asked, self._settings.max_tensor_bytes))
        constraints = Constraints(workspace, given.max_error, given.exact)
        if given.kernel is None:
            selector = self._selectors.find_or_probe(device.backend).selector
            choice = selector.select(problem, device, constraints, one_shot=given.weights is None)
            return registry.kernel(choice.kernel), choice.source
        kernel = registry.kernel(given.kernel)
        if reason := kernel.missing() or constraints.exclusion(kernel, problem, device):
            raise NoKernelError(f"cannot run {problem.op} with kernel={kernel.name}: {reason}")
        return kernel, None

    def _run(
        self,
        arranged: ArrangedProblem,
        arrays: dict[str, Values],
        cached: CachedWeights,
        kernel: Kernel[Any],
        device: Device,
        activation: str | None,
    ) -> Values:
        backend = registry.backend(device.backend)

        def placed(array: Values | None) -> Any:
            if array is None or device.backend == "cpu":
                return array
            return backend.upload(np.require(array, requirements=["A", "W"]))

        def make() -> Plan:
            weight = arranged.weight and arranged.weight[1](arrays[arranged.weight[0]])
            constants = placed(weight), placed(arrays.get("bias"))
            return make_plan(kernel, arranged.problem, device, *constants, activation)

        with self._run_lock.held():
            plan = cached.plan((arranged.problem, arranged.stack, kernel.name, activation), make)
            operands = [placed(arrange(arrays[n])) for n, arrange in arranged.operands.items()]
            return arranged.result(backend.download(plan(*operands)))


def _common_dtype(by_input: dict[str, str]) -> str:
    first, dtype = next(iter(by_input.items()), ("", "float32"))
    for name, other in by_input.items():
        if other != dtype:
            raise Refusal(
                422, f"cannot use {name}, which is {other}, with {first} in {dtype}", name
            )
    return dtype


def _wants_binary(request: MatmulRequest, given: MatmulParameters) -> bool:
    for output in request.outputs or ():
        if output.name != "y":
            raise Refusal(422, f"cannot return {output.name}: the only output is y", "outputs")
        if output.parameters and output.parameters.binary_data is not None:
            return output.parameters.binary_data
    return given.binary_data_output


def _no_weights(key: str) -> Refusal:
    return Refusal(404, f"there are no weights with the id {key!r:.60}", "weights")
