"""Hosts that only ssh reaches: this machine through a private sshd, or network namespaces with an account of their own."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support import missing, require, wait_until
from support.boards import free_port
from support.clusters import Network

SSHD = "/usr/sbin/sshd"
USER = "lab"
UID = 47113


def _make_keys(folder):
    require("ssh", "ssh-keygen")
    if not os.path.exists(SSHD):
        missing("the program sshd")
    for key in ("host", "id"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)


def _client_settings(folder):
    return (
        f"Host *\nIdentityFile {folder}/id\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\nHostKeyAlias any\n"
    )


@contextlib.contextmanager
def _sshd(keys, folder, settings, launcher=()):
    common = f"HostKey {keys}/host\nAuthorizedKeysFile {keys}/id.pub\nPidFile none\nStrictModes no\nUsePAM no\n"
    (folder / "sshd_config").write_text(settings + common)
    log = folder / "sshd.log"
    log.write_text("")
    with subprocess.Popen([*launcher, SSHD, "-D", "-E", log, "-f", folder / "sshd_config"]) as server:
        try:
            wait_until(lambda: "listening" in log.read_text())
            yield server
        finally:
            server.terminate()


@contextlib.contextmanager
def this_machine(project, monkeypatch):
    """Makes every host's name lead to this account on loopback, with this process's variables."""
    folder = project.folder.parent / "ssh"
    folder.mkdir()
    _make_keys(folder)
    port = free_port()
    (folder / "config").write_text(_client_settings(folder) + f"HostName 127.0.0.1\nPort {port}\nSendEnv *\n")
    monkeypatch.setenv("COVEY_SSH", f"ssh -F {folder}/config")
    with _sshd(folder, folder, f"ListenAddress 127.0.0.1:{port}\nAcceptEnv *\nSetEnv HOME={folder}\n"):
        yield
    # A host that was still logging in when a run ended notices that a moment later.
    with contextlib.suppress(AssertionError):  # the project's own check names what is left
        wait_until(lambda: not project.processes(), 20)


class Lab:
    """Hosts with their own /home and /tmp, on a network that only the coordinator's ssh is on."""

    def __init__(self, project, monkeypatch, *names):
        self.project = project
        self.monkeypatch = monkeypatch
        self.network = Network("laptop", *names)
        self.stack = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.network)
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp", prefix="covey-lab-")))
            self.folder.chmod(0o755)
            _make_keys(self.folder)
            self.stack = stack.pop_all()
        self.config = self.folder / "config"
        hosts = "".join(f"Host {name}\nHostName {address}\n" for name, address in self.network.addresses.items())
        self.config.write_text(hosts + _client_settings(self.folder) + f"User {USER}\n")
        self.ssh = ["ip", "netns", "exec", self.network.spaces["laptop"], "ssh", "-F", str(self.config)]
        self.monkeypatch.setenv("COVEY_SSH", " ".join(self.ssh))
        return self

    def __exit__(self, *_):
        with self.stack:
            with contextlib.suppress(AssertionError):  # the project's own check names what is left
                wait_until(lambda: all(each.uids().real != UID for each in self.project.processes()), 20)
            for space in self.network.spaces.values():  # for the sessions of links that were cut
                for pid in subprocess.check_output(["ip", "netns", "pids", space]).split():
                    with contextlib.suppress(psutil.Error):
                        if (process := psutil.Process(int(pid))).name().startswith("sshd"):
                            process.terminate()

    def home(self, name):
        return self.folder / name / "home" / USER

    def start(self, name, shell="sh", python=None, settings="", before=":"):
        """Starts a host's sshd. `python` is the folder of its own Python, or False if it has none."""
        require(shell)
        own = self.folder / name
        self.home(name).mkdir(parents=True, exist_ok=True)
        os.chown(self.home(name), UID, UID)
        for folder in ("tmp", "python"):
            (own / folder).mkdir()
            (own / folder).chmod(0o1777)
        (own / "passwd").write_text(
            Path("/etc/passwd").read_text() + f"{USER}:*:{UID}:{UID}::/home/{USER}:{shutil.which(shell)}\n"
        )
        steps = [before, f"mount --bind {own}/passwd /etc/passwd", f"mount --bind {own}/home /home"]
        if python:
            steps.append(f"mount --bind {python} {own}/python")
        if python is not None:
            steps.append('for p in /usr/bin/python3*[0-9]; do mount --bind /dev/null "$p"; done')
        steps += [f"mount --bind {own}/tmp /tmp", 'exec "$@"']
        variables = f"SetEnv PATH={own}/python/bin:/usr/bin:/bin WORKER={name} TEST_MARK={self.project.mark}\n"
        launcher = [*self.network.on(name), "sh", "-ec", "\n".join(steps), "sh"]
        return self.stack.enter_context(_sshd(self.folder, own, settings + variables, launcher))

    def write(self, name, path, text):
        file = self.home(name) / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        for each in (file, *file.parents):
            if self.home(name) in each.parents:
                os.chown(each, UID, UID)

    def delay(self, name, milliseconds):
        """Puts a relay that delays each way before a host, since not every kernel has netem."""
        relay = Path(__file__).with_name("slow_link.py")
        command = f"{sys.executable} -S {relay} %h %p {milliseconds}"
        self.config.write_text(f"Host {name}\nProxyCommand {command}\n" + self.config.read_text())
