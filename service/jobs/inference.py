"""Runs the kernel that an inference request asks for."""

import contextlib
import functools
import json
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...kernels import dtypes, registry
from ...kernels.constraints import Constraints
from ...kernels.devices import Device
from ...kernels.errors import DataError, NoKernelError
from ...kernels.fields import Fields
from ...kernels.kernel import Kernel
from ...kernels.operations import OPERATIONS, make_plan
from ...kernels.operations.signature import ArrangedProblem, Call, InputError, weight_name
from ...kernels.plans import Plan
from ...kernels.problems import Problem, Values
from ...selector.choosing.first_use import failure, select_to_run
from ...selector.store import weights
from ...selector.store.weights import Arrays
from ..http.messages import VERSION, RunParameters, RunRequest, Tensors, run_parameters, run_request
from ..http.refusals import Refusal, Reply, check_limit
from ..learning.run_lock import RunLock
from ..selecting.device_selectors import DeviceSelectors
from ..settings import Settings
from .frames import Job, KernelRun
from .tensors import JSON_BYTES, Tensor, bounding_bytes, read_request, write_response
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
        request, tensors = read_request(job, body, run_request(op), self._settings)
        given = request.parameters or run_parameters(op)()
        cached = CachedWeights({}) if given.weights is None else self._cached_weights(given.weights)
        arranged = _arranged(op, tensors, cached.arrays, given)
        binary = _wants_binary(request, given)
        self._check_limits(arranged, binary)
        name = _READER.one_of("device", given.device or self._settings.device, registry.BACKENDS)
        device = registry.backend(name).device()
        kernel, source = self._choose(arranged.problem, device, given)
        arrays = {name: tensor.array() for name, tensor in tensors.items()} | dict(cached.arrays)
        if any(each.constant and each.name in tensors for each in arranged.problem.operands):
            # The plan will hold an input of this request, so it must not go into the cache.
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
        _check_weights(tensors)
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
            if self._selectors.bundle:
                raise _no_weights(key)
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
        each_bytes = dtypes.ITEMSIZE[problem.result.dtype] if binary else JSON_BYTES
        size = bounding_bytes(problem.output, each_bytes)
        what = f"output y would take {{}} bytes {'in binary' if binary else 'as JSON'}"
        check_limit(settings, "max_output_bytes", size, what, 413, "y")
        for name, shape in arranged.copies.items():
            size, what = bounding_bytes(shape, itemsize), f"{name} would broadcast to {{}} bytes"
            check_limit(settings, "max_tensor_bytes", size, what, 413, name)
        check_limit(settings, "max_flops", problem.flops, "the run would take {} operations")

    def _choose(
        self, problem: Problem, device: Device, given: RunParameters
    ) -> tuple[Kernel[Any], str | None]:
        asked = math.inf if given.max_workspace is None else given.max_workspace
        workspace = int(min(asked, self._settings.max_tensor_bytes))
        constraints = Constraints(workspace, given.max_error, given.exact)
        selector = self._selectors.find_or_probe(device.backend).selector
        if given.kernel is None:
            one_shot = given.weights is None
            choice = select_to_run(selector, problem, device, constraints, one_shot=one_shot)
            return registry.kernel(choice.kernel), choice.source
        kernel = registry.kernel(given.kernel)
        reason = kernel.missing() or constraints.exclusion(kernel, problem, device)
        if reason := reason or failure(selector, kernel, problem, device):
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
        backend, problem = registry.backend(device.backend), arranged.problem

        def placed(name: str | None) -> Any:
            if name not in arrays:
                return None
            array = arranged.inputs.get(name, np.asarray)(arrays[name])
            if device.backend == "cpu":
                return array
            return backend.upload(np.require(array, requirements=["A", "W"]))

        def make() -> Plan:
            constants = placed(weight_name(problem)), placed("bias")
            return make_plan(kernel, problem, device, *constants, activation)

        with self._run_lock.held():
            plan = cached.plan((problem, arranged.stack, kernel.name, activation), make)
            operands = {o.name: placed(o.name) for o in problem.runner_inputs if not o.constant}
            return arranged.result(backend.download(plan(**operands)))


def _arranged(
    op: str, tensors: dict[str, Tensor], stored: Arrays, given: RunParameters
) -> ArrangedProblem:
    """The problem that a request poses, which is known before any tensor's data is parsed."""
    if both := sorted(tensors.keys() & stored.keys()):
        raise Refusal(422, f"cannot run with input {both[0]}: the weights have it", both[0])
    signature = OPERATIONS[op].signature
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    shapes |= {name: array.shape for name, array in stored.items()}
    types = {name: tensor.dtype for name, tensor in tensors.items()}
    types |= {name: dtypes.NAMES[array.dtype] for name, array in stored.items()}
    parameters = {name: getattr(given, name) for name in signature.parameters}
    with _refusing_bad_inputs():
        dtype = signature.common_dtype(types)
        signature.check_names(shapes)
        holds_weight, forces_kernel = signature.weight in stored, given.kernel is not None
        return signature.arrange(Call(shapes, dtype, parameters, holds_weight, forces_kernel))


def _check_weights(tensors: dict[str, Tensor]) -> None:
    """They must be the weight of some operation, with or without a bias."""
    signatures = [each.signature for each in OPERATIONS.values() if each.signature.weight]
    for signature in signatures:
        if tensors.keys() - {"bias"} == {signature.weight}:
            with _refusing_bad_inputs():
                signature.common_dtype({name: tensor.dtype for name, tensor in tensors.items()})
            return
    names = dict.fromkeys(str(signature.weight) for signature in signatures)
    rule = f"the inputs are {' or '.join(names)} and, optionally, bias"
    raise Refusal(422, f"cannot store {', '.join(tensors) or 'nothing'}: {rule}", "inputs")


@contextlib.contextmanager
def _refusing_bad_inputs() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal(422, str(error), error.field) from error


def _wants_binary(request: RunRequest, given: RunParameters) -> bool:
    for output in request.outputs or ():
        if output.name != "y":
            raise Refusal(422, f"cannot return {output.name}: the only output is y", "outputs")
        if output.parameters and output.parameters.binary_data is not None:
            return output.parameters.binary_data
    return given.binary_data_output


def _no_weights(key: str) -> Refusal:
    return Refusal(404, f"there are no weights with the id {key!r:.60}", "weights")
