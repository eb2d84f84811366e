"""What every backend must do alike. Each has two slots, and `shipped` sends files as to a host without them."""

import os
import re
import signal
import sys
import time

import psutil
import pytest
from support import mpiexec, require, require_isolation, require_modules, wait_until
from support.clusters import Cluster
from support.hosts import this_machine
from support.runners import use_this_python, verdicts

slow = pytest.mark.slow


@pytest.fixture(
    params=[
        "local",
        *(
            pytest.param(name, marks=slow)
            for name in ("shipped", "dask", "cluster", "mpi", "mpi-shipped", "server-shipped", "ssh", "ssh-shipped")
        ),
    ]
)
def anywhere(request, project, monkeypatch):
    """A project whose runs go to each backend in turn."""
    monkeypatch.setenv("LOG", str(project / "log"))
    name = request.param
    project.backend = name
    if name == "server-shipped":
        request.getfixturevalue("server")
        yield project
        return
    if name == "cluster":
        with Cluster(project) as cluster:
            cluster.workers("a", "b")
            yield project
        return
    project.run_options = ["--ship"] if "shipped" in name else []
    if name.startswith("ssh"):
        with this_machine(project, monkeypatch):
            project.run_options += ["--on", "ssh:a,b", "-j1"]
            yield project
        return
    if name.startswith("mpi"):
        project.launcher = mpiexec(3)
        project.run_options += ["--on", "mpi", "-j1"]
    elif name == "dask":
        require_modules("distributed", "cryptography")
        project.run_options += ["--on", "dask", "-j2"]
    else:
        project.run_options += ["-j2"]
    yield project


def coordinator_of(process):
    if "mpiexec" not in process.args[0]:
        return psutil.Process(process.pid)
    ranks = [each for each in psutil.Process(process.pid).children(True) if "--json" in each.cmdline()]
    return next(each for each in ranks if each.environ().get("PMI_RANK") == "0" and not each.name().startswith("task"))


def test_a_suite_of_every_kind_of_task_gives_the_same_results(anywhere):
    anywhere.write("in $x'.txt", "hello\n")
    anywhere.write("expected/hello", "hello\n")
    anywhere.write("tool.sh", "#!/bin/sh\necho 1..2; echo ok 1 a; echo not ok 2 b\n", executable=True)
    outcome = anywhere.suite(r"""
        axes.f.glob = "*.txt"
        [tasks]
        same = { run = "cat {f} {f.abs} {root}/{f} | uniq", expect = "expected/hello" }
        differs = { run = "echo bye", expect = "expected/hello" }
        new = { run = "pwd", expect = "expected/none" }
        stdin = { run = ["cat"], stdin = "expected/hello", expect = "expected/hello" }
        known = { run = "false", xfail = "known" }
        absent = { run = ["./absent"] }
        crash = { run = "kill -SEGV $$" }
        tap = { run = ["./tool.sh"], results = { format = "tap" } }
        bytes = { run = "printf 'a\\0\\377'; head -c 3000000 /dev/zero >&2" }
        loss = { run = "echo loss=0.5; echo steps 3 >>$COVEY_METRICS", metrics = { loss = 'loss=(\S+)' } }
        flaky = { run = "test -e $LOG || { touch $LOG; false; }", retries = 1 }
        leftover = { run = "setsid sleep 999 & echo ok" }
        blocked = { run = "true", needs = "differs" }
    """).run()
    assert outcome.verdicts == {
        "same[f=in $x'.txt]": "pass",
        **dict.fromkeys(["stdin", "bytes", "loss", "leftover", "tap::a"], "pass"),
        **dict.fromkeys(["differs", "crash", "tap", "tap::b"], "fail"),
        "new": "new",
        "known": "xfail",
        "absent": "error",
        "flaky": "flaky",
        "blocked": "blocked",
    }
    assert outcome.entries["differs"]["reason"].endswith(" expected/hello")
    assert outcome.entries["loss"]["metrics"] == {"loss": 0.5, "steps": 3}
    assert anywhere.stdout("bytes") == b"a\0\xff"
    assert anywhere.covey("accept", "-k", "new").status == 0
    assert (anywhere / "expected/none").read_text() == f"{anywhere.folder}\n"


