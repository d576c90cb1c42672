"""Repeats a call's launches without working them out again.

That work takes longer than many kernels run, and a loop gets the same addresses from its memory
pool again and again.
"""

from ..kernel import Array, Runner
from . import driver
from .costs import ceil_div
from .programs import Launch, deferred

_REMEMBERED_CALLS = 64


def remembering(run: Runner, workspace: int) -> Runner:
    """For a runner that only launches programs, and whose arrays fit `workspace` all at once."""
    known: dict[object, list[Launch]] = {}
    words = ceil_div(workspace, 4)

    def remembered(first: Array, second: Array, result: Array) -> Array:
        _owner, scratch = driver.allocate(words, "float32", result.gpu) if words else (None, 0)
        other = None if second is None else (second.address, second.strides)
        key = (result.gpu, result.address, first.address, first.strides, other, scratch)
        if (launches := known.get(key)) is None:
            with deferred() as launches, driver.allocating_from(scratch):
                run(first, second, result)
            if len(known) >= _REMEMBERED_CALLS:
                known.clear()
            known[key] = launches
        for launch in launches:
            launch()
        return result

    return remembered
