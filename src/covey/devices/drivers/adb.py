"""Android phones and emulators, through the adb program."""

import re
import shlex
from collections.abc import Iterator

from covey.devices.driver import Settings, ShellDriver, Words
from covey.devices.programs import TRANSFER_TIMEOUT
from covey.model.errors import RunError
from covey.model.ids import id_matcher

# A serial may have spaces, so the state is known by what follows it: nothing, a USB port, or NAME:VALUE pairs.
_ROW = re.compile(r"(?m)^(?!List of devices|\* )(\S.*?)[ \t]+(no permissions.*|[a-z]+(?: +\w+:.*| +\d+-.*)?)[ \r]*$")


class AdbDriver(ShellDriver):
    """The driver of the kind `adb`."""

    SETTINGS = {"serial": str, "model": str, "options": list, "dir": str}
    ADDRESS = ("serial",)
    DIR = "/data/local/tmp"
    BOOT_TIMEOUT = 180

    def find(self) -> dict[str, Settings]:
        if "serial" in self.settings:
            self._check_model()
            return {self.name: {}}
        found = {}
        others = []
        matches = id_matcher([self.settings.get("model", "*")])
        for serial, state, model in self._attached():
            if state == "device" and matches(model):
                found[f"{self.name}-{serial}"] = {"serial": serial, "model": model}
            else:
                others.append(f"{serial} is {model if state == 'device' else state}")
        if not found:
            raise RunError("adb finds no such device" + "".join(f"; {other}" for other in others[:5]))
        return found

    def _attached(self) -> Iterator[tuple[str, str, str]]:
        """Yields the serial, state and model of each device."""
        for serial, facts in _ROW.findall(self.call([*self._adb(), "devices", "-l"])):
            match = re.search(r"\bmodel:(\S+)", facts)
            model = match[1] if match else ""
            state = "without permissions" if facts.startswith("no permissions") else facts.split()[0]
            yield serial, state, model

    def _check_model(self) -> None:
        if not (wanted := self.settings.get("model")):
            return
        for serial, _, model in self._attached():
            if serial == self.settings["serial"] and model and not id_matcher([wanted])(model):
                raise RunError(f"{serial} is {model}, and `model` asks for {wanted}")

    def identity(self) -> str:
        return f"adb {self.settings['serial']}"

    def health(self) -> None:
        """Checks what it prints, since adb exits with 0 when the connection drops."""
        if self.call(self.shell("getprop sys.boot_completed"), timeout=20).strip() != "1":
            raise RunError("it has not finished booting, or does not answer")

    def restart(self) -> bool:
        self.call([*self._device(), "reboot"])
        return True

    def shell(self, script: str) -> Words:
        return [*self._device(), "shell", "-T", f"exec sh -c {shlex.quote(script)}"]

    def push(self, local: str, remote: str) -> None:
        self.call([*self._device(), "push", local, remote], TRANSFER_TIMEOUT)

    def pull(self, remote: str, local: str) -> None:
        self.call([*self._device(), "pull", remote, local], TRANSFER_TIMEOUT)

    def _adb(self) -> Words:
        return ["adb", *self.settings.get("options", ())]

    def _device(self) -> Words:
        return [*self._adb(), "-s", self.settings["serial"]]
