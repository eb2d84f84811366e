"""An observed result is reused exactly while all that its task has read is unchanged."""

import contextlib
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys

import pytest
from support import COVEY, cache_line, require, require_observation, wait_until

import covey

pytestmark = pytest.mark.slow

PYTHON = f"{sys.executable} -S"


@pytest.fixture(autouse=True)
def observation():
    require_observation()


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


def is_hit(project, *options):
    return project.run(*options).entries["t"]["cached"]


def warm(project, command, more=""):
    outcome = project.suite(f"[tasks.t]\nrun = '''{command}'''\ncache = true\npipefail = false\n{more}").run()
    assert outcome.status == 0, outcome
    assert is_hit(project), cache_line(project, "t")


@pytest.mark.parametrize(
    ("before", "command", "edit", "named"),
    [
        ("echo 1 >a", "cat a", "echo 2 >a", "a"),
        ("echo true >t.sh", "sh t.sh", "echo : >t.sh", "t.sh"),
        ("", "! test -e a", "touch a", "a"),
        ("", "! test -e d/e/f", "mkdir -p d/e; touch d/e/f", "d/e/f"),
        ("touch a", "test -e a", "rm a", "a"),
        ("touch a", "! test -x a", "chmod +x a", "a"),
        ("touch a", "! test -s a", "echo >a", "a"),
        ("mkdir d", "ls d", "touch d/new", "d"),
        ("mkdir d; touch d/x", "find d -type f", "rm d/x; mkdir d/x", "d"),
        ("echo 1 >a; echo 1 >b; ln -s a l", "cat l", "ln -sf b l", "l"),
        ("mkdir d e; touch d/x e/x; ln -s d l", "cd l; cat x", "ln -sfn e l", "l"),
        ("mkdir -p d/e; echo 1 >d/x; ln -s d/e l", "cat l/../x", "echo 2 >d/x", "d/x"),
        ("mkdir d; touch x", "cat d/../x", "rmdir d", "d"),
        ("mkdir a b; cp /bin/true b/p", "PATH=a:b; p", "cp /bin/false a/p", "a/p"),
        ("cp /bin/sh i; echo '#!./i' >s; chmod +x s", "./s", "echo >>i", "i"),
        ("echo 1 >a", "exec 3<.; cat /proc/self/fd/3/a", "echo 2 >a", "a"),
        ("echo 1 >a", "cat /proc/self/cwd/a", "echo 2 >a", "a"),
        ("echo 1 >a", "ln a {scratch}/b 2>/dev/null || ln -s $PWD/a {scratch}/b; cat {scratch}/b", "echo 2 >a", "a"),
        ("echo 1 >../outside", "cat ../outside", "echo 2 >../outside", "outside"),
        ("mkdir p; echo x=1 >p/m.py", f"cd p; {PYTHON} -c 'import m'", "echo x=22 >p/m.py", "p/m.py"),
        ("mkdir p", f"cd p; {PYTHON} -c 'import json'", "touch p/json.py", "p"),
        ("", "echo made >made", "rm made", "made"),
        ("", "echo made >made", "echo other >made", "made"),
    ],
)
def test_an_edit_misses_and_is_named(project, before, command, edit, named):
    sh(before)
    warm(project, command)
    sh(edit)
    assert not is_hit(project)
    assert named + " " in cache_line(project, "t").replace(",", " ")


