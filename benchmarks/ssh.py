"""covey's cost over ssh. The two hosts are this machine, through a private sshd, so they share its cores."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

from measure import COVEY, TRUE, in_turns, main, measure, print_ratios, xargs

ROUNDS = int(os.environ.get("ROUNDS", 5))


@contextlib.contextmanager
def hosts(folder):
    """Yields the command by which any name leads to the sshd, and that with a shared connection."""
    for key in ("host", "id"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"HostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/id\nUserKnownHostsFile {folder}/known\n"
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/id.pub\nPidFile none\n"
        f"StrictModes no\nUsePAM no\nSetEnv HOME={folder}\n"
    )
    os.environ["COVEY_SSH"] = f"ssh -F {folder}/config"
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config"]) as server:
        try:
            time.sleep(0.5)
            yield os.environ["COVEY_SSH"]
        finally:
            server.terminate()


def covey_run(folder, tasks, *options):
    """Returns a function that has run once, so that the hosts have covey."""
    command = [COVEY, "run", "-q", "-j1", *options, "-a", f"n=1..{tasks}", "--", TRUE, "{n}"]
    measure(command, folder)
    return lambda: measure(command, folder)


def many(folder):
    print(f"20,000 × {TRUE} on two hosts of one slot")
    with hosts(folder):
        contenders = {
            "xargs": xargs(folder, 20_000, 2),
            "covey": covey_run(folder, 20_000, "--on", "ssh:a,b"),
            "covey, shipped": covey_run(folder, 20_000, "--on", "ssh:a,b", "--ship"),
        }
        print_ratios(in_turns(contenders, ROUNDS), "xargs")


def parallel(folder):
    if not shutil.which("parallel"):
        print("GNU parallel is not installed")
        return
    print(f"1,000 × {TRUE} on two hosts of one slot")
    (folder / "numbers").write_text("".join(f"{n}\n" for n in range(1000)))
    with hosts(folder) as ssh:
        shared = f"{ssh} -oControlPath={folder}/%n.socket"
        masters = [subprocess.Popen([*shared.split(), "-MN", host]) for host in "ab"]
        try:
            time.sleep(1)
            command = ["parallel", "--will-cite", "-S", f"1/{shared} a,1/{shared} b", TRUE]
            contenders = {
                "parallel": lambda: measure(command, folder, "numbers"),
                "covey": covey_run(folder, 1000, "--on", "ssh:a,b"),
            }
            print_ratios(in_turns(contenders, min(3, ROUNDS)), "parallel")
        finally:
            for master in masters:
                master.terminate()


def one(folder):
    print("one task on a host that has covey")
    with hosts(folder) as ssh:
        contenders = {
            "ssh": lambda: measure([*ssh.split(), "a", "true"], folder),
            "covey": covey_run(folder, 1, "--on", "ssh:a"),
        }
        print_ratios(in_turns(contenders, 4 * ROUNDS), "ssh")


if __name__ == "__main__":
    main(many, parallel, one)
