"""Properties of the tracker, for any cutting of its input."""

import asyncio
import itertools
import json
import socket
import struct

from hypothesis import given, settings, strategies as st

from covey.tvm import wire
from covey.tvm.tracker import TvmTracker

cuts = st.lists(st.integers(0, 200), max_size=6)


def pieces(data, places):
    ends = sorted({*places, 0, len(data)})
    return [data[start:end] for start, end in itertools.pairwise(ends) if data[start:end]]


def answers(chunks):
    """Returns a tracker's answers to a connection that sends these and leaves, which it must then have forgotten."""

    async def talk():
        tracker = TvmTracker(lambda _: None)
        ours, theirs = socket.socketpair()
        with ours:
            connection = wire.TvmConnection(*await asyncio.open_connection(sock=theirs))
            connection.address = ("peer", 1)
            serving = asyncio.create_task(tracker.serve(connection))
            for chunk in (struct.pack("<i", wire.TRACKER_MAGIC), *chunks):
                ours.sendall(chunk)
                for _ in range(3):
                    await asyncio.sleep(0)
            ours.shutdown(socket.SHUT_WR)
            await serving
            connection.writer.close()
            assert not any(tracker._offers.summary().values())
            return ours.recv(1 << 20)[4:]

    data = asyncio.run(talk())
    found = []
    while data:
        end = 4 + struct.unpack("<i", data[:4])[0]
        found.append(json.loads(data[4:end]))
        data = data[end:]
    return found


def framed(request):
    text = json.dumps(request).encode()
    return struct.pack("<i", len(text)) + text


requests = st.lists(
    st.sampled_from([[1], [7]]) | st.builds(lambda key: [3, "k", [1, key]], st.text(max_size=4)), max_size=6
)


@given(requests, cuts, st.integers(0, 3))
def test_the_tracker_answers_each_whole_request_however_it_is_cut(requests, places, lost):
    expected = []
    offered = []
    stream = b"".join(map(framed, requests))
    for request in requests[: len(requests) - bool(lost)]:
        offered += request[2][1:] if request[0] == 3 else []
        expected.append([*offered] if request == [7] else 0)
    assert answers(pieces(stream[: len(stream) - lost], places)) == expected


leaves = st.none() | st.booleans() | st.integers(-1, 8) | st.floats() | st.text("k", max_size=2)
anything = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"key": inner, "addr": inner})
)
nonsense = st.binary(max_size=12) | st.builds(
    lambda code, rest: framed([code, *rest]), st.integers(0, 8), st.lists(anything, max_size=3)
)


@settings(max_examples=200)
@given(st.lists(nonsense, max_size=3))
def test_nonsense_ends_no_more_than_its_own_connection(chunks):
    assert answers([framed([1]), *chunks])[0] == 0
