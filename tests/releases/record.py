"""Writes a release's folder. README.md says how to run it."""

import contextlib
import csv
import dataclasses
import itertools
import json
import os
import re
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np
import public_interface as user
from servers import Server, eventually, tensors

import kernelpick as kp

MADE_UP = "made-up-gpu"

# Between them, these give every field of a problem a value other than its default.
TIMED = [
    kp.Conv2d((1, 16, 12, 12), (16, 16, 3, 3), padding=1, layout="nhwc"),
    kp.Conv2d((2, 8, 11, 9), (12, 4, 3, 2), (2, 1), ((1, 0), (2, 1)), dilation=(1, 2), groups=2),
    kp.Conv2d((1, 8, 8, 8), (8, 8, 3, 3), dtype="float64", layout="nhwc", max_pool=True),
    kp.Matmul(24, 32, 16),
    kp.Matmul(5, 6, 7, batch=8, trans_a=True, dtype="float16"),
    kp.Matmul(4, 48, 40, trans_b=True, constant_b=True),
]
UNTIMED = [
    kp.Conv2d((1, 24, 14, 14), (24, 24, 3, 3), padding=1, layout="nhwc"),
    kp.Conv2d((4, 96, 28, 28), (48, 96, 1, 1), stride=2),
    kp.Matmul(20, 20, 20),
    kp.Matmul(700, 500, 300, trans_b=True),
]
DENIED_HERE = kp.Matmul(30, 20, 10)
PINNED = kp.Matmul(9, 8, 7)
WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
BIAS = np.arange(4, dtype=np.float32)


