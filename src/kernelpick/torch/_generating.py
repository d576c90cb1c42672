"""Runs a model's own `generate` on a shadow whose linear layers call the kernels.

A trace would have to be made again as the cache, the masks and the beams change. Nothing here
depends on them: a linear layer sees only a number of rows.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.errors import KernelpickError, KernelpickWarning
from ._shadows import Forward, NoShadowError, Shadow, Snapshot
from ._stand_ins import stand_in_for
from ._weight_file import WeightFile
from ._weights import UNCOUNTED_WRITES, WeightWatch


class _StandIn:
    """What runs in place of a module, if anything does, and what that was made from."""

    def __init__(self, module: nn.Module, forward: Forward | None) -> None:
        self.module, self.forward, self._snapshot = module, forward, Snapshot([module])
        held = module._parameters.values() if forward else ()
        self.weights = [each for each in held if each is not None]
        self.watch = WeightWatch(self.weights)

    def holds(self) -> bool:
        return self._snapshot.holds() and not self.watch.changed(self.weights)


class _Ready(NamedTuple):
    """A shadow, and the weights that its stand-ins hold."""

    shadow: Shadow
    weights: list[Tensor]
    watch: WeightWatch

    def holds(self) -> bool:
        return self.shadow.of_model.holds() and not self.watch.changed(self.weights)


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
        self._stand_ins: dict[int, _StandIn] = {}
        self._idle: list[_Ready] = []
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (ready := self._take()):
            return _own_generate(self._model)(*args, **kwargs)
        result = ready.shadow.root.generate(*args, **kwargs)
        self._give_back(ready, keep_writes=False)
        return result

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """One call of the model with a cache, from a loop that is not the shadow's."""
        own_forward = self._own_forward()  # Then the model has run its own hooks already.
        if not (ready := self._take()):
            return (own_forward or self._model)(*args, **kwargs)
        root = ready.shadow.root
        result = (root.forward if own_forward else root)(*args, **kwargs)
        self._give_back(ready, keep_writes=True)  # The next step may read them.
        return result

    def _take(self) -> _Ready | None:
        with self._lock:
            if self._idle and (ready := self._idle.pop()).holds():
                return ready
            self._idle.clear()
            try:
                return self._make()
            except NoShadowError as error:
                self._warn("PyTorch runs this model's generate, because", error)
                return None

    def _give_back(self, ready: _Ready, keep_writes: bool) -> None:
        with self._lock:
            if ready.shadow.of_itself.holds():
                self._idle.append(ready)
            elif keep_writes and ready.shadow.of_model.holds():
                ready.shadow.write_back()
        if self._file:
            self._file.release_if_due()

    def _make(self) -> _Ready:
        model, methods = self._model, dict[str, Forward]()
        if forward := self._own_forward():
            methods["forward"] = forward
        if "generate" in vars(model):
            methods["generate"] = _own_generate(model)
            if getattr(methods["generate"], "__self__", None) is not model:
                raise NoShadowError("it is not a method of the model")
        used: dict[int, _StandIn] = {}
        shadow = Shadow(model, methods, functools.partial(self._forward_for, used))
        self._stand_ins = used  # Modules that have left the model go, with their plans.
        weights = [weight for stand_in in used.values() for weight in stand_in.weights]
        watch = WeightWatch(weights)
        if not watch.is_reliable:
            self._warn(UNCOUNTED_WRITES)
        return _Ready(shadow, weights, watch)

    def _forward_for(self, used: dict[int, _StandIn], module: nn.Module) -> Forward | None:
        if module.training:
            return None
        stand_in = self._stand_ins.get(id(module))
        if stand_in is None or not stand_in.holds():
            stand_in = _StandIn(module, stand_in_for(module, self._limits, self._report))
            if self._file:
                self._file.expect_reads()
        used[id(module)] = stand_in
        return stand_in.forward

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


def has_cache(args: Any, kwargs: Any) -> bool:
    """Whether an argument is an object with a state of its own, and not tensors or settings."""
    plain = Tensor, int, float, str, tuple, list, dict, type(None)
    return not all(isinstance(value, plain) for value in (*args, *kwargs.values()))
