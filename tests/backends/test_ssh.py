"""`--on ssh:`, with real sshd hosts that have an account, a home and a Python of their own, and no route back."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from support import missing, require, require_modules, require_observation, wait_until
from support.hosts import UID, Lab
from support.runners import verdicts
from support.servers import Served

pytestmark = pytest.mark.slow

MANY = "axes.n.range = [1, 30]\n"


@pytest.fixture
def lab(project, monkeypatch):
    if not os.path.exists("/usr/bin/python3.11"):
        missing("a Python 3.11 in /usr/bin, for the hosts")
    with Lab(project, monkeypatch, "a", "b", "c") as lab:
        yield lab


def on(project, hosts, *options):
    project.run_options = ["--on", f"ssh:{hosts}", "-j1", *options]


def git(project, *tracked):
    require("git")
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "add", *tracked], check=True)


@pytest.mark.parametrize(
    ("shell", "start_up"),
    [("bash", ".bashrc"), ("fish", ".config/fish/config.fish"), ("tcsh", ".cshrc"), ("zsh", ".zshenv")],
)
def test_a_host_needs_nothing_whatever_its_shell_prints(project, lab, shell, start_up):
    (lab.folder / "banner").write_text("Authorised use only\n")
    lab.write("a", start_up, "echo Welcome; printf 'no newline'; timeout 0.2 cat\n")
    lab.start("a", shell, settings=f"Banner {lab.folder}/banner\n")
    on(project, "a")
    assert project.task("run = 'id -u; uname -n'").only["worker"] == "a"
    assert project.stdout("t") == b"%d\na\n" % UID
    packages = lab.home("a") / ".cache/covey/packages"
    before = {path: path.stat().st_ino for path in packages.iterdir()}
    assert project.run().status == 0
    assert len(before) == 3
    assert {path: path.stat().st_ino for path in packages.iterdir()} == before


def test_a_host_with_another_python_gets_libraries_for_that(project, lab):
    python = os.environ.get("COVEY_TEST_OTHER_PYTHON") or missing("another Python's folder in COVEY_TEST_OTHER_PYTHON")
    lab.start("a", python=python)
    version = subprocess.check_output([f"{python}/bin/python3", "-V"], text=True).split()[1]
    assert version in project.covey("check", "--on", "ssh:a").out
    on(project, "a")
    assert project.task("run = 'true'").status == 0


def test_each_host_that_cannot_be_used_is_named_with_the_fix(project, lab):
    lab.start("a")
    lab.start("b", python=False)
    lab.start("c", settings="AuthorizedKeysFile none\nPasswordAuthentication yes\n")
    addresses = lab.network.addresses
    others = f"Host stranger\nHostName {addresses['a']}\nHostKeyAlias new\nUserKnownHostsFile none\n"
    lab.config.write_text(others + lab.config.read_text())
    project.write("hosts", b"\xef\xbb\xbfa # the good one\r\nb\r\n\r\nc\r\nlaptop\r\nstranger")
    on(project, "@hosts")
    outcome = project.task("run = 'sleep 3'")
    assert outcome.status == 0
    for fix in (
        "b is left out: it has no Python 3.11",
        "ssh-copy-id c",
        "Connection refused; see that it is up",
        "with: ssh stranger",
    ):
        assert fix in outcome.out
    on(project, "b,c")
    outcome = project.run()
    assert outcome.status == 3
    assert re.search("no host can be used. b: it has no Python.*c: it takes none of your keys", outcome.err)


def test_work_starts_with_the_first_host_and_a_silent_one_is_named(project, lab):
    lab.start("a")
    lab.start("b")
    lab.network.cut_off("b")
    on(project, "a,b")
    outcome = project.task("run = 'true'")
    assert outcome.status == 0
    assert "b had not answered when the run ended" in outcome.out


def test_a_jump_host_and_a_slow_link_carry_files_both_ways(project, lab):
    lab.start("a")
    lab.start("b")
    lab.delay("a", 50)
    lab.config.write_text("Host b\nProxyJump a\n" + lab.config.read_text())
    data = os.urandom(3 << 20)
    project.write("data", data)
    on(project, "b")
    assert project.task("run = 'cp data {out}'\ninputs = 'data'").status == 0
    assert project.covey("show", "t", "--out", "got").status == 0
    assert (project / "got/data").read_bytes() == data


def test_a_host_that_drops_is_tried_again_and_the_run_tells_of_linger(project, lab, monkeypatch):
    monkeypatch.setenv("COVEY_SILENCE", "4")
    lab.start("a")
    on(project, "a")
    process = project.suite("tasks.t.run = 'test -e ~/second || { touch ~/second; sleep 999; }'").start_run()
    project.wait_for("sleep")
    time.sleep(1)
    lab.network.cut_off("a")
    wait_until(lambda: not project.processes("sleep"))
    time.sleep(2)
    lab.network.reconnect("a")
    outcome = project.finish(process)
    assert (outcome.only["verdict"], outcome.only["attempts"]) == ("pass", 2)
    assert "with --linger, tasks outlast a connection" in outcome.out


def test_gangs_devices_and_clean_work(project, lab):
    lab.start("a")
    lab.start("b")
    on(project, "a,b")
    outcome = project.suite("""
        devices.board = { kind = "command", prefix = ["env", "BOARD=yes"], labels = { host = "b" } }
        tasks.gang = { run = "echo {gang.host}", gang.size = "all" }
        tasks.device = { run = ["sh", "-c", "test $BOARD$WORKER = yesb && echo x >$0/x", "{out}"], device = "board" }
    """).run()
    assert outcome.status == 0, outcome
    assert {member["worker"] for member in outcome.entries["gang"]["members"]} == {"a", "b"}
    assert project.stdout("gang").decode().strip() in lab.network.addresses.values()
    assert "board" in project.covey("devices", "--on", "ssh:a,b").out
    assert [*lab.home("b").glob(".cache/covey/b/files/*/*")]
    assert project.covey("clean", "--on", "ssh:a,b").status == 0
    assert not [*lab.home("b").glob(".cache/covey/b/files/*/*")]


def test_a_server_takes_ssh_hosts(project, lab, monkeypatch):
    lab.start("a")
    lab.start("b")
    with Served(project, monkeypatch, "--on", "ssh:a,b", "-j1"):
        outcome = project.suite("axes.n = [1, 2, 3, 4]\ntasks.t.run = 'sleep 1; : {n}'").run()
    assert outcome.status == 0
    assert {task["worker"] for task in outcome.tasks} == {"a", "b"}


def test_tracked_files_come_as_they_are_and_others_only_if_named(project, lab):
    lab.start("a")
    files = {"src/a": "old", "src/same": "new", "gone": "", ".gitignore": "*.key\n", "named": "named"}
    for name, text in files.items():
        project.write(name, text)
    os.symlink("src/a", "link")
    git(project, "src", "gone", "link", ".gitignore")
    project.write("src/a", "new")
    os.unlink("gone")
    project.write("private.key", "ignored secret")
    project.write("notes", "untracked secret")
    project.write("base.key", "an ignored baseline")
    os.symlink("nowhere", "dangling")
    on(project, "a")
    outcome = project.suite("""
        tasks.reads = { run = "test -L link; test -L dangling; test ! -e gone; cat link src/same named; ls >/dev/null", inputs = "named" }
        tasks.untracked.run = "! grep -q secret notes"
        tasks.ignored.run = "! grep -q secret private.key"
        tasks.search.run = "! grep -q secret *.key"
        tasks.baseline.run = "if test -f base.key; then cmp link base.key; else cp link base.key; fi"
        tasks.appended.run = "echo x >>private.key; ! grep -q secret private.key"
    """).run()
    assert outcome.verdicts == {"reads": "pass"} | dict.fromkeys(
        ["untracked", "ignored", "search", "baseline", "appended"], "error"
    )
    assert (project.stdout("reads"), outcome.entries["reads"]["notes"]) == (b"newnewnamed", [])
    assert (
        outcome.entries["ignored"]["reason"]
        == "it looked for private.key, which git does not track; name it in `inputs`"
    )
    kept = sorted(path.read_bytes() for path in lab.home("a").glob(".cache/covey/a/files/*/*"))
    assert kept.count(b"new") == 1
    assert not any(b"secret" in content for content in kept)


def test_a_build_on_a_host_is_not_disturbed_by_one_here(project, lab):
    require("make", "gcc", "cmake")
    lab.start("a")
    project.write("m.c", "int main(void) { return 0; }")
    project.write("Makefile", "CFLAGS = -MMD\nm: m.o\n-include m.d\n")
    project.write("CMakeLists.txt", "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_executable(m m.c)")
    project.write(".gitignore", "m\n*.o\n*.d\nbuild/\n")
    git(project, ".")
    subprocess.run("make && cmake -B build && cmake --build build", shell=True, check=True, capture_output=True)
    project.write("m.c", "int main(void) { return 7; }")
    on(project, "a")
    outcome = project.suite("""
        tasks.make.run = "make; ./m"
        tasks.cmake.run = "cmake -B build; cmake --build build; build/m"
        tasks.anew.run = "rm -rf build m; cmake -B build; cmake --build build; build/m"
    """).run()
    assert [task["exit_status"] for task in outcome.tasks] == [7, 7, 7], outcome


def cmake_project(project, build):
    require("cmake", "gcc", "make")
    project.write("data.txt", "1")
    project.write("v.c", "int v(void) { return 0; }")
    project.write("m.c", '#include <stdio.h>\nint v(void); int main(void) { return v() + !fopen(DATA, "r"); }')
    lines = [
        "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nenable_testing()\nadd_library(v SHARED v.c)",
        'add_executable(m m.c)\ntarget_link_libraries(m v)\ntarget_compile_definitions(m PRIVATE DATA="${CMAKE_SOURCE_DIR}/data.txt")',
        *(f"add_test(NAME t{n} COMMAND m)" for n in range(4)),
        "add_test(NAME red COMMAND grep -q 2 ${CMAKE_SOURCE_DIR}/data.txt)",
    ]
    project.write("CMakeLists.txt", "\n".join(lines))
    project.write(".gitignore", "build/\n")
    git(project, ".")
    subprocess.run(f"cmake -B {build} && cmake --build {build}", shell=True, check=True, capture_output=True)


@pytest.mark.parametrize("build", ["build", "../outside"])
def test_a_build_tree_and_its_sources_appear_at_their_own_paths(project, lab, build):
    cmake_project(project, build)
    lab.start("a")
    lab.start("b")
    on(project, "a,b")
    outcome = project.run("--tests", f"ctest={build}")
    assert verdicts(outcome) == {"t0": "pass", "t1": "pass", "t2": "pass", "t3": "pass", "red": "fail"}, outcome
    assert not [*(lab.folder / "a/tmp").iterdir()]
    rows = [line.split() for line in project.covey("report", "--by", "worker").out.splitlines()]
    assert sum(int(word) for row in rows if row[:1] in (["a"], ["b"]) for word in row[1:] if word.isdigit()) == 5


def test_a_test_that_lists_what_it_wrote_in_a_build_tree_is_cached(project, lab):
    require("git")
    require_observation()
    project.write(".gitignore", "build")
    project.write(
        "CMakeLists.txt", 'project(p NONE)\nenable_testing()\nadd_test(t sh -c "mkdir -p d; echo >d/f; ls d")'
    )
    subprocess.run(
        "cmake -B build && mkdir build/d && git init && git add .", shell=True, check=True, capture_output=True
    )
    lab.start("a")
    on(project, "a")
    project.run("--cache", "--tests", "ctest=build")
    assert project.run("--cache", "--tests", "ctest=build").entries["ctest/t"]["cached"]


def test_a_host_without_namespaces_is_refused_for_a_build_tree(project, lab):
    cmake_project(project, "build")
    lab.start("a", settings='ForceCommand unshare -U sh -c "$SSH_ORIGINAL_COMMAND"\n')  # which allows no further one
    on(project, "a", "--wait", "0")
    outcome = project.run("--tests", "ctest=build")
    assert outcome.status == 1
    assert (
        f"a is left out: the tests need {project.folder} at that path, and it allows no user namespace" in outcome.out
    )


def test_a_host_that_lacks_a_module_is_found_and_its_failures_run_again(project, lab):
    for name in "abc":
        lab.start(name)
    on(project, "a,b,c")
    outcome = project.suite(MANY + "tasks.t.run = 'test $WORKER != a; sleep 0.2; test {n} != 25'").run()
    assert [task["id"] for task in outcome.tasks if task["verdict"] != "pass"] == ["t[n=25]"]
    assert "a is set aside for the task t" in outcome.out
    assert re.search(r"t\[n=25\] \(.*on [bc]\)", outcome.out)
    again = [task for task in outcome.tasks if task["attempts"] > 1]
    assert len(again) >= 3
    assert "does not count: on a: exit status 1" in again[0]["notes"][0]
    table = project.covey("report", "--by", "worker").out.splitlines()
    assert table[0].split() == ["worker", "pass", "fail"]
    assert table[1].split()[:2] == ["a", "."]
    other = next(task["worker"] for task in again if task["verdict"] == "pass")
    assert "fail -> pass" in project.covey("diff", "worker=a", f"worker={other}").out


def test_tests_that_a_host_cannot_import_run_on_another(project, lab):
    require_modules("pytest")
    site = lab.folder / "site"
    for module in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        shutil.copytree(os.path.dirname(importlib.import_module(module).__file__), site / module)
    for name in ("pytest", "pluggy"):  # which look up their own versions
        (site / f"{name}.dist-info").mkdir()
        (site / f"{name}.dist-info/METADATA").write_text(importlib.metadata.distribution(name).read_text("METADATA"))
    shutil.copy(importlib.util.find_spec("py").origin, site)
    lab.write("b", "only_b.py", "")
    lab.start("a")
    lab.start("b")
    project.write(
        "test_x.py", "import only_b, time\n" + "".join(f"def test_{n}(): time.sleep(0.2)\n" for n in range(8))
    )
    on(project, "a,b")
    outcome = project.suite(f"""
        tasks.both = {{ run = "true", gang.size = 2 }}
        [tasks.t]
        tests = {{ pytest = "test_x.py", program = ["python3", "-m", "pytest"] }}
        env.PYTHONPATH = "{site}:/home/lab"
        needs = "both"
    """).run()
    assert [*verdicts(outcome).values()] == ["pass"] * 8, outcome


@pytest.mark.parametrize("command", ["head -c 4M /dev/zero >{scratch}/f", "sh -c ~/tool"])
def test_a_full_disk_or_a_missing_program_is_not_the_tasks_fault(project, lab, command):
    lab.write("b", "tool", "true")
    (lab.home("b") / "tool").chmod(0o755)
    lab.start("a", before=f"mount -t tmpfs -o size=2m,mode=1777 none {lab.folder}/a/tmp")
    lab.start("b")
    on(project, "a,b")
    outcome = project.suite(f"""
        axes.n = [1, 2]
        tasks.both = {{ run = "true", gang.size = 2 }}
        tasks.t = {{ run = "{command}", over = "n", needs = "both" }}
    """).run()
    assert outcome.status == 0, outcome
    assert "does not count: on a: " in outcome.out


LONG = (
    "axes.n = [1, 2]\ntasks.t.run = 'echo {n} >>~/log; until test -e ~/go; do sleep 0.1; done; echo {n} | tee {out}/n'"
)


def start_long(project, lab, monkeypatch, linger="1h"):
    monkeypatch.setenv("COVEY_SILENCE", "4")
    lab.start("a")
    project.run_options = ["--on", "ssh:a", "-j2"]
    process = project.suite(LONG).start_run("--linger", linger)
    wait_until(lambda: (lab.home("a") / "log").exists() and len(started(lab)) == 2)
    return process


def started(lab):
    return sorted((lab.home("a") / "log").read_text().split())


def is_quiet(project):
    return all(each.uids().real != UID or each.name() == "sshd" for each in project.processes())


@pytest.mark.parametrize("ends", ["while away", "afterwards"])
def test_tasks_outlast_a_sleeping_coordinator(project, lab, monkeypatch, ends):
    process = start_long(project, lab, monkeypatch)
    lab.network.cut_off("a")
    process.send_signal(signal.SIGSTOP)
    time.sleep(5)
    if ends == "while away":
        lab.write("a", "go", "")
        wait_until(lambda: is_quiet(project))
    process.send_signal(signal.SIGCONT)
    time.sleep(1)
    lab.network.reconnect("a")
    if ends == "afterwards":
        wait_until(lambda: len([*lab.home("a").glob(".cache/covey/a/lingering/*/*.taken")]) == 2)
        lab.write("a", "go", "")
    outcome = project.finish(process)
    assert [(task["verdict"], task["attempts"]) for task in outcome.tasks] == [("pass", 1)] * 2
    assert started(lab) == ["1", "2"]
    assert project.covey("show", "t[n=2]", "--out", "got").status == 0
    assert (project / "got/n").read_text() == "2\n"
    assert not [*lab.home("a").glob(".cache/covey/a/lingering/*")]


def kill(project, process):
    process.kill()
    project.finish(process)
    wait_until(lambda: not project.processes("ssh"))


@pytest.mark.parametrize("ends", ["while away", "afterwards"])
def test_a_resume_collects_what_has_lingered(project, lab, monkeypatch, ends):
    kill(project, start_long(project, lab, monkeypatch))
    lab.start("b")
    if ends == "while away":
        lab.write("a", "go", "")
        wait_until(lambda: is_quiet(project))
    project.run_options = ["--on", "ssh:b,a", "-j2"]
    process = project.start_run("--resume")
    if ends == "afterwards":
        wait_until(lambda: len([*lab.home("a").glob(".cache/covey/a/lingering/*/*.taken")]) == 2)
        lab.write("a", "go", "")
    outcome = project.finish(process)
    assert (outcome.status, started(lab), project.stdout("t[n=1]")) == (0, ["1", "2"], b"1\n")
    assert "twice" not in outcome.out


def test_a_stop_reaches_an_adopted_task(project, lab, monkeypatch):
    kill(project, start_long(project, lab, monkeypatch))
    process = project.start_run("--resume")
    wait_until(lambda: len([*lab.home("a").glob(".cache/covey/a/lingering/*/*.taken")]) == 2)
    process.send_signal(signal.SIGINT)
    assert {*project.finish(process).verdicts.values()} == {"cancelled"}
    assert not project.processes("sleep")


def test_a_new_run_warns_of_what_lingers_from_an_earlier_one(project, lab, monkeypatch):
    kill(project, start_long(project, lab, monkeypatch))
    assert "a is still running t[n=1], t[n=2] of an earlier run" in project.task("run = 'true'").out
    lab.write("a", "go", "")


def test_a_changed_task_does_not_take_the_result_of_one_that_lingered(project, lab, monkeypatch):
    kill(project, start_long(project, lab, monkeypatch))
    lab.write("a", "go", "")
    outcome = project.suite(LONG.replace("| tee", "; false | tee").replace("{out}/n", "{out}/n; false")).run("--resume")
    assert {*outcome.verdicts.values()} == {"fail"}
    assert "had lingered, but it or its files have changed" in outcome.out


def test_a_resume_says_that_tasks_may_run_twice_on_a_host_that_it_cannot_reach(project, lab, monkeypatch):
    kill(project, start_long(project, lab, monkeypatch, linger="12"))
    lab.network.cut_off("a")
    lab.start("b")
    lab.write("b", "go", "")
    project.run_options = ["--on", "ssh:a,b", "-j2"]
    assert "a was not reached, so tasks that lingered there may have run twice" in project.run("--resume").out
    wait_until(lambda: is_quiet(project))


@pytest.mark.parametrize("then", ["resume", "clean"])
def test_lingering_ends_in_time(project, lab, monkeypatch, then):
    kill(project, start_long(project, lab, monkeypatch, linger="4"))
    time.sleep(1)
    assert not is_quiet(project)
    wait_until(lambda: is_quiet(project), 20)
    assert not [*(lab.folder / "a/tmp").iterdir()]
    if then == "resume":
        lab.write("a", "go", "")
        assert "a had stopped t[n=1], t[n=2], as when --linger runs out" in project.run("--resume").out
    else:
        assert project.covey("clean", "--on", "ssh:a").status == 0
    assert not [*lab.home("a").glob(".cache/covey/a/lingering/*")]