def write_made_up_timings(path):
    """`small` starts sooner, `large` is faster on big problems, and `broken` fails on one."""
    workload = kp.Workload()
    for problem in TIMED:
        workload.add(problem)
    for size, batch in itertools.product((16, 64, 256, 512), (1, 8)):
        workload.add(kp.Matmul(size, size, size, batch=batch))
        workload.add(dataclasses.replace(TIMED[0], input=(batch, 16, size // 2, size // 2)))
    workload.save(path)
    with path.open(newline="") as file:
        described = list(csv.DictReader(file))
    rows = []
    for problem, cells in zip(workload.counts, described, strict=True):
        cells |= {"device": MADE_UP, "network": f"net-{len(rows) % 3}", "failure": ""}
        work = problem.flops / 1e9
        for kernel, ms, scratch in (("small", 0.01 + 4 * work, 0), ("large", 0.03 + work, 4096)):
            rows.append(cells | {"kernel": kernel, "time_ms": ms, "workspace_bytes": scratch})
    rows.append(rows[0] | {"kernel": "broken", "time_ms": "", "failure": '=it said "no", à 2'})
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def store_timings_models_and_rules(folder, scratch):
    workload = kp.Workload()
    for count, problem in enumerate(TIMED, 1):
        workload.add(problem, count)
    for name in ("workload.json", "workload.csv"):
        workload.save(folder / name)
    user.command("profile", folder / "workload.json", "--budget", 600)
    write_made_up_timings(scratch / "made-up.csv")
    user.command("import", scratch / "made-up.csv")
    # The second model of the made-up device is set aside, so that both states are stored.
    for device in ("cpu", MADE_UP, MADE_UP):
        user.command("train", "--device", device)
    user.command("rollback", 1, "--device", MADE_UP)
    kp.reload()
    for device, pattern in (("cpu", "*.winograd.*"), (MADE_UP, "broken")):
        kp.pin(PINNED, kp.select(PINNED, device).alternatives[0].kernel, device)
        kp.deny(kp.select(DENIED_HERE, device).kernel, DENIED_HERE, device)
        kp.deny(pattern, device=device)
    kp.freeze(UNTIMED, folder / "cpu.plan.json")
    kp.freeze(UNTIMED, folder / "made-up.plan.json", MADE_UP)
    user.command("export", folder / "timings.csv")
    return [{"problem": p.to_dict(), "count": n} for p, n in workload.counts.items()]


def store_weights_and_demand(folder, server, devices):
    upload = {"inputs": tensors(b=WEIGHT, bias=BIAS)}
    stored = server.http.post("/v1/weights", json=upload).json()
    asked = [(device, p) for device in devices for p in (TIMED[1], TIMED[1], TIMED[5])]
    for device, problem in asked:
        server.select(problem.to_dict(), device=device).raise_for_status()

    def demand():
        rows = server.http.get("/v1/demand").json()["problems"]
        return [{key: row[key] for key in ("device", "problem", "requests")} for row in rows]

    eventually(lambda: sum(row["requests"] for row in demand()) == len(asked))
    model = server.http.get("/v1/models/download", params={"device": MADE_UP})
    (folder / "made-up.model.json.gz").write_bytes(model.content)
    weights = {"id": stored["id"], "b": WEIGHT.tolist(), "bias": BIAS.tolist()}
    return {"weights": weights, "demand": demand()}


def device_contents(name):
    problems = [*TIMED, *UNTIMED, DENIED_HERE, PINNED]
    return {
        "description": next(d for d in user.command_json("devices") if d["name"] == name),
        "rules": user.command_json("rules", "--device", name),
        "models": user.command_json("models", "--device", name),
        "choices": [{"problem": p.to_dict()} | kp.select(p, name).to_dict() for p in problems],
    }


def requests(weights_id):
    layer, of_device = UNTIMED[0].to_dict(), f"?device={MADE_UP}"
    limits = {"max_workspace": 1 << 30, "max_error": 1e-3, "exact": True}
    options = {"device": "cpu", "one_shot": True, "vendor": False, "max_alternatives": 1} | limits
    image = np.ones((1, 2, 2, 1), np.float32)
    geometry = {"stride": 1, "stride_h": 1, "stride_w": 1, "groups": 1, "max_pool": False}
    geometry |= {"dilation": 1, "dilation_h": 1, "dilation_w": 1, "padding": 0, "layout": "nhwc"}
    geometry |= {"pad_h": 0, "pad_w": 0, "pad_bottom": 0, "pad_right": 0, "channels_last": True}
    run = {"activation": "relu", "device": "cpu"} | limits
    convolution = {"inputs": tensors(x=image, weight=image[:, :1]), "parameters": geometry | run}
    product = {"inputs": tensors(a=WEIGHT.T, b=WEIGHT), "parameters": run}
    models = [f"/v2/models/{op}{at}" for op in ("conv2d", "matmul") for at in ("", "/versions/1")]
    pages = [
        *("/", "/metrics", "/openapi.json", "/v2", "/v2/health/live", "/v2/health/ready"),
        *(model + suffix for model in models for suffix in ("", "/ready")),
        *("/v1/devices", "/v1/kernels", "/v1/models", "/v1/weights", "/v1/rules?device=absent"),
        *(f"/v1/{route}{of_device}" for route in ("models/download", "timings", "rules")),
        f"/v1/demand{of_device}&limit=5",
    ]
    timings = "device,op,m,n,k,kernel,time_ms\nmade-up-too,matmul,8,8,8,only,1\n"
    return [
        *(["GET", page, None] for page in pages),
        ["POST", "/v1/select", {"problem": layer, "explain": True} | options],
        ["POST", "/v1/select", {"problem": layer | {"groups": 5}}],
        ["POST", "/v1/select/batch", {"problems": [layer]} | options],
        *(["POST", f"{m}/infer", product if "matmul" in m else convolution] for m in models),
        ["POST", "/v1/timings?replace=true", timings],
        ["POST", "/v1/weights", {"inputs": tensors(b=WEIGHT)}],
        ["DELETE", f"/v1/weights/{weights_id}", None],
    ]


def interface(server, weights_id):
    commands = re.findall(r"^│ (\w+)", user.command("--help"), re.M)
    problem = json.dumps(UNTIMED[0].to_dict())
    routes = [[request, user.answer_to(server, request)] for request in requests(weights_id)]
    metrics = re.findall(r"^# TYPE (kernelpick_.*)", server.http.get("/metrics").text, re.M)
    listings = [["devices"], ["kernels"], ["select", problem, "--explain"]]
    return {
        "python": {name: user.public_names(name) for name in ("kernelpick", "kernelpick.torch")},
        "flags": {"": user.flags()} | {name: user.flags(name) for name in commands},
        "listings": [[c, sorted(user.key_paths(user.command_json(*c)))] for c in listings],
        "routes": routes,
        "metrics": [metric for metric in metrics if "_created" not in metric],
        "kernels": {
            kernel["name"]: {key: kernel[key] for key in ("op", "backend", "version")}
            for kernel in user.command_json("kernels")
        },
    }


def save(path, value, depth):
    """As JSON in which whatever lies `depth` levels down takes one line."""

    def text(value, level):
        if level == depth or not value or not isinstance(value, dict | list):
            return json.dumps(value)
        if isinstance(value, list):
            brackets, items = "[]", [text(item, level + 1) for item in value]
        else:
            brackets, items = "{}", [f'"{k}": {text(v, level + 1)}' for k, v in value.items()]
        lines = ",".join(f"\n{' ' * (level + 1)}{item}" for item in items)
        return f"{brackets[0]}{lines}\n{' ' * level}{brackets[1]}"

    path.write_text(text(value, 0) + "\n")


def main(folder, home):
    os.environ["KERNELPICK_HOME"] = str(home)
    folder.mkdir(exist_ok=True)
    contents = {"workload": store_timings_models_and_rules(folder, home)}
    devices = [kp.select(PINNED).device, MADE_UP]
    contents["devices"] = {name: device_contents(name) for name in devices}
    with Server(home) as server:
        contents |= store_weights_and_demand(folder, server, devices)
        with (
            contextlib.closing(sqlite3.connect(home / "kernelpick.db")) as database,
            contextlib.closing(sqlite3.connect(folder / "kernelpick.db")) as copy,
        ):
            database.backup(copy)
        save(folder / "interface.json", interface(server, contents["weights"]["id"]), depth=3)
    save(folder / "contents.json", contents, depth=4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
