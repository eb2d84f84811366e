"""The services of one steward: each is started when it is first asked for, and again if it has died."""

import contextlib
import itertools
import os
import re
import subprocess
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from covey.devices.deployment import Deployer, host_launch, text_env
from covey.devices.lifecycle import DeviceLifecycle
from covey.devices.programs import note_started, patiently, pause
from covey.files.copies import ShippedFiles
from covey.files.manifest import ManifestBuilder
from covey.model.attempt import WORKSPACE
from covey.model.command import Command, fill_late, map_words
from covey.model.device import Service
from covey.model.errors import RunError
from covey.model.task import JudgeSpec, Task
from covey.model.text import duration, escape_surrogates, signal_name, to_bytes, to_text
from covey.protocol.device import DaemonError, RequestFailed, StartService
from covey.protocol.slot import SlotConfig
from covey.system.fs import make_folder, remove_tree
from covey.system.host import command_argv
from covey.system.limits import start_failure_cause, start_thread
from covey.system.processes import end_marked, new_mark

_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]|\r+$")
_LONGEST_LINE = 8192
_LINES_KEPT = 100
_QUIET = 0.3
"""After so long, a line without its end counts, as a prompt does."""


class ServiceProcess:
    """Its output is a terminal, or it would keep its first words in a buffer. All of it is read, for ever."""

    def __init__(self, service: Service, argv: list[bytes], env: dict[bytes, bytes], cwd: bytes) -> None:
        self.service = service
        self.values = dict[str, bytes]()
        self.crash = ""
        self._awaited = [*map(re.compile, service.ready)]
        self._failed = [*map(re.compile, service.failed)]
        self._lines = deque[bytes](maxlen=_LINES_KEPT)
        self._partial = b""
        self._heard = time.monotonic()
        self._mark = new_mark()
        self._lock = threading.Lock()
        ours, theirs = os.openpty()
        try:
            tty.setraw(theirs, termios.TCSANOW)
            env = {**env, self._mark.encode(): b"1"}
            streams = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs}
            self._process = subprocess.Popen(argv, env=env, cwd=cwd, start_new_session=True, **streams)  # type: ignore[call-overload]
        except OSError as error:
            os.close(ours)
            raise RunError(
                escape_surrogates(
                    f"cannot start {os.fsdecode(error.filename or argv[0])}: {start_failure_cause(error)}"
                )
            ) from None
        finally:
            os.close(theirs)
        self.pid: int = self._process.pid
        try:
            self._reader = start_thread(self._read, ours)
        except RunError:
            os.close(ours)
            self.stop()
            raise

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self.service.timeout
        while True:
            if trouble := self.trouble():
                raise RunError(f"{trouble} before it was ready")
            with self._lock:
                if self._partial and time.monotonic() - self._heard > _QUIET:
                    self._match(self._partial, is_whole=False)
                if not self._awaited:
                    return
                if time.monotonic() > deadline:
                    raise RunError(
                        f"did not print {self._awaited[0].pattern!r} within {duration(self.service.timeout)}"
                    )
            pause(0.01)

    def wait_for_end(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def trouble(self) -> str:
        """Empty while it lives."""
        if (status := self._process.poll()) is not None:
            self._reader.join(0.2)
        with self._lock:
            self._look_for_crash(_plain(self._partial))
        if self.crash or status is None:
            return self.crash
        return f"was killed by {signal_name(-status)}" if status < 0 else f"ended with exit status {status}"

    def tail(self) -> bytes:
        with self._lock:
            return b"".join(line + b"\n" for line in (*self._lines, *filter(None, [self._partial])))

    def stop(self) -> None:
        is_alive = self._process.poll() is None
        end_marked(self._mark, self.service.grace, self._process.pid if is_alive else None)
        self._process.stdin.close()
        self._process.wait()

    def _read(self, fd: int) -> None:
        with open(fd, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while data := file.read(65536):
                with self._lock:
                    *lines, partial = (self._partial + data).split(b"\n")
                    self._partial = partial[-_LONGEST_LINE:]
                    self._heard = time.monotonic()
                    for line in lines:
                        self._lines.append(line := line[-_LONGEST_LINE:])
                        self._match(line)

    def _match(self, line: bytes, is_whole: bool = True) -> None:
        if not (self._awaited or self._failed):
            return
        self._look_for_crash(text := _plain(line))
        for pattern in list(self._awaited):
            # A value at the end of an unfinished line may be only half there.
            if (match := pattern.search(text)) and (is_whole or len(text) not in map(match.end, pattern.groupindex)):
                groups = match.groupdict("").items()
                self.values |= {f"{self.service.name}.{name}": to_bytes(v).replace(b"\0", b"") for name, v in groups}
                self._awaited.remove(pattern)

    def _look_for_crash(self, text: str) -> None:
        if text and not self.crash and any(pattern.search(text) for pattern in self._failed):
            self.crash = escape_surrogates(f"printed {text.strip()[:200]!r}")


def _plain(line: bytes) -> str:
    return to_text(_COLOUR.sub(b"", line))


_MAX_FAILURES = 2


class _Entry(Struct):
    lock: threading.Lock
    stack: contextlib.ExitStack
    console: ServiceProcess | None = None
    made_from: object = None
    failures: int = 0
    refused: RequestFailed | None = None


class ServiceManager:
    def __init__(
        self, settings: SlotConfig, mark: str, tenure: DeviceLifecycle | None, manifests: ManifestBuilder
    ) -> None:
        self._settings = settings
        self._mark = mark
        self._tenure = tenure
        self._manifests = manifests
        self._entries: dict[str, _Entry] = {}
        self._areas = itertools.count()

    def serve(self, request: StartService) -> ServiceProcess:
        """Raises Refusal. One that fails to start twice in a row is not tried again, or each task would wait for it."""
        service = request.service
        entry = self._entries.setdefault(service.name, _Entry(threading.Lock(), contextlib.ExitStack()))
        made_from = service, [request.values.get(name) for name in service.command.late]
        with _turn(entry.lock):
            if entry.console and (entry.console.trouble() or entry.made_from != made_from):
                self._stop(entry)
            if entry.refused and entry.failures >= _MAX_FAILURES:
                raise DaemonError(entry.refused)
            if entry.console:
                return entry.console
            console = None
            try:
                console = self._start(request, entry.stack)
                console.wait_until_ready()
                entry.console = console
                entry.made_from = made_from
                entry.failures = 0
                return console
            except RunError as error:
                reason = f"the service {service.name} {error}" if console else f"the service {service.name}: {error}"
                entry.refused = RequestFailed(reason, console=console.tail() if console else b"", is_interference=True)
                entry.failures += 1
                raise DaemonError(entry.refused) from None
            finally:
                if not entry.console:
                    self._stop(entry)

    def stop(self, names: list[str] | None = None) -> None:
        """The last one first, since it may use those before it."""
        for name in reversed(list(self._entries) if names is None else names):
            if entry := self._entries.pop(name, None):
                with entry.lock:
                    self._stop(entry)

    def _stop(self, entry: _Entry) -> None:
        entry.console = None
        with patiently(), contextlib.suppress(RunError):  # the lease's end tries the device again
            entry.stack.close()

    def _start(self, request: StartService, stack: contextlib.ExitStack) -> ServiceProcess:
        settings = self._settings
        service = request.service
        folders = {}
        try:
            if "scratch" in service.command.late:
                folders["scratch"] = make_folder(settings.scratch_prefix, "service")
                stack.callback(remove_tree, folders["scratch"])
            if "shared" in service.command.late:
                os.makedirs(folders.setdefault("shared", settings.shared), exist_ok=True)
            if request.files is not None:
                folders[WORKSPACE] = stack.enter_context(contextlib.closing(ShippedFiles(settings))).folder(
                    request.files
                )
            values = request.values | folders
            command = map_words(service.command, lambda text: fill_late(text, values))
            service = replace(service, command=command, bundle=fill_late(service.bundle, values))
        except KeyError as error:
            raise RunError(f"it names {{{error.args[0]}}}, which the device does not have") from None
        except OSError as error:
            raise RunError(f"cannot make its folders: {error.strerror}") from None
        if self._tenure and service.on_device:
            command = self._on_device(service, self._tenure, request.root, folders, stack)
        environment = {**settings.environment, **command.env, self._mark.encode(): b"1"}
        console = ServiceProcess(service, command_argv(command, environment), environment, command.cwd)
        stack.callback(console.stop)
        note_started(self._mark, console.pid)
        return console

    def _on_device(
        self,
        service: Service,
        tenure: DeviceLifecycle,
        root: bytes,
        folders: dict[str, bytes],
        stack: contextlib.ExitStack,
    ) -> Command:
        command = service.command
        driver = tenure.driver
        if not service.bundle:
            deployer = Deployer(tenure, f"s{next(self._areas)}x", self._manifests)
            stack.callback(deployer.collect, was_whole=False, wants_files=False)
            task = Task(
                service.name, replace(command, merged=True), JudgeSpec(), grace=service.grace, inputs=service.inputs
            )
            launch = deployer.deploy(task, root, folders)
            return Command(b"/" if launch.prefix else command.cwd, launch.argv, env=launch.env)
        if not os.path.exists(bundle := to_text(service.bundle)):
            raise RunError(f"there is no bundle {bundle}")
        id = service.bundle_id or driver.app_id(bundle)
        tenure.traces.apps.append(id)
        tenure.note()
        stack.callback(_uninstall, tenure, id)
        driver.install(bundle)
        launch = host_launch(*driver.launch_app(id, [*map(to_text, command.argv)], text_env(command.env)))
        return Command(command.cwd, launch.argv, env=launch.env)


def _uninstall(tenure: DeviceLifecycle, id: str) -> None:
    tenure.driver.uninstall(id)
    tenure.traces.apps.remove(id)


@contextlib.contextmanager
def _turn(lock: threading.Lock) -> Iterator[None]:
    while not lock.acquire(timeout=0.05):
        pause(0)
    try:
        yield
    finally:
        lock.release()
