"""The transport that speaks to each host's agent over the standard streams of one ssh."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

from covey.backends import transport as t
from covey.backends.backend import ClusterLost
from covey.backends.ssh import packages
from covey.model.errors import RunError
from covey.model.text import join_truncated
from covey.system.limits import start_failure_cause, start_thread

_OPTIONS = {
    "BatchMode": "yes",  # nobody could answer several hosts' questions at once
    "ConnectTimeout": "10",
    "ServerAliveInterval": "10",  # so that the ssh of a killed coordinator ends although its link is dead
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
    "ControlMaster": "no",  # it uses a shared connection, but others must not come to depend on its own
}
_PYTHONS = (
    '"$COVEY_PYTHON" python3 python3.14 python3.13 python3.12 python3.11 python "$HOME"/.local/bin/python3.?? '
    '"$HOME"/.pyenv/shims/python3 "$HOME"/*conda*/bin/python3 "$HOME"/miniforge3/bin/python3 /opt/homebrew/bin/python3'
)
_NO_PYTHON = 97
_LINK_FAILED = 255
_MAX_KEPT_OUTPUT = 4096
_KEEPALIVE_INTERVAL = 1.0
_EXIT_TIMEOUT = 2.0
_LOGIN_TIMEOUT = 17.0  # which is more than ConnectTimeout, and less than a worker may be silent
_READY = "covey is ready"
_LASTING_PROBLEMS = {
    r"Host key verification failed": "its host key is unknown or has changed; check it with: ssh {host}",
    r"Permission denied \(|Too many authentication": (
        "it takes none of your keys, and covey cannot type a password; run ssh-add, or: ssh-copy-id {host}"
    ),
}
"""What ssh says where trying again would not help, and might lock the account."""


class SshTransport(t.StreamTransport):
    """A Transport that starts an ssh for each connection. It gives up if no host has ever been of use."""

    def __init__(self, command: list[str], hosts: list[str]) -> None:
        super().__init__(hosts)
        self._command = [*command, "-T", *(f"-o{name}={value}" for name, value in _OPTIONS.items()), "--"]
        self._hosts = hosts
        self._sessions: dict[int, _Session] = {}
        self._problems: dict[str, str] = {}
        self._has_worked = False
        self._threads: list[threading.Thread] = []

    def connect(self, connection: int, address: str) -> None:
        try:
            session = self._sessions[connection] = _Session(self._command, address)
        except OSError as error:
            self._on_closed(address, t.ConnectionClosed(connection, f"cannot start ssh: {start_failure_cause(error)}"))
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(start_thread(self._serve, connection, session))

    def send(self, connection: int, data: bytes) -> None:
        if connection in self.streams:
            super().send(connection, data)
        elif session := self._sessions.get(connection):  # before the agent has started, only CloseRun is sent
            session.abandon()

    def disconnect(self, connection: int) -> None:
        super().disconnect(connection)
        if session := self._sessions.pop(connection, None):
            session.abandon()

    def receive(self, seconds: float) -> list[t.TransportEvent]:
        if not self._has_worked and len(self._problems) == len(self._hosts):
            problems = [f"{host}: {self._problems[host]}" for host in self._hosts]
            raise ClusterLost(f"no host can be used. {join_truncated(problems, 5)}", "no host could be used")
        return super().receive(seconds)

    def close(self) -> None:
        for connection in list(self._sessions):
            self.disconnect(connection)
        for thread in self._threads:
            thread.join(_EXIT_TIMEOUT)

    def _serve(self, connection: int, session: "_Session") -> None:
        problem = ""
        with contextlib.suppress(OSError):
            try:
                session.bootstrap(lambda: self.events.put(t.DataReceived(connection, b"")))
            except RunError as error:
                problem = str(error)
            while not problem and (data := session.read()):
                if connection not in self.streams and not session.is_abandoned:
                    self._has_worked = True
                    self.add(connection, session.stream)
                self.events.put(t.DataReceived(connection, data))
        closed = session.finish(connection, agent_has_started=connection in self.streams)
        if problem:
            closed = t.ConnectionClosed(connection, problem)
        if session.is_abandoned:
            self.events.put(t.ConnectionClosed(connection, ""))
        else:
            self._on_closed(session.host, closed)

    def _on_closed(self, host: str, closed: t.ConnectionClosed) -> None:
        self._problems[host] = closed.reason
        if self._has_worked or len(self._problems) < len(self._hosts):  # otherwise `receive` reports all hosts at once
            self.events.put(closed)


class _Session:
    """One ssh process. It has a session of its own, so that Ctrl-C leaves it to carry the order to stop."""

    def __init__(self, command: list[str], host: str) -> None:
        self.host = host
        self.is_abandoned = False
        self._marker = "covey-" + os.urandom(8).hex()
        self._login_output = b""
        self._errors = b""
        self.stream, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*command, host, _remote_command()],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},  # for a jump host, which gets no options
                start_new_session=True,
            )
        assert self.process.stderr
        self._stderr = self.process.stderr
        self._poller = select.poll()
        for source in (self.stream, self._stderr):
            self._poller.register(source, select.POLLIN)
        self._unread = b""

    def bootstrap(self, keep_alive: Callable[[], None]) -> None:
        """Has the host start an agent, and sends what it lacks for that. Raises OSError and RunError."""
        call = f"main({self.host!r}, {self._marker!r}, {packages.package_names()!r})"
        source = Path(__file__).with_name("bootstrap.py").read_bytes() + call.encode()
        self._line_after(_READY)  # until then a shell's start-up file might take the input
        self.stream.sendall(b"%08d%s" % (len(source), source))
        words = self._line_after(self._marker).split()
        if missing := words[4:]:
            is_sent = threading.Event()
            start_thread(_repeat, keep_alive, is_sent)
            try:
                for package in missing:
                    data = packages.packed(package, words[:4])
                    self.stream.sendall(len(data).to_bytes(8) + data)
            except RunError:
                self.stream.shutdown(socket.SHUT_WR)
                raise
            finally:
                is_sent.set()

    def _line_after(self, marker: str) -> str:
        """Reads up to a marker, and returns the rest of its line. Raises OSError and RunError."""
        while not (found := re.search(rb"%s(.*)\n" % marker.encode(), self._login_output)):
            data = self.read(_LOGIN_TIMEOUT)
            if not data:
                raise ConnectionError
            self._login_output = self._login_output[-_MAX_KEPT_OUTPUT:] + data
        self._unread = self._login_output[found.end() :]
        self._login_output = b""
        return found[1].decode(errors="replace")

    def read(self, seconds: float | None = None) -> bytes:
        """Waits for output, and returns nothing at its end. Raises RunError if none comes in time."""
        data, self._unread = self._unread, b""
        while not data:
            ready = [fd for fd, _ in self._poller.poll(seconds and seconds * 1000)]
            if not ready:
                cause = "a start-up file there may wait for input, or start another shell"
                raise RunError(f"its login runs no command; {cause}. Try: ssh {self.host} true")
            if self._stderr.fileno() in ready and not self._read_errors():
                self._poller.unregister(self._stderr)
            if self.stream.fileno() in ready:
                return self.stream.recv(1 << 20)
        return data

    def abandon(self) -> None:
        """Ends ssh, with what it has started to reach the host, and wakes the thread that reads from it."""
        self.is_abandoned = True
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGTERM)
        with contextlib.suppress(OSError):
            self.stream.shutdown(socket.SHUT_RDWR)

    def finish(self, connection: int, agent_has_started: bool) -> t.ConnectionClosed:
        """Waits for ssh to end, and says why it has."""
        try:
            status = self.process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        os.set_blocking(self._stderr.fileno(), False)  # a shared connection's master keeps it open
        with self._stderr, contextlib.suppress(BlockingIOError):
            while self._read_errors():
                pass
        errors = self._errors.decode(errors="replace").strip()
        said = (errors or self._login_output.decode(errors="replace")).strip().rpartition("\n")[2].strip()[:300]
        if status == _NO_PYTHON:
            fix = "install one there, or name it in COVEY_PYTHON there"
            return t.ConnectionClosed(connection, f"it has no Python 3.11 or later; {fix}")
        if status != _LINK_FAILED and status >= 0:
            reason = (
                t.AGENT_ENDED if agent_has_started else f"covey did not start there: {said or f'exit status {status}'}"
            )
            return t.ConnectionClosed(connection, reason)
        if agent_has_started:
            return t.ConnectionClosed(connection, "its connection broke", is_link_down=True)
        for pattern, advice in _LASTING_PROBLEMS.items():
            if re.search(pattern, errors):
                return t.ConnectionClosed(connection, advice.format(host=self.host))
        reason = f"{said or 'ssh ended'}; see that it is up, and that this works: ssh {self.host}"
        return t.ConnectionClosed(connection, reason, is_link_down=True)

    def _read_errors(self) -> bool:
        data = os.read(self._stderr.fileno(), _MAX_KEPT_OUTPUT)
        self._errors = self._errors[-_MAX_KEPT_OUTPUT:] + data
        if data and os.environ.get("COVEY_DEBUG"):
            os.write(2, data)
        return bool(data)


def _remote_command() -> str:
    """Returns the command that finds a Python to run the source on standard input.

    sh, csh and fish all take it alike, since within its quotes it has no newline, backslash or exclamation mark.
    """
    read = "sys.stdin.buffer.read"
    code = f"import sys; sys.version_info < (3, 11) and sys.exit({_NO_PYTHON}); "
    code += f'print("{_READY}", flush=True); exec({read}(int({read}(8))))'
    # Python 2 exits with 2 for -I, and a shim without its Python with 127.
    script = (
        f'for p in {_PYTHONS}; do command -v "$p" >/dev/null || continue; "$p" -I -S -X utf8 -c "$0"; '
        f"s=$?; case $s in 2|{_NO_PYTHON}|126|127) ;; *) exit $s;; esac; done; exit {_NO_PYTHON}"
    )
    return f"exec /bin/sh -c '{script}' '{code}'"


def _repeat(action: Callable[[], None], until: threading.Event) -> None:
    while not until.wait(_KEEPALIVE_INTERVAL):
        action()
