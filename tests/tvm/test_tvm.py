"""covey's tracker and proxy, with stock TVM and with peers that misbehave."""

import contextlib
import json
import select
import socket
import struct
import subprocess
import sys
import time

import psutil
import pytest
from support import TIMEOUT, require, require_modules, wait_until
from support.boards import free_port

pytestmark = pytest.mark.slow

TRACKER = struct.pack("<i", 0x2F271)
RPC = struct.pack("<i", 0xFF271)
DUPLICATE = struct.pack("<i", 0xFF272)
MISMATCH = struct.pack("<i", 0xFF273)
PING, STOP, PUT, REQUEST, UPDATE_INFO, SUMMARY, PENDING_KEYS = range(1, 8)

CLIENT = """
import sys, numpy, tvm
from tvm import rpc, te
a = te.placeholder((8,), "float32")
tvm.compile(te.create_prim_func([a, te.compute((8,), lambda i: a[i] + 1)]), target="llvm").export_library("k.so")
tracker, proxy = map(int, sys.argv[1:])
def use(session):
    session.upload("k.so")
    x, y = (tvm.runtime.tensor(numpy.full(8, 41, "float32"), session.cpu()) for _ in "xy")
    session.load_module("k.so")["main"](x, y)
    print(int(y.numpy()[7]))
for key in ("direct", "behind") * 2:
    use(rpc.connect_tracker("127.0.0.1", tracker).request(key, session_timeout=60))
use(rpc.connect("127.0.0.1", proxy, key="alone"))
"""


def frame(data):
    return struct.pack("<i", len(data)) + data


class Peer:
    """A connection to a tracker or a proxy, which begins by sending `first`."""

    def __init__(self, port, first):
        self.socket = socket.create_connection(("127.0.0.1", port), TIMEOUT)
        self.socket.sendall(first)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def read(self, size):
        data = b""
        while len(data) < size and (more := self.socket.recv(size - len(data))):
            data += more
        return data

    def frame(self):
        return self.read(struct.unpack("<i", self.read(4))[0])

    def send(self, *request):
        self.socket.sendall(frame(json.dumps(request).encode()))
        return self

    def ask(self, *request):
        return json.loads(self.send(*request).frame())


@pytest.fixture
def processes():
    return []


@pytest.fixture
def serve(project, processes):
    """Starts one of covey's servers, and returns its port."""

    def start(*arguments):
        process = project.start("tvm", *arguments, "--port", "0")
        processes.append(process)
        address = process.stdout.readline().split()[-1]
        assert address.startswith(b"127.0.0.1:")
        return int(address.rpartition(b":")[2])

    yield start
    for process in processes:
        process.terminate()
        outcome = project.finish(process)
        assert (outcome.status, outcome.err.count("\n")) == (143, 1), outcome
        assert "no authentication" in outcome.err


def joined(port):
    peer = Peer(port, TRACKER)
    assert peer.read(4) == TRACKER
    return peer


def queue(port, key="k"):
    with joined(port) as peer:
        return peer.ask(SUMMARY)[1]["queue_info"].get(key, {"free": 0, "pending": 0})


def test_stock_tvm_runs_a_kernel_through_the_tracker_and_the_proxy(project, serve):
    require_modules("tvm_ffi")  # TVM needs it; a search for "tvm" would find this folder
    require("g++")
    tracker = serve("tracker")
    behind = serve("proxy", "--tracker", f"127.0.0.1:{tracker}")
    alone = serve("proxy")
    stock = [sys.executable, "-m", "tvm.exec.rpc_server", "--host", "127.0.0.1"]
    own = free_port()
    servers = [
        subprocess.Popen([*stock, *map(str, words)])
        for words in (
            ["--port", own, "--port-end", own + 1, "--tracker", f"127.0.0.1:{tracker}", "--key", "direct"],
            ["--port", behind, "--through-proxy", "--key", "behind"],
            ["--port", alone, "--through-proxy", "--key", "alone"],
        )
    ]
    try:
        output = subprocess.check_output([sys.executable, "-c", CLIENT, str(tracker), str(alone)], timeout=300)
        assert output.split() == [b"42"] * 5
        wait_until(lambda: queue(tracker, "direct")["free"] == queue(tracker, "behind")["free"] == 1)
        query = [sys.executable, "-m", "tvm.exec.query_rpc_tracker", "--host", "127.0.0.1", "--port", str(tracker)]
        rows = [line.split() for line in subprocess.check_output(query, text=True).splitlines()]
        assert ["direct", "1", "1", "0"] in rows
        assert ["behind", "1", "1", "0"] in rows
    finally:
        for server in servers:
            for process in [*psutil.Process(server.pid).children(True), server]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            server.wait()
    wait_until(lambda: not queue(tracker, "direct")["free"] and not queue(tracker, "behind")["free"])


@pytest.fixture
def port(serve):
    """A tracker's."""
    return serve("tracker")


def greeted(port, greeting):
    """Returns a connection to a proxy."""
    return Peer(port, RPC + frame(greeting.encode()))


def test_priority_then_arrival_decides_who_holds_a_server(port):
    clients = {}
    for user, priority in (("low", 1), ("first", 5), ("second", 5)):
        clients[user] = joined(port).send(REQUEST, "k", user, priority)
        wait_until(lambda: queue(port)["pending"] == len(clients))
    server = joined(port)
    for user in ("first", "second", "low"):
        assert server.ask(PUT, "k", [9091, user], None) == 0
        assert server.ask(PENDING_KEYS) == []
        assert json.loads(clients[user].frame()) == [0, ["127.0.0.1", 9091, user]]
        (held,) = server.ask(SUMMARY)[1]["holders"]
        assert held["holder"].startswith(f"{user}@127.0.0.1:")


