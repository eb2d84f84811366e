"""A run through a server, a second upload, and reads while the server is full and busy."""

import contextlib
import functools
import http.client
import itertools
import os
import shutil
import socket
import statistics
import subprocess
import sys
import threading
import time
from urllib.parse import quote

from measure import COVEY, TRUE, Usage, in_turns, main, measure, print_ratios, xargs

import covey
from covey.server.accounts import Accounts
from covey.server.state import ServerState

TASKS = 20_000
WATCHERS = 20
FILES = 2000


@contextlib.contextmanager
def serving(state):
    """Runs a server, and yields its port and its users' tokens. The first token is also in COVEY_TOKEN."""
    accounts = Accounts(ServerState(str(state), create=True).catalogue)
    tokens = [accounts.add(f"user{number}", False) for number in range(1 + WATCHERS)]
    os.environ["COVEY_TOKEN"] = tokens[0]
    command = [COVEY, "serve", "--state", state, "--port", "0", "--trust-users"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline().rpartition(b":")[2]), tokens
        finally:
            process.terminate()


def many(count, **fields):
    return covey.Suite().axis("n", range(count)).task("t", run=[TRUE, "{n}"], **fields)


def throughput(folder):
    print(f"{TASKS:,} × {TRUE} through a server on this host")
    (folder / "suite").mkdir()
    with serving(folder / "state") as (port, _):
        command = [COVEY, "run", "--on", f"http://127.0.0.1:{port}", "-a", f"n=1..{TASKS}", "--", TRUE, "{n}"]
        contenders = {"xargs": xargs(folder, TASKS), "covey": lambda: measure(command, folder / "suite")}
        print_ratios(in_turns(contenders, 3), "xargs")


def upload(folder):
    print(f"{FILES:,} files of 4 KiB, one for each task; all bytes that the client sends are counted")
    suite = folder / "suite"
    suite.mkdir()
    for number in range(FILES):
        (suite / f"{number}.in").write_bytes(os.urandom(4096))
    sent = [0]

    def forward(source, target, is_from_client):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_from_client:
                    sent[0] += len(data)
                target.sendall(data)

    def relay():
        while near := listener.accept()[0]:
            far = socket.create_connection(("127.0.0.1", port))
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for ends in (near, far, True), (far, near, False):
                threading.Thread(target=forward, args=ends, daemon=True).start()

    with serving(folder / "state") as (port, _), socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        server = covey.connect(f"http://127.0.0.1:{listener.getsockname()[1]}")
        for turn in ("first", "again", "after one edit"):
            sent[0] = 0
            started = time.perf_counter()
            run = server.submit(covey.Suite(suite).axis("f", glob="*.in").task("t", run=["cat", "{f}"]))
            seconds = time.perf_counter() - started
            share = sent[0] / (FILES * 4096)
            print(f"  {turn:<16}{sent[0]:>12,} bytes, {share:8.3%} of the files', in {seconds:.1f} s")
            assert server.watch(run).ok
            if turn == "again":
                (suite / "0.in").write_bytes(b"new")


def get(connection, token, path):
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
    answer = connection.getresponse()
    assert answer.status == 200, (path, answer.status)
    return answer


def watch(port, number, *tokens):
    """Each user follows the run's events, and has its page open, which asks for news once a second."""

    def follow(token):
        get(http.client.HTTPConnection("127.0.0.1", port), token, f"/api/v1/runs/{number}/events").read()

    followers = [threading.Thread(target=follow, args=[token]) for token in tokens]
    for follower in followers:
        follower.start()
    browser = http.client.HTTPConnection("127.0.0.1", port)
    for token in itertools.cycle(tokens):
        get(browser, token, f"/runs/{number}/view").read()
        time.sleep(1 / len(tokens))
        if not any(follower.is_alive() for follower in followers):
            return


