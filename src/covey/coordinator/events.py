"""Hands events to the listener, and keeps from them what the store is to know of the workers."""

from collections.abc import Callable

from covey.coordinator.control import Control
from covey.model.events import DeviceChanged, Event, RunStarted, WorkerJoined, WorkerLeft
from covey.model.text import join_truncated

Listener = Callable[[Event], object]


class EventPublisher:
    def __init__(self, listener: Listener | None, control: Control) -> None:
        self._listener = listener
        self._control = control
        self.error: BaseException | None = None
        self.warnings: dict[str, None] = {}
        self.most_slots = 0
        self._slots: dict[str, int] = {}
        self._early: list[Event] | None = []

    def begin(self, started: RunStarted) -> None:
        """It is the first event, whatever has happened before."""
        early = self._early or []
        self._early = None
        for event in (started, *early):
            self._deliver(event)

    def tell(self, event: Event) -> None:
        if type(event) is WorkerJoined:
            self._slots[event.name] = event.slots
            self.most_slots = max(self.most_slots, sum(self._slots.values()))
            if event.lacks:
                self.warnings[f"{event.name} lacks {join_truncated(event.lacks)}, and got no task that names it"] = None
        elif type(event) is WorkerLeft:
            self._slots.pop(event.name, None)
            self.warnings[f"{event.name} {event.reason}"] = None
        elif type(event) is DeviceChanged and event.state == "set aside":
            self.warnings[f"the device {event.name} is set aside: {event.note}"] = None
        if self._early is None:
            self._deliver(event)
        else:
            self._early.append(event)

    def _deliver(self, event: Event) -> None:
        if not self._listener:
            return
        try:
            self._listener(event)
        except BaseException as error:  # raised again once the tasks are stopped and their results kept
            self._listener = None
            self.error = error
            self._control.stop(f"the event listener raised {type(error).__name__}")
