"""The table of backends, by the value of --on. To add one, subclass BackendSpec in a new module, and add a line."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.model.errors import InputError

if TYPE_CHECKING:
    from covey.backends.connections import ClusterRunConfig
    from covey.backends.transport import Transport

BACKENDS = {
    "local": "covey.backends.spec:BackendSpec",
    "dask": "covey.backends.dask.spec:LocalDaskSpec",
    "mpi": "covey.backends.mpi:MpiSpec",
    "ssh": "covey.backends.ssh.spec:SshSpec",
    **dict.fromkeys(["slurm", "pbs", "lsf", "sge"], "covey.backends.dask.spec:BatchSystemSpec"),
}
_ANY_OTHER_VALUE = "covey.backends.dask.spec:DaskClusterSpec"


class BackendOptions(Struct):
    """The options of a run that only some backends take."""

    linger: float = 0.0
    max_workers: int | None = None
    batch_option: Sequence[str] = ()


_BACKEND_OF_OPTION = {"linger": "ssh:HOSTS", "max_workers": "slurm", "batch_option": "slurm"}


def backend_spec(on: object, options: BackendOptions | None = None) -> BackendSpec:
    """Checks a value of --on. On a rank of an MPI job other than the first, it serves and then raises SystemExit."""
    kind = on if isinstance(on, str) else ""
    if kind.startswith("ssh:"):
        kind = "ssh"
    module, _, name = BACKENDS.get(kind, _ANY_OTHER_VALUE).partition(":")
    spec: BackendSpec = getattr(import_module(module), name)(on, options or BackendOptions())
    return spec


class BackendSpec:
    """The workers that --on names, and the way to reach them. This base class is `local`."""

    is_local = True  # whether this process is the only worker, so that it needs a transport only for --ship
    is_on_this_host = True  # whether the run starts its workers itself, on this host
    is_elastic = False  # whether workers may join at any time
    startup_timeout = 3.0  # if they may: how long a run's start waits for those that are there, but not ready
    worker_timeout = 60.0  # and how long a task that no worker can take waits for one
    return_timeout = 0.0  # how much longer it waits while one that was lost is being tried again
    ships_checkout = False  # whether a worker that gets files gets all that git tracks, even without --ship
    hosts: Sequence[str] = ()  # if it names them
    takes: Sequence[str] = ()  # the names of the BackendOptions that it has a use for
    launcher: Sequence[str] = ()  # what stands before `covey` on a command line that runs there

    def __init__(self, on: object, options: BackendOptions) -> None:
        self.on = on
        self.options = options
        for name, backend in _BACKEND_OF_OPTION.items():
            if getattr(options, name) and name not in self.takes:
                raise InputError(f"--{name.replace('_', '-')} is for --on {backend}; leave it out")

    def option(self) -> list[str]:
        """Returns the words that name it on a command line, in any folder."""
        return [] if self.on == "local" else ["--on", str(self.on)]

    def environment(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context within which this process may start programs."""
        return contextlib.nullcontext()

    def transport(self, config: ClusterRunConfig) -> contextlib.AbstractContextManager[Transport]:
        from covey.backends.local_agent import LocalTransport

        return contextlib.closing(LocalTransport())
