"""A server from its users' side: the same commands, uploads, fairness, devices, and what an operator does."""

import contextlib
import hashlib
import os
import random
import re
import shutil
import signal
import socket
import sqlite3
import ssl
import stat
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import COVEY, REPOSITORY, Terminal, require, wait_until
from support.boards import declaration
from support.servers import Served

import covey
from covey.server.state import CATALOGUE

pytestmark = pytest.mark.slow


class Wire:
    """A relay to the server that counts what clients send, and can break."""

    def __init__(self, server):
        self.listener, self.server, self.sent, self.cut_after = socket.create_server(("127.0.0.1", 0)), server, 0, None
        self.url, self.lines = f"http://127.0.0.1:{self.listener.getsockname()[1]}", []
        self.swallows = None
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(self.server.port)))
                self.lines += [near, far]
                for ends in (near, far, True), (far, near, False):
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, target, is_up):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.sent += len(data) * is_up
                if self.cut_after and self.sent > self.cut_after:
                    self.cut_after = None
                    break
                if self.swallows and self.swallows in data:
                    self.swallows = None
                    break
                target.sendall(data)
        self.cut(source, target)

    def cut(self, *lines):
        for line in lines or self.lines:
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)


def test_the_daily_commands_work_as_they_do_locally(project, server):
    project.write("cases/a.in", "1\n"), project.write("cases/b.in", "2\n"), project.write("cases/a.out", "1\n")
    project.write("known.txt", "gone[n=9]\n")
    project.suite("""
        axes = { f.glob = "cases/*.in", n.command = "echo 0x10", unused = [3.10] }
        [tasks.t]
        run = "cat {f}; echo {n} >{out}/n"
        expect = "cases/{f.stem}.out"
        rules = [{ when.listed = "known.txt", xfail = "known" }]
    """)
    first = project.run()
    assert [*first.verdicts.values()] == ["pass", "new"] and f"covey show --run 1 --on {server.url} ID" in first.out
    assert "known.txt:1: gone[n=9] matches nothing" in first.out and "covey.toml:1: axes.unused" in first.out
    report = project.covey("report", "--junit", "r.xml", "--html", "r.html", "--trace", "r.json")
    assert report.status == 1 and report.out.splitlines()[-1] == first.out.splitlines()[-1]
    assert "recent: new (1)" in project.covey("show", "*b.in*").out
    assert project.covey("accept").status == 0 and (project / "cases/b.out").read_text() == "2\n"
    assert project.run("--failed").verdicts == {"t[f=cases/b.in,n=0x10]": "pass"}
    assert "1 fixed" in project.covey("diff").out
    assert project.covey("fetch", "1", "got").status == 0
    assert (project / "got/t/f=cases%2Fa.in/n=0x10/out/n").read_text() == "0x10\n"
    assert project.covey("edit", "1", "--name", "été", "--priority", "-2").status == 0
    assert project.covey("runs").out.splitlines()[1].split()[:4] == ["1", "owner", "-2", "été"]
    assert project.covey("check").status == 0 and project.covey("watch", "1").status == 1
    assert project.covey("rm", "1").status == 0 and project.refusal("report", "1").startswith("there is no run 1")
    assert not (project / ".covey").exists()


def test_the_compilers_example_gets_the_verdicts_of_a_local_run(project, server):
    require("gcc", "clang", "tcc")
    arguments = REPOSITORY / "examples/compilers", "-s", "opt=-O2"
    there, project.run_options = project.run(*arguments).verdicts, ["--state", "state"]
    assert there == project.run(*arguments).verdicts and len(there) == 15


