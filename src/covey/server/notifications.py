"""Tells the destinations that an admin has configured when runs end. The catalogue queues the notifications."""

import asyncio
import os
import time

from covey.model.errors import CoveyError, InputError
from covey.protocol import http
from covey.server.errors import RequestError, log
from covey.server.index import SERVER_USER, RunIndex
from covey.server.job_connection import start_job
from covey.server.job_protocol import Notified, Notify
from covey.server.state import ServerState
from covey.suite.files import read_toml

_RETRY_DELAYS = (2, 30, 300, 1800, 7200, 21600)  # seconds; after the last, a message has failed for good
_POLL_INTERVAL = 0.5
_TIMEOUT = 300
_MAX_CONCURRENT = 4
_DUE = """SELECT run, destination, occasion, url, attempts FROM notifications JOIN runs ON number = run
    WHERE state IN ('waiting', 'retrying') AND due <= ? AND ended IS NOT NULL ORDER BY due LIMIT ?"""
_KNOWN = """SELECT run FROM notifications JOIN runs ON number = run
    WHERE destination = ? AND owner = ? AND state IN ('sent', 'not needed')"""


def read_destinations(path: str) -> dict[str, str]:
    """Returns the Apprise URLs in an admin's file, by name. No message repeats one, since they hold secrets."""
    import apprise

    destinations = {}
    for name, given in read_toml(path, "the destinations")[0].items():
        if not isinstance(given, str) or len(apprise.Apprise(given)) != 1:
            raise InputError(f"{path}: {name} is not one URL that Apprise knows, such as slack://... or mailto://...")
        destinations[name] = given
    return destinations


class Notifier:
    """Sends a server's notifications. One may arrive twice if the server is killed while it is being sent."""

    def __init__(self, state: ServerState, destinations: dict[str, str]) -> None:
        self._state = state
        self._query = state.catalogue.query
        self._index = RunIndex(state.catalogue)
        self._destinations = destinations

    def check(self, names: list[str]) -> None:
        for name in names:
            if name not in self._destinations:
                raise RequestError(http.no_destination(name, self._destinations))

    async def run_forever(self) -> None:
        while True:
            try:
                await asyncio.gather(*(self._send(*row) for row in self._query(_DUE, (time.time(), _MAX_CONCURRENT))))
            except (CoveyError, OSError) as error:
                log(error)
            await asyncio.sleep(_POLL_INTERVAL)

    async def _send(self, number: int, destination: str, occasion: http.Occasion, url: str, attempts: int) -> None:
        """Makes one attempt at a notification, and stores its outcome and when the next attempt is due."""
        problem = ""
        try:
            state = "sent" if await self._send_in_job(number, destination, occasion, url) else "not needed"
        except (CoveyError, OSError) as error:
            problem = str(error) or "it took too long"
            state = "retrying" if attempts < len(_RETRY_DELAYS) else "failed"
            log(f"run {number}: cannot notify {destination} ({state}): {problem}")
        due = time.time() + _RETRY_DELAYS[min(attempts, len(_RETRY_DELAYS) - 1)]
        # If the run was resumed meanwhile, its notification stays waiting for the new end.
        update = """UPDATE notifications SET state = ?, attempts = ?, due = ?, problem = ?
            WHERE run = ? AND destination = ? AND (SELECT ended FROM runs WHERE number = run) IS NOT NULL"""
        self._query(update, (state, attempts + 1, due, problem, number, destination))

    async def _send_in_job(self, number: int, destination: str, occasion: http.Occasion, url: str) -> bool:
        """Has a job send the notification, and returns whether it was needed."""
        if destination not in self._destinations:
            raise InputError("the server no longer has this destination")
        entry = self._index.entry(SERVER_USER, number)
        store = os.fsencode(self._state.store_folder(entry.owner))
        known = [run for (run,) in self._query(_KNOWN, (destination, entry.owner))]
        order = Notify(
            store=store,
            number=number,
            name=entry.name,
            owner=entry.owner_name,
            url=url,
            occasion=occasion,
            address=self._destinations[destination],
            known_runs=known,
        )
        async with start_job(order) as job:
            return (await asyncio.wait_for(job.expect(Notified), _TIMEOUT)).was_needed