def read_times(port, token, numbers, should_go_on):
    """Makes 50 reads a second, and returns the milliseconds that each kind took."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    task = quote("t[n=1]")
    paths = ["/", "/view/runs", "/runs/{}/view", f"/runs/{{}}/view/entry?id={task}", "/api/v1/runs", "/api/v1/runs/{}"]
    times = {path: [] for path in (*paths, "/api/v1/runs/{}/results")}
    for number in itertools.cycle(numbers):
        for path, seen in times.items():
            started = time.perf_counter()
            get(connection, token, path.format(number)).read()
            seen.append(1000 * (time.perf_counter() - started))
            time.sleep(0.02)
        if not should_go_on():
            break
    return times


def reads(folder):
    print(f"reads: idle with 1,000 results, and with 1,000,000 while {WATCHERS} users watch {TASKS:,} × {TRUE}")
    os.chdir(folder)
    with serving(folder / "small") as (small, small_tokens), serving(folder / "large") as (large, tokens):
        idle = covey.connect(f"http://127.0.0.1:{small}", token=small_tokens[0])
        busy = covey.connect(f"http://127.0.0.1:{large}", token=tokens[0])
        few = [idle.run(many(100)).number for _ in range(10)]
        stored = [busy.run(many(100_000, skip="it only fills the store")).number for _ in range(10)]
        ratios = []
        for _ in range(3):
            until = time.monotonic() + 15
            before = read_times(small, small_tokens[0], few, lambda until=until: time.monotonic() < until)
            run = busy.submit(many(TASKS))
            for number in range(1, 1 + WATCHERS):
                busy.share(run, f"user{number}", "read")
            with subprocess.Popen(
                [sys.executable, __file__, "--watch", str(large), str(run.number), *tokens[1:]]
            ) as users:
                while not busy.open_run(run).counts:
                    time.sleep(0.1)
                numbers = [each for old in stored for each in (old, run.number)]
                during = read_times(large, tokens[0], numbers, lambda users=users: users.poll() is None)
            assert busy.watch(run).ok
            each = {path: percentile(during[path]) / percentile(before[path]) for path in before}
            first = percentile([*itertools.chain(*before.values())])
            second = percentile([*itertools.chain(*during.values())])
            ratios.append(second / first)
            worst = max(each, key=each.get)
            print(f"  95th percentile: {first:.1f} ms idle, {second:.1f} ms busy; worst {worst}: {each[worst]:.1f} ×")
        print(f"  {statistics.median(ratios):.2f} × idle ({min(ratios):.2f} to {max(ratios):.2f})")


def page(folder):
    from playwright.sync_api import sync_playwright

    print("a run's page in Chromium, until its first tasks are shown; all but 100 tasks of each run are skipped")
    os.chdir(folder)
    with serving(folder / "state") as (port, tokens), sync_playwright() as playwright:
        url = f"http://127.0.0.1:{port}"
        server = covey.connect(url)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def show(run):
            with browser.new_context(extra_http_headers={"Authorization": f"Bearer {tokens[0]}"}) as visitor:
                tab = visitor.new_page()
                started = time.perf_counter()
                tab.goto(f"{url}/runs/{run.number}")
                tab.get_by_role("link", name="real[m=0]").first.wait_for(timeout=600_000)
                return Usage(time.perf_counter() - started)

        contenders = {}
        for count in (1000, 1_000_000):
            suite = covey.Suite().axis("m", range(100)).task("real", run="test {m} -gt 0")
            suite = suite.axis("n", range(count - 100)).task("t", run=[TRUE, "{n}"], skip="it only fills the run")
            run = server.run(suite, name=str(count))
            print(f"  {count:,} tasks, at the moment that the run ends: {show(run).seconds:.1f} s")
            contenders[f"{count:,} tasks"] = functools.partial(show, run)
        print_ratios(in_turns(contenders, 7), "1,000 tasks")
        browser.close()


def percentile(times):
    """Returns the 95th percentile."""
    return statistics.quantiles(times, n=20)[-1]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--watch"]:
        watch(int(sys.argv[2]), *sys.argv[3:])
    else:
        main(throughput, upload, reads, page)
