"""Kills covey's own processes at random on each backend, and checks the results against a ledger that the tasks keep.

After each kill the run is resumed if it has ended, until it finishes. Then every task must have the verdict that it was
written to have, the ledger must show an execution that printed its stored output, and no process may be left.
"""

import contextlib
import os
import random
import socket
import subprocess
import sys
import time

import psutil
from measure import BIN, COVEY, main
from ssh import hosts

import covey
from covey.server.accounts import Accounts
from covey.server.state import ServerState
from covey.system.host import native

TASKS = 120
KILLS = int(os.environ.get("KILLS", 12))
SEED = int(os.environ.get("SEED", 1))
SUITE = """
axes.n.range = [1, %d]
[tasks.t]
env.IS_TASK = "1"
run = '''
if [ $(({n} %% 7)) = 0 ]; then setsid sleep 999 & fi
sleep 0.2
echo {n} $$ | tee -a %s
test $(({n} %% 5)) != 0
'''
"""


class Services:
    """The schedulers, workers or servers of a round. Each is started again when it has been killed."""

    def __init__(self, commands):
        self._running = dict.fromkeys(commands)

    def start_missing(self):
        for command, process in self._running.items():
            if not process or process.poll() is not None:
                quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
                process = self._running[command] = subprocess.Popen([COVEY, *command], **quiet)
                process.stdout.readline()

    def close(self):
        for process in reversed(self._running.values()):
            process.terminate()
            process.wait()


def descendants(spared):
    """Returns the living processes that this script has started, directly or not."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process not in spared and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill_one(chance, spared):
    """Kills a process that is no task's, and returns its name."""
    with contextlib.suppress(psutil.Error, IndexError):
        victim = chance.choice([each for each in descendants(spared) if "IS_TASK" not in each.environ()])
        name = victim.name()
        if name == "task-slot" and victim.parent().name() != "task-keeper":
            return None  # nothing would be left to end its task, as docs/processes.md says
        victim.kill()
        return name
    return None


def round_of(name, folder, options, services=(), launcher=(), url=None):
    native.claim_descendants("kills")  # so that what covey leaves behind stays a descendant of this process
    spared = psutil.Process().children(recursive=True)
    project = folder / "project"
    project.mkdir()
    ledger = folder / "ledger"
    (project / "covey.toml").write_text(SUITE % (TASKS, ledger))
    command = [*launcher, COVEY, "run", "-q", "--resume", *options]
    chance = random.Random(SEED)
    killed = []
    starts = 0
    with contextlib.closing(Services(services)) as running, open(folder / "errors", "w+") as errors:
        while True:
            running.start_missing()
            starts += 1
            kills_before = len(killed)
            process = subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL, stderr=errors)
            while process.poll() is None:
                time.sleep(chance.uniform(0.5, 1.5))
                if len(killed) < KILLS and (victim := kill_one(chance, spared)):
                    killed.append(victim)
                    time.sleep(0.3)
                running.start_missing()
            if process.returncode == 1 and len(killed) == kills_before:
                break
            if starts > 3 * KILLS + 5:
                sys.exit(f"the run does not finish:\n{(folder / 'errors').read_text()[-1000:]}")
        run = covey.connect(url).open_run() if url else covey.open_run(1, state=project / ".covey")
        results = {int(result.axes["n"]): (result.verdict, result.stdout.decode()) for result in run.results()}
        errors.seek(0)
        tracebacks = errors.read().count("Traceback")
    deadline = time.monotonic() + 10
    while (left := descendants(spared)) and time.monotonic() < deadline:
        time.sleep(0.1)
    executions = ledger.read_text().splitlines(keepends=True)
    wrong = [n for n, (verdict, _) in results.items() if verdict != ("pass" if n % 5 else "fail")]
    unproven = [n for n, (_, output) in results.items() if output not in executions]
    print(
        f"{name}: {len(killed)} kills, {starts} starts, {len(executions) - TASKS} executions repeated;"
        f" {TASKS - len(results)} results lost, {len(wrong)} wrong, {len(unproven)} not in the ledger,"
        f" {len(left)} processes left, {tracebacks} tracebacks",
        flush=True,
    )
    if wrong or left:
        print(f"  killed: {killed}\n  wrong: {[(n, results[n]) for n in wrong]}\n  left: {left}")
    for process in left:
        process.kill()


def local(folder):
    round_of("local", folder, ["-j2"])


def shipped(folder):
    round_of("--ship", folder, ["-j2", "--ship"])


def ssh(folder):
    with hosts(folder):
        round_of("ssh", folder, ["--on", "ssh:a,b", "-j1"])


def mpi(folder):
    round_of("MPI", folder, ["--on", "mpi", "-j1"], launcher=[BIN / "mpiexec", "-n", "3"])


def dask(folder):
    join = folder / "cluster/join.json"
    workers = [("worker", join, "-j1", "--dir", folder / name) for name in "ab"]
    round_of("Dask", folder, ["--on", join], [("scheduler", "--dir", join.parent), *workers])


def server(folder):
    state = folder / "state"
    os.environ["COVEY_TOKEN"] = Accounts(ServerState(str(state), create=True).catalogue).add("user", False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    url = f"http://127.0.0.1:{port}"
    serve = ("serve", "--state", state, "--port", port, "-j2", "--trust-users")
    round_of("server", folder, ["--on", url], [serve], url=url)


if __name__ == "__main__":
    main(local, shipped, ssh, mpi, dask, server)
