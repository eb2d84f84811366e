"""Starts a task's processes under observation, serves their calls, and reports what they have read."""

import errno
import functools
import os
import re
import select
import signal
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from covey.files.digests import DigestCache
from covey.files.inputs import Uncacheable
from covey.model.attempt import Attempt, Contents
from covey.model.reads import Observation, Observed
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict
from covey.observing.calls import HANDLERS, CallDecoder
from covey.observing.launcher import Launcher
from covey.observing.paths import Look, PathTracker
from covey.observing.places import Places
from covey.observing.report import ReadReporter
from covey.system.processes import send_signal
from covey.system.seccomp import Listener
from covey.system.signals import IGNORED_BY_PYTHON

if TYPE_CHECKING:
    from covey.system.sandbox import Sandbox

_MAX_CALLS_AT_ONCE = 1000  # after which the slot looks at its clock again
_NOTABLE_SHARE = 0.05  # if serving calls took more of a task's time, a timeout may be due to that
_NOT_DUE_TO_A_CALL = (Verdict.PASS, Verdict.TIMEOUT, Verdict.CANCELLED)  # an interrupted call causes none of these
_INTERRUPTION = re.compile(rb"[Ii]nterrupted system call|EINTR|InterruptedError|kind: Interrupted")

_sent_read_sets: set[str] = set()
"""The sets that this slot has sent to its coordinator."""


class EventLoop(Protocol):
    """The slot's loop, which calls a handler whenever its descriptor is ready."""

    poller: "select.poll"

    def watch(self, fd: int, handler: Callable[[], None]) -> None: ...

    def unwatch(self, fd: int) -> None: ...

    def abort(self, reason: str) -> None: ...


@functools.cache
def _launcher() -> Launcher:
    return Launcher(HANDLERS, IGNORED_BY_PYTHON)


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
        self._serving_seconds = 0.0  # since the last report

    @functools.cached_property
    def _places(self) -> Places:
        return self._make_places()

    @functools.cached_property
    def _paths(self) -> PathTracker:
        return PathTracker(self._digests, self._places, self._order.is_for_cache)

    @functools.cached_property
    def _decoder(self) -> CallDecoder:
        own_folders = self._places.checkout, *self._places.copies
        return CallDecoder(self._paths, own_folders, self._on_disturbed)

    @functools.cached_property
    def _reporter(self) -> ReadReporter:
        return ReadReporter(self._paths, self._places, self._digests, _sent_read_sets)

    def use_sandbox(self, sandbox: "Sandbox") -> None:
        self._paths.sandbox = sandbox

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

    def spawn(
        self,
        program: bytes,
        argv: list[bytes],
        environment: Mapping[bytes, bytes],
        streams: Mapping[int, int],
        programs_before: int,
    ) -> int:
        """Starts a process in a new session, with these descriptors as its standard ones. Raises OSError.

        Its first `programs_before` programs only make a sandbox, so their calls do not count.
        """
        self.close()
        self._decoder.skip_until_program(programs_before)
        try:
            launcher = _launcher()
        except RuntimeError:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
        listener = self._listener = launcher.listener
        self._has_started = bool(listener)
        if listener:
            listener.restart()
            self._own_poller.register(listener.fd, select.POLLIN)
            self._loop.watch(listener.fd, self._serve)
        return launcher.spawn(program, argv, environment, streams, self._serve_calls)

    def close(self) -> None:
        """Stops serving. Its processes must be gone, since their calls would wait for ever."""
        if listener := self._listener:
            self._has_missed_a_call |= listener.has_missed_a_call
            self._listener = None
            self._loop.unwatch(listener.fd)

    def report(self, order: Observation, attempt: Attempt, contents: Contents, is_whole: bool) -> Observed:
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
        is_in_doubt = self._has_missed_a_call and not self._decoder.signal_handlers.are_harmless
        doubt = "a signal interrupted one of its calls" if is_in_doubt else ""
        if attempt.verdict not in _NOT_DUE_TO_A_CALL and not observed.disturbance:
            # Without a sign that this was the cause, a second start would be a retry that hides a real failure.
            if doubt and _tells_of_interruption(attempt, contents):
                observed.disturbance = doubt
            elif self._decoder.uses_seccomp and attempt.verdict.red:
                observed.disturbance = "it has a seccomp filter of its own"
            elif doubt:
                attempt.notes.append(f"{doubt} while covey observed it; if that is the cause, give it rerun = false")
        if attempt.verdict is Verdict.TIMEOUT and self._serving_seconds > attempt.seconds * _NOTABLE_SHARE:
            observed.disturbance = observed.disturbance or "observing has slowed it, and it timed out"
        self._serving_seconds = 0.0
        self._has_missed_a_call &= not is_whole
        try:
            attempt.reads = self._reporter.report(order, observed)
        except (Uncacheable, OSError) as error:
            self._paths.mark_uncacheable(str(error))
        observed.obstacle = escape_surrogates(self._paths.obstacle or self._decoder.sockets.obstacle or doubt)
        return observed

    def _serve(self) -> None:
        """Serves calls for as long as the slot has nothing else to do."""
        if self._own_poller.poll(0):  # the caller's poll may be old, and receiving would then wait
            self._serve_calls(self._loop.poller)

    def _serve_calls(self, poller: "select.poll") -> None:
        assert self._listener
        started = time.thread_time()
        self._decoder.begin_serving()
        self._listener.serve(self._decoder.handler(), poller, _MAX_CALLS_AT_ONCE)
        self._decoder.end_serving()
        self._serving_seconds += time.thread_time() - started

    def _on_disturbed(self, pid: int, cause: str) -> None:
        self._disturbance = cause
        send_signal([pid], signal.SIGKILL)
        self._loop.abort(cause)


def _tells_of_interruption(attempt: Attempt, contents: Contents) -> bool:
    """Says whether an attempt's reason or output names EINTR."""
    outputs = [contents.get(output.digest, b"") for output in (attempt.stdout, attempt.stderr) if output]
    return any(map(_INTERRUPTION.search, [attempt.reason.encode(), *outputs]))
