"""oneDNN's problem descriptors, in its verbose logs and in benchdnn's input files."""

import functools
import itertools
import math
import re
from typing import NamedTuple

from .operations import (
    BACKWARD,
    RECURRENT,
    convolution,
    cropping,
    dtype_name,
    product,
    transposed_convolution,
)
from .workload import Entry

_SIZE = r"(g|mb|[io]c|[ioksdp][dhw])(-?\d+)"
_LAYER = re.compile(rf"(?:{_SIZE}_*)+")
_MATRICES = re.compile(r"\d+(?:x\d+)+(?::\d+(?:x\d+)+){1,2}|(?:m?b\d+)?m\d+n\d+k\d+")

_EXEC = re.compile(
    r"(?:onednn|dnnl|mkldnn)_verbose,(?:v\d+,)?(?:[\d.]+,)?(?:primitive,)?exec,(?:[cg]pu[:\d]*,)?"
    r"((?:de)?convolution|inner_product|matmul|gemm_api|rnn),(.*)"
)
_MEMORY = re.compile(r"\b(src|wei)[_:](\w+):\w*:\w*:(\w*)")
# MKL-DNN 0.x prints no types. The implementation's name or the weights' blocks tell them.
_UNTYPED_MEMORY = re.compile(r"\bfsrc:(\w+) fwei:(\w+)")
_TYPE_SIGNS = {"bf16": "bf16", "s8": r"int8|[su]8[su]8|4i16o4i|2i8o4i", "s16": r"s16|8i16o2i"}
_CHANNELS_LAST = ("acdeb", "acdb", "acb", "axb", "ndhwc", "nhwc", "nwc")

_PREFIX = re.compile(r"^.*?(?:__REPRO:|benchdnn(?:\.exe)?(?=\s+--))")
_WORD = re.compile(r'(?:[^\s"]|"[^"]*")+')
_NAMED = re.compile(rf"({_MATRICES.pattern}|{_LAYER.pattern})_*(?:n(?P<name>.+))?")
_REPEATS = re.compile(r'\*(\d+)"?$')
_DRIVERS = {
    "conv": "convolution",
    "deconv": "deconvolution",
    "ip": "inner_product",
    "matmul": "matmul",
}
_OPTIONS = ("dir", "dt", "cfg", "mb", "stag", "wtag")
_MAX_COMBINATIONS = 1000


class _Formats(NamedTuple):
    """The type, and the tags that give the memory order of the source and the weights."""

    dtype: str
    source: str
    weights: str


def read_verbose(line: str) -> list[tuple[Entry, int]]:
    if "_verbose" not in line:
        return []
    # A spreadsheet quotes cells, and may separate them otherwise.
    if not (found := _EXEC.search(re.sub(r"[;\t]", ",", line.replace('"', "")))):
        return []
    fields, _, _time = found[2].rstrip(", \n").rpartition(",")
    return [(_executed(found[1], fields), 1)]


@functools.lru_cache(4096)
def _executed(primitive: str, fields: str) -> Entry:
    if primitive == "rnn":
        return RECURRENT
    if ",backward" in fields:
        return BACKWARD
    memory = {role: (dtype, tag) for role, dtype, tag in _MEMORY.findall(fields)}
    if untyped := _UNTYPED_MEMORY.search(fields):
        dtype = next((name for name, sign in _TYPE_SIGNS.items() if re.search(sign, fields)), "f32")
        memory = {"src": (dtype, untyped[1]), "wei": (dtype, untyped[2])}
    descriptors = (cell for cell in map(str.strip, fields.split(",")[::-1]) if _is_descriptor(cell))
    if not (descriptor := next(descriptors, None)) or len(memory) < 2:
        raise ValueError("the oneDNN line lacks its types, its sizes or its time")
    (source_type, source), (weight_type, weights) = memory["src"], memory["wei"]
    return _entry(primitive, descriptor, _Formats(_type(source_type, weight_type), source, weights))


