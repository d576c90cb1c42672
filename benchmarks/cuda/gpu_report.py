"""The tables of the GPU check, and how they stand to the targets for an H100."""

from collections import defaultdict

from gpu_race import KERNELS, Results
from gpu_suite import IM2WIN, SMALL, SQUARE, STRASSEN, Job
from timing import print_header, print_row, report_target

from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.operations import Conv2d
from kernelpick.selector.store.records import times_of

_TARGETS = {
    "roofline": ("small batches, share of the memory roofline", 0.85),
    SMALL: ("small batches, times cuBLAS", 1.5),
    SQUARE: ("float32 from N = 4096, times strict cuBLAS", 1.5),
    STRASSEN: ("Strassen, times cuBLAS", 1.1),
    "3x3": ("strict float32 3x3 layers, times cuDNN", 1.25),
    IM2WIN: ("im2win, times im2col + cuBLAS", 2.0),
    "memory": ("im2col's peak memory over im2win's (1.3 is 23% less)", 1.3),
}
_LEAST_PICK = 0.97

Ratios = dict[str, list[float]]


def _product_row(job: Job, results: Results, ratios: Ratios) -> list[object] | None:
    ours, vendor = results.fastest(job), results.fastest(job, "vendor")
    if not (ours and vendor):
        return None
    (ms, name, p), speedup = ours, vendor[0] / ours[0]
    roofline = p.nbytes / (ms / 1000) / results.timings.device.limits["bytes_per_second"]
    if job.section == SMALL:
        ratios["roofline"].append(roofline)
    if job.section != SQUARE or (p.dtype == "float32" and p.m >= 4096):
        ratios[job.section].append(speedup)
    return [f"{p.batch} x {p.m}", p.dtype, name, ms, vendor[0], speedup, roofline]


def _pick_ms(job: Job, results: Results) -> float:
    """Of the kernel that the estimates rank first, in the better layout. It is what the selector
    picks on a GPU for which it has neither timings nor a model."""
    device, picked = results.timings.device, []
    for problem in job.problems:
        times = times_of(results.timings.rows[problem])
        allowed = [name for name in times if not DEFAULT.exclusion(KERNELS[name], problem, device)]
        ranked = sorted(allowed, key=lambda name: KERNELS[name].estimate_ms(problem, device))
        picked += [times[name] for name in ranked[:1]]
    return min(picked)


def _layer_row(job: Job, results: Results, ratios: Ratios) -> list[object] | None:
    ours, vendor = results.fastest(job), results.fastest(job, "vendor")
    if not (ours and vendor):
        return None

    def mib(found: tuple[float, str, Conv2d]) -> int:
        return round(results.peaks[found[2], found[1]] / 2**20)

    (ms, name, p), speedup = ours, vendor[0] / ours[0]
    (n, c, size, _), (k, _, taps, _) = p.input, p.weight
    ratios[f"pick {p.dtype}"].append(vendor[0] / _pick_ms(job, results))
    if p.dtype == "float32" and (taps, *p.stride) == (3, 1, 1):
        ratios["3x3"].append(speedup)
    layer = f"{c}x{size}x{size} to {k}, {taps}x{taps}/{p.stride[0]}"
    row = [layer, n, p.dtype, f"{name} {p.layout}", ms, mib(ours), vendor[0], mib(vendor), speedup]
    im2win, im2col = results.fastest(job, "im2win"), results.fastest(job, "im2col")
    if job.section == IM2WIN and im2win and im2col:
        row += [im2win[0], mib(im2win), im2col[0], mib(im2col)]
        if (n, p.dtype) == (128, "float32"):  # As in the paper.
            ratios[IM2WIN].append(im2col[0] / im2win[0])
            peaks = [results.peaks[problem, kernel] for _, kernel, problem in (im2col, im2win)]
            ratios["memory"].append(peaks[0] / peaks[1])
    return row


def _print_section(section: str, results: Results, ratios: Ratios) -> None:
    jobs = [job for job in results.jobs if job.section == section]
    if jobs[0].network:
        titles = [section, "batch", "dtype", "ours", "ms", "MiB", "cuDNN ms", "MiB", "speed-up"]
        titles += ["im2win ms", "MiB", "im2col ms", "MiB"] * (section == IM2WIN)
        jobs.sort(key=lambda job: ((p := job.problems[0]).dtype, p.input, p.weight))
    else:
        titles = [section, "dtype", "ours", "ms", "cuBLAS ms", "speed-up", "of the roofline"]
    print_header(*titles)
    for job in jobs:
        if row := (_layer_row if job.network else _product_row)(job, results, ratios):
            print_row(row)


def report(results: Results) -> bool:
    """Returns whether every kernel was right. Missing a target, or memory, is no failure."""
    ratios: Ratios = defaultdict(list)
    for section in dict.fromkeys(job.section for job in results.jobs):
        _print_section(section, results, ratios)
    print(f"\nTimed {len(results.jobs)} of {results.planned} rows. The targets are for an H100.")
    for key, values in ratios.items():
        if key in _TARGETS:
            report_target(_TARGETS[key][0], values, _TARGETS[key][1])
        else:
            title = f"the estimates' worst {key}, times cuDNN"
            report_target(title, [min(values)], _LEAST_PICK)
    troubles = results.passed_over + [
        f"{problem}: {timing.kernel}: {timing.failure}"
        for problem, timings in results.timings.rows.items()
        for timing in timings
        if timing.failure
    ]
    troubles += [results.fatal] if results.fatal else []
    for trouble in troubles:
        print(trouble)
    return all("out of memory" in trouble.lower() for trouble in troubles)
