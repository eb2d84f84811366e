"""The coordinator's connections to agents, with a fake transport and a fake clock."""

import time

import pytest
from msgspec import msgpack

from covey.backends.backend import WorkerConnected, WorkerLost
from covey.backends.connections import CHECK_INTERVAL, ClusterRunConfig, ConnectionManager
from covey.backends.transport import ConnectionClosed, DataReceived, WorkersListed
from covey.model.task import Resources
from covey.model.worker import HostInfo, WorkerConfig
from covey.protocol import worker as p
from covey.system.ipc import FrameDecoder, frame
from covey.worker.agent import Heartbeat

TIMEOUT = 20.0


class FakeCluster:
    """The Transport and the clock of a ConnectionManager. The test plays the agents."""

    def __init__(self):
        self.now = 100.0
        self.addresses = {}
        self.sent = {}
        self.disconnected = []
        config = ClusterRunConfig(
            root=b"/", users_folder=b"/", defaults=WorkerConfig(), ship=True, heartbeat_timeout=TIMEOUT
        )
        self.manager = ConnectionManager(self, config, clock=lambda: self.now)

    def connect(self, connection, address):
        self.addresses[connection] = address

    def send(self, connection, data):
        self.sent.setdefault(connection, []).extend(FrameDecoder(msgpack.Decoder(p.ToAgent)).feed(data))

    def disconnect(self, connection):
        self.disconnected.append(connection)

    def receive_from(self, connection, message):
        self.manager.handle([DataReceived(connection, frame(message))])

    def advance(self, seconds):
        for _ in range(round(seconds / CHECK_INTERVAL)):
            self.now += CHECK_INTERVAL * 1.0001
            self.manager.handle([])

    def shake_hands(self, connection, name="a"):
        self.receive_from(connection, p.Version(p.version()))
        info = HostInfo("", "", "", Resources(cpus=2), 0)
        self.receive_from(connection, p.WorkerReady(name, info, {}, False, False, time.time(), [], []))

    def workers(self):
        return [event.worker for event in self.manager.events if isinstance(event, WorkerConnected)]

    def losses(self):
        return [event.reason for event in self.manager.events if isinstance(event, WorkerLost)]


@pytest.fixture
def listed():
    """A cluster with one worker, whose agent has been started and has not spoken."""
    cluster = FakeCluster()
    cluster.manager.handle([WorkersListed(["tcp://a:1"])])
    return cluster


@pytest.fixture
def connected(listed):
    listed.shake_hands(1)
    return listed


def test_the_handshake_configures_the_worker_and_opens_the_run(connected):
    assert [type(message) for message in connected.sent[1]] == [p.ConfigureWorker, p.OpenRun]


def test_a_worker_is_pending_until_it_has_described_itself(listed):
    assert listed.manager.pending == {"tcp://a:1"}
    listed.shake_hands(1)
    assert not listed.manager.pending


def test_a_silent_worker_is_lost_after_the_timeout_and_no_sooner(connected):
    connected.advance(TIMEOUT - 0.2)
    assert connected.losses() == []
    connected.advance(0.4)
    assert connected.losses() == ["is lost: nothing was heard of it for 20s"]


def test_a_worker_that_never_speaks_is_left_out(listed):
    listed.advance(TIMEOUT + 0.2)
    assert listed.losses() == ["is left out: nothing was heard of it for 20s; is its port open?"]


def test_pings_keep_a_worker_for_ever(connected):
    for _ in range(20):
        connected.advance(TIMEOUT / 2)
        connected.receive_from(1, p.Ping(connected.now))
    assert connected.losses() == []


def test_a_suspended_coordinator_loses_no_worker(connected):
    connected.manager.set_suspended(True)
    connected.advance(10 * TIMEOUT)
    connected.manager.set_suspended(False)
    connected.advance(TIMEOUT / 2)
    assert connected.losses() == []


def test_a_responsive_worker_that_leaves_is_lost_at_once(connected):
    connected.manager.handle([WorkersListed([])])
    connected.advance(0.5)
    assert connected.losses() == ["is lost: it has left the cluster"]


def test_a_worker_that_leaves_after_falling_silent_gets_its_whole_timeout(connected):
    connected.advance(TIMEOUT / 2)
    connected.manager.handle([WorkersListed([])])
    connected.advance(TIMEOUT / 2 - 0.2)
    assert connected.losses() == []


def test_a_worker_whose_agent_died_comes_back_with_its_name_and_new_slots(connected):
    connected.manager.handle([ConnectionClosed(1, "its agent ended")])
    connected.advance(2)
    connected.shake_hands(2)
    assert [(worker.name, worker.slots) for worker in connected.workers()] == [("a", range(2)), ("a", range(2, 4))]


def test_an_agent_of_another_version_is_not_started_again(listed):
    listed.receive_from(1, p.Version("0.0.1"))
    listed.advance(5)
    assert list(listed.addresses) == [1]
    assert listed.losses() == [f"is left out: it has covey 0.0.1, and this is {p.version()}"]


def test_two_workers_with_one_name_get_two():
    cluster = FakeCluster()
    cluster.manager.handle([WorkersListed(["tcp://a:1", "tcp://a:2"])])
    cluster.shake_hands(1)
    cluster.shake_hands(2)
    assert [worker.name for worker in cluster.workers()] == ["a", "a#2"]


@pytest.mark.parametrize(("silent_for", "wait"), [(0, 8), (TIMEOUT / 2, 1)])
def test_closing_waits_only_briefly_for_a_silent_worker(connected, silent_for, wait):
    connected.advance(silent_for)
    connected.manager.begin_closing()
    connected.advance(wait - 0.2)
    assert connected.disconnected == []
    connected.advance(0.4)
    assert connected.disconnected == [1]


@pytest.mark.parametrize("delay", [0, 1, 5, 13])
def test_an_agent_is_dead_before_its_tasks_run_elsewhere_however_late_its_last_ping_arrived(connected, delay):
    heartbeat = Heartbeat(TIMEOUT)
    ping = heartbeat.ping(connected.now)
    connected.advance(delay)
    connected.receive_from(1, ping)
    heartbeat.renew(connected.sent[1][-1].sent)
    while not connected.losses():
        connected.advance(CHECK_INTERVAL)
    assert heartbeat.stop_at < heartbeat.kill_at < connected.now


def test_an_agent_pings_ten_times_within_a_timeout():
    heartbeat = Heartbeat(TIMEOUT)
    assert sum(bool(heartbeat.ping(tenth / 10)) for tenth in range(200)) == 10


def test_an_old_echo_does_not_shorten_an_agents_time():
    heartbeat = Heartbeat(TIMEOUT)
    heartbeat.renew(50)
    heartbeat.renew(40)
    assert heartbeat.stop_at == 64


def test_an_agent_waits_for_ever_for_a_suspended_coordinator():
    heartbeat = Heartbeat(TIMEOUT, is_suspended=True)
    heartbeat.renew(50)
    assert heartbeat.kill_at == float("inf")
