"""The Python API."""

import ast
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import wait_until

import covey


@pytest.fixture
def events():
    return []


@pytest.fixture
def run(project, events):
    """A finished run of a suite that was built in Python, of which one task passes and one fails."""
    suite = covey.Suite().axis("n", range(1, 4)).axis("cc", [{"name": "gcc", "flags": ["-O2", Path("a b")]}])
    suite.defaults(timeout="1m").task("t", run="printf '<%s>' {cc.flags}; test {n} != 2")
    return covey.run(suite, jobs=1, select={"n": [1, 2]}, on_event=events.append)


def test_a_built_suite_runs_its_selection(run):
    assert (run.number, run.state, run.ok, run.counts) == (1, "finished", False, {"pass": 1, "fail": 1})


def test_a_listener_is_told_of_the_start_of_the_run_and_of_an_attempt(run, events):
    assert events[:2] == [covey.RunStarted(1, 2, 1), covey.AttemptStarted("t[cc=gcc,n=1]", 1, 0)]


def test_the_listener_the_run_and_the_store_give_the_same_results(run, events):
    live = [event.result for event in events if isinstance(event, covey.TaskEnded)]
    for results in (live, run.results(), covey.open_run().results()):
        assert [(r.axes["n"], r.verdict.red, r.exit_status, r.stdout) for r in results] == [
            ("1", False, 0, b"<-O2><a b>"),
            ("2", True, 1, b"<-O2><a b>"),
        ]


def test_an_unknown_id_is_a_key_error(run):
    with pytest.raises(KeyError):
        run.result("t")


@pytest.fixture
def loaded(project):
    project.suite("axes.n = [1, 2]\ntasks.t.run = 'true'")
    return covey.load()


def test_a_loaded_suite_can_be_added_to(loaded):
    assert list(covey.list_tasks(loaded.task("u", run=["echo", "{n}"]), match="u*")) == ["u[n=1]", "u[n=2]"]


def test_a_loaded_task_cannot_be_defined_again(loaded):
    with pytest.raises(covey.InputError, match="defined twice"):
        loaded.task("t", run="false")


def test_a_misspelled_field_gets_a_suggestion(loaded):
    with pytest.raises(covey.InputError, match="did you mean 'timeout'"):
        covey.run(loaded.task("v", run="true", timout=1))


def test_a_listener_that_raises_stops_the_run_cleanly(project):
    def listen(event):
        if isinstance(event, covey.TaskEnded):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        covey.run(covey.Suite().axis("n", [0, 99]).task("t", run="sleep {n}"), jobs=2, on_event=listen)
    assert covey.open_run().counts == {"pass": 1, "cancelled": 1}


def test_a_run_in_a_thread_is_paused_and_stopped_from_another(project):
    control = covey.Control()
    with ThreadPoolExecutor() as threads:
        future = threads.submit(covey.run, covey.Suite().task("t", run=["sleep", 99]), control=control)
        (sleep,) = project.wait_for("sleep")
        control.pause()
        wait_until(lambda: sleep.status() == "stopped")
        control.stop("enough")
    assert (future.result().stop_reason, future.result().counts) == ("enough", {"cancelled": 1})


def test_ctrl_c_comes_out_as_keyboard_interrupt_after_the_cleanup(project):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        covey.run(covey.Suite().task("t", run=f"kill -INT {os.getpid()}; sleep 99"))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert covey.open_run().state == "stopped"
    assert not project.processes()


def test_the_callers_own_children_are_left_alone(project):
    with subprocess.Popen(["sh", "-c", "read x; exit 7"], stdin=subprocess.PIPE) as child:
        assert covey.run(covey.Suite().task("t", run="sleep 99 &")).ok
    assert child.returncode == 7


@pytest.mark.parametrize("argument", [{"shard": "1/2"}, {"select": ["n=1"]}, {"state": 3}, {"match": "\ud800"}])
def test_a_wrong_argument_is_an_input_error(project, argument):
    with pytest.raises(covey.InputError):
        covey.run(covey.Suite().task("t", run="true"), **argument)


def test_type_checkers_and_programs_see_the_same_names():
    imports = [node for node in ast.walk(ast.parse(Path(covey.__file__).read_text())) if isinstance(node, ast.alias)]
    assert sorted(node.asname for node in imports if node.asname not in (None, "__version__")) == covey.__all__
    assert all(getattr(covey, name) for name in covey.__all__)


@pytest.mark.slow
def test_a_type_checker_sees_the_api(project):
    project.write("user.py", "import covey\nok: str = covey.run(covey.Suite().task('t', timout=1)).ok\n")
    libraries = "dask distributed httpx zmq starlette uvicorn mpi4py numpy cryptography anyio rich jinja2 click"
    project.write("mypy.ini", f"[mypy]\n[mypy-{'.*,'.join(libraries.split())}.*]\nfollow_imports = skip\n")
    report = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "user.py"], capture_output=True, text=True
    ).stdout
    assert 'Unexpected keyword argument "timout"' in report
    assert 'expression has type "bool"' in report
