"""covey.Node: several in this process, on real sockets, and then in real gangs."""

import array
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import REPOSITORY, require_modules, wait_until
from support.boards import free_port

import covey
from covey.node.handlers import Handlers, Message

pytestmark = pytest.mark.slow


class Gang:
    """Gives each Node the variables that a member has. It reads them before it waits for the others."""

    def __init__(self, monkeypatch, roles):
        self.set, self.roles, self.port, self.nodes = monkeypatch.setenv, roles, free_port(), []
        self.threads = ThreadPoolExecutor(8)

    def start(self, rank, restart=0, secret="ab", timeout=20):
        self.set("COVEY_GANG", f"127.0.0.1:{self.port} 127.0.0.1 {self.roles} {secret * 32}")
        self.set("COVEY_RANK", str(rank))
        self.set("COVEY_RESTART", str(restart))
        before = set(threading.enumerate())
        future = self.threads.submit(covey.Node, timeout)
        wait_until(lambda: future.done() or any(t.name == "covey-node" for t in set(threading.enumerate()) - before))
        future.add_done_callback(lambda done: done.exception() or self.nodes.append(done.result()))
        return future

    def all(self):
        return [future.result() for future in [self.start(rank) for rank in (2, 1, 0)]][::-1]


def crash(node):
    node.__exit__(KeyboardInterrupt)


@pytest.fixture
def gang(monkeypatch):
    require_modules("zmq")
    yield (gang := Gang(monkeypatch, "server=2,worker=1"))
    gang.threads.shutdown()
    for node in gang.nodes:
        crash(node)


def test_requests_to_a_role_a_list_a_rank_and_oneself(gang):
    nodes = gang.all()
    assert [(n.id, n.rank, n.role, n.size) for n in nodes[1:]] == [
        ("server-1", 1, "server", 3),
        ("worker-0", 2, "worker", 3),
    ]
    for node in nodes:
        node.on("who", lambda payload, sender, node=node: b"%s %d %d" % (payload, node.rank, sender))
    nodes[0].on("none", lambda *_: None)
    worker = nodes[2]
    assert worker.request("who", b"w", to="server") == {0: b"w 0 2", 1: b"w 1 2"}
    assert worker.request_async("who", array.array("B", b"xy"), to=[2, 1, 1]).result() == {1: b"xy 1 2", 2: b"xy 2 2"}
    assert worker.request("none", to=0) == {0: b""} and worker.request("who", to=[]) == {}
    for wrong, error in [({"to": 3}, "no rank 3"), ({"to": "servers"}, "did you mean 'server'")]:
        with pytest.raises(covey.InputError, match=error):
            worker.send("who", **wrong)
    with pytest.raises(TypeError, match="not str; encode it"):
        worker.send("who", "text", to=0)


def test_a_timeout_names_who_is_missing_and_carries_what_came(gang):
    a, b, worker = gang.all()
    a.on("pull", lambda payload, _: payload)
    with pytest.raises(covey.NodeTimeout, match=r"rank 1 did not answer 'pull' within 0\.5 s") as caught:
        worker.request("pull", b"old", to="server", timeout=0.5)
    assert (caught.value.missing, caught.value.replies) == ([1], {0: b"old"})
    seen = []
    b.on("pull", lambda payload, _: seen.append(payload) or payload)
    assert worker.request("pull", b"new", to=1) == {1: b"new"} and seen == [b"old", b"new"]
    assert not worker._requests.open
    with pytest.raises(covey.NodeTimeout, match="ranks 0, 1 did not reach the barrier"):
        worker.barrier(0.1)


def test_only_holders_of_the_secret_join(gang):
    first, _, stranger = gang.start(0, timeout=1), gang.start(1, timeout=1), gang.start(2, secret="cd", timeout=1)
    assert first.exception().missing == [2] and "rank 0 did not join" in str(stranger.exception())


def test_a_handlers_exception_reaches_the_caller_or_else_the_close(gang):
    server, _, worker = gang.all()
    server.on("divide", lambda *_: 1 / 0)
    server.on("text", lambda *_: "text")
    with pytest.raises(covey.HandlerError, match=r"(?s)on rank 0 raised ZeroDivisionError.*1 / 0"):
        worker.request("divide", to=0)
    worker.send("divide", to=0)
    with pytest.raises(covey.HandlerError, match="TypeError"):
        worker.request("text", to=0)
    with pytest.raises(ZeroDivisionError):
        server.close()


