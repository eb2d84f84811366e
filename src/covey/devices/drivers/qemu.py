"""A bare-metal machine: each command is an image that QEMU boots, and its output is the serial console."""

import shutil

from covey.devices.driver import Driver, Settings, Words
from covey.model.errors import RunError

_CONSOLE_ONLY = ["-display", "none", "-monitor", "none", "-serial", "stdio", "-nic", "none", "-no-reboot"]


class QemuDriver(Driver):
    """The driver of the kind `qemu`."""

    SETTINGS = {"machine": list, "done": str}
    REQUIRED = ("machine",)

    def __init__(self, name: str, settings: Settings, folder: str = "", mark: str = "") -> None:
        super().__init__(name, settings, folder, mark)
        # QEMU's own status proves nothing: it is 0 after a TERM, a reset or a power-off.
        self.done = settings.get("done") or r"^EXIT (?P<status>\d+)\r?$"

    def health(self) -> None:
        program = self.settings["machine"][0]
        if not shutil.which(program):
            raise RunError(f"{program} is not installed")

    def launch(self, argv: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        arguments = ["-append", " ".join(argv[1:])] if argv[1:] else []
        return [*self.settings["machine"], *_CONSOLE_ONLY, "-kernel", argv[0], *arguments], env
