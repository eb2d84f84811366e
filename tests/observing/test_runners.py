"""The cache with other runners' tests."""

import subprocess

import pytest
from support import require, require_observation
from support.runners import configure, use_this_python, verdicts, write_files

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def observation(monkeypatch):
    require_observation()
    use_this_python(monkeypatch)


def ran(outcome):
    return sorted(task["test"] for task in outcome.tasks if task["test"] and not task["cached"])


def test_ctest_runs_only_the_tests_that_an_edit_affects(project):
    tests = "".join(f"add_test(NAME {n} COMMAND sh ${{CMAKE_SOURCE_DIR}}/{n}.sh)\n" for n in ("a", "b", "gen", "use"))
    tests += "set_tests_properties(use PROPERTIES DEPENDS gen)\n"
    configure(project, tests + "set_tests_properties(b PROPERTIES REQUIRED_FILES ../needed)")
    write_files(
        project, {"a.sh": "date +%N >left", "b.sh": "", "gen.sh": "echo 1 >made", "use.sh": "cat made", "needed": ""}
    )

    def run():
        return project.run("--cache", "--tests", "ctest=build")

    assert ran(run()) == ["a", "b", "gen", "use"]
    assert ran(run()) == []
    project.write("a.sh", "false")
    assert ran(run()) == ["a"]
    (project / "needed").unlink()
    (project / "build/made").unlink()
    outcome = run()
    assert ran(outcome) == ["a", "b", "gen"]
    assert verdicts(outcome) == {"a": "fail", "b": "error", "gen": "pass", "use": "pass"}


@pytest.mark.parametrize("options", [[], ["--ship"]])
def test_a_resident_test_depends_on_what_its_process_had_read(project, options):
    tests = """
        import os, pytest
        with open(os.environ["LOG"], "a") as file: print("loaded", file=file)
        def test_a(tmp_path): (tmp_path / "x").write_text("x")
        def test_b(): global data; data = open("data/value").read()
        def test_c(): assert globals().get("data", "1") == "1"
        @pytest.mark.skip
        def test_d(): pass
    """
    write_files(project, {"tests/test_x.py": tests, "data/value": "1"})
    project.suite(f'tasks.t = {{ tests.pytest = "tests", cache = true, env.LOG = "{project.folder.parent}/log" }}')
    project.run("-j1", *options)
    outcome = project.run("-j1", *options)
    assert ran(outcome) == []
    assert "(4 cached)" in outcome.out
    assert (project.folder.parent / "log").read_text() == "loaded\n"
    project.write("data/value", "2")
    outcome = project.run("-j1", *options)
    assert [name[-1] for name in ran(outcome)] == ["b", "c", "d"]
    assert verdicts(outcome)["tests/test_x.py::test_c"] == "fail"
    project.write("tests/test_new.py", "def test(): pass")
    assert "tests/test_new.py::test" in ran(project.run("-j1", *options))


def test_a_failure_at_the_sessions_end_keeps_its_tests_out(project):
    tests = """
        import pytest
        @pytest.fixture(scope="session")
        def shared():
            yield
            raise OSError("leak")
        def test_a(shared): pass
        def test_b(): pass
    """
    write_files(project, {"tests/test_x.py": tests})
    assert [project.run("--cache", "--tests", "pytest=tests", "-j1").status for _ in range(3)] == [1, 1, 1]


def test_googletests_batches_are_cached(project):
    require("g++")
    source = '#include <gtest/gtest.h>\nTEST(A, b) {}\nTEST(A, c) { EXPECT_TRUE(fopen("data", "r")); }'
    command = ["g++", "-xc++", "-", "-o", "unit", "-lgtest_main", "-lgtest", "-pthread"]
    subprocess.run(command, input=source.encode(), check=True)
    project.write("data")
    assert [ran(project.run("--cache", "--tests", "gtest=unit")) for _ in range(2)] == [["A.b", "A.c"], []]
    (project / "data").unlink()
    assert verdicts(project.run("--cache", "--tests", "gtest=unit")) == {"A.b": "pass", "A.c": "fail"}


def test_lits_tests_are_cached_despite_their_output_folders(project):
    config = (
        'import lit.formats\nconfig.name = "s"\nconfig.suffixes = [".t"]\nconfig.test_format = lit.formats.ShTest()'
    )
    config += "\nconfig.test_source_root = __file__.rpartition('/')[0]\nconfig.test_exec_root = config.test_source_root + '/../out'"
    write_files(project, {"t/lit.cfg": config, "t/a.t": "RUN: echo 1 > %t\nRUN: grep 1 %t", "t/b.t": "RUN: true"})
    # The first run has found no such folder, so the second may still miss.
    assert [len(ran(project.run("--cache", "--tests", "lit=t"))) for _ in range(3)][::2] == [2, 0]
    project.write("t/b.t", "RUN: false")
    assert verdicts(project.run("--cache", "--tests", "lit=t")) == {"s :: a.t": "pass", "s :: b.t": "fail"}
