"""Holds a device of a server's by renewing its lease."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable

from msgspec import msgpack

from covey.client.connection import Unreachable
from covey.client.runs import ServerClient
from covey.model.device import Device, DeviceStatus
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.task import DEFAULT_GRACE
from covey.model.text import duration
from covey.protocol import http
from covey.system.helpers import python_command
from covey.system.processes import end_marked, new_mark

_RENEW_EVERY = 0.25
_GUARD = "from covey.system.processes import end_marked; sys.stdin.read(); end_marked(sys.argv[1], 0)"
"""Its standard input ends when the lease's holder does, also by KILL."""


def devices_on(client: ServerClient, declared: list[Device], keys: list[str]) -> list[DeviceStatus]:
    return client.send("POST", "/devices", _wanted(declared, keys), list[DeviceStatus])


def _wanted(declared: list[Device], keys: list[str]) -> http.Devices:
    return http.Devices(msgpack.encode(declared) if declared else b"", keys)


class RemoteLease:
    def __init__(self, client: ServerClient, declared: list[Device], key: str) -> None:
        self._client = client
        self._key = key
        self._is_dismissed = threading.Event()
        self.info = client.send("POST", "/leases", _wanted(declared, [key]), http.LeaseInfo)
        self._path = f"/leases/{self.info.id}"
        self.mark = new_mark()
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
            self.info = self._client.send("PUT", self._path, None, http.LeaseInfo)

    def await_loss(self) -> None:
        """Then ends its processes, well before the server would give the device to another."""
        self._keep_renewing()
        if not self._is_dismissed.is_set():
            threading.Thread(target=end_marked, args=(self.mark, DEFAULT_GRACE), daemon=True).start()

    def _keep_renewing(self) -> None:
        renewed = time.monotonic()
        while not self._is_dismissed.wait(_RENEW_EVERY) and time.monotonic() < renewed + http.LEASE_LASTS / 3:
            try:
                asked = time.monotonic()
                with self._client.stream("PUT", self._path, timeout=http.LEASE_LASTS / 6) as response:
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
