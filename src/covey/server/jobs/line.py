"""A job's end of its line to the server. A job does not outlive that line."""

import os
import queue
import signal
import socket
import threading
import traceback

from msgspec import msgpack

from covey.backends.backend import ClusterLost
from covey.backends.cluster import ClusterBackend
from covey.protocol.fair_share import ReservedGroups, ResourcesGranted
from covey.server.jobs import protocol as j
from covey.system.ipc import Channel
from covey.system.signals import STOP_SIGNALS


class ServerConnection:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._channel: Channel[j.ToJob] = Channel(socket.socket(fileno=fd), msgpack.Decoder(j.ToJob))
        self._speaking = threading.Lock()
        self._attaching = threading.Lock()
        self._backend: ClusterBackend | None = None
        self._early: list[ResourcesGranted | ReservedGroups] = []
        self.heard: queue.SimpleQueue[j.JobOrder | j.PendingRequests] = queue.SimpleQueue()
        for number in STOP_SIGNALS:  # a service manager signals every process
            signal.signal(number, lambda *_: self._channel.connection.shutdown(socket.SHUT_RD))
        threading.Thread(target=self._listen, name="covey-line", daemon=True).start()

    def say(self, message: j.FromJob) -> None:
        with self._speaking:
            self._channel.send(message)

    def attach(self, backend: ClusterBackend) -> None:
        """From now on, what the server says of workers is the backend's news, and its end is the cluster's."""
        with self._attaching:
            self._backend = backend
            for message in self._early:
                backend.post(message)

    def _listen(self) -> None:
        try:
            self._pass_on()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def _pass_on(self) -> None:
        while not self._channel.closed:
            for message in self._channel.receive():
                with self._attaching:
                    if not isinstance(message, ResourcesGranted | ReservedGroups):
                        self.heard.put(message)
                    elif self._backend:
                        self._backend.post(message)
                    else:
                        self._early.append(message)
        with self._attaching:
            if not self._backend:
                os._exit(0)
            self._backend.post(ClusterLost("the server has stopped"))
        self.heard.put(j.PendingRequests([]))
