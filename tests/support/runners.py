"""What the tests of other runners' suites share."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from support import missing, require

BIN = Path(sys.executable).parent
CTEST_VERDICTS = {
    "Passed": ["pass"],
    "Failed": ["fail"],
    "Exception": ["fail"],
    "Skipped": ["skip"],
    "Not Run (Disabled": ["skip"],
    "Timeout": ["timeout"],
    "Not Run": ["error", "blocked"],
}


def verdicts(outcome):
    """Returns each test's verdict by its runner's name for it."""
    return {task["test"]: task["verdict"] for task in outcome.tasks if task["test"]}


def entry(outcome, name):
    (found,) = [task for task in outcome.tasks if task["test"] == name]
    return found


def write_files(project, files):
    for name, text in files.items():
        project.write(name, textwrap.dedent(text).lstrip("\n"))


def use_this_python(monkeypatch):
    """Puts pytest and lit on PATH, and keeps the plugins that only covey's own tests need out of the former."""
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_CURRENT_TEST"):
        monkeypatch.delenv(name, raising=False)


def old_runner(name):
    """Returns the program of the oldest pytest or lit that covey supports."""
    folder = os.environ.get("COVEY_TEST_OLD_RUNNERS") or missing("pytest 7.0 and lit 16, in COVEY_TEST_OLD_RUNNERS")
    return Path(folder) / name


def configure(project, tests, *options):
    """Makes the CMake build folder `build` for these lines."""
    require("cmake", "make")
    project.write("CMakeLists.txt", "cmake_minimum_required(VERSION 3.22)\nproject(p NONE)\nenable_testing()\n" + tests)
    subprocess.run(["cmake", "-S", ".", "-B", "build", *options], check=True, stdout=subprocess.DEVNULL)


def ctests_own(build):
    """Runs ctest, and returns the word that it prints for each test."""
    printed = subprocess.run(["ctest", "--test-dir", build, "-j2"], capture_output=True, text=True).stdout
    words = "|".join(map(re.escape, CTEST_VERDICTS))
    return dict(re.findall(rf"Test +#\d+: (.+?) \.+(?:Subprocess \w+)?[ *]*({words})", printed))