def test_tasks_get_the_clients_files_and_never_the_servers(project, server):
    project.write("data", "then"), project.write("undeclared", "x"), project.write("expected/child", "x")
    project.suite(f"""
        [tasks]
        wait.run = "until [ -e {project / "go"} ]; do sleep 0.02; done"
        read = {{ run = "cat data", inputs = "data", needs = "wait" }}
        known = {{ run = "cat undeclared", xfail = "known" }}
        secrets.run = "! env | grep covey_[0-9a-f]"
        parent.run = '''
        echo '{{"name": "c", "run": "true", "expect": "expected/child"}}' >{{children}}
        echo '{{"name": "d", "run": ["cat"], "stdin": "{server.log}"}}' >>{{children}}
        '''
    """)
    number = server.detach()
    project.write("data", "now"), project.write("go")
    run = server.connect().watch(number)
    assert run.result("read").stdout == b"then" and run.result("secrets").verdict == "pass"
    assert run.result("known").reason == "it missed undeclared, which is not its known failure"
    assert "expected/child: it was not uploaded" in run.result("parent/c").reason
    assert not [name for name in os.listdir(project.folder) if "probe" in name]


def test_login_detach_watch_and_a_lost_connection(project, server, monkeypatch):
    wire, project.server_url = Wire(server), None
    monkeypatch.delenv("COVEY_TOKEN")
    assert project.refusal("runs", "--on", wire.url).startswith(f"there is no token for {wire.url}; run `covey login")
    assert "does not know this token" in project.covey("login", wire.url, input=b"wrong\n").err
    saved = b"\xef\xbb\xbfThe token:\r\n" + server.tokens["owner"].encode() + b" \r\n\r\n"
    assert project.covey("login", wire.url + "/", input=saved).out == f"Logged in to {wire.url} as owner\n"
    assert stat.S_IMODE(Path(os.environ["XDG_CONFIG_HOME"], "covey/logins.json").stat().st_mode) == 0o600
    command = f"until [ {{n}} -lt 3 ] || [ -e {project / 'go'} ]; do sleep 0.02; done; [ {{n}} != 4 ]"
    assert project.covey("run", "--on", wire.url, "--detach", "-a", "n=1..5", "--", command).out == "1\n"

    left = project.start("watch", "1", "-v")
    assert any(line.startswith(b"PASS") for line in left.stdout)
    left.send_signal(signal.SIGINT)
    assert project.finish(left).status == 130
    watching = project.start("watch", "-v", "--json", project.report)
    first = next(line for line in watching.stdout if line.startswith(b"PASS"))
    wire.cut()
    assert b"lost" in watching.stderr.readline()
    project.write("go")
    lines = [first, *watching.stdout]
    outcome = project.finish(watching)
    assert outcome.status == 1 and [*outcome.verdicts.values()] == ["pass"] * 3 + ["fail", "pass"]
    assert sum(line.startswith((b"PASS", b"FAIL")) for line in lines) == 5
    monkeypatch.setenv("COVEY_TOKEN", server.tokens["stranger"])
    assert project.refusal("watch", "1").startswith("there is no run 1 that you may see")


def test_an_upload_is_retried_makes_no_twin_and_is_not_sent_again(project, server):
    for number in range(200):
        project.write(f"in/{number}", os.urandom(2000))
    project.suite('tasks.t = { run = "ls in | wc -l | grep -q 200", inputs = "in" }')
    wire = Wire(server)
    wire.cut_after, wire.swallows = 100_000, b"201 Created"
    connection = covey.connect(wire.url)
    assert connection.run().ok and len(connection.list_runs()) == 1 and not (wire.cut_after or wire.swallows)
    wire.sent = 0
    assert connection.run().ok and wire.sent < 4000


def test_ctrl_c_during_an_upload_leaves_no_run(project, server):
    with (project / "large").open("wb") as file:
        file.truncate(1 << 28)
    process = project.suite('tasks.t = { run = "true", inputs = "large" }').start_run()
    partials = lambda: [*(server.state / "users/1/files").glob("partial-*")]  # noqa: E731
    wait_until(lambda: any(each.exists() and each.stat().st_size > 1 << 20 for each in partials()))
    process.send_signal(signal.SIGINT)
    assert project.finish(process).status == 130 and server.connect().list_runs() == []
    wait_until(lambda: not partials())


