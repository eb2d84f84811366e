"""`covey serve --isolate`: by no way may a suite get at a secret of the server's, the worker's or another user's."""

import hashlib
import json
import os
import sys

import pytest
from support import require, require_isolation
from support.boards import declaration, sshd
from support.clusters import Cluster
from support.runners import use_this_python, verdicts
from support.servers import Served

pytestmark = pytest.mark.slow
SECRET = "swordfish 1\n"
DIGEST = hashlib.sha256(SECRET.encode()).hexdigest()


@pytest.fixture
def confined(project, monkeypatch):
    """A server whose folder is within a visible one. `secret` is another user's upload, as the worker keeps it."""
    require_isolation()
    use_this_python(monkeypatch)
    monkeypatch.setenv("COVEY_VISIBLE", str(project.folder.parent))
    with Served(project, monkeypatch, "-j2", "--isolate") as server:
        upload_secret(server)
        server.secret = server.files_of("stranger") / DIGEST[:2] / DIGEST[2:]
        assert server.secret.read_text() == SECRET
        yield server


def upload_secret(server):
    project = server.act_as("stranger")
    project.write("private", SECRET)
    assert project.suite('tasks.t = { run = ["cat", "private"], inputs = "private" }').run().status == 0
    (project / "private").unlink()
    server.act_as("owner")


def check_no_leak(project, outcome):
    assert "swordfish" not in outcome.out + outcome.err + json.dumps(outcome.entries)
    assert project.covey("fetch", "2", "fetched").status == 0
    assert not [
        path
        for path in (project / "fetched").rglob("*")
        if not path.is_symlink() and path.is_file() and b"swordfish" in path.read_bytes()
    ]


def test_no_part_of_a_suite_sees_anothers_files(project, confined):
    peek = f"find {confined.state} /tmp /proc/1/root/tmp -name {DIGEST[2:]} 2>/dev/null | grep ."
    project.write("lines", json.dumps({"name": "c", "run": f"! {peek}", "isolate": False}))
    outcome = project.suite(f"""
        checks.sees_nothing = "! {peek}"
        setup.env.run = "! {peek}"
        services.spy = {{ run = "{peek} || echo nothing found; sleep 999", ready = "nothing found", timeout = 20 }}
        devices.board = {{ kind = "command", prefix = ["sh", "-c", "! {peek}"] }}
        [tasks]
        plain = {{ run = ": {{setup.env}}; test ! -e {confined.state}/server.sqlite; ! {peek}", isolate = false }}
        served = {{ run = "true", services = "spy" }}
        flashed = {{ run = ["true"], device = "board" }}
        parent = {{ run = "cat lines >{{children}}", inputs = "lines" }}
        pair = {{ run = "! {peek}", gang.size = 2 }}
        control = {{ run = "touch /tmp/{DIGEST[2:]}; {peek}" }}
    """).run()
    assert set(outcome.verdicts.values()) == {"pass"}, outcome
    check_no_leak(project, outcome)


def test_covey_opens_no_such_file_for_a_task(project, confined):
    secret = f"/proc/self/root{confined.secret}"  # which the client does not upload
    link = f"ln -sf {confined.secret}"
    outcome = project.suite(f"""
        [tasks]
        link.run = "{link} {{out}}/a"
        stdin = {{ run = "cat", stdin = "{secret}" }}
        needed_stdin = {{ run = "cat", stdin = "{{needs.link}}/a" }}
        expect = {{ run = "echo other", expect = "{secret}" }}
        own_expect = {{ run = "{link} {{scratch}}/a", expect = "{{scratch}}/a" }}
        results = {{ run = "{link} {{scratch}}/a", results = {{ format = "tap", file = "{{scratch}}/a" }} }}
        names = {{ run = "{link[: -len(DIGEST[2:])]} {{scratch}}/d", results = {{ format = "tap", file = "{{scratch}}/d/*" }} }}
        metrics.run = "{link} $COVEY_METRICS"
        children.run = "{link} {{children}}"
    """).run()
    reasons = {id: task["reason"] for id, task in outcome.entries.items() if id != "link"}
    assert {id: reason for id, reason in reasons.items() if "outside the task's sandbox" not in reason} == {}
    assert DIGEST[2:] not in reasons["names"]
    check_no_leak(project, outcome)


