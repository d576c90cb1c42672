import os
import traceback

import pytest

from kernelpick.kernels.errors import ProblemError
from kernelpick.service.settings import Settings


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {f"KERNELPICK_{k}": v for k, v in variables.items()})
            return Settings.from_environment()

    return read


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "inference.example"])
def test_beyond_loopback_it_needs_a_key_or_the_flag(read, host):
    with pytest.raises(ProblemError, match="set KERNELPICK_API_KEY, or pass --no-auth"):
        read(HOST=host, API_KEY=" ")
    for name in ("API_KEY", "SELECT_KEY", "NO_AUTH"):
        assert read(HOST=host, **{name: "1"}).host == host


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("MAX_FLOPS", "2e9", 2e9),
        ("MAX_BATCH", " 1e3", 1000),
        ("MAX_BATCH", "", 4096),
        ("MAX_BODY_BYTES", "1_000_000", 10**6),
        ("LEARN", "True", True),
        ("LEARN", "OFF\n", False),
        ("PORT", "0", 0),
        ("PORT", "tcp://10.0.0.1:80", 8000),
        ("DEVICE", "CUDA", "cuda"),
        ("LOG_LEVEL", "Debug", "debug"),
        ("API_KEY", "old, New", ("old", "New")),
        ("API_KEY", '["1"]', ('["1"]',)),
        ("SELECT_KEY", "null", ("null",)),
    ],
)
def test_a_setting_is_read_as_people_write_it(read, name, text, value):
    found = getattr(read(**{name: text}), name.lower())
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "rule"),
    [
        ("PORT", "65536", "an integer from 0 to 65535"),
        ("WORKERS", "1.5", "an integer from 1 to 256"),
        ("WORKERS", "inf", "an integer from 1 to 256"),
        ("MAX_QUEUE", "0", f"an integer from 1 to {2**53}"),
        ("MAX_BODY_BYTES", "64MB", f"an integer from 1 to {2**53}"),
        ("POLL_S", "nan", "a number above zero"),
        ("TIMEOUT_S", "0", "a number above zero"),
        ("LEARN", "maybe", "one of 1, true, yes, on, 0, false, no, off"),
        ("DEVICE", "cpus", "one of cpu, cuda"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_and_rule(read, name, text, rule):
    with pytest.raises(ProblemError) as refusal:
        read(**{name: text})
    variable = f"KERNELPICK_{name}"
    assert str(refusal.value) == f"cannot serve with {variable}={text!r}: {variable} must be {rule}"
    assert refusal.value.field == variable


@pytest.mark.parametrize("text", ["hush,", "hush hush", "hush\u201d"])
def test_a_key_is_never_shown(read, text):
    with pytest.raises(ProblemError, match="KERNELPICK_API_KEY must be keys of visible") as refusal:
        read(API_KEY=text)
    assert "hush" not in "".join(traceback.format_exception(refusal.value))
    assert "hush" not in repr(read(API_KEY="hush", SELECT_KEY="hush"))