def test_a_server_is_listed_at_the_port_of_its_offer(port):
    server = joined(port)
    assert server.ask(UPDATE_INFO, {"key": "server:k", "addr": [None, "9190"]}) == 0  # as the iOS app does
    server.ask(PUT, "k", [9091, "m"], None)
    assert server.ask(SUMMARY)[1]["server_info"] == [{"key": "server:k", "addr": ["127.0.0.1", 9091]}]


def test_status_shows_the_holder(project, port):
    with joined(port) as server, joined(port) as client:
        server.ask(PUT, "k", [9091, "m"], None)
        client.ask(REQUEST, "k", "", 1)
        assert "has 127.0.0.1:9091" in project.covey("tvm", "status", f"127.0.0.1:{port}").out


def test_a_request_to_stop_is_refused(port):
    with joined(port) as peer:
        assert peer.ask(STOP, "guess") == -1
        assert peer.ask(PING) == 0


@pytest.fixture
def offering(port):
    """The connection of a server that has one offer at the tracker."""
    with joined(port) as server:
        assert server.ask(PUT, "k", [1, "no-colon"], None) == 0
        yield server


@pytest.mark.parametrize("nonsense", [b"\xff" * 8, frame(b"[3, 1]"), frame(b"{")])
def test_nonsense_harms_no_other_connection(port, offering, nonsense):
    with Peer(port, TRACKER + nonsense) as peer:
        assert peer.read(5) == TRACKER
    assert queue(port)["free"] == 1


def test_a_client_that_leaves_waits_no_more(port):
    with joined(port).send(REQUEST, "k", "", 1):
        wait_until(lambda: queue(port)["pending"])
    wait_until(lambda: not queue(port)["pending"])


@pytest.mark.parametrize("waits_for_the_grant", [False, True])
def test_a_grant_that_was_never_read_is_taken_back(port, processes, offering, waits_for_the_grant):
    for _ in range(3):
        with joined(port).send(REQUEST, "k", "", 1) as client:
            if waits_for_the_grant:
                assert select.select([client.socket], [], [], TIMEOUT)[0]
        while b"no longer" in (line := processes[0].stdout.readline()):
            pass
        assert b" holds k " in line
        wait_until(lambda: queue(port)["free"] == 1)


def test_a_grant_that_was_read_stays_held_when_its_client_leaves(port, offering):
    with joined(port) as client:
        assert client.ask(REQUEST, "k", "", 1)[0] == 0
    time.sleep(0.5)  # nothing is to happen; the tracker waits 0.2 s for a reset
    assert queue(port)["free"] == 0


def test_a_server_that_leaves_takes_its_offer_along(port, offering):
    assert queue(port)["free"] == 1
    offering.socket.close()
    wait_until(lambda: queue(port)["free"] == 0)


def test_a_server_that_has_stopped_polling_is_not_handed_out_until_it_polls(port, offering):
    offering.ask(PENDING_KEYS)
    wait_until(lambda: not queue(port)["free"])
    client = joined(port).send(REQUEST, "k", "", 1)
    wait_until(lambda: queue(port)["pending"])
    assert offering.ask(PENDING_KEYS) == []
    assert json.loads(client.frame())[1][2] == "no-colon"


def pair(port, greetings=("client:k -timeout=3", "server:k")):
    """Connects two peers to a proxy in this order, and checks that each gets the other's greeting."""
    peers = [greeted(port, greeting) for greeting in greetings]
    for peer, greeting in zip(peers, greetings[::-1], strict=True):
        assert (peer.read(4), peer.frame()) == (RPC, greeting.encode())
    return peers


@pytest.mark.parametrize("greetings", [("client:k -timeout=3", "server:k"), ("server:k", "client:k -timeout=3")])
def test_the_proxy_pairs_in_either_order(serve, greetings):
    first, second = pair(serve("proxy"), greetings)
    first.socket.sendall(b"ping")
    assert second.read(4) == b"ping"


def test_the_proxy_passes_on_all_that_a_peer_sent_before_it_left(serve):
    client, server = pair(serve("proxy"))
    with server:
        server.socket.sendall(b"x" * 100_000)
    assert client.read(100_001) == b"x" * 100_000


def test_the_proxy_forgets_a_server_that_has_left(serve):
    port = serve("proxy")
    with greeted(port, "server:k") as leaving:
        leaving.socket.shutdown(socket.SHUT_WR)
        leaving.read(5)  # returns once the proxy has closed its end
    pair(port)


def test_the_proxy_refuses_a_second_server_with_the_same_key(serve):
    port = serve("proxy")
    with greeted(port, "server:k"):
        assert greeted(port, "neither:k").read(5) == MISMATCH  # by now the proxy has read the earlier greeting
        assert greeted(port, "server:k").read(5) == DUPLICATE


def test_the_proxy_offers_an_unused_grant_again_under_a_new_key(serve, port):
    proxy = serve("proxy", "--tracker", f"127.0.0.1:{port}")
    server = greeted(proxy, "server:g")
    client = joined(port)
    stale, fresh = (client.ask(REQUEST, "g", "", 1)[1] for _ in range(2))
    assert fresh[:2] == ["127.0.0.1", proxy]
    assert fresh[2].startswith("g:")
    assert greeted(proxy, f"client:{stale[2]}").read(5) == MISMATCH
    assert greeted(proxy, f"client:{fresh[2]}").read(4) == server.read(4) == RPC
