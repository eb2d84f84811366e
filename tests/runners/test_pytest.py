"""pytest's suites."""

import signal
import subprocess
import sys

import pytest
from support import require_modules, require_observation, wait_until
from support.runners import entry, old_runner, use_this_python, verdicts, write_files

pytestmark = pytest.mark.slow

OUTCOMES = """
import os, time, unittest, pytest
@pytest.fixture
def bad_setup(): raise OSError("no disk")
@pytest.fixture
def bad_teardown():
    yield
    raise OSError("still open")
def test_passes(): print("mine alone")
def test_fails(): print("before"); assert 1 == 2
def test_crashes(): print("last words"); os.abort()
def test_exits(): os._exit(0)
def test_calls_exit(): pytest.exit("enough", returncode=0)
def test_hangs(): print("waiting"); time.sleep(99)
def test_setup(bad_setup): pass
def test_teardown(bad_teardown): pass
@pytest.mark.skip(reason="not here")
def test_skips(): pass
@pytest.mark.xfail
def test_xfails(): assert 0
@pytest.mark.xfail
def test_xpasses(): pass
@pytest.mark.xfail(strict=True)
def test_xpasses_strictly(): pass
class Sub(unittest.TestCase):
    def test(self):
        for n in range(2):
            with self.subTest(n=n): self.assertEqual(n, 1)
@pytest.mark.parametrize("text", ["a,b", "x::y", "{out}"])
def test_odd(text): pass
"""
LOGGING = """
import os, pytest
def log(word):
    with open("log", "a") as file: print(word, file=file)
@pytest.fixture(scope="session", autouse=True)
def session(): log("session")
@pytest.fixture(scope="module", autouse=True)
def module(request): log(request.module.__name__)
"""
THREE = "def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass\n"


@pytest.fixture(autouse=True)
def python(monkeypatch):
    use_this_python(monkeypatch)


def run(project, *arguments):
    return project.run("--tests", "pytest", *arguments)


@pytest.mark.parametrize("batch", ["true", "false"])
def test_each_test_has_pytests_verdict_and_its_own_output(project, batch):
    write_files(
        project,
        {
            "test_x.py": OUTCOMES,
            "test_y.py": "import absent",
            "test_z.py": "import pytest; pytest.importorskip('absent')",
        },
    )
    outcome = project.task(
        f'tests = {{ pytest = ".", batch = {batch} }}\nrules = [{{ when.test = "*hangs", timeout = 1 }}]'
    )
    assert {name.removeprefix("test_x.py::"): verdict for name, verdict in verdicts(outcome).items()} == {
        "test_passes": "pass",
        "test_fails": "fail",
        "test_crashes": "fail",
        "test_exits": "fail",
        "test_calls_exit": "fail",
        "test_hangs": "timeout",
        "test_setup": "error",
        "test_teardown": "error",
        "test_skips": "skip",
        "test_xfails": "xfail",
        "test_xpasses": "pass",
        "test_xpasses_strictly": "xpass",
        "Sub::test": "fail",
        "test_odd[a,b]": "pass",
        "test_odd[x::y]": "pass",
        "test_odd[{out}]": "pass",
        "test_y.py": "error",
        "test_z.py": "skip",
    }
    assert "; 18 tasks in" in outcome.out
    assert project.stdout("test_x.py::test_passes") == b"--- Captured stdout call ---\nmine alone\n"
    assert project.stdout("t/test_x.py::test_crashes").startswith(b"last words\n")
    assert project.stdout("test_x.py::test_hangs").startswith(b"waiting\n")


def test_the_oldest_pytest_and_python_give_the_same_verdicts(project):
    write_files(project, {"test_x.py": OUTCOMES.replace("def test_hangs", "def hangs"), "test_y.py": "import absent"})
    newest = verdicts(run(project))
    oldest = verdicts(project.task(f'tests = {{ pytest = ".", program = "{old_runner("pytest")}" }}'))
    assert oldest == newest
    assert len(set(oldest.values())) == 6


