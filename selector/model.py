"""A trained model, and its file: gzip-compressed JSON, read as untrusted data."""

import base64
import dataclasses
import gzip
import io
import json
import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..kernels import registry
from ..kernels.devices import Device
from ..kernels.errors import DataError, DeviceError
from ..kernels.operations import problem_from_dict
from ..kernels.problems import Problem
from . import _forest
from .features import NAMES
from .store.collector import check_name

FORMAT = 1
MAX_BYTES = 64 << 20  # Of JSON.
LEAST_SCORE = 0.01
NEAR_BEST = 1 / 1.05  # The score of a kernel that takes 5% longer than the best.
_MAX_LOG = 30.0
_OPTIONAL_FIGURES = ("vendor_speedup", "noise_ceiling", "calibration_error", "time_error")


@dataclass(frozen=True)
class Trees:
    """Little-endian arrays, in the order that native/forest.h describes."""

    splits: bytes
    """int16: each node's feature, or -1 for a leaf."""
    thresholds: bytes
    """float32: a value below its split's threshold goes left."""
    leaves: bytes
    """int16 multiples of `unit`."""
    unit: float

    def native(self, inputs: int, outputs: int) -> _forest.Forest:
        return _forest.Forest(self.splits, self.thresholds, self.leaves, self.unit, inputs, outputs)


@dataclass(frozen=True)
class Head:
    """Gives some kernels' expected scores: the best time divided by their own."""

    columns: Sequence[int]
    """The kernels, by index."""
    trees: Trees
    ceiling: float
    gate: Trees | None
    """Where it is negative, the kernels do not apply, and score 0."""
    power: float = 1.0
    """The logistic function of the trees' sum is (score / ceiling) ** power."""


@dataclass
class Ranker:
    """The part of a model for one op."""

    features: Sequence[str]
    kernels: Mapping[str, int]
    """Versions by name."""
    heads: Sequence[Head]
    roofline: Sequence[float]
    """Milliseconds a call, a FLOP and a byte. It carries times beyond the sizes trained on."""
    slowdown: Trees
    """Gives the logarithm of the best time divided by the roofline's."""
    calibration: Sequence[float]
    """Logistic weights of `confidence_terms`."""
    low: Sequence[float]
    high: Sequence[float]
    """The range of each feature within which the model has experience."""
    workspace: Sequence[float | None]
    """The most workspace that each kernel was seen to need, for a byte of the operands."""

    def __post_init__(self) -> None:
        self.names = list(self.kernels)
        inputs, scorer = len(self.features), _forest.Scorer(len(self.names))
        for head in self.heads:
            trees = head.trees.native(inputs, len(head.columns))
            gate = head.gate.native(inputs, 1) if head.gate else None
            scorer.add(head.columns, trees, head.ceiling, head.power, gate)
        self.predict, self.leaders = scorer.predict, scorer.leaders
        self._slowdown = self.slowdown.native(inputs, 1).predict
        self.covers = _forest.Box(self.low, self.high).holds

    def best_ms(self, problem: Problem, row: bytes) -> float:
        call, flop, byte = self.roofline
        (log,) = self._slowdown(row)
        roofline = call + flop * problem.flops + byte * problem.nbytes
        return roofline * math.exp(log if -_MAX_LOG < log < _MAX_LOG else 0.0)

    def confidence(self, score: float, runner_up: float) -> float:
        base, by_score, by_lead, by_first_lead = self.calibration
        score, lead, first_lead = confidence_terms(score, runner_up)
        odds = base + by_score * score + by_lead * lead + by_first_lead * first_lead
        return 0.5 + 0.5 * math.tanh(0.5 * odds)


def confidence_terms(score: float, runner_up: float) -> tuple[float, float, float]:
    lead = score - runner_up
    return score if score < 1.0 else 1.0, lead, lead if lead < 0.15 else 0.15


