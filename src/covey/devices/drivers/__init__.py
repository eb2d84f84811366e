"""The built-in drivers, one in each file, and the lookup of a driver by its kind."""

from importlib import import_module

from covey.devices.driver import Driver
from covey.model.errors import InputError, suggest

_BUILT_IN = ("adb", "command", "qemu", "simctl", "ssh")


def kinds() -> list[str]:
    from importlib.metadata import entry_points

    return [*_BUILT_IN, *sorted(entry_points(group="covey.drivers").names - {*_BUILT_IN})]


def driver_of(kind: str) -> type[Driver]:
    if kind in _BUILT_IN:
        driver = getattr(import_module(f"{__name__}.{kind}"), f"{kind.title()}Driver")
    else:
        from importlib.metadata import entry_points

        if kind not in (others := entry_points(group="covey.drivers")).names:
            raise InputError(f"there is no kind {kind!r}; {suggest(kind, kinds())}")
        try:
            driver = others[kind].load()
        except (Exception, SystemExit) as error:
            raise InputError(f"the driver for {kind!r} cannot be loaded: {error!r}") from None
    if not (isinstance(driver, type) and issubclass(driver, Driver)):
        raise InputError(f"the driver for {kind!r} is no subclass of covey.Driver")
    return driver