def test_one_slot_sets_each_fixture_up_once(project):
    write_files(project, {"conftest.py": LOGGING, "test_x.py": THREE, "test_y.py": THREE})
    assert run(project, "-j1").status == 0
    assert project.log() == ["session", "test_x", "test_y"]


def test_a_module_stays_together_when_its_red_test_goes_first(project):
    write_files(project, {"conftest.py": LOGGING, "test_x.py": THREE, "test_y.py": THREE + "\ndef test_red(): 1/0"})
    run(project, "-j1")
    project.log()
    run(project, "-j1")
    assert project.log() == ["session", "test_y", "test_x"]


def test_a_slow_module_is_split(project):
    slow = "import time, pytest\n@pytest.mark.parametrize('n', range(16))\ndef test(n): time.sleep(0.4)"
    write_files(project, {"conftest.py": LOGGING, "test_x.py": slow})
    assert list(verdicts(run(project, "-j2")).values()) == ["pass"] * 16
    assert project.log().count("session") == 2


def test_a_second_run_loads_in_an_idle_slot_while_the_tests_are_listed(project):
    """With the file `meet`, neither process gets past its conftest without the other."""
    conftest = """
        import os, time
        with open("log", "a") as file: print("loaded", file=file)
        while os.path.exists("meet") and len(open("log").readlines()) < 2: time.sleep(0.01)
    """
    slow = "import time\ndef test(): time.sleep(3)"
    write_files(project, {"conftest.py": conftest, "test_x.py": slow, "test_y.py": slow})
    run(project, "-j2")
    project.log()
    assert list(verdicts(run(project, "-j2", "-k", "test_x.py")).values()) == ["pass"]
    assert project.log() == ["loaded"]
    run(project, "-j2")
    project.log()
    project.write("meet", "")
    assert list(verdicts(run(project, "-j2", "--timeout", "20")).values()) == ["pass"] * 2
    assert project.log() == ["loaded"] * 2


def test_two_long_tests_get_a_slot_each(project):
    meet = "import os, time\ndef test():\n    open(__name__, 'w').close()\n    while not os.path.exists('test_{}'): time.sleep(0.01)"
    write_files(project, {"test_x.py": meet.format("y"), "test_y.py": meet.format("x")})
    assert list(verdicts(run(project, "-j2", "--timeout", "30")).values()) == ["pass"] * 2


def test_a_test_that_depends_on_others_never_hides_behind_a_skip(project):
    require_modules("pytest_dependency")
    project.write("pytest.ini", "[pytest]\naddopts = -p pytest_dependency")
    project.write("test_x.py", "import pytest\n@pytest.mark.dependency(name='x', scope='session')\ndef test(): pass")
    project.write(
        "test_y.py", "import pytest\n@pytest.mark.dependency(depends=['x'], scope='session')\ndef test(): 1/0"
    )
    expected = {"test_x.py::test": "pass", "test_y.py::test": "fail"}
    for options in ([], ["-j1"], ["--failed"], ["-k", "test_y.py"], ["--resume"]):
        assert verdicts(run(project, *options)) == expected, options
    assert [*filter(None, (verdicts(run(project, "--shard", f"{n}/2")) for n in (1, 2)))] == [expected]
    assert verdicts(project.task('tests = { pytest = ".", batch = false }'))["test_y.py::test"] == "error"


@pytest.mark.parametrize(("teardown", "verdict"), [("pass", "cancelled"), ("raise OSError('leak')", "error")])
def test_a_stop_tears_the_fixtures_down_and_keeps_their_failure(project, teardown, verdict):
    test = f"""
        import os, time, pytest
        @pytest.fixture(scope="session")
        def shared():
            yield
            open("torn", "w").close()
            {teardown}
        def test_a(shared): pass
        def test_b():
            if not os.path.exists("torn"): open("waiting", "w").close(); time.sleep(99)
    """
    write_files(project, {"test_x.py": test})
    process = project.start_run("--tests", "pytest", "-j1")
    wait_until((project / "waiting").exists)
    process.send_signal(signal.SIGINT)
    assert list(verdicts(project.finish(process)).values()) == ["pass", verdict]
    assert (project / "torn").exists()
    assert project.run("--resume").status == (verdict == "error")