def test_python_gets_events_and_steers(project, server):
    connection, events, control = server.connect(), [], covey.Control()

    def on_event(event):
        events.append(event)
        if isinstance(event, covey.TaskEnded) and event.result.id == "first":
            assert event.result.stdout == b"3.10 caf\xe9\n"
            control.stop("enough")

    suite = covey.Suite().task("first", run=["echo", "3.10", Path(os.fsdecode(b"caf\xe9"))])
    suite.task("second", run=["sleep", "999"], needs="first")
    run = connection.run(suite, on_event=on_event, control=control, description="why")
    assert (run.state, run.stop_reason, run.description, run.owner) == ("stopped", "enough", "why", "owner")
    kinds = [type(event) for event in events if type(event) is not covey.FilesMoved]
    assert kinds[:4] == [covey.RunStarted, covey.WorkerJoined, covey.AttemptStarted, covey.TaskEnded]
    assert covey.run(covey.Suite().axis("n", range(3)).task("t", run="true {n}"), on=server.url).counts == {"pass": 3}


def test_a_small_run_is_not_stuck_behind_anothers_million_or_pause(project, server):
    large = server.connect("stranger").submit(covey.Suite().axis("n", range(200_000)).task("t", run=["true", "{n}"]))
    small = covey.Suite().axis("n", range(10)).task("t", run=["true", "{n}"]).task("wide", run="true", cpus=2)
    assert server.connect().run(small).ok
    assert server.connect("stranger").stop(large).unfinished > 100_000

    frozen = server.detach("-a", "n=1,2", "--", "sleep", "999", user="stranger")
    project.wait_for("sleep", 2)
    waiting = server.connect().submit(small)
    assert {task.why for task in server.connect().status(waiting).tasks} >= {"waits for 1 cpu (0 free)"}
    server.connect("stranger").pause(frozen)
    assert server.connect().watch(waiting).ok


def test_priority_orders_ones_own_runs_and_no_slot_is_used_twice(project, server):
    log, connection = project / "log", server.connect()
    gate = server.detach("-a", "n=1,2", "--", "sleep", "999")
    project.wait_for("sleep", 2)
    for name in ("low", "high", "raised"):
        command = f"echo {name} >>{log}; mkdir {log}.alone; sleep 0.35; rmdir {log}.alone; : {{n}}"
        suite = covey.Suite().axis("n", [1, 2]).task("t", run=command, cpus=2)
        connection.status(last := connection.submit(suite, priority=int(name == "high")))
    connection.edit(last, priority=2)
    connection.stop(gate)
    assert all(connection.watch(number).ok for number in (2, 3, 4))
    assert project.log() == ["raised"] * 2 + ["high"] * 2 + ["low"] * 2


def test_ten_kills_leave_the_right_verdicts_and_a_pause_and_a_stop_hold(project, server):
    dice, log = random.Random(7), project / "log"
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
        time.sleep(dice.uniform(0, 1.5))
        assert client.poll() is None
        jobs = server.own_processes() if dice.random() < 0.4 else []
        server.kill()
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.kill()
        server.start()
    outcome = project.finish(client)
    expected = {f"t[n={n}]": "pass" if n % 7 else "fail" for n in range(1, 301)}
    assert outcome.status == 1 and outcome.verdicts == {"build": "pass", **expected, "dropped": "cancelled"}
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
    assert server.connect().watch(number).result("t").verdict == "error" and project.log() == ["ran"]


