"""Other people's suites, with each test's verdict compared with that of their own runner.

A part of each runs, or with COVEY_TEST_WHOLE_SUITES=1 all of it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import missing, require, require_modules
from support.runners import CTEST_VERDICTS, ctests_own, use_this_python, verdicts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

IS_WHOLE = bool(os.environ.get("COVEY_TEST_WHOLE_SUITES"))
GOOGLETEST = Path("/usr/src/googletest")
RECORDER = """
import json
seen = {}
def pytest_runtest_logreport(report):
    word = "xfail" if hasattr(report, "wasxfail") and report.skipped else report.outcome
    if word != "passed" or report.nodeid not in seen:
        seen[report.nodeid] = word
def pytest_collectreport(report):
    if not report.passed:
        seen[report.nodeid] = report.outcome
def pytest_unconfigure():
    with open("theirs.json", "w") as file:
        json.dump(seen, file)
"""
OF_PYTEST = {"passed": ["pass"], "skipped": ["skip"], "xfail": ["xfail"], "failed": ["fail", "error", "xpass"]}
OF_LIT = {"PASS": ["pass"], "FAIL": ["fail"], "UNSUPPORTED": ["skip"], "XFAIL": ["xfail"], "FLAKYPASS": ["flaky"]}


def run(project, *arguments):
    process = project.start_run(*arguments, stdout=subprocess.DEVNULL, stderr=None)
    process.wait()
    return verdicts(project.finish(process))


def assert_agreement(ours, theirs, meanings, least):
    assert ours.keys() == theirs.keys()
    assert {name: (ours[name], word) for name, word in theirs.items() if ours[name] not in meanings[word]} == {}
    assert list(ours.values()).count("pass") >= least
    print(f"{len(ours):,} verdicts agree")


@pytest.mark.parametrize(
    ("package", "part"), [("networkx", "networkx.algorithms.centrality"), ("numpy", "numpy.polynomial")]
)
def test_a_packages_own_tests(project, monkeypatch, package, part):
    require_modules(package)
    use_this_python(monkeypatch)
    project.write("recorder.py", RECORDER)
    args = [
        "--continue-on-collection-errors",
        "-m",
        "not slow",
        "-p",
        "no:cacheprovider",
        "--pyargs",
        package if IS_WHOLE else part,
    ]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "recorder", *args], stdout=subprocess.DEVNULL)
    ours = run(project, "--tests", "pytest", "--", *args)
    assert_agreement(ours, json.loads((project / "theirs.json").read_text()), OF_PYTEST, least=150)


@pytest.fixture(scope="module")
def googletest(tmp_path_factory):
    """A build of GoogleTest with its own tests, or of a few of them. COVEY_TEST_GOOGLETEST_BUILD may name one."""
    require("cmake", "ninja", "g++")
    if not GOOGLETEST.exists():
        missing(f"the source of GoogleTest in {GOOGLETEST}")
    build = Path(os.environ.get("COVEY_TEST_GOOGLETEST_BUILD") or tmp_path_factory.mktemp("googletest"))
    options = ["-G", "Ninja", "-DBUILD_GMOCK=OFF", "-Dgtest_build_tests=ON", "-Dgtest_build_samples=ON"]
    subprocess.run(["cmake", "-S", GOOGLETEST, "-B", build, *options], check=True, stdout=subprocess.DEVNULL)
    few = ["gtest_skip_test", "gtest_environment_test", "googletest-options-test", "sample6_unittest"]
    subprocess.run(["ninja", "-C", build, *([] if IS_WHOLE else few)], check=True, stdout=subprocess.DEVNULL)
    return build


def test_googletests_own_tests_under_ctest(project, googletest):
    """Those that are not built must be red for both."""
    assert_agreement(run(project, "--tests", f"ctest={googletest}"), ctests_own(googletest), CTEST_VERDICTS, least=3)


def test_googletests_own_tests_as_programs(project, googletest):
    names = ["gtest_skip_test", "googletest-options-test", "sample6_unittest"]
    if IS_WHOLE:
        names += ["gtest_unittest", "googletest-death-test-test", "googletest-printers-test", "googletest-port-test"]
        names += ["gtest_pred_impl_unittest", "gtest-typed-test_test", "googletest-filepath-test"]
    for program in (googletest / "googletest" / name for name in names):
        subprocess.run([program, "--gtest_output=json:theirs.json"], capture_output=True)
        theirs = {
            f"{suite['name']}.{test['name']}": "FAILED" if test.get("failures") else test["result"]
            for suite in json.loads((project / "theirs.json").read_text())["testsuites"]
            for test in suite["testsuite"]
        }
        meanings = {"COMPLETED": ["pass"], "SKIPPED": ["skip"], "SUPPRESSED": ["skip"], "FAILED": ["fail"]}
        assert_agreement(run(project, "--tests", f"gtest={program}"), theirs, meanings, least=0)


def test_lits_own_tests(project, monkeypatch):
    source = os.environ.get("COVEY_TEST_LIT_SOURCE") or missing("lit's source, in COVEY_TEST_LIT_SOURCE")
    tools = next(iter(sorted(Path("/usr/lib").glob("llvm-*/bin/FileCheck"))), None) or missing("FileCheck")
    monkeypatch.setenv("PATH", str(tools.parent), prepend=":")
    use_this_python(monkeypatch)
    shutil.copytree(source, "source")
    args = [] if IS_WHOLE else ["--filter", ":: (shtest-[e-n]|[a-d]|x)"]
    program = [sys.executable, "source/lit.py"]
    subprocess.run([*program, "-j2", "-o", "theirs.json", *args, "source/tests"], capture_output=True)
    theirs = {test["name"]: test["code"] for test in json.loads((project / "theirs.json").read_text())["tests"]}
    theirs = {name: code for name, code in theirs.items() if code != "EXCLUDED"}
    project.suite(f'[tasks.t]\ntests = {{ lit = "source/tests", program = {program}, args = {args} }}')
    assert_agreement(run(project), theirs, OF_LIT, least=10)
