"""The service's runs on a GPU, without the processes around them."""

import json

import numpy as np
import pytest
import zoo

from kernelpick.kernels.errors import KernelpickWarning, NoKernelError


@pytest.fixture
def run(api, world, tmp_path, monkeypatch):
    from servers import tensors

    from kernelpick.service.jobs.frames import Job
    from kernelpick.service.jobs.inference import Inference
    from kernelpick.service.learning.run_lock import FOLDER_VARIABLE
    from kernelpick.service.settings import Settings

    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(Inference, "_watch", lambda *_: None)  # Its thread would never end.
    inference = Inference(Settings())

    def run(op, parameters, **arrays):
        request = {"inputs": tensors(**arrays), "parameters": {"device": "cuda", **parameters}}
        body = json.dumps(request).encode()
        reply, ran = inference.infer(Job("infer", {"op": op}, {}, len(body)), body)
        assert ran.kernel.startswith("cuda.")
        (y,) = json.loads(reply.body)["outputs"]
        return np.reshape(y["data"], y["shape"])

    return run


def test_a_request_runs_on_the_gpu_that_it_names(run):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 1, 5, 4), np.float32), rng.standard_normal((3, 4, 6), np.float32)
    np.testing.assert_allclose(run("matmul", {}, a=a, b=b), a @ b, atol=1e-5)
    weight, bias = b[0].T.reshape(6, 4, 1, 1), b[1, 0]
    y = run("conv2d", {"channels_last": True}, x=a, weight=weight, bias=bias)
    np.testing.assert_allclose(y, a @ b[0] + bias, atol=1e-5)


def test_a_kernel_that_fails_its_first_check_serves_no_request(run, monkeypatch):
    a, first = np.ones((8, 8), np.float32), "cuda.vendor.cublas"
    monkeypatch.setitem(vars(zoo.KERNELS[first]), "first_trial", lambda problem, device: problem)
    monkeypatch.setitem(vars(zoo.KERNELS[first]), "prepare", lambda *_: lambda a, b, c: c)
    with pytest.warns(KernelpickWarning, match=f"passing over {first}"):
        np.testing.assert_array_equal(run("matmul", {}, a=a, b=a), a @ a)
    with pytest.raises(NoKernelError, match="failed its first check"):
        run("matmul", {"kernel": first}, a=a, b=a)
