"""covey.Node: several in this process, on real sockets, and then in real gangs."""

import array
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import REPOSITORY, TIMEOUT, require_modules, wait_until
from support.boards import free_port

import covey
from covey.node.messages import IncomingMessage, MessageHandlers

pytestmark = pytest.mark.slow


class InProcessGang:
    """Starts Nodes in threads of this process. Each reads a member's variables before it waits for the others."""

    def __init__(self, monkeypatch):
        self.setenv = monkeypatch.setenv
        self.port = free_port()
        self.nodes = []
        self.threads = ThreadPoolExecutor(8)

    def start(self, rank, restart=0, secret="ab", timeout=TIMEOUT):
        """Returns a future of the Node."""
        self.setenv("COVEY_GANG", f"127.0.0.1:{self.port} 127.0.0.1 server=2,worker=1 {secret * 32}")
        self.setenv("COVEY_RANK", str(rank))
        self.setenv("COVEY_RESTART", str(restart))
        before = set(threading.enumerate())
        future = self.threads.submit(covey.Node, timeout)
        wait_until(lambda: future.done() or any(t.name == "covey-node" for t in set(threading.enumerate()) - before))
        future.add_done_callback(lambda done: done.exception() or self.nodes.append(done.result()))
        return future

    def start_all(self):
        return [future.result() for future in [self.start(rank) for rank in (2, 1, 0)]][::-1]

    def pass_barrier(self, nodes):
        list(self.threads.map(covey.Node.barrier, nodes))


def crash(node):
    node.__exit__(KeyboardInterrupt)


@pytest.fixture
def gang(monkeypatch):
    require_modules("zmq")
    gang = InProcessGang(monkeypatch)
    yield gang
    gang.threads.shutdown()
    for node in gang.nodes:
        crash(node)


@pytest.fixture
def nodes(gang):
    """Two servers and a worker, which have joined."""
    return gang.start_all()


def test_a_node_knows_its_place_in_the_gang(nodes):
    places = [(node.id, node.rank, node.role, node.size) for node in nodes]
    assert places == [("server-0", 0, "server", 3), ("server-1", 1, "server", 3), ("worker-0", 2, "worker", 3)]


@pytest.mark.parametrize(
    ("to", "replies"),
    [("server", {0: b"w 0 2", 1: b"w 1 2"}), ([2, 1, 1], {1: b"w 1 2", 2: b"w 2 2"}), (0, {0: b"w 0 2"}), ([], {})],
)
def test_a_request_goes_to_a_role_a_list_or_a_rank(nodes, to, replies):
    for node in nodes:
        node.on("who", lambda payload, sender, node=node: b"%s %d %d" % (payload, node.rank, sender))
    assert nodes[2].request("who", b"w", to=to) == replies


def test_any_buffer_is_a_payload(nodes):
    nodes[0].on("echo", lambda payload, _: payload)
    assert nodes[2].request_async("echo", array.array("B", b"xy"), to=0).result() == {0: b"xy"}


def test_a_handler_that_returns_none_replies_with_no_bytes(nodes):
    nodes[0].on("none", lambda *_: None)
    assert nodes[2].request("none", to=0) == {0: b""}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda node: node.send("t", to=3), covey.InputError, "no rank 3"),
        (lambda node: node.send("t", to="servers"), covey.InputError, "did you mean 'server'"),
        (lambda node: node.send("t", "text", to=0), TypeError, "not str; encode it"),
        (lambda node: node.send(b"t", to=0), covey.InputError, "a topic is a string"),
        (lambda node: node.request("t", to=0, timeout="1s"), covey.InputError, "a timeout is a number"),
    ],
    ids=["rank", "role", "payload", "topic", "timeout"],
)
def test_a_wrong_argument_is_named(nodes, call, error, message):
    with pytest.raises(error, match=message):
        call(nodes[2])


def test_a_timeout_names_who_is_missing_and_carries_what_came(nodes):
    nodes[0].on("pull", lambda payload, _: payload)
    nodes[2].request("pull", to=0)  # so that connecting takes none of the time below
    with pytest.raises(covey.NodeTimeout, match=r"rank 1 did not answer 'pull' within 1\.5 s") as caught:
        nodes[2].request("pull", b"old", to="server", timeout=1.5)
    assert (caught.value.missing, caught.value.replies) == ([1], {0: b"old"})


