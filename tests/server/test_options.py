"""The options of `covey serve`: its limits, what it keeps, and where it listens."""

import contextlib
import hashlib
import os
import re
import sqlite3
import ssl

import pytest
from support import wait_until
from support.servers import Served, shared_server, write_certificate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with shared_server(
        tmp_path_factory, "--max-tasks", "5", "--max-upload", "1M", "--max-runs", "1", "--max-rate", "20"
    ) as server:
        yield server


@pytest.fixture
def server(module_server, project, monkeypatch):
    with module_server.lent_to(project, monkeypatch) as server:
        yield server


def refusal_of_run(server, user, *arguments):
    return server.act_as(user).refusal("run", "--on", server.url, *arguments, "--", "true")


def test_local_slots_run_only_an_admins_tasks(server):
    assert "so only admins may start any" in refusal_of_run(server, "owner")


@pytest.mark.parametrize(("path", "body"), [("leases", {"keys": ["k"]}), ("devices", {"declared": "kA=="})])
def test_local_slots_run_only_an_admins_devices(server, path, body):
    assert server.http().post(f"/api/v1/{path}", json=body).status_code == 403


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        (["-a", "n=1..6"], "^the server takes runs of up to 5 tasks"),
        (["-a", "f=l*"], "the largest is"),
        (["--gpus", "1"], "server's to choose"),
        (["--name", "x" * 201], "^--name: "),
    ],
)
def test_a_run_beyond_a_limit_is_told_which(project, server, arguments, refusal):
    project.write("large", os.urandom(2 << 20))
    assert re.search(refusal, refusal_of_run(server, "admin", *arguments))


def test_the_api_refuses_too_large_an_upload(server):
    assert server.http("admin").put(f"/api/v1/files/{'0' * 64}", content=bytes(2 << 20)).status_code == 413


def test_one_run_too_many_is_told_which_to_stop(server):
    number = server.detach("--", "sleep", "999", user="admin")
    assert refusal_of_run(server, "admin").endswith(f"wait for one of yours, or stop it: {number}")


def test_coveys_client_gets_through_when_its_user_is_at_the_rate_limit(server):
    hasty = server.http("reader")
    wait_until(lambda: any(hasty.get("/api/v1/server").status_code == 429 for _ in range(50)))
    assert server.connect("reader").list_runs() == []


def test_the_metrics_say_who_holds_the_cores(project, server):
    server.detach("--", "sleep", "999", user="admin")
    project.wait_for("sleep")
    assert 'covey_cpus_held{user="admin"} 1.0' in server.http("admin").get("/metrics").text


def test_old_runs_go_with_their_files(project, monkeypatch):
    with Served(project, monkeypatch, "--trust-users", "--keep-runs", "1") as server:
        for word in ("first", "second"):
            project.write("input", word)
            assert project.task('run = "true"\ninputs = "input"').status == 0

        def is_kept(content):
            """It asks for the one path, since the server is removing the folders round it."""
            digest = hashlib.sha256(content).hexdigest()
            return (server.state / "users/1/files" / digest[:2] / digest[2:]).exists()

        wait_until(lambda: [run.number for run in server.connect().list_runs()] == [2])
        wait_until(lambda: not is_kept(b"first"))
        assert is_kept(b"second")


def test_runs_go_when_their_time_is_up(project, monkeypatch):
    with Served(project, monkeypatch, "--trust-users") as server:
        assert project.run("--", "true").status == 0
        server.stop()
        server.options += ("--keep-for", "1ms")
        server.start()
        wait_until(lambda: server.connect().list_runs() == [])


def test_it_listens_beyond_loopback_only_with_tls(project):
    assert "tokens would cross the network in the clear" in project.refusal(
        "serve", "--state", "s", "--host", "0.0.0.0"
    )
    assert not (project / "s").exists()


def test_it_takes_no_folder_with_other_files_for_its_state(project):
    project.write("file")
    assert "holds other files" in project.refusal("serve", "--state", ".", "--port", "0")


def test_it_takes_no_state_that_another_server_uses(project, server):
    assert "another server is using" in project.refusal("serve", "--state", server.state, "--port", "0")


def test_it_says_that_its_port_is_taken(project, server):
    assert "already in use" in project.refusal("serve", "--state", "s", "--port", server.port)


def test_it_takes_no_state_of_a_newer_covey(project):
    project.covey("user", "add", "ci", "--state", "s")
    with contextlib.closing(sqlite3.connect("s/server.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "from a newer covey" in project.covey("serve", "--state", "s", "--port", "0").err


@pytest.fixture
def certificate(project):
    write_certificate(project.folder)


@pytest.fixture
def tls_server(project, monkeypatch, certificate):
    options = "--tls-cert", project / "cert.pem", "--tls-key", project / "key.pem", "--trust-users"
    with Served(project, monkeypatch, *options) as server:
        yield server


def test_a_certificate_without_its_key_is_refused(project, certificate):
    assert "PEM form" in project.refusal("serve", "--state", "s", "--tls-cert", "cert.pem")


def test_a_client_trusts_a_private_certificate_only_after_a_login_with_it(project, tls_server):
    assert "--ca FILE" in project.covey("runs").err
    assert project.covey("login", tls_server.url, "--ca", "cert.pem").status == 0
    assert project.run("--", "true").status == 0


def test_with_tls_the_cookie_is_secure(tls_server):
    browser = tls_server.http(None, verify=ssl.create_default_context(cafile="cert.pem"))
    assert "Secure" in browser.post("/login", data={"token": tls_server.tokens["owner"]}).headers["set-cookie"]


@pytest.mark.parametrize("options", [[], ["--behind-proxy"]])
def test_a_proxys_headers_count_only_behind_one(project, monkeypatch, options):
    with Served(project, monkeypatch, *options) as server:
        headers = {"X-Forwarded-Proto": "https", "Host": "covey.example", "Origin": "https://covey.example"}
        answer = server.http(None).post("/login", data={"token": server.tokens["owner"]}, headers=headers)
        assert answer.status_code == 303
        assert ("Secure" in answer.headers["set-cookie"]) == bool(options)
