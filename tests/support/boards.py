"""A device of each kind, for a test."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from support import missing, require, wait_until
from support.stand_in_adb import Phone

HERE = Path(__file__).parent
KINDS = ("command", "qemu", "ssh", "adb", "simctl")
_port_numbers = itertools.count(os.getpid())


def declaration(name, **settings):
    """Returns the TOML that declares a device."""
    return f"[devices.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def free_port():
    """Returns a port that stays free: the kernel and covey choose higher ones, and each xdist worker has its own."""
    first = 10_000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
    while True:
        port = first + next(_port_numbers) % 500
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)) as server:
            return server.getsockname()[1]


def compiler(kind):
    """Returns the command that compiles guest.c for a device of this kind."""
    words = ["aarch64-linux-gnu-gcc", "-static"] if kind in ("command", "qemu") else ["gcc"]
    require(words[0])
    bare = ["-DBARE", "-nostdlib", "-ffreestanding", "-mgeneral-regs-only", "-mstrict-align"]
    return [*words, *bare, "-Wl,-Ttext=0x40100000,--build-id=none"] if kind == "qemu" else words


def path_of(programs, folder):
    """Makes the PATH of a device that has these programs and no others."""
    if programs == "debian":
        return "/usr/bin:/bin"
    tools = folder / "bin"
    tools.mkdir()
    box, shell = ("busybox", "busybox") if "busybox" in programs else ("toybox", "mksh")
    require(box, shell)
    listing = subprocess.check_output([box, "--list"] if box == "busybox" else [box], text=True)
    for name in set(listing.split()) - {"sh"}:
        (tools / name).symlink_to(shutil.which(box))
    (tools / "sh").symlink_to(shutil.which(shell))
    replacements = {}
    if programs == "android 11":  # its setsid always forks, and exits with 0 at once
        require("setsid")
        replacements["setsid"] = f'exec {shutil.which("setsid")} --fork -- "$@"'
    if programs == "android 9":  # its tar fails to change the owner of what it unpacks, unless it has -o
        replacements["tar"] = f'case $1 in *o*) ;; *x*) exit 1;; esac; exec {shutil.which(box)} tar "$@"'
    for name, script in replacements.items():
        (tools / name).unlink()
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    return str(tools)


@contextlib.contextmanager
def sshd(folder, launcher=(), path="/usr/bin:/bin"):
    """Yields the settings of a device behind a private sshd."""
    require("ssh", "ssh-keygen")
    program = "/usr/sbin/sshd" if os.path.exists("/usr/sbin/sshd") else missing("the program sshd")
    for key in ("host", "id"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    port = free_port()
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/id.pub\nPidFile none\n"
        f"StrictModes no\nUsePAM no\nSetEnv HOME={folder} PATH={path} TEST_MARK={os.environ.get('TEST_MARK')}\n"
    )
    with subprocess.Popen([*launcher, program, "-D", "-E", folder / "sshd.log", "-f", folder / "config"]) as server:
        try:
            wait_until(lambda: (folder / "sshd.log").exists() and "listening" in (folder / "sshd.log").read_text())
            options = ["-F", "none", "-o", "IdentitiesOnly=yes", "-o", f"UserKnownHostsFile={folder}/known"]
            yield {"host": "127.0.0.1", "port": port, "identity_file": f"{folder}/id", "options": options}
        finally:
            server.terminate()


def simulators(folder, monkeypatch):
    """Puts the stand-in for `xcrun` on the PATH, with its simulators in this folder."""
    (folder / "xcrun").write_text(f'#!/bin/sh\nexec {sys.executable} -S {HERE}/stand_in_xcrun.py "$@"\n')
    (folder / "xcrun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("SIMULATORS", str(folder))


@contextlib.contextmanager
def board(kind, project, monkeypatch, programs="debian"):
    """Declares a device with the key `board` in COVEY_DEVICES. The test fails if it leaves files on the device."""
    folder = project.folder.parent / kind
    disk = folder / "disk"
    disk.mkdir(parents=True)
    project.board_folder = folder
    with contextlib.ExitStack() as stack:
        settings = {}
        if kind == "command":
            require("qemu-aarch64")
            settings = {"prefix": ["qemu-aarch64"]}
        elif kind == "qemu":
            require("qemu-system-aarch64")
            settings = {"machine": ["qemu-system-aarch64", "-M", "virt", "-cpu", "cortex-a53", "-semihosting"]}
        elif kind == "ssh":
            # As root, the board is kept from seeing the suite, so that a path left untranslated shows.
            hide = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', project.folder]
            can_hide = not subprocess.run([*hide, "true"], capture_output=True).returncode
            settings = stack.enter_context(sshd(folder, hide if can_hide else (), path_of(programs, folder)))
            settings["dir"] = str(disk)
        elif kind == "adb":
            require("adb")
            project.phone = stack.enter_context(Phone(folder, path_of(programs, folder)))
            stack.callback(project.phone.shutdown)
            settings = {"options": ["-H", "127.0.0.1", "-P", str(project.phone.server_address[1])], "dir": str(disk)}
        else:
            simulators(folder, monkeypatch)
        (folder / "devices.toml").write_text(declaration("board", kind=kind, **settings))
        monkeypatch.setenv("COVEY_DEVICES", str(folder / "devices.toml"))
        yield project
        assert not os.listdir(disk)
        assert not [*folder.glob("*/state")]
