"""A failure shows, and is grouped by, the line that says what went wrong."""

import re
import subprocess
import sys

import pytest
from hypothesis import given, strategies as st
from support import require

from covey.judge.diagnosis import diagnose

FAULTS = """#include <assert.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
int main(int count, char **words) {
  char *p = malloc(4);
  int most = INT_MAX;
  switch (words[1][0]) {
  case 'o': memset(p, 0, count + 3); break;
  case 'u': free(p); return p[0];
  case 'l': p = 0; return 0;
  case 'a': assert(count == 5); break;
  case 'i': most += count;
  }
  free(p);
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_each_kind_of_sanitizer_report_is_a_cause_of_its_own(project, compiler):
    require(compiler)
    project.write("t.c", FAULTS)
    subprocess.run([compiler, "-g", "-fsanitize=address,undefined", "t.c", "-o", "t"], check=True)
    outcome = project.run("-a", "k=o,u,l,a,i", "-a", "n=1,2", "--", "./t", "{k}", "{n}")
    kinds = {task["axes"]["k"]: task["failure"] for task in outcome.tasks}
    assert kinds == {
        "o": "AddressSanitizer: heap-buffer-overflow",
        "u": "AddressSanitizer: heap-use-after-free",
        "l": "LeakSanitizer: detected memory leaks",
        "a": "SIGABRT",
        "i": "",
    }
    assert outcome.out.count("2 fail, such as: ") == 4
    assert "Shadow byte legend" not in outcome.out
    assert "ERROR: AddressSanitizer: heap-use-after-free on address" in outcome.out
    assert "it exited with 0 after a sanitizer's report: t.c:13" in outcome.out


NOISE = "seq 40 >&2; "
PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -B -m pytest -p no:cacheprovider test_a.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "file", "source", "command", "words"),
    [
        (
            "gcc",
            "a.c",
            "int f(void) { return x; }\n",
            "gcc -fdiagnostics-color=always -fsyntax-only a.c",
            "a.c:1:22: error: ",
        ),
        (
            "FileCheck-14",
            "a",
            "CHECK: wanted\n",
            "FileCheck-14 --input-file=/etc/passwd --dump-input=always a",
            "a:1:8: error: CHECK: expected",
        ),
        (
            "sh",
            "test_a.py",
            "import ctypes\ndef test_x():\n    ctypes.string_at(0)\n",
            PYTEST,
            "Segmentation fault in test_x at ",
        ),
        ("sh", "test_a.py", "def test_x():\n    assert 1 == 2\n", PYTEST, "test_a.py::test_x: assert 1 == 2"),
        ("sh", "a.py", "try:\n    1 / 0\nfinally:\n    {}['k']\n", f"{sys.executable} a.py", "KeyError: 'k'"),
        ("node", "a.js", "null.x", "node a.js", "TypeError: Cannot read"),
        (
            "g++",
            "a.cc",
            '#include <stdexcept>\nint main() { throw std::runtime_error("no disk"); }',
            "g++ a.cc; ./a.out",
            "what(): no disk",
        ),
    ],
)
def test_the_reason_has_what_a_real_program_said(project, program, file, source, command, words):
    require(program)
    project.write(file, source)
    outcome = project.run("--", f"{NOISE} trap '{NOISE}' EXIT; {command}")
    assert words in outcome.only["reason"]
    assert re.search("in test_x|assert 1|error|Error", outcome.out.split("\n", 2)[2].partition("reproduce:")[0])


def test_the_excerpt_is_the_diagnosis_and_not_the_end(project):
    outcome = project.run("--", "seq 100 >&2; echo 'a.c:1:2: error: no' >&2; seq 200 300 >&2; false")
    assert "      100\n      a.c:1:2: error: no\n      200\n" in outcome.out
    assert "      300\n" not in outcome.out


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (
            "\nthread 'main' (87) panicked at r.rs:1:33:\nindex out of bounds\nstack backtrace:\n",
            "panicked at r.rs:1:33: index out of bounds",
        ),
        ("thread 'a' panicked at 'no', r.rs:1:33\nnote: run with", "panicked at 'no', r.rs:1:33"),
        (
            "panic: runtime error: index out of range [5]\n\ngoroutine 1 [running]:\n",
            "panic: runtime error: index out of range [5]",
        ),
        ("--- FAIL: TestA (0.00s)\n    a_test.go:9: got 1\nFAIL\n", "--- FAIL: TestA (0.00s) a_test.go:9: got 1"),
        (
            'Exception in thread "main" java.lang.Error: bad\n\tat J.main(J.java:1)\nCaused by: java.io.IOException\n\tat J.f(J.java:2)\n',
            "java.lang.Error: bad, caused by java.io.IOException",
        ),
        ("error[E0308]: mismatched types\n --> a.rs:1:2\nerror: aborting\n", "error[E0308]: mismatched types"),
        (
            "a.c:(.text+0x5): undefined reference to `f'\ncollect2: error: ld returned 1\n",
            "a.c:(.text+0x5): undefined reference to `f'",
        ),
        (
            "==7== Invalid write of size 1\n==7==    at 0x109153: main (a.c:5)\n",
            "valgrind: Invalid write in main (a.c:5)",
        ),
        (
            "WARNING: ThreadSanitizer: data race (pid=9)\n    #0 work /s/a.c:4 (a.out+0x1)\n",
            "ThreadSanitizer: data race in work at /s/a.c:4",
        ),
        ("--- FAIL: TestA (0.00s)\n=== RUN TestB\nb/b.go:2:11: undefined: x\n", "b/b.go:2:11: undefined: x"),
        ("a.c:1:1: error: no\nTraceback (most recent call last):\n  File x\nKeyError: 1\n", "KeyError: 1"),
        (
            "a.c:1:1: error: no\nTraceback (most recent call last):\n  File x\nsubprocess.CalledProcessError: cc\n",
            "a.c:1:1: error: no",
        ),
        ("all is well\n0 errors\n", None),
    ],
)
def test_other_programs_reports_are_diagnosed(output, text):
    found = diagnose(output)
    assert (found and found.text) == text


PIECES = [
    "ERROR: AddressSanitizer",
    "SUMMARY: ",
    "Fatal Python error: ",
    "Traceback (most recent call last):",
    "\nE   ",
]
PIECES += [":1: runtime error: ", "thread '' panicked at ", "==1== Invalid ", "\n", ":", " ", "x"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_output_has_one_line_for_a_diagnosis_or_none(output):
    found = diagnose(output)
    assert not found or (
        found.text and "\n" not in found.text and output[found.offset - 1 : found.offset] in ("", "\n")
    )
