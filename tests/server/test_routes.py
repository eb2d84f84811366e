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
from support.servers import Served, shared_server

import covey
from covey.model.worker import WorkerConfig
from covey.protocol.http import ServerLimits
from covey.server.housekeeping import RetentionPolicy
from covey.server.job_protocol import ServerWorkers
from covey.server.operations import ServerConfig, ServerOperations
from covey.server.state import ServerState
from covey.store.maintenance import StoreLimits

ROLES = (None, "stranger", "reader", "full", "owner", "admin")
ANYONE = ROLES
USERS = ROLES[1:]
READ = ROLES[2:]
FULL = ROLES[3:]
OWNER = ROLES[4:]
ADMIN = ROLES[5:]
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
    f"GET {RUN}/flaky": (READ, 200, {}),
    "GET /api/v1/history": (USERS, 400, {"params": {"id": "none"}}),
    "GET /api/v1/flaky": (USERS, 200, {}),
    f"GET {RUN}/events": (READ, 200, {}),
    f"GET {RUN}/status": (READ, 200, {}),
    f"GET {RUN}/tail": (READ, 200, {"params": {"id": "t"}}),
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
    "GET /view/runs": (USERS, 200, {}),
    "GET /view/trends": (USERS, 200, {}),
    "GET /view/workers": (USERS, 200, {}),
    "GET /runs/{number}/view": (READ, 200, {}),
    "GET /runs/{number}/view/parts/{name}": (READ, 200, {}),
    "GET /runs/{number}/view/entry": (READ, 200, {"params": {"id": "long"}}),
    "GET /runs/{number}/reports/{kind}": (READ, 200, {}),
    "GET /runs/{number}": (READ, 200, {}),
    "GET /runs/{number}/report": (READ, 200, {}),
    "GET /runs/{number}/tasks": (READ, 200, {}),
    "GET /runs/{number}/task": (READ, 200, {"params": {"id": "told"}}),
    "GET /runs/{number}/download/{digest}": (READ, 200, {}),
    "POST /runs/{number}/{action}": (FULL, 303, {"data": {}}),
    "POST /logout": (USERS, 303, {"data": {}}),
}


def signed_in(server, user):
    """Returns a browser's client, and the key of its forms."""
    browser = server.http(None)
    if user:
        assert browser.post("/login", data={"token": server.tokens[user]}).status_code == 303
    found = re.search(r'name="key" value="(\w+)"', browser.get("/").text)
    return browser, found and found[1]


def shared_run(server):
    """Returns the number of a run that goes on, has one result, and is shared with `reader` and `full`."""
    owner = server.connect()
    run = owner.submit(covey.Suite().task("told", run="echo secret").task("long", run=["sleep", "999"]), name="secret")
    owner.share(run, "reader", "read")
    owner.share(run, "full", "full")
    wait_until(lambda: owner.open_run(run).counts)
    return run.number


def test_the_walk_knows_every_route(tmp_path):
    require_modules("litestar")
    from covey.server.web.app import application

    config = ServerConfig(
        ServerWorkers("local", WorkerConfig()), False, ServerLimits(), RetentionPolicy(1, 1, StoreLimits())
    )
    app = application(ServerOperations(ServerState(str(tmp_path / "state"), create=True), config))
    found = {f"{method} {route.path_format}" for route in app.routes for method in route.methods if method != "OPTIONS"}
    assert found - {"GET /api/v1", "GET /api/v1/{path}"} == ROUTES.keys()


@pytest.fixture(scope="module")
def busy_server(tmp_path_factory):
    """A server whose run 1 is a `shared_run`. Tests may change it only in ways that no route's status depends on."""
    with shared_server(tmp_path_factory, "-j2", "--trust-users", COVEY_LABELS="lab") as server:
        server.accounts.add("guest", False)
        shared_run(server)
        yield server


