"""Clients that stall are cut off, and those that are only idle or busy are not."""

import contextlib
import json
import select
import socket
import time

import pytest
from servers import PATIENCE_S, Server, eventually

TIMEOUT_S = 0.5
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"
UNFINISHED = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\nX-Padding: "


def posting(length):
    return b"POST /v1/select HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def impatient(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("impatient")
    with Server(home, timeout_s=TIMEOUT_S, workers=request.param) as server:
        yield server
    assert [line for line in server.log() if json.loads(line)["level"] == "error"] == []


def connect(server, first=b""):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE_S)
    connection.sendall(first)
    return connection


def response(connection):
    """Its status and its JSON."""
    data = b""
    while not data.endswith(b"}"):
        piece = connection.recv(4096)
        assert piece, "the connection was closed"
        data += piece
    return int(data.split()[1]), json.loads(data.partition(b"\r\n\r\n")[2])


def assert_cut_off(connection, trickle):
    """It waits less than the 75 s after which any idle connection is closed."""
    deadline = time.monotonic() + 60
    with contextlib.suppress(ConnectionError):
        while not (select.select([connection], [], [], 0.05)[0] and not connection.recv(4096)):
            assert time.monotonic() < deadline, "the connection is still open"
            connection.sendall(trickle)


@pytest.mark.parametrize(
    ("answered", "first", "trickle"),
    [
        pytest.param(b"", b"", b"", id="nothing"),
        pytest.param(b"", UNFINISHED, b"x", id="a header, slowly"),
        pytest.param(LIVE, UNFINISHED, b"x", id="the second request's header, slowly"),
        pytest.param(LIVE, b"", b"\r\n", id="blank lines between requests"),
        pytest.param(posting(10**9), b"", b"x", id="a refused body, slowly"),
    ],
)
def test_a_connection_that_brings_no_request_is_closed(impatient, answered, first, trickle):
    with connect(impatient, answered) as connection:
        if answered:
            response(connection)
        connection.sendall(first)
        assert_cut_off(connection, trickle)


@pytest.mark.parametrize(("sent", "part"), [(UNFINISHED, "headers"), (posting(9), "body")])
def test_a_request_that_stalls_is_told_so(impatient, sent, part):
    with connect(impatient, sent) as connection:
        status, refusal = response(connection)
    assert (status, refusal["error"]) == (408, f"the {part} did not arrive within {TIMEOUT_S} s")


def test_a_connection_may_be_idle_between_requests(impatient):
    with connect(impatient, LIVE) as connection:
        assert response(connection)[0] == 200
        time.sleep(2 * TIMEOUT_S)
        connection.sendall(LIVE)
        assert response(connection)[0] == 200


def test_endless_headers_are_refused(server):
    with connect(server, UNFINISHED) as connection:
        assert_cut_off(connection, b"x" * 30_000)
    assert server.events("connection closed")[-1]["status"] == 431
    assert server.http.get("/v2", headers={"x-padding": "x" * 60_000}).status_code == 200


def test_a_client_that_never_reads_its_answers_is_cut_off(impatient):
    """The answers outgrow what the sockets hold, so the service has to wait."""
    path = "/openapi.json"
    count = 20_000_000 // len(impatient.http.get(path).content)
    with connect(impatient, f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode() * count) as client:
        said = f"the answer was not read within {TIMEOUT_S} s"
        eventually(lambda: said in [e["error"] for e in impatient.events("connection closed")])
        assert_cut_off(client, b"")
