"""A gang's start beside torchrun, and Node beside bare pyzmq with the same encryption."""

import os
import resource
import sys
import time

import zmq
from measure import BIN, COVEY, Usage, in_turns, main, measure, print_ratios

import covey

SMALL, LARGE = (b"x" * 16, 20_000), (bytes(64 << 20), 8)


def start(folder):
    os.environ["OMP_NUM_THREADS"] = "1"  # or torchrun warns
    print("4 ranks of python -c pass")
    (folder / "covey.toml").write_text(
        f'tasks.t = {{ run = ["{sys.executable}", "-c", "pass"], gang = {{ size = 4, preset = "torch" }} }}'
    )
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node=4", "--no-python", sys.executable, "-c", "pass"]
    contenders = {
        "torchrun": lambda: measure(torchrun, folder),
        "covey": lambda: measure([COVEY, "run", "-j4"], folder),
    }
    print_ratios(in_turns(contenders, 7), "torchrun")


def in_a_gang(folder, part):
    (folder / "covey.toml").write_text(
        f'tasks.t = {{ run = ["{sys.executable}", "{__file__}", "--member", "{part}"], gang.size = 2 }}'
    )
    result = covey.run(folder, jobs=2).result("t")
    assert result.verdict == "pass", result.stderr.decode()
    print(result.stdout.decode(), end="")


def messages(folder):
    in_a_gang(folder, "race")


def memory(folder):
    in_a_gang(folder, "endure")


def race(node):
    """Rank 1 answers each request with an empty reply, through Node or on a REP socket."""
    bare = zmq.Context().socket(zmq.REP if node.rank else zmq.REQ)
    public_key, bare.curve_secretkey = zmq.curve_keypair()
    bare.curve_publickey = public_key
    if node.rank:
        bare.curve_server = True
        port = bare.bind_to_random_port("tcp://127.0.0.1")
        node.on("where", lambda *_: b"%d %s" % (port, public_key))
        while len(bare.recv(copy=False)):
            bare.send(b"")
        return
    port, bare.curve_serverkey = node.request("where", to=1)[1].split(b" ", 1)
    bare.connect(f"tcp://127.0.0.1:{int(port)}")

    def timed(ask, payload, times):
        started = time.perf_counter()
        for _ in range(times):
            ask(payload)
        return Usage(time.perf_counter() - started)

    ways = {
        "pyzmq": lambda payload: (bare.send(payload, copy=len(payload) < 1 << 16), bare.recv()),
        "Node": lambda payload: node.request("take", payload, to=1),
    }
    for payload, times in SMALL, LARGE:
        print(f"{times:,} round trips with {len(payload):,} bytes")
        contenders = {name: lambda ask=ask, work=(payload, times): timed(ask, *work) for name, ask in ways.items()}
        print_ratios(in_turns(contenders, 5), "pyzmq")
    bare.send(b"")


def endure(node):
    def peak(*_):
        return b"%d" % (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)

    node.on("peak", peak)
    for done in range(0 if node.rank else 10):
        for _ in range(1000):
            for future in [node.request_async("take", b"x", to=1) for _ in range(100)]:
                future.result()
        if done in (0, 9):
            theirs = node.request("peak", to=1)[1].decode()
            print(f"after {(done + 1) * 100_000:,} requests: {peak().decode()} MB asking, {theirs} MB answering")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--member"]:
        with covey.Node(timeout=900) as member:
            member.on("take", lambda *_: None)
            {"race": race, "endure": endure}[sys.argv[2]](member)
            member.barrier()
    else:
        main(start, messages, memory)
