"""A server that is killed, restored or upgraded, or whose cluster goes away."""

import contextlib
import random
import re
import shutil
import sqlite3
import time

import psutil
import pytest
from support import REPOSITORY, wait_until
from support.servers import Served

import covey
from covey.server.state import CATALOGUE

pytestmark = pytest.mark.slow


def test_ten_kills_leave_the_right_verdicts_and_a_pause_and_a_stop_hold(project, server):
    chance = random.Random(7)
    log = project / "log"
    paused = server.detach("--", f"until [ -e {log}.go ]; do sleep 0.05; done", user="stranger")
    server.connect("stranger").pause(paused)
    project.suite(f"""
        axes.n.range = [1, 300]
        [tasks]
        build.run = "echo built >{{out}}/it"
        t.run = "grep -q built {{needs.build}}/it; echo {{n}} >>{log}; sleep 0.05; [ $(({{n}} % 7)) != 0 ]"
        dropped = {{ run = "true", needs = "t" }}
    """)
    client = project.start_run("-v")
    wait_until(log.exists)
    server.connect().stop(match="dropped")
    for _ in range(10):
        time.sleep(chance.uniform(0, 1.5))
        assert client.poll() is None
        jobs = server.own_processes() if chance.random() < 0.4 else []
        server.kill()
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.kill()
        server.start()
    outcome = project.finish(client)
    expected = {f"t[n={n}]": "pass" if n % 7 else "fail" for n in range(1, 301)}
    assert outcome.status == 1
    assert outcome.verdicts == {"build": "pass", **expected, "dropped": "cancelled"}
    assert sum(line.startswith(("PASS", "FAIL")) for line in outcome.out.splitlines()) == 301
    assert 300 <= len(project.log()) < 400
    assert server.connect("stranger").status(paused).paused
    project.write("log.go")
    server.connect("stranger").unpause(paused)
    assert server.connect("stranger").watch(paused).ok


def test_a_task_that_may_not_run_again_does_not_after_a_restart(project, server):
    project.suite(f'tasks.t = {{ run = "echo ran >>{project / "log"}; sleep 999", rerun = false }}')
    number = server.detach()
    project.wait_for("sleep")
    server.kill()
    wait_until(lambda: not project.processes("sleep"))
    server.start()
    assert server.connect().watch(number).result("t").verdict == "error"
    assert project.log() == ["ran"]


