"""Seeded, damaged inputs for the native readers, under AddressSanitizer and UBSan.

For a longer search, set FUZZ_SEED, and FUZZ_SCALE to a multiple of the number of inputs.
"""

import copy
import ctypes
import json
import math
import os
import random
import re
import struct
import subprocess
from pathlib import Path

import msgspec
import pytest
from c_interface import abi, calls
from native_sources import ROOT

from kernelpick.kernels.operations import OPERATIONS

SOURCES = (
    "kernels/native/*.cpp",
    "kernels/operations/*/problem.cpp",
    "kernels/cpu/native/cpu_kernel.cpp",
    "kernels/cpu/native/memory.cpp",
    "kernels/cpu/native/graph/graph.cpp",
    "kernels/cpu/native/graph/view.cpp",
    *(f"selector/native/{name}.cpp" for name in ("bundle*", "forest", "msgpack", "ranker")),
    *(f"src/c/{name}.cpp" for name in ("boundary", "operand", "problems")),
    *(f"src/onnxruntime/{name}.cpp" for name in ("builder", "lower*", "program")),
)
SMALL = (-2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 255, 256)
# None is near 2**24: an image of that width is valid, and its table of taps takes seconds to fill.
LARGE = (2**15, 2**16, 2**30, 2**31 - 1, 2**31, 2**32, 2**47, 2**62, 2**63 - 1, -(2**63))
REALS = (0.0, -1.5, 1e-320, 3e38, 1e308, math.inf, -math.inf, math.nan)


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    """The sources go into one unit, so that their headers are compiled once."""
    folder = tmp_path_factory.mktemp("readers")
    names = " ".join(f"X({op})" for op in abi.OPERATIONS)
    (folder / "operation_list.h").write_text(f"#define KP_OPERATIONS(X) {names}\n")
    files = [file for pattern in SOURCES for file in sorted(ROOT.glob(pattern))]
    files.append(Path(__file__).with_name("readers.cpp"))
    (folder / "all.cpp").write_text("".join(f'#include "{file}"\n' for file in files))
    flags = ["-std=c++17", "-w", '-DKP_VERSION="0"', "-D_GLIBCXX_ASSERTIONS", f"-I{ROOT}", "-I."]
    flags += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    # The same checks as calls, not inline, compile in about half the time.
    flags += ["--param", "asan-instrumentation-with-call-threshold=0"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "all.cpp"], cwd=folder, check=True)
    return folder / "a.out"


def answers(readers, name, records):
    stream = b"".join(struct.pack("I", len(record)) + record for record in records)
    done = subprocess.run([readers, name], input=stream, capture_output=True, check=False)
    if done.returncode:
        last = records[min(len(done.stdout), len(records) - 1)]
        pytest.fail(f"{done.stderr.decode(errors='replace')[:3000]}\nafter {last!r}")
    return done.stdout


def number(rng):
    return rng.choice(rng.choice((SMALL, SMALL, LARGE)))


def damaged_bytes(rng, data):
    start = rng.randrange(len(data) + 1)
    end = rng.choice((start, start + 1, start + 1, start + 4, len(data)))
    length = rng.choice((end - start, end - start, 0, 2))
    return data[:start] + rng.randbytes(min(length, 8)) + data[end:]


