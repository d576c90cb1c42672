"""Takes into each layer what its kernel can do as well, and merges products of one input."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._formulas import both_ways, with_number
from ._layers import holds_weights
from ._program import Line, Readers, in_order, weight

_ACTIVATIONS = "silu", "gelu", "gelu_tanh", "hardswish", "sigmoid"
_AFFINE = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide}
# Training leaves some channels with a scale of nearly zero. Folded in, it would make weights
# subnormal, which some processors compute a hundred times more slowly.
_DEAD_GAIN, _LEAST_WEIGHT = 2.0**-60, 2.0**-110
# Merging saves the fixed cost of a layer, but copies the weights. So large ones stay apart.
_MOST_MERGED_BYTES = 4 << 20


def _is_open(layer: Line, readers: Readers, *closed_by: str) -> bool:
    """Whether the layer has one reader, and none of those options yet."""
    is_layer = layer.op in ("conv", "conv_transpose", "matmul")
    return is_layer and readers[layer] == 1 and layer.options.keys().isdisjoint(closed_by)


def _channels(layer: Line) -> int:
    shape = layer.operands[1].shape
    if layer.op == "conv_transpose":
        return int(shape[1] * layer.options.get("group", 1))
    return int(shape[layer.op == "matmul" and not layer.options.get("transpose_b")])


def _by_channel(constant: Line, layer: Line) -> Any:
    """One value for each of the layer's output channels, if that is all that the constant holds."""
    if constant.number is None and not constant.is_weight:
        return None
    if layer.op == "matmul":
        rank, after = layer.rank or 1, 0
    else:
        rank = layer.operands[1].rank
        after = rank - 2
    shape = [1] * (rank - len(constant.shape or ())) + list(constant.shape or ())
    if len(shape) > rank or shape.pop(-1 - after) not in (1, _channels(layer)) or set(shape) - {1}:
        return None
    return np.broadcast_to(constant.array.astype(float).ravel(), _channels(layer))


def _times(layer: Line, gain: Any) -> Any:
    """The layer's weights, with each output channel's multiplied by its gain."""
    weights, gain = layer.operands[1].array, gain.astype(np.float32)
    if layer.op == "conv_transpose":
        groups = layer.options.get("group", 1)
        split = weights.reshape(groups, -1, weights.shape[1], weights[0, 0].size)
        folded = (split * gain.reshape(groups, 1, -1, 1)).reshape(weights.shape)
    elif layer.op == "conv" or layer.options.get("transpose_b"):
        folded = weights * gain.reshape(-1, *[1] * (weights.ndim - 1))
    else:
        folded = weights * gain
    if np.abs(gain).min() < _DEAD_GAIN:
        folded[np.abs(folded) < _LEAST_WEIGHT] = 0
    return folded


def _bias(layer: Line) -> Any:
    return layer.operands[2].array if layer.operands[2:] else np.zeros(_channels(layer))


def affine(x: Line, readers: Readers) -> Line | None:
    """Folds a scale or a shift of each channel into the weights and the bias."""
    if x.op not in _AFFINE:
        return None
    pairs = list(both_ways(x, x.op))
    for layer, constant in pairs if x.op in ("add", "multiply") else pairs[:1]:
        if not _is_open(layer, readers, "activation", "residual") or not holds_weights(layer):
            continue
        if (values := _by_channel(constant, layer)) is None:
            continue
        source, weights = layer.operands[:2]
        with np.errstate(all="ignore"):
            bias = weight(_AFFINE[x.op](_bias(layer), values))
            if x.op in ("multiply", "divide"):
                weights = weight(_times(layer, _AFFINE[x.op](1.0, values)))
                if not np.isfinite(weights.array).all():
                    continue
        if np.isfinite(bias.array).all():
            return dataclasses.replace(layer, operands=[source, weights, bias])
    return None


def residual(x: Line, readers: Readers) -> Line | None:
    for layer, other in both_ways(x, "add"):
        if layer.op == "matmul" or not _is_open(layer, readers, "activation", "residual"):
            continue
        if layer.shape is None or other.shape is None or len(layer.shape) != len(other.shape):
            continue
        pairs = zip(layer.shape, other.shape, strict=True)
        if all((a == 1) == (b == 1) for a, b in pairs):
            return dataclasses.replace(layer.with_options(residual=other), shape=x.shape)
    return None


def activation(x: Line, readers: Readers) -> Line | None:
    options: dict[str, Any]
    if x.op in _ACTIVATIONS:
        layer, options = x.operands[0], {"activation": x.op}
    elif x.op == "leaky_relu" and 1e-6 < abs(slope := x.operands[1].number or 0) <= 1:
        layer, options = x.operands[0], {"activation": x.op, "alpha": slope}
    elif (found := with_number(x, "maximum")) and found[1] == 0:
        layer, options = found[0], {"activation": "relu"}
    elif (found := with_number(x, "minimum")) and found[1] == 6:
        layer = found[0]
        is_relu = _is_open(layer, readers) and layer.options.get("activation") == "relu"
        return layer.with_options(activation="relu6") if is_relu else None
    else:
        return None
    return layer.with_options(**options) if _is_open(layer, readers, "activation") else None


def margins(layer: Line, _: Readers) -> Line | None:
    """Takes into a convolution the padding with zeros that comes before it."""
    if layer.op != "conv" or (pad := layer.operands[0]).op != "pad" or "auto_pad" in layer.options:
        return None
    pads, rank = pad.options["pads"], layer.operands[1].rank
    if pad.options.get("value") != 0 or not all(type(each) is int and each >= 0 for each in pads):
        return None
    if len(pads) != 2 * rank or any(pads[:2] + pads[rank : rank + 2]):
        return None
    added = pads[2:rank] + pads[rank + 2 :]
    own = layer.options.get("pads", [0] * len(added))
    padded = layer.with_options(pads=[a + b for a, b in zip(own, added, strict=True)])
    return dataclasses.replace(padded, operands=[pad.operands[0], *layer.operands[1:]])


def merge_products(outputs: Sequence[Line]) -> None:
    """Makes one product of small ones that read the same value, as attention's three do."""
    groups = defaultdict[Any, list[Line]](list)
    for layer in in_order(outputs):
        if layer.op == "matmul" and holds_weights(layer):
            groups[layer.operands[0], *sorted(layer.options.items())].append(layer)
    for layers in groups.values():
        size = sum(4 * layer.operands[1].value.count for layer in layers)
        if not layers[1:] or size > _MOST_MERGED_BYTES:
            continue
        axis = 0 if layers[0].options.get("transpose_b") else 1
        joined = [
            weight(np.concatenate([layer.operands[1].array for layer in layers], axis)),
            weight(np.concatenate([_bias(layer) for layer in layers])),
        ]
        ends = itertools.pairwise(itertools.accumulate(map(_channels, layers), initial=0))
        merged = Line("matmul", [layers[0].operands[0], *joined], layers[0].options)
        for layer, (start, end) in zip(layers, ends, strict=True):
            layer.op, layer.operands = "slice", [merged]
            layer.options = {"axis": -1, "start": start, "end": end}
