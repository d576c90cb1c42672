"""Logs, descriptors and the project's own lists."""

import gzip
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from kernelpick.cli import command
from kernelpick.kernels.errors import DataError
from kernelpick.kernels.operations import Conv2d, Conv3d, ConvTranspose2d, Matmul
from kernelpick.selector.workloads.files import read_workload
from kernelpick.selector.workloads.onednn import BenchdnnReader

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = {
    Conv2d((1, 64, 56, 56), (128, 32, 3, 3), 2, ((0, 1), (0, 1)), groups=2, layout="nhwc"): 3,
    Matmul(197, 3072, 768, trans_b=True, dtype="bfloat16", constant_b=True): 1200,
}
SIZES = "mb1_ic8oc16_ih20oh20kh3sh1dh0ph1_iw30ow30kw3sw1dw0pw1"
CONV = Conv2d((1, 8, 20, 30), (16, 8, 3, 3), padding=1)
DRIVER = "./bin/MIOpenDriver conv -n 1 -c 8 -H 20 -W 30 -k 16 -y 3 -x 3 -p 1 -q 1"
UPSAMPLED = ConvTranspose2d((1, 8, 20, 30), (8, 16, 3, 3), 2, 1, (1, 0))
VOLUME = Conv3d((1, 3, 8, 9, 7), (4, 3, 3, 1, 3), (2, 1, 1), (1, 0, 1), layout="ndhwc")
VOLUME_DRIVER = "MIOpenDriver conv -n 1 -c 3 -H 9 -W 7 -k 4 -y 1 -x 3 -q 1 -_ 3 -I NDHWC -F 1"


def verbose(kind="convolution", sizes=SIZES, src="abcd", wei="abcd", dtype="f32", prop="undef"):
    memory = f"src:{dtype}:a:blocked:{src}::f0 wei:{dtype}:a:blocked:{wei}::f0"
    return f"onednn_verbose,v1,primitive,exec,cpu,{kind},jit:avx2,{prop},{memory},,,{sizes},0.25"


def mkldnn(kind="convolution", sizes=SIZES, name="jit:avx2", src="nChw8c", wei="OIhw8i8o"):
    memory = f"fsrc:{src} fwei:{wei} fbia:undef fdst:{src},alg:convolution_direct"
    return f"mkldnn_verbose,exec,{kind},{name},forward_inference,{memory},{sizes},0.25"


