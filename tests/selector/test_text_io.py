"""Stray quotes, pipes, links and terminals, for every reader and writer."""

import contextlib
import gzip
import json
import os
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.kernels.devices import Device
from kernelpick.selector.choosing.frozen import Frozen, read_frozen, write_frozen
from kernelpick.selector.store.files import read_timing_files
from kernelpick.selector.store.records import Rule, Timing, Timings
from kernelpick.selector.text.tables import MAX_LINE, replacing

SAMPLE = Path(__file__).with_name("samples") / "timings.csv"
HEADER = "device,op,m,n,k,kernel,time_ms,notes\n"
PRODUCTS = [kp.Matmul(m, 3, 4) for m in range(1, 501)]
ROWS = [f"d,matmul,{p.m},3,4,gemm,1.5,fine\n" for p in PRODUCTS]
FIND_DB = "8-9-9-1x1-8-9-9-{}-0x0-1x1-1x1-0-NCHW-FP32-F=Naive:2,0,Direct\n"
CLEAR = "\x1b[2J\x9b2J\x07"
SPELT = r"\x1b[2J\x9b2J\x07"


def timed(path, device=None):
    return list(read_timing_files([path], device).collected()[0].rows)


def called(path):
    return list(kp.read_workload(path).counts)


@contextlib.contextmanager
def piped(text):
    """What a shell's <(…) gives."""
    reader, writer = os.pipe()

    def write():
        with open(writer, "w") as file:
            file.write(text)

    with ThreadPoolExecutor(1) as pool, open(reader):
        pool.submit(write)
        yield Path(f"/dev/fd/{reader}")


@pytest.mark.parametrize("read", [timed, called])
@pytest.mark.parametrize(
    "rows",
    [
        [ROWS[0].replace("fine", '"5 inch'), *ROWS[1:]],
        [ROWS[0].replace("fine", '"5 inch'), *ROWS[1:] * 12],  # Past the limit on a cell.
        [ROWS[0].replace("fine", '"5 inch'), ROWS[1].replace("fine", '"fine"'), *ROWS[2:]],
        [ROWS[0].replace("gemm", '"gemm'), *ROWS[1:-1], ROWS[-1].replace("gemm", 'gemm"')],
        ['# first,"second\n', *ROWS],
        [ROWS[0].replace("fine\n", '"cut sho')],
    ],
)
def test_an_open_quote_is_refused_with_its_line(tmp_path, read, rows):
    (path := tmp_path / "t.csv").write_text(HEADER + "".join(rows))
    with pytest.raises(kp.DataError, match="line 2: a cell opens a quote"):
        read(path)


def test_a_quoted_cell_may_span_lines(tmp_path):
    first = ROWS[0].replace("fine", '"one, ""two""\nthree, four\n" ')
    (path := tmp_path / "t.csv").write_text(HEADER + first + ROWS[1].strip())
    assert timed(path) == PRODUCTS[:2]
    path.write_text(HEADER + first + ROWS[1].replace("1.5", "x"))
    with pytest.raises(kp.DataError, match="line 5: time_ms=x"):
        timed(path)


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (timed, HEADER + "".join(ROWS)),
        (called, HEADER + "".join(ROWS)),
        (called, "".join(f"{p.m}x4:4x3\n" for p in PRODUCTS)),
        (called, json.dumps([p.to_dict() for p in PRODUCTS], indent=1)),
    ],
    ids=["timings", "csv", "log", "json"],
)
def test_a_pipe_is_read_from_its_start(read, text):
    with piped(text) as path:
        assert read(path) == PRODUCTS


def test_a_piped_find_db_is_whole_but_needs_a_name():
    text = "".join(FIND_DB.format(n) for n in range(1, 301))
    with piped(text) as path:
        assert [p.input[0] for p in timed(path, "gfx")] == list(range(1, 301))
    with piped(text) as path, pytest.raises(kp.DataError, match="needs --device"):
        timed(path)


def test_json_may_be_one_long_line(tmp_path):
    frozen = Frozen(Device("d"), dict.fromkeys(PRODUCTS, "gemm"))
    write_frozen(plan := tmp_path / "plan.json", frozen)
    wide = {"separators": ("," + " " * 400, ":")}
    text = json.dumps(json.loads(plan.read_text()), **wide)
    layers = json.dumps([p.to_dict() for p in PRODUCTS], **wide)
    assert min(len(text), len(layers)) > MAX_LINE
    with piped(text) as path:
        assert read_frozen(path) == frozen
    with piped(layers) as path:
        assert called(path) == PRODUCTS


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"x" * MAX_LINE, "a line has 1048576"), (b"op,m,n,k,count\xa0\nmatmul,1,1,1,5", "not UTF-8")],
    ids=["long", "latin-1"],
)
def test_other_text_keeps_its_rules(tmp_path, data, message):
    (path := tmp_path / "run.txt").write_bytes(data)
    with pytest.raises(kp.DataError, match=message):
        called(path)


