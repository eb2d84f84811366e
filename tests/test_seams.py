"""A new backend or wrapper is one file and one line. Each is added here as docs/architecture.md says."""

import textwrap

BACKEND = """
from covey.backends.spec import BackendSpec

class Spec(BackendSpec):
    is_local = False
"""

WRAPPER = """
from msgspec.structs import replace

class wrapper:
    def __init__(self, runner):
        self.runner = runner

    def run(self, inner):
        finished = inner()
        finished.attempt.notes.append("wrapped")
        return finished

    def execute(self, inner, command):
        return inner(replace(command, argv=[b"env", b"WRAPPED=yes", *command.to_argv()], script=None))
"""


def add(project, monkeypatch, module, line):
    project.write("../site/added.py", module)
    project.write("../site/sitecustomize.py", textwrap.dedent(line))
    monkeypatch.setenv("PYTHONPATH", str(project.folder.parent / "site"))


def test_a_new_backend_runs_tasks_through_an_agent(project, monkeypatch):
    add(project, monkeypatch, BACKEND, "from covey.backends.spec import BACKENDS; BACKENDS['new'] = 'added:Spec'")
    project.task('run = "ps -ww -o args= $PPID"', "--on", "new")
    assert b"covey.worker.agent" in project.stdout("t")


def test_a_new_wrapper_surrounds_the_command_and_amends_the_result(project, monkeypatch):
    add(project, monkeypatch, WRAPPER, "from covey.slot.main import WRAPPERS; WRAPPERS['added'] = lambda start: True")
    task = project.task('run = "test $WRAPPED = yes"').only
    assert (task["verdict"], task["notes"]) == ("pass", ["wrapped"])
