import subprocess
import sys

from servers import Server


def test_schemathesis_finds_no_server_error(tmp_path):
    checks = "not_a_server_error,response_schema_conformance"
    with Server(tmp_path / "home", max_output_bytes=10**6) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        options = ["--checks", checks, "--max-examples", "25", "--seed", "1", "--no-color"]
        options += ["--phases", "examples,coverage,fuzzing", "--generation-database", "none"]
        options += ["--suppress-health-check", "all", "--request-timeout", "300"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr
        assert server.metric("requests_total") > 500
        assert server.metric("runs_total") > 0
