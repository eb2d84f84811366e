"""A job's end of its connection to the server, and the backend by which it reaches the server's workers."""

import contextlib
import os
import queue
import signal
import socket
import threading
import traceback
from collections.abc import Iterator

from msgspec import msgpack
from msgspec.structs import replace

from covey.backends.backend import ClusterLost
from covey.backends.cluster import ClusterBackend
from covey.backends.connections import ClusterRunConfig
from covey.backends.factory import BackendFactory, cluster_factory, heartbeat_timeout
from covey.backends.spec import backend_spec
from covey.client.bundle import SuiteBundle
from covey.client.snapshot import UploadedFileSystem
from covey.model.errors import CoveyError, InputError
from covey.model.request import ISOLATE
from covey.model.worker import SPARE_SLOTS, WorkerConfig
from covey.protocol.fair_share import ReservedGroups, ResourcesGranted
from covey.server import job_protocol as j
from covey.server.confinement import check_devices
from covey.suite.plan import Plan
from covey.system.ipc import Channel
from covey.system.signals import STOP_SIGNALS


class ServerConnection:
    """A job's connection, which a thread reads. The job does not outlive it."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._channel: Channel[j.ToJob] = Channel(socket.socket(fileno=fd), msgpack.Decoder(j.ToJob))
        self._send_lock = threading.Lock()
        self._backend_lock = threading.Lock()
        self._backend: ClusterBackend | None = None
        self._early: list[ResourcesGranted | ReservedGroups] = []  # received before there was a backend
        self.received: queue.SimpleQueue[j.JobOrder | j.PendingRequests] = queue.SimpleQueue()
        for number in STOP_SIGNALS:  # a service manager signals every process
            signal.signal(number, lambda *_: self._channel.connection.shutdown(socket.SHUT_RD))
        threading.Thread(target=self._listen, name="covey-server", daemon=True).start()

    def send(self, message: j.FromJob) -> None:
        with self._send_lock:
            self._channel.send(message)

    @contextlib.contextmanager
    def backend_factory(
        self,
        workers: j.ServerWorkers,
        config: WorkerConfig,
        plan: Plan,
        files: UploadedFileSystem,
        bundle: SuiteBundle | None,
    ) -> Iterator[BackendFactory]:
        """Yields the factory of this job's own agents. Files are always shipped, since none is the server's."""
        config = replace(workers.config.with_defaults(config), reports_interfaces=True)
        run_config = ClusterRunConfig(
            root=plan.root,
            users_folder=bundle.users_folder if bundle else b"/",
            defaults=config,
            wants_gpus=True,
            ship=True,
            heartbeat_timeout=heartbeat_timeout(),
            spare_slots=SPARE_SLOTS,
            files=files,
        )
        with contextlib.ExitStack() as stack:
            try:
                spec = backend_spec(workers.on)
                transport = stack.enter_context(spec.transport(run_config))
            except CoveyError as error:
                raise ClusterLost(str(error)) from None

            def attach(backend: ClusterBackend) -> None:
                """Forwards the server's grants and reservations to the backend, also those that came before it."""
                with self._backend_lock:
                    self._backend = backend
                    for message in (ReservedGroups(config.reserved_groups), *self._early):
                        backend.post(message)

            yield cluster_factory(spec, transport, run_config, bundle.options.wait if bundle else None, attach)

    def _listen(self) -> None:
        try:
            while not self._channel.closed:
                for message in self._channel.receive():
                    self._on_message(message)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        with self._backend_lock:
            if not self._backend:
                os._exit(0)
            self._backend.post(ClusterLost("the server has stopped"))
        self.received.put(j.PendingRequests([]))

    def _on_message(self, message: j.ToJob) -> None:
        with self._backend_lock:
            if not isinstance(message, ResourcesGranted | ReservedGroups):
                self.received.put(message)
            elif self._backend:
                self._backend.post(message)
            else:
                self._early.append(message)


def plan_of(bundle: SuiteBundle, workers: j.ServerWorkers) -> Plan:
    """Returns the plan of an upload, which may be damaged in any way. Raises a CoveyError."""
    if workers.config.is_confined:
        bundle.request.forced[ISOLATE] = 1
    try:
        plan = bundle.plan()
    except CoveyError:
        raise
    except Exception as error:
        raise InputError(f"the server cannot read the suite ({error!r}); use the server's version of covey") from None
    if workers.config.is_confined:
        check_devices(plan.devices)
    return plan
