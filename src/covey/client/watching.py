"""Follows a server's run to its end, through lost connections and the server's restarts."""

import threading
import time
from collections.abc import Callable

import httpx

from covey.client.connection import ServerUnreachable
from covey.client.runs import ServerClient, ServerRun
from covey.coordinator.control import Control, pending_events
from covey.model.control import ControlRequest
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.events import Event, Listener, RunStarted, TaskEnded
from covey.protocol.journal import events_in
from covey.scheduler.messages import PauseRequested, StopRequested
from covey.store.run import recorded_results

_STREAM_TIMEOUT = httpx.Timeout(20, connect=5)


class RunWatcher:
    """Passes the events of a server's run to a listener, and each task's end only once."""

    def __init__(
        self, client: ServerClient, run: ServerRun, listener: Listener, on_notice: Callable[[str], object]
    ) -> None:
        """`on_notice` gets a line when the connection is lost or back, or the run waits for something."""
        self._client = client
        self._run = run
        self._listener = listener
        self._on_notice = on_notice
        self._offset = "0"
        self._start_events = 0
        self._is_resumed = False
        self._is_disconnected = False
        self._ended_ids: set[str] = set()
        self._failure: RunError | None = None

    def watch(self, control: Control) -> ServerRun:
        """Returns the run once it is over."""
        is_over = threading.Event()
        threading.Thread(target=self._forward_control_requests, args=(control, is_over), daemon=True).start()
        try:
            while not self._read_events():
                if self._failure:
                    raise self._failure
                time.sleep(0.2)
        finally:
            is_over.set()
        run = self._client.run(self._run.number)
        if not self._start_events:
            self._listener(RunStarted(run.number, run.tasks, run.slots))
        if not self._is_resumed and (self._start_events != 1 or run.state == "died"):
            # Results may have been stored just before a crash, or so long ago that their events are gone.
            for result in recorded_results(run):
                self._on_event(TaskEnded(result))
        if run.problem:
            raise RunError(run.problem)
        return run

    def _read_events(self) -> bool:
        """Reads the event stream until it ends or breaks, and says whether the run is over."""
        path = f"/runs/{self._run.number}/events"
        offset = self._offset
        try:
            with self._client.stream(
                "GET", path, headers={"Last-Event-ID": offset}, timeout=_STREAM_TIMEOUT
            ) as response:
                if self._is_disconnected:
                    self._is_disconnected = False
                    self._on_notice(f"{self._client.url} is back")
                for line in response.iter_lines():
                    field, _, value = line.partition(": ")
                    if line == "event: end":
                        return True
                    if self._failure:
                        return False
                    if field == "id":
                        offset = value
                    elif field == "data":
                        for event in events_in(value, self._run._origin):
                            self._on_event(event)
                        self._offset = offset
                    elif line.startswith(": waiting: "):
                        self._on_notice(value)
        except ServerUnreachable:
            if not self._is_disconnected:
                self._is_disconnected = True
                self._on_notice(f"lost {self._client.url}, and trying again; run {self._run.number} goes on there")
        return False

    def _on_event(self, event: Event) -> None:
        if type(event) is TaskEnded:
            if event.result.id in self._ended_ids:
                return
            self._ended_ids.add(event.result.id)
        elif type(event) is RunStarted:
            self._start_events += 1
            if self._start_events > 1:
                return
            self._is_resumed = bool(event.earlier)
        self._listener(event)

    def _forward_control_requests(self, control: Control, is_over: threading.Event) -> None:
        """Sends the server each stop or pause that the caller asks for."""
        pending = pending_events(control)
        number = self._run.number
        while not is_over.wait(0.05):
            if not pending:
                continue
            try:
                match pending.popleft():
                    case StopRequested(at_once=at_once, reason=reason):
                        request = ControlRequest("stop", at_once=at_once, reason=reason)
                        self._client.control(number, request, retry_for=2)
                    case PauseRequested(paused=paused):
                        self._client.control(number, ControlRequest("pause" if paused else "unpause"))
            except InputError:  # the run is over
                continue
            except CoveyError as error:
                self._failure = ServerUnreachable(f"run {number} goes on, since {error}")
