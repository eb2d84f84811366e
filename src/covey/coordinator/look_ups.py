"""Looks tasks up in the cache, and holds those look-ups that must wait for a worker's reply or for digests."""

from collections.abc import Callable

from msgspec import Struct

from covey.coordinator.cache import ResultCache, Undecided
from covey.coordinator.workers import WorkerRegistry
from covey.model.attempt import Attempt
from covey.protocol.slot import ReadsChecked, StartTask, TasksReturned
from covey.protocol.worker import HostProbed
from covey.scheduler import messages as m


class _Waiting(Struct):
    """A look-up that is to be made again: of a task, or of the tests of a listing that has ended."""

    start: m.StartAttempt
    listing: m.AttemptEnded | None
    waits: int
    is_ready: Callable[[], bool] | None


class LookUps:
    """One run's look-ups, of which each slot has at most one `waiting`.

    It calls `start_again` for a task whose look-up can go on, and `end_listing` once a listing's tests are served.
    """

    def __init__(
        self,
        cache: ResultCache,
        registry: WorkerRegistry,
        start_again: Callable[[m.StartAttempt, int], None],
        end_listing: Callable[[m.AttemptEnded], None],
    ) -> None:
        self._cache = cache
        self._registry = registry
        self._start_again = start_again
        self._end_listing = end_listing
        self.waiting: dict[int, _Waiting] = {}

    def of_task(self, start: m.StartAttempt, order: StartTask, waits: int) -> Attempt | None:
        """Returns a hit. Without one, either the look-up is `waiting` or the order is ready to be sent."""
        try:
            return self._cache.look_up(start, order, self._registry.worker_of(start.slot), waits)
        except Undecided as undecided:
            self._wait(start, None, waits, undecided)
            return None

    def of_tests(self, start: m.StartAttempt, listing: m.AttemptEnded, waits: int = 0) -> None:
        try:
            self._cache.serve_tests(listing, self._registry.worker_of(start.slot), waits)
        except Undecided as undecided:
            self._wait(start, listing, waits, undecided)
        else:
            self._end_listing(listing)

    def on_reply(self, reply: HostProbed | ReadsChecked) -> None:
        self._cache.on_reply(self._registry.worker_of(reply.slot), reply)
        self._continue(reply.slot)

    def continue_ready(self) -> None:
        """Goes on with the look-ups whose files have been read by now."""
        for slot in [slot for slot, each in self.waiting.items() if each.is_ready and each.is_ready()]:
            self._continue(slot)

    def give_up(self, slot: int) -> m.AttemptEnded | TasksReturned:
        """Ends a slot's look-up, and returns what comes of its task: the listing's end, or else its return."""
        waiting = self.waiting.pop(slot)
        return waiting.listing or TasksReturned(slot, [waiting.start.task.id])

    def _wait(self, start: m.StartAttempt, listing: m.AttemptEnded | None, waits: int, undecided: Undecided) -> None:
        self.waiting[start.slot] = _Waiting(start, listing, waits + 1, undecided.is_ready)
        if undecided.order:
            self._registry.backend.send(start.slot, undecided.order)

    def _continue(self, slot: int) -> None:
        waiting = self.waiting.pop(slot, None)
        if waiting and waiting.listing:
            self.of_tests(waiting.start, waiting.listing, waiting.waits)
        elif waiting:
            self._start_again(waiting.start, waiting.waits)
