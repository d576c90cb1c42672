"""What can be checked of the images without an engine: that they fit the product."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml
from requirements import requirements

from kernelpick.service.settings import Settings, variable

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S))
SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]


def test_the_images_that_compose_builds_exist_and_do_not_run_as_root():
    targets = {service["build"]["target"] for service in SERVICES.values() if "build" in service}
    assert targets == {"cpu", "cuda"}
    for target in targets:
        assert re.findall(r"^USER (.*)", STAGES[target], re.M) == ["10001"]


def test_they_install_extras_that_exist_and_an_xgboost_without_cuda():
    (extra,) = re.findall(r"requirements.py (\w+)", DOCKERFILE)
    lines = requirements([extra, re.search(r"^ARG CUDA=(.*)", DOCKERFILE, re.M)[1]])
    names = {re.match(r"[\w-]+", line)[0] for line in lines}
    assert {"fastapi", "psycopg", "cupy-cuda13x", "xgboost-cpu"} <= names
    assert "xgboost" not in names


def test_they_name_only_settings_that_exist():
    known = {*map(variable, Settings.model_fields), "KERNELPICK_HOME", "KERNELPICK_DB"}
    assert set(re.findall(r"KERNELPICK_\w+", DOCKERFILE + json.dumps(SERVICES))) <= known


def test_the_bundled_image_reads_the_file_that_it_copies_and_checks_it(tmp_path):
    text = (ROOT / "docker/bundled.Dockerfile").read_text()
    name, path = re.search(r"^ENV (\w+)=(.*)", text, re.M).groups()
    assert re.search(r"^COPY .* (\S+)$", text, re.M)[1] == path
    (tmp_path / "damaged").write_bytes(b"damaged")
    check = [sys.executable, "-m", *json.loads(re.search(r"^RUN (.*)", text, re.M)[1])]
    environment = os.environ | {name: str(tmp_path / "damaged")}
    ended = subprocess.run(check, env=environment, capture_output=True, text=True)
    assert ended.returncode == 1 and "cannot read the bundle" in ended.stderr


def test_compose_publishes_only_the_service_and_only_on_loopback():
    assert "ports" not in SERVICES["database"]
    for name in ("cpu", "cuda"):
        assert all(port.startswith("127.0.0.1:") for port in SERVICES[name]["ports"])


def test_the_health_check_passes_against_a_service(server):
    _, *arguments = json.loads(re.search(r"^ +CMD (.*)", DOCKERFILE, re.M)[1])
    environment = {"KERNELPICK_PORT": str(server.http.base_url.port)}
    before = server.metric("requests_total", route="/v2/health/ready")
    subprocess.run([sys.executable, *arguments], env=environment, check=True)
    assert server.metric("requests_total", route="/v2/health/ready") == before + 1
