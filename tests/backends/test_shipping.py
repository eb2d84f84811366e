"""Files that travel to a worker."""

import os
import signal
import subprocess
import sys

import pytest
from support import require, require_observation, wait_until
from support.runners import use_this_python, verdicts

import covey

pytestmark = pytest.mark.slow


def test_a_task_gets_its_own_files_and_no_others(project, unobserved):
    project.write("../common/h.h", "header\n")
    project.write("data/deep/x", "x\n").chmod(0o640)
    project.write(os.fsdecode(b"data/\xff n"), "odd\n")
    (project / "data/empty").mkdir()
    (project / "data/link").symlink_to("../secret")
    (project / "data/loop").symlink_to(".")
    project.write("secret", "linked\n")
    outside = project.write("../elsewhere/in", "outside\n")
    project.suite(f"""
        [tasks.first]
        inputs = ["data", "../common/*.h"]
        stdin = "{outside}"
        env.WORDS = "-I{{root}}/x /usr{{root}} {{root}}x"
        run = '''cat - ../common/h.h {{root}}/../common/h.h data/link data/?\\ n; ls -l data/deep/x | cut -c-10
        ls -d data/empty; echo $WORDS; echo changed >data/deep/x; touch litter'''
        [tasks.second]
        inputs = "data/deep/x"
        needs = "first"
        run = "find . -type f; cat data/deep/x"
    """)
    assert project.run("--ship", "-j1").status == 0
    *lines, paths = project.stdout("first").decode().splitlines()
    assert lines == ["outside", "header", "header", "linked", "odd", "-rw-r-----", "data/empty"]
    moved, *others = paths.split()
    assert others == [f"/usr{project.folder}", f"{project.folder}x"]
    assert moved.startswith(f"-I{os.environ['TMPDIR']}/covey-")
    assert moved.endswith(f"{project.folder}/x")
    assert project.stdout("second") == b"./data/deep/x\nx\n"
    assert not (project / "litter").exists()
    assert (project / "data/deep/x").read_text() == "x\n"


@pytest.fixture
def unobserved(monkeypatch):
    monkeypatch.setenv("COVEY_PORTABLE", "1")


@pytest.mark.parametrize(
    "command",
    [
        "! grep -rq FIXME src",
        "! test -e src/deep/a.c",
        "test -z \"$(find . -name '*.c')\"",
        'for f in src/*/*.c; do ! test -s "$f" || exit 1; done',
        'mkdir -p src; test -z "$(ls src)"',
        "! grep -q FIXME ../beside",
        "touch src/deep/a.c; ! grep -q FIXME src/deep/a.c",
        "ls src/deep; touch -c src/deep/a.c; ! grep -q FIXME src/deep/a.c",
        "mkdir src",
        "for f in links/*; do test -e $f || exit 1; done",
        f"cd lib; {sys.executable} -c 'import m0'",
    ],
)
def test_a_task_gets_what_it_has_missed_and_runs_again(project, command):
    require_observation()
    project.write("src/deep/a.c", "FIXME")
    project.write("../beside", "FIXME")
    os.mkdir("links")
    os.symlink("nowhere", "links/dangling")
    for n in range(40):
        project.write(f"lib/m{n}.py", f"import m{n + 1}" if n < 39 else "raise SystemExit(3)")
    here = project.task(f"run = '''{command}'''").only
    there = project.run("--ship").only
    assert (there["verdict"], there["exit_status"], there["attempts"]) == ("fail", here["exit_status"], 1)
    assert "which covey then sent" in there["notes"][-1]


@pytest.mark.parametrize("inputs", ['["Makefile", "t.in", "t"]', '["Makefile", "t.in"]', "[]"])
@pytest.mark.parametrize("work", ["", ": {work};"])
def test_make_sees_that_a_shipped_program_is_older_than_its_source(project, inputs, work):
    require("make")
    require_observation()
    project.write("Makefile", "t: t.in\n\tcp t.in t\n")
    os.utime(project.write("t", "true"), (1e9, 1e9))
    project.write("t.in", "false")
    outcome = project.task(f"run = '{work} make; sh t'\ninputs = {inputs}", "--ship")
    assert (outcome.only["verdict"], outcome.only["exit_status"]) == ("fail", 1)


GIT_GREP = "tasks.t.run = 'if git grep -q FIXM[E]; then exit 1; fi'"


