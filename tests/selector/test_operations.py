"""All that is derived from the table of operations, for one that only the tests define."""

import csv
import dataclasses
import itertools
import json
import warnings

import cases
import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import operations, registry
from kernelpick.kernels.operations import OPERATIONS, problem_from_dict
from kernelpick.kernels.operations.matmul import MatmulOperation
from kernelpick.selector.profiling.measure import measure
from kernelpick.selector.store.database import problem_key
from kernelpick.selector.store.demand import add_demand, most_asked
from kernelpick.selector.store.files import read_timing_files
from kernelpick.selector.store.records import Rule, Timing, Timings
from kernelpick.selector.training import trainer
from kernelpick.selector.workloads.sampler import tasks

BLAS, EINSUM = "cpu.custom.gated.blas", "cpu.custom.gated.einsum"


def test_it_is_profiled_trained_on_selected_exported_imported_and_reported(
    toy, cli, store, here, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer, "_POOL_SIZES", (300, 300))  # The model need not be good.
    workload = kp.Workload()
    for rows, terms in itertools.product((2, 9, 30, 100), repeat=2):
        workload.add(toy.Gated(rows, terms, 4 + rows % 7, by_column=rows == 9), rows)
    workload.save(tmp_path / "layers.csv")
    assert kp.read_workload(tmp_path / "layers.csv") == workload
    assert "gated rows=9 terms=30 count=6 by_column" in cli("workload", tmp_path / "layers.csv")

    cli("profile", tmp_path / "layers.csv", "--budget", 600)
    timings = store.timings(here.name).rows
    assert set(timings) == set(workload.counts)
    for rows in timings.values():
        assert {row.kernel for row in rows if row.time_ms and row.error < 1e-6} == {BLAS, EINSUM}

    assert list(json.loads(cli("train", "--json"))["card"]["ops"]) == ["gated"]
    kp.reload()
    assert kp.select(toy.Gated(2, 9, 6)).source == "measured"
    assert kp.select(toy.Gated(20, 20, 5)).source == "model"
    assert "cpu.custom.gated" in cli("select", '{"op": "gated", "rows": 20, "terms": 20}')

    cli("report", "-o", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "Winners over shape: gated" in report and "gated rows=100 terms=2 count=6" in report

    cli("export", tmp_path / "timings.csv")
    cli("import", tmp_path / "timings.csv", "--device", "copy")
    assert store.timings("copy").rows == timings


def test_its_kernels_are_held_to_its_cases_and_its_reference(toy, here):
    for problem in OPERATIONS["gated"].cases.values():
        assert kp.candidates(problem) == [BLAS, EINSUM]
        cases.check(registry.kernel(BLAS), problem, here)
    kp.register_kernel("ungated", "gated")(lambda problem: lambda x, gate, table, offset: x @ table)
    [timing] = measure(toy.Gated(24, 40), here, [registry.kernel("cpu.custom.ungated")])
    assert timing.failure.startswith("wrong result")


def test_its_plan_takes_operands_in_order_or_by_name(toy):
    plan = kp.plan(toy.Gated(2, 3, 4, "float16"))
    x, table, offset = (np.ones(shape, np.float16) for shape in [(2, 3), (3, 4), 4])
    out = np.empty((2, 4), np.float32)
    np.testing.assert_array_equal(plan(x, 2 * x, table), np.full_like(out, 6), strict=True)
    assert plan(x, x, table, out=out) is out and (out == 3).all()
    assert (plan(x, offset=offset, table=np.asfortranarray(table), gate=x) == 4).all()
    for call, words in [
        (lambda: plan(x, x), "table is required"),
        (lambda: plan(x, x, x), "table has shape"),
        (lambda: plan(x, x, table, x=x), "it takes x, gate, table, offset and out"),
        (lambda: plan(x, x, table, out=out.astype(x.dtype)), "must be float32"),
        (lambda: kp.plan(plan.problem, table), "with a weight"),
        (lambda: kp.plan(plan.problem, bias=offset), "with a bias"),
        (lambda: kp.plan(plan.problem, activation="relu"), "activation='relu'"),
    ]:
        with pytest.raises(kp.KernelpickError, match=words):
            call()


def test_a_tune_samples_it_and_its_schema_follows_its_fields(toy):
    drawn = itertools.islice(tasks(registry.backend("cpu")), 40)
    assert len({task.problem for task in drawn if task.problem.op == "gated"}) >= 3
    schema = OPERATIONS["gated"].schema()
    assert schema["required"] == ["op", "rows", "terms"]
    assert schema["properties"]["by_column"]["type"] == "boolean"
    with pytest.raises(kp.ProblemError, match="an operation has that name"):
        operations.register_operation(toy.GatedOperation())


@dataclasses.dataclass(frozen=True, init=False)
class LaterMatmul(kp.Matmul):
    """The product as a later version might have it."""

    scale: float
    rounding: str
    blocks: tuple[int, int]
    checked: bool

    def __init__(
        self,
        m,
        n,
        k,
        batch=1,
        trans_a=False,
        trans_b=False,
        dtype="float32",
        *,
        constant_b=False,
        scale=1.0,
        rounding="even",
        blocks=1,
        checked=True,
    ):
        super().__init__(m, n, k, batch, trans_a, trans_b, dtype, constant_b=constant_b)
        blocks = (blocks, blocks) if isinstance(blocks, int) else tuple(blocks)
        self.__dict__.update(scale=scale, rounding=rounding, blocks=blocks, checked=checked)


class LaterOperation(MatmulOperation):
    problem_class = LaterMatmul


def test_keys_are_those_of_the_release():
    assert problem_key(kp.Matmul(2, 3, 4, trans_b=True)) == (
        '{"op":"matmul","m":2,"n":3,"k":4,"batch":1,"trans_b":true,"dtype":"float32"}'
    )
    assert problem_key(kp.Conv2d((1, 2, 3, 4), (5, 2, 1, 1))) == (
        '{"op":"conv2d","input":[1,2,3,4],"weight":[5,2,1,1],"stride":[1,1],'
        '"padding":[[0,0],[0,0]],"dilation":[1,1],"groups":1,"dtype":"float32","layout":"nchw"}'
    )


@pytest.mark.parametrize(
    "added", [{"scale": 0.5}, {"rounding": "down"}, {"blocks": (1, 2)}, {"checked": False}], ids=str
)
def test_a_new_field_changes_no_key_and_is_passed_over_where_unknown(
    added, cli, store, here, tmp_path, monkeypatch
):
    known, [name], rows = kp.Matmul(2, 3, 4), added, [Timing("cpu.gemm.packed", 1, 1.0)]
    key, path = problem_key(known), tmp_path / "later.csv"
    with monkeypatch.context() as later:
        later.setitem(operations._registered, "matmul", LaterOperation())
        same, other = LaterMatmul(2, 3, 4), LaterMatmul(2, 3, 4, **added)
        assert problem_key(same) == key != problem_key(other)
        assert problem_from_dict(json.loads(problem_key(other))) == other
        store.add([Timings(here, {same: rows, other: rows})])
        cli("export", path)
        cli("import", path, "--device", "whole")
        assert list(store.timings("whole").rows) == [same, other]
    with pytest.warns(kp.KernelpickWarning, match=f"the field '{name}' of matmul"):
        assert store.timings(here.name).rows == {known: rows}
    said = cli("import", path, "--device", "part")
    assert f"skipped 1: the field '{name}' of matmul is unknown here" in said
    assert store.timings("part").rows == {known: rows}


def test_an_unknown_operation_is_passed_over_once_and_kept(
    toy_installed, cli, store, here, layer, tmp_path
):
    kernel = registry.kernel(kp.candidates(layer)[-1])
    ours, path = {layer: [Timing(kernel.name, kernel.version, 1e-6)]}, tmp_path / "both.csv"
    with toy_installed() as toy:
        problem = toy.Gated(2, 3)
        store.add([Timings(here, ours | {problem: [Timing(BLAS, 1, 1.0)]})])
        store.change_rules(here, [Rule("deny", "*", problem)])
        add_demand(store.database, {(here.name, problem): 2, (here.name, layer): 1})
        cli("export", path)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        choice = kp.select(layer)
        assert (choice.kernel, choice.source) == (kernel.name, "measured")
        assert [row.problem for row in most_asked(store.database, None, 9)] == [layer]
        assert [row["op"] for row in csv.DictReader(cli("export").splitlines())] == ["conv2d"]
        assert "skipped 1: the operation 'gated'" in cli("import", path, "--replace")
    assert ["the operation 'gated'" in str(warning.message) for warning in said] == [True]
    with toy_installed() as toy:
        assert toy.Gated(2, 3) in store.timings(here.name).rows
        assert store.rules(here.name) == [Rule("deny", "*", toy.Gated(2, 3))]


def test_a_file_with_no_known_problem_is_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("device,op,kernel,time_ms\nd,matmull,k,1\n")
    with pytest.raises(kp.DataError, match="line 2: op=matmull is neither conv2d nor matmul"):
        read_timing_files([path])
