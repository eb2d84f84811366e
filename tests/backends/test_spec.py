"""The choice of a backend and of its workers."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--on", "dsak"], "--on dsak: there is no such backend or file; did you mean 'dask'?"),
        (["--on", "head:8786"], "--on head:8786: there is no such backend or file; write tcp://head:8786"),
        (["--on", "tcp://head"], "--on tcp://head: write a Dask scheduler's address as"),
        (["--only", "=x"], "--only =x: write NAME=VALUE"),
        (["--wait", "soon"], "--wait: expected seconds"),
    ],
)
def test_a_mistake_in_where_to_run_is_refused(project, arguments, message):
    assert project.refusal("run", *arguments, "--", "true").startswith(message)


@pytest.mark.parametrize(("module", "on"), [("distributed", "dask"), ("mpi4py", "mpi")])
def test_a_missing_extra_is_one_line(project, module, on):
    script = f"import sys; sys.modules['{module}'] = None; from covey.cli import main; main()"
    outcome = subprocess.run([sys.executable, "-c", script, "run", "--on", on, "--", "true"], capture_output=True)
    assert outcome.returncode == 2
    assert outcome.stderr.decode() == f"covey: this needs {module}; run: pip install 'covey[{on}]'\n"