@pytest.fixture
def read(tmp_path):
    def written(text, name="workload.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_workload(tmp_path / name)

    return written


@pytest.mark.parametrize(
    ("line", "problem", "count"),
    [
        ('ic3ih32oc8oh32kh3n"a:b*4"', Conv2d((2, 3, 32, 32), (8, 3, 3, 3), padding=1), 4),
        ('mb1ic3ih9oc8kh3n"a"*2 # *7', Conv2d((1, 3, 9, 9), (8, 3, 3, 3)), 2),
        (verbose("deconvolution", "mb1_ic8oc16_ih20oh40kh3sh2ph1_iw30ow59kw3sw2pw1"), UPSAMPLED, 1),
        ("--deconv mb1ic8iw9oc4kw4sw2", ConvTranspose2d((1, 8, 1, 9), (8, 4, 1, 4), (1, 2)), 1),
        (f"{DRIVER} -F 1 -m trans -u 2 -v 2 -Y 1", UPSAMPLED, 1),
        ("mb1ic3id8oc4kd3", Conv3d((1, 3, 8, 8, 8), (4, 3, 3, 3, 3)), 1),
        ("--stag=axb mb1_ic3oc4_id8od4kd3sd2dd0pd1_ih9oh9kh1_iw7ow7kw3pw1", VOLUME, 1),
        (f"{VOLUME_DRIVER} --in_d 8 --fil_d 3 --pad_d 1 --conv_stride_d 2 # -n 9", VOLUME, 1),
        (f"{VOLUME_DRIVER} -! 8 -@ 3 -$ 1 -# 2 -^ 1", VOLUME, 1),
        ("g4mb1ic8ih9oc16kh3dh1", Conv2d((1, 8, 9, 9), (16, 2, 3, 3), dilation=2, groups=4), 1),
        ("mb1ic3ih8oc8oh4kh3sh2", Conv2d((1, 3, 8, 8), (8, 3, 3, 3), 2, ((0, 1), (0, 1))), 1),
        ("mb1ic3ih8oc8oh4kh3sh2ph1", Conv2d((1, 3, 8, 8), (8, 3, 3, 3), 2, 1), 1),
        ("mb1ic3ih8oc8oh4kh1sh2", Conv2d((1, 3, 8, 8), (8, 3, 1, 1), 2), 1),
        ("mb1ic3iw50oc8kw5sw2pw2", Conv2d((1, 3, 1, 50), (8, 3, 1, 5), (1, 2), (0, 2)), 1),
        ('12x8x4:12x4x6_n"encoder:QK:12"', Matmul(8, 6, 4, 12), 1),
        ("--dt=bf16 --wtag=ba 8x4:4x6", Matmul(8, 6, 4, trans_b=True, dtype="bfloat16"), 1),
        ("mb5ic16ih3oc10", Matmul(5, 10, 144, trans_b=True, constant_b=True), 1),
        ("--dt=s8 --reset --mb=7 ic3ih9oc8kh3", Conv2d((7, 3, 9, 9), (8, 3, 3, 3)), 1),
        (f"./benchdnn --conv --dir=FWD_I {SIZES}", CONV, 1),
        (verbose(), CONV, 1),
        (mkldnn(), CONV, 1),
        (mkldnn(sizes=SIZES.replace("_ic", "_g1ic")).replace("0.25", "0,25"), CONV, 1),
        (
            mkldnn(sizes=SIZES.replace("_ic", "_g2ic"), name="jit_bf16:avx512_core", src="nhwc"),
            Conv2d(CONV.input, (16, 4, 3, 3), 1, 1, 1, 2, "bfloat16", "nhwc"),
            1,
        ),
        (
            mkldnn("inner_product", "mb4ic896oc10", "gemm:blas", "nchw", "oihw"),
            Matmul(4, 10, 896, trans_b=True, constant_b=True),
            1,
        ),
        (verbose(src="aBcd16b", prop="forward_training"), CONV, 1),
        (verbose(src="acdb"), Conv2d(CONV.input, CONV.weight, padding=1, layout="nhwc"), 1),
        (verbose().replace("v1,", "v1,1693533460193.346924,"), CONV, 1),
        (
            "[rank 0] dnnl_verbose,exec,cpu,convolution,jit,forward_inference,"
            f"src_f32::blocked:abcd:f0 wei_f32::blocked:Acdb8a:f0,,alg:direct,{SIZES},1.5",
            CONV,
            1,
        ),
        (verbose("matmul", "3x8x4:3x4x6:3x8x6", "abc", "acb"), Matmul(8, 6, 4, 3, False, True), 1),
        (verbose("matmul", "b3m8n6k4", "acb", "abc"), Matmul(8, 6, 4, 3, True), 1),
        (verbose("matmul", "8x4:4x6", "ab", "BA16a64b"), Matmul(8, 6, 4, constant_b=True), 1),
        (f"MIOpen(HIP): Command [LogCmdConvolution] {DRIVER} -m conv -g 1 -F 1 -t 1", CONV, 1),
        (
            "MIOpenDriver convbfp16 --batchsize 2 --in_channels 8 --in_h 9 --in_w 7 --in_d 1 "
            "--out_channels 4 --fil_h 3 --fil_w 1 --conv_stride_h 2 --conv_stride_d 0 "
            "--dilation_h 2 --group_count 2 --in_layout NHWC --spatial_dim 2 --forw 1",
            Conv2d((2, 8, 9, 7), (4, 4, 3, 1), (2, 1), 0, (2, 1), 2, "bfloat16", "nhwc"),
            1,
        ),
        (DRIVER.replace("-p 1 -q 1", "-z same -F 1"), CONV, 1),
        (
            "GemmTunableOp_float_TN,tn_768_36_128_ld_128_128_768,Gemm_Rocblas_-11,0.019",
            Matmul(36, 768, 128, trans_b=True),
            1,
        ),
        ("GemmAndBiasTunableOp_Half_NT,nt_5_6_7", Matmul(6, 5, 7, 1, True, False, "float16"), 1),
        ('"GemmStridedBatchedTunableOp_float_NN";"nn_5_6_7_B_9_ld_5_7_5"', Matmul(6, 5, 7, 9), 1),
    ],
)
def test_a_line_gives_its_problem(read, line, problem, count):
    workload = read(f"starting up\n{line}\nFPS: 1.4 | labels: bus, car\n")
    assert (workload.counts, workload.skipped) == ({problem: count}, {})


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"--dir=BWD_D\n{SIZES}", "backward pass"),
        (f"--cfg=u8s8u8 {SIZES}", "int8 convolution"),
        ("--deconv mb1ic3id8oc4kd2sd2", "3-D transposed convolution"),
        ("mb1ic3ih9oc8oh2kh3ph0", "convolution with negative padding"),
        ("--batch=shapes_other", "benchdnn --batch: name that file as well"),
        (verbose(prop="backward_weights"), "backward pass"),
        (mkldnn(name="jit_int8:avx512_core", src="nhwc"), "int8 convolution"),
        (mkldnn(name="gemm:blas", src="nhwc", wei="hwio_s8s8"), "int8 convolution"),
        (mkldnn(name="jit:avx512_common", wei="OIhw8i16o2i"), "int16 convolution"),
        (mkldnn().replace("forward_inference", "backward_data"), "backward pass"),
        (
            f"MIOpen(HIP): Command [LogCmdFindConvolution] {DRIVER} -F 1",
            "MIOpen's search for an algorithm",
        ),
        (verbose("matmul", "8x4:4x6", dtype="s8"), "int8 product"),
        (verbose("matmul", "8x4:4x6").replace("wei:f32", "wei:u4"), "float32 by int4 product"),
        (f"{DRIVER} -F 2", "backward pass"),
        (f"{DRIVER} -F 1".replace("conv", "convint8"), "int8 convolution"),
        ("ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_8_8_8_ld", "float8 product"),
        ("op,m,n,k,dtype\nmatmul,1,2,3,int8", "int8 matmul"),
        ('[{"op": "conv2d_backward"}]', "conv2d_backward"),
    ],
)
def test_an_unsupported_operation_is_counted_and_named(read, line, reason):
    workload = read(line)
    assert (workload.counts, workload.skipped) == ({}, {reason: 1})


