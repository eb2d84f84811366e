"""What a task is given, and what is kept of it."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import COVEY

import covey
from covey.slot.capture import KEPT_AT_EACH_END


@pytest.mark.parametrize(
    ("content", "executable", "reason"),
    [
        (None, False, "No such file or directory"),
        ("#!/bin/sh\n", False, "Permission denied"),
        ("echo\n", True, "Exec format error (a script needs a #! line)"),
        ("#!/bin/sh\r\n", True, "No such file or directory (check its #! line, and for CRLF)"),
    ],
)
def test_what_cannot_start_is_an_error_with_the_reason(project, content, executable, reason):
    if content:
        project.write("tool", content, executable)
    task = project.task('run = ["./tool"]\ntimeout = 600\nretries = 3\nxfail = "known"').only
    assert (task["verdict"], task["reason"], task["attempts"]) == ("error", f"cannot start ./tool: {reason}", 1)


@pytest.mark.parametrize("fields", ['run = "./missing"', 'run = "true"\ncwd = "no"', 'run = "cat"\nstdin = "no"'])
def test_other_missing_things_are_errors(project, fields):
    assert project.task(fields).only["verdict"] == "error"


def test_a_failing_line_fails_the_script(project):
    assert project.task('run = """\nfalse\ntrue\n"""').only["verdict"] == "fail"


def test_the_first_stdin_that_exists_wins(project):
    project.write("b.in", "from b")
    project.suite("""
        axes.n = ["a", "b"]
        tasks.t = { run = ["cat"], stdin = ["{n}.in", "/dev/null"], cwd = "{scratch}" }
    """).run()
    assert (project.stdout("t[n=a]"), project.stdout("t[n=b]")) == (b"", b"from b")


def test_the_environment_is_the_callers_plus_env(project):
    project.suite('defaults.env = { A = "default", B = 1 }\ntasks.t = { run = ["env"], env = { A = "own" } }')
    given = {name: os.environ[name] for name in ("PATH", "TEST_MARK")}
    project.run(env={**given, "COVEY_TOKEN": "secret"})
    seen = dict(line.split("=", 1) for line in project.stdout("t").decode().splitlines())
    added = [name for name in seen if name.startswith(("COVEY_SLOT", "COVEY_METRICS")) or "__CF" in name]
    assert {name: seen[name] for name in seen if name not in added} == {**given, "A": "own", "B": "1"}


def test_a_program_is_found_on_the_tasks_own_path(project):
    project.write("bin/tool", "#!/bin/sh\necho found", executable=True)
    project.task('run = ["tool"]\nenv = { PATH = "{root}/bin" }')
    assert project.stdout("t") == b"found\n"


def test_tasks_inherit_no_ignored_or_blocked_signal(project):
    def ignore_and_block():
        for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    project.suite("""
        axes.signal = ["INT", "PIPE", "USR1", "USR2"]
        tasks.dies.run = "kill -{signal} $$"
        tasks.lives.run = "true"
    """)
    outcome = project.run(preexec_fn=ignore_and_block)
    assert [task["signal"] for task in outcome.tasks] == ["SIGINT", "SIGPIPE", "SIGUSR1", "SIGUSR2", None]
    assert outcome.verdicts["lives"] == "pass"


def test_tasks_inherit_no_descriptor(project):
    project.suite('tasks.t.run = "for fd in 3 4 5 6 7 8 9; do if test -e /dev/fd/$fd; then exit 1; fi; done"')
    with open(os.devnull) as inherited:
        assert project.run(pass_fds=[inherited.fileno()]).only["verdict"] == "pass"


def test_scratch_is_empty_for_each_attempt_and_removed(project):
    outcome = project.task(
        """
        cwd = "{scratch}"
        run = "pwd; ls -A; mkdir -p a/b; ln -s {root} link; chmod 0 a/b a; exit 1"
        retries = 1
        """,
        "--scratch",
        "fast",
    )
    first, second = (project.stdout("t", "--attempt", number).decode().splitlines() for number in "12")
    assert outcome.only["attempts"] == 2
    assert len(first) == len(second) == 1
    assert first != second
    assert os.path.dirname(first[0]) == str(project / "fast")
    assert os.listdir("fast") == []
    assert (project / "covey.toml").exists()


@pytest.mark.slow
def test_a_very_deep_scratch_folder_is_removed(project):
    dig = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"
    assert project.task(f"run = {json.dumps([sys.executable, '-c', dig])}\ncwd = '{{scratch}}'").only["notes"] == []


def test_shared_lasts_across_runs(project):
    for _ in range(2):
        project.run("--", "echo x >>{shared}/log; cat {shared}/log")
    assert project.stdout("cmd") == b"x\nx\n"


def test_no_two_running_tasks_share_a_slot(project):
    script = "mkdir slot{slot}; sleep 0.05; rmdir slot{slot}; test {slot} -lt 3"
    assert project.run("-j3", "-a", "n=1..15", "--", script).status == 0


def test_as_many_tasks_run_at_once_as_there_are_slots(project):
    script = "touch {n}.up; until test $(ls *.up | wc -l) -eq 6; do sleep 0.02; done"
    assert project.run("-j6", "-a", "n=1..6", "--timeout", "30", "--", script).status == 0


def test_a_long_task_amid_short_ones_holds_none_of_them_up(project):
    script = "test {n} != 100 || until test $(wc -l <log) = 299; do sleep 0.02; done; echo {n} >>log"
    assert project.run("-j2", "-a", "n=1..300", "--timeout", "50", "--", script).status == 0
    assert sorted(map(int, project.log())) == list(range(1, 301))


@pytest.mark.slow
def test_large_commands_and_outputs_cross_in_one_slot(project):
    project.suite(f"""
        axes.n.range = [1, 200]
        tasks.t = {{ run = "head -c 400000 /dev/zero; echo {{n}}", env.LARGE = "{"x" * 100_000}" }}
    """)
    assert project.run("-j1").status == 0


def test_only_the_plain_files_of_out_are_kept(project):
    script = "cd {out}; mkdir d; echo same >d/a; echo same >b; ln -s /etc/passwd link; mkfifo pipe"
    task = project.run("--", script).only
    assert task["files"] == {"b": 5, "d/a": 5}
    assert task["notes"] == ["did not keep {out}/pipe, which is no plain file"]


def test_equal_files_of_out_are_kept_once(project):
    project.run("-a", "n=1,2", "--", "cd {out}; mkdir d; echo same >d/a; echo same >b; ln -s /etc/passwd link")
    assert covey.open_run().result("cmd[n=1]").read_file("d/a") == b"same\n"
    assert len([path for path in (project / ".covey/files").rglob("*") if path.is_file()]) == 1


def test_writing_to_dev_stdout_erases_nothing(project):
    project.run("--", "echo a; echo b >/dev/stdout; echo c")
    assert project.stdout("cmd") == b"a\nb\nc\n"


def test_times_and_memory_are_the_tasks_own(project):
    hog = "import time; data = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass"
    project.suite(f"""
        tasks.hog.run = {json.dumps([sys.executable, "-c", hog])}
        tasks.nap.run = ["sleep", "0.3"]
    """)
    hog, nap = project.run("-j1").tasks
    assert hog["cpu_seconds"] >= 0.3
    assert 100 << 20 < hog["peak_memory"] < 200 << 20
    assert nap["seconds"] >= 0.3 > nap["cpu_seconds"]
    assert nap["peak_memory"] is None


def peak_memory_of_covey(*arguments):
    """The largest of covey and its descendants, in bytes."""
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)\n"
    measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *COVEY, *arguments]))
    return peak if sys.platform == "darwin" else peak << 10


@pytest.mark.slow
def test_a_task_that_exceeds_its_memory_gets_a_note(project):
    run = f"""run = ['{sys.executable}', '-c', 'b"x" * (150 << 20)']"""
    (note,) = project.task(f"{run}\nmemory = '100M'").only["notes"]
    assert note.endswith(" MiB of memory, but declares 100 MiB")
    assert project.task(f"{run}\nmemory = '300M'").only["notes"] == []


def test_huge_output_is_cut_with_flat_memory(project):
    assert peak_memory_of_covey("run", "--", f"echo first; head -c {2 << 30} /dev/zero; echo last") < 100 << 20
    kept = project.stdout("cmd")
    assert kept.startswith(b"first\n")
    assert kept.endswith(b"last\n")
    assert f"[covey: {(2 << 30) + 11 - 2 * KEPT_AT_EACH_END:,} bytes cut here]".encode() in kept


@pytest.mark.slow
def test_judging_sees_the_part_that_is_cut(project):
    project.write("expected", "".join(f"{n}\n" for n in range(1, 1_000_001)))
    project.suite("""
        tasks.same = { run = "seq -f %.0f 1000000", expect = "expected" }
        tasks.differs = { run = "seq -f %.0f 1000000 | sed s/^500000$/x/", expect = "expected" }
        tasks.cases = { run = "echo 1..1; seq 500000; echo not ok; seq 500000", results = { format = "tap" } }
    """)
    outcome = project.run()
    assert outcome.verdicts == {"same": "pass", "differs": "fail", "cases": "fail", "cases::1": "fail"}
    assert "@@ -499997,7 +499997,7 @@" in outcome.out
