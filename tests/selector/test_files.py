import bz2
import gzip
import io
import lzma
from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.kernels.devices import Device
from kernelpick.selector.models.model import Model
from kernelpick.selector.store.collector import Collector
from kernelpick.selector.store.files import read_timing_files
from kernelpick.selector.store.records import Timing, Timings

SAMPLE = Path(__file__).with_name("samples") / "timings.csv"
CONV = kp.Conv2d((8, 64, 56, 56), (128, 16, 3, 3), 2, 1, 1, 4, "float16", "nhwc")
ROWS = {
    CONV: [Timing("direct", 1, 0.25, 0, 0.02, 7, 2e-4, 1.5), Timing("tiled", 2, failure="crashed")],
    kp.Matmul(128, 3072, 768, trans_b=True, constant_b=True): [Timing("gemm", 1, 12.5, 2**20)],
}
KEY = "64-56-56-3x3-128-28-28-8-1x1-2x2-1x1-0-NHWC-NHWC-NHWC-FP16-F_g4"


def read(tmp_path, text, name="timings.csv"):
    (path := tmp_path / name).write_bytes(text.encode())
    return read_timing_files([path])


def test_the_sample_reads_and_exports_as_it_is(cli):
    assert read_timing_files([SAMPLE]).collected()[0].rows == ROWS
    assert "Imported 3 new timings." in cli("import", SAMPLE)
    assert cli("export") == SAMPLE.read_text()
    assert "Imported 0 new timings; 3 were already stored" in cli("import", SAMPLE)
    assert cli("export") == SAMPLE.read_text()


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_files(cli, tmp_path, module):
    path = tmp_path / f"out.csv.{ {gzip: 'gz', bz2: 'bz2', lzma: 'xz'}[module] }"
    cli("import", SAMPLE)
    cli("export", path)
    assert module.decompress(path.read_bytes()) == SAMPLE.read_bytes()
    assert read_timing_files([path]).collected()[0].rows == ROWS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(kp.DataError, match="cannot read"):
        read_timing_files([path])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ",").replace("1048576", "1.048.576"),
        lambda text: text.replace(",", "\t"),
        lambda text: "Timings of March,,\n\n" + text + ",,,\n\n",
        lambda text: text.replace(",", " , ").replace("time_ms", "Time ms"),
        lambda text: text.replace("1048576", '"1,048,576"').replace("0.0002", "2.00E-04"),
        lambda text: text.replace(",128,", ",128.0,").replace(",0,1,1,1,", ",FALSE,TRUE,TRUE,1,"),
    ],
)
def test_a_spreadsheets_copy_reads_like_the_clean_one(tmp_path, saved):
    assert read(tmp_path, saved(SAMPLE.read_text())).collected()[0].rows == ROWS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12.5", "fast", "line 4: time_ms=fast is not a number"),
        ("12.5", "nan", "line 4: time_ms=nan is not a number"),
        ("12.5", '"1,250"', "line 4: time_ms=1,250 is ambiguous"),
        ("1,4,float16", "1,5,float16", "line 2: .*groups must divide 64"),
        ("time_ms", "time", "no header has time_ms"),
    ],
)
def test_a_bad_file_changes_nothing(cli, store, tmp_path, old, new, message):
    (bad := tmp_path / "bad.csv").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=message):
        cli("import", SAMPLE, bad)
    assert store.devices() == {}


def test_a_described_device_and_formulas_survive_the_trip(cli, store, here, layer, tmp_path):
    timings = Timings(here, {layer: [Timing("=cmd()", 1, failure='-1, "quoted"')]})
    store.add([timings])
    text = cli("export", "--device", "cpu")
    assert ",'=cmd()," in text
    assert read(tmp_path, text).collected() == [timings]


def test_a_name_is_the_same_however_its_accents_are_encoded(tmp_path):
    text = SAMPLE.read_text().replace("example", "caf\u00e9", 1).replace("example", "cafe\u0301")
    assert [timings.rows for timings in read(tmp_path, text).collected()] == [ROWS]


def test_what_is_skipped_is_counted(cli, tmp_path):
    header, first, *_ = SAMPLE.read_text().splitlines(keepends=True)
    (path := tmp_path / "t.csv").write_text(
        header + "".join(first.replace("0.25", ms) for ms in ("0.5", "0", "0.3"))
    )
    said = cli("import", path, "--device", "renamed")
    assert "skipped 1: the time is not positive" in said
    assert "skipped 1: a repeat" in said
    assert kp.select(CONV, "renamed").predicted_ms == 0.3