def test_an_xdist_group_stays_in_one_process_and_xdist_stays_off(project):
    require_modules("xdist")
    test = "import os, time, pytest\n@pytest.mark.xdist_group('g')\n@pytest.mark.parametrize('n', range(4))\n"
    test += "def test(n):\n    time.sleep(0.4)\n    with open('log', 'a') as file: print(os.getpid(), file=file)"
    write_files(project, {"test_x.py": test, "test_y.py": test, "pytest.ini": "[pytest]\naddopts = -p xdist -n 2"})
    assert run(project, "-j2").status == 0
    pids = project.log()
    assert (len(pids), len(set(pids))) == (8, 1)


@pytest.mark.parametrize(
    "conftest",
    [
        "import pytest\n@pytest.fixture(scope='session', autouse=True)\ndef f():\n    yield\n    assert 0",
        "def pytest_sessionfinish(session): session.exitstatus = 1",
        "import atexit, os; atexit.register(os.abort)",
    ],
)
def test_a_failure_at_the_end_of_the_session_is_the_last_tests(project, conftest):
    write_files(project, {"conftest.py": conftest, "test_x.py": THREE})
    assert list(verdicts(run(project, "-j1", "--retries", "1")).values()) == ["pass", "pass", "error"]
    assert len(verdicts(project.run("--failed"))) == 3


def test_shipped_tests_have_the_configuration_from_a_folder_above(project, monkeypatch):
    write_files(
        project,
        {
            ".pytest.ini": "[pytest]\nfilterwarnings = error",
            "sub/test_x.py": "import warnings\ndef test(): warnings.warn('x')",
        },
    )
    monkeypatch.chdir("sub")
    assert verdicts(run(project, "--ship")) == {"sub/test_x.py::test": "fail"}


@pytest.mark.parametrize(
    ("files", "args", "reason"),
    [
        ({}, [], "pytest found no tests in ."),
        ({"test_x.py": "import pytest; pytest.importorskip('absent')"}, [], "pytest found no tests in ."),
        ({"conftest.py": "import absent"}, [], "No module named 'absent'"),
        ({"test_x.py": THREE}, ["--nonsense"], "exit status 4"),
        ({"test_x.py": THREE}, ["--pdb"], "covey cannot honour --pdb"),
    ],
)
def test_a_failed_listing_is_an_error(project, files, args, reason):
    write_files(project, files)
    task = run(project, "--", *args).only
    assert task["verdict"] == "error"
    assert reason in task["reason"]


def test_words_after_the_dashes_go_to_pytest(project):
    project.write("test_x.py", THREE)
    outcome = run(project, "--", "-k", "not _b")
    assert list(verdicts(outcome)) == ["test_x.py::test_a", "test_x.py::test_c"]
    assert "pytest has deselected 1" in outcome.out


def test_a_retry_gets_a_new_process(project):
    test = "import os\nwas_there = os.path.exists('flag')\ndef test():\n    open('flag', 'w').close()\n    assert was_there"
    project.write("test_x.py", test)
    assert verdicts(run(project, "--retries", "1")) == {"test_x.py::test": "flaky"}


def test_a_test_sees_nothing_of_covey(project):
    names = "[name for name in os.environ if name.startswith(('COVEY_GUEST', 'PYTHONHASHSEED')) or 'guests' in os.environ[name]]"
    project.write(
        "test_x.py", f"import os, sys\ndef test():\n    assert not {names}\n    assert 'covey' not in sys.modules"
    )
    assert run(project).status == 0


def test_the_reproduce_line_is_pytests_own(project):
    project.write(
        "test_x.py", "import pytest\n@pytest.mark.parametrize('n', ['a b', 'c'])\ndef test(n): assert n == 'c'"
    )
    line = run(project).out.partition("reproduce: ")[2].splitlines()[0]
    assert "pytest 'test_x.py::test[a b]'" in line
    assert b"1 failed in" in subprocess.run(line, shell=True, capture_output=True).stdout


