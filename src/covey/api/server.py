"""`covey.connect`, and the object that it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Literal, Unpack
from urllib.parse import quote

from covey.acceptance import Accepted
from covey.api import accepting, control, devices, reading, submitting, workers
from covey.api.arguments import Path, Words
from covey.client.runs import ServerClient, ServerRun
from covey.client.submit import watch_run
from covey.coordinator.control import Control
from covey.devices.lease import Lease
from covey.model.control import Status
from covey.model.device import DeviceStatus
from covey.model.events import Listener
from covey.model.text import escape_surrogates
from covey.model.worker import Inspection
from covey.protocol import http
from covey.reports.diff import Diff
from covey.store.maintenance import Cleaned
from covey.store.run import Run
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.suite import Suite


def connect(url: str, *, token: str | None = None, ca: Path | None = None) -> Server:
    """Connects to a server. The token is by default COVEY_TOKEN, or that of `covey login`. `ca` is a certificate to
    trust.
    """
    return Server(ServerClient(scalars.string(url, Place("the URL")), token, os.fspath(ca) if ca else None))


class Server:
    """A connection to a server. A method does what covey's function of its name does; "the latest run" is one's own."""

    def __init__(self, client: ServerClient) -> None:
        self._client = client
        self.url = client.url
        self.user = client.about.user

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def submit(
        self,
        suite: Suite | Path | None = None,
        *,
        on_event: Listener | None = None,
        **options: Unpack[submitting.SubmitArguments],
    ) -> ServerRun:
        """Returns once the server has the run. The events are those of the upload."""
        return submitting.submit(self._client, suite, on_event, **options)

    def watch(
        self, run: Run | int | None = None, *, on_event: Listener | None = None, control: Control | None = None
    ) -> ServerRun:
        """Gives the run's events from its start, and returns it once it is over."""
        return watch_run(self._client, self.open_run(run), on_event, control)

    def run(
        self,
        suite: Suite | Path | None = None,
        *,
        on_event: Listener | None = None,
        control: Control | None = None,
        **options: Unpack[submitting.SubmitArguments],
    ) -> ServerRun:
        return submitting.run(self._client, suite, on_event, control, options)

    def open_run(self, run: Run | int | None = None) -> ServerRun:
        return self._client.run(_number(run))

    def list_runs(self) -> list[ServerRun]:
        """Returns all runs that one may see, oldest first."""
        return [*self._client.runs()][::-1]

    def remove_runs(self, *runs: Run | int) -> Cleaned:
        return self._client.remove([*{self.open_run(run).number: None for run in runs}])

    def edit(
        self, run: Run | int, *, name: str | None = None, description: str | None = None, priority: int | None = None
    ) -> ServerRun:
        edit = submitting.edit_of(name, description, priority)
        return ServerRun(self._client, self._client.send("PATCH", self._path(run), edit, http.RunInfo))

    def status(self, run: Run | int | None = None, *, match: Words = (), most: int = 1000) -> Status:
        return control.status(_number(run), match=match, most=most, state=self._client)

    def pause(self, run: Run | int | None = None, *, match: Words = ()) -> Status:
        return control.pause(_number(run), match=match, state=self._client)

    def unpause(self, run: Run | int | None = None, *, match: Words = ()) -> Status:
        return control.unpause(_number(run), match=match, state=self._client)

    def stop(self, run: Run | int | None = None, *, match: Words = (), at_once: bool = False) -> Status:
        return control.stop(_number(run), match=match, at_once=at_once, state=self._client)

    def diff(
        self, before: reading.Source | None = None, after: reading.Source | None = None, *, run: Run | int | None = None
    ) -> Diff:
        sides = (self.open_run(side) if isinstance(side, ServerRun) else side for side in (before, after))
        return reading.diff(*sides, run=_number(run), state=self._client)

    def fetch(self, run: Run | int | None, folder: Path, *, match: Words = ()) -> dict[str, str]:
        return reading.fetch(self.open_run(run), folder, match=match)

    def accept(self, run: Run | int | None = None, *, match: Words = (), suite: Suite | None = None) -> list[Accepted]:
        return accepting.accept(self.open_run(run), match=match, suite=suite, state=self._client)

    def share(self, run: Run | int, user: str, right: Literal["read", "full"]) -> None:
        share = http.ShareGrant(
            "read" if scalars.choice(right, Place("the right"), ("read", "full")) == "read" else "full"
        )
        self._client.send("PUT", self._share_path(run, user), share, object)

    def unshare(self, run: Run | int, user: str) -> None:
        self._client.send("DELETE", self._share_path(run, user), None, object)

    def shares(self, run: Run | int) -> dict[str, str]:
        """Returns each user's right."""
        return self._client.get(f"{self._path(run)}/shares", dict[str, str])

    def reserve(self, group: str, *users: str) -> None:
        """Keeps a group of workers for these users, and admins. It takes an admin."""
        self._client.send(
            "PUT",
            "/reservations",
            http.GroupReservation(escape_surrogates(group), [*map(escape_surrogates, users)]),
            object,
        )

    def unreserve(self, group: str) -> None:
        self._client.send("DELETE", "/reservations", None, object, group=escape_surrogates(group))

    def reservations(self) -> dict[str, list[str]]:
        """Returns the users of each group."""
        return self._client.get("/reservations", dict[str, list[str]])

    def check(
        self,
        suite: Suite | Path | None = None,
        *,
        only: Words | Mapping[str, object] = (),
        select: Mapping[str, object] | None = None,
        tasks: Words = (),
        wait: float | str = 0,
    ) -> list[Inspection]:
        return workers.check(suite, on=self._client, only=only, select=select, tasks=tasks, wait=wait)

    def list_devices(self, suite: Suite | Path | None = None, *, discover: bool = False) -> list[DeviceStatus]:
        return devices.list_devices(suite, on=self._client, discover=discover)

    def lease(
        self, key: str, suite: Suite | Path | None = None, *, wait: float | str | None = None
    ) -> AbstractContextManager[Lease]:
        return devices.lease(key, suite, wait=wait, on=self._client)

    def revoke(self, key: str) -> list[DeviceStatus]:
        return devices.revoke(key, on=self._client)

    def _path(self, run: Run | int) -> str:
        return f"/runs/{self.open_run(run).number}"

    def _share_path(self, run: Run | int, user: str) -> str:
        return f"{self._path(run)}/shares/{quote(http.checked_name(user))}"


def _number(run: Run | int | None) -> int | None:
    if run is None or isinstance(run, Run):
        return run.number if run else None
    return scalars.integer(run, Place("the run's number"))
