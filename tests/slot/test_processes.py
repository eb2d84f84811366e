"""No process is left behind, and no signal makes a false green."""

import os
import shlex
import signal
import sys
import time

import junitparser
import psutil
import pytest
from support import COVEY, Terminal, require, wait_until

import covey

pytestmark = [pytest.mark.usefixtures("either_system"), pytest.mark.slow]

NEW_SESSION = f'{shlex.quote(sys.executable)} -c \'import os; os.setsid(); os.execvp("sleep", ["sleep", "99"])\''
ESCAPES = {
    "grandchild": "sh -c 'sleep 99 & wait' & wait",
    "timeout": "timeout 99 sleep 98",
    "job control": "bash -c 'set -m; sleep 99 & wait'",
    "new session": f"{NEW_SESSION} & wait",
    "daemon": f"({NEW_SESSION} &); tail -f /dev/null",
    "nested covey": shlex.join([*COVEY, "run", "--state", "inner", "--", "sleep", "99"]),
}


@pytest.fixture(params=ESCAPES)
def escape(request):
    require("timeout", "bash")
    return ESCAPES[request.param]


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_ends_every_descendant(project, escape, number):
    process = project.start_run("--", escape)
    project.wait_for("sleep")
    process.send_signal(number)
    outcome = project.finish(process)
    assert (outcome.status, outcome.only["verdict"]) == (128 + number, "cancelled")
    assert not project.processes()


def test_a_timeout_ends_every_descendant(project, escape):
    assert project.run("--timeout", "1", "--", escape).only["verdict"] == "timeout"
    assert not project.processes()


def test_a_pause_reaches_every_descendant(project, escape):
    process = project.start_run("--", escape, process_group=0)
    (sleep,) = project.wait_for("sleep")
    process.send_signal(signal.SIGTSTP)
    wait_until(lambda: is_stopped(sleep) and is_stopped(psutil.Process(process.pid)))
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: not is_stopped(sleep))
    process.terminate()
    assert project.finish(process).only["verdict"] == "cancelled"


def test_tasks_end_when_covey_is_killed(project, escape):
    process = project.start_run("--", f"trap '' TERM; {escape}", process_group=0)
    project.wait_for("sleep")
    os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not project.processes(), seconds=10)
    project.finish(process)


def test_a_leftover_is_killed_and_noted(project):
    outcome = project.run("--", "sleep 999 & echo ok")
    assert outcome.only["verdict"] == "pass"
    assert outcome.only["notes"] == ["killed 1 process (sleep) that it left running"]
    assert "left running" in outcome.out
    assert project.stdout("cmd") == b"ok\n"


def test_one_tasks_end_spares_the_daemon_of_another(project):
    project.suite(f"""
        [tasks.server]
        run = '''({NEW_SESSION} & echo $! >pid); until test -e done; do sleep 0.05; done; kill -0 $(cat pid)'''
        [tasks.short]
        run = "until test -s pid; do sleep 0.05; done; sleep 99 &"
        [tasks.after]
        run = "touch done"
    """)
    assert project.run("-j2").status == 0


def test_term_is_followed_by_kill(project):
    task = project.task("""run = "trap '' TERM; sleep 999"\ntimeout = 1\ngrace = 0.2""").only
    assert (task["verdict"], task["signal"]) == ("timeout", "SIGKILL")


def test_the_whole_group_gets_the_grace(project):
    project.write("slow.sh", 'trap "sleep 1; touch ok" TERM; sleep 99 & wait')
    assert project.task('run = "sh slow.sh & wait"\ntimeout = 1\ngrace = 30').only["verdict"] == "timeout"
    assert (project / "ok").exists()


def test_a_clean_exit_after_term_is_still_a_timeout(project):
    task = project.run("--timeout", "1", "--", "trap 'exit 0' TERM; sleep 99 & wait").only
    assert (task["verdict"], task["exit_status"]) == ("timeout", 0)


def test_output_before_a_timeout_is_in_the_junit_file(project):
    project.run("--timeout", "1", "--junit", "r.xml", "--", "echo h$((1+1))i; sleep 99")
    ((case,),) = junitparser.JUnitXml.fromfile("r.xml")
    assert case.result[0].type == "timeout"
    assert "h2i" in case.result[0].text


def test_ctrl_c_starts_no_retry_and_writes_reports(project):
    process = project.start_run(
        "--retries", "5", "-j1", "-a", "n=1..3", "--junit", "r.xml", "--", "echo >>log; sleep 99"
    )
    project.wait_for("sleep")
    process.send_signal(signal.SIGINT)
    outcome = project.finish(process)
    assert outcome.status == 130
    assert [(task["verdict"], task["attempts"]) for task in outcome.tasks] == [("cancelled", n) for n in (1, 0, 0)]
    assert (project / "log").read_text() == "\n"
    assert junitparser.JUnitXml.fromfile("r.xml").errors == 3