def add_to_git(project):
    require("git")
    require_observation()
    project.write("a.c", "FIXME")
    subprocess.run("git init -q . && git add a.c", shell=True, check=True)


def test_a_deleted_file_is_gone_from_beside_a_work_folder_at_once(project):
    add_to_git(project)
    project.suite('tasks.build.run = "cp a.c {work}"\ntasks.test.run = "ls {work.build}"')
    assert project.run("--ship").status == 0
    subprocess.run(["git", "rm", "-qf", "a.c"], check=True)
    project.write("b.c")
    subprocess.run(["git", "add", "b.c"], check=True)
    assert project.run("--ship").verdicts == {"build": "fail", "test": "blocked"}


def test_a_renamed_folder_is_gone_from_beside_a_work_folder(project):
    project.write("src/package/module.py")
    assert project.task('inputs = "src"\nrun = "ls src/package >{work}/list"', "--ship").status == 0
    (project / "src/package").rename(project / "src/renamed")
    assert project.run("--ship").only["verdict"] == "fail"


def test_a_task_that_reads_another_version_at_the_coordinators_path_is_an_error(project):
    add_to_git(project)
    project.suite(f"""
        tasks.same.run = "cat {project.folder}/a.c"
        tasks.other = {{ run = "echo edited >{project.folder}/a.c", needs = "same" }}
        tasks.t = {{ run = "cat {project.folder}/a.c", needs = "other" }}
    """)
    outcome = project.run("--ship", "-j1")
    assert outcome.verdicts == {"same": "pass", "other": "pass", "t": "error"}
    assert "a.c on its worker, not the other version that was sent" in outcome.entries["t"]["reason"]


def test_a_task_that_asks_git_gets_the_repository(project):
    add_to_git(project)
    assert project.suite(GIT_GREP).run("--ship").only["verdict"] == "fail"


def test_a_server_says_that_it_lacks_the_repository(project, server):
    add_to_git(project)
    assert "it looked for .git" in project.suite(GIT_GREP).run("--on", server.url).out


def test_a_listing_sends_no_content_and_later_tasks_need_no_second_start(project):
    require_observation()
    project.write("secret", "not for workers")
    project.suite(f"axes.n = [1, 2, 3, 4]\ntasks.t.run = 'echo {{n}} >>{project.folder.parent}/log; echo *; sleep 0.2'")
    assert project.run("--ship", "-j1").status == 0
    assert project.stdout("t[n=4]") == b"covey.toml secret\n"
    assert (project.folder.parent / "log").read_text().split() == ["1", "1", "2", "2", "3", "4"]
    assert not [*project.folder.glob(".covey/worker/files/*/*")]


def test_what_covey_may_not_send_makes_an_error(project):
    require_observation()
    project.write("../.private/key")
    reason = project.task("run = '! test -e ../.private/key'", "--ship").only["reason"]
    assert reason.endswith(".private/key, which covey sends only if `inputs` names it")


def test_tests_that_share_a_process_get_what_it_has_missed(project, monkeypatch):
    require_observation()
    use_this_python(monkeypatch)
    project.write(".limit", "1")
    tests = "import functools, os\nfound = functools.cache(os.path.exists)\n"
    project.write("test_x.py", tests + "".join(f"def test_{n}(): assert not found('.limit')\n" for n in "abc"))
    assert list(verdicts(project.run("--ship", "-j1", "--tests", "pytest")).values()) == ["fail"] * 3


def test_a_shipped_hit_depends_on_what_was_sent_later(project):
    require_observation()
    project.write("t.sh", "true")
    project.task("run = 'sh t.sh'", "--ship", "--cache")
    assert project.run("--ship", "--cache").only["cached"]
    project.write("t.sh", "false")
    assert project.run("--ship", "--cache").status == 1


def test_a_missed_file_gets_a_hint_even_if_the_task_passes(project, unobserved):
    project.write("src/a.c", '#include "util.h"')
    project.write("src/util.h")
    project.write("helper.py")
    outcome = project.suite(f"""
        [tasks]
        header = {{ run = "cd src; cat util.h", inputs = "src/a.c" }}
        module = {{ run = ["{sys.executable}", "-c", "import helper"] }}
        silent = {{ run = "test -e helper.py" }}
        vacuous = {{ run = "! grep -r TODO src" }}
        unrelated = {{ run = "false" }}
    """).run("--ship")
    notes = {task["id"]: "".join(task["notes"]) for task in outcome.tasks}
    assert "`inputs`" in notes["header"]
    assert notes.pop("unrelated") == ""
    missed = [note.removeprefix("it may have missed ").partition(":")[0] for note in notes.values()]
    assert missed == ["src/util.h", "helper.py", "helper.py", "src"]