def _is_descriptor(text: str) -> bool:
    return bool(_LAYER.fullmatch(text) or _MATRICES.fullmatch(text))


def _type(source: str, weights: str) -> str:
    source, weights = dtype_name(source), dtype_name(weights)
    return source if source == weights else f"{source} by {weights}"


class BenchdnnReader:
    """Reads the lines of one file in order, since an option holds until it is reset."""

    def __init__(self) -> None:
        self._driver = ""
        self._options: dict[str, str] = {}

    def __call__(self, line: str) -> list[tuple[Entry, int]]:
        if "benchdnn" in line or "__REPRO:" in line:
            line = _PREFIX.sub("", line)
        line = line.lstrip()
        if not line.startswith("--") and not _NAMED.match(line):
            return []
        entries: list[tuple[Entry, int]] = []
        for word in _WORD.findall(line.partition("#")[0]):
            if word.startswith("--"):
                entries += self._option(*word[2:].partition("=")[::2])
            elif found := _NAMED.fullmatch(word):
                repeats = _REPEATS.search(found["name"] or "")
                count = int(repeats[1]) if repeats else 1
                entries += [(entry, count) for entry in self._combinations(found[1])]
            elif "ic" in word and _LAYER.match(word):
                raise ValueError(f"{word:.80} is not a benchdnn descriptor")
        return entries

    def _option(self, name: str, value: str) -> list[tuple[Entry, int]]:
        if name == "batch":
            return [("benchdnn --batch: name that file as well", 1)]
        if name == "reset":
            self._options.clear()
        elif name in _DRIVERS:
            self._driver = _DRIVERS[name]
        elif name in _OPTIONS:
            self._options[name] = value
        return []

    def _combinations(self, descriptor: str) -> list[Entry]:
        """An option may list several values, and benchdnn runs every combination."""
        values = [self._options.get(name, "").split(",") for name in _OPTIONS]
        if math.prod(map(len, values)) > _MAX_COMBINATIONS:
            raise ValueError(f"the options have more than {_MAX_COMBINATIONS} combinations")
        if _MATRICES.fullmatch(descriptor):
            primitive = "matmul"
        elif "oc" not in descriptor:  # Pooling or normalisation.
            return []
        else:
            filtered = re.search("[ko][dhw]", descriptor)
            primitive = self._driver or ("convolution" if filtered else "inner_product")
        entries: list[Entry] = []
        for direction, types, config, batch, source, weights in itertools.product(*values):
            names = re.findall(r"[a-z]+\d+(?:_e\dm\d)?", types or config) or ["f32"]
            formats = _Formats(_type(names[0], names[:2][-1]), source, weights)
            sized = (
                f"{descriptor}mb{batch}" if int(batch or 0) and "oc" in descriptor else descriptor
            )
            backward = direction.upper().startswith("BWD")
            entries.append(BACKWARD if backward else _entry(primitive, sized, formats))
        return entries


def _entry(primitive: str, descriptor: str, formats: _Formats) -> Entry:
    if _MATRICES.fullmatch(descriptor):
        return _matmul(descriptor, formats)
    sizes = {name: int(value) for name, value in re.findall(_SIZE, descriptor)}
    if sizes.get("ic", 0) < 1 or sizes.get("oc", 0) < 1 or sizes.get("g", 1) < 1:
        raise ValueError(f"{descriptor:.80} needs ic and oc, and they and g must be positive")
    if primitive == "inner_product":
        return _inner_product(sizes, formats)
    if primitive == "deconvolution":
        return _deconvolution(sizes, formats)
    return _convolution(sizes, formats)


