"""A server from its users' side: the same commands, uploads, logins, and a fair share of the workers."""

import contextlib
import os
import signal
import socket
import stat
import sys
import threading
from pathlib import Path

import pytest
from support import COVEY, REPOSITORY, Terminal, require, wait_until
from support.servers import shared_server

import covey

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with shared_server(tmp_path_factory, "-j2", "--trust-users") as server:
        yield server


@pytest.fixture
def server(module_server, project, monkeypatch):
    with module_server.lent_to(project, monkeypatch) as server:
        yield server


class Relay:
    """A relay to the server that counts what clients send, and can cut their connections."""

    def __init__(self, server):
        self.server = server
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.connections = []
        self.sent = 0
        self.cut_after = None  # it cuts once, when so many bytes have been sent
        self.cut_at = None  # it cuts once, in place of passing these bytes on
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(self.server.port)))
                self.connections += [near, far]
                for ends in (near, far, True), (far, near, False):
                    threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, source, target, is_from_client):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_from_client:
                    self.sent += len(data)
                if self.cut_after and self.sent > self.cut_after:
                    self.cut_after = None
                    break
                if self.cut_at and self.cut_at in data:
                    self.cut_at = None
                    break
                target.sendall(data)
        self.cut(source, target)

    def cut(self, *connections):
        for connection in connections or self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(server):
    relay = Relay(server)
    with relay.listener:
        yield relay
        relay.cut(relay.listener, *relay.connections)


def latest(server):
    """Returns the number of the owner's latest run, as a command takes it."""
    return str(max(run.number for run in server.connect().list_runs()))


# The daily commands


@pytest.fixture
def first(project, server):
    """The outcome of a run with one pass and one new result. No command may make a local store."""
    project.write("cases/a.in", "1\n")
    project.write("cases/b.in", "2\n")
    project.write("cases/a.out", "1\n")
    project.write("known.txt", "gone[n=9]\n")
    project.suite("""
        axes = { f.glob = "cases/*.in", n.command = "echo 0x10", unused = [3.10] }
        [tasks.t]
        run = "cat {f}; echo {n} >{out}/n"
        expect = "cases/{f.stem}.out"
        rules = [{ when.listed = "known.txt", xfail = "known" }]
    """)
    yield project.run()
    assert not (project / ".covey").exists()


def test_a_run_gives_its_verdicts_and_a_hint_that_names_the_server(server, first):
    assert [*first.verdicts.values()] == ["pass", "new"]
    assert f"covey show --run {latest(server)} --on {server.url} ID" in first.out


def test_a_runs_warnings_name_the_clients_files(first):
    assert "known.txt:1: gone[n=9] matches nothing" in first.out
    assert "covey.toml:1: axes.unused" in first.out


def test_report_ends_as_the_run_did(project, first):
    report = project.covey("report", "--junit", "r.xml", "--html", "r.html", "--trace", "r.json")
    assert report.status == 1
    assert report.out.splitlines()[-1] == first.out.splitlines()[-1]


def test_show_gives_a_tasks_recent_verdicts(project, server, first):
    assert f"recent: new ({latest(server)})" in project.covey("show", "*b.in*").out


def test_accept_writes_the_clients_file(project, first):
    assert project.covey("accept").status == 0
    assert (project / "cases/b.out").read_text() == "2\n"


def test_a_run_of_the_failed_tasks_has_only_those_and_diff_sees_them_fixed(project, first):
    project.write("cases/b.out", "2\n")
    assert project.run("--failed").verdicts == {"t[f=cases/b.in,n=0x10]": "pass"}
    assert "1 fixed" in project.covey("diff").out


def test_fetch_brings_a_runs_files(project, server, first):
    assert project.covey("fetch", latest(server), "got").status == 0
    assert (project / "got/t/f=cases%2Fa.in/n=0x10/out/n").read_text() == "0x10\n"


