"""covey's tracker and proxy, with stock TVM and with peers that misbehave."""

import contextlib
import json
import socket
import struct
import subprocess
import sys
import time

import psutil
import pytest
from support import require, require_modules, wait_until
from support.boards import free_port

pytestmark = pytest.mark.slow

TRACKER, RPC = struct.pack("<i", 0x2F271), struct.pack("<i", 0xFF271)
DUPLICATE, MISMATCH = struct.pack("<i", 0xFF272), struct.pack("<i", 0xFF273)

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
    def __init__(self, port, first):
        self.socket = socket.create_connection(("127.0.0.1", port), 20)
        self.socket.sendall(first)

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
def serve(project):
    """Starts one of covey's servers, and returns its port."""
    processes = []

    def start(*arguments):
        processes.append(process := project.start("tvm", *arguments, "--port", "0"))
        address = process.stdout.readline().split()[-1]
        assert address.startswith(b"127.0.0.1:")
        return int(address.rpartition(b":")[2])

    yield start
    for process in processes:
        process.terminate()
        outcome = project.finish(process)
        assert outcome.status == 143 and outcome.err.count("\n") == 1 and "no authentication" in outcome.err, outcome


def joined(port):
    peer = Peer(port, TRACKER)
    assert peer.read(4) == TRACKER
    return peer


def queue(port, key="k"):
    with (peer := joined(port)).socket:
        return peer.ask(6)[1]["queue_info"].get(key, {"free": 0, "pending": 0})


def test_stock_tvm_runs_a_kernel_through_the_tracker_and_the_proxy(project, serve):
    require_modules("tvm")
    require("g++")
    tracker = serve("tracker")
    behind, alone = serve("proxy", "--tracker", f"127.0.0.1:{tracker}"), serve("proxy")
    stock, own = [sys.executable, "-m", "tvm.exec.rpc_server", "--host", "127.0.0.1"], free_port()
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
        assert ["direct", "1", "1", "0"] in rows and ["behind", "1", "1", "0"] in rows
    finally:
        for server in servers:
            for process in [*psutil.Process(server.pid).children(True), server]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            server.wait()
    wait_until(lambda: not queue(tracker, "direct")["free"] and not queue(tracker, "behind")["free"])


def test_priority_then_arrival_decides_and_the_holder_is_shown(project, serve):
    port, clients = serve("tracker"), []
    for user, priority in (("low", 1), ("first", 5), ("second", 5)):
        clients.append(joined(port).send(4, "k", user, priority))
        wait_until(lambda: queue(port)["pending"] == len(clients))
    server = joined(port)
    assert server.send(5, {"key": "server:k", "addr": [None, "9190"]}).frame() == b"0"  # as the iOS app does
    for client, name in zip((clients[1], clients[2], clients[0]), ("first", "second", "low"), strict=True):
        assert server.ask(3, "k", [9091, name], None) == 0 and server.ask(7) == []
        assert json.loads(client.frame()) == [0, ["127.0.0.1", 9091, name]]
        (held,) = server.ask(6)[1]["holders"]
        assert held["holder"].startswith(f"{name}@127.0.0.1:")
    assert server.ask(6)[1]["server_info"] == [{"key": "server:k", "addr": ["127.0.0.1", 9091]}]
    assert "has 127.0.0.1:9091" in project.covey("tvm", "status", f"127.0.0.1:{port}").out
    assert (server.ask(1), server.ask(2, "guess")) == (0, -1)


def test_nonsense_harms_no_other_connection(serve):
    port = serve("tracker")
    with (server := joined(port)).socket:
        assert server.ask(3, "k", [1, "m"]) == 0
        for nonsense in (b"\xff" * 8, frame(b"[3, 1]"), frame(b"{")):
            with (peer := Peer(port, TRACKER + nonsense)).socket:
                assert peer.read(5) == TRACKER
        assert queue(port)["free"] == 1


def test_those_who_leave_take_no_offer_and_leave_none(serve):
    port = serve("tracker")
    with (client := joined(port).send(4, "k", "", 1)).socket:
        wait_until(lambda: queue(port)["pending"])
    wait_until(lambda: not queue(port)["pending"])
    with (server := joined(port)).socket:
        assert server.ask(3, "k", [1, "no-colon"], None) == 0
        for wait in (0, 0, 0, 0.05):
            with (client := joined(port).send(4, "k", "", 1)).socket:
                time.sleep(wait)
            time.sleep(0.05)
            wait_until(lambda: queue(port)["free"] == 1)
        with (client := joined(port)).socket:
            assert client.ask(4, "k", "", 1)[0] == 0
        time.sleep(0.5)
        assert queue(port)["free"] == 0, "that one has read its grant"
        server.ask(3, "k", [1, "again"], None)
    wait_until(lambda: queue(port)["free"] == 0)


def test_a_server_that_has_stopped_polling_is_not_handed_out(serve):
    server = joined(port := serve("tracker"))
    server.ask(3, "k", [1, "m"], None), server.ask(7)
    wait_until(lambda: not queue(port)["free"])
    client = joined(port).send(4, "k", "", 1)
    wait_until(lambda: queue(port)["pending"])
    assert server.ask(7) == [] and json.loads(client.frame())[1][2] == "m"


def test_the_proxy_pairs_either_order_and_forgets_the_dead(serve):
    port = serve("proxy")
    Peer(port, RPC + frame(b"server:k")).socket.close()
    time.sleep(0.2)
    client = Peer(port, RPC + frame(b"client:k -timeout=3"))
    server = Peer(port, RPC + frame(b"server:k"))
    assert (client.read(4), client.frame(), server.read(4), server.frame()) == (
        RPC,
        b"server:k",
        RPC,
        b"client:k -timeout=3",
    )
    client.socket.sendall(b"ping")
    assert server.read(4) == b"ping"
    server.socket.sendall(b"x" * 100_000)
    server.socket.close()
    assert client.read(100_001) == b"x" * 100_000
    with Peer(port, RPC + frame(b"server:k")).socket:
        time.sleep(0.2)
        assert Peer(port, RPC + frame(b"server:k")).read(5) == DUPLICATE


def test_the_proxy_offers_an_unused_grant_again_under_its_own_key(serve):
    tracker = serve("tracker")
    port = serve("proxy", "--tracker", f"127.0.0.1:{tracker}")
    server, client = Peer(port, RPC + frame(b"server:g")), joined(tracker)
    stale, fresh = (client.ask(4, "g", "", 1)[1] for _ in range(2))
    assert fresh[:2] == ["127.0.0.1", port] and fresh[2].startswith("g:")
    assert Peer(port, RPC + frame(f"client:{stale[2]}".encode())).read(5) == MISMATCH
    assert Peer(port, RPC + frame(f"client:{fresh[2]}".encode())).read(4) == server.read(4) == RPC
