"""The 16-bit instructions of this processor against the emulations that stand in for them."""

import subprocess
from pathlib import Path

import pytest

from kernelpick import _native

ROOT = Path(__file__).parents[2]
FLAGS = {"sse2": [], "avx2": ["-mavx2"], "avx512": ["-mavx512f", "-mavx512bw"]}
CAPABILITIES = {
    "sse2": {},
    "avx2": {"avx_vnni": "vpdpwssd"},
    "avx512": {"avx512_vnni": "vpdpwssd", "avx512_bf16": "vdpbf16ps"},
}


@pytest.mark.parametrize("isa", [isa for isa in _native.HOST_INSTRUCTION_SETS if isa in FLAGS])
def test_each_instruction_agrees_with_its_emulation(isa, tmp_path):
    source, program = Path(__file__).with_name("dots.cpp"), tmp_path / "dots"
    folders = [f"-I{ROOT}", f"-I{ROOT / 'kernels/cpu/native'}"]
    options = ["-std=c++17", "-O1", f"-DKP_ISA={isa}", *FLAGS[isa], *folders]
    subprocess.run(["g++", *options, source, "-o", program], check=True)
    present = [
        name for needed, name in CAPABILITIES[isa].items() if needed in _native.HOST_CAPABILITIES
    ]
    assert subprocess.check_output([program], text=True).split() == ["pmaddwd", *present]