def test_an_edit_shows_in_the_list_of_runs(project, server, first):
    assert project.covey("edit", latest(server), "--name", "été", "--priority", "-2").status == 0
    assert project.covey("runs").out.splitlines()[1].split()[:4] == [latest(server), "owner", "-2", "été"]


def test_check_tries_the_suite_on_the_servers_workers(project, first):
    assert project.covey("check").status == 0


def test_watching_an_ended_run_gives_its_exit_status(project, server, first):
    assert project.covey("watch", latest(server)).status == 1


def test_a_removed_run_is_gone(project, server, first):
    number = latest(server)
    assert project.covey("rm", number).status == 0
    assert project.refusal("report", number).startswith(f"there is no run {number}")


def test_a_stranger_cannot_watch_a_run(server, first):
    number = latest(server)
    assert server.act_as("stranger").refusal("watch", number).startswith(f"there is no run {number} that you may see")


def test_the_compilers_example_gets_the_verdicts_of_a_local_run(project, server):
    require("gcc", "clang", "tcc")
    arguments = REPOSITORY / "examples/compilers", "-s", "opt=-O2"
    on_the_server = project.run(*arguments).verdicts
    project.run_options = ["--state", "state"]
    assert on_the_server == project.run(*arguments).verdicts
    assert len(on_the_server) == 15


# Which run a command means


@pytest.fixture
def two_folders(project, server):
    """A project with a red suite, and a green one in the folder `other`."""
    project.suite('tasks.t.run = "false"').write("other/covey.toml", 'tasks.other.run = "true"')
    return project


def test_another_folders_run_is_not_reported_as_this_ones(two_folders):
    assert two_folders.run(cwd="other").status == 0
    assert "has no run of yours from this folder" in two_folders.refusal("report")


def test_another_folders_run_is_not_resumed_or_run_again_as_this_ones(two_folders):
    for option in ("--resume", "--resume", "--failed"):
        assert two_folders.run(cwd="other").status == 0
        assert two_folders.run(option).verdicts == {"t": "fail"}


def test_report_and_diff_mean_this_folders_runs_or_else_the_latest(two_folders, server):
    two_folders.run()
    earlier = latest(server)
    for folder in ("other", ".", "other"):
        two_folders.run(cwd=folder)
    assert two_folders.covey("report").status == 1
    assert f"run {earlier}" in two_folders.covey("diff").out
    assert two_folders.covey("report", cwd="/").status == 0


def test_python_resumes_only_the_run_of_the_same_folder(two_folders, server):
    connection = server.connect()
    green = covey.Suite("other").task("t", run="true")
    first = connection.run(green).number
    assert connection.run(covey.Suite().task("t", run="false"), resume=True).number != first
    assert connection.run(green, resume=True).number == first


def test_a_resume_warns_of_an_edit_that_makes_nothing_run_again(project, server):
    project.write("lib.py", "x = 1")
    project.write("test_a.py", "import lib\ndef test(): assert lib.x")
    project.suite(f'tasks.t.tests = {{ pytest = ".", program = ["{sys.executable}", "-m", "pytest"] }}').run()
    assert "changed since" not in project.run("--resume").out
    project.write("lib.py", "x = 0")
    assert "lib.py changed since run" in project.run("--resume").out


def test_accept_stays_in_the_checkout_that_submitted_the_run(project, server):
    project.task("run = 'echo new'\nexpect = 'out'")
    copy = project.write("../copy/covey.toml", (project / "covey.toml").read_text()).parent
    assert f"submitted from {project.folder}" in project.covey("accept", "--run", latest(server), cwd=copy).err
    assert not (project / "out").exists()


# Files


def test_a_task_gets_the_clients_files_as_they_were_when_submitted(project, server):
    project.write("data", "then")
    project.suite(f"""
        [tasks]
        wait.run = "until [ -e {project / "go"} ]; do sleep 0.02; done"
        read = {{ run = "cat data", inputs = "data", needs = "wait" }}
    """)
    number = server.detach()
    project.write("data", "now")
    project.write("go")
    assert server.connect().watch(number).result("read").stdout == b"then"