def test_a_late_reply_does_not_answer_the_next_request(nodes):
    _, server, worker = nodes
    with pytest.raises(covey.NodeTimeout):
        worker.request("pull", b"old", to=1, timeout=0.1)
    seen = []
    server.on("pull", lambda payload, _: seen.append(payload) or payload)
    assert worker.request("pull", b"new", to=1) == {1: b"new"}
    assert seen == [b"old", b"new"]
    assert not worker._requests.open


def test_a_barriers_timeout_names_who_is_missing(nodes):
    with pytest.raises(covey.NodeTimeout, match="ranks 0, 1 did not reach the barrier"):
        nodes[2].barrier(0.1)


def test_only_holders_of_the_secret_join(gang):
    gang.start(1, timeout=3)
    stranger = gang.start(2, secret="cd", timeout=3)
    first = gang.start(0, timeout=3)
    assert first.exception().missing == [2]
    assert "rank 0 did not join" in str(stranger.exception())


def test_a_handlers_exception_reaches_the_caller_with_its_traceback(nodes):
    nodes[0].on("divide", lambda *_: 1 / 0)
    with pytest.raises(covey.HandlerError, match=r"(?s)on rank 0 raised ZeroDivisionError.*1 / 0"):
        nodes[2].request("divide", to=0)


def test_a_reply_that_is_not_bytes_is_the_handlers_error(nodes):
    nodes[0].on("text", lambda *_: "text")
    with pytest.raises(covey.HandlerError, match="TypeError"):
        nodes[2].request("text", to=0)


def test_the_exception_from_a_send_is_raised_by_the_receivers_close(nodes):
    server, _, worker = nodes
    server.on("divide", lambda *_: 1 / 0)
    server.on("ping", lambda *_: None)
    worker.send("divide", to=0)
    worker.request("ping", to=0)  # it is handled after the send
    with pytest.raises(ZeroDivisionError):
        server.close()


def test_many_threads_may_ask_a_handler_that_asks_in_turn(gang, nodes):
    first, second, worker = nodes
    first.on("outer", lambda payload, _: first.request("inner", payload, to=1)[1])
    second.on("inner", lambda payload, _: payload[::-1])
    answers = gang.threads.map(lambda n: worker.request("outer", b"%d!" % n, to=0)[0], range(500))
    assert list(answers) == [(b"%d!" % n)[::-1] for n in range(500)]


def test_barriers_keep_the_members_in_step(gang, nodes):
    rounds = []

    def take_part(node):
        for number in range(20):
            rounds.append(number)
            node.barrier()

    list(gang.threads.map(take_part, nodes))
    assert rounds == sorted([*range(20)] * 3)


def test_sends_are_handled_in_order_although_the_sender_closes(nodes):
    _, server, worker = nodes
    log = []
    server.on("log", lambda payload, _: log.append(int(payload)))
    for n in range(3000):
        worker.send("log", b"%d" % n, to=1)
    worker.close()
    wait_until(lambda: len(log) == 3000)
    assert log == [*range(3000)]


def test_a_closed_node_sends_nothing(nodes):
    nodes[2].close()
    with pytest.raises(covey.RunError, match="closed"):
        nodes[2].send("log", to=1)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_member_that_comes_back_is_found_and_asked_again(gang, nodes, rank):
    gang.pass_barrier(nodes)
    future = nodes[2].request_async("pull", b"x", to=rank)
    crash(nodes[rank])
    nodes[rank] = again = gang.start(rank, restart=1).result()
    again.on("pull", lambda payload, _: payload * 2)
    assert future.result() == {rank: b"xx"}
    assert again.id == f"server-{rank}"
    again.barrier()  # the one that the others have passed
    gang.pass_barrier(nodes)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_closing_waits_for_nobody_who_has_left(gang, monkeypatch, order):
    monkeypatch.setattr("covey.node.node._LINGER", 2 * TIMEOUT)
    nodes = gang.start_all()
    for node in nodes:
        node.on("ping", lambda *_: None)
    for node in nodes:
        node.request("ping", to=range(3))
    gang.pass_barrier(nodes)
    remaining = dict(enumerate(nodes))
    for rank in order:
        gang.threads.submit(remaining.pop(rank).close).result(TIMEOUT)
        if rank == 0 or 0 in remaining:  # only rank 0 passes on who has left
            wait_until(lambda rank=rank: all(node._members.entries[rank].has_left for node in remaining.values()))
        for node in remaining.values():
            wait_for_next_hello(node, monkeypatch)  # which stays queued if rank 0 has left


