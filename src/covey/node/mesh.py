"""ZeroMQ, which only this file uses, since it is an optional dependency.

All sockets use CurveZMQ with one key pair, made from the gang's secret. A handshake takes the public key, and does not
show it.
"""

import threading

import zmq
from zmq.utils import garbage, z85  # noqa: F401 (its exit handler must be older than a Node's, to run after it)

from covey.model.errors import RunError

_MIN_ZERO_COPY = 1 << 16
_RECEIVE_TIMEOUT_MS = 50
_MORE = int(zmq.SNDMORE)


class MemberSockets:
    """The sockets of one member: one on which all comes in, and one to each other member."""

    def __init__(self, secret: bytes, address: str, linger: float) -> None:
        self._context = zmq.Context()
        self._linger = round(linger * 1000)
        self._secret_key = z85.encode(secret)
        self._public_key = zmq.curve_public(self._secret_key)
        self._lock = threading.Lock()
        self._outgoing: dict[int, tuple[str, zmq.Socket[bytes]]] = {}
        self._is_closed = False
        self._incoming: zmq.Socket[bytes] = self._context.socket(zmq.PULL)
        self._incoming.curve_secretkey = self._secret_key
        self._incoming.curve_server = True
        self._incoming.rcvtimeo = _RECEIVE_TIMEOUT_MS
        self._incoming.linger = 0
        try:
            self._incoming.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise RunError(f"cannot listen on {address}: {error}; a member makes one Node") from None
        self.endpoint = self._incoming.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, rank: int, endpoint: str, header: bytes, payload: bytes) -> None:
        """Queues a message, and never waits."""
        with self._lock:
            if self._is_closed:
                return
            known = self._outgoing.get(rank)
            socket = known[1] if known and known[0] == endpoint else self._connect(rank, endpoint)
            socket.send(header, _MORE)
            socket.send(payload, flags=0, copy=len(payload) < _MIN_ZERO_COPY)

    def receive(self) -> tuple[bytes, bytes] | None:
        """Returns the next header and payload, or None if nothing comes soon."""
        try:
            return self._incoming.recv(), self._incoming.recv()
        except zmq.Again:
            return None

    def close(self, awaited: set[int]) -> None:
        """Closes the sockets, after waiting for what is on its way to the `awaited` ranks."""
        with self._lock:
            self._is_closed = True
            for rank, (_, socket) in self._outgoing.items():
                socket.close(self._linger if rank in awaited else 0)
        self._incoming.close()
        self._context.term()

    def _connect(self, rank: int, endpoint: str) -> zmq.Socket[bytes]:
        if known := self._outgoing.get(rank):
            known[1].close(linger=0)
        socket: zmq.Socket[bytes] = self._context.socket(zmq.PUSH)
        socket.curve_secretkey = self._secret_key
        socket.curve_publickey = self._public_key
        socket.curve_serverkey = self._public_key
        socket.sndhwm = 0
        socket.reconnect_ivl = 20
        socket.connect(endpoint)
        self._outgoing[rank] = endpoint, socket
        return socket