def test_writing_follows_a_link_and_keeps_the_mode(tmp_path):
    (link := tmp_path / "link.csv").symlink_to("target")
    for text, mode in (("first", 0o600), ("second", 0o664), ("third", None)):
        before = link.exists() and link.stat().st_mode
        with replacing(link) as file:
            file.write(text)
        assert link.is_symlink()
        assert (tmp_path / "target").read_text() == text
        assert before in (False, link.stat().st_mode)
        if mode:
            link.chmod(mode)


def test_a_write_that_fails_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / ("x" * 255)).write_text("old")
    with pytest.raises(KeyError), replacing(path) as file:
        file.write("new" + {}["missing"])
    assert {p: p.read_text() for p in tmp_path.iterdir()} == {path: "old"}


def test_a_fifo_is_written_to(cli, tmp_path):
    cli("import", SAMPLE)
    os.mkfifo(fifo := tmp_path / "out.csv.gz")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        cli("export", fifo)
        assert gzip.decompress(reader.read()) == SAMPLE.read_bytes()
    assert stat.S_ISFIFO(fifo.stat().st_mode)


def test_a_redirected_descriptor_is_appended_to(cli, tmp_path):
    cli("import", SAMPLE)
    with (log := tmp_path / "log").open("a") as file:
        print("before", file=file, flush=True)
        cli("export", f"/dev/fd/{file.fileno()}")
        print("after", file=file)
    assert log.read_text() == f"before\n{SAMPLE.read_text()}after\n"


def test_a_plan_on_standard_output_is_only_the_plan(cli, layer, tmp_path):
    with (plan := tmp_path / "plan").open("w") as file, open(os.dup(1), "w") as kept:
        os.dup2(file.fileno(), 1)
        try:
            assert cli("freeze", json.dumps(layer.to_dict()), "-o", "/dev/stdout") == ""
        finally:
            os.dup2(kept.fileno(), 1)
    assert list(read_frozen(plan).kernels) == [layer]


@pytest.mark.parametrize("name", [".", "/", "..", "absent/t.csv", "file/t.csv", "loop"])
def test_a_path_that_cannot_be_written_is_named(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("loop").symlink_to("loop")
    with pytest.raises(SystemExit, match=f"cannot write {name}: [A-Z]"):
        cli("export", name)
    assert sorted(os.listdir()) == ["file", "loop"]


def test_escape_codes_from_files_are_spelt_out(cli, capsys, tmp_path):
    (path := tmp_path / "t.csv").write_text(HEADER + ROWS[0].replace("1.5", CLEAR))
    with pytest.raises(SystemExit) as end:
        cli("import", path)
    assert f"time_ms={SPELT} is" in str(end.value)
    (path := tmp_path / f"{CLEAR}.json").write_text('[{"op": "conv2d_backward"}]')
    with pytest.raises(SystemExit, match="holds no convolution"):
        cli("workload", path)
    assert f"{SPELT}.json: skipped 1: conv2d_backward" in capsys.readouterr().err
    with pytest.raises(SystemExit) as end:
        cli("workload", tmp_path / CLEAR)
    assert f"{SPELT}: No such file" in str(end.value)


def test_escape_codes_from_the_database_are_spelt_out(cli, store, layer):
    device = Device(f"d{CLEAR}")
    store.add([Timings(device, {layer: [Timing(CLEAR, 1, 1.0)]})])
    store.change_rules(device, [Rule("deny", f"other{CLEAR}")])
    where, problem = ("--device", device.name), json.dumps(layer.to_dict())
    for command in ("devices",), ("rules", *where), ("models", *where), ("select", problem, *where):
        said = cli(*command)
        assert SPELT in said
        assert said.replace("\n", "").isprintable()
    assert CLEAR in cli("export")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stdout:
        with contextlib.redirect_stdout(stdout):
            cli("export")
        stdout.flush()
        cli("export", os.ttyname(terminal))
        text = b""
        while text.count(b"\n") < 4:
            text += shown.read(4096)
    assert text.decode().count(SPELT) == 4


def test_escape_codes_in_warnings_are_spelt_out(cli, capsys, store, layer):
    store.add_model(Device(CLEAR), b"damaged")
    with warnings.catch_warnings(action="always"), pytest.raises(SystemExit):
        cli("select", json.dumps(layer.to_dict()), "--device", CLEAR)
    assert f"warning: passing over version 1 of the model of {SPELT}" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["workload", "tune", "profile"])
@pytest.mark.parametrize("text", ["[]", "op,m,n,k\n", '[{"op": "conv2d_backward"}]'])
def test_a_workload_with_nothing_in_it_fails(cli, tmp_path, command, text):
    (path := tmp_path / "layers").write_text(text)
    with pytest.raises(SystemExit, match="holds no convolution or matrix product"):
        cli(command, path)


def test_an_empty_file_among_others_is_named(cli, tmp_path):
    (path := tmp_path / "empty.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"empty\.json: it holds no"):
        cli("workload", SAMPLE, path, "--output", tmp_path / "out.json")
    assert list(tmp_path.iterdir()) == [path]
