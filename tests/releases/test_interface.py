"""All that a release offered is still there. More may be."""

import functools
import importlib
import inspect

import pytest
from public_interface import answer_to, command_json, flags, key_paths, parameters

_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_calls(then, now):
    """Why a call that was right for the parameters `then` may mean something else `now`."""
    today = {name: (index, kind, default) for index, (name, kind, *default) in enumerate(now)}
    for index, (name, kind, *default) in enumerate(then):
        if name not in today:
            yield f"{name} is gone"
            continue
        new_index, new_kind, new_default = today.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {new_kind}"
        if kind in _BY_POSITION and new_index != index:
            yield f"{name} has moved"
        if default and new_default != default:
            yield f"{name} has another default"
    for name, (_, kind, default) in today.items():
        if not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("later", "faults"),
    [
        (lambda a, b=1, new=0, c=2: 0, []),
        (lambda a, *, c=2: 0, ["b is gone"]),
        (lambda a, *, b=1, c=2: 0, ["b is now KEYWORD_ONLY"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, b=1, *, c=3: 0, ["c has another default"]),
        (lambda a, b=1, *, c=2, new: 0, ["new is new and required"]),
    ],
)
def test_signatures_are_compared_as_callers_see_them(later, faults):
    assert list(broken_calls(parameters(lambda a, b=1, *, c=2: 0), parameters(later))) == faults


def has_member(owner, name):
    """An instance's attributes count if its class declares them."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(base) for base in getattr(owner, "__mro__", ())
    )


@pytest.mark.parametrize("module_name", ["kernelpick", "kernelpick.torch"])
def test_python_names(release, module_name):
    module, faults = importlib.import_module(module_name), []
    for path, then in release.interface["python"][module_name].items():
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, module)
        if not has_member(owner, name):
            faults.append(f"{path} is gone")
        elif then is not None:
            now = parameters(getattr(owner, name))
            faults += (f"{path}: {fault}" for fault in broken_calls(then, now))
    assert faults == []


def test_commands_and_flags(release):
    for name, then in release.interface["flags"].items():
        assert set(then) <= set(flags(*name.split())), name


def test_the_keys_that_commands_print(release):
    for arguments, then in release.interface["listings"]:
        assert set(then) <= key_paths(command_json(*arguments)), arguments


def test_kernel_names(release):
    now = {(k["name"], k["op"], k["backend"]) for k in command_json("kernels")}
    then = {(name, k["op"], k["backend"]) for name, k in release.interface["kernels"].items()}
    assert then <= now


def test_routes_and_metrics(release, old_service):
    for request, then in release.interface["routes"]:
        now = answer_to(old_service, request)
        assert (now["status"], now["type"]) == (then["status"], then["type"]), request
        assert set(then["keys"]) <= set(now["keys"]), request
    exposed = old_service.http.get("/metrics").text
    assert [m for m in release.interface["metrics"] if f"# TYPE {m}\n" not in exposed] == []
