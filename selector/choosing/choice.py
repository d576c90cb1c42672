"""The selector's answer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

Source = Literal["pinned", "measured", "model", "heuristic"]


class Alternative(NamedTuple):
    kernel: str
    predicted_ms: float | None


@dataclass(frozen=True)
class Choice:
    """The kernel to run, where that answer came from, and how far to trust it."""

    # The native selector makes a choice without its alternatives, which most callers never read.
    # It leaves its ranking in `_ranking`, from which `__getattr__` finds them.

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

    def to_dict(self, max_alternatives: int | None = None) -> dict[str, Any]:
        """The answer as the HTTP service gives it."""
        fields: dict[str, Any] = _BLANK | self.__dict__
        if (ranking := fields.pop("_ranking", None)) is not None:
            fields["alternatives"] = ranking.alternatives(self.kernel, max_alternatives)
        else:
            fields["alternatives"] = [o._asdict() for o in self.alternatives[:max_alternatives]]
        if self.excluded is None:
            del fields["excluded"]
        if self.sources is None:
            del fields["sources"]
        else:
            for other in fields["alternatives"]:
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

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "alternatives":
                raise AttributeError(f"a Choice has no attribute {name!r}")
            others = self._ranking.alternatives(self.kernel, None)
            self.__dict__[name] = found = tuple(Alternative(**other) for other in others)
            return found


_FIELDS = [field.name for field in dataclasses.fields(Choice)]
_BLANK = {name: getattr(Choice, name, None) for name in _FIELDS}


def doubt(choice: Choice) -> float:
    """The chance that measuring would find a clearly faster kernel. A model's confidence counts
    only on its own device and within its experience."""
    if choice.source in ("pinned", "measured"):
        return 0.0
    if choice.confidence is None or choice.out_of_distribution or choice.borrowed_from:
        return 1.0
    return 1 - choice.confidence
