"""Holds a device of a server's by renewing its lease."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable

from msgspec import msgpack

from covey.devices.processes import end_marked, new_mark
from covey.model.device import Device, DeviceStatus
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.task import DEFAULT_GRACE
from covey.model.units import duration
from covey.remote import wire
from covey.remote.connection import Unreachable
from covey.remote.runs import Client
from covey.runner.python import python_command

_RENEW_EVERY = 0.25
_GUARD = "from covey.devices.processes import end_marked; sys.stdin.read(); end_marked(sys.argv[1], 0)"
"""Its standard input ends when the lease's holder does, also by KILL."""


def devices_on(client: Client, declared: list[Device], keys: list[str]) -> list[DeviceStatus]:
    return client.send("POST", "/devices", _wanted(declared, keys), list[DeviceStatus])


def _wanted(declared: list[Device], keys: list[str]) -> wire.Devices:
    return wire.Devices(msgpack.encode(declared) if declared else b"", keys)


class RemoteLease:
    def __init__(self, client: Client, declared: list[Device], key: str) -> None:
        self._client, self._key, self._is_dismissed = client, key, threading.Event()
        self.info = client.send("POST", "/leases", _wanted(declared, [key]), wire.LeaseInfo)
        self._path, self.mark = f"/leases/{self.info.id}", new_mark()
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._guard = subprocess.Popen(python_command(_GUARD, self.mark), start_new_session=True, **streams)  # type: ignore[call-overload]

    def await_device(self, seconds: float | None, say: Callable[[str], object]) -> None:
        deadline = None
        while self.info.state != "held":
            if self.info.state in ("refused", "over"):
                raise (InputError if self.info.state == "refused" else RunError)(self.info.note)
            if self.info.state == "queued" and deadline is None:
                say(f"waiting for {self.info.device}" + (self.info.note and f", held by {self.info.note}"))
                deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
            if self.info.state == "queued" and deadline and time.monotonic() > deadline:
                raise RunError(f"no device for {self._key} came free within {duration(seconds or 0)}")
            time.sleep(0.1)
            self.info = self._client.send("PUT", self._path, None, wire.LeaseInfo)

    def await_loss(self) -> None:
        """Then ends its processes, well before the server would give the device to another."""
        self._keep_renewing()
        if not self._is_dismissed.is_set():
            threading.Thread(target=end_marked, args=(self.mark, DEFAULT_GRACE), daemon=True).start()

    def _keep_renewing(self) -> None:
        renewed = time.monotonic()
        while not self._is_dismissed.wait(_RENEW_EVERY) and time.monotonic() < renewed + wire.LEASE_LASTS / 3:
            try:
                asked = time.monotonic()
                with self._client.stream("PUT", self._path, timeout=wire.LEASE_LASTS / 6) as response:
                    response.read()
                    if response.json()["state"] != "held":
                        return
                renewed = asked
            except Unreachable:
                continue
            except CoveyError:
                return

    def close(self) -> None:
        if not self._is_dismissed.is_set():
            self._is_dismissed.set()
            end_marked(self.mark, DEFAULT_GRACE)
            with self._guard:
                self._guard.kill()
            with contextlib.suppress(CoveyError):
                self._client.send("DELETE", self._path, None, object, patience=2)
