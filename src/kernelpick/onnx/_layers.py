"""Convolutions, products and attention as lines of a program."""

import math
from collections.abc import Callable

from onnx import TensorProto

from ._call import Call, require
from ._program import Line, line, number, read, scaled
from ._sizes import combined, size_of

LAYERS = "conv", "conv_transpose", "matmul", "attention"


def holds_weights(layer: Line) -> bool:
    """Whether it is a layer whose weights are prepared once."""
    if layer.op not in LAYERS or not layer.operands[1].is_weight:
        return False
    return layer.op != "attention" and (layer.op != "matmul" or layer.operands[1].rank == 2)


def padding_of(call: Call) -> dict[str, object]:
    mode = call.only("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = call.attribute("pads") or None
    require(min(pads or [0]) >= 0, "with negative padding")
    require(mode == "NOTSET" or not any(pads or ()), "with both pads and auto_pad")
    if not mode.startswith("SAME"):
        return {"pads": pads}
    # ONNX Runtime refuses some of these, and pads the others as if they were not dilated.
    require(max(call.unread.get("dilations") or [1]) == 1, "with dilations and auto_pad")
    return {"auto_pad": mode}


def _convolution(call: Call) -> Line:
    is_transposed = call.node.op_type == "ConvTranspose"
    operands = [call.tensor(0), *(call.weight(index) for index in (1, 2) if call.has(index))]
    taps = list(operands[1].shape or ())[2:]
    require(1 <= len(taps) <= (2 if is_transposed else 3), f"in {len(taps)} dimensions")
    call.only("kernel_shape", taps)
    options = padding_of(call) | call.attributes("strides", "dilations", "group")
    if not is_transposed:
        return line("conv", *operands, **options)
    require("auto_pad" not in options, "with auto_pad")
    return line("conv_transpose", *operands, **options, **call.attributes("output_padding"))


def _gemm(call: Call) -> Line:
    flips = {f"transpose_{x.lower()}": call.only(f"trans{x}", 0, 1) or None for x in "AB"}
    product = line("matmul", call.tensor(0), call.tensor(1), **flips)
    product.shape = call.facts[call.node.output[0]].shape
    y, beta = scaled(product, call.attribute("alpha", 1.0)), call.attribute("beta", 1.0)
    return line("add", y, scaled(call.tensor(2), beta)) if call.has(2) and beta else y


def _attention(call: Call) -> Line:
    require(not any(map(call.has, (4, 5, 6))), "with a cache")
    call.only("softcap", 0), call.only("softmax_precision", TensorProto.FLOAT)
    call.attribute("qk_matmul_output_mode")  # It concerns an output that is declined.
    heads = [call.attribute(f"{name}_num_heads") for name in ("q", "kv")]
    operands = [call.tensor(index) for index in range(3)]
    if is_flat := call.rank() == 3:
        require(all(heads), "without its numbers of heads")
        for index, x in enumerate(operands):
            count = heads[index > 0]
            width = combined("divide", size_of(x, 2), count)
            split = line("reshape", x, shape=[0, 0, count, width])
            operands[index] = line("transpose", split, perm=[0, 2, 1, 3])
    if call.has(3):
        mask, keys = call.value(3), call.value(1).shape
        # From opset 24 on, a mask that is shorter than the keys is padded.
        fits = call.version < 24 or (mask.shape and keys and mask.shape[-1] == keys[-2])
        require(fits, "with a mask that may be shorter than the keys")
        if mask.dtype == TensorProto.BOOL:
            operands.append(line("where", read(mask), number(0), number(-math.inf)))
        else:
            operands.append(call.tensor(3))
    causal = call.only("is_causal", 0, 1) or None
    y = line("attention", *operands, scale=call.attribute("scale"), causal=causal)
    if not is_flat:
        return y
    width = combined("multiply", heads[0], size_of(y, 3))
    return line("reshape", line("transpose", y, perm=[0, 2, 1, 3]), shape=[0, 0, width])


LOWERINGS: dict[str, Callable[[Call], Line]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MatMul": lambda call: line("matmul", call.tensor(0), call.tensor(1)),
    "Gemm": _gemm,
    "Attention": _attention,
}