def test_a_source_counts_although_python_reads_only_its_compiled_form(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    project.write("p/m.py", "x = 1")
    sh(f"cd p; {PYTHON} -c 'import m'")
    warm(project, f"cd p; {PYTHON} -c 'import m; assert m.x == 1'")
    shutil.rmtree("p/__pycache__")
    assert is_hit(project)
    project.write("p/m.py", "x = 22")
    assert project.run().status == 1


@pytest.mark.parametrize("link", ["-L. -lv -Wl,-rpath,.", "v.c -static"])
def test_a_library_or_a_static_programs_data_counts(project, link):
    require("gcc")
    project.write("v.c", '#include <stdio.h>\nint v(void) { return !fopen("data", "r") + V; }')
    project.write("m.c", "int v(void); int main(void) { return v(); }")
    project.write("data")
    build = "gcc -DV={0} -shared -fPIC v.c -o libv.so; gcc -DV={0} m.c -o m " + link
    sh(build.format(0))
    warm(project, "./m")
    sh(build.format(0))
    assert is_hit(project)
    sh(build.format(1))
    assert project.run().status == 1
    sh(build.format(0))
    assert is_hit(project)
    os.unlink("data")
    assert project.run().status == 1


@pytest.mark.parametrize(
    "command",
    [
        "f=$(mktemp); echo $$ >$f; cat $f; rm $f",
        "d=$(mktemp -d); echo $$ >$d/f; ls $d; ! test -e $d/g; rm -r $d",
        "echo $$ >made; cat made",
        "mkdir -p d; echo $$ >d/tmp; mv d/tmp d/made; ls d",
        "echo $$ >>log",
        "cp covey.toml copy",
        f'{PYTHON} -c \'import os; open("made", "w").write(str(os.getpid()))\'',
        "head -c1 /dev/urandom /proc/cpuinfo /proc/self/status >/dev/null; echo >/dev/stdout",
    ],
)
def test_its_own_files_spoil_no_hit(project, command):
    warm(project, command)


def test_a_compilers_outputs_spoil_no_hit_and_a_header_does(project):
    require("gcc")
    project.write("m.c", '#include "v.h"\nint main(void) { return V; }')
    project.write("late/v.h", "#define V 0")
    warm(project, "gcc -Iearly -Ilate m.c -o m; ./m")
    project.write("early/v.h", "#define V 1")
    assert project.run().status == 1


@pytest.mark.parametrize(
    "command",
    [
        "! test -e mark || exit 1; touch mark",
        "! test -e mark || exit 1; echo text >mark",
        "! test -e mark || exit 1; cp covey.toml mark",
        "mkdir once",
        "echo >>count; test $(wc -l <count) = 1",
        "n=$(cat n); echo $((n + 1)) >n; test $n = 0",
        "rm n",
        "mv n moved",
    ],
)
def test_a_task_that_its_own_effects_would_fail_is_not_reused(project, command):
    project.write("n", "0")
    assert project.task(f"run = '{command}'\ncache = true").status == 0
    assert project.run().status == 1


@pytest.mark.parametrize("place", ["made", "$TMPDIR/made"])
def test_what_a_later_task_needs_is_made_again(project, place):
    project.suite(f'tasks.t.run = "cp src {place}"\ntasks.use = {{ run = "grep 1 {place}", needs = "t" }}')
    for content, status in [("1", 0), ("2", 1), ("1", 0)]:
        project.write("src", content)
        assert project.run("--cache").status == status
    assert is_hit(project, "--cache")
    sh(f"rm {place}")
    assert project.run("--cache").status == 0
    sh(f"rm {place}")


@pytest.mark.parametrize(
    ("name", "counts"), [("ASAN_OPTIONS", True), ("SHLVL", False), ("GITHUB_RUN_ID", False), ("MY_JOB", False)]
)
def test_every_variable_counts_but_the_volatile_ones(project, monkeypatch, name, counts):
    warm(project, "true", 'volatile_env = ["MY_*"]')
    monkeypatch.setenv(name, "7")
    assert is_hit(project) != counts
    assert not counts or cache_line(project, "t") == f"cache: missed: ${name} changed"


def test_a_volatile_variable_counts_if_the_command_names_it(project, monkeypatch):
    warm(project, 'test "$GITHUB_REF" != bad')
    monkeypatch.setenv("GITHUB_REF", "bad")
    assert project.run().status == 1


def test_hits_survive_a_branch_and_back_and_another_checkout(project, monkeypatch):
    project.write("data", "1")
    warm(project, "cat {root}/data; ! test -e ../settings")
    project.write("data", "2")
    assert not is_hit(project)
    project.write("data", "1")
    assert is_hit(project)
    other = project.folder.parent / "ci/deeper/copy"
    shutil.copytree(project.folder, other, copy_function=shutil.copy)

    def run_there():
        return covey.run(other).result("t")

    project.write("data", "only here")
    assert run_there().cached
    (other.parent / "settings").touch()
    assert run_there().verdict == "fail"


def test_an_out_that_names_its_checkout_is_not_reused_in_another(project):
    project.suite('tasks.t.run = "pwd >{out}/where"\ntasks.u.run = "echo 1 >{out}/one"').run("--cache")
    shutil.copytree(project.folder, "../copy")
    assert [result.cached for result in covey.run("../copy", cache_all=True).results()] == [False, True]


def test_a_file_that_changes_while_it_runs_keeps_it_out(project):
    project.write("data", "1")
    os.mkdir("flags")
    script = "cat data; echo >>log; until test -e $FLAGS/go; do sleep 0.02; done"
    process = project.suite(f"tasks.t = {{ run = '{script}', cache = true, env.FLAGS = 'flags' }}").start_run()
    wait_until((project / "log").exists)
    project.write("data", "2")
    project.write("flags/go")
    project.finish(process)
    assert " changed while it ran" in cache_line(project, "t")
    assert not is_hit(project)


@pytest.mark.parametrize("options", [[], ["--retries", "1"], ["--repeat", "2"]])
def test_a_task_that_has_failed_on_the_same_files_is_not_reused(project, options):
    """It goes by its umask, which stands for all that no observer sees."""
    project.write("t.py", "import os, sys; sys.exit(os.umask(0) == 0o77)")
    project.suite(f"tasks.t = {{ run = '{PYTHON} t.py', cache = true }}")
    assert project.run(*options, umask=0o77).status == 1
    assert "it is flaky" in project.run(umask=0o22).out
    assert not project.run(umask=0o22).only["cached"]
    project.write("t.py", "")
    assert [project.run().only["cached"] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("retries", ["0", "1"])
def test_verifying_runs_each_hit_and_fails_if_one_differs(project, retries):
    project.suite("tasks.t.run = 'echo ran >>log; test $(umask) != 0077'").run("--cache", umask=0o22)
    assert "1 hit among them to be verified" in project.run("--verify-cache", umask=0o22).out
    assert project.log() == ["ran", "ran"]
    assert project.run("--cache", umask=0o77).only["cached"]
    outcome = project.run("--verify-cache", "--retries", retries, umask=0o77)
    assert outcome.only["reason"].startswith("the cache has pass, but it is fail")
    assert project.run("--cache", umask=0o77).status == 1


def test_cache_on_the_command_line_yields_to_the_suite(project):
    project.suite("tasks.t.run = 'true'\ntasks.never = { run = 'true', cache = false }").run("--cache")
    assert [task["cached"] for task in project.run("--cache").tasks] == [True, False]
    assert [task["cached"] for task in project.run().tasks] == [False, False]


def test_show_lists_the_reads_and_the_summary_the_causes(project):
    sh("mkdir d; echo 1 >a; ln -s a l")
    project.suite("axes.n = [1, 2]\ntasks.t.run = 'cat l; ls d; ! test -e {n}'").run("--cache")
    lines = [line.split() for line in project.covey("show", "t[n=1]", "--reads").out.splitlines()]
    assert lines[:5] == [["absent", "1"], ["read", "a"], ["found", "d"], ["listed", "d"], ["link", "l"]]
    assert ["read", os.path.realpath("/bin/sh")] in lines
    project.write("2")
    assert "cache: 1 reused, 1 ran\n  1 missed: 2 changed\n" in project.run("--cache").out
    assert "recent: pass (2, cached), pass (1)" in project.covey("show", "t[n=1]").out


def test_cleaning_keeps_the_reads_of_what_stays_and_no_others(project):
    project.write("data", "1")
    warm(project, "cat data")
    covey.clean(keep=0)
    assert is_hit(project)
    covey.clean(keep=1, cache_size=0)
    assert "read   data" in project.covey("show", "t", "--reads").out
    covey.clean(keep=0)
    with contextlib.closing(sqlite3.connect(".covey/store.sqlite")) as store:
        assert store.execute("SELECT (SELECT count(*) FROM contents), count(*) FROM uses").fetchall() == [(0, 0)]


def test_a_large_file_is_read_beside_the_run_and_then_remembered(project):
    with open("large", "wb") as file:
        file.truncate(64 << 20)
    warm(project, "head -c1 large", "inputs = 'large'")
    os.unlink(".covey/digests")
    assert is_hit(project)
    with open("large", "r+b") as file:
        file.write(b"x")
    assert not is_hit(project)
    project.write(".covey/digests", b"\xff" * 100 + (project / ".covey/digests").read_bytes())
    assert is_hit(project)


@pytest.mark.parametrize("pointer", ["pointer", "../pointer"])
def test_a_copy_of_the_checkout_misses_if_a_file_leads_to_the_old_one(project, monkeypatch, pointer):
    project.write("t.sh", "true")
    project.write(pointer, f"{project.folder}/t.sh")  # as an rpath, or an editable install
    warm(project, f"sh $(cat {pointer})")
    sh("cp -a . ../copy; echo false >t.sh")
    outcome = project.run("../copy/covey.toml")
    assert outcome.status == 1
    assert "pointer names changed" in outcome.out


def test_a_search_of_the_checkout_is_not_spoilt_by_the_store(project):
    project.suite("tasks.t = { run = 'find . -name *.orig', cache = true }").run()
    project.run()
    assert is_hit(project), cache_line(project, "t")


def test_a_limit_on_the_stack_counts(project):
    warm(project, "true")
    lowered = subprocess.run(f"ulimit -s 4000; {shlex.join(COVEY)} run", shell=True, capture_output=True, text=True)
    assert "missed: $(ulimit -s) changed" in lowered.stdout


def test_a_build_with_ninja_is_kept_once_it_has_nothing_to_do(project):
    require("cmake", "ninja", "gcc")
    project.write("CMakeLists.txt", "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_executable(m m.c)")
    project.write("m.c", "int main(void) { return 0; }")
    project.suite("tasks.t = { run = 'cmake -S . -B {work} -G Ninja; cmake --build {work}; {work}/m', cache = true }")
    assert [is_hit(project) for _ in range(4)][-1], cache_line(project, "t")
    project.write("m.c", "int main(void) { return 1; }")
    assert project.run().status == 1