def test_nor_does_it_after_a_power_cut(project, server):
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
    assert {result.id: result.verdict for result in run.results()} == expected and project.log() == ["once"]
    assert {event.result.id: event.result.verdict for event in ended if isinstance(event, covey.TaskEnded)} == expected
    assert run.result("once").reason == "the server died, and may have run it; it has rerun = false"
    (path,) = server.state.glob("**/store.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as store:
        assert store.execute("SELECT count(*) FROM results").fetchone() == (4,)


def test_a_cluster_with_groups_reserved_and_a_scheduler_that_comes_back(project, cluster, monkeypatch):
    cluster.workers("open")
    cluster.workers("kept", options=["--label", "gpus"])
    with Served(project, monkeypatch, "--on", cluster.join) as server:
        project.suite("""
            [tasks]
            all = { run = "true", gang.size = "all" }
            there = { run = "echo $WORKER", labels = { group = "gpus" } }
        """)
        assert project.run().status == 0 and project.stdout("there") == b"kept\n"
        assert project.refusal("reserve", "gpus", "owner") == "only an admin can reserve workers"
        assert (
            server.act_as("admin").refusal("reserve", "gpu", "full") == "there is no group 'gpu'; the groups are gpus"
        )
        assert project.covey("reserve", "gpus", "full").out == "gpus: full\n"
        outcome = server.act_as("owner").run("--wait", "0")
        assert "kept is reserved for other users" in outcome.entries["there"]["reason"]
        assert len(outcome.entries["all"]["members"]) == 1 and server.act_as("full").run().status == 0

        number = server.detach("--", f"[ -e {project / 'go'} ] || sleep 999")
        project.wait_for("sleep")
        cluster.scheduler.kill()
        wait_until(lambda: re.match("waiting: .*scheduler", server.act_as("owner").covey("status").out))
        stopped = server.detach("--", "true")
        server.connect().stop(stopped)
        assert server.connect().open_run(stopped).counts == {"cancelled": 1}
        project.write("go")
        cluster.start_scheduler()
        cluster.workers("new")
        assert server.connect().watch(number).ok


def test_devices_are_shared_by_runs_and_lent(project, monkeypatch):
    devices = project.write("../devices.toml", declaration("rig", kind="command"))
    alone = f"mkdir {project / 'busy'}; sleep 0.05; rmdir {project / 'busy'}; : {{n}}"
    suite = covey.Suite().axis("n", range(5)).task("t", run=alone, device="rig", where="host")
    with Served(project, monkeypatch, "-j2", "--trust-users", "--devices", devices) as server:
        assert (
            project.covey("lease", "rig", "--", "echo {device.name} $COVEY_DEVICE_NAME; sleep 999 &").out == "rig rig\n"
        )
        assert "did you mean 'rig'" in project.refusal("lease", "rog", "--", "true")
        holder = project.start("lease", "rig", "--", "sleep 999; true")
        project.wait_for("sleep")
        assert "a lease of owner's" in project.covey("devices").out
        runs = [(user, server.connect(user).submit(suite)) for user in ("reader", "full")]
        assert "only they or an admin" in server.act_as("full").refusal("lease", "--revoke", "rig")
        assert "came free within" in project.covey("lease", "rig", "--wait", "0.2", "--", "true").err
        assert not server.connect("full").open_run().counts
        assert server.act_as("admin").covey("lease", "--revoke", "rig").out == "Took rig from owner\n"
        assert "was revoked" in project.finish(holder).err
        assert all(server.connect(user).watch(run).ok for user, run in runs)


def test_local_slots_serve_only_admins_and_limits_are_told(project, monkeypatch):
    limits = "--max-tasks", "5", "--max-upload", "1M", "--max-runs", "1", "--max-rate", "20"
    with Served(project, monkeypatch, *limits) as server:
        run = "run", "--on", server.url
        assert "so only admins may start any" in project.refusal(*run, "--", "true")
        for path, body in {"leases": {"keys": ["k"]}, "devices": {"declared": "kA=="}}.items():
            assert server.http().post(f"/api/v1/{path}", json=body).status_code == 403
        server.act_as("admin").write("large", os.urandom(2 << 20))
        assert project.refusal(*run, "-a", "n=1..6", "--", "true").startswith("the server takes runs of up to 5 tasks")
        assert "the largest is" in project.refusal(*run, "-a", "f=l*", "--", "true")
        assert "server's to choose" in project.refusal(*run, "--gpus", "1", "--", "true")
        assert project.refusal(*run, "--name", "x" * 201, "--", "true").startswith("--name: ")
        assert server.http("admin").put(f"/api/v1/files/{'0' * 64}", content=bytes(2 << 20)).status_code == 413
        server.detach("--", "sleep", "999", user="admin")
        assert project.refusal(*run, "--", "true").endswith("wait for one of yours, or stop it: 1")
        hasty = server.http("reader")
        wait_until(lambda: any(hasty.get("/api/v1/server").status_code == 429 for _ in range(50)))
        assert server.connect("reader").list_runs() == []
        assert 'covey_cpus_held{user="admin"} 1.0' in server.http("admin").get("/metrics").text


def test_users_are_added_replaced_and_removed_while_it_runs(project, server):
    state = "--state", server.state
    token = project.covey("user", "add", "ci", *state).out.splitlines()[-1]
    assert "there is a user CI already" in project.refusal("user", "add", "CI", *state)
    assert "is no user's name" in project.refusal("user", "add", "a/b", *state)
    assert not any(token.encode() in path.read_bytes() for path in server.state.glob("server.sqlite*"))
    run = covey.connect(server.url, token=token).submit(covey.Suite().task("t", run=["sleep", "999"]))
    newer = project.covey("user", "token", "ci", *state).out.splitlines()[-1]
    with pytest.raises(covey.InputError, match="does not know this token"):
        covey.connect(server.url, token=token)
    assert covey.connect(server.url, token=newer).open_run().number == run.number
    assert project.covey("user", "remove", "ci", *state).status == 0
    assert "ci" not in project.covey("user", "list", *state).out.split()
    assert server.connect("admin").watch(run.number).stop_reason == "its owner was removed"
    heir = project.covey("user", "add", "ci", *state).out.splitlines()[-1]
    assert covey.connect(server.url, token=heir).list_runs() == []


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
    assert project.refusal("backup", "copy", "--state", server.state) == "copy is there already; name a new folder"
    server.stop()
    server.state = project / "copy"
    server.start()
    project.write("go")
    run = server.connect().watch(number)
    assert run.counts == {"pass": 2001} and run.result("t[n=1]").read_file("1") == b"kept"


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


def test_it_listens_beyond_loopback_only_with_tls_and_is_alone_with_its_state(project, monkeypatch):
    require("openssl")
    assert "tokens would cross the network in the clear" in project.refusal(
        "serve", "--state", "s", "--host", "0.0.0.0"
    )
    assert not (project / "s").exists()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subprocess.run([*request.split(), "-subj", "/CN=covey", "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    assert "PEM form" in project.refusal("serve", "--state", "s", "--tls-cert", "cert.pem")
    assert "holds other files" in project.refusal("serve", "--state", ".", "--port", "0")
    tls = "--tls-cert", project / "cert.pem", "--tls-key", project / "key.pem", "--trust-users"
    with Served(project, monkeypatch, *tls) as server:
        assert "another server is using" in project.refusal("serve", "--state", server.state, "--port", "0")
        assert "already in use" in project.refusal("serve", "--state", "s", "--port", server.port)
        assert "--ca FILE" in project.covey("runs").err
        assert project.covey("login", server.url, "--ca", "cert.pem").status == 0
        assert project.run("--", "true").status == 0
        browser = server.http(None, verify=ssl.create_default_context(cafile="cert.pem"))
        assert "Secure" in browser.post("/login", data={"token": server.tokens["owner"]}).headers["set-cookie"]
    with contextlib.closing(sqlite3.connect(server.state / "server.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "from a newer covey" in project.covey("serve", "--state", server.state, "--port", "0").err


def test_another_folders_run_never_stands_in_for_this_ones(project, server):
    project.suite('tasks.t.run = "false"').write("other/covey.toml", 'tasks.other.run = "true"')
    assert project.run(cwd="other").status == 0
    assert "has no run of yours from this folder" in project.refusal("report")
    assert project.run("--resume").verdicts == {"t": "fail"} and project.run(cwd="other").status == 0
    assert project.run("--resume").verdicts == project.run("--failed").verdicts == {"t": "fail"}
    assert project.run(cwd="other").status == 0 and project.covey("report").status == 1
    assert project.covey("diff").out.count("run 2") and project.covey("report", cwd="/").status == 0
    connection, green = server.connect(), covey.Suite("other").task("t", run="true")
    first = connection.run(green).number
    assert connection.run(covey.Suite().task("t", run="false"), resume=True).number != first
    assert connection.run(green, resume=True).number == first


def test_output_that_lacks_a_hidden_file_is_neither_cached_nor_accepted(project, server):
    project.write(".settings", "x\n"), project.write("expected", "x\n")
    project.suite("""
        defaults = { cache = true, tools = [] }
        tasks = { absent.run = "! grep x .settings", shown = { run = "cat .settings | sort", expect = "expected" } }
    """)
    assert "it may have missed .settings" in project.run().out and not project.run().entries["absent"]["cached"]
    assert project.covey("accept").status == 1 and (project / "expected").read_text() == "x\n"


@pytest.mark.parametrize("version", range(1, len(CATALOGUE.steps) + 1))
def test_every_released_state_opens_whole_and_its_paused_run_goes_on(project, monkeypatch, version):
    shutil.copytree(REPOSITORY / f"tests/stores/server-{version}", project.folder.parent / "server")
    monkeypatch.setenv("GO", "1")
    server = Served(project, monkeypatch, "--trust-users", "--keep-for", "100000d", users=())
    server.tokens |= {name: server.accounts.replace_token(name) for name in ("owner", "reader")}
    with server:
        (run,) = server.connect("reader").list_runs()
        assert (run.name, run.counts) == ("first", {"pass": 1, "fail": 1})
        assert run.result("t[n=2]").read_file("input") == b"kept\n"
        assert server.connect().status(2).paused and server.connect().unpause(2)
        assert server.connect().watch(2).result("later").stdout == b"kept\n"
        assert server.http().post("/api/v1/runs/1/rerun-failed").json()["summary"]["tasks"] == 1


def test_runs_go_when_their_time_is_up(project, monkeypatch):
    with Served(project, monkeypatch, "--trust-users") as server:
        assert project.run("--", "true").status == 0
        server.stop()
        server.options += ("--keep-for", "1ms")
        server.start()
        wait_until(lambda: server.connect().list_runs() == [])


@pytest.mark.parametrize("options", [[], ["--behind-proxy"]])
def test_a_proxys_headers_count_only_behind_one(project, monkeypatch, options):
    with Served(project, monkeypatch, *options) as server:
        headers = {"X-Forwarded-Proto": "https", "Host": "covey.example", "Origin": "https://covey.example"}
        answer = server.http(None).post("/login", data={"token": server.tokens["owner"]}, headers=headers)
        assert answer.status_code == 303 and ("Secure" in answer.headers["set-cookie"]) == bool(options)


def test_an_upload_shows_its_progress_on_a_terminal(project, server):
    with (project / "large").open("wb") as file:
        file.truncate(1 << 30)
    project.suite('tasks.t = { run = "true", inputs = "large" }')
    with Terminal([*COVEY, "run", "--on", server.url]) as terminal:
        terminal.wait_for(b"] files: ")
        terminal.type(b"\x03")
        assert terminal.wait() == 130


def test_an_ad_hoc_run_names_its_inputs_and_accept_stays_in_its_checkout(project, server):
    project.write("a.txt", "text")
    assert project.run("--input", "{f}", "-a", "f=a.txt", "--", "cat", "{f}").status == 0
    assert "--input src,lib matches no file" in project.refusal("run", "--input", "src,lib", "--", "true")
    project.task("run = 'echo new'\nexpect = 'out'")
    copy = project.write("../copy/covey.toml", (project / "covey.toml").read_text()).parent
    assert f"submitted from {project.folder}" in project.covey("accept", "--run", "2", cwd=copy).err
    assert not (project / "out").exists()


def test_the_command_of_a_killed_lease_is_ended(project, server):
    holder = project.suite("devices.rig.kind = 'command'").start("lease", "rig", "--", "sleep 999; true")
    project.wait_for("sleep")
    holder.kill()
    project.finish(holder)
    assert not project.processes("sleep")
