"""The service's runs on a GPU, without the processes around them."""

import json

import numpy as np


def test_a_request_runs_on_the_gpu_that_it_names(world, tmp_path, monkeypatch):
    from servers import tensors

    from kernelpick.service.jobs.frames import Job
    from kernelpick.service.jobs.inference import Inference
    from kernelpick.service.learning.run_lock import FOLDER_VARIABLE
    from kernelpick.service.settings import Settings

    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(Inference, "_watch", lambda *_: None)  # Its thread would never end.
    inference, rng = Inference(Settings()), np.random.default_rng(0)

    def run(op, parameters, **arrays):
        request = {"inputs": tensors(**arrays), "parameters": {"device": "cuda", **parameters}}
        body = json.dumps(request).encode()
        reply, ran = inference.infer(Job("infer", {"op": op}, {}, len(body)), body)
        assert ran.kernel.startswith("cuda.")
        (y,) = json.loads(reply.body)["outputs"]
        return np.reshape(y["data"], y["shape"])

    a, b = rng.standard_normal((2, 1, 5, 4), np.float32), rng.standard_normal((3, 4, 6), np.float32)
    np.testing.assert_allclose(run("matmul", {}, a=a, b=b), a @ b, atol=1e-5)
    weight, bias = b[0].T.reshape(6, 4, 1, 1), b[1, 0]
    y = run("conv2d", {"channels_last": True}, x=a, weight=weight, bias=bias)
    np.testing.assert_allclose(y, a @ b[0] + bias, atol=1e-5)
