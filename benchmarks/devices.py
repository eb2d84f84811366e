"""An ssh device beside plain ssh, and covey's TVM tracker beside TVM's own."""

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from measure import COVEY, Usage, in_turns, main, measure, print_ratios

import covey

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.boards import declaration, free_port, sshd


def ssh(folder):
    print("200 × true, one after another, behind an sshd on loopback")
    with sshd(folder) as board:
        task = 'axes.n.range = [1, 200]\ntasks.t = { run = ["true", "{n}"], device = "board" }\n'
        (folder / "covey.toml").write_text(task + declaration("board", kind="ssh", **board))
        (folder / "200.txt").write_text("true\n" * 200)
        plain = ["xargs", "-n1", "ssh", "-p", str(board["port"]), "-i", board["identity_file"], *board["options"]]
        contenders = {
            "ssh": lambda: measure([*plain, board["host"]], folder, "200.txt"),
            "covey": lambda: measure([COVEY, "run"], folder),
        }
        print_ratios(in_turns(contenders, 2), "ssh")
    assert covey.open_run(state=folder / ".covey").counts == {"pass": 200}


@contextlib.contextmanager
def running(*command):
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        for each in [*psutil.Process(process.pid).children(True), process]:
            each.kill()
        process.wait()


def tracker(_folder):
    from tvm import rpc

    print("a stock client requests a stock server, connects and lets go; the median of 50")

    def cycle(port):
        session, seconds = rpc.connect_tracker("127.0.0.1", port), []
        for _ in range(51):
            started = time.perf_counter()
            session.request("k")
            seconds.append(time.perf_counter() - started)
        return Usage(statistics.median(seconds[1:]))

    def stock(program, port):
        return (
            sys.executable,
            "-m",
            f"tvm.exec.{program}",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--port-end",
            port + 1,
        )

    ports = {"TVM's tracker": free_port(), "covey": free_port()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(*stock("rpc_tracker", ports["TVM's tracker"])))
        stack.enter_context(running(COVEY, "tvm", "tracker", "--port", ports["covey"]))
        for port in ports.values():
            stack.enter_context(
                running(*stock("rpc_server", free_port()), "--tracker", f"127.0.0.1:{port}", "--key", "k")
            )
        print_ratios(
            in_turns({name: lambda port=port: cycle(port) for name, port in ports.items()}, 3), "TVM's tracker"
        )


if __name__ == "__main__":
    main(ssh, tracker)
