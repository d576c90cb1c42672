"""A model on sample inputs, in sessions of our own: to see its layers, and to time them."""

import contextlib
import itertools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime

from ..kernels.devices import Device
from ..kernels.errors import DataError
from ..kernels.operations import problem_from_dict
from ..kernels.problems import Problem
from ..selector.bundle.file import Bundle, bundle_bytes
from ..selector.bundle.gathering import gather
from ..selector.choosing.dispatch import Selector
from ..selector.profiling.in_model import Timer
from ..selector.store.records import Rule
from ..selector.workloads.onnx_samples import Feed, quiet_options
from ._files import ModelFile
from ._rewriting import rewrite
from ._session import BUNDLE, folder_for, library_path

Run = Callable[[], list[Any]]
"""Runs a session once on each sample, and gives all the outputs."""


class LayerCall(NamedTuple):
    """A line of the library's trace."""

    problem: Problem
    kernel: str
    source: str
    ms: float


class SampledModel:
    def __init__(
        self, path: Path, feeds: Sequence[Feed], selector: Selector, max_error: float | None
    ) -> None:
        self.path, self._feeds, self._selector = path, feeds, selector
        self.device: Device = selector.device("cpu")
        file, self._folder = ModelFile(path), folder_for(self)
        self.account = rewrite(file, max_error)
        file.save(self._folder / "model.onnx")
        self._numbers = itertools.count()

    def alone(self) -> Run:
        """The model as it was given, which may hold our nodes already."""
        return self._opened(self.path, b"")

    def with_kernels(self) -> Run:
        return self._opened(self._folder / "model.onnx", self._tune())

    def layers(self) -> list[LayerCall]:
        """What the kernels run, with the selector's present choices."""
        return self._traced(self._tune())()

    def calls(self) -> Counter[Problem]:
        return Counter(layer.problem for layer in self.layers())

    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(x.problem for x in self.layers() if x.source != "pinned"))

    def timer(self, kernels: dict[Problem, str]) -> Timer:
        rules = [Rule("pin", kernel, problem) for problem, kernel in kernels.items()]
        # The rest of the tune stays, since it has a say in each stretch's layout and fusions.
        tune, name = Bundle(self._tune(), "the tune"), self.device.name
        entry = tune.timings(name), rules + tune.rules(name)
        traced = self._traced(bundle_bytes([entry], tune.models()))

        def timer() -> dict[Problem, float]:
            times = defaultdict[Problem, list[float]](list)
            for layer in traced():
                # A pin gives way in a stretch that has no error budget.
                if layer.kernel == kernels.get(layer.problem) and layer.ms > 0:
                    times[layer.problem].append(layer.ms)
            return {problem: statistics.fmean(each) for problem, each in times.items()}

        return timer

    def _tune(self) -> bytes:
        return gather(self._selector, [self.device])

    def _traced(self, bundle: bytes) -> Callable[[], list[LayerCall]]:
        (trace := self._folder / f"{next(self._numbers)}.trace").touch()
        run = self._opened(self._folder / "model.onnx", bundle, trace)

        def traced() -> list[LayerCall]:
            run()
            lines = trace.read_text().splitlines()
            trace.write_text("")  # The library appends.
            return [_layer_call(json.loads(line)) for line in lines]

        return traced

    def _opened(self, path: Path, bundle: bytes, trace: Path | None = None) -> Run:
        options = quiet_options()
        options.intra_op_num_threads = self.device.threads
        # Sessions take turns on the same cores, so each one's threads must rest after its call.
        entries = {"session.force_spinning_stop": 1, "kernelpick.threads": self.device.threads}
        settings: dict[str, object] = {**entries, BUNDLE: "", "kernelpick.trace": trace or ""}
        if bundle:
            settings[BUNDLE] = place = self._folder / f"{next(self._numbers)}.bundle"
            place.write_bytes(bundle)
        for key, value in settings.items():
            options.add_session_config_entry(key, str(value))
        with self._running():
            options.register_custom_ops_library(library_path())
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

        def run() -> list[Any]:
            with self._running():
                return [each for feed in self._feeds for each in session.run(None, dict(feed))]

        return run

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions have no base of their own.
            raise DataError(f"cannot run {self.path} in ONNX Runtime: {error}") from error


def _layer_call(line: dict[str, Any]) -> LayerCall:
    problem = problem_from_dict({"op": line["op"], **line["problem"]})
    return LayerCall(problem, line["kernel"], line["source"], line["ms"])
