"""A run's journal, which is a file of its events in the format of server-sent events.

An entry's id is the file offset at which it ends, so a client that reconnects can continue from its last id.
"""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, get_args

from msgspec import Raw, Struct, json, msgpack

from covey.model.events import Event, TaskEnded
from covey.model.result import Result, ResultOrigin, TaskRecord, record_of
from covey.model.verdict import Verdict
from covey.system.ipc import pack

BOUNDARY = b"\n\n"
END = b"event: end\ndata: {}" + BOUNDARY
HEARTBEAT = b": alive" + BOUNDARY
READ_SIZE = 1 << 18
_KINDS = {kind.__name__: TaskRecord if kind is TaskEnded else kind for kind in get_args(Event)}
_DECODERS: dict[str, Any] = {name: msgpack.Decoder(kind).decode for name, kind in _KINDS.items()}


class JournalEntry(Struct):
    """The JSON in one entry of the journal."""

    tasks: int
    counts: dict[Verdict, int]
    events: bytes  # packed, for covey's own client


def encode_entry(offset: int, tasks: int, counts: dict[Verdict, int], events: Sequence[Event]) -> bytes:
    """Returns the bytes of an entry that is to be written at this offset."""
    pairs = [(type(each).__name__, record_of(each.result) if type(each) is TaskEnded else each) for each in events]
    template = b"id: %015d\ndata: %s" + BOUNDARY
    data = json.encode(JournalEntry(tasks, counts, pack(pairs)))
    return template % (offset + len(template % (0, b"")) + len(data), data)


def events_in(data: str, origin: ResultOrigin) -> Iterator[Event]:
    """Yields the events in an entry's data, except those of kinds that a later release has added."""
    progress = json.decode(data, type=JournalEntry)
    for kind, raw in msgpack.decode(zlib.decompress(progress.events), type=list[tuple[str, Raw]]):
        if decode := _DECODERS.get(kind):
            event = decode(raw)
            yield TaskEnded(Result(event, origin)) if type(event) is TaskRecord else event


def whole_length(file: IO[bytes]) -> int:
    """Returns the length of the journal without any part of an entry that a crash has left."""
    end = os.fstat(file.fileno()).st_size
    while end > 1:
        start = max(0, end - READ_SIZE)
        found = os.pread(file.fileno(), end - start, start).rfind(BOUNDARY)
        if found >= 0:
            return start + found + len(BOUNDARY)
        end = start + 1
    return 0


def read_entries(file: IO[bytes], offset: int) -> bytes:
    """Returns some whole entries from this offset on, or nothing if there are none yet."""
    size = READ_SIZE
    while True:
        data = os.pread(file.fileno(), size, offset)
        entries, boundary, _ = data.rpartition(BOUNDARY)
        if boundary or len(data) < size:
            return entries + boundary
        size *= 2
