"""What a user can see of the installed kernelpick, through its public interface alone."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import sys
from importlib import metadata
from unittest import mock

import kernelpick as kp

# The release documents these, but its `__all__` lacks them.
_UNLISTED = {"kernelpick": ("Client", "Workload", "read_workload", "record", "__version__")}


def command(*arguments):
    """Runs `kernelpick` in this process, and returns what it printed. A failure is a SystemExit."""
    (script,) = metadata.entry_points(group="console_scripts", name="kernelpick")
    with (
        mock.patch.object(sys, "argv", ["kernelpick", *map(str, arguments)]),
        mock.patch.dict(os.environ, COLUMNS="400"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            script.load()()
        except SystemExit as end:
            if end.code:
                raise
    return printed.getvalue()


def command_json(*arguments):
    return json.loads(command(*arguments, "--json"))


def problem_of(description):
    fields = dict(description)
    return {"conv2d": kp.Conv2d, "matmul": kp.Matmul}[fields.pop("op")](**fields)


def flags(*name):
    """The long and short options that a command's help lists."""
    text = re.sub(r"\x1b\[[\d;]*m", "", command(*name, "--help"))
    listed = re.findall(r"^\W*? (--[\w-]+)(?: +(-\w)\b)?", text, re.M)
    return sorted(flag for pair in listed for flag in pair if flag)


def parameters(function):
    """`[name, kind]` for each parameter, and then the repr of its default if it has one."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def public_names(module_name):
    """The parameters of each public function and method. None stands for any other attribute."""
    module, found = importlib.import_module(module_name), {}
    for name in sorted({*module.__all__, *_UNLISTED.get(module_name, ())}):
        value = getattr(module, name)
        # Users get plans from `plan`, and never construct one.
        constructed = dataclasses.is_dataclass(value) or name in ("Alternative", "Client")
        found[name] = parameters(value) if constructed or inspect.isroutine(value) else None
        if not inspect.isclass(value):
            continue
        for member in sorted({*vars(value), *inspect.get_annotations(value)}):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                is_method = inspect.isfunction(method) or inspect.ismethod(method)
                found[f"{name}.{member}"] = parameters(method) if is_method else None
    return found


def key_paths(value, path=""):
    """Where a JSON value has keys, as in `.choices[].kernel`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    # The keys under `excluded` are kernels' names, which differ between processors.
    fields = {} if path.endswith(".excluded") else value
    return {
        found
        for key, item in fields.items()
        for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))
    }


def answer_to(server, request):
    """The status, media type and JSON keys of the answer to `[method, path, body]`."""
    method, path, body = request
    content = body if isinstance(body, str | None) else json.dumps(body)
    response = server.http.request(method, path, content=content)
    media_type = response.headers.get("content-type", "").partition(";")[0]
    has_keys = media_type == "application/json" and path != "/openapi.json"
    keys = sorted(key_paths(response.json())) if has_keys else []
    return {"status": response.status_code, "type": media_type, "keys": keys}
