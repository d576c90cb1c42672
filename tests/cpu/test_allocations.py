"""What a plan's call allocates, in Python and in C++ alike."""

import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import ctypes, json
import numpy as np
import kernelpick as kp

allocated = ctypes.CDLL(None).allocated_bytes
allocated.restype = ctypes.c_size_t

def cost(call):
    before = allocated()
    result = call()
    return allocated() - before, result

ones = lambda *shape: np.ones(shape, np.float32)
layer = kp.Conv2d((1, 32, 28, 28), (32, 32, 3, 3), padding=1)
product = kp.Matmul(30, 200, 300, constant_b=True)
costs = {}
for problem, weight, x in (
    (layer, ones(*layer.weight), ones(*layer.input)),
    (product, ones(300, 200), ones(30, 300)),
):
    for name in kp.candidates(problem, max_error=1):
        if ".vendor." not in name:
            planning, plan = cost(lambda: kp.plan(problem, weight, kernel=name, max_error=1))
            plan(x)
            calling, y = cost(lambda: plan(x))
            costs[name] = planning / weight.nbytes, calling - y.nbytes
print(json.dumps(costs))
"""


def test_a_call_allocates_only_its_output(tmp_path):
    counter, source = tmp_path / "counter.so", Path(__file__).with_name("count_allocations.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", "-o", counter, source], check=True)
    settings = os.environ | {"LD_PRELOAD": str(counter)}
    costs = json.loads(subprocess.check_output([sys.executable, "-P", "-c", PROGRAM], env=settings))
    assert len(costs) > 20
    for name, (weights_kept, beyond_output) in costs.items():
        assert weights_kept >= 0.5, f"the counter missed what C++ allocated for {name}"
        assert 0 <= beyond_output < 4096, name
