"""The sockets of one member: one on which all comes in, and one to each other member.

All use CurveZMQ with one key pair, made from the gang's secret. A handshake takes the public key, and does not show it.
"""

import struct
import threading
from typing import Any

import zmq
from zmq.utils import garbage, z85  # noqa: F401 (its exit handler must be older than a Node's, to run after it)

from covey.model.errors import RunError

HELLO, TABLE, NOTE, REQUEST, REPLY, FAULT = range(6)
ANYONE = 0
HEAD = struct.Struct("<BIQQQ")
"""Kind, the sender's rank and life, the life that it is meant for, and a request's number. The topic follows."""

_COPIED_BELOW = 1 << 16
_TICK_MS = 50
_MORE = int(zmq.SNDMORE)


class Mesh:
    def __init__(self, secret: bytes, address: str, linger: float) -> None:
        self._context = zmq.Context()
        self._linger = round(linger * 1000)
        self._secret_key = z85.encode(secret)
        self._public_key = zmq.curve_public(self._secret_key)
        self._lock = threading.Lock()
        self._outlets: dict[int, tuple[str, zmq.Socket[bytes]]] = {}
        self._is_closed = False
        self.inlet: zmq.Socket[bytes] = self._context.socket(zmq.PULL)
        self.inlet.curve_secretkey = self._secret_key
        self.inlet.curve_server = True
        self.inlet.rcvtimeo = _TICK_MS
        self.inlet.linger = 0
        try:
            self.inlet.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise RunError(f"cannot listen on {address}: {error}; a member makes one Node") from None
        self.endpoint = self.inlet.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, rank: int, endpoint: str, head: bytes, payload: Any) -> None:
        """Never waits. A buffer that could change is copied."""
        copies = type(payload) is not bytes or len(payload) < _COPIED_BELOW
        with self._lock:
            if self._is_closed:
                return
            known = self._outlets.get(rank)
            outlet = known[1] if known and known[0] == endpoint else self._connect(rank, endpoint)
            outlet.send(head, _MORE)
            outlet.send(payload, copy=copies)

    def close(self, awaited: set[int]) -> None:
        """Waits for what is on its way to the `awaited` ranks."""
        with self._lock:
            self._is_closed = True
            for rank, (_, outlet) in self._outlets.items():
                outlet.close(self._linger if rank in awaited else 0)
        self.inlet.close()
        self._context.term()

    def _connect(self, rank: int, endpoint: str) -> zmq.Socket[bytes]:
        if known := self._outlets.get(rank):
            known[1].close(0)
        outlet: zmq.Socket[bytes] = self._context.socket(zmq.PUSH)
        outlet.curve_secretkey = self._secret_key
        outlet.curve_publickey = self._public_key
        outlet.curve_serverkey = self._public_key
        outlet.sndhwm = 0
        outlet.reconnect_ivl = 20
        outlet.connect(endpoint)
        self._outlets[rank] = endpoint, outlet
        return outlet
