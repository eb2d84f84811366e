"""Real Dask clusters for a test, on loopback or on hosts that are network namespaces."""

import contextlib
import os
import signal
import subprocess
import time

from support import COVEY, missing, require, require_modules, wait_until


class Cluster:
    """A `covey scheduler`, to which the project's runs go, and the workers that a test adds."""

    def __init__(self, project, launcher=(), options=()):
        require_modules("distributed", "cryptography")
        self.project = project
        self.folder = project.folder.parent / "cluster"
        self.join = self.folder / "join.json"
        self.processes = []
        self.scheduler_command = [*launcher, *COVEY, "scheduler", "--dir", self.folder, *options]

    def __enter__(self):
        self.start_scheduler()
        self.project.run_options = ["--on", self.join]
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.terminate()
            process.send_signal(signal.SIGCONT)
        for process in self.processes:
            try:
                process.communicate(timeout=30)
            except subprocess.TimeoutExpired:
                process.kill()
                raise
        deadline = time.monotonic() + 10
        while self.project.processes() and time.monotonic() < deadline:  # agents leave after their workers
            time.sleep(0.05)

    def spawn(self, command, **environment):
        options = {"cwd": "/", "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.processes.append(subprocess.Popen(command, env=os.environ | environment, **options))
        return self.processes[-1]

    def start_scheduler(self):
        self.scheduler = self.spawn(self.scheduler_command)
        line = self.scheduler.stdout.readline()
        assert line.startswith(b"Scheduler at"), line

    def workers(self, *names, options=(), launcher=(), **environment):
        """Starts workers and waits until they have joined. Each has one slot, own folders and its name in $WORKER."""
        started = []
        for name in names:
            own = self.folder / name
            own.mkdir(exist_ok=True)
            command = [*launcher, *COVEY, "worker", self.join, "-j1", "--name", name, "--dir", own / "home", *options]
            started.append(self.spawn(command, WORKER=name, TMPDIR=str(own), **environment))
        for worker in started:
            line = worker.stdout.readline()
            assert line.startswith(b"Joined"), line
        return started

    def task_on(self, name, program="sleep"):
        """Waits for such a process of a task on that worker."""

        def found():
            with contextlib.suppress(Exception):  # it may end meanwhile
                return [each for each in self.project.processes(program) if each.environ().get("WORKER") == name]

        return wait_until(found)[0]


class Network:
    """Hosts on a bridge that has a namespace of its own, so that nothing touches this machine's network."""

    def __init__(self, *hosts):
        require("ip", "nft", "unshare", "mount")
        prefix = f"covey-{os.urandom(3).hex()}-"
        self.spaces = {host: prefix + host for host in ("switch", *hosts)}
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}

    def __enter__(self):
        switch = self.spaces["switch"]
        if subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
            missing("the right to make network namespaces")
        _ip(f"-n {switch} link add bridge0 up type bridge")
        for host, address in self.addresses.items():
            space = self.spaces[host]
            _ip(f"netns add {space}")
            _ip(f"-n {switch} link add to-{host} master bridge0 up type veth peer name eth0 netns {space}")
            for command in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _ip(f"-n {space} {command}")
        return self

    def __exit__(self, *_):
        for space in self.spaces.values():
            subprocess.run(["ip", "netns", "delete", space], check=False)

    def on(self, host, hidden=None):
        """The words before a command that runs on the host, where the folder `hidden` is empty."""
        script = 'echo "$0" >/proc/sys/kernel/hostname; [ -z "$1" ] || mount -t tmpfs none "$1"; shift; exec "$@"'
        return ["ip", "netns", "exec", self.spaces[host], "unshare", "-um", "sh", "-ec", script, host, hidden or ""]

    def cut_off(self, host):
        chains = "".join(
            f"chain {h} {{ type filter hook {h} priority 0; policy drop; }}\n" for h in ("input", "output")
        )
        subprocess.run(
            [*self.on(host), "nft", "-f", "-"], input=f"table inet cut {{\n{chains}}}\n".encode(), check=True
        )

    def reconnect(self, host):
        subprocess.run([*self.on(host), "nft", "delete", "table", "inet", "cut"], check=True)


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)
