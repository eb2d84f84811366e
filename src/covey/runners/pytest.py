"""The adapter for pytest. `guests/covey_pytest.py` is its plugin in the project's own Python."""

import contextlib
import glob
import os

from covey.model.found_test import FoundTest
from covey.model.text import to_bytes
from covey.runners.interface import Host, Process
from covey.runners.resident import GUESTS, Message, ResidentRunner

_MAX_HELD_BYTES = 1 << 20
_CONFIG_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_PROJECT_GLOBS = (
    "pytest.ini",
    "conftest.py",
    "test_*.py",
    "*/conftest.py",
    "*/test_*.py",
    "*/*_test.py",
    "*/*/test_*.py",
)


class PytestRunner(ResidentRunner):
    """An adapter that keeps one pytest session in each slot."""

    CONFIG_FILES = (*_CONFIG_FILES, "conftest.py")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._command: list[bytes] = []
        self._ordered_files: dict[bytes, None] = {}  # those listed so far whose tests rely on the tests before them

    @classmethod
    def detect(cls, folder: str) -> str | None:
        if not any(glob.glob(pattern, root_dir=folder) for pattern in _PROJECT_GLOBS):
            return None
        pythons = (f"{name}/bin/python" for name in (".venv", "venv") if os.path.exists(f"{folder}/{name}/bin/pytest"))
        program = next((f', program = ["{python}", "-m", "pytest"]' for python in pythons), "")
        return f'[tasks.pytest]\ntests = {{ pytest = "."{program} }}\n'

    def _program(self) -> list[bytes]:
        host = self.host
        if not self._command:
            folders = host.environment.get(b"PATH", os.defpath.encode()).split(b":")
            is_on_path = not host.spec.program and any(host.exists(os.path.join(each, b"pytest")) for each in folders)
            self._command = host.spec.program or ([b"pytest"] if is_on_path else [b"python3", b"-m", b"pytest"])
        return self._command

    def launch(self, env: dict[bytes, bytes], only: FoundTest | None) -> Process:
        spec = self.host.spec
        env[b"PYTHONPATH"] = b":".join(filter(None, [GUESTS, env.get(b"PYTHONPATH")]))
        if not env.get(b"PYTHONHASHSEED", b"").isdigit():  # or an id such as test[obj0] could mean another test in each
            env[b"PYTHONHASHSEED"] = b"1"
            env[b"COVEY_GUEST_SEED"] = b"1"  # has the guest hide the seed from the tests' own processes
        if only and only.data["file"]:
            env[b"COVEY_GUEST_FILE"] = to_bytes(only.data["file"])
        env[b"COVEY_GUEST_SLOT"] = b"%d" % self.host.slot
        paths = [] if spec.paths == [b"."] else spec.paths  # so that the project's `testpaths` count
        return self.host.start(
            [*self._program(), b"-p", b"covey_pytest", *spec.args, *paths], env=env, is_interrupted_first=True
        )

    def found_test(self, entry: Message) -> FoundTest:
        reproduce = [*self._program(), *self.host.spec.args, to_bytes(entry["argument"])]
        test = FoundTest(entry["name"], reproduce, data={"key": entry["key"], "file": entry["file"]}, batch="")
        test.group = entry["xdist_group"] or entry["file"]
        test.is_group_whole = bool(entry["xdist_group"])
        if entry["is_ordered"]:
            test.group = "@@ordered"
            test.is_group_whole = test.is_stateful = True
            self._ordered_files[to_bytes(entry["argument"].partition("::")[0])] = None
            test.reproduce[-1:] = self._ordered_files
        return test

    def held_output(self) -> bytes:
        held = b""
        for name in (b"out", b"err"):
            with (
                contextlib.suppress(OSError),
                open(self.host.folder() + b"/" + name, "rb", opener=self.host.opener) as file,
            ):
                file.seek(max(0, os.fstat(file.fileno()).st_size - _MAX_HELD_BYTES))
                held += file.read()
        return held
