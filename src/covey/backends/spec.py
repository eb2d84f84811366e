"""From the value of --on to a carrier."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from covey.model.errors import InputError, suggest
from covey.system.extras import load_dask, require_extra

if TYPE_CHECKING:
    from covey.backends.transport import Transport


NAMED = ("local", "dask", "mpi")


class BackendSpec:
    """Checks the value. On a rank of an MPI job other than the first, it serves and then raises SystemExit."""

    def __init__(self, on: object) -> None:
        self._on: Any = os.fspath(on) if isinstance(on, os.PathLike) else on
        self.kind: str = on if isinstance(on, str) and on in NAMED else "cluster"
        self.is_alone = self.kind == "local"
        """Whether this process is the only worker."""
        self.launcher: list[str] = []
        if self.kind == "mpi":
            from covey.backends.mpi import join_job

            others = join_job()
            self.is_alone = not others
            self.launcher = ["mpiexec", "-n", str(others + 1)] if others else []
        elif self.kind == "cluster":
            self._check_cluster()

    def option(self) -> list[str]:
        """Returns the words that name it on a command line, in any folder."""
        if self.kind != "cluster":
            return [] if self.kind == "local" else ["--on", self.kind]
        on = self._on if isinstance(self._on, str) else self._on.scheduler.address
        return ["--on", on if "://" in on else os.path.abspath(on)]

    def _check_cluster(self) -> None:
        on = self._on
        if not isinstance(on, str):
            if not (hasattr(on, "security") and getattr(on, "scheduler", None)):
                raise InputError(
                    f"--on: expected {', '.join(NAMED)}, an address, a file or an open Dask Client, not {on!r}"
                )
        elif re.match(r"\w+://", on):
            if on.startswith(("http://", "https://")):
                raise InputError(f"--on {on}: this takes a cluster, not a covey server; name the cluster's join file")
            if not re.fullmatch(r"(tcp|tls)://(\[[\w:.%]+\]|[\w.-]+):[0-9]{1,5}/?", on):
                raise InputError(f"--on {on}: write a Dask scheduler's address as tcp://HOST:PORT or tls://HOST:PORT")
        elif not os.path.exists(on):
            is_address = re.fullmatch(r"[\w.-]+:[0-9]+", on)
            advice = f"write tcp://{on}" if is_address else "is the scheduler up?" if "." in on else suggest(on, NAMED)
            raise InputError(f"--on {on}: there is no such backend or file; {advice}")

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """Within it, what this process starts is no rank of its job."""
        with contextlib.ExitStack() as stack:
            if self.kind == "mpi":
                from covey.backends.transport import without_rank_variables

                stack.enter_context(without_rank_variables())
            yield

    @contextlib.contextmanager
    def carrier(self, silence: float) -> Iterator[Transport]:
        with contextlib.ExitStack() as stack:
            if self.is_alone:
                from covey.backends.local_agent import LocalTransport
                from covey.model.worker import WorkerConfig

                yield stack.enter_context(contextlib.closing(LocalTransport(WorkerConfig())))
            elif self.kind == "mpi":
                from covey.backends.mpi import MpiTransport

                yield stack.enter_context(contextlib.closing(MpiTransport()))
            else:
                yield self._dask(stack, silence)

    def _dask(self, stack: contextlib.ExitStack, silence: float) -> Transport:
        require_extra("dask", "distributed", *(["cryptography"] if self.kind == "dask" else []))
        from covey.backends.dask.local_cluster import solo_cluster

        on = self._on
        solo = stack.enter_context(solo_cluster()) if self.kind == "dask" else None
        load_dask()
        from msgspec import json

        from covey.backends.dask.nodes import JOIN_FILE, JoinInfo, read_join
        from covey.backends.dask.transport import DaskTransport

        if not isinstance(on, str):
            address = on.scheduler.address
            security = on.security
        else:
            if solo:
                join = json.decode(solo(), type=JoinInfo)
            elif "://" in on:
                join = JoinInfo(on.rstrip("/"))
            else:
                join = read_join(os.path.join(on, JOIN_FILE) if os.path.isdir(on) else on)
            address = join.address
            security = join.security()
        carrier = stack.enter_context(contextlib.closing(DaskTransport(address, security, silence)))
        carrier.connect()
        return carrier
