"""Turns a command for a device into one for the host, with its files in place."""

import os
import re
import shlex
import stat
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from covey.devices.lifecycle import DeviceLifecycle
from covey.devices.shell import SHARED, DeviceShell
from covey.files.inputs import is_within
from covey.files.manifest import CannotShip, ManifestBuilder, add_folders, relocation
from covey.model.attempt import WORKSPACE, FileEntry
from covey.model.command import Quoting, Script, flat_text, map_words
from covey.model.errors import RunError
from covey.model.task import GATHER, NEEDS_PREFIX, SETUP, WORK, Task
from covey.model.text import to_bytes, to_text
from covey.protocol.device import DeviceLaunch
from covey.protocol.slot import SlotConfig
from covey.system import processes
from covey.system.host import command_argv

_SHELL_SYNTAX = re.compile(rb"[;&|<>()`$*?#\n]|^\s*\w+=")
_REST_OF_PATH = rb"""([\w./+@-]*)(["']?(?:$|[\s;&|)<>]))?"""  # and the end of its word, if that follows
_SUBSTITUTION = re.compile(r"\x01(\d+)\x01")


def host_launch(argv: list[str], env: dict[str, str]) -> DeviceLaunch:
    return DeviceLaunch([*map(to_bytes, argv)], {to_bytes(name): to_bytes(value) for name, value in env.items()})


def text_env(env: Mapping[bytes, bytes]) -> dict[str, str]:
    return {to_text(name): to_text(value) for name, value in env.items()}


def check_own_files(paths: list[bytes], folders: dict[str, bytes], config: SlotConfig) -> None:
    """Raises RunError if a confined command would have a file go to or from its device that is not its own."""
    if not config.is_confined:
        return
    names = (WORKSPACE, "scratch", "out", NEEDS_PREFIX, f"{GATHER}.")
    own = [os.path.realpath(path) for name, path in folders.items() if name.startswith(names)]
    # A service can give any value to a name that looks like one of those.
    own = [path for path in own if path.startswith((config.scratch_prefix, config.work + b"/"))]
    for path in paths:
        if not any(is_within(path, folder) and is_within(os.path.realpath(path), folder) for folder in own):
            raise RunError("it names a file for its device that is outside its sandbox")