@pytest.mark.parametrize(("flag", "backward"), [("", 2), ("-F 0", 2), ("-F 3", 1), ("-F 5", 1)])
def test_miopen_directions_are_a_mask(read, flag, backward):
    workload = read(f"{DRIVER} {flag}")
    assert (workload.counts, workload.skipped) == ({CONV: 1}, {"backward pass": backward})


def test_only_executions_count(read):
    others = [verbose().replace("exec", "create:cache_miss"), verbose("reorder", "8x3x3x3")]
    assert read("\n".join([*others, verbose(), f"# {SIZES}", verbose()])).counts == {CONV: 2}


@pytest.mark.parametrize("line", [verbose()[:-23], DRIVER[:-17], "mb1ic3ih9oc8kh3q7", "3x4:5x6"])
def test_a_damaged_line_is_named_and_never_guessed_at(read, line):
    workload = read(f"{SIZES}\n{line}")
    [reason] = workload.skipped
    assert workload.counts == {CONV: 1}
    assert reason.startswith("damaged line 2: ")
    with pytest.raises(DataError, match="line 1: "):
        read(line)


@given(*[st.integers(1, 4)] * 3, st.integers(0, 3), st.integers(0, 3), st.integers(13, 30))
def test_a_descriptor_keeps_its_output_size(taps, stride, dilation, before, after, size):
    problem = Conv2d(
        (1, 1, size, size), (1, 1, taps, taps), stride, [(before, after)] * 2, dilation
    )
    sizes = f"ih{size}oh{problem.output[2]}kh{taps}sh{stride}dh{dilation - 1}ph{before}"
    [(found, _)] = BenchdnnReader()(f"mb1ic1oc1{sizes}")
    assert (found.output, found.padding[0][0]) == (problem.output, before)
    assert found == problem or before != after