def test_a_task_sees_no_token(project, server):
    assert project.task('run = "! env | grep covey_[0-9a-f]"').verdicts == {"t": "pass"}


def test_a_missed_file_is_not_a_known_failure(project, server):
    project.write("undeclared", "x")
    outcome = project.task('run = "cat undeclared"\nxfail = "known"')
    assert outcome.only["reason"] == "it looked for undeclared, which was not uploaded; name it in `inputs`"


def test_a_child_gets_no_file_that_was_not_uploaded(project, server):
    project.write("expected/child", "x")
    project.suite(f"""
        tasks.parent.run = '''
        echo '{{"name": "c", "run": "true", "expect": "expected/child"}}' >{{children}}
        echo '{{"name": "d", "run": ["cat"], "stdin": "{server.log}"}}' >>{{children}}
        '''
    """)
    run = server.connect().watch(server.detach())
    assert "expected/child: it was not uploaded" in run.result("parent/c").reason
    assert not [name for name in os.listdir(project.folder) if "probe" in name]


@pytest.fixture
def misses_a_hidden_file(project, server):
    project.write(".settings", "x\n")
    project.write("expected", "x\n")
    return project.suite("""
        defaults = { cache = true, tools = [] }
        tasks = { absent.run = "! grep x .settings", shown = { run = "cat .settings | sort", expect = "expected" } }
    """).run()


def test_a_task_that_missed_a_hidden_file_is_never_green(project, misses_a_hidden_file):
    assert "it looked for .settings" in misses_a_hidden_file.out
    assert project.run().verdicts["absent"] == "error"


def test_a_task_may_list_what_was_not_uploaded(project, server):
    project.write(".hidden/file", "12345")
    assert project.task('run = "find . -size 5c"').status == 0
    assert project.stdout("t") == b"./.hidden/file\n"


def test_output_that_missed_a_hidden_file_is_not_accepted(project, misses_a_hidden_file):
    assert misses_a_hidden_file.verdicts["shown"] == "error"
    assert "Nothing to accept" in project.covey("accept").out
    assert (project / "expected").read_text() == "x\n"


def test_an_ad_hoc_run_uploads_the_inputs_that_it_names(project, server):
    project.write("a.txt", "text")
    assert project.run("--input", "{f}", "-a", "f=a.txt", "--", "cat", "{f}").status == 0


def test_an_input_that_matches_nothing_is_refused(project, server):
    assert "--input src,lib matches no file" in project.refusal("run", "--input", "src,lib", "--", "true")


@pytest.fixture
def many_inputs(project):
    for number in range(200):
        project.write(f"in/{number}", os.urandom(2000))
    project.suite('tasks.t = { run = "ls in | wc -l | grep -q 200", inputs = "in" }')


def test_a_cut_upload_and_a_lost_answer_are_retried_and_make_one_run(relay, many_inputs):
    relay.cut_after = 100_000
    relay.cut_at = b"201 Created"
    connection = covey.connect(relay.url)
    assert connection.run().ok
    assert len(connection.list_runs()) == 1
    assert (relay.cut_after, relay.cut_at) == (None, None)


def test_files_that_the_server_has_are_not_sent_again(relay, many_inputs):
    connection = covey.connect(relay.url)
    assert connection.run().ok
    relay.sent = 0
    assert connection.run().ok
    assert relay.sent < 4000


def test_ctrl_c_during_an_upload_leaves_no_run(project, server):
    def partial_files():
        return [*server.files_of("owner").glob("partial-*")]

    with (project / "large").open("wb") as file:
        file.truncate(1 << 28)
    process = project.suite('tasks.t = { run = "true", inputs = "large" }').start_run()
    wait_until(lambda: any(each.exists() and each.stat().st_size > 1 << 20 for each in partial_files()))
    process.send_signal(signal.SIGINT)
    assert project.finish(process).status == 130
    assert server.connect().list_runs() == []
    wait_until(lambda: not partial_files())


