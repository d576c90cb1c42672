"""A trained model, and its file: gzip-compressed JSON, read as untrusted data."""

import base64
import dataclasses
import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ... import _native
from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ...kernels.operations import OPERATIONS, problem_from_dict
from ...kernels.problems import Problem
from ..store.collector import check_name
from ..store.unknown import unknown_part, warn_of_unknown
from .features import feature_names

FORMAT = 1
MAX_BYTES = 64 << 20  # Of JSON.
NEAR_BEST = 1 / 1.05  # The score of a kernel that takes 5% longer than the best.

# The limits in the annotations below are checked when a file is read.
_Share = Annotated[float, Meta(ge=0, le=1)]
_Figure = Annotated[float, Meta(ge=0, lt=1e15)]
_Feature = Annotated[float, Meta(ge=0, le=1e38)]


@dataclass(frozen=True)
class Trees:
    """Little-endian arrays, in the order that native/forest.h describes."""

    splits: bytes
    """int16: each node's feature, or -1 for a leaf."""
    thresholds: bytes
    """float32: a value below its split's threshold goes left."""
    leaves: bytes
    """int16 multiples of `unit`."""
    unit: Annotated[float, Meta(gt=0, le=1)]

    def native(self, inputs: int, outputs: int) -> _native.Forest:
        return _native.Forest(self.splits, self.thresholds, self.leaves, self.unit, inputs, outputs)


@dataclass(frozen=True)
class Head:
    """Gives some kernels' expected scores: the best time divided by their own."""

    columns: Sequence[Annotated[int, Meta(ge=0, lt=_native.MAX_KERNELS)]]
    """The kernels, by index."""
    trees: Trees
    ceiling: Annotated[float, Meta(gt=0, le=1e3)]
    gate: Trees | None
    """Where it is negative, the kernels do not apply, and score 0."""
    power: Annotated[float, Meta(ge=1, le=16)] = 1.0
    """The logistic function of the trees' sum is (score / ceiling) ** power."""

    def native(self, inputs: int) -> _native.Head:
        trees = self.trees.native(inputs, len(self.columns))
        gate = self.gate.native(inputs, 1) if self.gate else None
        return _native.Head(self.columns, trees, self.ceiling, self.power, gate)


@dataclass
class Ranker:
    """The part of a model for one op."""

    features: Sequence[str]
    kernels: Mapping[str, int]
    """Versions by name."""
    heads: Sequence[Head]
    roofline: Annotated[
        Sequence[Annotated[float, Meta(ge=0, le=1e30)]], Meta(min_length=3, max_length=3)
    ]
    """Milliseconds a call, a FLOP and a byte. It carries times beyond the sizes trained on."""
    slowdown: Trees
    """Gives the logarithm of the best time divided by the roofline's."""
    calibration: Annotated[
        Sequence[Annotated[float, Meta(ge=-1e6, le=1e6)]], Meta(min_length=4, max_length=4)
    ]
    """Logistic weights of native/ranker.h's `confidence_terms`."""
    low: Sequence[_Feature]
    high: Sequence[_Feature]
    """The range of each feature within which the model has experience."""
    workspace: Sequence[Annotated[float, Meta(ge=0)] | None]
    """The most workspace that each kernel was seen to need, for a byte of the operands."""

    def __post_init__(self) -> None:
        self.names = list(self.kernels)
        self.native = _native.Ranker(
            self.names,
            [head.native(len(self.features)) for head in self.heads],
            self.roofline,
            self.slowdown.native(len(self.features), 1),
            self.calibration,
            self.low,
            self.high,
            self.workspace,
            list(self.kernels.values()),
        )
        self.predict, self.covers = self.native.scores, self.native.covers
        self.confidence = self.native.confidence

    def best_ms(self, problem: Problem, row: bytes) -> float:
        return self.native.best_ms(row, problem.flops, problem.nbytes)


@dataclass
class Model:
    device: Device
    rankers: Mapping[str, Ranker]
    """By op."""
    card: Mapping[str, Any]
    """The report card: how it did on problems that were held out."""
    held_out: Mapping[str, float | None] = field(default_factory=dict)
    """A digest of each problem's timings that it learnt from, and its score when held out."""
    unknown: Mapping[str, Any] = field(default_factory=dict)
    """The rankers of operations that are not known here, kept only to be written back."""
    held_out_wide: Mapping[str, float] = field(default_factory=dict)
    """The held-out scores under the wide error budget, where that admits more kernels."""

    def document(self) -> dict[str, Any]:
        """What its file holds as JSON, and a bundle as MessagePack."""
        document = {"format": FORMAT, **dataclasses.asdict(self), "device": self.device.to_dict()}
        document["rankers"] |= document.pop("unknown")
        return document

    def to_bytes(self) -> bytes:
        document = self.document()
        text = json.dumps(document, separators=(",", ":"), allow_nan=False, default=_to_base64)
        return gzip.compress(text.encode(), compresslevel=6, mtime=0)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        """Raises DataError unless `data` is a whole model that is safe to answer from."""
        try:
            with gzip.open(io.BytesIO(data)) as file:
                text = file.read(MAX_BYTES + 1)
            _require(len(text) <= MAX_BYTES, f"it unpacks to more than {MAX_BYTES} bytes")
            return _model(text, msgspec.json.decode)
        except RecursionError as error:
            raise DataError("cannot read a model: it is nested too deeply") from error
        except _DAMAGE as error:
            raise DataError(f"cannot read a model: {error}") from error

    @classmethod
    def from_msgpack(cls, data: bytes) -> "Model":
        """Checks it as `from_bytes` does, and leaves the errors to the bundle's reader."""
        return _model(data, msgspec.msgpack.decode)


