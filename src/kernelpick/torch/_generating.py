"""Runs a model's own `generate` on a shadow whose linear layers call the kernels.

A trace would have to be made again as the cache, the masks and the beams change. Nothing here
depends on them: a linear layer sees only a number of rows.
"""

import functools
import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.errors import KernelpickError, KernelpickWarning
from ._shadows import Forward, NoShadowError, shadow_of
from ._stand_ins import stand_in_for
from ._weight_file import WeightFile
from ._weights import UNCOUNTED_WRITES, WeightWatch


class _Known:
    """A module's stand-in, if it has one, and what that was made from."""

    def __init__(self, module: nn.Module, forward: Forward | None) -> None:
        self.forward, self._parts = forward, _parts_of(module)
        self._layout = _layout_of(module)
        self.watch = WeightWatch(_weights_of(module) if forward else ())

    def holds_for(self, module: nn.Module) -> bool:
        parts = _parts_of(module)
        same = len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))
        same = same and _layout_of(module) == self._layout
        return same and not (self.forward and self.watch.changed(_weights_of(module)))


def _weights_of(module: nn.Module) -> list[Tensor]:
    return [each for each in module._parameters.values() if each is not None]


def _parts_of(module: nn.Module) -> list[object]:
    """A module whose parts are the same objects is recognised as the same formula."""
    return [module, type(module).forward, *vars(module).values(), *module._parameters.values()]


def _layout_of(module: nn.Module) -> list[object]:
    """Assigning to a parameter's `data` changes these, and not the object."""
    return [(each.dtype, each.device, each.shape) for each in _weights_of(module)]


class Generate:
    """Called as the model's `generate` is."""

    def __init__(
        self,
        model: nn.Module,
        limits: Constraints,
        own_forward: Callable[[], Forward | None],
        file: WeightFile | None,
    ) -> None:
        """`own_forward` gives the model's forward, if the user has put ours in its place."""
        self._model, self._own_forward, self._file = model, own_forward, file
        self._limits = DEFAULT if limits == DEFAULT else limits  # The selector's quickest key.
        self.__wrapped__: Forward = _own_generate(model)
        self._known: dict[int, _Known] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            generate = self._shadow().generate
        except NoShadowError as error:
            self._warn("PyTorch runs this model's generate, because", error)
            generate = _own_generate(self._model)
        result = generate(*args, **kwargs)
        if self._file:
            self._file.release_if_due()
        return result

    def _shadow(self) -> nn.Module:
        model, methods = self._model, dict[str, Forward]()
        if forward := self._own_forward():
            methods["forward"] = forward
        if "generate" in vars(model):
            methods["generate"] = _own_generate(model)
            if getattr(methods["generate"], "__self__", None) is not model:
                raise NoShadowError("it is not a method of the model")
        with self._lock:
            now: dict[int, _Known] = {}
            shadow = shadow_of(model, methods, functools.partial(self._forward_for, now))
            self._known = now  # Modules that have left the model go, with their plans.
        return shadow

    def _forward_for(self, now: dict[int, _Known], module: nn.Module) -> Forward | None:
        if module.training:
            return None
        known = self._known.pop(id(module), None)
        if known is None or not known.holds_for(module):
            known = _Known(module, stand_in_for(module, self._limits, self._report))
            if self._file:
                self._file.expect_reads()
            if not known.watch.is_reliable:
                self._warn(UNCOUNTED_WRITES)
        now[id(module)] = known
        return known.forward

    def _report(self, error: KernelpickError) -> None:
        self._warn("PyTorch runs each layer for which no kernel can run. The first:", error)

    def _warn(self, message: str, cause: object = "") -> None:
        """Once, however many layers and requests meet it."""
        if message not in self._warned:
            warnings.warn(f"{message} {cause}".strip(), KernelpickWarning, stacklevel=3)
            self._warned.add(message)


def _own_generate(model: nn.Module) -> Forward:
    """Even after `model.generate = optimized.generate`."""
    generate: Forward = model.generate
    return generate.__wrapped__ if isinstance(generate, Generate) else generate
