"""The server, and the parts that it shares with other runs, when something unforeseen happens."""

import hashlib
import socket

import pytest
from support import wait_until


@pytest.mark.slow
def test_an_upload_that_a_stop_cuts_off_is_told_to_try_again(server):
    digest = hashlib.sha256(bytes(2000)).hexdigest()
    head = f"PUT /api/v1/files/{digest} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.tokens['owner']}\r\n"
    with socket.create_connection(("127.0.0.1", int(server.port))) as connection:
        connection.sendall(head.encode() + b"Content-Length: 2000\r\n\r\n" + bytes(1000))
        wait_until(lambda: [*server.state.glob("users/1/files/partial-*")])
        server.stop()
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 503")
    assert answer.endswith(b"the server is stopping\n")
    assert not [*server.state.glob("users/1/files/*")]
    server.start()
