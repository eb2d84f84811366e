"""The services of one daemon. Each is started when it is first asked for, and again if it has died."""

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
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from covey.devices.deployment import DeviceDeployer, check_own_files, host_launch, text_env
from covey.devices.lifecycle import DeviceLifecycle
from covey.devices.programs import record_process, sleep, uninterrupted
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
from covey.system.sandbox import Mount, Sandbox, system_alone

_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]|\r+$")
_MAX_LINE_BYTES = 8192
_LINES_KEPT = 100
_MAX_FAILURES = 2
_LATE_EXIT_SECONDS = 10.0
_QUIET_SECONDS = 0.3
"""After so long without output, a line without its end counts, as a prompt does."""


class ServiceProcess:
    """A running service. A thread reads its output through a terminal, since the service would buffer a pipe."""

    def __init__(
        self, service: Service, argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, sandbox: Sandbox | None
    ) -> None:
        self.service = service
        self.values = dict[str, bytes]()
        self.crash = ""
        self.excused: tuple[str, float] | None = None  # the last task to use it and when, if its failure was excused
        self._awaited = [*map(re.compile, service.ready)]
        self._failed = [*map(re.compile, service.failed)]
        self._lines = deque[bytes](maxlen=_LINES_KEPT)
        self._partial = b""
        self._last_output = time.monotonic()
        self._mark = new_mark()
        self._lock = threading.Lock()
        ours, theirs = os.openpty()
        passed = []
        try:
            tty.setraw(theirs, termios.TCSANOW)
            env = {**env, self._mark.encode(): b"1"}
            if sandbox:
                launch = sandbox.launch(argv, env, cwd)
                passed.append(launch.options)
                argv = launch.argv
                env = launch.environment
                cwd = b"/"
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=theirs,
                stderr=theirs,
                env=env,
                cwd=cwd,
                pass_fds=passed,
                start_new_session=True,
            )
        except OSError as error:
            os.close(ours)
            program = os.fsdecode(error.filename or argv[0])
            raise RunError(escape_surrogates(f"cannot start {program}: {start_failure_cause(error)}")) from None
        finally:
            for fd in (theirs, *passed):
                os.close(fd)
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
            if problem := self.problem():
                raise RunError(f"{problem} before it was ready")
            with self._lock:
                if self._partial and time.monotonic() - self._last_output > _QUIET_SECONDS:
                    self._match(self._partial, is_whole=False)
                if not self._awaited:
                    return
                if time.monotonic() > deadline:
                    raise RunError(
                        f"did not print {self._awaited[0].pattern!r} within {duration(self.service.timeout)}"
                    )
            sleep(0.01)

    def wait_for_end(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def problem(self) -> str:
        """Says how it has crashed or ended. It is empty while it lives."""
        status = self._process.poll()
        if status is not None:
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
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def _read(self, fd: int) -> None:
        with open(fd, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while data := file.read(65536):
                with self._lock:
                    *lines, partial = (self._partial + data).split(b"\n")
                    self._partial = partial[-_MAX_LINE_BYTES:]
                    self._last_output = time.monotonic()
                    for line in lines:
                        self._lines.append(line[-_MAX_LINE_BYTES:])
                        self._match(self._lines[-1])

    def _match(self, line: bytes, is_whole: bool = True) -> None:
        if not (self._awaited or self._failed):
            return
        text = _plain(line)
        self._look_for_crash(text)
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


class _ServiceEntry(Struct):
    """The state of one service, by which it is reused, restarted or given up."""

    lock: threading.Lock
    stack: contextlib.ExitStack
    process: ServiceProcess | None = None
    made_from: object = None  # its declaration and its placeholders' values; it is restarted if they change
    failures: int = 0
    failure: RequestFailed | None = None


class ServiceManager:
    """The services of one daemon, by name."""

    def __init__(
        self, config: SlotConfig, mark: str, lifecycle: DeviceLifecycle | None, manifests: ManifestBuilder
    ) -> None:
        self._config = config
        self._mark = mark
        self._lifecycle = lifecycle
        self._manifests = manifests
        self._entries: dict[str, _ServiceEntry] = {}
        self._areas = itertools.count()

    def start(self, request: StartService) -> ServiceProcess:
        """Returns the ready service, or raises DaemonError. After two failed starts in a row, it tries no more."""
        service = request.service
        entry = self._entries.setdefault(service.name, _ServiceEntry(threading.Lock(), contextlib.ExitStack()))
        made_from = service, [request.values.get(name) for name in service.command.late]
        with _abortable_lock(entry.lock):
            if entry.process and (entry.process.problem() or entry.made_from != made_from):
                self._stop(entry)
            if entry.failure and entry.failures >= _MAX_FAILURES:
                raise DaemonError(entry.failure)
            if entry.process:
                return entry.process
            process = None
            try:
                process = self._start(request, entry.stack)
                process.wait_until_ready()
                entry.process = process
                entry.made_from = made_from
                entry.failures = 0
                return process
            except RunError as error:
                reason = f"the service {service.name} {error}" if process else f"the service {service.name}: {error}"
                entry.failure = RequestFailed(reason, console=process.tail() if process else b"", is_interference=True)
                entry.failures += 1
                raise DaemonError(entry.failure) from None
            finally:
                if not entry.process:
                    self._stop(entry)

    def warnings_on_late_exits(self) -> Iterator[str]:
        """Yields a warning for each service that has ended just after a task's failure was taken for a known one."""
        for process in [entry.process for entry in list(self._entries.values()) if entry.process]:
            if excused := process.excused:
                task, when = excused
                problem = process.problem()
                if problem or time.monotonic() - when > _LATE_EXIT_SECONDS:
                    process.excused = None
                if problem:
                    yield f"the service {process.service.name} {problem} just after {task}, and may have failed it"

    def stop(self, names: list[str] | None = None) -> None:
        """Stops these services or all, the last one first, since it may use those before it."""
        for name in reversed(list(self._entries) if names is None else names):
            if entry := self._entries.pop(name, None):
                with entry.lock:
                    self._stop(entry)

    def _stop(self, entry: _ServiceEntry) -> None:
        entry.process = None
        with uninterrupted(), contextlib.suppress(RunError):  # the lease's end tries the device again
            entry.stack.close()

    def _start(self, request: StartService, stack: contextlib.ExitStack) -> ServiceProcess:
        config = self._config
        service = request.service
        folders = {}
        try:
            if "scratch" in service.command.late:
                folders["scratch"] = make_folder(config.scratch_prefix, "service")
                stack.callback(remove_tree, folders["scratch"])
            if "shared" in service.command.late:
                os.makedirs(folders.setdefault("shared", config.shared), exist_ok=True)
            if request.files is not None:
                shipped = stack.enter_context(contextlib.closing(ShippedFiles(config)))
                folders[WORKSPACE] = shipped.folder(
                    [each for each in request.files if not each.is_stand_in], request.tree
                )
            values = request.values | folders
            command = map_words(service.command, lambda text: fill_late(text, values))
            service = replace(service, command=command, bundle=fill_late(service.bundle, values))
        except KeyError as error:
            raise RunError(f"it names {{{error.args[0]}}}, which the device does not have") from None
        except OSError as error:
            raise RunError(f"cannot make its folders: {error.strerror}") from None
        sandbox = _sandbox_with(folders.values(), request.setups, config) if config.is_confined else None
        if self._lifecycle and service.on_device:
            command = self._on_device(service, self._lifecycle, request.root, folders, stack)
            if self._lifecycle.shell or service.bundle:  # the host runs only the driver's own command
                sandbox = None
        environment = {**config.environment, **command.env, self._mark.encode(): b"1"}
        process = ServiceProcess(service, command_argv(command, environment), environment, command.cwd, sandbox)
        stack.callback(process.stop)
        record_process(self._mark, process.pid)
        return process

    def _on_device(
        self,
        service: Service,
        lifecycle: DeviceLifecycle,
        root: bytes,
        folders: dict[str, bytes],
        stack: contextlib.ExitStack,
    ) -> Command:
        """Puts a service on the device, and returns the host's command that runs it there."""
        command = service.command
        driver = lifecycle.driver
        if not service.bundle:
            deployer = DeviceDeployer(lifecycle, f"s{next(self._areas)}x", self._manifests, self._config)
            stack.callback(deployer.collect, has_ended=False, wants_files=False)
            task = Task(
                service.name, replace(command, merged=True), JudgeSpec(), grace=service.grace, inputs=service.inputs
            )
            launch = deployer.deploy(task, root, folders)
            return Command(b"/" if launch.prefix else command.cwd, launch.argv, env=launch.env)
        check_own_files([service.bundle], folders, self._config)
        bundle = to_text(service.bundle)
        if not os.path.exists(bundle):
            raise RunError(f"there is no bundle {bundle}")
        id = service.bundle_id or driver.app_id(bundle)
        lifecycle.undo_log.apps.append(id)
        lifecycle.save_undo_log()
        stack.callback(_uninstall, lifecycle, id)
        driver.install(bundle)
        launch = host_launch(*driver.launch_app(id, [*map(to_text, command.argv)], text_env(command.env)))
        return Command(command.cwd, launch.argv, env=launch.env)


def _sandbox_with(folders: Iterable[bytes], setups: Iterable[bytes], config: SlotConfig) -> Sandbox:
    sandbox = Sandbox(system_alone(config.hidden_paths()), has_network=True, is_confined=True)
    for folder in folders:
        sandbox.add_writable(folder)
    for folder in setups:
        sandbox.add(folder, Mount.READ)
    return sandbox


def _uninstall(lifecycle: DeviceLifecycle, id: str) -> None:
    lifecycle.driver.uninstall(id)
    lifecycle.undo_log.apps.remove(id)


@contextlib.contextmanager
def _abortable_lock(lock: threading.Lock) -> Iterator[None]:
    """Holds a lock, the wait for which can be aborted."""
    while not lock.acquire(timeout=0.05):
        sleep(0)
    try:
        yield
    finally:
        lock.release()