def test_an_isolated_task_has_its_own_folders_and_no_others(anywhere):
    require_isolation()
    anywhere.write("data", "in\n")
    outcome = anywhere.suite("""
        defaults.isolate = true
        setup.env.run = "echo set >{setup.env}/up"
        [tasks]
        first = { run = "cat data {setup.env}/up >{out}/a; touch {checkpoint}/a {shared}/a /tmp/a; echo n 1 >$COVEY_METRICS", inputs = "data" }
        second.run = "cat {needs.first}/a; test ! -e /tmp/a"
        outside.run = "touch $LOG"
        large = { run = "head -c 90000000 /dev/zero >/tmp/a; sleep 30", memory = "30M" }
    """).run()
    assert outcome.verdicts == {"first": "pass", "second": "pass", "outside": "fail", "large": "fail"}
    assert outcome.entries["large"]["reason"] == "exceeded its `memory` of 30 MiB"
    assert (anywhere.stdout("second"), outcome.entries["first"]["metrics"]) == (b"in\nset\n", {"n": 1})


@slow
def test_other_runners_tests_run_where_their_build_is(anywhere, monkeypatch):
    require("cmake", "make")
    use_this_python(monkeypatch)
    lines = [f"add_test(NAME t{n} COMMAND sh ${{CMAKE_SOURCE_DIR}}/check.sh {n})" for n in range(4)]
    anywhere.write(
        "CMakeLists.txt", "\n".join(["cmake_minimum_required(VERSION 3.22)\nproject(p NONE)\nenable_testing()", *lines])
    )
    anywhere.write("check.sh", "test -e CMakeCache.txt && test $1 != 2")
    anywhere.write("lib.py", "LAST = 199")
    test = "import lib, os, pytest\n@pytest.mark.parametrize('n', range(200))\ndef test(n):\n    if n == 50: os.abort()\n    assert n != lib.LAST"
    anywhere.write("tests/test_a.py", test)
    anywhere.write("tests/test_b.py", "def test(): pass")
    anywhere.suite(f"""
        [tasks.build]
        run = "cmake -S {{root}} -B {{work}}"
        inputs = ["CMakeLists.txt", "check.sh"]
        [tasks.native]
        tests = {{ ctest = "{{work.build}}" }}
        [tasks.python]
        tests = {{ pytest = "tests", program = ["{sys.executable}", "-m", "pytest"] }}
        """)
    found = verdicts(anywhere.run())
    red = {"t2": "fail", "tests/test_a.py::test[50]": "fail", "tests/test_a.py::test[199]": "fail"}
    assert (len(found), {name: verdict for name, verdict in found.items() if verdict != "pass"}) == (205, red)
    anywhere.write("check.sh", "true")
    assert verdicts(anywhere.run("--failed")) == red | {"t2": "pass"}


def test_a_running_task_can_be_watched(anywhere):
    anywhere.suite(
        r"""
        [tasks.t]
        run = "echo loss=2; echo steps 7 >>$COVEY_METRICS; sleep 0.1; printf '1%%\\r2%%' >&2; until test -e $GO; do sleep 0.02; done; echo end"
        metrics.loss = 'loss=(\S+)'
    """.replace("$GO", str(anywhere.folder.parent / "go"))
    )
    run = anywhere.start_run()
    anywhere.wait_for("sleep")
    tail = anywhere.start("tail", "t", text=True)
    assert tail.stdout.readline() == "loss=2\n"
    wait_until(lambda: re.search(r"\n +loss 2, steps 7\n +2%\n", anywhere.covey("status").out))
    anywhere.write("../go")
    assert (tail.stdout.read(), tail.wait(), anywhere.finish(run).status) == ("end\n", 0, 0)
    tail.communicate()


def test_a_checkpoint_outlasts_a_failure_a_timeout_and_ctrl_c_and_results_are_gathered(anywhere):
    anywhere.suite(
        """
        [tasks.t]
        run = """
        + '"""'
        + """
            echo x >>{checkpoint}/count
            case $(wc -l <{checkpoint}/count | tr -d ' ') in 1) false;; 2) sleep 9;; 3) touch $LOG; sleep 9;; esac
            cp {checkpoint}/count {out}
        """
        + '"""'
        + """
        timeout = 1.5
        retries = 2
        [tasks.sum]
        run = "cat {gather.t}/*/count"
    """
    )
    run = anywhere.start_run()
    wait_until((anywhere / "log").exists)
    coordinator_of(run).send_signal(signal.SIGINT)
    anywhere.finish(run)
    assert anywhere.run("--resume").verdicts == {"t": "pass", "sum": "pass"}
    assert anywhere.stdout("sum") == b"x\n" * 4