def test_find_db_in_both_formats(tmp_path):
    algorithm = "miopenConvolutionFwdAlgoGEMM"
    new = f"{KEY}=GemmFwdRest:0.5,4096,{algorithm};Naive:2,0,miopenConvolutionFwdAlgoDirect\n"
    (found,) = read(tmp_path, new, "gfx942.HIP.fdb.txt").collected()
    assert found.device.name == "gfx942"
    assert found.rows == {CONV: [Timing("GemmFwdRest", 1, 0.5, 4096), Timing("Naive", 1, 2.0, 0)]}
    old = f"{KEY}={algorithm}:GemmFwdRest,0.5,4096,{algorithm},not used\r\n"
    assert read(tmp_path, old).collected()[0].rows == {CONV: [Timing("GEMM", 1, 0.5, 4096)]}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("-F_", "-W_", "a backward convolution"),
        ("28-28", "27-28", "a key with inconsistent sizes"),
        ("_g4", "_g5", "a key with inconsistent sizes"),
        ("FP16", "INT8INT8INT32", "the dtype INT8INT8INT32"),
        ("NHWC-FP", "NCHW-FP", "a layout other than NCHW or NHWC throughout"),
        (KEY, "3-8-8-8-3x3x3-4-8-8-8-1-1x1x1-1x1x1-1x1x1-0-NCDHW-FP32-F", "a 3-D convolution"),
        (":0.5", ":0", "the time is not positive"),
    ],
)
def test_find_db_says_what_it_skips(tmp_path, old, new, reason):
    collector = read(tmp_path, f"{KEY}=A:0.5,0,B\n".replace(old, new))
    assert (collector.skipped, collector.collected()) == ({reason: 1}, [])


@pytest.mark.parametrize("ending", ["", "=", "=A:0.5,40", "=A:x,0,B"])
def test_a_damaged_find_db_is_refused(tmp_path, ending):
    with pytest.raises(kp.DataError, match="line 2"):
        read(tmp_path, f"{KEY}=A:0.5,0,B\n{KEY}{ending}")


@pytest.mark.parametrize("order", [1, -1])
def test_a_time_beats_a_failure(tmp_path, order):
    rows = ["d,matmul,1,1,1,a,,crashed\n", "d,matmul,1,1,1,b,3,\n", "d,matmul,1,1,1,a,2,\n"]
    found = read(tmp_path, "device,op,m,n,k,kernel,time_ms,failure\n" + "".join(rows[::order]))
    assert found.collected()[0].rows == {kp.Matmul(1, 1, 1): [Timing("a", 1, 2), Timing("b", 1, 3)]}


def test_a_row_is_not_compared_with_every_other_kernel():
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return super().__eq__(other)

    collector = Collector()
    for number in [*range(300)] * 2:
        collector.add("d", CONV, Timing(Name(number), 1, 1.0))
    assert len(collector.collected()[0]) == 300
    assert len(compared) <= 600


def test_only_replace_changes_a_network_label(cli, store, tmp_path):
    def label_after(label, *options):
        text = f"device,op,m,n,k,kernel,time_ms,network\nd,matmul,1,1,1,a,2,{label}"
        (path := tmp_path / "t.csv").write_text(text)
        cli("import", path, *options)
        return store.timings("d").networks[kp.Matmul(1, 1, 1)]

    assert [label_after("typo"), label_after("bert")] == ["typo", "typo"]
    assert [label_after("bert", "--replace"), label_after("", "--replace")] == ["bert", "bert"]


@pytest.mark.parametrize("name", ["cpu", "CUDA"])
def test_no_file_names_a_device_after_a_back_end(store, tmp_path, model_scoring, name):
    for attempt in (
        lambda: read(tmp_path, SAMPLE.read_text().replace("example", name)),
        lambda: read(tmp_path, f"{KEY}=A:0.5,0,B", f"{name}.fdb.txt"),
        lambda: read_timing_files([SAMPLE], name),
        lambda: Model.from_bytes(model_scoring(Device(name), {"a": 0.5}).to_bytes()),
        lambda: store.add([Timings(Device(name), ROWS)]),
    ):
        with pytest.raises(kp.DataError, match=f"a device cannot be named {name}"):
            attempt()


def test_removing_a_device_asks_first(cli, store, monkeypatch):
    cli("import", SAMPLE, "--device", "typo")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    with pytest.raises(SystemExit):
        cli("remove-device", "typo")
    assert (
        cli("remove-device", "typo", "--yes").strip()
        == "Removed typo: 3 timings, 0 models, 0 rules."
    )
    assert store.devices() == {}
    with pytest.raises(SystemExit, match="nothing is stored for it"):
        cli("remove-device", "cpu", "--yes")