def test_a_missing_module_program_or_loader_is_not_called_a_missed_file(project, unobserved):
    require("gcc")
    project.write("main.c", "int main(void) { return 0; }")
    subprocess.run(["gcc", "main.c", "-o", "foreign", "-Wl,--dynamic-linker=/lib/ld-other.so.1"], check=True)
    outcome = project.suite(f"""
        [tasks]
        module = {{ run = ["{sys.executable}", "-c", "import not_installed"] }}
        program = {{ run = "not-installed" }}
        argv = {{ run = ["./foreign"] }}
        string = {{ run = "./foreign", inputs = "foreign" }}
        data = {{ run = "cat /no/such/data" }}
    """).run("--ship")
    assert [task["id"] for task in outcome.tasks if "missed" in str(task["notes"])] == ["data"]


def test_what_cannot_be_shipped_is_an_error_and_never_an_absent_file(project):
    os.mkfifo("pipe")
    os.symlink("nowhere", "dangling")
    project.write("r.xml", '<testsuite><testcase name="old"/></testsuite>')
    outcome = project.suite("""
        tasks.pipe = { run = "true", stdin = "pipe" }
        tasks.link = { run = "true", expect = "dangling" }
        tasks.stale = { run = "true", inputs = "r.xml", results = { format = "junit", file = "r.xml" } }
    """).run("--ship")
    assert {*outcome.verdicts.values()} == {"error"}
    assert outcome.entries["pipe"]["reason"] == f"cannot ship {project / 'pipe'}: it is no plain file"


def test_a_stop_cancels_a_transfer_and_leaves_no_part(project):
    with open("large", "wb") as file:
        file.truncate(1 << 30)
    process = project.suite('tasks.t = { run = "true", inputs = "large" }').start_run("--ship")
    files = project / ".covey/worker/files"
    wait_until(lambda: files.exists() and os.listdir(files))
    process.send_signal(signal.SIGINT)
    assert project.finish(process).only["verdict"] == "cancelled"
    assert os.listdir(files) == []


def test_a_result_that_lacked_a_file_is_not_cached_accepted_or_excused(project, unobserved):
    project.write("tests/a.t", "false")
    project.write("expected", "false")
    outcome = project.suite("""
        defaults = { cache = true, tools = [] }
        [tasks]
        globbed = { run = 'for f in tests/*.t; do [ ! -e "$f" ] || sh $f; done' }
        hidden = { run = 'f=tests; [ ! -e $f ]' }
        empty = { run = "cat tests/a.t 2>/dev/null || :", expect = "expected" }
        known = { run = "cat tests/a.t", xfail = "known" }
    """).run("--ship")
    assert outcome.verdicts == {"globbed": "pass", "hidden": "pass", "empty": "fail", "known": "error"}
    assert outcome.entries["globbed"]["notes"][0].startswith("it may have missed tests/a.t")
    assert "add that to `inputs`" in project.covey("accept").out
    assert (project / "expected").read_text() == "false"
    assert [task["id"] for task in project.run("--ship").tasks if task["cached"]] == ["hidden"]
    assert project.run().verdicts == {"globbed": "fail", "hidden": "fail", "empty": "pass", "known": "xpass"}


def test_a_kept_file_that_was_damaged_is_fetched_again(project):
    project.write("t.sh", "false")
    project.suite('tasks.t = { run = "sh t.sh", inputs = "t.sh" }').run("--ship")
    (kept,) = (project / ".covey/worker/files").glob("*/*")
    kept.chmod(0o644)
    kept.write_text("true ")
    assert project.run("--ship").only["verdict"] == "fail"


@pytest.mark.parametrize("ship", [False, True])
def test_a_stop_may_come_before_the_slots_have_started(project, ship):
    control = covey.Control()
    suite = covey.Suite().axis("n", range(4)).task("t", run="sleep 99; : {n}")
    assert covey.run(suite, jobs=4, ship=ship, control=control, on_event=lambda _: control.stop()).state == "stopped"