def test_many_short_tasks_run_once_each_and_on_every_slot(anywhere):
    outcome = anywhere.run("-a", "n=1..1500", "--", "echo {n}:{slot} >>$LOG")
    ran = [word.split(":") for word in anywhere.log()]
    assert outcome.status == 0
    assert sorted(int(n) for n, _ in ran) == [*range(1, 1501)]
    assert {slot for _, slot in ran} == {"0", "1"}


def test_no_task_waits_behind_a_long_one_while_a_slot_is_free(anywhere):
    """The long one ends only after all others have."""
    wait = 'until [ "$(wc -l <$LOG)" = 599 ]; do sleep 0.05; done'
    outcome = anywhere.run(
        "--timeout", "30", "-a", "n=1..600", "--", f"if [ {{n}} = 50 ]; then {wait}; fi; echo >>$LOG"
    )
    assert outcome.status == 0


def test_out_reaches_needs_and_children_fresh_or_from_the_cache(anywhere):
    anywhere.write("parts/a", "1")
    anywhere.write("parts/b", "2")
    anywhere.suite(r"""
        axes.n.range = [1, 4]
        defaults = { cache = true, tools = [], volatile_env = ["WORKER"] }
        [tasks.build]
        inputs = "parts"
        run = '''
        echo build >>$LOG; cat parts/* >{out}/data; mkdir {out}/bin; ln -s ../data {out}/bin/link; : >{out}/empty
        printf '#!/bin/sh\necho ran' >{out}/bin/tool; chmod 750 {out}/bin/tool; head -c 3000000 /dev/zero >{out}/big
        '''
        [tasks.use]
        run = '''
        echo use >>$LOG; cd {needs.build}; echo {n} $(bin/tool) $(cat bin/link empty) $(wc -c <big)
        ls -l bin/tool | grep -q rwxr-x---
        '''
        [tasks.split]
        inputs = "parts"
        run = '''for f in {root}/parts/*; do echo '{"name": "'${f##*/}'", "run": ["cat", "'$f'"]}'; done >{children}'''
    """)
    outcome = anywhere.run()
    assert outcome.status == 0
    assert sorted(anywhere.log()) == ["build", *["use"] * 4]
    assert anywhere.stdout("use[n=4]") == b"4 ran 12 3000000\n"
    assert anywhere.stdout("split/b") == b"2"
    assert all(task["cached"] for task in anywhere.run().tasks)
    assert anywhere.log() == []
    anywhere.write("parts/b", "3")
    assert anywhere.run().status == 0
    assert anywhere.stdout("use[n=1]") == b"1 ran 13 3000000\n"


def test_a_timeout_gives_the_grace_and_leaves_nothing(anywhere):
    task = anywhere.task("""
        run = "echo hi; setsid sleep 999 & trap 'echo term >>$LOG' TERM; sleep 999 & wait; sleep 999"
        timeout = 1
        grace = 0.5
    """).only
    assert (task["verdict"], anywhere.log(), anywhere.stdout("t")) == ("timeout", ["term"], b"hi\n")
    assert not anywhere.processes("sleep")


def test_the_environment_is_the_workers_own(anywhere):
    assert anywhere.task('run = ["env", "-0"]').status == 0
    seen = {entry.partition(b"=")[0].decode() for entry in anywhere.stdout("t").split(b"\0") if entry}
    seen -= {"COLUMNS", "LINES"}  # readline may set them in this process, unknown to os.environ
    of_sshd = {
        "USER",
        "LOGNAME",
        "MAIL",
        "SHELL",
        "SHLVL",
        "PWD",
        "_",
        "SSH_CLIENT",
        "SSH_CONNECTION",
        "SSH_ASKPASS_REQUIRE",
    }
    assert seen - {*os.environ, "WORKER", *(of_sshd if "ssh" in anywhere.backend else ())} == {"COVEY_METRICS"}
    assert "TEST_MARK" in seen


