"""The tables of the GPU check, how they stand to the targets for an H100, and its summary."""

import contextlib
import io
from collections import Counter, defaultdict
from collections.abc import Sequence

from gpu_evidence import FAILURES, TABLES, Evidence, Result, Trouble
from gpu_race import fastest
from gpu_suite import IM2WIN, SMALL, SQUARE, STRASSEN, THREE_BY_THREE, Job
from timing import print_header, print_row, report_target

from kernelpick.kernels.devices import Device
from kernelpick.selector.store.records import times_of

MOST_LINES = 60
_LONGEST_LINE = 180

_TARGETS = {
    "roofline": ("small batches, share of the memory roofline", 0.85),
    SMALL: ("small batches, times cuBLAS", 1.5),
    SQUARE: ("float32 from N = 4096, times strict cuBLAS", 1.5),
    STRASSEN: ("Strassen, times cuBLAS", 1.1),
    THREE_BY_THREE: ("strict float32 3x3 layers, times cuDNN", 1.25),
    IM2WIN: ("im2win, times im2col + cuBLAS", 2.0),
    "memory": ("im2col's peak memory over im2win's (1.3 is 23% less)", 1.3),
}
_LEAST_PICK = 0.97

Ratios = dict[str, list[float]]


def _product_row(job: Job, result: Result, device: Device, ratios: Ratios) -> list[object] | None:
    ours, vendor = fastest(result, device), fastest(result, device, "vendor")
    if not (ours and vendor):
        return None
    (ms, name, p), speedup = ours, vendor[0] / ours[0]
    roofline = p.nbytes / (ms / 1000) / device.limits["bytes_per_second"]
    if job.section == SMALL:
        ratios["roofline"].append(roofline)
    for target in job.targets:
        ratios[target].append(speedup)
    return [f"{p.batch} x {p.m}", p.dtype, name, ms, vendor[0], speedup, roofline]


def _layer_row(job: Job, result: Result, device: Device, ratios: Ratios) -> list[object] | None:
    ours, vendor = fastest(result, device), fastest(result, device, "vendor")
    if not (ours and vendor):
        return None

    def figures(found: tuple[float, str, object]) -> tuple[float, int]:
        return found[0], round(result.peaks[found[1]] / 2**20)

    (_, name, p), speedup = ours, vendor[0] / ours[0]
    (n, c, size, _), (k, _, taps, _) = p.input, p.weight
    picked = [times_of(result.rows[each]).get(pick) for each, pick in result.picks.items()]
    if any(picked):
        ratios[f"pick {p.dtype}"].append(vendor[0] / min(filter(None, picked)))
    if THREE_BY_THREE in job.targets:
        ratios[THREE_BY_THREE].append(speedup)
    layer = f"{c}x{size}x{size} to {k}, {taps}x{taps}/{p.stride[0]}"
    row = [layer, n, p.dtype, f"{name} {p.layout}", *figures(ours), *figures(vendor), speedup]
    im2win, im2col = fastest(result, device, "im2win"), fastest(result, device, "im2col")
    if job.section == IM2WIN and im2win and im2col:
        row += [*figures(im2win), *figures(im2col)]
        if IM2WIN in job.targets:
            ratios[IM2WIN].append(im2col[0] / im2win[0])
            ratios["memory"].append(result.peaks[im2col[1]] / result.peaks[im2win[1]])
    return row


def _print_section(jobs: list[Job], evidence: Evidence, ratios: Ratios) -> None:
    section = jobs[0].section
    if jobs[0].network:
        titles = [section, "batch", "dtype", "ours", "ms", "MiB", "cuDNN ms", "MiB", "speed-up"]
        titles += ["im2win ms", "MiB", "im2col ms", "MiB"] * (section == IM2WIN)
        jobs.sort(key=lambda job: ((p := job.problems[0]).dtype, p.input, p.weight))
    else:
        titles = [section, "dtype", "ours", "ms", "cuBLAS ms", "speed-up", "of the roofline"]
        jobs.sort(key=lambda job: ((p := job.problems[0]).dtype, p.m))
    print_header(*titles)
    for job in jobs:
        make = _layer_row if job.network else _product_row
        if row := make(job, evidence.results[job.name], evidence.device, ratios):
            print_row(row)


def write_tables(evidence: Evidence, jobs: Sequence[Job]) -> list[str]:
    """Returns a line for each target."""
    ratios: Ratios = defaultdict(list)
    timed = [job for job in jobs if job.name in evidence.results]
    with (evidence.folder / TABLES).open("w") as file, contextlib.redirect_stdout(file):
        for section in dict.fromkeys(job.section for job in timed):
            _print_section([job for job in timed if job.section == section], evidence, ratios)
    with contextlib.redirect_stdout(io.StringIO()) as lines:
        for key, (title, target) in _TARGETS.items():
            if key in ratios:
                report_target(title, ratios[key], target)
            else:
                print(f"{title}: not measured")
        for key in sorted(ratios.keys() - _TARGETS.keys()):
            title = f"the worst untuned {key}, times cuDNN"
            report_target(title, [min(ratios[key])], _LEAST_PICK)
    return lines.getvalue().splitlines()


def _trouble_lines(troubles: Sequence[Trouble]) -> list[str]:
    """One for each kernel, or for each cause that names none. Failures come first."""
    groups: dict[tuple[str, str], list[Trouble]] = defaultdict(list)
    for trouble in troubles:
        skipped = trouble.cause.startswith("skipped")
        subject = trouble.cause if skipped else trouble.kernel or trouble.cause
        groups[trouble.severity, subject].append(trouble)
    lines = []
    for group in sorted(groups.values(), key=lambda group: group[0].severity != "FAILED"):
        first, times = group[0], f" x{len(group)}" * (len(group) > 1)
        words = (first.severity + times, first.kernel, first.cause, first.place.rpartition("::")[2])
        lines.append(": ".join(filter(None, words)))
    return lines


def summary(evidence: Evidence, jobs: Sequence[Job], first: str, last: Sequence[str]) -> list[str]:
    """At most MOST_LINES lines, between `first` and `last`."""
    counts = Counter(evidence.tests.values())
    tests = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    rows = (timings for result in evidence.results.values() for timings in result.rows.values())
    timings = sum(len(times_of(each)) for each in rows)
    lines = [
        first,
        f"Tests: {tests or 'none run'}",
        f"Timed {len(evidence.results)} of {len(jobs)} rows, with {timings} timings.",
    ]
    if targets := write_tables(evidence, jobs) if evidence.results else []:
        lines += ["The targets are for an H100:", *(f"  {line}" for line in targets)]
    for part in ("tests", "benchmarks"):
        if left_out := sorted(evidence.left_out(part)):
            lines.append(f"Left out of the {part} after a fault: {', '.join(left_out)}")
    troubles, room = _trouble_lines(evidence.troubles), MOST_LINES - len(lines) - len(last)
    if len(troubles) > room:
        troubles[room - 1 :] = [f"... and {len(troubles) - room + 1} more in {FAILURES}"]
    return [line[:_LONGEST_LINE] for line in (*lines, *troubles)] + list(last)