def test_a_task_that_may_not_run_again_does_not_after_a_power_cut(project, server):
    project.suite(f"""
        [tasks]
        done = {{ run = "true", rerun = false }}
        once = {{ run = "echo once >>{project / "log"}; sleep 999", rerun = false, needs = "done" }}
        again = {{ run = "test -e {project / "go"} || sleep 999", needs = "done" }}
        later = {{ run = "true", rerun = false, needs = "again" }}
    """)
    number = server.detach()
    project.wait_for("sleep", 2)
    wait_until(lambda: server.connect().open_run(number).counts["pass"])
    for process in project.processes():  # or one would see another die, and record that
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    project.kill_leftovers()
    server.kill()
    project.write("go")
    server.start()
    ended = []
    run = server.connect().watch(number, on_event=ended.append)
    expected = {"done": "pass", "once": "error", "again": "pass", "later": "pass"}
    assert {result.id: result.verdict for result in run.results()} == expected
    assert project.log() == ["once"]
    assert {event.result.id: event.result.verdict for event in ended if isinstance(event, covey.TaskEnded)} == expected
    assert run.result("once").reason == "the server died, and may have run it; it has rerun = false"
    (path,) = server.state.glob("**/store.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as store:
        assert store.execute("SELECT count(*) FROM results").fetchone() == (4,)


def test_a_backup_of_a_busy_server_serves_and_goes_on(project, server):
    project.write("input", "kept")
    project.suite(f"""
        axes.n.range = [1, 2000]
        [tasks]
        t = {{ run = "tee {{out}}/{{n}} <input", inputs = "input" }}
        last = {{ run = "until [ -e {project / "go"} ]; do sleep 0.05; done", needs = "t" }}
    """)
    number = server.detach()
    wait_until(lambda: server.connect().open_run(number).counts)
    assert project.covey("backup", "copy", "--state", server.state).out == "Copied 1 run to copy\n"
    server.stop()
    server.state = project / "copy"
    server.start()
    project.write("go")
    run = server.connect().watch(number)
    assert run.counts == {"pass": 2001}
    assert run.result("t[n=1]").read_file("1") == b"kept"


def test_a_backup_overwrites_nothing(project):
    project.covey("user", "add", "ci", "--state", "state")
    project.covey("backup", "copy", "--state", "state")
    assert project.refusal("backup", "copy", "--state", "state") == "copy is there already; name a new folder"


@pytest.fixture(params=range(1, len(CATALOGUE.steps) + 1))
def released(request, project, monkeypatch):
    """A server on a state of each released format. Its run 1 has ended, and its run 2 is paused."""
    shutil.copytree(REPOSITORY / f"tests/stores/server-{request.param}", project.folder.parent / "server")
    monkeypatch.setenv("GO", "1")
    server = Served(project, monkeypatch, "--trust-users", "--keep-for", "100000d", users=())
    server.tokens |= {name: server.accounts.replace_token(name) for name in ("owner", "reader")}
    with server:
        yield server


def test_a_released_state_has_its_runs_files_and_shares(released):
    (run,) = released.connect("reader").list_runs()
    assert (run.name, run.counts) == ("first", {"pass": 1, "fail": 1})
    assert run.result("t[n=2]").read_file("input") == b"kept\n"


def test_the_paused_run_of_a_released_state_goes_on(released):
    assert released.connect().status(2).paused
    assert released.connect().unpause(2)
    assert released.connect().watch(2).result("later").stdout == b"kept\n"


def test_a_released_state_has_its_quotas_and_messages_if_its_format_has_any(released, request):
    has_them = request.node.callspec.params["released"] >= 2
    assert released.accounts.quota(released.accounts.named("owner").id) == (1 << 30 if has_them else None)
    messages = [each.destination for run in released.connect().list_runs() for each in run.notifications]
    assert messages == ["team"] * has_them


def test_the_red_tasks_of_a_released_state_run_again(released):
    assert released.http().post("/api/v1/runs/1/rerun-failed").json()["summary"]["tasks"] == 1


@pytest.fixture
def on_cluster(project, cluster, monkeypatch):
    """A server with the workers `open` and `kept`, of which the second is in the group gpus."""
    cluster.workers("open")
    cluster.workers("kept", options=["--label", "gpus"])
    project.suite("""
        [tasks]
        all = { run = "true", gang.size = "all" }
        there = { run = "echo $WORKER", labels = { group = "gpus" } }
    """)
    with Served(project, monkeypatch, "--on", cluster.join) as server:
        yield server


def test_every_user_runs_on_a_clusters_workers(project, on_cluster):
    assert project.run().status == 0
    assert project.stdout("there") == b"kept\n"


def test_a_reservation_takes_an_admin_and_a_known_group(project, on_cluster):
    assert project.refusal("reserve", "gpus", "owner") == "only an admin can reserve workers"
    assert (
        on_cluster.act_as("admin").refusal("reserve", "gpu", "full") == "there is no group 'gpu'; the groups are gpus"
    )


def test_a_reserved_group_serves_only_its_users(on_cluster):
    assert on_cluster.act_as("admin").covey("reserve", "gpus", "full").out == "gpus: full\n"
    outcome = on_cluster.act_as("owner").run("--wait", "0")
    assert "kept is reserved for other users" in outcome.entries["there"]["reason"]
    assert len(outcome.entries["all"]["members"]) == 1
    assert on_cluster.act_as("full").run().status == 0


@pytest.fixture
def stranded_run(project, cluster, on_cluster):
    """The number of a run that says that it waits for its killed scheduler."""
    number = on_cluster.detach("--", f"[ -e {project / 'go'} ] || sleep 999")
    project.wait_for("sleep")
    cluster.scheduler.kill()
    wait_until(lambda: re.match("waiting: .*scheduler", project.covey("status").out))
    return number


def test_a_run_goes_on_when_its_scheduler_comes_back(project, cluster, on_cluster, stranded_run):
    project.write("go")
    cluster.start_scheduler()
    cluster.workers("new")
    assert on_cluster.connect().watch(stranded_run).ok


def test_a_run_is_submitted_and_stopped_while_there_is_no_scheduler(on_cluster, stranded_run):
    number = on_cluster.detach("--", "true")
    on_cluster.connect().stop(number)
    assert on_cluster.connect().open_run(number).counts == {"cancelled": 1}
