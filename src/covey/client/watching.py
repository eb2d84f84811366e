"""Follows a server's run to its end, through lost connections and the server's restarts."""

import contextlib
import threading
import time
from collections.abc import Callable

import httpx

from covey.client.connection import Unreachable
from covey.client.runs import ServerClient, ServerRun
from covey.coordinator.control import Control, pending_events
from covey.coordinator.events import Listener
from covey.model.control import ControlRequest
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.events import Event, RunStarted, TaskEnded
from covey.protocol.journal import events_in
from covey.scheduler.messages import PauseRequested, StopRequested
from covey.store.run import recorded_results

_SILENCE = httpx.Timeout(20, connect=5)


class Watcher:
    def __init__(self, client: ServerClient, run: ServerRun, listener: Listener, say: Callable[[str], object]) -> None:
        """`say` gets word of the connection."""
        self._client = client
        self._run = run
        self._listener = listener
        self._say = say
        self._offset = "0"
        self._starts = 0
        self._is_resumed = False
        self._is_away = False
        self._seen: set[str] = set()
        self._failure: RunError | None = None

    def watch(self, control: Control) -> ServerRun:
        is_over = threading.Event()
        threading.Thread(target=self._pass_wishes_on, args=(control, is_over), daemon=True).start()
        try:
            while not self._follow():
                if self._failure:
                    raise self._failure
                time.sleep(0.2)
        finally:
            is_over.set()
        run = self._client.run(self._run.number)
        if not self._starts:
            self._listener(RunStarted(run.number, run.tasks, run.slots))
        if self._starts != 1 or run.state == "died":
            self._catch_up(run)
        if run.problem:
            raise RunError(run.problem)
        return run

    def _follow(self) -> bool:
        """Returns whether the run is over."""
        path = f"/runs/{self._run.number}/events"
        offset = self._offset
        try:
            with self._client.stream("GET", path, headers={"Last-Event-ID": offset}, timeout=_SILENCE) as response:
                if self._is_away:
                    self._is_away = False
                    self._say(f"{self._client.url} is back")
                for line in response.iter_lines():
                    field, _, value = line.partition(": ")
                    if line == "event: end":
                        return True
                    if field == "id":
                        offset = value
                    elif field == "data":
                        for event in events_in(value, self._run._origin):
                            self._on_event(event)
                        self._offset = offset
                    elif line.startswith(": waiting: "):
                        self._say(value)
        except Unreachable:
            if not self._is_away:
                self._is_away = True
                self._say(f"lost {self._client.url}, and trying again; run {self._run.number} goes on there")
        return False

    def _on_event(self, event: Event) -> None:
        if type(event) is TaskEnded:
            if event.result.id in self._seen:
                return
            self._seen.add(event.result.id)
        elif type(event) is RunStarted:
            self._starts += 1
            if self._starts > 1:
                return
            self._is_resumed = bool(event.earlier)
        self._listener(event)

    def _catch_up(self, run: ServerRun) -> None:
        """On results that were stored just before a crash, or so long ago that their events are gone."""
        for result in () if self._is_resumed else recorded_results(run):
            self._on_event(TaskEnded(result))

    def _pass_wishes_on(self, control: Control, is_over: threading.Event) -> None:
        wishes = pending_events(control)
        number = self._run.number
        while not is_over.wait(0.05):
            if not wishes:
                continue
            fact = wishes.popleft()
            try:
                with contextlib.suppress(InputError):  # it is over
                    if isinstance(fact, StopRequested):
                        self._client.ask(
                            number, ControlRequest("stop", [], fact.at_once, reason=fact.reason), patience=2
                        )
                    elif isinstance(fact, PauseRequested):
                        self._client.ask(number, ControlRequest("pause" if fact.paused else "unpause"))
            except CoveyError as error:
                self._failure = Unreachable(f"run {number} goes on, since {error}")