def test_an_upload_shows_its_progress_on_a_terminal(project, server):
    with (project / "large").open("wb") as file:
        file.truncate(1 << 30)
    project.suite('tasks.t = { run = "true", inputs = "large" }')
    with Terminal([*COVEY, "run", "--on", server.url]) as terminal:
        terminal.wait_for(b"] files: ")
        terminal.type(b"\x03")
        assert terminal.wait() == 130


# Logging in and watching


@pytest.fixture
def no_token(project, server, monkeypatch):
    project.server_url = None
    monkeypatch.delenv("COVEY_TOKEN")


def test_a_command_without_a_token_says_how_to_log_in(project, server, no_token):
    refusal = project.refusal("runs", "--on", server.url)
    assert refusal.startswith(f"there is no token for {server.url}; run `covey login")


def test_login_refuses_a_wrong_token(project, server, no_token):
    assert "does not know this token" in project.covey("login", server.url, input=b"wrong\n").err


def test_login_finds_the_token_in_a_saved_file_and_keeps_it_private(project, server, no_token):
    saved = b"\xef\xbb\xbfThe token:\r\n" + server.tokens["owner"].encode() + b" \r\n\r\n"
    assert project.covey("login", server.url + "/", input=saved).out == f"Logged in to {server.url} as owner\n"
    assert stat.S_IMODE(Path(os.environ["XDG_CONFIG_HOME"], "covey/logins.json").stat().st_mode) == 0o600


@pytest.fixture
def detached(project, server, relay, no_token):
    """The number of a run, made after a login, of which three tasks wait for the file `go`."""
    project.covey("login", relay.url, input=server.tokens["owner"].encode())
    command = f"until [ {{n}} -lt 3 ] || [ -e {project / 'go'} ]; do sleep 0.02; done; [ {{n}} != 4 ]"
    assert (
        project.covey("run", "--on", relay.url, "--detach", "-a", "n=1..5", "--", command).out == f"{latest(server)}\n"
    )
    return latest(server)


def test_ctrl_c_ends_a_watch_and_not_its_run(project, server, detached):
    watch = project.start("watch", detached, "-v")
    assert any(line.startswith(b"PASS") for line in watch.stdout)
    watch.send_signal(signal.SIGINT)
    assert project.finish(watch).status == 130
    project.write("go")
    assert server.connect().watch(int(detached)).counts == {"pass": 4, "fail": 1}


def test_a_watch_goes_on_after_a_lost_connection_and_shows_each_result_once(project, relay, detached):
    watch = project.start("watch", "-v", "--json", project.report)
    first = next(line for line in watch.stdout if line.startswith(b"PASS"))
    relay.cut()
    assert b"lost" in watch.stderr.readline()
    project.write("go")
    lines = [first, *watch.stdout]
    outcome = project.finish(watch)
    assert outcome.status == 1
    assert [*outcome.verdicts.values()] == ["pass"] * 3 + ["fail", "pass"]
    assert sum(line.startswith((b"PASS", b"FAIL")) for line in lines) == 5


# Python


def test_python_gets_events_and_can_stop_the_run_from_one(server):
    events = []
    control = covey.Control()

    def on_event(event):
        events.append(event)
        if isinstance(event, covey.TaskEnded) and event.result.id == "first":
            assert event.result.stdout == b"3.10 caf\xe9\n"
            control.stop("enough")

    suite = covey.Suite().task("first", run=["echo", "3.10", Path(os.fsdecode(b"caf\xe9"))])
    suite.task("second", run=["sleep", "999"], needs="first")
    run = server.connect().run(suite, on_event=on_event, control=control, description="why")
    assert (run.state, run.stop_reason, run.description, run.owner) == ("stopped", "enough", "why", "owner")
    kinds = [type(event) for event in events if type(event) is not covey.FilesMoved]
    assert kinds[:4] == [covey.RunStarted, covey.WorkerJoined, covey.AttemptStarted, covey.TaskEnded]


