"""The operators that move or resample elements, as lines of a program."""

from collections.abc import Callable

from onnx import TensorProto, numpy_helper

from ._call import Call, require
from ._layers import padding_of
from ._program import Line, line
from ._sizes import Size, combined, known_as, product, size_of

_END = 2**63 - 1
_COORDINATES = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
_ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"


def flattened(call: Call, axis: int) -> Line:
    x = call.tensor(0)
    sizes = [size_of(x, each) for each in range(call.rank())]
    return line("reshape", x, shape=[product(sizes[:axis]), product(sizes[axis:])], allowzero=1)


def _reshape(call: Call) -> Line:
    allows_zero = call.only("allowzero", 0, 1) or None
    return line("reshape", call.tensor(0), shape=call.sizes(1), allowzero=allows_zero)


def _squeeze(call: Call) -> Line:
    axes = call.integers(1, "axes")
    require(axes or not call.has(1), "over no axes")
    return line(call.node.op_type.lower(), call.tensor(0), axes=axes or None)


def _slice(call: Call) -> Line:
    x, starts, ends = call.tensor(0), call.sizes(1, "starts"), call.sizes(2, "ends")
    axes = call.integers(3, "axes") or range(len(starts))
    steps = call.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # ONNX Runtime reads these two as "to the end", even when it steps backward.
        if end in (_END, 2**31 - 1):
            end = _END if step > 0 else -_END
        if (start, end, step) != (0, _END, 1):
            x = line("slice", x, axis=axis, start=start, end=end, step=step)
    return x


def _split(call: Call) -> list[Line]:
    x, axis, count = call.tensor(0), call.attribute("axis", 0), len(call.node.output)
    call.only("num_outputs", count)
    if not (lengths := call.sizes(1, "split")):
        lengths = [combined("divide", combined("add", size_of(x, axis), count - 1), count)] * count
    parts: list[Line] = []
    start: Size = 0
    for length in lengths:
        end = combined("add", start, length)
        parts.append(line("slice", x, axis=axis, start=start, end=end))
        start = end
    return parts


def _gather(call: Call) -> Line:
    x, indices, axis = call.tensor(0), call.value(1), call.attribute("axis", 0)
    require(indices.compute and indices.shape in ((), (1,)), "of many or computed indices")
    [index] = call.integers(1)
    part = line("slice", x, axis=axis, start=index, end=index + 1 or _END)
    return part if indices.shape else line("squeeze", part, axes=[axis])


def _pad(call: Call) -> Line:
    x, pads = call.tensor(0), call.sizes(1, "pads")
    if call.has(3):
        rank, axes = call.rank(), call.integers(3)
        places = [axis % rank + side for side in (0, rank) for axis in axes]
        margins = dict(zip(places, pads, strict=True))
        pads = [margins.get(place, 0) for place in range(2 * rank)]
    mode = call.only("mode", "constant", "reflect", "edge")
    value = call.constant(2).item() if call.has(2) else call.attribute("value", 0.0)
    return line("pad", x, pads=pads, mode=mode, value=value if mode == "constant" else None)


def _filled(call: Call) -> Line:
    fill = call.attribute("value")
    require(fill is None or fill.data_type == TensorProto.FLOAT, "of another type")
    value = 0.0 if fill is None else numpy_helper.to_array(fill).item()
    return line("constant", value=value, shape=call.sizes(0))


def _depth_to_space(call: Call) -> Line:
    x, edge = call.tensor(0), call.attribute("blocksize")
    n, c, h, w = (size_of(x, axis) for axis in range(4))
    c = combined("divide", c, edge * edge)
    if call.only("mode", "DCR", "CRD") == "DCR":
        shape, order = [n, edge, edge, c, h, w], [0, 3, 4, 1, 5, 2]
    else:
        shape, order = [n, c, edge, edge, h, w], [0, 1, 4, 2, 5, 3]
    blocks = line("transpose", line("reshape", x, shape=shape, allowzero=1), perm=order)
    return line(
        "reshape", blocks, shape=[n, c, product([h, edge]), product([w, edge])], allowzero=1
    )


def _pool(call: Call) -> Line:
    window, options = call.attribute("kernel_shape"), padding_of(call)
    require(1 <= len(window) <= 3, f"in {len(window)} dimensions")
    options |= call.attributes("strides", "dilations", "ceil_mode")
    if call.node.op_type == "MaxPool":
        call.attribute("storage_order")  # It concerns an output that is declined.
        return line("max_pool", call.tensor(0), kernel_shape=window, **options)
    options |= call.attributes("count_include_pad")
    return line("average_pool", call.tensor(0), kernel_shape=window, **options)


def _global_pool(call: Call) -> Line:
    x, axes = call.tensor(0), list(range(2, call.rank()))
    require(1 <= len(axes) <= 3, f"in {len(axes)} dimensions")
    if call.node.op_type == "GlobalAveragePool":
        return line("mean", x, axes=axes, keepdims=1)
    return line("max_pool", x, kernel_shape=[size_of(x, axis) for axis in axes])


def _resize(call: Call) -> Line:
    x, mode = call.tensor(0), call.only("mode", "nearest", "linear")
    if call.version < 11:
        scales = call.constant(1).tolist() if call.has(1) else call.attribute("scales")
        require(min(scales) >= 1, "that shrinks, before opset 11")
        sizes, coordinates, rounding = None, "asymmetric", "floor"
    else:
        call.attributes("cubic_coeff_a", "extrapolation_value")  # Of modes that are declined.
        call.only("antialias", 0), call.only("exclude_outside", 0)
        call.only("keep_aspect_ratio_policy", "stretch")
        coordinates = call.only("coordinate_transformation_mode", *_COORDINATES)
        rounding = call.only("nearest_mode", *_ROUNDINGS)
        sizes = call.sizes(3) or None
        scales = None if sizes else call.constant(2).tolist()
    require(3 <= len(sizes or scales) <= 5, f"of {len(sizes or scales)} axes")
    if sizes:
        keeps = x.shape and tuple(map(known_as, sizes[:2])) == x.shape[:2]
    else:
        keeps = scales[:2] == [1, 1]
    require(keeps, "that may change the batch or the channels")
    options = {"coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        options["nearest_mode"] = rounding
    return line("resize", x, sizes=sizes, scales=scales, mode=mode, **options)


LOWERINGS: dict[str, Callable[[Call], Line | list[Line]]] = {
    "Reshape": _reshape,
    "Flatten": lambda call: flattened(call, call.attribute("axis", 1)),
    "Squeeze": _squeeze,
    "Unsqueeze": _squeeze,
    "Expand": lambda call: line("expand", call.tensor(0), shape=call.sizes(1)),
    "Transpose": lambda call: line("transpose", call.tensor(0), perm=call.attribute("perm")),
    "Concat": lambda call: line("concat", *call.tensors(), axis=call.attribute("axis")),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Pad": _pad,
    "ConstantOfShape": _filled,
    "DepthToSpace": _depth_to_space,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "Resize": _resize,
    "Upsample": _resize,
}
