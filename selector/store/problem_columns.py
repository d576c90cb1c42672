"""A problem as columns of a CSV table, in timings and workloads alike."""

from ...kernels.errors import ProblemError
from ...kernels.operations import Conv2d, Matmul
from ...kernels.problems import Problem
from ..tables import Table

_CONV = "n c h w k r s stride_h stride_w pad_h pad_w dilation_h dilation_w groups"
BASIC = ("op", *_CONV.split(), "dtype", "layout")
EXTRA = ("pad_bottom", "pad_right", "max_pool", "m", "batch", "trans_a", "trans_b", "constant_b")


def problem_cells(problem: Problem) -> dict[str, object]:
    cells: dict[str, object] = {"op": problem.op, "dtype": problem.dtype}
    if isinstance(problem, Matmul):
        return cells | {
            name: int(getattr(problem, name))
            for name in ("m", "n", "k", "batch", "trans_a", "trans_b", "constant_b")
        }
    (top, bottom), (left, right) = problem.padding
    k, _, r, s = problem.weight
    sizes = (*problem.input, k, r, s, *problem.stride, top, left, *problem.dilation, problem.groups)
    cells |= dict(zip(_CONV.split(), sizes, strict=True))
    extra = {"pad_bottom": bottom, "pad_right": right, "max_pool": int(problem.max_pool)}
    return cells | extra | {"layout": problem.layout}


class ProblemReader:
    """Reads the problem of each row of a table, and each spelling only once."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._indexes = [table.columns[name] for name in (*BASIC, *EXTRA) if name in table.columns]
        self._seen: dict[tuple[str, ...], Problem] = {}

    def __call__(self, cells: list[str]) -> Problem:
        spelling = tuple([cells[index] for index in self._indexes])
        if spelling not in self._seen:
            try:
                self._seen[spelling] = self._read()
            except ProblemError as error:
                raise self._table.error(str(error)) from error
        return self._seen[spelling]

    def _size(self, column: str, default: int | None = None) -> int:
        value = self._table.integer(column)
        if value is not None:
            return value
        if default is None:
            raise self._table.error(f"{column} is missing")
        return default

    def _read(self) -> Problem:
        table, size = self._table, self._size
        op, dtype = table.text("op", required=True).lower(), table.text("dtype") or "float32"
        if op == "matmul":
            sizes = size("m"), size("n"), size("k"), size("batch", 1)
            flags = table.flag("trans_a"), table.flag("trans_b")
            return Matmul(*sizes, *flags, dtype, constant_b=table.flag("constant_b"))
        if op != "conv2d":
            raise table.error(f"op={op:.40} is neither conv2d nor matmul")
        groups, top, left = size("groups", 1), size("pad_h", 0), size("pad_w", 0)
        return Conv2d(
            (size("n"), size("c"), size("h"), size("w")),
            (size("k"), max(1, size("c") // max(1, groups)), size("r"), size("s")),
            (size("stride_h", 1), size("stride_w", 1)),
            ((top, size("pad_bottom", top)), (left, size("pad_right", left))),
            (size("dilation_h", 1), size("dilation_w", 1)),
            groups,
            dtype,
            table.text("layout") or "nchw",
            max_pool=table.flag("max_pool"),
        )