def test_covey_run_takes_a_servers_url(server):
    assert covey.run(covey.Suite().axis("n", range(3)).task("t", run="true {n}"), on=server.url).counts == {"pass": 3}


# Sharing the workers


def small_suite():
    return covey.Suite().axis("n", range(10)).task("t", run=["true", "{n}"]).task("wide", run="true", cpus=2)


def test_a_small_run_is_not_stuck_behind_anothers_large_one(server):
    large = server.connect("stranger").submit(covey.Suite().axis("n", range(200_000)).task("t", run=["true", "{n}"]))
    assert server.connect().run(small_suite()).ok
    assert server.connect("stranger").stop(large).unfinished > 100_000


def test_a_paused_run_gives_its_cores_to_a_waiting_one(project, server):
    holder = server.detach("-a", "n=1,2", "--", "sleep", "999", user="stranger")
    project.wait_for("sleep", 2)
    waiting = server.connect().submit(small_suite())
    assert {task.why for task in server.connect().status(waiting).tasks} >= {"waits for 1 cpu (0 free)"}
    server.connect("stranger").pause(holder)
    assert server.connect().watch(waiting).ok


def test_priority_orders_ones_own_runs_and_no_slot_is_used_twice(project, server):
    log = project / "log"
    connection = server.connect()
    blocker = server.detach("-a", "n=1,2", "--", "sleep", "999")
    project.wait_for("sleep", 2)
    runs = {}
    for name in ("low", "high", "raised"):
        command = f"echo {name} >>{log}; mkdir {log}.alone; sleep 0.35; rmdir {log}.alone; : {{n}}"
        suite = covey.Suite().axis("n", [1, 2]).task("t", run=command, cpus=2)
        runs[name] = connection.submit(suite, priority=int(name == "high"))
        connection.status(runs[name])
    connection.edit(runs["raised"], priority=2)
    connection.stop(blocker)
    assert all(connection.watch(run).ok for run in runs.values())
    assert project.log() == ["raised"] * 2 + ["high"] * 2 + ["low"] * 2


# Users


def user_command(server, *arguments):
    return server.project.covey("user", *arguments, "--state", server.state)


@pytest.fixture
def ci_token(server):
    return user_command(server, "add", "ci").out.splitlines()[-1]


def submit_long_run(server, token):
    return covey.connect(server.url, token=token).submit(covey.Suite().task("t", run=["sleep", "999"]))


@pytest.mark.parametrize(
    ("name", "refusal"), [("OWNER", "there is a user OWNER already"), ("a/b", "is no user's name")]
)
def test_a_taken_or_invalid_name_is_refused(project, server, name, refusal):
    assert refusal in project.refusal("user", "add", name, "--state", server.state)


def test_no_token_is_stored(server, ci_token):
    assert not any(ci_token.encode() in path.read_bytes() for path in server.state.glob("server.sqlite*"))


def test_a_new_token_ends_the_old_one_and_keeps_the_runs(server, ci_token):
    run = submit_long_run(server, ci_token)
    new_token = user_command(server, "token", "ci").out.splitlines()[-1]
    with pytest.raises(covey.InputError, match="does not know this token"):
        covey.connect(server.url, token=ci_token)
    assert covey.connect(server.url, token=new_token).open_run().number == run.number


def test_a_removed_user_is_not_listed(server, ci_token):
    assert user_command(server, "remove", "ci").status == 0
    assert "ci" not in user_command(server, "list").out.split()


def test_a_removed_users_run_is_stopped(server, ci_token):
    run = submit_long_run(server, ci_token)
    user_command(server, "remove", "ci")
    assert server.connect("admin").watch(run.number).stop_reason == "its owner was removed"


def test_a_later_user_of_the_same_name_inherits_no_run(server, ci_token):
    submit_long_run(server, ci_token)
    user_command(server, "remove", "ci")
    assert covey.connect(server.url, token=user_command(server, "add", "ci").out.splitlines()[-1]).list_runs() == []
