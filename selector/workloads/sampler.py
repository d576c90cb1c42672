"""The built-in workload: layers of real networks, and random problems around them."""

import functools
import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...kernels import registry
from ...kernels.backend import Backend
from ...kernels.errors import ProblemError
from ...kernels.operations import OPERATIONS, Operation
from ...kernels.operations.sampling import Changes
from ...kernels.problems import Problem
from ...training_data.networks import NETWORKS, im2win_layers

BATCHES = (1, 2, 8, 32, 128)
_MAX_BYTES_PER_FLOP_LIMIT = 0.01  # Memory-bound problems get a cap in proportion.
_USUAL_COST = 0.02  # Of the most. A problem that costs no more is always taken.
# Other kernels win once the operands outgrow the caches. So every tenth problem of a category costs
# more than the usual, and is always taken up to four times that.
_LARGE_EVERY, _LARGER = 10, 4
_AS_IT_IS = 0.4  # Of a network's layers. The others are varied in size, layout and dtype.
_REST = 10  # Turns.
_DRAWS_FOR_LARGE = 100  # After so many, any size will do.
_MOST_DRAWS = 10_000  # A category that gives nothing new in so many is spent.


class ProfilingTask(NamedTuple):
    """A problem to profile, with the name under which its timings are grouped."""

    problem: Problem
    network: str = ""
    """The family that it comes from, or was drawn around."""


@functools.cache
def suite() -> tuple[ProfilingTask, ...]:
    """Every layer of every network, at each batch size and resolution, once."""
    families: dict[Problem, str] = {}
    for network, batch in itertools.product(NETWORKS.values(), BATCHES):
        for size in network.sizes:
            for layer in network.layers(batch, size):
                families.setdefault(layer, network.family)
    for batch in BATCHES:
        for layer in im2win_layers(batch):
            families.setdefault(layer, "im2win")
    return tuple(ProfilingTask(*pair) for pair in families.items())


def tasks(
    backend: Backend, seed: int = 0, op: str | None = None, size: Callable[[], float] = lambda: 1.0
) -> Iterator[ProfilingTask]:
    """An endless stream without repeats, of which any beginning is a fair sample.

    Each operation's kinds of layer, and its arbitrary problems, take turns as their shares say.
    With `op`, only that operation's do. `size` is asked before each, and scales their usual cost.
    """
    rng, seen = random.Random(seed), set()
    categories = [c for c in _categories(backend) if not op or c.operation is OPERATIONS[op]]
    turns = [(0.5 / category.share, index) for index, category in enumerate(categories)]
    heapq.heapify(turns)
    taken = [0] * len(categories)
    while turns:
        due, index = heapq.heappop(turns)
        category = categories[index]
        usual = _USUAL_COST * size()
        wants_large = taken[index] % _LARGE_EVERY == _LARGE_EVERY // 2
        for draws in range(_MOST_DRAWS):
            try:
                task = category.draw(backend, rng)
            except ProblemError:  # A varied filter no longer fits, say.
                continue
            # A costly problem teaches no more than a cheap one, so it is taken less often.
            cost = _cost(task.problem, backend)
            large = wants_large and draws < _DRAWS_FOR_LARGE
            least, cheap = (usual, _LARGER * usual) if large else (0, usual)
            if (
                task.problem not in seen
                and least < cost <= min(1, usual / _USUAL_COST)
                and rng.random() < cheap / cost
            ):
                seen.add(task.problem)
                taken[index] += 1
                heapq.heappush(turns, (due + 1 / category.share, index))
                yield task
                break
        else:
            if usual < _USUAL_COST:  # It may have more once they can be larger.
                heapq.heappush(turns, (due + _REST / category.share, index))


class _Category(NamedTuple):
    """One kind of an operation's problems, with its share of the stream."""

    operation: Operation[Any]
    share: float
    layers: Sequence[ProfilingTask] = ()
    """Without any, it gives arbitrary problems."""

    def draw(self, backend: Backend, rng: random.Random) -> ProfilingTask:
        task = rng.choice(self.layers) if self.layers else None
        if task and rng.random() < _AS_IT_IS:
            return task
        other = self.operation.arbitrary(rng, rng.choice(backend.profile_dtypes))
        if task is None:
            return ProfilingTask(other)
        return ProfilingTask(
            self.operation.neighbour(task.problem, other, Changes(rng, 1)), task.network
        )


def _categories(backend: Backend) -> list[_Category]:
    """Of the operations for which the back end has kernels."""
    categories = []
    for op, operation in OPERATIONS.items():
        if registry.kernels(backend.name, op):
            kinds: dict[str, list[ProfilingTask]] = defaultdict(list)
            for task in suite():
                if task.problem.op == op and _cost(task.problem, backend) <= 1:
                    kinds[operation.kind(task.problem)].append(task)
            for kind, layers in kinds.items():
                categories.append(_Category(operation, operation.shares.get(kind, 1), layers))
            categories.append(_Category(operation, operation.arbitrary_share))
    return [category for category in categories if category.share]


def _cost(problem: Problem, backend: Backend) -> float:
    """As a share of the most that is worth profiling."""
    work = max(problem.flops, problem.nbytes / _MAX_BYTES_PER_FLOP_LIMIT) if problem.flops else 0
    return work / backend.profile_max_flops
