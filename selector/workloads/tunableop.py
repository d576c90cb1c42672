"""The CSV files in which PyTorch's TunableOp lists tuned and untuned products."""

import re

from .operations import product
from .workload import Entry

_OPERATOR = re.compile(r"Gemm(\w*?)TunableOp_(\S+?)_[NT]{2}\b")
_SIZES = re.compile(r"\b([nt])([nt])_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld|\b)")


def read_tunable_row(line: str) -> list[tuple[Entry, int]]:
    if not (operator := _OPERATOR.search(line)):
        return []
    kind, dtype = operator.groups()
    found = _SIZES.search(line)
    if not found or (kind == "StridedBatched") != bool(found[6]):
        raise ValueError("the TunableOp row lacks sizes such as tn_768_36_128")
    # The row is a column-major call. In row-major terms, its operands change places.
    trans_b, trans_a = found[1] == "t", found[2] == "t"
    n, m, k, batch = (int(size or 1) for size in found.groups()[2:])
    return [(product((batch, m, k), (batch, k, n), dtype, trans_a, trans_b), 1)]
