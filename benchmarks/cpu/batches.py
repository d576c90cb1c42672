"""Batches of square products against NumPy, torch.bmm, LIBXSMM and the roofline.

python benchmarks/cpu/batches.py [--megabytes 192] [--dtype float32] [--every] [SIZE…]

It needs a C compiler and Debian's libxsmm-dev.
"""

import argparse
import ctypes
from ctypes import c_long, c_size_t, c_void_p
from functools import partial

import numpy as np
import picks

# isort: split
import timing
import torch
from turns import Turns

import kernelpick as kp

SIZES = (2, 3, 4, 5, 7, 8, 11, 13, 16, 17, 23, 24, 31, 32, 48, 64, 100, 128, 192, 256)
THREADS = picks.HOST.threads
_STEPS = 400_000

roofs = picks.compile_c("roofline.c")
roofs.multiply_add.restype = ctypes.c_double
xsmm = picks.compile_c("xsmm.c", "-lxsmm", "-lxsmmnoblas", "-lm", "-ldl")
xsmm.target.restype = ctypes.c_char_p


def compare(size: int, dtype: str, megabytes: float, every: bool) -> tuple[float, float, float]:
    """Everyone writes to the same output, and the bandwidth is that of these very arrays."""
    itemsize = np.dtype(dtype).itemsize
    batch = max(THREADS, int(megabytes * 1e6 / (3 * size * size * itemsize)))
    problem = kp.Matmul(size, size, size, batch, dtype=dtype)
    a, b, c = (picks.random((batch, size, size), dtype) for _ in range(3))
    pointers = [c_void_p(array.ctypes.data) for array in (a, b, c)]
    left, right, out = map(torch.from_numpy, (a, b, c))
    pick = picks.own_pick(problem)
    names = {pick, *(picks.own_kernels(problem) if every else ())}
    calls = {name: partial(kp.plan(problem, kernel=name), a, b, c) for name in names}
    calls["NumPy"] = partial(np.matmul, a, b, out=c)
    calls["torch"] = partial(torch.bmm, left, right, out=out)
    generated = partial(getattr(xsmm, f"batch_{dtype}"), *pointers, c_long(batch), size)
    calls |= {f"LIBXSMM/{fetch}": partial(generated, fetch, THREADS) for fetch in (0, 1)}
    expected = a[-50:] @ b[-50:]
    for name, call in calls.items():
        c[-50:] = 0
        call()
        picks.expect_same(name, c[-50:], expected)
    sink = (ctypes.c_float * 3)(0.5, 0.25, 0)
    calls["peak"] = partial(roofs.multiply_add, c_long(_STEPS), THREADS, sink)
    calls["stream"] = partial(roofs.stream, *pointers, c_size_t(c.nbytes), THREADS)
    times = Turns.of_calls(calls)
    flops_per_ms = calls["peak"]() * 4 / itemsize / times.ms("peak")
    # Each contender moves the same bytes, so one that beats the plain stream sets the bandwidth.
    streamed = min(times.ms(name) for name in calls if name != "peak")
    roof = max(streamed, problem.flops / flops_per_ms)
    theirs = ["NumPy", "torch", times.fastest(("LIBXSMM/0", "LIBXSMM/1"))]
    rivals = times.fastest(theirs[:2]), theirs[2]
    ratios = times.gain(pick, rivals[0]), times.gain(pick, rivals[1]), roof / times.ms(pick)
    row = [size, batch, picks.short(pick), *map(times.ms, (pick, *theirs)), roof, *ratios]
    timing.print_row(row + [picks.ranking(times.ms, names)] * every)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES)
    parser.add_argument("--megabytes", type=float, default=192, help="of the three arrays")
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    parser.add_argument("--every", action="store_true", help="also rank our other kernels")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    print(f"{picks.HOST.name}; {picks.blas()}; LIBXSMM runs {xsmm.target().decode()}")
    timing.print_header(
        *("size", "batch", "pick", "ours, ms", "NumPy", "torch.bmm", "LIBXSMM", "roofline"),
        *("over both", "over LIBXSMM", "of roofline"),
    )
    rows = {n: compare(n, options.dtype, options.megabytes, options.every) for n in options.sizes}
    met = [timing.report_target("of the roofline", (row[2] for row in rows.values()), 0.85)]
    if small := [row for size, row in rows.items() if size <= 32]:
        met += [
            timing.report_target("to 32, over NumPy and torch", (row[0] for row in small), 2),
            timing.report_target("to 32, over LIBXSMM", (row[1] for row in small), 1),
        ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
