"""A ProxyCommand for ssh that delays all data. Its arguments are the host, the port and the milliseconds."""

import contextlib
import os
import queue
import socket
import sys
import threading
import time


def carry(read, write):
    pending = queue.SimpleQueue()

    def receive():
        with contextlib.suppress(OSError):
            while data := read(1 << 16):
                pending.put((time.monotonic() + int(sys.argv[3]) / 1000, data))
        pending.put((0, b""))

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.suppress(OSError):
        for due, data in iter(pending.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            write(data)
    os._exit(0)


link = socket.create_connection((sys.argv[1], int(sys.argv[2])))
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
threading.Thread(target=carry, args=(lambda size: os.read(0, size), link.sendall)).start()
carry(link.recv, open(1, "wb", buffering=0).write)  # noqa: SIM115
