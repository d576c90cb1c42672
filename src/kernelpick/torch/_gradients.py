"""Gradients for a result that was computed without a graph, should they be asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import get_device_states, set_device_states

from . import _autocast

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def copied(inputs: Inputs) -> Inputs:
    """For a model that works in place."""
    copy: Inputs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)
    return copy


def is_plain(values: Any) -> bool:
    """Whether nothing in it needs gradients, or is an object that could hide what does."""
    return all(
        not leaf.requires_grad
        if isinstance(leaf, Tensor)
        else isinstance(leaf, int | float | str | None)
        for leaf in pytree.tree_leaves(values)
    )


def state_of(model: nn.Module) -> list[object]:
    """What a call could leave behind. While it is held, equal states mean that none did."""
    values = [value for module in model.modules() for value in vars(module).values()]
    values += model.buffers()
    lengths = [len(value) for value in values if isinstance(value, list | dict)]
    versions = [v._version for v in values if isinstance(v, Tensor) and not v.is_inference()]
    return [[(id(value), value) for value in values], lengths, versions]


def is_observed(model: nn.Module) -> bool:
    """Whether it trains, or has hooks that could tell that its graph is built late."""
    return any(
        module.training
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(getattr(each, "_backward_hooks", None) for each in module._parameters.values())
        for module in model.modules()
    )


def differentiable(
    fast: Callable[..., Any],
    model: Callable[..., Any],
    inputs: Inputs,
    parameters: Sequence[Tensor],
) -> Any:
    """`fast(*inputs)`, which a backward pass differentiates by running `model`."""
    saved, cpu_state = copied(inputs), torch.get_rng_state()
    devices, device_states = get_device_states(*inputs)
    half = _autocast.current_type()

    def exact() -> Any:
        args, kwargs = copied(saved)
        with torch.random.fork_rng(devices), torch.enable_grad(), _autocast.region(half):
            torch.set_rng_state(cpu_state)
            if devices:
                set_device_states(devices, device_states)
            return model(*args, **kwargs)

    with torch.no_grad():
        leaves, structure = pytree.tree_flatten(fast(*inputs))
    if not is_plain(leaves):
        return exact()
    places = [
        i for i, each in enumerate(leaves) if torch.is_tensor(each) and each.is_floating_point()
    ]

    def recompute() -> list[Tensor]:
        again = pytree.tree_leaves(exact())
        return [again[place] for place in places]

    attached = _Recomputed.apply([leaves[place] for place in places], recompute, *parameters)
    for place, result in zip(places, attached, strict=True):
        leaves[place] = result
    return pytree.tree_unflatten(leaves, structure)


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, results: Any, recompute: Any, *parameters: Tensor) -> Any:
        ctx.recompute = recompute
        ctx.save_for_backward(*parameters)  # Autograd then refuses if one is changed meanwhile.
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        parameters = ctx.saved_tensors
        pairs = [pair for pair in zip(ctx.recompute(), gradients, strict=True) if pair[0].grad_fn]
        results, weights = [result for result, _ in pairs], [gradient for _, gradient in pairs]
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        return None, None, *torch.autograd.grad(results, parameters, weights, **options)