@dataclass
class Model:
    device: Device
    rankers: Mapping[str, Ranker]
    """By op."""
    card: Mapping[str, Any]
    """The report card: how it did on problems that were held out."""
    held_out: Mapping[str, float | None] = field(default_factory=dict)
    """A digest of each problem's timings that it learnt from, and its score when held out."""

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, **dataclasses.asdict(self)}
        text = json.dumps(document, separators=(",", ":"), allow_nan=False, default=_to_base64)
        return gzip.compress(text.encode(), compresslevel=6, mtime=0)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        """Raises DataError unless `data` is a whole model that is safe to answer from."""
        try:
            with gzip.open(io.BytesIO(data)) as file:
                text = file.read(MAX_BYTES + 1)
            _require(len(text) <= MAX_BYTES, f"it unpacks to more than {MAX_BYTES} bytes")
            return _model(json.loads(text, parse_constant=_finite, parse_float=_finite))
        except KeyError as error:
            raise DataError(f"cannot read a model: it lacks {error}") from error
        except (TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise DataError("cannot read a model: a field has the wrong type") from error
        except (OSError, EOFError, zlib.error, ValueError, DataError, DeviceError) as error:
            raise DataError(f"cannot read a model: {error}") from error


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _finite(text: str) -> float:
    _require(math.isfinite(number := float(text)), f"{text:.20} is not a finite number")
    return number


def _numbers(document: Any, name: str, count: int, low: float, high: float) -> list[float]:
    values = document[name]
    valid = len(values) == count and all(low <= value <= high for value in values)
    _require(valid, f"{name} must be {count} numbers from {low:g} to {high:g}")
    return [float(value) for value in values]


def _model(document: Any) -> Model:
    found = document["format"]
    _require(found == FORMAT, f"its format is {found!r:.20}, and this kernelpick reads {FORMAT}")
    _require(sys.byteorder == "little", "this processor is big-endian")
    device = Device.from_dict(document["device"])
    check_name("device", device.name)
    _require(device.threads < 2**31, "its device has too many threads")
    if device.backend:
        registry.backend(device.backend).check(device)
    rankers = {op: _ranker(op, ranker) for op, ranker in document["rankers"].items()}
    _require(rankers, "it covers no op")
    card, held_out = dict(document["card"].items()), dict(document["held_out"].items())
    _check_card(card)
    valid = all(score is None or 0 <= score <= 1 for score in held_out.values())
    _require(valid, "a held-out score is not from 0 to 1")
    return Model(device, rankers, card, held_out)


def _check_card(card: Any) -> None:
    """As far as the commands rely on it. training/card.py says what the figures are."""
    for figures in (card, *card["ops"].values()):
        names = ["problems", "tested"]
        if figures["tested"]:
            names += ["mean", "p10", "worst", "top1_accuracy", "top2_timed", "best_single_score"]
            check_name("kernel", figures["best_single_kernel"][:100])
        names += [name for name in _OPTIONAL_FIGURES if figures.get(name) is not None]
        valid = all(0 <= figures[name] < 1e15 for name in names) and figures.get("mean", 0) <= 1
        _require(valid, "a figure of its card is out of range")
    _require(set(card["ops"]) <= set(NAMES), "its card names an unknown op")
    for pick in card["worst_picks"]:
        problem_from_dict(pick["problem"])
        check_name("kernel", pick["picked"])
        check_name("kernel", pick["best"])
        _require(0 <= pick["score"] <= 1, "a score of its card is out of range")
    for name in card["started_from"]:
        check_name("device", name)


def _ranker(op: str, document: Any) -> Ranker:
    features, kernels = document["features"], document["kernels"]
    _require(op in NAMES, f"{op:.40} is not an op")
    _require(features == NAMES[op][: len(features)], f"its features for {op} are unknown")
    for name, version in kernels.items():
        check_name("kernel", name)
        _require(isinstance(version, int), f"the version of {name} is not an integer")
    workspace = document["workspace"]
    valid = len(workspace) == len(kernels) and all(w is None or w >= 0 for w in workspace)
    _require(valid, "workspace must be a number, zero or more, for each kernel")
    roofline = _numbers(document, "roofline", 3, 0, 1e30)
    _require(roofline[0] > 0, "its roofline gives a call no time")
    return Ranker(
        features,
        kernels,
        [_head(head) for head in document["heads"]],
        roofline,
        _trees(document["slowdown"]),
        _numbers(document, "calibration", 4, -1e6, 1e6),
        _numbers(document, "low", len(features), 0, 1e38),
        _numbers(document, "high", len(features), 0, 1e38),
        [None if ratio is None else float(ratio) for ratio in workspace],
    )


def _head(document: Any) -> Head:
    _require(0 < document["ceiling"] <= 1e3, "a ceiling is not above 0 and at most 1000")
    gate = None if document["gate"] is None else _trees(document["gate"])
    _require(1 <= (power := document.get("power", 1.0)) <= 16, "a power is not from 1 to 16")
    return Head(document["columns"], _trees(document["trees"]), document["ceiling"], gate, power)


def _trees(document: Any) -> Trees:
    _require(0 < document["unit"] <= 1, "the unit of its leaves is not above 0 and at most 1")
    splits, thresholds, leaves = (
        base64.b64decode(document[name], validate=True)
        for name in ("splits", "thresholds", "leaves")
    )
    return Trees(splits, thresholds, leaves, float(document["unit"]))
