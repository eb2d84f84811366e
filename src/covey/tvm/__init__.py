"""Support for TVM's RPC: a launcher for its iOS app, a tracker and a proxy. covey does not depend on TVM."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.model.errors import InputError

if TYPE_CHECKING:
    from covey.api.arguments import Path
    from covey.suite.suite import Suite

__all__ = ["ios_server"]

_MODES = ("standalone", "proxy", "tracker")
_READY = r"\[IOS-RPC\] STATE: 2"
_ADDRESS = [r"\[IOS-RPC\] IP: (?P<ip>\S+)", r"\[IOS-RPC\] PORT: (?P<port>\d+)"]
_FAILED = ["PROCESS_STOPPED", "First throw call stack", r"\[IOS-RPC\] ERROR: "]


@contextlib.contextmanager
def ios_server(
    mode: str,
    host: str,
    port: int,
    key: str,
    *,
    bundle_path: Path | None = None,
    bundle_id: str | None = None,
    device: str = "ios",
    suite: Suite | Path | None = None,
    timeout: float | str = 60,
) -> Iterator[tuple[str, int]]:
    """Runs TVM's RPC app on a simulator. Yields the address for clients: its own, or the proxy's or tracker's."""
    from covey.api.devices import lease, service

    if mode not in _MODES:
        raise InputError(f"there is no mode {mode!r}; give one of {', '.join(_MODES)}")
    bundle = bundle_path or os.environ.get("BUNDLE_PATH")
    if not bundle:
        raise InputError("the app is not named; pass bundle_path, or set BUNDLE_PATH")
    options = {"host_url": host, "host_port": port, "key": key, "server_mode": mode}
    arguments = ["--immediate_connect", *(f"--{name}={value}" for name, value in options.items()), "--verbose"]
    ready = [_READY, *_ADDRESS] if mode == "standalone" else [_READY]
    id = bundle_id or os.environ.get("BUNDLE_ID", "")
    with (
        lease(device, suite) as held,
        service(
            device=held, bundle=bundle, bundle_id=id, args=arguments, ready=ready, failed=_FAILED, timeout=timeout
        ) as app,
    ):
        # A simulator shares the host's network, so an app that does not know its address is on loopback.
        yield (app["ip"].replace("unknown", "127.0.0.1"), int(app["port"])) if mode == "standalone" else (host, port)
