"""A server's logic in fake time. Its jobs are stand-ins, which a test makes speak the real messages on a real socket."""

import contextlib
import errno
import os
import socket
import time
import uuid

from msgspec import msgpack

import covey
from covey.files.blobs import BlobWriter
from covey.model.control import ControlReply, ControlRequest, Status
from covey.model.request import RunRequest, Selection, SuiteSource
from covey.model.result import TaskRecord
from covey.model.verdict import Verdict
from covey.model.worker import WorkerConfig
from covey.protocol import http
from covey.server import job_connection, job_protocol as j, runs
from covey.server.housekeeping import RetentionPolicy
from covey.server.operations import ServerConfig, ServerOperations
from covey.server.state import ServerState
from covey.server.summary import summarize
from covey.store.database import Database
from covey.store.maintenance import StoreLimits
from covey.store.run import Run
from covey.store.writer import RunWriter, open_uploaded
from covey.suite.plan import Plan
from covey.system.ipc import FrameDecoder, frame, pack

TASKS = 10
"""How many tasks each run has."""
DAY = 86400


class StandInJob:
    """A job's end of its connection, which also stands for its Popen. Like a real one, it ends with its connection."""

    def __init__(self, connection, clock):
        connection.setblocking(False)
        self._connection = connection
        self._clock = clock
        self._frames = FrameDecoder(msgpack.Decoder(j.ToJob))
        self._received = []
        self.has_ended = False
        self.was_killed = False
        self.hangs = False

    @property
    def received(self):
        """All that the server has sent, beginning with the order."""
        with contextlib.suppress(BlockingIOError):
            while not self.has_ended:
                data = self._connection.recv(1 << 16)
                self._received += self._frames.feed(data)
                if not data:
                    if not self.hangs:
                        self.exit()
                    break
        return self._received

    def poll(self):
        self.received  # noqa: B018
        return 0 if self.has_ended else None

    def kill(self):
        self.was_killed = True
        self.exit()

    def exit(self):
        self.has_ended = True
        self._connection.close()

    def send(self, *messages):
        self._connection.sendall(b"".join(map(frame, messages)))
        self._clock.advance()

    def crash(self):
        self.poll()
        self.exit()
        self._clock.advance()

    def accept(self):
        """Enters the run in its store, as a real job does before its first summary."""
        matrix = Plan(covey.Suite("/").axis("n", range(TASKS)).task("t", run="true {n}"), Selection(), {}).matrix
        request = RunRequest(SuiteSource("python"), Selection())
        open_uploaded(self._store(), self.received[0].number, request, matrix, digests=[])
        self.report_progress(passed=0)

    def report_progress(self, passed):
        summary = summarize(Run(self._store(), self.received[0].number))
        summary.summary.state = "running"
        summary.summary.counts = {Verdict.PASS: passed}
        self.send(summary)

    def finish(self):
        """Stores a pass for each task, and says that it is done."""
        writer = RunWriter(self._store(), self.received[0].number, (), lambda _count: None)
        for position in range(TASKS):
            writer.add(TaskRecord(position, f"t[n={position}]", Verdict.PASS), None, None)
        writer.close("", [], 1, 1.0)
        self.send(j.JobDone())

    def _store(self):
        return Database(os.fsdecode(self.received[0].store))


class SimulatedServer:
    """A server's Operations, with the users `owner`, `other` and `admin`, whose jobs and mailboxes are stand-ins."""

    def __init__(self, folder, clock, monkeypatch):
        self.clock = clock
        self.state = ServerState(str(folder), create=True)
        pool = j.ServerWorkers("local", WorkerConfig())
        self.config = ServerConfig(
            pool, True, http.ServerLimits(), RetentionPolicy(runs=100, seconds=90 * DAY, limits=StoreLimits(0))
        )
        self.jobs = []
        """Every job that the server has started."""
        self.can_start_jobs = True
        self.mailbox = []
        """The control requests that have reached a run."""
        self.reply_seconds = 0
        self.reply_error = ""
        monkeypatch.setattr(job_connection, "start_helper", self._start_job)
        monkeypatch.setattr(runs, "send_request", self._reply)
        self._running = contextlib.AsyncExitStack()
        self.start()
        accounts = self.operations.accounts
        self.tokens = {name: accounts.add(name, name == "admin") for name in ("owner", "other", "admin")}
        self.owner, self.other, self.admin = map(accounts.named, self.tokens)

    def start(self):
        self.operations = ServerOperations(self.state, self.config)
        self.clock.run(self._running.enter_async_context(self.operations.running()))
        self.clock.advance()

    def stop(self):
        self.clock.run(self._running.aclose())

    def restart(self):
        self.stop()
        self.start()

    @property
    def job(self):
        """The latest job."""
        return self.jobs[-1]

    def begin_submission(self, user=None, key=None):
        """Returns the task that submits a run, which waits for the run's job."""
        user = user or self.owner
        with contextlib.closing(BlobWriter(os.fsencode(self.state.store(user.id).folder))) as empty_list:
            empty_list.write(pack([]))
            empty_list.commit()
        parts = http.UploadParts(*[empty_list.digest()] * 3)
        submission = http.RunSubmission(key or uuid.uuid4().hex, parts)
        return self.clock.start(self.operations.submit(user, submission, "http://127.0.0.1"))

    def submit(self, user=None):
        """Returns the number of an accepted run, whose job has no mailbox yet."""
        submission = self.begin_submission(user)
        self.job.accept()
        return submission.result().number

    def finished_run(self, user=None):
        number = self.submit(user)
        self.job.finish()
        return number

    def entry(self, number):
        return self.operations.index.entry(self.admin, number)

    def summary(self, number):
        return self.operations.info(self.entry(number)).summary

    def listed(self):
        return sorted(entry.number for entry in self.operations.index.entries(self.admin, None, None, 1000))

    def control(self, number, request):
        status = self.clock.run(self.operations.control_run(self.owner, number, request))
        self.clock.advance()
        return status

    def _start_job(self, _code):
        if not self.can_start_jobs:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        ours, theirs = socket.socketpair()
        self.jobs.append(StandInJob(theirs, self.clock))
        return ours, self.job

    def _reply(self, _folder, number, data):
        """Answers for a run. The status's `unfinished` says which request it answers."""
        self.mailbox.append(msgpack.decode(data, type=ControlRequest))
        time.sleep(self.reply_seconds)
        return msgpack.encode(ControlReply(Status(number, unfinished=len(self.mailbox)), self.reply_error))
