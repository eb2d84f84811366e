"""Stands in for adb's server and a phone behind it: the real adb client talks to this, and commands run on the host."""

import contextlib
import os
import signal
import socketserver
import struct
import subprocess
import threading

ROWS = (
    "S1   device product:p model:Pixel_8 device:d transport_id:1\n"
    "S2   unauthorized usb:1-1 transport_id:2\n"
    "S3   no permissions (user in plugdev group; are your udev rules wrong?) usb:1-2 transport_id:3\n"
)


class Phone(socketserver.ThreadingTCPServer):
    """An adb server with one phone that works, and two that do not."""

    daemon_threads = True

    def __init__(self, folder, path="/usr/bin:/bin"):
        super().__init__(("127.0.0.1", 0), _AdbHandler)
        self.booted = folder / "booted"
        self.pushed = 0  # bytes
        self.reboots = 0
        self.shells = []
        self.drops = 0
        self.serial = "S1"
        self.booted.write_text("1\n")
        (folder / "getprop").write_text(f"#!/bin/sh\ncat {self.booted}\n")
        (folder / "getprop").chmod(0o755)
        self.environment = {"PATH": f"{folder}:{path}", "TEST_MARK": os.environ["TEST_MARK"]}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def unplug(self, further_drops=0):
        """Cuts the open shells, and then so many of the next ones."""
        connections = self.shells.copy()
        self.drops = further_drops
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(2)


class _AdbHandler(socketserver.StreamRequestHandler):
    """Answers one connection from the adb client."""

    disable_nagle_algorithm = True

    def handle(self):
        while size := self.rfile.read(4):
            request = os.fsdecode(self.rfile.read(int(size, 16)))
            serial = self.server.serial
            rows = ROWS.replace("S1", serial)
            answers = {"host:version": "0029", "host:devices-l": rows, f"host-serial:{serial}:features": "shell_v2"}
            if request in answers:
                return self.wfile.write(b"OKAY%04x%s" % (len(answers[request]), answers[request].encode()))
            if request.startswith("host") and not request.endswith(f":{serial}"):
                return self.wfile.write(b"FAIL0010device not found")
            self.wfile.write(b"OKAY" + bytes(8 * request.startswith("host:tport")))
            if request.startswith("shell"):
                return self.shell(request.partition(":")[2])
            if request == "sync:":
                return self.sync()
            if request == "reboot:":
                self.server.reboots += 1
                return self.server.booted.write_text("1\n")
        return None

    def shell(self, command):
        if self.server.drops:
            self.server.drops -= 1
            return
        self.server.shells.append(self.connection)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        lock = threading.Lock()

        def send(kind, data):
            with lock, contextlib.suppress(OSError):
                self.wfile.write(struct.pack("<BI", kind, len(data)) + data)

        def pump(kind, pipe):
            while data := pipe.read1(4000):
                send(kind, data)

        def listen():
            with contextlib.suppress(OSError, ValueError):
                while len(head := self.rfile.read(5)) == 5:
                    self.rfile.read(struct.unpack("<BI", head)[1])
                    if head[0] == 4:
                        process.stdin.close()
            process.send_signal(signal.SIGHUP)  # as adbd does, to its direct child alone
            process.stdin.close()

        with subprocess.Popen(["sh", "-c", command], env=self.server.environment, cwd="/", **pipes) as process:
            errors = threading.Thread(target=pump, args=(2, process.stderr))
            errors.start()
            threading.Thread(target=listen, daemon=True).start()
            pump(1, process.stdout)
            errors.join()
            status = process.wait()
            send(3, bytes([status if status >= 0 else 128 - status]))
        with contextlib.suppress(OSError):
            self.connection.shutdown(2)

    def sync(self):
        while len(head := self.rfile.read(8)) == 8 and head[:4] != b"QUIT":
            word, number = struct.unpack("<4sI", head)
            data = b"" if word == b"DONE" else self.rfile.read(number)
            if word == b"STAT":
                facts = (os.stat(data).st_mode, os.stat(data).st_size, 0) if os.path.exists(data) else (0, 0, 0)
                self.wfile.write(b"STAT" + struct.pack("<III", *facts))
            elif word == b"SEND":
                path = data.rpartition(b",")[0]
                content = b""
            elif word == b"DATA":
                content += data
            elif word == b"DONE":
                with open(path, "wb") as file:
                    self.server.pushed += file.write(content)
                self.wfile.write(b"OKAY" + bytes(4))
            elif word == b"RECV":
                with open(data, "rb") as file:
                    while chunk := file.read(60_000):
                        self.wfile.write(b"DATA" + struct.pack("<I", len(chunk)) + chunk)
                self.wfile.write(b"DONE" + bytes(4))