def test_a_log_made_by_pytorch(read):
    pytest.importorskip("torch")
    script = (
        "import torch; torch.conv2d(torch.ones(2, 8, 20, 31), torch.ones(6, 4, 3, 5), None, "
        "(2, 1), (1, 2), (1, 2), 2)"
    )
    environment = os.environ | {"ONEDNN_VERBOSE": "1"}
    log = subprocess.check_output([sys.executable, "-c", script], env=environment)
    if b"_verbose" not in log:
        pytest.skip("this PyTorch does not use oneDNN here")
    assert read(log).counts == {Conv2d((2, 8, 20, 31), (6, 4, 3, 5), (2, 1), (1, 2), (1, 2), 2): 1}


def test_a_log_is_streamed(tmp_path):
    with gzip.open(path := tmp_path / "run.log.gz", "wt") as log:
        log.writelines(f"{verbose()}{index}\n" for index in range(20_000))
    tracemalloc.start()
    counts, peak = read_workload(path).counts, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == {CONV: 20_000}
    assert peak < 1 << 20


@pytest.mark.parametrize("name", ["workload.json", "workload.csv"])
def test_saved_workloads_open_and_save_alike(name, tmp_path, read):
    workload, text = read_workload(SAMPLES / name), (SAMPLES / name).read_text()
    assert workload.counts == SAMPLE
    workload.save(tmp_path / name)
    assert (tmp_path / name).read_text() == text
    assert read("\ufeff\r\n" + text.replace("\n", "\r\n")).counts == SAMPLE


@pytest.mark.parametrize(
    "text",
    [
        "My layers\n\nOp;M;N;K;Count\nMatMul;2;3;4;1\n;;;;\nmatmul;2;3;4;\n",
        '{"problems": [{"op": "matmul", "m": 2, "n": 3, "k": 4, "count": 2.0}]}',
        '{"op": "matmul", "m": 2, "n": 3, "k": 4}\n' * 2,
        b"caf\xe9 \xff\n2x4:4x3\n2x4:4x3",
        "\x1b[32m2x4:4x3\x1b[0m\r\n\ufeff\t2x4:4x3  \r\n",
    ],
)
def test_files_as_people_write_them(read, text):
    assert read(text).counts == {Matmul(2, 3, 4): 2}


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "empty.log", "names no convolution or product"),
        ("op,m,n,k\nmatmul,2,x,4", "a.csv", "line 2: n=x is not a number"),
        ("op,m,n,k\nmatmull,2,3,4", "a.csv", "neither conv2d nor matmul"),
        ('[{"op": "matmul", "m": 2', "a.json", "as JSON"),
        ("[" * 100_000, "a.json", "as JSON"),
        ('[{"problem": {"op": "matmul"}, "count": -1}]', "a.json", "entry 1: .*count=-1"),
        (" ", "a.json", "it is empty"),
        ("[3]", "a.json", "entry 1: .*a problem is an object"),
        ("junk", "a.pt2", "as a torch.export archive"),
        ("junk", "a.pth", "torch.export.save"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, text, name, message):
    with pytest.raises(DataError, match=message):
        read(text, name)


def test_the_command_merges_files_and_keeps_notes_out_of_its_json(tmp_path):
    (log := tmp_path / "run.log").write_text(DRIVER)
    arguments = ["workload", str(log), str(log), "--layout", "nhwc"]
    result = CliRunner().invoke(command(), [*arguments, "--json"])
    problem = CONV.to_dict() | {"layout": "nhwc"}
    assert json.loads(result.stdout) == [{"problem": problem, "count": 2}]
    assert "skipped 2: backward pass" in result.stderr
    table = CliRunner().invoke(command(), arguments).stdout
    assert "2  100.0%  conv2d 1x8x20x30 * 16x8x3x3 pad 1 nhwc" in table
