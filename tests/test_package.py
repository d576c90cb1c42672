"""What importing the package gives, to a program and to a type checker."""

import ast
import inspect
import subprocess
import sys

import kernelpick as kp


def test_every_public_name_is_there_and_is_listed():
    assert [name for name in kp.__all__ if not hasattr(kp, name) or name not in dir(kp)] == []


def test_type_checkers_see_an_import_of_every_public_name():
    tree = ast.parse(inspect.getsource(kp))
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    assert set(kp.__all__) <= {alias.name for node in imports for alias in node.names}


def test_importing_loads_no_large_library():
    code = "import sys, kernelpick; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True)
    names = {part for module in loaded.split() for part in module.split(".")}
    assert "numpy" in names
    assert not names & {"xgboost", "sklearn", "fastapi", "httpx", "sqlalchemy", "torch", "onnx"}
