"""The services of one steward: each is started when it is first asked for, and again if it has died."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from covey.cache.manifest import Manifests
from covey.devices.console import Console
from covey.devices.deployment import Deployer, host_launch, text_env
from covey.devices.processes import note_started, patiently, pause
from covey.devices.tenure import Tenure
from covey.model.attempt import WORKSPACE
from covey.model.command import Command, filled, with_words
from covey.model.device import Service
from covey.model.errors import RunError
from covey.model.ids import to_text
from covey.model.task import Check, Task
from covey.runner.folders import make_folder, remove_tree
from covey.runner.messages import Settings
from covey.runner.mirror import Mirror
from covey.runner.spawn import command_argv
from covey.runner.steward_line import Refusal, Refused, Serve

_MOST_FAILURES = 2


class _Entry(Struct):
    lock: threading.Lock
    stack: contextlib.ExitStack
    console: Console | None = None
    made_from: object = None
    failures: int = 0
    refused: Refused | None = None


class Services:
    def __init__(self, settings: Settings, mark: str, tenure: Tenure | None, manifests: Manifests) -> None:
        self._settings, self._mark, self._tenure, self._manifests = settings, mark, tenure, manifests
        self._entries: dict[str, _Entry] = {}
        self._areas = itertools.count()

    def serve(self, request: Serve) -> Console:
        """Raises Refusal. One that fails to start twice in a row is not tried again, or each task would wait for it."""
        service = request.service
        entry = self._entries.setdefault(service.name, _Entry(threading.Lock(), contextlib.ExitStack()))
        made_from = service, [request.values.get(name) for name in service.command.late]
        with _turn(entry.lock):
            if entry.console and (entry.console.trouble() or entry.made_from != made_from):
                self._stop(entry)
            if entry.refused and entry.failures >= _MOST_FAILURES:
                raise Refusal(entry.refused)
            if entry.console:
                return entry.console
            console = None
            try:
                console = self._start(request, entry.stack)
                console.wait_until_ready()
                entry.console, entry.made_from, entry.failures = console, made_from, 0
                return console
            except RunError as error:
                reason = f"the service {service.name} {error}" if console else f"the service {service.name}: {error}"
                entry.refused = Refused(reason, console=console.tail() if console else b"", is_interference=True)
                entry.failures += 1
                raise Refusal(entry.refused) from None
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

    def _start(self, request: Serve, stack: contextlib.ExitStack) -> Console:
        settings, service, folders = self._settings, request.service, {}
        try:
            if "scratch" in service.command.late:
                folders["scratch"] = make_folder(settings.scratch_prefix, "service")
                stack.callback(remove_tree, folders["scratch"])
            if "shared" in service.command.late:
                os.makedirs(folders.setdefault("shared", settings.shared), exist_ok=True)
            if request.files is not None:
                folders[WORKSPACE] = stack.enter_context(contextlib.closing(Mirror(settings))).folder(request.files)
            values = request.values | folders
            command = with_words(service.command, lambda text: filled(text, values))
            service = replace(service, command=command, bundle=filled(service.bundle, values))
        except KeyError as error:
            raise RunError(f"it names {{{error.args[0]}}}, which the device does not have") from None
        except OSError as error:
            raise RunError(f"cannot make its folders: {error.strerror}") from None
        if self._tenure and service.on_device:
            command = self._on_device(service, self._tenure, request.root, folders, stack)
        environment = {**settings.environment, **command.env, self._mark.encode(): b"1"}
        console = Console(service, command_argv(command, environment), environment, command.cwd)
        stack.callback(console.stop)
        note_started(self._mark, console.pid)
        return console

    def _on_device(
        self, service: Service, tenure: Tenure, root: bytes, folders: dict[str, bytes], stack: contextlib.ExitStack
    ) -> Command:
        command, driver = service.command, tenure.driver
        if not service.bundle:
            deployer = Deployer(tenure, f"s{next(self._areas)}x", self._manifests)
            stack.callback(deployer.collect, was_whole=False, wants_files=False)
            task = Task(
                service.name, replace(command, merged=True), Check(), grace=service.grace, inputs=service.inputs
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


def _uninstall(tenure: Tenure, id: str) -> None:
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
