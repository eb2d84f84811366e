"""Starts a task's processes under observation, serves their calls, and reports what they have read."""

import functools
import os
import select
import signal
from collections.abc import Callable, Mapping
from typing import Protocol

from covey.files.digests import DigestCache
from covey.files.inputs import Uncacheable
from covey.model.attempt import Attempt
from covey.model.reads import Observation, Observed
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict
from covey.observing.calls import HANDLERS, CallDecoder, Disturbed
from covey.observing.paths import Look, PathTracker
from covey.observing.report import Places, ReadReporter
from covey.system.processes import send_signal
from covey.system.seccomp import Filter, Listener

_CALLS_PER_TURN = 256  # after which the slot looks at its clock again
_WAIT_FOR_NEXT_CALL_MS = 20
_NOT_DUE_TO_A_CALL = (Verdict.PASS, Verdict.TIMEOUT, Verdict.CANCELLED)

_sent_read_sets: set[str] = set()
"""The sets that this slot has sent to its coordinator."""


class EventLoop(Protocol):
    """The slot's loop, which calls a handler whenever its descriptor is ready."""

    poller: "select.poll"

    def watch(self, fd: int, handler: Callable[[], None]) -> None: ...

    def unwatch(self, fd: int) -> None: ...

    def abort(self, reason: str) -> None: ...


@functools.cache
def _filter() -> Filter:
    return Filter(HANDLERS)


class Observer:
    """The observer of one attempt, or of all the tests that an adapter runs. It has one process tree at a time."""

    def __init__(self, order: Observation, places: Callable[[], Places], digests: DigestCache, loop: EventLoop) -> None:
        """`places` is called once the attempt has its folders."""
        self._order = order
        self._make_places = places
        self._digests = digests
        self._loop = loop
        self._listener: Listener | None = None
        self._own_poller = select.poll()  # of the listener alone
        self._has_started = False
        self._has_missed_a_call = False
        self._disturbance = ""

    @functools.cached_property
    def _places(self) -> Places:
        return self._make_places()

    @functools.cached_property
    def _paths(self) -> PathTracker:
        places = self._places
        return PathTracker(
            self._digests, places.workspace + places.checkout, places.is_private, self._order.is_for_cache
        )

    @functools.cached_property
    def _decoder(self) -> CallDecoder:
        return CallDecoder(self._paths)

    @functools.cached_property
    def _reporter(self) -> ReadReporter:
        return ReadReporter(self._paths, self._places, self._digests, _sent_read_sets)

    def note_lookup(self, path: bytes) -> None:
        """Notes a path that the slot itself has looked for on the task's behalf."""
        self._paths.look(os.getpid(), path, Look.PRESENCE)

    def note_search(self, name: bytes, environment: Mapping[bytes, bytes], cwd: bytes) -> None:
        """Notes the slot's search for a program on PATH."""
        for folder in environment.get(b"PATH", os.defpath.encode()).split(b":"):
            path = os.path.join(cwd, folder, name)
            self.note_lookup(path)
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return

    def start(self, execute: Callable[[], object]) -> int:
        """Forks a process that calls `execute`, and returns its id once that has called exec. Raises OSError."""
        self.close()
        pid, fd, progress = _filter().fork(execute)
        self._has_started = fd is not None
        if fd is None:
            self._paths.refuse("the system did not let covey observe it")
        with progress:
            waiting = select.poll()
            waiting.register(progress, select.POLLIN)
            if fd is not None:
                self._listener = Listener(fd)
                self._own_poller = select.poll()
                self._own_poller.register(fd, select.POLLIN)
                self._loop.watch(fd, self._serve)
                waiting.register(fd, select.POLLIN)
            while self._listener and waiting.poll() == [(fd, select.POLLIN)]:
                self._listener.serve(self._on_call)
            failure = progress.recv(16)
        if failure:
            os.waitpid(pid, 0)
            raise OSError(int(failure), os.strerror(int(failure)))
        return pid

    def close(self) -> None:
        """Stops serving. Its processes must be gone, since their calls would fail."""
        if listener := self._listener:
            self._has_missed_a_call |= listener.has_missed_a_call
            self._listener = None
            self._loop.unwatch(listener.fd)
            os.close(listener.fd)

    def report(self, order: Observation, attempt: Attempt, is_whole: bool) -> Observed:
        """Gives an attempt its reads. `is_whole` says that no process has run ahead of it, for a later test."""
        observed = Observed(
            disturbance=escape_surrogates(self._disturbance), is_always_disturbed=bool(self._disturbance)
        )
        if not self._has_started or attempt.verdict is Verdict.CANCELLED:
            observed.obstacle = "none of its processes was observed"
            return observed
        observed.is_complete = True
        if listener := self._listener:
            self._has_missed_a_call |= listener.has_missed_a_call
            listener.has_missed_a_call = False
        doubt = "a signal interrupted one of its calls" if self._has_missed_a_call else ""
        if attempt.verdict not in _NOT_DUE_TO_A_CALL and not observed.disturbance:
            is_filtered = self._decoder.uses_seccomp and attempt.verdict.red
            observed.disturbance = doubt or ("it has a seccomp filter of its own" if is_filtered else "")
        self._has_missed_a_call &= not is_whole
        try:
            attempt.reads = self._reporter.report(order, observed)
        except (Uncacheable, OSError) as error:
            self._paths.refuse(str(error))
        observed.obstacle = escape_surrogates(self._paths.obstacle or self._decoder.sockets.obstacle or doubt)
        return observed

    def _serve(self) -> None:
        """Serves calls for as long as the slot has nothing else to do."""
        listener = self._listener
        assert listener
        only_a_call = [(listener.fd, select.POLLIN)]
        ready = self._own_poller.poll(0)
        if ready and ready != only_a_call:  # its processes are gone
            self.close()
            return
        poll = self._loop.poller.poll
        for _ in range(_CALLS_PER_TURN):
            if ready != only_a_call:
                return
            listener.serve(self._on_call)
            ready = poll(_WAIT_FOR_NEXT_CALL_MS)

    def _on_call(self, pid: int, number: int, arguments: tuple[int, ...]) -> None:
        try:
            self._decoder.on_call(pid, number, arguments)
        except Disturbed as disturbed:
            self._disturbance = str(disturbed)
            send_signal([pid], signal.SIGKILL)
            self._loop.abort(self._disturbance)
        except Uncacheable as error:
            self._paths.refuse(str(error))