def test_one_test_can_be_stopped_and_the_rest_go_on(project):
    project.write(
        "test_x.py", "import time\ndef test_a():\n    open('up', 'w').close()\n    time.sleep(99)\ndef test_b(): pass"
    )
    process = project.start_run("--tests", "pytest", "-j1")
    wait_until((project / "up").exists)
    assert project.covey("stop", "-k", "test_x.py::test_a").status == 0
    assert verdicts(project.finish(process)) == {"test_x.py::test_a": "cancelled", "test_x.py::test_b": "pass"}


def test_a_pause_freezes_the_session_and_loses_no_test(project):
    test = "import time, pytest\n@pytest.mark.parametrize('n', range(40))\ndef test(n):\n    time.sleep(0.05)\n"
    project.write("test_x.py", test + "    with open('log', 'a') as file: print(n, file=file)")
    process = project.start_run("--tests", "pytest", "-j1")
    wait_until((project / "log").exists)
    assert project.covey("pause").status == 0
    wait_until(lambda: any(each.status() == "stopped" for each in project.processes()))
    assert project.covey("unpause").status == 0
    assert set(verdicts(project.finish(process)).values()) == {"pass"}
    assert sorted(map(int, project.log())) == list(range(40))


def test_a_service_reaches_the_tests(project):
    project.write("test_x.py", "import os\ndef test_a(): assert os.environ['PORT'] == '42'\ndef test_b(): test_a()")
    service = "[services.db]\nrun = 'echo port 42; exec sleep 99'\nready = 'port (?P<port>\\d+)'\n"
    outcome = project.suite(service + '[tasks.t]\ntests = { pytest = "." }\nenv.PORT = "{db.port}"').run()
    assert list(verdicts(outcome).values()) == ["pass", "pass"]


def test_each_python_of_a_matrix_gets_its_own_session(project):
    project.write("test_x.py", "import sys\ndef test(): assert not sys.flags.dont_write_bytecode")
    task = f'tests = {{ pytest = ".", program = ["{sys.executable}", "{{flag}}", "-m", "pytest"] }}'
    outcome = project.suite(f'[axes]\nflag = ["-B", "-u"]\n[tasks.t]\n{task}').run("-j1")
    assert [(task["axes"]["flag"], task["verdict"]) for task in outcome.tasks if task["test"]] == [
        ("-B", "fail"),
        ("-u", "pass"),
    ]
    assert entry(project.run("--failed"), "test_x.py::test")["axes"] == {"flag": "-B"}


def test_a_script_that_starts_pytest_keeps_the_folders_that_it_adds(project, monkeypatch):
    write_files(
        project, {"src/lib.py": "x = 1", "old/lib.py": "x = 0", "test_a.py": "import lib\ndef test(): assert lib.x"}
    )
    project.write("wrapper", '#!/bin/sh\nPYTHONPATH=$PWD/src:$PYTHONPATH exec pytest "$@"', executable=True)
    monkeypatch.setenv("PYTHONPATH", str(project / "old"))
    outcome = project.suite('tasks.t.tests = { pytest = ".", program = "./wrapper" }').run()
    assert verdicts(outcome) == {"test_a.py::test": "pass"}


def test_an_edit_beside_the_given_paths_spoils_no_hit(project):
    require_observation()
    test = "def test(): pass"
    write_files(
        project,
        {"README.md": "", "pytest.ini": "", "t/a/test_a.py": test, "t/a/b/test_b.py": test, "t/test_c.py": test},
    )
    for _ in range(2):
        project.run("--cache", "--tests", "pytest=t/a")
    write_files(project, {"README.md": "edited", "t/test_c.py": "edited"})
    outcome = project.run("--cache", "--tests", "pytest=t/a")
    assert verdicts(outcome) == {"t/a/test_a.py::test": "pass", "t/a/b/test_b.py::test": "pass"}
    assert all(entry(outcome, name)["cached"] for name in verdicts(outcome))
