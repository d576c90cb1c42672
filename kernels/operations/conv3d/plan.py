"""How a 3-D convolution's plan is called."""

from typing import Any

from ...plans import Plan


class Conv3dPlan(Plan):
    """As in 2-D, a second positional argument is `out`."""

    def __call__(self, x: Any, out: Any = None, *, residual: Any = None) -> Any:  # type: ignore[override]
        return super().__call__(x, residual, out=out)