_DAMAGE = (OSError, EOFError, zlib.error, ValueError, msgspec.DecodeError, DataError, DeviceError)


class _Versioned(msgspec.Struct):
    format: Any


class _File(msgspec.Struct):
    device: dict[str, Any]
    rankers: dict[str, msgspec.Raw]
    card: dict[str, Any]
    held_out: dict[str, _Share | None]
    held_out_wide: dict[str, _Share] = {}


# The card, as far as the commands rely on it. training/card.py says what the figures are.


class _Counts(msgspec.Struct):
    problems: _Figure
    tested: _Figure
    vendor_speedup: _Figure | None = None
    noise_ceiling: _Figure | None = None
    calibration_error: _Figure | None = None
    time_error: _Figure | None = None
    budget_speedup: _Figure | None = None


class _Scores(msgspec.Struct):
    """A card has these if it tested any problem."""

    mean: _Share
    p10: _Figure
    worst: _Figure
    top1_accuracy: _Figure
    top2_timed: _Figure
    best_single_score: _Figure
    best_single_kernel: str


class _Pick(msgspec.Struct):
    problem: dict[str, Any]
    picked: str
    best: str
    score: _Share


class _Compared(msgspec.Struct):
    problems: _Figure
    before: _Share = 0
    after: _Share = 0
    margin: _Figure = 0


class _Verdict(_Compared, kw_only=True):
    """A refined model has this. training/verdict.py says what the figures are."""

    against: str
    wide: _Compared | None = None
    time_before: _Figure | None = None
    time_after: _Figure | None = None
    curve: list[tuple[Annotated[int, Meta(ge=1, lt=10**9)], _Share]] = []
    still_rising: bool = False
    same_picks: bool = False


class _Card(msgspec.Struct):
    ops: dict[str, dict[str, Any]]
    worst_picks: list[_Pick]
    started_from: list[str]
    wide: dict[str, Any] | None = None
    verdict: _Verdict | None = None
    kernels: dict[str, int] = {}


class _Budget(msgspec.Struct):
    max_error: _Figure


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _model(text: bytes, decode: Callable[..., Any]) -> Model:
    found = decode(text, type=_Versioned).format
    _require(found == FORMAT, f"its format is {found!r:.20}, and this kernelpick reads {FORMAT}")
    _require(sys.byteorder == "little", "this processor is big-endian")
    file = decode(text, type=_File)
    device = Device.from_dict(file.device)
    check_name("device", device.name)
    if not device.imported:
        registry.backend(device.backend).check(device)
    _require(file.rankers, "it covers no op")
    rankers = {
        op: _checked(op, decode(raw, type=Ranker))
        for op, raw in file.rankers.items()
        if op in OPERATIONS
    }
    unknown = {op: decode(raw) for op, raw in file.rankers.items() if op not in rankers}
    model = Model(
        device, rankers, _known_card(file.card), file.held_out, unknown, file.held_out_wide
    )
    for op in unknown:
        warn_of_unknown(f"the operation {op!r:.40}", f"the model of {device.name}")
    return model


def _checked(op: str, ranker: Ranker) -> Ranker:
    known = feature_names(op)[: len(ranker.features)]
    _require(ranker.features == known, f"its features for {op} are unknown")
    for name in ranker.names:
        check_name("kernel", name)
    return ranker


def _known_card(card: dict[str, Any]) -> dict[str, Any]:
    """The card, checked, and without what it says of problems that this version cannot read."""
    parts = msgspec.convert(card, _Card)
    wide = [] if parts.wide is None else [parts.wide]
    msgspec.convert(wide, list[_Budget])
    for figures in (card, *parts.ops.values(), *wide):
        if msgspec.convert(figures, _Counts).tested:
            check_name("kernel", msgspec.convert(figures, _Scores).best_single_kernel[:100])
    for pick in parts.worst_picks:
        if not unknown_part(pick.problem):
            problem_from_dict(pick.problem)
        check_name("kernel", pick.picked)
        check_name("kernel", pick.best)
    for name in parts.started_from:
        check_name("device", name)
    return card | {
        "ops": {op: figures for op, figures in parts.ops.items() if op in OPERATIONS},
        "worst_picks": [pick for pick in card["worst_picks"] if not unknown_part(pick["problem"])],
    }
