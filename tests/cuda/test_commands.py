"""The commands on a GPU. The simulator has no timings, so made-up ones go to a scratch home."""

import itertools
import json

import pytest
import zoo

from kernelpick.kernels.cuda import BACKEND, driver, gpus
from kernelpick.kernels.errors import DeviceError
from kernelpick.kernels.operations import Matmul

PRODUCT = {"op": "matmul", "m": 8, "n": 8, "k": 8, "batch": 4096}


@pytest.fixture
def command():
    from typer.testing import CliRunner

    from kernelpick import cli

    def run(*arguments):
        done = CliRunner().invoke(cli.command(), arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return run


@pytest.fixture
def without_cupy(monkeypatch):
    monkeypatch.setattr(driver, "installed", lambda module: False)
    monkeypatch.setattr(driver, "cupy", driver.cupy.__wrapped__)  # Not the cached answer.


def test_every_kernel_is_listed_with_what_it_lacks(command, without_cupy):
    rows = [row for row in json.loads(command("kernels", "--json")) if row["backend"] == "cuda"]
    assert [row["name"] for row in rows] == list(zoo.KERNELS)
    assert {row["missing"] for row in rows} == {driver.NO_CUPY}
    families = "winograd im2win implicit_gemm im2col depthwise gemm batched strassen vendor"
    assert {row["family"] for row in rows} >= set(families.split())


def test_a_gpu_that_is_not_here_is_answered_for_and_not_tuned(command, without_cupy):
    tiny = {"op": "matmul", "m": 2, "n": 2, "k": 2, "batch": 2**20}
    printed = command("select", json.dumps(tiny), "--device", zoo.HOPPER.name)
    assert "cuda.batched." in printed
    with pytest.raises(DeviceError, match="cannot run on cuda: CuPy is not installed"):
        command("tune", "--device", "cuda")
    with pytest.raises(DeviceError, match="only this machine's devices can be timed"):
        command("tune", "--device", zoo.HOPPER.name)


def test_an_imported_gpu_is_answered_for_from_its_timings(command, without_cupy, tmp_path):
    from kernelpick.selector.store.records import Timing, Timings
    from kernelpick.selector.store.timings_csv import write_timings

    device = gpus.describe("Some GPU", 86, 28, *zoo.TURING.limits.values())
    rows = [Timing("cuda.vendor.cublas", 1, 1.0), Timing("cuda.batched.thread", 1, 2.0)]
    with (tmp_path / "timings.csv").open("w", newline="") as file:
        write_timings(file, [Timings(device, {Matmul(8, 8, 8, 4096): rows})])
    command("import", file.name)
    asked = ("select", json.dumps(PRODUCT), "--device", device.name, "--json")
    for limit, fastest in (((), rows[0]), (("--max-workspace", "0"), rows[1])):
        (choice,) = json.loads(command(*asked, *limit))
        assert (choice["kernel"], choice["source"]) == (fastest.kernel, "measured")


def test_tune_profiles_trains_and_reports(command, world, monkeypatch):
    import kernelpick as kp
    from kernelpick.selector.profiling.worker import Worker
    from kernelpick.selector.store.records import Timing
    from kernelpick.selector.training.curriculum import Curriculum

    def estimated(worker, problem, kernels, *limits):
        device = BACKEND.device()
        return [Timing(k.name, k.version, k.estimate_ms(problem, device)) for k in kernels]

    endless = Curriculum.everything
    monkeypatch.setattr(Curriculum, "everything", lambda self: itertools.islice(endless(self), 8))
    monkeypatch.setattr(Worker, "measure", estimated)
    printed = command("tune", json.dumps(PRODUCT), "--device", "cuda", "--budget", "1000")
    assert f"Report card of {zoo.HOPPER.name}" in printed
    kp.reload()
    assert kp.select(Matmul(8, 8, 8, 4096), "cuda").source == "measured"
    choice = kp.select(Matmul(96, 200, 72), "cuda")
    assert (choice.source, choice.kernel in zoo.KERNELS) == ("model", True)