def _matmul(descriptor: str, formats: _Formats) -> Entry:
    if ":" in descriptor:
        a, b, *_ = ([int(size) for size in shape.split("x")] for shape in descriptor.split(":"))
    else:
        *batch, m, n, k = map(int, re.findall(r"\d+", descriptor))
        a, b = [*batch, m, k], [*batch, k, n]
    packed = formats.weights != formats.weights.lower()  # Capitals are blocked axes.
    transposed = (
        tag.isalpha() and tag.endswith(chr(ord("a") + len(shape) - 2))
        for tag, shape in ((formats.source, a), (formats.weights, b))
    )
    return product(a, b, formats.dtype, next(transposed), next(transposed), packed)


def _inner_product(sizes: dict[str, int], formats: _Formats) -> Entry:
    depth = sizes.get("id", 1)
    height = sizes.get("ih", depth)
    k = sizes["ic"] * depth * height * sizes.get("iw", height)
    a, b = (sizes.get("mb", 2), k), (k, sizes["oc"])
    return product(a, b, formats.dtype, trans_b=True, constant_b=True)


class _Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]


def _axis_names(sizes: dict[str, int]) -> str:
    given = "".join(axis for axis in "dhw" if any(f"{field}{axis}" in sizes for field in "iok"))
    # A depth alone means a cube, a height alone a square, and a width alone one dimension.
    return {"d": "ddd", "dh": "dhw", "dw": "dhw", "h": "hh", "": "hh"}.get(given, given)


def _deconvolution(sizes: dict[str, int], formats: _Formats) -> Entry:
    axes = [_axis(sizes, axis, transposed=True) for axis in _axis_names(sizes)]
    crops, groups = [cropping(*axis.padding, axis.stride) for axis in axes], sizes.get("g", 1)
    return transposed_convolution(
        (sizes.get("mb", 2), sizes["ic"], *(axis.size for axis in axes)),
        (sizes["ic"], max(1, sizes["oc"] // groups), *(axis.taps for axis in axes)),
        [axis.stride for axis in axes],
        [sides for sides, _ in crops],
        [extra for _, extra in crops],
        [axis.dilation for axis in axes],
        groups,
        formats.dtype,
        "nhwc" if formats.source in _CHANNELS_LAST else "nchw",
    )


def _convolution(sizes: dict[str, int], formats: _Formats) -> Entry:
    axes = [_axis(sizes, axis) for axis in _axis_names(sizes)]
    if any(min(axis.padding) < 0 for axis in axes):
        return "convolution with negative padding"
    groups = sizes.get("g", 1)
    return convolution(
        (sizes.get("mb", 2), sizes["ic"], *(axis.size for axis in axes)),
        (sizes["oc"], max(1, sizes["ic"] // groups), *(axis.taps for axis in axes)),
        [axis.stride for axis in axes],
        [axis.padding for axis in axes],
        [axis.dilation for axis in axes],
        groups,
        formats.dtype,
        "nhwc" if formats.source in _CHANNELS_LAST else "nchw",
    )


def _axis(sizes: dict[str, int], axis: str, transposed: bool = False) -> _Axis:
    size, outputs, taps, before = (sizes.get(field + axis) for field in "iokp")
    stride, dilation = sizes.get(f"s{axis}", 1), sizes.get(f"d{axis}", 0) + 1
    if not size or not taps or stride < 1:
        raise ValueError(f"a convolution needs positive i{axis}, k{axis} and s{axis}")
    if not outputs:
        return _Axis(size, taps, stride, dilation, (before or 0, before or 0))
    fewer, more = (size, outputs) if transposed else (outputs, size)
    total = (fewer - 1) * stride + (taps - 1) * dilation + 1 - more
    if before is None:
        before = math.trunc(total / 2)
    if transposed:
        return _Axis(size, taps, stride, dilation, (before, total - before))
    # Any padding short of one more stride gives the same outputs. Even padding is what the
    # program will have asked for, if it is among them.
    fitting = range(total - before, total - before + stride)
    after = next((side for side in (before, 0) if side in fitting), fitting[0])
    return _Axis(size, taps, stride, dilation, (before, after))