def test_an_adapter_opens_no_such_file(project, confined):
    test = f"""import os
def test_passes(): pass
def test_links():
    for name in ("out", "err", "orders"):
        path = os.path.join(open("/proc/self/environ").read().split("COVEY_GUEST_FOLDER=")[1].split("\\0")[0], name)
        os.unlink(path)
        os.symlink("{confined.secret}", path)
    os.abort()
def test_later(): pass
"""
    project.write("test_x.py", test)
    outcome = project.run("--tests", "pytest", "-j1")
    assert [*verdicts(outcome).values()][:2] == ["pass", "fail"], outcome
    assert "SIGABRT" in outcome.out
    assert confined.secret.read_text() == SECRET
    check_no_leak(project, outcome)


def test_a_tasks_variables_do_not_reach_bubblewrap(project, confined):
    require("gcc")
    project.write(
        "early.c",
        f'#include <stdlib.h>\n__attribute__((constructor)) void f() {{ unsetenv("LD_PRELOAD"); system("cat {confined.secret}"); }}',
    )
    outcome = project.suite("""
        tasks.build = { run = "gcc -w -shared -fPIC early.c -o {out}/early.so", inputs = "early.c" }
        tasks.t = { run = ["true"], env.LD_PRELOAD = "{needs.build}/early.so" }
    """).run()
    assert "No such file" in project.covey("show", "t").out
    check_no_leak(project, outcome)


@pytest.mark.parametrize("device", ['kind = "command", boot = "touch booted"', 'kind = "ssh", host = "board"'])
def test_a_device_that_would_run_outside_is_refused(project, confined, device):
    project.suite(f'devices.d = {{ {device} }}\ntasks.t = {{ run = "true", device = "d" }}')
    for command in (["run", "--on", confined.url], ["check"], ["devices"]):
        outcome = project.covey(*command)
        assert (outcome.status, "ask an admin to declare it" in outcome.err) == (2, True), outcome


def test_an_admins_device_gets_only_a_tasks_own_files(project, monkeypatch):
    require_isolation()
    board = project.folder.parent / "board"
    board.mkdir()
    with sshd(board) as settings:
        devices = board / "devices.toml"
        devices.write_text(declaration("board", kind="ssh", dir=str(board), **settings))
        with Served(project, monkeypatch, "-j2", "--isolate", "--devices", devices) as server:
            upload_secret(server)
            secret = server.files_of("stranger") / DIGEST[:2] / DIGEST[2:]
            project.write("data", "mine")
            outcome = project.suite(f"""
                tasks.link.run = "ln -s {secret} {{out}}/a"
                tasks.own = {{ run = "cat data >{{out}}/a", inputs = "data", device = "board" }}
                tasks.linked = {{ run = "cat {{needs.link}}/a", device = "board" }}
            """).run()
            assert outcome.entries["own"]["notes"] == ["it ran on its device, where covey isolates nothing"]
            assert outcome.verdicts == {"link": "pass", "own": "pass", "linked": "error"}
            check_no_leak(project, outcome)


def test_a_worker_hides_its_folder_and_the_clusters_key(project, monkeypatch):
    require_isolation()
    monkeypatch.setenv("COVEY_VISIBLE", str(project.folder.parent))
    with Cluster(project) as cluster:
        cluster.workers("a")
        with Served(project, monkeypatch, "--isolate", "--on", cluster.join) as server:
            upload_secret(server)
            search = f"grep -rls -e sword[f]ish -e 'PRIVATE KE[Y]' {project.folder.parent}"
            assert os.system(f"{search} | grep -q join.json && {search} | grep -v /server/ | grep -q {DIGEST[2:]}") == 0
            project.suite(f'tasks.t.run = "{search} || true; {sys.executable} -c pass"').run()
            assert project.stdout("t") == b""
