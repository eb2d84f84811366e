"""Starts an agent: a process of its own, so that it ends its tasks even if its carrier is killed or stopped."""

import signal
import socket
import subprocess
from collections.abc import Mapping

from msgspec import json

from covey.runner.process_limit import starting
from covey.runner.python import python_command
from covey.worker.host import Offer

_START = """from covey.runner.keeper_line import prefork
prefork()
from covey.worker.agent import serve
serve(int(sys.argv[1]), sys.argv[2])"""


def launch_agent(offer: Offer, environment: Mapping[bytes, bytes]) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Its tasks get this environment. It ends, after them, when the socket is shut. Raises RunError."""
    ours, theirs = socket.socketpair()
    with theirs, starting("an agent"):
        process = subprocess.Popen(
            python_command(_START, str(theirs.fileno()), json.encode(offer).decode()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours, process


def wake_agent(process: subprocess.Popen[bytes]) -> None:
    """Continues an agent that somebody has stopped. Its tasks would otherwise outlast its lease, and the run."""
    process.send_signal(signal.SIGCONT)