class DeviceDeployer:
    """Deploys commands to one area of a device, one at a time, and brings their files back."""

    def __init__(self, lifecycle: DeviceLifecycle, area: str, manifests: ManifestBuilder, config: SlotConfig) -> None:
        self._config = config
        self._lifecycle = lifecycle
        self._area = area
        self._manifests = manifests
        self._mark = f"{lifecycle.mark}_{area}"
        self._grace = 0.0
        self._results = list[bytes]()
        self._metrics = b""
        self.is_busy = False

    def deploy(self, task: Task, root: bytes, folders: dict[str, bytes]) -> DeviceLaunch:
        """Returns what to start on the host. `folders` has the host's path for each late placeholder."""
        self._grace = task.grace
        self._metrics = folders.get("metrics", b"")
        self.is_busy = True
        if self._lifecycle.shell:
            return self._deploy_with_files(self._lifecycle.shell, task, root, folders)
        driver = self._lifecycle.driver
        command = task.command
        argv = command.argv
        if command.script:
            argv = command_argv(command, command.env) if driver.has_shell else _plain_words(command.script, driver.name)
        if not driver.has_shell and b"/" in argv[0] and not os.path.exists(os.path.join(command.cwd, argv[0])):
            raise RunError(f"cannot start {to_text(argv[0])}: No such file or directory")
        env = {**text_env(command.env), self._mark: "1", self._lifecycle.mark: "1"}
        if self._metrics:
            env["COVEY_METRICS"] = to_text(self._metrics)
        launch = host_launch(*driver.launch([*map(to_text, argv)], env))
        launch.launcher = os.path.basename(launch.argv[0]) if launch.argv != argv else b""
        return replace(launch, done=b"(?m)" + to_bytes(driver.done), lingers=True) if driver.done else launch

    def collect(self, has_ended: bool, has_metrics: bool = False, wants_files: bool = True) -> None:
        """Ends what is left of the last command, and brings its files back."""
        shell = self._lifecycle.shell
        if shell and not has_ended:
            # If this fails, the area stays busy, so that no task starts beside what is left.
            shell.wait_until_gone(self._area, self._grace)
        self.is_busy = False
        if not shell:
            processes.end_marked(self._mark, 0 if has_ended else self._grace)  # it may be no child of the slot's
        elif wants_files and (self._results or has_metrics):
            shell.fetch(self._area, [*self._results, self._metrics] if has_metrics else self._results)

    def _deploy_with_files(
        self, shell: DeviceShell, task: Task, root: bytes, folders: dict[str, bytes]
    ) -> DeviceLaunch:
        if WORK in task.command.work:
            raise RunError('what it writes to {work} would stay on its device; use {out}, or where = "host"')
        results = task.judging.results.file if task.judging.results else None
        results = results and os.path.normpath(results)
        setups = [name for name in task.command.late if name.startswith(f"{SETUP}.")]
        whole = [WORKSPACE, *(f"{GATHER}.{name}" for name in task.command.gathers)]
        inputs = [path for name, path in folders.items() if name in whole or name.startswith(NEEDS_PREFIX)]
        lasting = [path for name, path in folders.items() if name in task.command.work or name in setups]
        words = b" ".join([flat_text(task.command), task.command.cwd, *task.command.env.values()])
        inputs += [path for folder in lasting for path in _named_below(folder, words)]
        empty = [folders[name] for name in ("scratch", "out") if name in folders]
        is_own = results and any((results + b"/").startswith(path + b"/") for path in empty)
        if results and task.judging.results and not is_own and (task.judging.results.glob or os.path.isdir(results)):
            raise RunError("on a device, a results glob or folder must be in {scratch} or {out}")
        written = [folders[name] for name in ("children", "metrics") if name in folders]
        task = replace(
            task, inputs=[] if WORKSPACE in folders else task.inputs, judging=replace(task.judging, expect=[])
        )
        try:
            listed, roots = self._manifests.build_for_device(task, [folders.get(WORKSPACE, root), *empty], inputs)
        except CannotShip as error:
            raise RunError(str(error)) from None
        moved = [file.path for file in listed if not stat.S_ISDIR(file.mode)] + ([results] if results else [])
        moved += [shell.sources[file.digest] for file in listed if file.digest]
        check_own_files(moved, folders, self._config)
        files = {file.path: file for file in listed if file.path != results or stat.S_ISDIR(file.mode)}
        for path in (*written, *([folders["shared"]] if "shared" in folders else [])):
            add_folders(path, files)
            roots.append(path)
        roots += [folder for folder in lasting if not is_within(folder, roots[0])]
        if "shared" in folders:
            files[folders["shared"]] = FileEntry(folders["shared"], stat.S_IFLNK, link=SHARED)

        prefix = to_bytes(shell.area(self._area))
        stdin = next(([path] for path in task.command.stdin if os.path.exists(path)), None)
        if task.command.stdin and not stdin:
            raise RunError(f"no file for stdin: {', '.join(map(to_text, task.command.stdin))}")
        env = {**task.command.env, b"COVEY_METRICS": self._metrics} if self._metrics else task.command.env
        command = map_words(replace(task.command, stdin=stdin or [], env=env), relocation(roots, prefix))
        self._results = [folders[name] for name in ("out", "children") if name in folders]
        if results and not any((results + b"/").startswith(path + b"/") for path in self._results):
            self._results.append(results)
        argv = shell.launch(self._area, list(files.values()), command, task.grace)
        return DeviceLaunch([*map(to_bytes, argv)], done=shell.done, prefix=prefix, files=listed)


def _named_below(folder: bytes, text: bytes) -> Iterator[bytes]:
    """Yields the paths in a folder that a command names. For a glob or the like, it yields a folder that has all."""
    for match in re.finditer(re.escape(folder) + _REST_OF_PATH, text):
        path = folder + match[1]
        if match[2] is None or not os.path.exists(path):
            path = max(os.path.dirname(path), folder, key=len)
        while len(path) > len(folder) and not os.path.exists(path):
            path = os.path.dirname(path)
        yield path


def _plain_words(script: Script, device: str) -> list[bytes]:
    """Splits a script that is only words. With any more syntax, the host's shell would run a part on the host."""
    text = script.texts[0] + b"".join(b"\1%d\1" % n + after for n, after in enumerate(script.texts[1:]))
    if _SHELL_SYNTAX.search(text.strip()):
        raise RunError(f'{device} has no shell; write `run` as a list, or set where = "host"')
    argv: list[bytes] = []
    for word in shlex.split(to_text(text)):
        if (whole := _SUBSTITUTION.fullmatch(word)) and script.holes[int(whole[1])].quoting is Quoting.BARE:
            argv += script.holes[int(whole[1])].words
        else:
            filled = _SUBSTITUTION.sub(lambda hole: to_text(b" ".join(script.holes[int(hole[1])].words)), word)
            argv.append(to_bytes(filled))
    return argv
