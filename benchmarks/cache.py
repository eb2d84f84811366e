"""What observing costs a miss, and what hits save. Name parts to run only those.

COVEY_TEST_GOOGLETEST_BUILD may name a build of GoogleTest with its own tests; else `ctest` makes one.
"""

import os
import shutil
import time

from measure import COVEY, TRUE, in_turns, main, measure, print_ratios, xargs
from runners import ROUNDS, googletest_build, networkx_arguments, timed

import covey

TINY_PROGRAM = '#include <stdio.h>\n#include <stdlib.h>\nint f{0}(void) {{ return printf("%d", {0}); }}\n'
CPYTHON_TESTS = ["json", "textwrap", "fractions", "heapq", "csv", "configparser", "difflib", "bisect", "enum", "re"]


def covey_run(folder, *options, forgets=False):
    def run():
        if forgets:  # the results, but not the digests, which a miss in daily use has too
            covey.clean(cache_size=0, state=folder / ".covey")
        return timed([COVEY, "run", "-q", *options], folder)()

    return run


def print_reuse(folder):
    results = list(covey.open_run(state=folder / ".covey").results())
    print(f"  the last run reused {sum(result.cached for result in results):,} of {len(results):,}")


def compare_misses(title, folder, *options):
    contenders = {
        "unobserved": covey_run(folder, *options),
        "misses": covey_run(folder, "--cache", *options, forgets=True),
    }
    contenders["unobserved"]()
    contenders["misses"]()
    print(title)
    print_ratios(in_turns(contenders, ROUNDS), "unobserved")


def compare_hits(title, folder, *options):
    contenders = {"running": covey_run(folder, *options), "hits": covey_run(folder, "--cache", *options)}
    in_turns(contenders, 2)
    print(title)
    print_ratios(in_turns(contenders, ROUNDS), "running")
    contenders["hits"]()
    print_reuse(folder)


def python(folder):
    axis = "t=" + ",".join(CPYTHON_TESTS)
    program = os.path.realpath(shutil.which("python3"))
    compare_misses(
        "ten modules of CPython's tests", folder, "-a", axis, "--", program, "-m", "unittest", "test.test_{t}"
    )
    compare_misses("a part of networkx's tests", folder, "--tests", "pytest", "--", *networkx_arguments())


def compiles(folder):
    for n in range(300):
        (folder / f"{n}.c").write_text(TINY_PROGRAM.format(n))
    compare_misses("300 tiny compiles", folder, "-a", "f=*.c", "--", "gcc", "-c", "{f}", "-o", "{out}/o")


def hits(folder):
    print("10,000 hits, each with an input file")
    (folder / "in").mkdir()
    for n in range(10_000):
        (folder / f"in/{n}").write_text(f"input {n}\n" * 100)
    (folder / "covey.toml").write_text(f'axes.f.glob = "in/*"\ntasks.t = {{ run = ["{TRUE}", "{{f}}"], cache = true }}')
    time.sleep(0.1)
    measure([COVEY, "run"], folder)
    print_ratios(in_turns({"xargs": xargs(folder, 10_000), "covey": covey_run(folder)}, 5), "xargs")
    print_reuse(folder)


def pytest(folder):
    compare_hits("hits of a part of networkx's tests", folder, "--tests", "pytest", "--", *networkx_arguments())


def ctest(folder):
    compare_hits("hits of GoogleTest's own tests", folder, "--tests", f"ctest={googletest_build(folder)}")


if __name__ == "__main__":
    main(python, compiles, hits, pytest, ctest)
