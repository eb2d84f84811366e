"""Helper processes."""

import socket

from covey.system.helpers import start_helper


def test_a_helpers_end_of_the_socket_blocks_whatever_the_callers_default_timeout():
    socket.setdefaulttimeout(30)
    try:
        connection, process = start_helper("import os; sys.exit(not os.get_blocking(int(sys.argv[1])))")
    finally:
        socket.setdefaulttimeout(None)
    with connection:
        assert process.wait() == 0
