"""covey beside the runners whose suites it runs, each on its second run. Name parts to run only those.

The suites are GoogleTest's own under CTest, lit's own, networkx's, and 5,000 generated GoogleTest cases. As for the
tests, COVEY_TEST_LIT_SOURCE names lit's source, and COVEY_TEST_GOOGLETEST_BUILD may name a build to use.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from measure import BIN, COVEY, Usage, in_turns, main, print_ratios

ROUNDS = int(os.environ.get("ROUNDS", 3))
TINY = """#include <gtest/gtest.h>
struct Tiny : testing::TestWithParam<int> {};
TEST_P(Tiny, Holds) { EXPECT_GE(GetParam(), 0); }
INSTANTIATE_TEST_SUITE_P(All, Tiny, testing::Range(0, 5000));
"""


def timed(command, folder):
    """Returns a function that times a command, which may have failing tests."""

    def run():
        started = time.perf_counter()
        status = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
        if status not in (0, 1, 8):
            sys.exit(f"{command} ended with {status}")
        return Usage(time.perf_counter() - started)

    return run


def compare(title, folder, peer, theirs, ours):
    contenders = {peer: timed(theirs, folder), "covey": timed([COVEY, "run", "-q", *ours], folder)}
    in_turns(contenders, 1)
    print(title)
    print_ratios(in_turns(contenders, ROUNDS), peer)
    print(
        " ", subprocess.run([COVEY, "report", "-q"], cwd=folder, capture_output=True, text=True).stdout.splitlines()[-1]
    )


def googletest_build(folder):
    build = os.environ.get("COVEY_TEST_GOOGLETEST_BUILD") or folder / "build"
    options = ["-G", "Ninja", "-Dgtest_build_tests=ON", "-Dgmock_build_tests=ON"]
    subprocess.run(["cmake", "-S", "/usr/src/googletest", "-B", build, *options], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["ninja", "-C", build], check=True, stdout=subprocess.DEVNULL)
    return build


def ctest(folder):
    build = googletest_build(folder)
    theirs = ["ctest", "--test-dir", build, "-j2"]
    compare("GoogleTest's own tests", folder, "ctest -j2", theirs, ["-j2", "--tests", f"ctest={build}"])


def lit(folder):
    shutil.copytree(os.environ["COVEY_TEST_LIT_SOURCE"], folder / "source")
    os.environ["PATH"] += f":{max(Path('/usr/lib').glob('llvm-*/bin'))}"
    program = [sys.executable, "source/lit.py"]
    (folder / "covey.toml").write_text(f'[tasks.lit]\ntests = {{ lit = "source/tests", program = {program} }}')
    compare("lit's own tests", folder, "lit -j2", [*program, "-j2", "source/tests"], ["-j2"])


def networkx_arguments():
    """Sets the variables for this Python's pytest, and returns its arguments for a part of networkx's tests."""
    os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # those of covey's own tests would slow both sides
    packages = ["classes", "generators", "readwrite", "algorithms.centrality", "algorithms.shortest_paths"]
    return ["-q", "-p", "no:cacheprovider", "--pyargs", *(f"networkx.{name}" for name in packages)]


def against_pytest(folder, peer, options, slots):
    args = networkx_arguments()
    ours = [f"-j{slots}", "--tests", "pytest", "--", *args]
    compare("a part of networkx's tests", folder, peer, ["pytest", *options, *args], ours)


def xdist(folder):
    against_pytest(folder, "pytest -n2", ["-p", "xdist", "-n2"], slots=2)


def pytest(folder):
    against_pytest(folder, "pytest", [], slots=1)


def gtest(folder):
    compiler = ["g++", "-O1", "-xc++", "-", "-o", folder / "tiny", "-lgtest_main", "-lgtest", "-pthread"]
    subprocess.run(compiler, input=TINY.encode(), check=True)
    each = "seq 0 4999 | xargs -P2 -I N ./tiny --gtest_filter=All/Tiny.Holds/N"
    compare("5,000 tiny cases", folder, "a process each", ["sh", "-c", each], ["-j2", "--tests", "gtest=tiny"])


if __name__ == "__main__":
    main(ctest, lit, xdist, pytest, gtest)
