"""OpenMP's binding must not put the service's processes on one CPU."""

import os
import sys

import numpy as np
import pytest
from servers import Server, eventually


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these masks")
def test_every_process_keeps_every_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    with Server(tmp_path, "--workers", "2") as server:
        assert server.infer("matmul", a=np.ones((2, 2), "f"), b=np.ones((2, 2), "f")).is_success
        workers = server.children()
        [job] = [child for worker in workers for child in server.children(worker)]
        family = [server.process.pid, *workers, job]
        eventually(lambda: all(os.sched_getaffinity(p) == os.sched_getaffinity(0) for p in family))