def refusal_status(route, role, is_page):
    if not role:
        return 303 if is_page and route.startswith("GET") else 401
    is_hidden = "{id}" in route or (role == "stranger" and "{number}" in route)
    return 404 if is_hidden else 403


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_route_admits_only_those_who_have_the_right(busy_server, route):
    server = busy_server
    allowed, status, parts = ROUTES[route]
    method, path = route.split()
    values = {"number": 1, "digest": OUTPUT, "part": "matrix", "kind": "json", "action": "unpause"}
    if "{id}" in path:
        values["id"] = server.http().post("/api/v1/leases", json={"keys": ["none"]}).json()["id"]
    if route == "DELETE /api/v1/reservations":
        server.accounts.reserve("lab", ["owner"])
    name = "covey.js" if "static" in path else "overview" if "view" in path else "guest"
    path = path.format(name=name, **values)
    is_page = not path.startswith(("/api", "/metrics", "/healthz"))
    for role in ROLES:
        client, key = signed_in(server, role) if is_page else (server.http(role), None)
        if "data" in parts:
            parts = {"data": {"key": key, "token": server.tokens[role or "stranger"]}}
            client = server.http(None) if path == "/login" else client
        with client.stream(method, path, **parts) as answer:
            if role in allowed:
                assert answer.status_code == status, (role, answer.read())
            else:
                assert answer.status_code == refusal_status(route, role, is_page), role
                assert b"secret" not in answer.read(), role


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    ["/view/runs", "/view/runs?name=s", "/view/trends", "/view/workers", "/api/v1/runs", "/api/v1/runs?owner=owner"],
)
def test_no_list_shows_a_stranger_anothers_run(busy_server, path):
    assert not re.search("secret|long", busy_server.http("stranger").get(path).text)


@pytest.mark.slow
def test_an_unknown_route_of_the_api_needs_a_token_too(busy_server):
    assert busy_server.http(None).get("/api/v1/elsewhere").status_code == 401


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key_of", "headers"),
    [(None, {}), ("full", {}), ("owner", {"Origin": "http://127.0.0.1:1"}), ("owner", {"Sec-Fetch-Site": "same-site"})],
)
def test_a_form_from_another_site_is_refused(busy_server, key_of, headers):
    browser, key = signed_in(busy_server, "owner")
    data = {None: {}, "owner": {"key": key}, "full": {"key": signed_in(busy_server, "full")[1]}}[key_of]
    assert browser.post("/runs/1/stop", data=data, headers=headers).status_code == 403
    assert busy_server.connect().open_run(1).state == "running"


@pytest.mark.slow
def test_the_api_takes_no_cookie(busy_server):
    browser, _ = signed_in(busy_server, "owner")
    assert browser.post("/api/v1/runs/1/stop", json={}).status_code == 401
    assert busy_server.connect().open_run(1).state == "running"


def post_login(server, headers=None, **fields):
    return server.http(None).post("/login", data={"token": server.tokens["owner"], **fields}, headers=headers)


@pytest.mark.slow
def test_another_site_cannot_sign_a_browser_in(busy_server):
    assert post_login(busy_server, {"Origin": "null"}).status_code == 403


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", ["//127.0.0.1:1", "/\\127.0.0.1:1", "http://127.0.0.1:1", "/x\r\nA: b"])
def test_a_sign_in_redirects_to_no_other_site(busy_server, elsewhere):
    assert post_login(busy_server, next=elsewhere).headers["location"] == "/"


@pytest.mark.slow
def test_no_script_can_read_the_cookie(busy_server):
    assert "HttpOnly" in post_login(busy_server).headers["set-cookie"]


@pytest.mark.slow
def test_a_new_token_ends_the_sign_ins_of_the_old(busy_server):
    busy_server.tokens["guest"] = busy_server.accounts.replace_token("guest")
    browser, _ = signed_in(busy_server, "guest")
    busy_server.accounts.replace_token("guest")
    assert browser.get("/").status_code == 303


