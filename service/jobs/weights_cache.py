"""Uploaded weights, and the plans made from them, cached within a budget of bytes."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from ...kernels.plans import Plan
from ...selector.store.weights import Arrays

_PLANS_EACH = 8
_LEAST_COST = 1 << 16  # In bytes. Even tiny weights cost this, which bounds their number.


@dataclass
class CachedWeights:
    arrays: Arrays
    plans: dict[Hashable, Plan] = field(default_factory=dict)

    def plan(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        plan = self.plans[key] = self.plans.pop(key) if key in self.plans else make()
        if len(self.plans) > _PLANS_EACH:
            del self.plans[next(iter(self.plans))]
        return plan

    def cost(self) -> int:
        """A plan is charged one copy of the weights, though a transformed one may be larger."""
        size = max(_LEAST_COST, sum(array.nbytes for array in self.arrays.values()))
        return size * (1 + len(self.plans))


class WeightsCache:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._weights: dict[str, CachedWeights] = {}

    def get(self, key: str, load: Callable[[], Arrays]) -> CachedWeights:
        weights = self._weights[key] = (
            self._weights.pop(key) if key in self._weights else CachedWeights(load())
        )
        return weights

    def trim(self) -> None:
        """Drops those that were used longest ago, until the rest fit. The latest always stays."""
        total = sum(weights.cost() for weights in self._weights.values())
        while total > self._budget and len(self._weights) > 1:
            total -= self._weights.pop(next(iter(self._weights))).cost()

    def keep_only(self, keys: Collection[str]) -> None:
        for key in [key for key in self._weights if key not in keys]:
            del self._weights[key]
