"""`covey.connect`, and the object that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, Unpack, overload
from urllib.parse import quote

from covey.acceptance import Accepted
from covey.api import accepting, bisecting, control, devices, following, reading, stored, submitting, workers
from covey.api.arguments import Path, RunName, Words, stored_run
from covey.client.runs import ServerClient, ServerRun
from covey.client.submit import watch_run
from covey.coordinator.control import Control
from covey.culprit.findings import Bisection
from covey.devices.lease import Lease
from covey.model.control import Status
from covey.model.device import DeviceStatus
from covey.model.events import Listener
from covey.model.history import FlakyTable, History
from covey.model.result import Result
from covey.model.text import escape_surrogates
from covey.model.worker import Inspection
from covey.protocol import http
from covey.reports.comparison import Comparison
from covey.reports.diff import Diff
from covey.store.maintenance import Cleaned
from covey.store.run import Run
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.suite import Suite


def connect(url: str, *, token: str | None = None, ca: Path | None = None) -> Server:
    """Connects to a server.

    The token is by default COVEY_TOKEN, or that of `covey login`. `ca` is a certificate to trust.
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
        self, run: RunName | None = None, *, on_event: Listener | None = None, control: Control | None = None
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

    def open_run(self, run: RunName | None = None) -> ServerRun:
        return self._client.run(stored_run(run, self._client).number if isinstance(run, str) else _number(run))

    def list_runs(self) -> list[ServerRun]:
        """Returns all runs that one may see, oldest first."""
        return [*self._client.runs()][::-1]

    def remove_runs(self, *runs: RunName) -> Cleaned:
        return self._client.remove([*{self.open_run(run).number: None for run in runs}])

    def edit(
        self, run: RunName, *, name: str | None = None, description: str | None = None, priority: int | None = None
    ) -> ServerRun:
        edit = submitting.edit_of(name, description, priority)
        return ServerRun(self._client, self._client.send("PATCH", self._path(run), edit, http.RunInfo))

    def status(self, run: RunName | None = None, *, match: Words = (), most: int = 1000) -> Status:
        return control.status(_number(run), match=match, most=most, state=self._client)

    def tail(
        self,
        id: str,
        on_output: Callable[[following.Stream, bytes], object],
        *,
        run: RunName | None = None,
        rank: int = 0,
    ) -> Result:
        return following.tail(id, on_output, run=_number(run), rank=rank, state=self._client)

    def pause(self, run: RunName | None = None, *, match: Words = ()) -> Status:
        return control.pause(_number(run), match=match, state=self._client)

    def unpause(self, run: RunName | None = None, *, match: Words = ()) -> Status:
        return control.unpause(_number(run), match=match, state=self._client)

    def stop(self, run: RunName | None = None, *, match: Words = (), at_once: bool = False) -> Status:
        return control.stop(_number(run), match=match, at_once=at_once, state=self._client)

    def diff(
        self,
        before: reading.Source | None = None,
        after: reading.Source | None = None,
        *,
        run: RunName | None = None,
        fail_on: Words | None = None,
    ) -> Diff:
        sides = (self.open_run(side) if isinstance(side, ServerRun) else side for side in (before, after))
        return reading.diff(*sides, run=_number(run), state=self._client, fail_on=fail_on)

    def compare(
        self, before: reading.Source | None = None, after: reading.Source | None = None, **options: Any
    ) -> Comparison:
        return reading.compare(before, after, state=self._client, **options)

    def history(self, id: str) -> History:
        return reading.history(id, state=self._client)

    def flaky(self, *, last: int | None = None) -> FlakyTable:
        return reading.flaky(last=last, state=self._client)

    def bisect(self, id: str | None = None, **options: Any) -> Bisection:
        return bisecting.bisect(id, on=self._client, **options)

    def merge(self, *files: Path, name: str | None = None) -> ServerRun:
        return self.open_run(stored.merge(*files, name=name, state=self._client))

    def fetch(self, run: RunName | None, folder: Path, *, match: Words = ()) -> dict[str, str]:
        return reading.fetch(self.open_run(run), folder, match=match)

    def accept(self, run: RunName | None = None, *, match: Words = (), suite: Suite | None = None) -> list[Accepted]:
        return accepting.accept(self.open_run(run), match=match, suite=suite, state=self._client)

    def share(self, run: RunName, user: str, right: Literal["read", "full"]) -> None:
        scalars.choice(right, Place("the right"), ("read", "full"))
        self._client.send("PUT", self._share_path(run, user), http.ShareGrant(right), object)

    def unshare(self, run: RunName, user: str) -> None:
        self._client.send("DELETE", self._share_path(run, user), None, object)

    def shares(self, run: RunName) -> dict[str, str]:
        """Returns each user's right."""
        return self._client.get(f"{self._path(run)}/shares", dict[str, str])

    def reserve(self, group: str, *users: str) -> None:
        """Keeps a group of workers for these users, and admins. It takes an admin."""
        reservation = http.GroupReservation(escape_surrogates(group), [*map(escape_surrogates, users)])
        self._client.send("PUT", "/reservations", reservation, object)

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

    def _path(self, run: RunName) -> str:
        return f"/runs/{self.open_run(run).number}"

    def _share_path(self, run: RunName, user: str) -> str:
        return f"{self._path(run)}/shares/{quote(http.checked_name(user))}"


@overload
def _number(run: Run | int | None) -> int | None: ...
@overload
def _number(run: RunName | None) -> int | str | None: ...
def _number(run: RunName | None) -> int | str | None:
    if run is None or isinstance(run, str):
        return run
    if isinstance(run, Run):
        return run.number
    return scalars.integer(run, Place("the run's number"))