def test_running_tasks_obey_pause_unpause_and_stop(anywhere):
    process = anywhere.start_run("--timeout", "60", "-a", "n=1..3", "--", "sleep 999; : {n}")
    sleeps = anywhere.wait_for("sleep", 2)
    assert anywhere.covey("pause").status == 0
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in sleeps))
    assert anywhere.covey("unpause").status == 0
    wait_until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in sleeps))
    assert anywhere.covey("stop", "-k", "cmd[n=1]").status == 0
    wait_until(lambda: {*anywhere.processes("sleep")} - {*sleeps})
    assert anywhere.covey("stop").status == 0
    outcome = anywhere.finish(process)
    assert outcome.status == 1
    assert {*outcome.verdicts.values()} == {"cancelled"}
    assert not anywhere.processes("sleep")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_a_run_that_resumes(anywhere, number):
    if anywhere.server_url and number == signal.SIGKILL:
        pytest.skip("a server's run outlives its client")
    anywhere.suite("""
        axes.n.range = [1, 6]
        tasks.t.run = "echo {n} >>$LOG; [ {n} -lt 4 ] || [ -e $LOG.go ] || { setsid sleep 999 & sleep 999; }"
    """)
    process = anywhere.start_run()
    anywhere.wait_for("sleep", 4)
    wait_until(lambda: "3 pass" in anywhere.covey("status").out)
    target = coordinator_of(process) if number == signal.SIGKILL else process
    target.send_signal(number)
    outcome = anywhere.finish(process)
    if number == signal.SIGTERM:
        assert [*outcome.verdicts.values()] == ["pass"] * 3 + ["cancelled"] * 3
        assert outcome.status
        assert not anywhere.processes("sleep")
    wait_until(lambda: not anywhere.processes("sleep"), 30)
    anywhere.log()
    anywhere.write("log.go")
    assert anywhere.run("--resume").status == 0
    assert sorted(anywhere.log()) == ["4", "5", "6"]


@slow
def test_a_suspended_coordinator_keeps_its_tasks(anywhere, monkeypatch):
    if anywhere.server_url:
        pytest.skip("a server's run goes on without its client")
    silence = 6
    monkeypatch.setenv("COVEY_SILENCE", str(silence))
    process = anywhere.start_run("--", "echo ran >>$LOG; sleep 999 || true", process_group=0)
    (sleep,) = anywhere.wait_for("sleep")
    coordinator = coordinator_of(process)
    if anywhere.launcher:  # a rank has no terminal, so the system discards its SIGTSTP
        assert anywhere.covey("pause").status == 0
    else:
        coordinator.send_signal(signal.SIGTSTP)
        wait_until(lambda: coordinator.status() == psutil.STATUS_STOPPED)
    time.sleep(silence + 1)  # the agents must outlast their own timeout
    assert sleep.status() == psutil.STATUS_STOPPED
    if anywhere.launcher:
        anywhere.covey("unpause")
    else:
        coordinator.resume()
    wait_until(lambda: sleep.status() == psutil.STATUS_SLEEPING)
    sleep.terminate()
    outcome = anywhere.finish(process)
    assert (outcome.only["verdict"], outcome.only["attempts"], anywhere.log()) == ("pass", 1, ["ran"])


def test_a_task_that_no_worker_can_take_says_why(anywhere):
    outcome = anywhere.suite("""
        [tasks]
        gpus = { run = "true", gpus = 99 }
        labels = { run = "true", labels = { os = "plan9" } }
        fits = { run = "true", labels = { os = ["linux", "macos"], host = "*" } }
    """).run("--wait", "0.3")
    assert outcome.verdicts == {"gpus": "error", "labels": "error", "fits": "pass"}
    assert outcome.entries["gpus"]["reason"].startswith("needs 99 GPUs, but")
    assert outcome.entries["labels"]["reason"].startswith("needs a worker with os=plan9, but there is none (os is ")


def test_a_failing_check_keeps_every_task_from_running(anywhere):
    outcome = anywhere.suite("""
        checks = { fine = ["true"], avx = "echo no such feature; false" }
        tasks.t.run = "echo ran >>$LOG"
    """).run("--wait", "0")
    assert outcome.only["verdict"] == "error"
    assert anywhere.log() == []
    assert "is left out: the check avx failed: exit status 1: no such feature" in outcome.only["reason"]


