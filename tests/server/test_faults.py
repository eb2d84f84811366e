"""The server, and the parts that it shares with other runs, when something unforeseen happens."""

import asyncio
import gc
import hashlib
import os
import socket

import pytest
from support import wait_until
from support.servers import Served

from covey.coordinator.run import rare_collections
from covey.server.runs import Runs
from covey.server.state import State
from covey.store.mailbox import answer_requests


@pytest.mark.slow
def test_no_body_or_query_is_a_fault_of_the_servers(server, project):
    project.run("--", "true")
    client = server.http()
    bodies = [
        b'{"x":' + b"[" * 200_000,
        b'{"name":' * 50_000,
        b'{"name":"\xff","match":["\xff"],"right":"\xff","key":"\xff"}',
        b'{"name":"\\ud800","match":["\\ud800"]}',
        b'{"priority":' + b"9" * 5000 + b"}",
    ]
    for route in ("POST runs", "PATCH runs/1", "POST runs/1/stop", "PUT runs/1/shares/reader"):
        method, path = route.split()
        for body in bodies:
            answer = client.request(
                method, f"/api/v1/{path}", content=body, headers={"content-type": "application/json"}
            )
            assert 400 <= answer.status_code < 500, (route, body[:20], answer.text)
    huge = "9" * 30
    for path in (
        f"runs?before={huge}",
        f"runs?before=-{huge}",
        f"runs/{huge}",
        "runs/1/results?id=%ff%00",
        "runs?owner=%ff",
    ):
        assert client.get(f"/api/v1/{path}").status_code < 500, path
    assert client.get(f"/?before={huge}").status_code < 500


@pytest.mark.slow
def test_an_upload_that_a_stop_cuts_off_is_told_to_try_again(server):
    digest = hashlib.sha256(bytes(2000)).hexdigest()
    head = f"PUT /api/v1/files/{digest} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.tokens['owner']}\r\n"
    with socket.create_connection(("127.0.0.1", int(server.port))) as connection:
        connection.sendall(head.encode() + b"Content-Length: 2000\r\n\r\n" + bytes(1000))
        wait_until(lambda: [*server.state.glob("users/1/files/partial-*")])
        server.stop()
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 503") and answer.endswith(b"the server is stopping\n")
    assert not [*server.state.glob("users/1/files/*")]
    server.start()


@pytest.mark.slow
def test_a_run_ends_even_if_the_server_meets_a_fault_of_its_own(project, monkeypatch, capsys):
    with Served(project, monkeypatch, "--trust-users") as server:
        server.detach("--", "sleep", "60")
        project.wait_for("sleep")

    async def faulty(*_):
        raise KeyError("unforeseen")

    async def take_up():
        runs = Runs(State(str(server.state)), None, None, ended.append)
        runs.take_up()
        await runs.active[1].task
        assert not runs.active

    ended = []
    monkeypatch.setattr(Runs, "_stretch", faulty)
    asyncio.run(take_up())
    assert ended == [1] and "KeyError: 'unforeseen'" in capsys.readouterr().err
    server.start()
    try:
        run = server.connect().open_run(1)
    finally:
        server.stop()
    assert run.state != "running" and not run.ok and "a fault of its own" in run.problem


def test_a_failure_while_a_request_is_carried_out_is_not_swallowed(tmp_path):
    (tmp_path / "request-1").write_bytes(b"stop")

    def answer(_request):
        os.close(-1)

    with pytest.raises(OSError, match="Bad file descriptor"):
        answer_requests(str(tmp_path), answer)


def test_overlapping_runs_leave_the_collector_as_they_found_it():
    usual = gc.get_threshold()
    first = rare_collections()
    first.__enter__()
    with rare_collections():
        first.__exit__(None, None, None)
        assert gc.get_threshold()[0] > usual[0]
    assert gc.get_threshold() == usual
