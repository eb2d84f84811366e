"""The framing of messages."""

import itertools

from hypothesis import given, strategies as st
from msgspec import msgpack

from covey.protocol.slot import TasksReturned
from covey.system.ipc import FrameDecoder, frame

cuts = st.lists(st.integers(0, 200), max_size=6)


def pieces(data, places):
    ends = sorted({*places, 0, len(data)})
    return [data[start:end] for start, end in itertools.pairwise(ends) if data[start:end]]


@given(st.lists(st.builds(TasksReturned, st.integers(0, 999), st.lists(st.text())), max_size=4), cuts)
def test_a_slots_messages_survive_any_cutting(messages, places):
    frames = FrameDecoder(msgpack.Decoder(TasksReturned))
    stream = b"".join(map(frame, messages))
    assert [message for piece in pieces(stream, places) for message in frames.feed(piece)] == messages
