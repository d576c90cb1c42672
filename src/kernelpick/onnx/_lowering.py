"""Each ONNX operator that the kernels' graph can run, as lines of a program."""

from collections.abc import Callable
from typing import Any

from onnx import TensorProto

from . import _layers, _moves
from ._call import Call, DeclinedError, require
from ._facts import Facts, NotComputedError
from ._program import Line, chained, line, number, read, scaled, weight
from ._sizes import size_of

Lowering = Callable[[Call], Line | list[Line]]

_UNARY = ("Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "HardSwish")
_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Sum": "add"}
_BINARY |= {"Max": "maximum", "Min": "minimum", "PRelu": "leaky_relu"}
_OLDEST_VERSION = 7  # Before it, operators broadcast by other rules.


def lower(node: Any, facts: Facts) -> dict[str, Line]:
    """The node's results by name, as lines that read its inputs. Raises DeclinedError."""
    lowering = {"": _STANDARD, "com.microsoft": _CONTRIBUTED}.get(node.domain, {}).get(node.op_type)
    if lowering is None:
        raise DeclinedError("has no kernel")
    call = Call(node, facts)
    require(node.domain or call.version >= _OLDEST_VERSION, f"of opset {call.version}")
    try:
        found = lowering(call)
    except NotComputedError:
        raise DeclinedError("with a constant that cannot be evaluated") from None
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise DeclinedError("that does not fit its inputs") from None
    require(not call.unread, f"with the attribute {min(call.unread, default=''):.40}")
    lines = found if isinstance(found, list) else [found]
    require(not any(node.output[len(lines) :]), "with further outputs")
    results = {name: each for name, each in zip(node.output, lines, strict=False) if name}
    for name, each in results.items():
        each.shape = facts[name].shape if each.shape is None else each.shape
    return results


def _binary(call: Call) -> Line:
    return chained(_BINARY[call.node.op_type], map(call.operand, range(len(call.node.input))))


def _inverse(x: Line) -> Line:
    return line("divide", number(1), x)


def _power(call: Call) -> Line:
    x, exponent = call.tensor(0), call.constant(1)
    require(exponent.size == 1 and exponent.ndim <= (x.rank or 0), "with several exponents")
    if (power := exponent.item()) in (1, 2, 3, 4):
        return chained("multiply", [x] * int(power))
    require(power in (0.5, -0.5, -1), f"with the exponent {power}")
    root = x if power == -1 else line("sqrt", x)
    return root if power > 0 else _inverse(root)


def _clip(call: Call) -> Line:
    x = call.tensor(0)
    for index, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        if call.has(index):
            bound = call.tensor(index)
            require(bound.is_weight or bound.shape == (), "with a bound that has axes")
            x = line(function, x, number(bound.array.item()) if bound.is_weight else bound)
        elif name in call.unread:
            x = line(function, x, number(call.attribute(name)))
    return x


def _hard_sigmoid(call: Call) -> Line:
    x = scaled(call.tensor(0), call.attribute("alpha", 0.2))
    x = line("add", x, number(call.attribute("beta", 0.5)))
    return line("minimum", line("maximum", x, number(0)), number(1))


def _elu(call: Call) -> Line:
    x = call.tensor(0)
    below = line("subtract", line("exp", line("minimum", x, number(0))), number(1))
    return line("add", line("maximum", x, number(0)), scaled(below, call.attribute("alpha", 1.0)))


def _softplus(x: Line) -> Line:
    """log(1 + exp(x)), in a form that cannot overflow."""
    tail = line("add", line("exp", scaled(line("abs", x), -1)), number(1))
    return line("add", line("maximum", x, number(0)), line("log", tail))


def _mish(call: Call) -> Line:
    x = call.tensor(0)
    return line("multiply", x, line("tanh", _softplus(x)))


def _gelu(call: Call) -> Line:
    is_exact = call.only("approximate", "none", "tanh") == "none"
    return line("gelu" if is_exact else "gelu_tanh", call.tensor(0))


def _swish(call: Call, alpha: float) -> Line:
    x = call.tensor(0)
    return line("multiply", x, line("sigmoid", scaled(x, call.attribute("alpha", alpha))))


def _where(call: Call) -> Line:
    condition, a, b = call.value(0), call.operand(1), call.operand(2)
    test, maker = condition.maker, call.value(2).maker
    kinds = [(each.domain, each.op_type) for each in (test, maker) if each]
    if kinds == [("", "IsNaN"), ("", "Softmax")] and test.input[0] == maker.output[0]:
        # PyTorch guards attention so. A share is never infinite, so only NaN differs from itself.
        return line("where", line("subtract", b, b), a, b)
    return line("where", read(condition), a, b)


def _cast(call: Call) -> Line:
    call.attributes("saturate", "round_mode")  # They concern 8-bit types.
    if call.node.op_type == "CastLike":
        call.tensor(1)
    else:
        require(call.attribute("to") == TensorProto.FLOAT, "to another type")
    return call.tensor(0)


def _dropout(call: Call) -> Line:
    call.attributes("ratio", "seed")
    require(not call.has(2) or not call.constant(2), "in training")
    return call.tensor(0)


def _reduce(call: Call) -> Line:
    kind, x, axes = call.node.op_type, call.tensor(0), call.integers(1, "axes")
    require(not call.attribute("noop_with_empty_axes") or axes, "over no axes")
    if kind in ("ReduceL2", "ReduceSumSquare"):
        x = line("multiply", x, x)
    function = "mean" if kind == "ReduceMean" else "sum"
    total = line(function, x, axes=axes or None, keepdims=call.only("keepdims", 1, 0))
    return line("sqrt", total) if kind == "ReduceL2" else total


def _softmax(call: Call) -> Line:
    function = "softmax" if call.node.op_type == "Softmax" else "log_softmax"
    x, axis = call.tensor(0), call.attribute("axis", -1 if call.version >= 13 else 1)
    if axis == -1 or axis + 1 == x.rank:
        return line(function, x, axis=-1)
    if call.version >= 13:
        return line(function, x, axis=axis)
    # Older versions take all the axes from this one on as one row.
    rows = line(function, _moves.flattened(call, axis), axis=-1)
    return line("reshape", rows, shape=[size_of(x, a) for a in range(call.rank())], allowzero=1)


def _normed(call: Call, function: str, x: Line, parameters: list[Line], epsilon: float) -> Line:
    """Its scale and shift broadcast. A later pass joins those that have the shape of a row."""
    call.only("stash_type", TensorProto.FLOAT)
    axis = call.attribute("axis", -1)
    axis -= call.rank() if axis >= 0 else 0
    y = line(function, x, axis=axis, epsilon=call.attribute("epsilon", epsilon))
    y.shape = call.value(0).shape
    for step, parameter in zip(("multiply", "add"), parameters, strict=False):
        y = line(step, y, parameter)
    return y


def _norm(call: Call) -> Line:
    function = "layer_norm" if call.node.op_type == "LayerNormalization" else "rms_norm"
    return _normed(call, function, call.tensor(0), call.tensors(1), 1e-5)


def _skip_norm(call: Call) -> list[Line]:
    is_simplified = "Simplified" in call.node.op_type
    bias = 3 if is_simplified else 4
    require(not any(call.node.output[1:3]), "with further outputs")
    total = chained("add", [call.tensor(i) for i in (0, bias, 1) if call.has(i)])
    parameters = [call.tensor(i) for i in range(2, bias) if call.has(i)]
    y = _normed(call, "rms_norm" if is_simplified else "layer_norm", total, parameters, 1e-12)
    return [y, y, y, total]


def _group_norm(call: Call) -> Line:
    x, scale, shift = call.tensors()
    if call.node.op_type == "InstanceNormalization":
        groups = size_of(scale, 0)
    else:
        require(call.version >= 21, "with a scale for each group")
        call.only("stash_type", TensorProto.FLOAT)
        groups = call.attribute("num_groups")
    epsilon = call.attribute("epsilon", 1e-5)
    return line("group_norm", x, scale, shift, num_groups=groups, epsilon=epsilon)


def _batch_norm(call: Call) -> Line:
    call.only("training_mode", 0), call.only("spatial", 1), call.attribute("momentum")
    scale, shift, mean, variance = (call.weight(i).array.astype(float) for i in range(1, 5))
    spread = variance + call.attribute("epsilon", 1e-5)
    require((spread > 0).all(), "with no variance")
    gain, shape = scale / spread**0.5, (-1, *[1] * (call.rank() - 2))
    y = line("multiply", call.tensor(0), weight(gain.reshape(shape)))
    return line("add", y, weight((shift - mean * gain).reshape(shape)))


def _mean(call: Call) -> Line:
    return line("divide", chained("add", call.tensors()), number(len(call.node.input)))


_STANDARD: dict[str, Lowering] = {
    **dict.fromkeys(_UNARY, lambda call: line(call.node.op_type.lower(), call.tensor(0))),
    **dict.fromkeys(_BINARY, _binary),
    "Mean": _mean,
    "Neg": lambda call: scaled(call.tensor(0), -1),
    "Reciprocal": lambda call: _inverse(call.tensor(0)),
    "Pow": _power,
    "Relu": lambda call: line("maximum", call.tensor(0), number(0)),
    "LeakyRelu": lambda c: line("leaky_relu", c.tensor(0), number(c.attribute("alpha", 0.01))),
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "Elu": _elu,
    "Softplus": lambda call: _softplus(call.tensor(0)),
    "Mish": _mish,
    "Gelu": _gelu,
    "Swish": lambda call: _swish(call, 1.0),
    "Where": _where,
    "Identity": lambda call: call.tensor(0),
    "Cast": _cast,
    "CastLike": _cast,
    "Dropout": _dropout,
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare"), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
    "SimplifiedLayerNormalization": _norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    **_layers.LOWERINGS,
    **_moves.LOWERINGS,
}

# What ONNX Runtime's own optimizer writes between the products of a transformer.
_CONTRIBUTED: dict[str, Lowering] = {
    "Gelu": lambda call: line("gelu", call.tensor(0)),
    "BiasGelu": lambda call: line("gelu", chained("add", call.tensors())),
    "FastGelu": lambda call: line("gelu_tanh", chained("add", call.tensors())),
    "QuickGelu": lambda call: _swish(call, 1.702),
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