def test_a_gang_meets_at_its_port_and_its_helpers_are_stopped(anywhere):
    anywhere.write(
        "member.py",
        "import covey, socket, sys, time\n"
        "with covey.Node() as node:\n"
        "    address = sys.argv[1], int(sys.argv[2])\n"
        "    server = node.rank == 0 and socket.create_server(address)\n"
        "    node.barrier()\n"
        "    if server:\n"
        "        server.accept()[0].sendall(b'hello')\n"
        "        time.sleep(99)\n"
        "    print(socket.create_connection(address).recv(5).decode(), node.id)\n",
    )
    anywhere.write("expected", "hello client-0\n")
    outcome = anywhere.suite(f"""
        axes.n = [1, 2]
        tasks.small.run = "true {{n}}"
        [tasks.t]
        gang = {{ roles = {{ server = 1, client = 1 }}, helpers = ["server"] }}
        run = ["{sys.executable}", "member.py", "{{gang.host}}", "{{gang.port}}", "{{n}}"]
        inputs = "member.py"
        expect = "expected"
    """).run()
    assert outcome.status == 0, outcome
    assert len(outcome.tasks) == 4, outcome


def test_the_first_member_to_fail_stops_the_rest_and_is_named_first(anywhere):
    outcome = anywhere.task("""
        gang.size = 2
        run = '''
        echo I am {gang.rank}
        if [ {gang.rank} = 0 ]; then setsid sleep 999 & touch $LOG; sleep 999; fi
        until [ -e $LOG ]; do sleep 0.02; done; exit 3
        '''
    """)
    assert outcome.only["reason"] == "rank 1: exit status 3"
    assert not anywhere.processes("sleep")
    assert re.search(
        r"(?s)rank 1 on \S+ fail.*I am 1.*rank 0 on \S+ cancelled: stopped after rank 1.*I am 0", outcome.out
    )


def test_pause_stop_and_timeout_cover_all_members(anywhere):
    process = anywhere.suite("""
        defaults = { run = ["sleep", "999"], gang.size = 2 }
        tasks = { first = {}, second = { timeout = 0.5 } }
    """).start_run()
    sleeps = anywhere.wait_for("sleep", 2)
    assert anywhere.covey("pause").status == 0
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in sleeps))
    assert anywhere.covey("unpause").status == 0
    wait_until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in sleeps))
    assert anywhere.covey("stop", "-k", "first").status == 0
    assert anywhere.finish(process).verdicts == {"first": "cancelled", "second": "timeout"}
    assert not anywhere.processes("sleep")


def test_each_shape_of_gang_gets_its_members(anywhere):
    outcome = anywhere.suite("""
        defaults.run = "[ {gang.rank}$COVEY_RESTART != 10 ] || kill -KILL $$"
        [tasks]
        whole.gang = { size = 2, restarts = 1 }
        member.gang = { size = 2, recover = "member" }
        never.gang.size = 3
        crowd = { gang = { size = 5, oversubscribe = true }, run = "true" }
        all = { gang.size = "all", run = "true" }
    """).run("--wait", "0.3")
    found = {task["id"]: (task["verdict"], task["attempts"], len(task["members"])) for task in outcome.tasks}
    assert found == {
        "whole": ("pass", 2, 2),
        "member": ("pass", 1, 3),
        "never": ("error", 0, 0),
        "crowd": ("pass", 1, 5),
        "all": ("pass", 1, 2 if anywhere.backend in ("cluster", "mpi", "mpi-shipped", "ssh", "ssh-shipped") else 1),
    }


def test_a_task_that_stops_the_processes_above_it_still_times_out(anywhere):
    require("ps")
    above = "slot=$PPID; fork_server=$(ps -o ppid= $slot); owner=$(ps -o ppid= $fork_server)"
    agent = "case $(ps -ww -o args= $owner) in *covey.worker.agent*|*sys.stdin.buffer*) kill -STOP $owner;; esac"
    task = anywhere.task(f'run = "{above}; {agent}; kill -STOP $fork_server $slot; sleep 99"\ntimeout = 1').only
    assert (task["verdict"], task["attempts"]) == ("timeout", 1)


