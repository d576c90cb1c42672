"""Gradients for a result that was computed without a graph, should they be asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import get_device_states, set_device_states


def differentiable(
    fast: Callable[[], Any],
    exact: Callable[[], Any],
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> Any:
    """The result of `fast`, which a backward pass differentiates by running `exact`."""
    random = torch.get_rng_state(), *get_device_states(*inputs)
    with torch.no_grad():
        leaves, structure = pytree.tree_flatten(fast())
    places = [
        i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.is_floating_point()
    ]

    def recompute() -> list[Tensor]:
        cpu, devices, states = random
        with torch.random.fork_rng(devices), torch.enable_grad():
            torch.set_rng_state(cpu)
            if devices:
                set_device_states(devices, states)
            again = pytree.tree_leaves(exact())
        return [again[place] for place in places]

    results = [leaves[place] for place in places]
    attached = _Recomputed.apply(results, recompute, len(inputs), *inputs, *parameters)
    for place, result in zip(places, attached, strict=True):
        leaves[place] = result
    return pytree.tree_unflatten(leaves, structure)


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, results: Any, recompute: Any, inputs: int, *tensors: Tensor) -> Any:
        ctx.recompute, ctx.inputs = recompute, inputs
        ctx.save_for_backward(*tensors)  # Autograd then refuses if one is changed meanwhile.
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        parameters = ctx.saved_tensors[ctx.inputs :]
        pairs = [pair for pair in zip(ctx.recompute(), gradients, strict=True) if pair[0].grad_fn]
        results, weights = [result for result, _ in pairs], [gradient for _, gradient in pairs]
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        found = torch.autograd.grad(results, parameters, weights, **options)
        return (None,) * (3 + ctx.inputs) + found