BAD_BODIES = {
    "deep array": b'{"x":' + b"[" * 200_000,
    "deep object": b'{"name":' * 50_000,
    "not UTF-8": b'{"name":"\xff","match":["\xff"],"right":"\xff","key":"\xff"}',
    "lone surrogate": b'{"name":"\\ud800","match":["\\ud800"]}',
    "long number": b'{"priority":' + b"9" * 5000 + b"}",
}
HUGE = "9" * 30


@pytest.mark.slow
@pytest.mark.parametrize("body", BAD_BODIES)
@pytest.mark.parametrize("route", ["POST runs", "PATCH runs/1", "POST runs/1/stop", "PUT runs/1/shares/reader"])
def test_a_bad_body_is_the_callers_fault(busy_server, route, body):
    method, path = route.split()
    headers = {"content-type": "application/json"}
    answer = busy_server.http().request(method, f"/api/v1/{path}", content=BAD_BODIES[body], headers=headers)
    assert 400 <= answer.status_code < 500, answer.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        f"/api/v1/runs?before={HUGE}",
        f"/api/v1/runs?before=-{HUGE}",
        f"/api/v1/runs/{HUGE}",
        "/api/v1/runs/1/results?id=%ff%00",
        "/api/v1/runs?owner=%ff",
        f"/view/runs?before={HUGE}",
        "/view/runs?name=%ff%00",
        "/runs/1/view/entry?id=%ff%00::[",
        "/runs/1/view/entry?id=*",
        "/runs/1/view/parts/..%2F%ff",
    ],
)
def test_a_bad_query_is_no_fault_of_the_servers(busy_server, path):
    assert busy_server.http().get(path).status_code < 500


@pytest.mark.slow
@pytest.mark.parametrize(
    "revoke",
    [lambda server: server.connect().unshare(1, "reader"), lambda server: server.accounts.replace_token("reader")],
    ids=["right", "token"],
)
def test_a_revocation_ends_an_open_stream(server, revoke):
    shared_run(server)
    with server.http("reader").stream("GET", "/api/v1/runs/1/events") as stream:
        lines = stream.iter_lines()
        assert any('"pass":1' in line for line in lines)
        threading.Thread(target=revoke, args=[server]).start()
        assert "event: end" not in list(lines)
    assert server.connect().open_run(1).state == "running"


PRIVATE = hashlib.sha256(b"private").hexdigest()


@pytest.fixture
def private_run(project, server):
    """The owner's run of the project's suite, whose input and cached output have the digest PRIVATE."""
    project.write("data", "private")
    project.suite('tasks.t = { run = "cat data", inputs = "data", cache = true, tools = [] }')
    assert server.connect().run().ok


@pytest.mark.slow
def test_a_shared_run_reveals_nothing_of_its_owners_other_runs(server, private_run):
    shared = server.connect().run(covey.Suite().task("t", run="false"))
    server.connect().share(shared, "reader", "read")
    assert server.http("reader").get(f"/api/v1/runs/{shared.number}/contents/{PRIVATE}").status_code == 404
    again = server.connect().run(covey.Suite().task("t", run="false"))
    server.connect().share(again, "reader", "read")
    for user, sees in (("owner", True), ("reader", False)):
        get = server.http(user).get
        overview = get(f"/runs/{again.number}/view/parts/overview").json()
        entry = get(f"/runs/{again.number}/view/entry?id=t").json()
        page = get(f"/runs/{again.number}/report").text
        seen = [
            overview["changes"],
            overview["flaky"]["conclusion"],
            entry.get("history"),
            "has been red since" in page,
        ]
        assert [*map(bool, seen)] == [sees] * 4


@pytest.mark.slow
def test_each_user_has_a_cache_and_files_of_their_own(server, private_run):
    assert not server.connect("stranger").run().result("t").cached
    assert (server.files_of("stranger") / PRIVATE[:2] / PRIVATE[2:]).exists()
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
