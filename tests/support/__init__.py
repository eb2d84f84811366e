"""Runs the real command line in a folder of its own."""

import contextlib
import fcntl
import functools
import importlib.util
import json
import os
import pty
import select
import shutil
import struct
import subprocess
import sys
import termios
import textwrap
import time
import tomllib
import uuid
from pathlib import Path

import jsonschema_rs
import psutil
import pytest

from covey.suite.schema import suite_schema
from covey.system import sandbox
from covey.system.seccomp import why_unavailable

REPOSITORY = Path(__file__).resolve().parents[2]
COVEY = [sys.executable, "-m", "covey"]
TIMEOUT = 60
ON_A_SERVER = {"runs", "status", "show", "report", "diff", "accept", "fetch", "pause", "unpause", "stop", "rm"}
ON_A_SERVER |= {"check", "devices", "lease", "watch", "edit", "share", "unshare", "reserve", "unreserve"}
ON_A_SERVER |= {"history", "flaky", "bisect", "merge", "compare", "tail"}


def missing(what):
    """Skips the test, or fails it in CI."""
    if os.environ.get("COVEY_TEST_NO_SKIP"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(f"the program {program}")


def require_modules(*modules):
    for module in modules:
        if not importlib.util.find_spec(module):
            missing(f"the package {module}")


def mpiexec(ranks):
    """Returns the words that launch so many ranks, with the mpich package's mpiexec or else the system's."""
    require_modules("mpi4py")
    program = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return [program or missing("the program mpiexec"), "-n", str(ranks)]


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def read_until(process, text):
    """Reads a process's standard output up to the first line that has the text, and returns that line."""
    while text not in (line := process.stdout.readline()):
        assert process.poll() is None
    return line


def cmdline(process):
    """Returns a process's arguments, or none once it has ended."""
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


@functools.cache
def _validator():
    return jsonschema_rs.validator_for(json.loads(json.dumps(suite_schema())))


def schema_errors(text):
    document = json.loads(json.dumps(tomllib.loads(text), default=str), parse_constant=str)
    return [error.instance_path for error in _validator().iter_errors(document)]


class Outcome:
    """A finished covey command: its status, its output and, for a run, the entries of its JSON report by id."""

    def __init__(self, status, stdout, stderr):
        self.status = status
        self.bytes = stdout
        self.out = stdout.decode(errors="surrogateescape")
        self.err = stderr.decode(errors="surrogateescape")
        self.entries = {}
        assert "Traceback" not in self.err or "covey/" not in self.err, self.err

    def __repr__(self):
        return f"exit status {self.status}\n{self.out}\n{self.err}"

    @property
    def verdicts(self):
        return {id: entry["verdict"] for id, entry in self.entries.items()}

    @property
    def tasks(self):
        return [entry for entry in self.entries.values() if entry["kind"] == "task"]

    @property
    def only(self):
        (task,) = self.tasks
        return task

    @property
    def cases(self):
        return {entry["name"]: entry["verdict"] for entry in self.entries.values() if entry["kind"] == "case"}


def read_entries(path):
    entries = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    assert len({entry["id"] for entry in entries}) == len(entries)
    return {entry["id"]: entry for entry in entries}


class Project:
    """A folder in which a test writes files and runs covey. Its processes have `mark` in their environment."""

    def __init__(self, folder, mark):
        self.folder = folder
        self.mark = mark
        self.launcher = []
        self.run_options = []
        self.server_url = None
        self.report = folder.parent / "report.jsonl"
        self.suite_text = ""

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, content="", executable=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if executable:
            path.chmod(0o755)
        return path

    def suite(self, text):
        self.suite_text = text
        self.write("covey.toml", textwrap.dedent(text).lstrip("\n"))
        return self

    def start(self, *arguments, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        launcher = options.pop("launcher", [])
        if self.server_url and arguments[0] in ON_A_SERVER:
            arguments = (arguments[0], "--on", self.server_url, *arguments[1:])
        return subprocess.Popen([*launcher, *COVEY, *arguments], **streams | options)

    def start_run(self, *arguments, **options):
        self.report.unlink(missing_ok=True)
        return self.start(
            "run", "--json", self.report, *self.run_options, *arguments, launcher=self.launcher, **options
        )

    def finish(self, process, input=None):
        stdout, stderr = process.communicate(input, timeout=TIMEOUT * 3)
        outcome = Outcome(process.returncode, stdout or b"", stderr or b"")
        if self.report in process.args and self.report.exists():
            outcome.entries = read_entries(self.report)
        return outcome

    def covey(self, *arguments, input=None, **options):
        return self.finish(self.start(*arguments, stdin=subprocess.PIPE, **options), input)

    def run(self, *arguments, input=None, **options):
        outcome = self.finish(self.start_run(*arguments, stdin=subprocess.PIPE, **options), input)
        if outcome.status in (0, 1):
            is_red = any(
                task["verdict"] not in ("pass", "flaky", "xfail", "skip", "quarantined") for task in outcome.tasks
            )
            assert outcome.tasks, outcome
            assert outcome.status == is_red, outcome
            assert not schema_errors(self.suite_text)  # it must take every suite that covey does
        return outcome

    def log(self):
        """The words that tasks have appended to the file `log` since the last look."""
        words = (self / "log").read_text().split() if (self / "log").exists() else []
        (self / "log").unlink(missing_ok=True)
        return words

    def task(self, fields, *arguments):
        """Runs a suite of one task, called t."""
        outcome = self.suite("[tasks.t]\n" + textwrap.dedent(fields)).run(*arguments)
        assert outcome.status in (0, 1), outcome
        return outcome

    def ids(self, *arguments, **options):
        outcome = self.covey("list", *arguments, **options)
        assert outcome.status == 0, outcome
        return outcome.out.splitlines()

    def stdout(self, id, *arguments):
        outcome = self.covey("show", "--stdout", id, *arguments)
        assert outcome.status == 0, outcome
        return outcome.bytes

    def refusal(self, *arguments):
        """The message of a command that must be refused before anything runs."""
        had_store = (self / ".covey").exists()
        outcome = self.covey(*arguments)
        assert (outcome.status, outcome.out) == (2, ""), outcome
        assert (self / ".covey").exists() == had_store
        return outcome.err.removeprefix("covey: ").rstrip("\n")

    def processes(self, name=None):
        """The living processes that come from this test."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                ours = process.pid != os.getpid() and process.environ().get("TEST_MARK") == self.mark
                if ours and process.status() != psutil.STATUS_ZOMBIE and name in (None, process.name()):
                    found.append(process)
        return found

    def wait_for(self, name, count=1):
        """Waits for at least so many processes of this name, and returns them."""

        def enough():
            found = self.processes(name)
            return len(found) >= count and found

        return wait_until(enough)

    def kill_leftovers(self):
        commands = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                commands.append(process.cmdline())
                process.kill()
        return commands


@contextlib.contextmanager
def isolated_project(parent, monkeypatch):
    """Yields an empty folder to run covey in, and fails if a process or a scratch folder is left afterwards."""
    folder = parent.resolve() / "project"
    scratch = parent.resolve() / "tmp"
    folder.mkdir()
    scratch.mkdir()
    monkeypatch.chdir(folder)
    for name in ("STATE", "LABELS", "DEVICES", "WORKER_DIR", "TOKEN"):
        monkeypatch.delenv(f"COVEY_{name}", raising=False)
    for name in ("FORCE_COLOR", "NO_COLOR", "CI", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("COVEY_LOCK_DIR", str(parent / "devices"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(parent / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(parent / "config"))
    monkeypatch.setenv("TEST_MARK", uuid.uuid4().hex)
    project = Project(folder, os.environ["TEST_MARK"])
    yield project
    leftovers = [*project.kill_leftovers(), *scratch.glob("covey-*")]
    assert not leftovers, leftovers


class Terminal:
    """A program on a pseudo-terminal that is its own."""

    def __init__(self, argv, columns=100):
        self.fd, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
        self.seen = b""
        self.first_modes = self.modes()
        self.process = subprocess.Popen(
            argv, preexec_fn=lambda: os.login_tty(self.device), close_fds=False, env={**os.environ, "TERM": "xterm"}
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self.fd)
        os.close(self.device)
        self.process.wait()

    def modes(self):
        return termios.tcgetattr(self.device)

    def type(self, keys):
        os.write(self.fd, keys)

    def read(self):
        while select.select([self.fd], [], [], 0)[0]:
            self.seen += os.read(self.fd, 65536)
        return self.seen

    def wait_for(self, text):
        wait_until(lambda: text in self.read())

    def wait(self):
        def has_ended():
            self.read()  # or it could block on a full terminal
            return self.process.poll() is not None

        wait_until(has_ended)
        self.read()
        return self.process.returncode


def require_observation():
    if why := why_unavailable():
        missing(f"a system on which covey can observe: {why}")


def require_isolation():
    if why := sandbox.why_unavailable():
        missing(f"a system on which covey can isolate: {why}")


def cache_line(project, id):
    """Returns what `covey show` says of the cache."""
    return next(line for line in project.covey("show", id).out.splitlines() if line.startswith("cache: "))
