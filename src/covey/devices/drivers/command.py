"""A device that is reached by putting a prefix, such as qemu-aarch64 or wasmtime, before each command."""

from covey.devices.driver import Driver, Settings, Words


class CommandDriver(Driver):
    """The driver of the kind `command`."""

    SETTINGS = {"prefix": list, "shell": bool}
    BOOT_TIMEOUT = 20

    def __init__(self, name: str, settings: Settings, folder: str = "", mark: str = "") -> None:
        super().__init__(name, settings, folder, mark)
        self.has_shell = settings.get("shell", not settings.get("prefix"))

    def launch(self, argv: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        return [*self.settings.get("prefix", ()), *argv], env
