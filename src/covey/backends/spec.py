"""The table of backends, by the value of --on. To add one, subclass BackendSpec in a new module, and add a line."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.backends.transport import Transport

BACKENDS = {
    "local": "covey.backends.spec:BackendSpec",
    "dask": "covey.backends.dask.spec:LocalDaskSpec",
    "mpi": "covey.backends.mpi:MpiSpec",
}
_ANY_OTHER_VALUE = "covey.backends.dask.spec:DaskClusterSpec"


def backend_spec(on: object) -> BackendSpec:
    """Checks a value of --on. On a rank of an MPI job other than the first, it serves and then raises SystemExit."""
    module, _, name = BACKENDS.get(on if isinstance(on, str) else "", _ANY_OTHER_VALUE).partition(":")
    spec: BackendSpec = getattr(import_module(module), name)(on)
    return spec


class BackendSpec:
    """The workers that --on names, and the way to reach them. This base class is `local`."""

    is_local = True  # whether this process is the only worker, so that it needs a transport only for --ship
    is_on_this_host = True  # whether the run starts its workers itself, on this host
    is_elastic = False  # whether workers may join at any time
    launcher: Sequence[str] = ()  # what stands before `covey` on a command line that runs there

    def __init__(self, on: object) -> None:
        self.on = on

    def option(self) -> list[str]:
        """Returns the words that name it on a command line, in any folder."""
        return [] if self.on == "local" else ["--on", str(self.on)]

    def environment(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context within which this process may start programs."""
        return contextlib.nullcontext()

    def transport(self, heartbeat_timeout: float) -> contextlib.AbstractContextManager[Transport]:
        from covey.backends.local_agent import LocalTransport

        return contextlib.closing(LocalTransport())
