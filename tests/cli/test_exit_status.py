"""The exit status when covey's own process lacks something: memory, or a stream to write to."""

import os
import subprocess
import sys

import pytest

FAILING_IMPORT = """
import sys
from covey.cli import main

class Finder:
    def find_spec(name, *_):
        if name == "{module}":
            raise {error}

sys.meta_path.insert(0, Finder)
main()
"""


def redirected(redirection):
    """Returns a launcher that applies a shell's redirection."""
    return ["sh", "-c", f'exec "$@" {redirection}', "sh"]


@pytest.fixture(
    params=[
        ("click", "MemoryError"),
        ("covey.cli.run", "MemoryError"),
        ("covey.cli.run", "ImportError('_sqlite3.so: failed to map segment from shared object')"),
    ],
    ids=["at start-up", "in the command", "loading a library"],
)
def out_of_memory(request, project):
    """The outcome of a run that finds no memory at some point, and is to write over an older report."""
    module, error = request.param
    project.write("older.xml", "<testsuite/>")
    script = FAILING_IMPORT.format(module=module, error=error)
    return subprocess.run(
        [sys.executable, "-c", script, "run", "--junit", "older.xml", "--", "true"], capture_output=True, text=True
    )


def test_running_out_of_memory_is_one_line_and_status_3(out_of_memory):
    message = "covey: out of memory; raise `ulimit -v`, or the container's limit\n"
    assert (out_of_memory.returncode, out_of_memory.stderr) == (3, message)


def test_running_out_of_memory_leaves_no_older_report(project, out_of_memory):
    assert (project / "older.xml").read_text() == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["run", "nosuch"], ["run", "--nosuch"], []])
def test_a_message_that_cannot_be_written_leaves_the_status_as_it_is(project, arguments):
    assert project.covey(*arguments, launcher=redirected("2>/dev/full")).status == 2


@pytest.mark.parametrize("path", ["-", "/dev/stdout"])
def test_a_report_to_a_closed_standard_output_is_refused_before_anything_runs(project, path):
    outcome = project.covey("run", "--json", path, "--", "touch ran", launcher=redirected(">&-"))
    assert (outcome.status, outcome.err) == (2, f"covey: --json {path}: standard output is closed; name a file\n")
    assert not (project / "ran").exists()
