"""Parses [devices], from a suite or from a file of their own."""

import os
import re
from collections.abc import Mapping
from typing import Any

from covey.devices.driver import Driver, ShellDriver
from covey.devices.drivers import driver_of
from covey.model.command import Command
from covey.model.device import NO_DEVICE, Device
from covey.model.errors import InputError
from covey.model.text import to_bytes, to_text
from covey.model.worker import parse_labels, wanted_labels
from covey.suite import scalars
from covey.suite.files import read_toml
from covey.suite.place import Place
from covey.suite.template import PlaceholderScope, root_lookup
from covey.suite.typed import DeviceFields

_MAX_COUNT = 1000
_HOOKS = ("boot", "health", "shutdown")
_SCOPE = PlaceholderScope((), ("root", "device"))


def read_devices(path: str) -> list[Device]:
    document, text = read_toml(path, "the devices")
    place = Place(path, text)
    if "devices" not in document:
        raise place.error('it declares no device; add [devices.NAME] with kind = "..."')
    return parse_devices(document["devices"], place / "devices", os.path.dirname(os.path.abspath(path)))


def parse_devices(table: object, place: Place, root: str) -> list[Device]:
    return [_device(name, given, place / name, root) for name, given in place.table(table).items()]


def _device(name: str, given: object, place: Place, root: str) -> Device:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise place.error("a device's name is made of letters, digits and _ . + -")
    table = place.table(given)
    if "kind" not in table:
        raise place.error('the device has no kind; add kind = "ssh", "adb", "simctl", "qemu" or "command"')
    kind = scalars.string(table["kind"], place / "kind")
    try:
        driver = driver_of(kind)
    except InputError as error:
        raise (place / "kind").error(str(error)) from None
    place.table(table, [*DeviceFields.__annotations__, *driver.SETTINGS])
    device = Device(name, kind, scalars.text(table.get("key", name), place / "key"))
    if device.key in (NO_DEVICE, ""):
        raise place.error(f"the key {NO_DEVICE!r} means no device; give it another")
    for key, expected in driver.SETTINGS.items():
        if key in table:
            device.settings[key] = _setting(table[key], expected, place / key, root)
    for key in driver.REQUIRED:
        if not device.settings.get(key):
            raise place.error(f"a device of the kind {kind} needs `{key}`")
    _add_special_settings(device, table, place, root)
    _refuse_idle_settings(device, driver, table, place)
    if issubclass(driver, ShellDriver) and not device.settings.get("dir", "/").startswith("/"):
        raise (place / "dir").error("give an absolute path on the device")
    for hook in table.keys() & _HOOKS:
        argv, script = _SCOPE.runnable(table[hook], place / hook).fill(root_lookup(root))
        device.hooks[hook] = Command(to_bytes(root), argv, script)
    return device


def _add_special_settings(device: Device, table: Mapping[str, Any], place: Place, root: str) -> None:
    """Parses the settings that need more than a check of their type, and the labels."""
    settings = device.settings
    if "count" in table:
        settings["count"] = scalars.integer(table["count"], place / "count", least=1, most=_MAX_COUNT)
    if "boot_timeout" in table:
        settings["boot_timeout"] = scalars.seconds(table["boot_timeout"], place / "boot_timeout")
    if "done" in settings:
        settings["done"] = scalars.regex(table["done"], place / "done").pattern
    if "identity_file" in settings:
        settings["identity_file"] = os.path.join(root, os.path.expanduser(settings["identity_file"]))
    labels = table.get("labels", [])
    if isinstance(labels, Mapping):
        labels = [f"{name}={scalars.text(*item)}" for name in labels for item in (place / "labels").each(labels[name])]
    words = [scalars.string(*item) for item in (place / "labels").each(labels)]
    device.labels = wanted_labels(parse_labels(words, f"{place / 'labels'}:"))


def _refuse_idle_settings(device: Device, driver: type[Driver], table: Mapping[str, Any], place: Place) -> None:
    """Raises InputError for a setting that could have no effect."""
    settings = device.settings
    given = [key for key in driver.ADDRESS if key in settings]
    # Only {device.index} and {device.name} are still unfilled, and each is a mark between NULs.
    is_numbered = any("\0" in "".join(value) for value in settings.values() if isinstance(value, str | list))
    if settings.get("count", 1) > 1 and given and not is_numbered:
        raise (place / "count").error(
            f"`{given[0]}` names one device, which runs one task at a time; "
            f"put {{device.index}} in `{given[0]}`, declare each device with the same `key`, or remove `count`"
        )
    if "shutdown" in table and "boot" not in table and driver.boot is Driver.boot:
        raise (place / "shutdown").error("covey shuts down only what it has booted; add `boot`, or remove `shutdown`")
    if device.kind == "ssh" and not 0 < settings.get("port", 22) < 1 << 16:
        raise (place / "port").error("give a port from 1 to 65535")


def _setting(value: object, expected: type, place: Place, root: str) -> object:
    """Parses one of a driver's `SETTINGS`, whose type is list, str, bool or int."""
    if expected is list:
        if isinstance(value, str) and " " in value.strip():
            raise place.error(f"give the words as a list, such as {value.split()!r}".replace("'", '"'))
        return [_setting(item, str, at, root) for item, at in place.each(value)]
    if expected is str:
        template = _SCOPE.template(value, place)
        for placeholder in template.placeholders:
            if placeholder.dotted not in ("root", "device.index", "device.name"):
                allowed = "{root}, {device.index} and {device.name}"
                raise place.error(f"{placeholder} cannot stand here; {allowed} can")
        return to_text(template.join(root_lookup(root)))
    return scalars.boolean(value, place) if expected is bool else scalars.integer(value, place, least=0, most=1 << 31)
