"""Passes a run's events to its listener, and collects from them what the store is to know of the workers."""

from covey.coordinator.control import Control
from covey.model.events import DeviceChanged, Event, Listener, RunStarted, WorkerJoined, WorkerLeft
from covey.model.text import join_truncated

DEVICE_FAILED = "set aside"  # the `state` of such a DeviceChanged


class EventPublisher:
    """The only caller of a run's listener. If the listener raises, this stops the run and keeps the `error`."""

    def __init__(self, listener: Listener | None, control: Control) -> None:
        self._listener = listener
        self._control = control
        self.error: BaseException | None = None
        self.warnings: dict[str, None] = {}  # an ordered set
        self.peak_slots = 0
        self._slots: dict[str, int] = {}
        self._early: list[Event] | None = []

    def begin(self, started: RunStarted) -> None:
        """Delivers the first event, and then those that were emitted before it."""
        early, self._early = self._early or [], None
        for event in (started, *early):
            self.deliver(event)

    def warn(self, *warnings: str) -> None:
        self.warnings |= dict.fromkeys(warnings)

    def emit(self, event: Event) -> None:
        if type(event) is WorkerJoined:
            self._slots[event.name] = event.slots
            self.peak_slots = max(self.peak_slots, sum(self._slots.values()))
            if event.lacks:
                self.warn(f"{event.name} lacks {join_truncated(event.lacks)}, and got no task that names it")
        elif type(event) is WorkerLeft:
            self._slots.pop(event.name, None)
            self.warn(f"{event.name} {event.reason}")
        elif type(event) is DeviceChanged and event.state == DEVICE_FAILED:
            self.warn(f"the device {event.name} is set aside: {event.note}")
        if self._early is None:
            self.deliver(event)
        else:
            self._early.append(event)

    def deliver(self, event: Event) -> None:
        """Calls the listener. An event of a task needs no more, since it comes after `begin`."""
        if not self._listener:
            return
        try:
            self._listener(event)
        except BaseException as error:  # raised again once the tasks are stopped and their results stored
            self._listener = None
            self.error = error
            self._control.stop(f"the event listener raised {type(error).__name__}")
