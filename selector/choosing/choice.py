"""The selector's answer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

Source = Literal["pinned", "measured", "model", "heuristic"]


class Alternative(NamedTuple):
    kernel: str
    predicted_ms: float | None


@dataclass(frozen=True)
class Choice:
    """The kernel to run, where that answer came from, and how far to trust it."""

    kernel: str
    source: Source
    predicted_ms: float | None
    """None only for a pinned kernel of which nothing else is known."""
    alternatives: tuple[Alternative, ...]
    """Other kernels that the constraints allow, best first: the measured, then the predicted."""
    device: str
    confidence: float | None = None
    """For a model's answer, the chance that the kernel is within 5% of the fastest."""
    out_of_distribution: bool = False
    """Whether the problem lies outside what the model was trained on."""
    borrowed_from: str | None = None
    """The device whose model answered, if `device` has none of its own."""
    excluded: Mapping[str, str] | None = dataclasses.field(default=None, hash=False)
    """On request, why each kernel that is ruled out is."""
    sources: Mapping[str, Source] | None = dataclasses.field(default=None, hash=False)
    """On request, where the time of the pick and of each alternative is from, if it has a time."""

    # The native selector sets these in place of the alternatives, which most callers never read.
    _chooser = cast(Any, None)
    _question = ()

    def to_dict(self, max_alternatives: int | None = None) -> dict[str, Any]:
        """The answer as the HTTP service gives it."""
        if self._chooser is None:
            others = [other._asdict() for other in self.alternatives[:max_alternatives]]
        else:
            others = self._chooser.alternatives(self._question, self.kernel, max_alternatives)
        fields: dict[str, Any] = {
            "kernel": self.kernel,
            "source": self.source,
            "predicted_ms": self.predicted_ms,
            "alternatives": others,
            "device": self.device,
            "confidence": self.confidence,
            "out_of_distribution": self.out_of_distribution,
            "borrowed_from": self.borrowed_from,
        }
        if self.excluded is not None:
            fields["excluded"] = self.excluded
        if self.sources is not None:
            fields["sources"] = self.sources
            for other in others:
                other["source"] = self.sources[other["kernel"]]
        return fields

    @classmethod
    def from_dict(cls, answer: Mapping[str, Any]) -> "Choice":
        """The inverse of `to_dict`. Fields that a later version added are left out."""
        others = tuple(Alternative(o["kernel"], o["predicted_ms"]) for o in answer["alternatives"])
        fields: dict[str, Any] = {name: answer[name] for name in _FIELDS if name in answer}
        fields["alternatives"] = others
        return cls(**fields)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}


class _RankedAlternatives:
    """Stands in for the field of a choice that has only its question, until it is first read."""

    def __get__(self, choice: Any, owner: type | None = None) -> Any:
        if choice is None:
            return self
        others = choice._chooser.alternatives(choice._question, choice.kernel, None)
        choice.__dict__["alternatives"] = found = tuple(Alternative(**other) for other in others)
        return found


# Set in the class's body, it would become the field's default.
Choice.alternatives = _RankedAlternatives()  # type: ignore[assignment]
_FIELDS = [field.name for field in dataclasses.fields(Choice)]


def doubt(choice: Choice) -> float:
    """The chance that measuring would find a clearly faster kernel. A model's confidence counts
    only on its own device and within its experience."""
    if choice.source in ("pinned", "measured"):
        return 0.0
    if choice.confidence is None or choice.out_of_distribution or choice.borrowed_from:
        return 1.0
    return 1 - choice.confidence