def wait_for_next_hello(node, monkeypatch):
    send_hello = node._send_hello
    sent = threading.Event()
    monkeypatch.setattr(node, "_send_hello", lambda: (send_hello(), sent.set()))
    assert sent.wait(TIMEOUT)


def test_outside_a_gang_it_says_so(project):
    require_modules("zmq")
    with pytest.raises(covey.InputError, match="only in a member of a gang"):
        covey.Node()


def test_the_secret_is_not_stored(project):
    project.task('gang.size = 1\nrun = "echo ${COVEY_GANG##* } >secret; false"')
    secret = (project / "secret").read_bytes().strip()
    assert len(secret) == 64
    assert not any(secret in path.read_bytes() for path in (project / ".covey").rglob("*") if path.is_file())


def test_the_parameter_server_example_converges_also_when_a_worker_is_killed(project, monkeypatch):
    require_modules("zmq")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    outcome = project.run(REPOSITORY / "examples/parameter-server", "--state", "state")
    assert outcome.status == 0
    assert [len(task["members"]) for task in outcome.tasks] == [5, 6]
    for task in outcome.tasks:
        assert task["metrics"]["loss"] < 1e-3
        assert task["metrics"]["phase.train"] > 0
    assert "started again after: killed by SIGKILL" in outcome.tasks[1]["notes"][0]


def test_a_callback_may_wait_for_a_further_request(nodes):
    server, _, worker = nodes
    replies = []
    worker.request_async("echo", to=0).add_done_callback(lambda _: replies.append(worker.request("echo", b"2", to=0)))
    server.on("echo", lambda payload, _: payload)  # only now, so that the callback is not called at once
    assert wait_until(lambda: replies) == [{0: b"2"}]


@pytest.mark.parametrize(
    ("lead", "other", "verdict"),
    [
        ("with n: n.send('got', bytes(20 << 20), to=1); sys.exit(0)", "n.close() if got.wait(20) else 1/0", "pass"),
        ("n.send('got', bytes(20 << 20), to=1)", "assert got.wait(20)", "pass"),
        ("n.send('raise', to=1)", "time.sleep(99)", "fail"),
        ("n.send('typo', bytes(50 << 20), to=0)", "time.sleep(99)", "fail"),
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
    helpers = ["other"] if "sleep" in other else []
    fields = (
        f'run = ["{sys.executable}", "member.py"]\ngang = {{ roles = {{ lead = 1, other = 1 }}, helpers = {helpers} }}'
    )
    assert project.task(fields, "-j2").only["verdict"] == verdict


def test_a_sender_waits_for_a_late_handler_and_reports_one_that_never_comes(gang):
    receiver, impatient, patient = gang.start_all()
    patient.send("late", b"word", to=0)
    closing = gang.threads.submit(patient.close)
    with pytest.raises(TimeoutError):
        closing.result(0.3)
    got = []
    receiver.on("late", lambda payload, _: got.append(payload))
    closing.result()
    assert got == [b"word"]

    impatient._timeout = 2
    impatient.send("typo", to=0)
    with pytest.raises(covey.RunError, match="rank 1 has sent 'typo', for which no handler was set on rank 0"):
        impatient.close()
    with pytest.raises(covey.RunError, match="rank 1 has sent 'typo'"):
        receiver.close()


def test_a_message_whose_thread_cannot_start_is_refused(monkeypatch):
    def at_the_limit(_thread):
        raise RuntimeError("can't start new thread")

    replies = []
    handlers = MessageHandlers(lambda _sender, _message, answer, is_error: replies.append((answer, is_error)))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", at_the_limit)
        handlers.deliver(1, IncomingMessage("asked", b"", 7, 0))
        handlers.deliver(1, IncomingMessage("sent", b"", 0, 0))
    ((answer, is_error),) = replies
    assert is_error
    assert b"cannot handle 'asked': can't start new thread" in answer
    assert "cannot handle 'sent'" in str(handlers.unreported_error)
