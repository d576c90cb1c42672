"""`kernelpick serve` on a free port of loopback, and requests for it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from kernelpick.service.learning.run_lock import RunLock

PATIENCE_S = 300
DATATYPES = {"float32": "FP32", "float64": "FP64", "float16": "FP16", "bfloat16": "BF16"}
LAYER = {"op": "conv2d", "input": [1, 64, 56, 56], "weight": [64, 64, 3, 3], "padding": 1}


def eventually(probe):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def read_if_alive(path):
    """A file in /proc, or "" if its process or thread has ended, which it may do at any moment."""
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def tensors(**arrays):
    return [
        {"name": name, "shape": a.shape, "datatype": DATATYPES[a.dtype.name], "data": a.tolist()}
        for name, a in arrays.items()
    ]


def timings_csv(device, sizes, winner="fast"):
    """Made-up times for two made-up kernels on square products: `winner` wins the larger half."""
    rows = [
        f"{device},matmul,{m},{m},{m},{kernel},{m * (1 if (kernel == winner) == (m > 100) else 2)}"
        for m in sizes
        for kernel in ("fast", "slow")
    ]
    return "\n".join(["device,op,m,n,k,kernel,time_ms", *rows])


def square(size):
    return {"op": "matmul", "m": size, "n": size, "k": size}


def output(response):
    assert response.status_code == 200, response.text
    (y,) = response.json()["outputs"]
    return np.array(y["data"], np.float64).reshape(y["shape"])


class Server(contextlib.AbstractContextManager):
    """`settings` go into the environment, as KERNELPICK_ and their names."""

    def __init__(self, home, *arguments, python=sys.executable, **settings):
        home.mkdir(exist_ok=True)
        self.home, self._log = home, home / f"serve-{time.monotonic_ns()}.log"
        environment = {k: v for k, v in os.environ.items() if k != "KERNELPICK_DB"}
        environment["TMPDIR"] = str(home)
        for name, value in ({"home": home, "poll_s": 0.1} | settings).items():
            environment[f"KERNELPICK_{name.upper()}"] = str(value)
        command = [python, "-m", "kernelpick", "serve", "--port", "0", *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stderr=log)
        self.http = httpx.Client(timeout=PATIENCE_S, trust_env=False)
        try:
            self.url = self.http.base_url = eventually(lambda: self.events("serving"))[0]["url"]
            eventually(self._ready)
        except BaseException:
            self.__exit__()
            raise

    def _ready(self):
        with contextlib.suppress(httpx.ConnectError):
            return self.http.get("/v2/health/ready").is_success

    def __exit__(self, *_):
        self.http.close()
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(PATIENCE_S)

    def log(self):
        return self._log.read_text().split("\n")[:-1]

    def events(self, name):
        lines = self.log()
        assert self.process.poll() in (None, 0, -signal.SIGKILL), "\n".join(lines)
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if event["event"] == name]

    def run_lock(self):
        """While the test holds it, kernel runs wait."""
        return RunLock(next(self.home.glob("kernelpick-*")))

    def children(self, pid=None):
        tasks = Path(f"/proc/{pid or self.process.pid}/task").iterdir()
        return [int(child) for task in tasks for child in read_if_alive(task / "children").split()]

    def select(self, problem=LAYER, **options):
        return self.http.post("/v1/select", json={"problem": problem, **options})

    def infer(self, op, parameters=None, **arrays):
        body = {"inputs": tensors(**arrays), "parameters": parameters or {}}
        return self.http.post(f"/v2/models/{op}/infer", content=json.dumps(body))

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"kernelpick_{name}" and labels.items() <= sample.labels.items()
        )