def test_many_threads_barriers_order_and_handlers_that_ask_in_turn(gang):
    nodes = a, b, worker = gang.all()
    log = []
    a.on("outer", lambda payload, _: a.request("inner", payload, to=1)[1])
    b.on("inner", lambda payload, _: payload[::-1])
    b.on("log", lambda payload, _: log.append(int(payload)))
    answers = gang.threads.map(lambda n: worker.request("outer", b"%d!" % n, to=0)[0], range(500))
    assert list(answers) == [(b"%d!" % n)[::-1] for n in range(500)]
    rounds = []

    def take_part(node):
        for number in range(20):
            rounds.append(number)
            node.barrier()

    list(gang.threads.map(take_part, nodes))
    assert rounds == sorted(rounds) and len(rounds) == 60
    for n in range(3000):
        worker.send("log", b"%d" % n, to=1)
    worker.close()
    wait_until(lambda: len(log) == 3000)
    assert log == [*range(3000)]
    with pytest.raises(covey.RunError, match="closed"):
        worker.send("log", to=1)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_member_that_comes_back_is_found_and_asked_again(gang, rank):
    nodes = gang.all()
    list(gang.threads.map(covey.Node.barrier, nodes))
    future = nodes[2].request_async("pull", b"x", to=rank)
    crash(nodes[rank])
    nodes[rank] = again = gang.start(rank, restart=1).result()
    again.on("pull", lambda payload, _: payload * 2)
    assert future.result() == {rank: b"xx"} and again.id == f"server-{rank}"
    again.barrier(5)  # the one that the others have passed
    list(gang.threads.map(covey.Node.barrier, nodes))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_closing_waits_for_nobody_who_has_left(gang, order):
    nodes = gang.all()
    for node in nodes:
        node.on("ping", lambda *_: None)
    for node in nodes:
        node.request("ping", to=range(3))
    list(gang.threads.map(covey.Node.barrier, nodes))
    for rank in order:
        started = time.monotonic()
        nodes[rank].close()
        assert time.monotonic() - started < 8, "it waited out the ten seconds of its linger"
        time.sleep(0.6)


def test_outside_a_gang_it_says_so(project):
    require_modules("zmq")
    with pytest.raises(covey.InputError, match="only in a member of a gang"):
        covey.Node()


def test_the_secret_is_not_stored(project):
    project.task('gang.size = 1\nrun = "echo ${COVEY_GANG##* } >secret; false"')
    secret = (project / "secret").read_bytes().strip()
    assert len(secret) == 64 and not any(
        secret in path.read_bytes() for path in (project / ".covey").rglob("*") if path.is_file()
    )


def test_the_parameter_server_example_converges_also_when_a_worker_is_killed(project, monkeypatch):
    require_modules("zmq")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    outcome = project.run(REPOSITORY / "examples/parameter-server", "--state", "state")
    assert outcome.status == 0 and [len(task["members"]) for task in outcome.tasks] == [5, 6]
    for task in outcome.tasks:
        assert task["metrics"]["loss"] < 1e-3 and task["metrics"]["phase.train"] > 0
    assert "started again after: killed by SIGKILL" in outcome.tasks[1]["notes"][0]


def test_a_callback_may_ask_again_and_wrong_arguments_are_named(gang):
    server, _, worker = gang.all()
    server.on("echo", lambda payload, _: (time.sleep(0.05), payload)[1])
    heard = []
    worker.request_async("echo", to=0).add_done_callback(lambda _: heard.append(worker.request("echo", b"2", to=0)))
    assert wait_until(lambda: heard) == [{0: b"2"}]
    with pytest.raises(covey.InputError, match="a timeout is a number"):
        worker.request("echo", to=0, timeout="1s")
    with pytest.raises(covey.InputError, match="a topic is a string"):
        worker.send(b"echo", to=0)


@pytest.mark.parametrize(
    ("lead", "other", "verdict"),
    [
        ("with n: n.send('got', bytes(20 << 20), to=1); sys.exit(0)", "n.close() if got.wait(20) else 1/0", "pass"),
        ("n.send('got', bytes(20 << 20), to=1)", "assert got.wait(20)", "pass"),
        ("n.send('raise', to=1)", "time.sleep(99)", "fail"),
        ("n.send('typo', to=0)", "time.sleep(99)", "fail"),
    ],
)
def test_no_way_of_ending_loses_a_send_or_its_failure(project, lead, other, verdict):
    require_modules("zmq")
    project.write(
        "member.py",
        "import covey, sys, threading, time\nn, got = covey.Node(), threading.Event()\n"
        "n.on('got', lambda *_: got.set()); n.on('raise', lambda *_: 1/0); n.barrier()\n"
        f"if n.rank:\n    {other}\nelse:\n    {lead}\n",
    )
    helpers = ["other"] * ("sleep" in other)
    fields = (
        f'run = ["{sys.executable}", "member.py"]\ngang = {{ roles = {{ lead = 1, other = 1 }}, helpers = {helpers} }}'
    )
    assert project.task(fields, "-j2").only["verdict"] == verdict


def test_a_message_whose_thread_cannot_start_is_refused(monkeypatch):
    def at_the_limit(_thread):
        raise RuntimeError("can't start new thread")

    replies = []
    handlers = Handlers(lambda _sender, _message, answer, is_fault: replies.append((answer, is_fault)))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", at_the_limit)
        handlers.deliver(1, Message("asked", b"", 7, 0))
        handlers.deliver(1, Message("told", b"", 0, 0))
    ((answer, is_fault),) = replies
    assert is_fault and b"cannot handle 'asked': can't start new thread" in answer
    assert "cannot handle 'told'" in str(handlers.unheard_error)