def problems(rng):
    cases = [(op, list(OPERATIONS[op].cases.values())) for op in abi.OPERATIONS]
    while True:
        op, listed = rng.choice(cases)
        fields = calls.fields_of(rng.choice(listed))
        words = (ctypes.c_int64 * (ctypes.sizeof(fields) // 8)).from_buffer(fields)
        shared = number(rng)  # Many sizes are valid only if another is the same.
        for place in rng.sample(range(1, len(words)), rng.randint(1, 4)):
            words[place] = rng.choice((shared, shared, number(rng)))
        fields.dtype = rng.choice((0, 0, 1, 2, 3, number(rng)))
        strides = (number(rng) for _ in range(5))
        yield struct.pack("5qB", *strides, abi.OPERATIONS.index(op)) + bytes(fields)


def places(value):
    """Each (container, key) in a tree of lists and dicts."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def bundles(rng):
    file = (ROOT / "tests/selector/samples/format-1.bundle").read_bytes()
    contents = file[24:]
    sample = msgspec.msgpack.decode(contents)
    while True:
        yield damaged_bytes(rng, rng.choice((file, contents, contents, contents)))
        tree = copy.deepcopy(sample)
        found = list(places(tree[rng.choice(("devices", "models"))]))
        arrays = [(parent, key) for parent, key in found if isinstance(parent[key], bytes)]
        for parent, key in (rng.choice(rng.choice((found, arrays)) or found) for _ in range(2)):
            old, (elsewhere, other) = parent[key], rng.choice(found)
            if isinstance(old, bytes):
                shorts = [rng.choice((-1, -1, -1, 0, 3, 300, -2)) for _ in range(rng.randrange(8))]
                alike = damaged_bytes(rng, old), old * 2, struct.pack(f"{len(shorts)}h", *shorts)
            elif isinstance(old, list):
                alike = [], old[:-1], old * rng.choice((2, 300) if len(str(old)) < 50 else (2,))
            else:
                alike = number(rng), number(rng), rng.choice(REALS)
            parent[key] = copy.deepcopy(rng.choice((*alike, *alike, None, elsewhere[other], old)))
        yield msgspec.msgpack.encode(tree)


def programs(rng):
    folder = ROOT / "tests/onnx_operator"
    stored = json.loads((folder / "program-1.json").read_text())["inputs"]
    sample = [line.split() for line in (folder / "program-1.txt").read_text().splitlines()]
    # The manual spells each operation, and each word that an option takes.
    words = re.findall(r"`(\w+)[ `]", (ROOT / "docs/onnx-operator.md").read_text())
    options = [token for line in sample for token in line if "=" in token]
    types = ("float32", "int32", "int64", "bool")
    while True:
        inputs = [[types.index(each["dtype"]), *each["shape"]] for each in stored]
        # Most damage stops at its own line, so it goes near the end of some of the lines.
        lines = copy.deepcopy(sample[: rng.randint(len(inputs) + 1, len(sample) - 2)])
        for _ in range(rng.randint(1, 3)):
            line = rng.choice(lines[len(inputs) :][-rng.choice((1, 1, 4)) :])
            place, kind = rng.randrange(len(line)), rng.randrange(8)
            if kind == 0:
                line[place] = re.sub(r"[a-z_]\w*$", rng.choice(words), line[place])
            elif kind == 1:
                line.append(rng.choice((*options, f"%{rng.randrange(len(lines))}")))
            elif kind == 2 and place:
                del line[place]
            elif kind == 3:
                shape = rng.choice([each for each in inputs if each[0] == 0 and each[1:]])
                shape[rng.randrange(1, len(shape))] = max(number(rng), 0)
            else:
                parts = re.split(r"(-?\d[\d.]*)", " ".join(line))
                if len(parts) > 1:
                    new = rng.choice((number(rng),) * 6 + (rng.choice(REALS), "1,1", "%10"))
                    parts[rng.randrange(1, len(parts), 2)] = str(new)
                    line[:] = "".join(parts).split()
        lines.append(["output", f"%{len(lines) - 1}"])
        head, text = (
            "\n".join(" ".join(map(str, row)) for row in part) for part in (inputs, lines)
        )
        body = text.encode()
        yield f"{head}\n\n".encode() + (damaged_bytes(rng, body) if rng.random() < 0.1 else body)


@pytest.mark.parametrize(
    ("name", "inputs", "count"),
    [("problem", problems, 4000), ("bundle", bundles, 1000), ("program", programs, 1500)],
)
def test_a_reader_takes_or_refuses(readers, name, inputs, count):
    made = inputs(random.Random(os.environ.get("FUZZ_SEED", "0")))
    records = [next(made) for _ in range(count * int(os.environ.get("FUZZ_SCALE", "1")))]
    taken = answers(readers, name, records).count(b"1")
    assert 0.05 < taken / len(records) < 0.95


def test_the_sanitizers_are_watching(readers):
    with pytest.raises(pytest.fail.Exception, match="heap-buffer-overflow"):
        answers(readers, "past the end", [b"four"])