def test_a_setup_runs_once_and_again_only_when_it_or_its_input_changes(anywhere):
    anywhere.write("version", "1")
    suite = """
        axes.n = [1, 2, 3]
        tasks.t = { run = "cat {setup.env}/got; ls {setup.env}; : {n}" }
        setup.unused.run = "false"
        setup.base.run = "echo base >{setup.base}/made"
        [setup.env]
        run = "echo $WORD >>$LOG; cat version {setup.base}/made >{setup.env}/got; touch {setup.env}/of-$(cat version)"
        env.WORD = "first"
    """
    assert anywhere.suite(suite).run().status == 0
    assert anywhere.run().status == 0
    assert 1 <= len(anywhere.log()) <= (2 if anywhere.backend == "cluster" else 1)
    anywhere.write("version", "2")
    assert anywhere.run("--resume").status == 0
    assert anywhere.stdout("t[n=3]") == b"2base\ngot\nof-2\n"
    anywhere.log()
    assert anywhere.suite(suite.replace("first", "second")).run().status == 0
    assert {*anywhere.log()} == {"second"}


def test_a_failing_setup_leaves_its_worker_out_and_shows_its_output(anywhere):
    outcome = anywhere.suite("""
        setup.env.run = "echo resolving; echo no wheel for you >&2; exit 4"
        tasks.t.run = "echo {setup.env} >>$LOG"
    """).run("--wait", "0")
    assert (outcome.only["verdict"], anywhere.log()) == ("error", [])
    assert "is left out: [setup.env] failed: exit status 4" in outcome.only["reason"]
    assert re.search(r"ended with:\s+resolving\s+no wheel for you", outcome.out)


def test_each_member_is_judged_by_its_own_expected_file(anywhere):
    anywhere.write("expected/all.out", "hi\n")
    anywhere.write("expected/1.out", "bye\n")
    anywhere.write("aide.out", "hi\n")
    anywhere.write("lead.out", "hi\n")
    for role in ("lead", "aide"):
        anywhere.write(f"{role}.sh", "#!/bin/sh\necho hi\n", executable=True)
    outcome = anywhere.suite("""
        defaults.run = "echo hi"
        tasks.ranks = { gang.size = 2, expect = ["expected/{gang.rank}.out", "expected/all.out"] }
        tasks.roles = { gang.roles = { lead = 1, aide = 1 }, run = ["./{gang.role}.sh"], expect = "{gang.role}.out" }
    """).run()
    assert outcome.verdicts == {"ranks": "fail", "roles": "pass"}
    assert outcome.entries["ranks"]["reason"].startswith("rank 1: output differs")


@slow
def test_a_shipped_task_that_cannot_be_observed_and_declares_no_file_gets_a_warning(anywhere):
    anywhere.write("cfg", "1")
    outcome = anywhere.suite("""
        services.db = { run = "echo up; exec sleep 99", ready = "up" }
        defaults.run = "true"
        tasks.silent.gang.size = 2
        tasks.declared = { gang.size = 2, inputs = "cfg" }
        tasks.served.services = "db"
    """).run()
    warned = re.findall(r"warning: (.*) is not observed, so .* such as cfg; name what it reads", outcome.out)
    assert sorted(warned) == (["silent", "the service db"] if "shipped" in anywhere.backend else [])


@slow
def test_a_gangs_work_is_used_whole_or_not_at_all(anywhere):
    outcome = anywhere.suite("""
        tasks.g = { gang.size = 2, run = "touch {work}/{gang.rank}" }
        tasks.check.run = "test ! -e {work.g}/0 -o ! -e {work.g}/1"
    """).run()
    is_split = anywhere.backend in ("mpi-shipped", "ssh-shipped")
    assert outcome.verdicts == {"g": "pass", "check": "error" if is_split else "fail"}
    if is_split:
        assert re.search("left on .* and on .*, and no worker has them", outcome.entries["check"]["reason"])
        assert anywhere.run("--resume").verdicts["check"] == "error"


@slow
def test_a_service_may_name_a_setup(anywhere):
    suite = """
        setup.tools.run = "echo WORD >{setup.tools}/word"
        services.db = { run = "cat {setup.tools}/word; exec sleep 99", ready = '(?P<word>[a-z]+)$' }
        tasks.t.run = "test {db.word} = good"
    """
    assert anywhere.suite(suite.replace("WORD", "good")).run().only["verdict"] == "pass"
    assert anywhere.suite(suite.replace("WORD", "bad")).run("--resume").only["verdict"] == "fail"