def test_a_second_ctrl_c_skips_the_grace(project):
    project.suite("""
        [tasks.t]
        run = "trap 'touch asked' TERM; while :; do sleep 9 || :; done"
        grace = "1h"
    """)
    process = project.start_run()
    project.wait_for("sleep")
    process.send_signal(signal.SIGINT)
    wait_until((project / "asked").exists)
    process.send_signal(signal.SIGINT)
    outcome = project.finish(process)
    assert (outcome.status, outcome.only["verdict"]) == (130, "cancelled")


def test_ctrl_z_stops_tasks_and_their_clocks(project):
    require("bash")
    with Terminal(["bash", "--norc", "--noediting", "-i"]) as terminal:
        command = [*COVEY, "run", "--timeout", "4", "--", "until test -e go; do sleep 0.2; done"]
        terminal.type(shlex.join(command).encode() + b"\n")
        project.wait_for("sleep")
        terminal.type(b"\x1a")
        terminal.wait_for(b"Stopped")
        project.write("go")
        time.sleep(5)
        terminal.type(b"fg; exit\n")
        assert terminal.wait() == 0
    assert b"1 pass" in terminal.seen


@pytest.mark.parametrize("script", ["cat", "! stty raw </dev/tty", "bash -ic true"])
def test_tasks_cannot_reach_the_terminal(project, script):
    require("bash")
    with Terminal(["sh", "-c", shlex.join([*COVEY, "run", "--", script]) + "; echo status=$?; read x"]) as terminal:
        terminal.wait_for(b"status=")
        assert terminal.modes() == terminal.first_modes
        terminal.wait_for(b"status=0")


def test_a_task_that_kills_its_slot_is_an_error_and_the_rest_go_on(project):
    script = "echo {n} >>log; if [ {n} = 50 ]; then sleep 99 & kill -9 $PPID; wait; fi"
    outcome = project.run("-j1", "-a", "n=1..99", "--", script)
    assert list(outcome.verdicts.values()) == ["pass"] * 49 + ["error"] + ["pass"] * 49
    assert sorted(map(int, project.log())) == list(range(1, 100))


def test_a_stop_or_pause_amid_short_tasks_starts_no_more(project):
    process = project.start("run", "-a", "n=1..1000000", "--", "echo {n} >>log")
    wait_until(lambda: (project / "log").exists() and (project / "log").stat().st_size > 1000)
    covey.pause()
    wait_until(lambda: sum(task.seconds is not None for task in covey.status(most=200).tasks) <= covey.open_run().slots)
    time.sleep(0.5)
    size = (project / "log").stat().st_size
    time.sleep(0.3)
    assert (project / "log").stat().st_size == size
    covey.unpause()
    wait_until(lambda: (project / "log").stat().st_size > size + 1000)
    process.terminate()
    project.finish(process)
    log = project.log()
    run = covey.open_run()
    assert len(set(log)) == len(log)
    assert 0 <= len(log) - run.counts["pass"] <= run.slots


def test_a_task_that_signals_its_group_harms_no_other(project):
    outcome = project.run("-j2", "-a", "n=1..4", "--", "test {n} != 2 || kill 0; sleep 0.1")
    assert list(outcome.verdicts.values()) == ["pass", "fail", "pass", "pass"]


def test_a_backtracking_regex_stalls_neither_timeouts_nor_ctrl_c(project):
    project.suite(f"""
        [tasks.regex]
        run = "echo {"a" * 60}!"
        results = {{ format = "lines", pattern = '^(?P<name>(a+)+)(?P<verdict>)$' }}
        [tasks.hang]
        run = "trap 'touch timed-out' TERM; sleep 99 & wait"
        timeout = 1
    """)
    process = project.start_run("-j2")
    wait_until((project / "timed-out").exists)
    process.send_signal(signal.SIGINT)
    assert project.finish(process).verdicts == {"regex": "cancelled", "hang": "timeout"}


@pytest.mark.parametrize("whom", ["$PPID", "$(ps -o ppid= $PPID)", "$(ps -o ppid= $PPID) $PPID"])
def test_a_stopped_slot_or_fork_server_holds_up_no_timeout_and_no_end(project, whom):
    require("ps")
    assert project.run("--timeout", "1", "--", f"kill -STOP {whom}; sleep 99").only["verdict"] == "timeout"


def test_a_stopped_device_daemon_holds_up_no_task(project):
    project.suite("""
        services.s = { run = "echo daemon $PPID.; sleep 99", ready = 'daemon (?P<pid>.*)[.]' }
        tasks.t.run = "kill -STOP {s.pid}"
    """)
    assert project.run().status == 0


def test_a_task_whose_slot_was_killed_runs_again_on_resume(project):
    assert project.run("--", "test -e again || kill -9 $PPID").only["verdict"] == "error"
    project.write("again")
    assert project.run("--resume").only["verdict"] == "pass"
