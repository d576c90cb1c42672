"""MIOpenDriver command lines, as MIOPEN_ENABLE_LOGGING_CMD=1 prints them."""

import functools
import re

from .operations import BACKWARD, convolution, transposed_convolution
from .workload import Entry

_COMMAND = re.compile(r"MIOpenDriver(?:\.exe)?\s+(conv|gemm|rnn|CBAInfer)(\w*)(.*)")
_FLAG = re.compile(r"(?<!\S)(--\w+|-[^\s\d-])(?:[\s=]+(-?\w+)(?![\w.]))?")
_COMMENT = re.compile(r"(?<!-)#")
_SHORT = {
    "-n": "batchsize",
    "-c": "in_channels",
    "-H": "in_h",
    "-W": "in_w",
    "-k": "out_channels",
    "-y": "fil_h",
    "-x": "fil_w",
    "-p": "pad_h",
    "-q": "pad_w",
    "-u": "conv_stride_h",
    "-v": "conv_stride_w",
    "-l": "dilation_h",
    "-j": "dilation_w",
    "-Y": "trans_output_pad_h",
    "-X": "trans_output_pad_w",
    "-g": "group_count",
    "-F": "forw",
    "-m": "mode",
    "-z": "pad_mode",
    "-I": "in_layout",
    "-O": "out_layout",
    "-_": "spatial_dim",
    "-!": "in_d",
    "-@": "fil_d",
    "-$": "pad_d",
    "-#": "conv_stride_d",
    "-^": "dilation_d",
}
_FORWARD, _ALL_DIRECTIONS = 1, 7


def read_driver_line(line: str) -> list[tuple[Entry, int]]:
    if not (found := _COMMAND.search(line)):
        return []
    if "LogCmdFind" in line[: found.start()]:  # The call that follows it has a line of its own.
        return [("MIOpen's search for an algorithm", 1)]
    if found[1] != "conv":
        return [(f"MIOpenDriver {found[1]}", 1)]
    return _passes(found[2] or "float32", _COMMENT.split(found[3])[0])


@functools.lru_cache(4096)
def _passes(dtype: str, arguments: str) -> list[tuple[Entry, int]]:
    flags = {_SHORT.get(flag, flag[2:]): value for flag, value in _FLAG.findall(arguments)}
    directions = _number(flags, "forw", 0) or _ALL_DIRECTIONS
    passes: list[tuple[Entry, int]] = [(BACKWARD, (directions & ~_FORWARD).bit_count())]
    if directions & _FORWARD:
        passes.append((_forward(flags, dtype), 1))
    return passes


def _number(flags: dict[str, str], name: str, default: int | None = None) -> int:
    """The driver has defaults for the sizes too, but a line that lacks one was likelier cut."""
    if name not in flags and default is not None:
        return default
    if not flags.get(name, "").isdecimal():
        raise ValueError(f"MIOpenDriver needs a whole number for --{name}")
    return int(flags[name])


def _forward(flags: dict[str, str], dtype: str) -> Entry:
    def by_axis(prefix: str, default: int | None = None) -> list[int]:
        return [_number(flags, f"{prefix}_{axis}", default) for axis in "dhw"[-axes:]]

    if (axes := _number(flags, "spatial_dim", 2)) not in (2, 3):
        raise ValueError("MIOpenDriver needs 2 or 3 for --spatial_dim")
    transposed = flags.get("mode") == "trans"
    image, taps, padding = by_axis("in"), by_axis("fil"), by_axis("pad", 0)
    stride, dilation = by_axis("conv_stride", 1), by_axis("dilation", 1)
    # The driver heeds a padding mode only without dilation, and its `same` is even, rounded down.
    undilated = [1] * axes in (dilation, taps)
    if flags.get("pad_mode") in ("same", "valid") and undilated and all(stride) and not transposed:
        padding = [
            max(0, r - (size % step or step)) // 2 if flags["pad_mode"] == "same" else 0
            for size, r, step in zip(image, taps, stride, strict=True)
        ]
    channels, groups = _number(flags, "in_channels"), max(1, _number(flags, "group_count", 1))
    images = (_number(flags, "batchsize", 100), channels, *image)
    filters, sides = _number(flags, "out_channels"), [(side, side) for side in padding]
    is_last = flags.get("in_layout", flags.get("out_layout")) in ("NHWC", "NDHWC")
    rest = dilation, groups, dtype, "nhwc" if is_last else "nchw"
    if transposed:
        weight, extra = (channels, max(1, filters // groups), *taps), by_axis("trans_output_pad", 0)
        return transposed_convolution(images, weight, stride, sides, extra, *rest)
    return convolution(images, (filters, max(1, channels // groups), *taps), stride, sides, *rest)
