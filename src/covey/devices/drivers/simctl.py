"""Apple's simulators, through `xcrun simctl`. Its error codes vary between Xcodes, so errors are told by their text."""

import contextlib
import plistlib
import re
from collections.abc import Iterator

from msgspec import DecodeError, Struct, json

from covey.devices.driver import Driver, Settings, Words
from covey.model.errors import RunError
from covey.model.ids import id_matcher
from covey.model.text import join_truncated

_SIMCTL = ["xcrun", "simctl"]
_RUNTIME = re.compile(r".*\.(?P<os>[A-Za-z]+)-(?P<version>[0-9-]+)")


class _Simulator(Struct, rename="camel"):
    """One simulator in the output of `simctl list`."""

    udid: str
    name: str
    state: str
    is_available: bool = True
    device_type_identifier: str = ""


class _SimulatorList(Struct):
    """The output of `simctl list devices`, by runtime."""

    devices: dict[str, list[_Simulator]]


class SimctlDriver(Driver):
    """The driver of the kind `simctl`."""

    SETTINGS = {"os": str, "version": str, "model": str, "udid": str}
    ADDRESS = ("udid",)
    BOOT_TIMEOUT = 240

    def find(self) -> dict[str, Settings]:
        """Returns the matching simulators: the newest system first, and on it the model with the highest number."""
        wanted = self.settings
        everything = list(self._simulators())
        version = wanted.get("version", "*")
        fits_model = id_matcher([wanted.get("model", "*").lower()])
        udid = wanted.get("udid", "").lower()
        system = wanted.get("os", "" if udid else "iOS").lower()
        fitting = [
            settings
            for settings, _ in everything
            if udid in ("", settings["udid"].lower())
            and system in ("", settings["os"].lower())
            and id_matcher([version, f"{version}.*"])(settings["version"])
            and fits_model(settings["model"].lower())
        ]
        if not fitting:
            labels = {f"{settings['model']} ({settings['os']} {settings['version']})" for settings, _ in everything}
            there = join_truncated(sorted(labels), 8)
            raise RunError(f"no simulator matches; {f'there are {there}' if there else 'none is installed'}")
        fitting.sort(key=_newness, reverse=True)
        if (count := wanted.get("count", 1)) == 1:
            return {self.name: fitting[0]}
        return {f"{self.name}-{index}": settings for index, settings in enumerate(fitting[:count])}

    def identity(self) -> str:
        return f"simctl {self.settings['udid']}"

    def is_up(self) -> bool:
        return self._state() in ("Booted", "Booting")

    def boot(self) -> None:
        """Waits until it is ready, which one in the state Booted may not be yet."""
        with self._ignoring("current state: Booted"):
            self._simctl("bootstatus", "-b", timeout=self.settings.get("boot_timeout", self.BOOT_TIMEOUT))

    def health(self) -> None:
        if (state := self._state()) != "Booted":
            raise RunError(f"it is in the state {state}")

    def restart(self) -> bool:
        self.shutdown()
        self.boot()
        return True

    def shutdown(self) -> None:
        with self._ignoring("current state: Shutdown"):
            self._simctl("shutdown")

    def launch(self, argv: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        return [*_SIMCTL, "spawn", self.settings["udid"], *argv], _for_child(env)

    def app_id(self, bundle: str) -> str:
        try:
            with open(f"{bundle}/Info.plist", "rb") as file:
                return str(plistlib.load(file)["CFBundleIdentifier"])
        except Exception as error:
            raise RunError(f"cannot read the id from {bundle}/Info.plist ({error}); give `bundle_id`") from None

    def install(self, bundle: str) -> None:
        self._simctl("install", bundle, timeout=300)

    def launch_app(self, id: str, arguments: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        options = ["--console-pty", "--terminate-running-process"]
        return [*_SIMCTL, "launch", *options, self.settings["udid"], id, *arguments], _for_child(env)

    def uninstall(self, id: str) -> None:
        with contextlib.suppress(RunError):  # whatever became of the app, it must go
            self._simctl("terminate", id)
        self._simctl("uninstall", id)

    def _simctl(self, verb: str, *arguments: str, timeout: float = 60) -> str:
        return self.call([*_SIMCTL, verb, self.settings["udid"], *arguments], timeout)

    @contextlib.contextmanager
    def _ignoring(self, harmless: str) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if harmless not in str(error):
                raise

    def _state(self) -> str:
        states = (state for settings, state in self._simulators() if settings["udid"] == self.settings["udid"])
        return next(states, "Deleted")

    def _simulators(self) -> Iterator[tuple[Settings, str]]:
        try:
            listed = json.decode(self.call([*_SIMCTL, "list", "devices", "available", "--json"]), type=_SimulatorList)
        except DecodeError as error:
            raise RunError(f"cannot read the list of simulators: {error}") from None
        for runtime, simulators in listed.devices.items():
            parts = _RUNTIME.fullmatch(runtime)
            for simulator in simulators:
                # A name is whatever someone typed; the type says what it is.
                model = simulator.device_type_identifier.rpartition(".")[2].replace("-", " ") or simulator.name
                if simulator.is_available and parts:
                    system = {"os": parts["os"], "version": parts["version"].replace("-", ".")}
                    yield {"udid": simulator.udid, "model": model, **system}, simulator.state


def _newness(settings: Settings) -> tuple[object, ...]:
    version, model = ([*map(int, re.findall(r"\d+", settings[key]))] for key in ("version", "model"))
    return version, settings["model"].startswith("iPhone"), model, settings["model"], settings["udid"]


def _for_child(env: dict[str, str]) -> dict[str, str]:
    return {f"SIMCTL_CHILD_{name}": value for name, value in env.items()}
