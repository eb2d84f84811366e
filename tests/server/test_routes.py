"""Every route of the server, as each kind of user and with bad input."""

import contextlib
import hashlib
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import require_modules, wait_until
from support.servers import Served

import covey
from covey.model.worker import WorkerConfig
from covey.protocol.http import Limits
from covey.server.housekeeping import Retention
from covey.server.jobs.protocol import ServerWorkers
from covey.server.service import Operations, ServerConfig
from covey.server.state import State
from covey.server.web.app import application

ROLES = (None, "stranger", "reader", "full", "owner", "admin")
ANYONE, USERS, READ, FULL, OWNER, ADMIN = (ROLES[first:] for first in range(6))
OUTPUT = hashlib.sha256(b"secret\n").hexdigest()
NO_PARTS = dict.fromkeys(("suite", "files", "names"), "0" * 64)
RUN = "/api/v1/runs/{number}"

# For each route: who gets through, the status that they then get, and the request's other parts.
ROUTES = {
    "GET /healthz": (ANYONE, 200, {}),
    "GET /metrics": (ADMIN, 200, {}),
    "GET /api/v1/openapi.json": (ANYONE, 200, {}),
    "GET /api/v1/server": (USERS, 200, {}),
    "PUT /api/v1/files/{digest}": (USERS, 204, {"content": b"secret\n"}),
    "POST /api/v1/runs": (USERS, 409, {"json": {"key": "k" * 8, "parts": NO_PARTS}}),
    "GET /api/v1/runs": (USERS, 200, {}),
    f"GET {RUN}": (READ, 200, {}),
    f"PATCH {RUN}": (FULL, 200, {"json": {"priority": 1}}),
    f"DELETE {RUN}": (FULL, 409, {}),
    f"GET {RUN}/results": (READ, 200, {}),
    f"GET {RUN}/packed/{{part}}": (READ, 200, {}),
    f"GET {RUN}/contents/{{digest}}": (READ, 200, {}),
    f"GET {RUN}/reports/{{kind}}": (READ, 200, {}),
    f"GET {RUN}/events": (READ, 200, {}),
    f"GET {RUN}/status": (READ, 200, {}),
    f"POST {RUN}/pause": (FULL, 200, {"json": {}}),
    f"POST {RUN}/unpause": (FULL, 200, {"json": {}}),
    f"POST {RUN}/stop": (FULL, 400, {"json": {"match": ["nothing"]}}),
    f"POST {RUN}/rerun-failed": (FULL, 409, {}),
    f"GET {RUN}/shares": (READ, 200, {}),
    f"PUT {RUN}/shares/{{name}}": (OWNER, 204, {"json": {"right": "read"}}),
    f"DELETE {RUN}/shares/{{name}}": (OWNER, 204, {}),
    "GET /api/v1/workers": (USERS, 200, {}),
    "POST /api/v1/checks": (USERS, 409, {"json": NO_PARTS}),
    "POST /api/v1/devices": (USERS, 200, {"json": {}}),
    "POST /api/v1/leases": (USERS, 400, {"json": {}}),
    "PUT /api/v1/leases/{id}": (OWNER[:1], 200, {}),
    "DELETE /api/v1/leases/{id}": (OWNER[:1], 204, {}),
    "DELETE /api/v1/leases": (USERS, 200, {"params": {"key": "none"}}),
    "GET /api/v1/reservations": (USERS, 200, {}),
    "PUT /api/v1/reservations": (ADMIN, 204, {"json": {"group": "lab", "users": ["owner"]}}),
    "DELETE /api/v1/reservations": (ADMIN, 204, {"params": {"group": "lab"}}),
    "GET /static/{name}": (ANYONE, 200, {}),
    "GET /login": (ANYONE, 200, {}),
    "POST /login": (ANYONE, 303, {"data": {}}),
    "GET /": (USERS, 200, {}),
    "GET /workers": (USERS, 200, {}),
    "GET /runs/{number}": (READ, 200, {}),
    "GET /runs/{number}/report": (READ, 200, {}),
    "GET /runs/{number}/tasks": (READ, 200, {}),
    "GET /runs/{number}/task": (READ, 200, {"params": {"id": "told"}}),
    "GET /runs/{number}/download/{digest}": (READ, 200, {}),
    "POST /runs/{number}/{action}": (FULL, 303, {"data": {}}),
    "POST /logout": (USERS, 303, {"data": {}}),
}


def signed_in(server, user):
    """A browser, and the key of its forms."""
    browser = server.http(None)
    if user:
        assert browser.post("/login", data={"token": server.tokens[user]}).status_code == 303
    found = re.search(r'name="key" value="(\w+)"', browser.get("/").text)
    return browser, found and found[1]


def shared_run(server):
    """One that goes on, and has one result."""
    owner = server.connect()
    run = owner.submit(covey.Suite().task("told", run="echo secret").task("long", run=["sleep", "999"]), name="secret")
    owner.share(run, "reader", "read")
    owner.share(run, "full", "full")
    wait_until(lambda: owner.open_run(run).counts)
    return run.number


def test_the_walk_knows_every_route(tmp_path):
    require_modules("litestar")
    settings = ServerConfig(ServerWorkers("local", WorkerConfig()), False, Limits(), Retention(1, 1, 1))
    app = application(Operations(State(str(tmp_path / "state"), create=True), settings))
    found = {f"{method} {route.path_format}" for route in app.routes for method in route.methods if method != "OPTIONS"}
    assert found - {"GET /api/v1", "GET /api/v1/{path}"} == ROUTES.keys()


