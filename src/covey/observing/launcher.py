"""Starts processes under a seccomp filter, from a thread that has the filter.

A fork that installed the filter for itself would cost four times as much as a short task does. The thread must make no
observed call while it holds the GIL, since its slot could then not serve that. So it calls nothing but posix_spawn,
and that through ctypes, which releases the GIL.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from covey.system.seccomp import Filter, Listener

_SETSIGDEF = 0x04
_SETSIGMASK = 0x08
_SETSID = 0x80
_OPAQUE_BYTES = 512  # enough for any C library's posix_spawnattr_t and its like

_libc = ctypes.CDLL(None)


class Launcher:
    """A slot's thread for observed processes. `listener` gets their calls, and is None if the system has refused it."""

    def __init__(self, calls: Iterable[str], default_signals: Iterable[int]) -> None:
        """Raises RuntimeError if no thread can start."""
        self.listener: Listener | None = None
        self._attributes = _attributes(default_signals)
        self._arguments: tuple[object, ...] = ()
        self._environment: Mapping[bytes, bytes] = {}  # the last task's, which the next mostly has too
        self._variables = _strings([])
        self._error = 0
        self._requests = os.pipe()
        self._replies = os.pipe()
        self._poller = select.poll()
        self._poller.register(self._replies[0], select.POLLIN)
        self._thread = threading.Thread(target=self._run, args=[Filter(calls)], daemon=True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the main thread
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.read(self._replies[0], 1)
        if self.listener:
            self._poller.register(self.listener.fd, select.POLLIN)

    def spawn(
        self,
        program: bytes,
        argv: Sequence[bytes],
        environment: Mapping[bytes, bytes],
        streams: Mapping[int, int],
        serve: Callable[["select.poll"], object],
    ) -> int:
        """Starts a process in a new session, and returns its id. Raises OSError.

        `streams` has the descriptor for each of its standard ones. `serve` must serve the listener meanwhile.
        """
        pid = ctypes.c_int()
        actions = ctypes.create_string_buffer(_OPAQUE_BYTES)
        _libc.posix_spawn_file_actions_init(actions)
        for target, source in streams.items():
            _libc.posix_spawn_file_actions_adddup2(actions, source, target)
        if environment != self._environment:
            self._environment = dict(environment)
            self._variables = _strings([name + b"=" + value for name, value in environment.items()])
        self._arguments = ctypes.byref(pid), program, actions, self._attributes, _strings(argv), self._variables
        os.sched_setaffinity(self._thread.native_id or 0, os.sched_getaffinity(0))
        gc.disable()  # or a finalizer might run in the thread
        try:
            os.write(self._requests[1], b"+")
            while not any(fd == self._replies[0] for fd, _ in self._poller.poll()):
                serve(self._poller)
            os.read(self._replies[0], 1)
        finally:
            gc.enable()
            _libc.posix_spawn_file_actions_destroy(actions)
        if self._error:
            raise OSError(self._error, os.strerror(self._error))
        return pid.value

    def _run(self, filter: Filter) -> None:
        posix_spawn = _libc.posix_spawn
        with contextlib.suppress(OSError):
            self.listener = Listener(filter.install())
        while os.write(self._replies[1], b"+") and os.read(self._requests[0], 1):
            self._error = posix_spawn(*self._arguments)


def _attributes(default_signals: Iterable[int]) -> ctypes.Array[ctypes.c_char]:
    attributes = ctypes.create_string_buffer(_OPAQUE_BYTES)
    signals = ctypes.create_string_buffer(_OPAQUE_BYTES)
    _libc.posix_spawnattr_init(attributes)
    _libc.posix_spawnattr_setflags(attributes, _SETSID | _SETSIGDEF | _SETSIGMASK)
    _libc.posix_spawnattr_setsigmask(attributes, signals)
    for number in default_signals:
        _libc.sigaddset(signals, int(number))
    _libc.posix_spawnattr_setsigdefault(attributes, signals)
    return attributes


def _strings(strings: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    """Returns an array that ends with a null pointer."""
    return (ctypes.c_char_p * (len(strings) + 1))(*strings)
