"""Problems that nobody has timed, for the teacher to label and for the learner to choose from."""

import contextlib
import random
from collections.abc import Sequence

from ...kernels import registry
from ...kernels.errors import ProblemError
from ...kernels.operations import OPERATIONS
from ...kernels.operations.sampling import Changes
from ...kernels.problems import Problem
from ..workloads.sampler import suite
from .dataset import ProblemTable, describe, layer_of

_ARBITRARY = 0.3  # Our kernels have estimates for any shape, which the model should not lose.


def pool_around(
    data: ProblemTable, others: Sequence[ProblemTable], size: int, seed: int = 0
) -> ProblemTable:
    """Real layers, and neighbours of them and of `data`. Each keeps the group of its origin."""
    rng, operation = random.Random(seed), OPERATIONS[data.op]
    timed = list(zip(data.problems.tolist(), data.groups.tolist(), strict=True))
    real = [pair for other in others for pair in zip(other.problems, other.groups, strict=True)]
    if not data.device.imported or not real:
        real += [task for task in suite() if task.problem.op == data.op]
    pool: dict[Problem, str] = {}
    for _ in range(size):
        draw = rng.random()
        problem, group = rng.choice(timed if draw < 0.6 or not real else real)
        with contextlib.suppress(ProblemError):  # The filter no longer fits.
            if not data.device.imported and rng.random() < _ARBITRARY:
                dtype = rng.choice(registry.backend(data.device.backend).profile_dtypes)
                problem, group = operation.arbitrary(rng, dtype), ""
            elif draw < 0.8:
                problem = operation.neighbour(problem, rng.choice(timed)[0], Changes(rng))
            pool.setdefault(problem, group or layer_of(problem))
    return describe(data.device, data.op, data.kernels, list(pool), pool.values())