@pytest.mark.slow
def test_every_route_as_nobody_a_stranger_a_reader_a_full_user_the_owner_and_an_admin(project, monkeypatch):
    monkeypatch.setenv("COVEY_LABELS", "lab")
    with Served(project, monkeypatch, "-j2", "--trust-users") as server:
        server.accounts.add("guest", False)
        values = {"number": shared_run(server), "digest": OUTPUT, "part": "matrix", "kind": "json", "action": "unpause"}
        browsers = {role: signed_in(server, role) for role in ROLES}
        for route, (allowed, status, parts) in ROUTES.items():
            method, path = route.split()
            if "{id}" in path:
                values["id"] = server.http().post("/api/v1/leases", json={"keys": ["none"]}).json()["id"]
            path = path.format(name="live.js" if "static" in path else "guest", **values)
            for role in ROLES:
                is_page = not path.startswith(("/api", "/metrics", "/healthz"))
                client, key = browsers[role] if is_page else (server.http(role), None)
                if "data" in parts:
                    parts = {"data": {"key": key, "token": server.tokens[role or "stranger"]}}
                    client = server.http(None) if path == "/login" else client
                with client.stream(method, path, **parts) as answer:
                    if role in allowed:
                        assert answer.status_code == status, (route, role, answer.read())
                        continue
                    hidden = "{id}" in route or (role == "stranger" and "{number}" in route)
                    refusal = (303 if is_page and method == "GET" else 401) if not role else 404 if hidden else 403
                    assert answer.status_code == refusal and b"secret" not in answer.read(), (route, role)
        for path in ("/", "/workers", "/api/v1/runs", "/api/v1/runs?owner=owner"):
            assert not re.search("secret|/runs/1", server.http("stranger").get(path).text)
        assert server.http(None).get("/api/v1/elsewhere").status_code == 401


@pytest.mark.slow
def test_a_revoked_right_or_token_ends_an_open_stream(server):
    number = shared_run(server)
    for user, revoke in {
        "reader": lambda: server.connect().unshare(number, "reader"),
        "full": lambda: server.accounts.replace_token("full"),
    }.items():
        with server.http(user).stream("GET", f"/api/v1/runs/{number}/events") as stream:
            lines = stream.iter_lines()
            assert any('"pass":1' in line for line in lines)
            threading.Thread(target=revoke).start()
            assert "event: end" not in list(lines)
    assert server.connect().open_run(number).state == "running"


@pytest.mark.slow
def test_no_other_site_can_have_a_browser_act(server):
    number = shared_run(server)
    browser, key = signed_in(server, "owner")
    stop, others_key = f"/runs/{number}/stop", signed_in(server, "full")[1]
    for data, headers in [
        ({}, {}),
        ({"key": others_key}, {}),
        ({"key": key}, {"Origin": "http://127.0.0.1:1"}),
        ({"key": key}, {"Sec-Fetch-Site": "same-site"}),
    ]:
        assert browser.post(stop, data=data, headers=headers).status_code == 403
    assert browser.post(f"/api/v1{stop}", json={}).status_code == 401
    assert server.connect().open_run(number).state == "running"
    token = {"token": server.tokens["owner"]}
    assert server.http(None).post("/login", data=token, headers={"Origin": "null"}).status_code == 403
    for elsewhere in ("//127.0.0.1:1", "/\\127.0.0.1:1", "http://127.0.0.1:1", "/x\r\nA: b"):
        answer = server.http(None).post("/login", data=token | {"next": elsewhere})
        assert answer.headers["location"] == "/" and "HttpOnly" in answer.headers["set-cookie"]
    server.accounts.replace_token("owner")
    assert browser.get("/").status_code == 303


@pytest.mark.slow
def test_a_digest_reveals_nothing_of_another_user_or_run(project, server):
    project.write("data", "private")
    digest = hashlib.sha256(b"private").hexdigest()
    project.suite('tasks.t = { run = "cat data", inputs = "data", cache = true, tools = [] }')
    assert server.connect().run().ok
    other = server.connect().run(covey.Suite().task("t", run="false"))
    server.connect().share(other, "reader", "read")
    assert server.http("reader").get(f"/api/v1/runs/{other.number}/contents/{digest}").status_code == 404
    assert '"previous":null' in server.http("reader").get(f"/runs/{other.number}/report").text
    moved = []
    run = server.connect("stranger").run(on_event=lambda e: isinstance(e, covey.FilesMoved) and moved.append(e.done))
    assert not run.result("t").cached and (server.state / f"users/4/files/{digest[:2]}/{digest[2:]}").exists()
    assert server.connect().run().result("t").cached


@pytest.mark.slow
def test_schemathesis_finds_no_fault(project, monkeypatch):
    require_modules("schemathesis")
    with Served(project, monkeypatch, "-j2", "--max-rate", "100000") as server:
        admin = server.connect("admin")
        for command in ("echo a >{out}/a; false", "true", "sleep 999"):
            admin.submit(covey.Suite().task("t", run=command))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/api/v1/openapi.json"]
        command += ["-H", f"Authorization: Bearer {server.tokens['admin']}", "--checks", "not_a_server_error"]
        command += ["--seed", "1", "--generation-database", "none", "--request-timeout", "30", "--max-examples"]
        apart = "/(events|devices)$"  # a stream ends only with its run, and each look at devices starts an agent
        done = subprocess.run([*command, "20", "--exclude-path-regex", apart], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        for run in admin.list_runs():
            with contextlib.suppress(covey.InputError):
                admin.stop(run)
        done = subprocess.run([*command, "3", "--include-path-regex", apart], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
