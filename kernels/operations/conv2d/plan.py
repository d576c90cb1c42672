"""How a convolution's plan is called."""

from typing import Any

from ...plans import OBSERVERS, Plan, deliver, form_of
from .problem import Conv2d


class ConvPlan(Plan):
    problem: Conv2d

    def __call__(self, x: Any, out: Any = None, *, residual: Any = None) -> Any:  # type: ignore[override]
        for observe in OBSERVERS:
            observe(self)
        ready = (form_of(x), form_of(residual)) == self._ready
        if ready and (y := self._ready_result(out, (x,))) is not None:
            return deliver(self.runner(x, None, y), out)
        if residual is not None and self.problem.max_pool:
            raise self._reject("residual cannot be combined with max_pool")
        return self._run_any(out, (x, residual))
