"""What the operations' samplers have in common."""

import random
from typing import TypeVar

T = TypeVar("T")


def scaled(size: int, rng: random.Random) -> int:
    """Within a factor of two, and mostly a multiple of 8, as real sizes are."""
    drawn = max(1, round(size * 2 ** rng.uniform(-1, 1)))
    return round(drawn / 8) * 8 if drawn > 12 and rng.random() < 0.8 else drawn


class Changes:
    """Draws the respects in which a neighbour differs from its problem, each with one chance."""

    def __init__(self, rng: random.Random, chance: float = 0.45) -> None:
        self.rng, self._chance = rng, chance

    def happen(self) -> bool:
        return self.rng.random() < self._chance

    def size(self, own: int) -> int:
        return scaled(own, self.rng) if self.happen() else own

    def trait(self, own: T, other: T) -> T:
        return other if self.happen() else own
