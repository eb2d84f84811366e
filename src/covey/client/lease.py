"""Holds a device of a server's by renewing its lease."""

import contextlib
import math
import threading
import time

from msgspec import msgpack

from covey.client.connection import ServerUnreachable
from covey.client.runs import ServerClient
from covey.model.device import Device, DeviceState, DeviceStatus
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.task import DEFAULT_GRACE
from covey.model.text import to_bytes
from covey.protocol import http
from covey.protocol.device import DaemonStatus
from covey.system.helpers import start_helper
from covey.system.processes import end_marked, new_mark

_RENEW_INTERVAL = 0.25
_POLL_INTERVAL = 0.1
_GUARD = """import os
from covey.system.processes import end_marked
os.read(int(sys.argv[1]), 1)
end_marked(sys.argv[2], 0)"""


def devices_on(client: ServerClient, declared: list[Device], keys: list[str]) -> list[DeviceStatus]:
    return client.send("POST", "/devices", _wanted(declared, keys), list[DeviceStatus])


def _wanted(declared: list[Device], keys: list[str]) -> http.DeviceQuery:
    return http.DeviceQuery(msgpack.encode(declared) if declared else b"", keys)


class ServerLeaseProvider:
    """A LeaseProvider for a server's device. If this process dies, a guard process kills those that use the device."""

    address = b""

    def __init__(self, client: ServerClient, declared: list[Device], key: str) -> None:
        self._client = client
        self._is_released = threading.Event()
        self._info = client.send("POST", "/leases", _wanted(declared, [key]), http.LeaseInfo)
        self._path = f"/leases/{self._info.id}"
        self._reported_state = ""
        self.marks = [new_mark()]
        self._guard_connection, self._guard = start_helper(_GUARD, *self.marks)

    def next_status(self, timeout: float | None) -> DaemonStatus | None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self._info.state == self._reported_state:
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_INTERVAL)
            self._info = self._client.send("PUT", self._path, None, http.LeaseInfo)
        info = self._info
        self._reported_state = info.state
        if info.state in ("refused", "over"):
            raise (InputError if info.state == "refused" else RunError)(info.note)
        state = {"held": DeviceState.READY, "queued": DeviceState.QUEUED}.get(info.state, DeviceState.BOOTING)
        return DaemonStatus(state, info.device, {name: to_bytes(text) for name, text in info.fields.items()}, info.note)

    def wait_until_lost(self) -> None:
        """Renews the lease until it is lost. Then it ends the processes that use the device, before another gets it."""
        self._keep_renewing()
        if not self._is_released.is_set():
            threading.Thread(target=end_marked, args=(self.marks[0], DEFAULT_GRACE), daemon=True).start()

    def release(self) -> None:
        if not self._is_released.is_set():
            self._is_released.set()
            end_marked(self.marks[0], DEFAULT_GRACE)
            with self._guard_connection, self._guard:
                self._guard.kill()
            with contextlib.suppress(CoveyError):
                self._client.send("DELETE", self._path, None, object, retry_for=2)

    close = release

    def _keep_renewing(self) -> None:
        """Returns once the lease is released or lost, or no renewal has succeeded for a third of its timeout."""
        renewed = time.monotonic()
        while not self._is_released.wait(_RENEW_INTERVAL) and time.monotonic() < renewed + http.LEASE_TIMEOUT / 3:
            try:
                asked = time.monotonic()
                with self._client.stream("PUT", self._path, timeout=http.LEASE_TIMEOUT / 6) as response:
                    response.read()
                    if response.json()["state"] != "held":
                        return
                renewed = asked
            except ServerUnreachable:
                continue
            except CoveyError:
                return
