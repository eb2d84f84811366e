"""The form in which a store keeps its history, which outlasts the runs themselves.

`past_ids` gives each task and case a number. `past_results` has a row for each run and each block of numbers, with
a column of values in each blob. So one id's history is one small row for each run, whatever the runs' size.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence

from msgspec import Struct, msgpack

from covey.model.request import Revision, RunRequest
from covey.model.verdict import Verdict
from covey.store.database import UNDECODABLE, Database

BLOCK_SIZE = 1024
CACHED = 0x80
STORED_VERDICTS: Sequence[Verdict | None] = (
    None,
    *map(Verdict, ("pass", "flaky", "xfail", "skip", "xpass", "new", "near", "fail", "timeout", "error")),
    *map(Verdict, ("blocked", "cancelled", "quarantined")),
)
"""The verdict for each code in a block. A new one goes at the end."""
_MAX_SECONDS = 65_000.0  # of a 16-bit float
_ROWS_PER_QUERY = 500


class PastRun(Struct, omit_defaults=True):
    """What the history keeps of a run itself."""

    number: int
    started: float
    ended: float
    name: str
    suite: str
    folder: str  # on a server, which has the runs of several projects in one store
    revision: Revision


def suite_in_history(request: RunRequest) -> str:
    source = request.source
    if request.is_merged:
        return ""
    return source.label if source.kind == "file" else source.kind


def folder_in_history(request: RunRequest) -> str:
    return request.source.folder() if request.source.is_uploaded else ""


class BlockDetails(Struct, array_like=True):
    """One run's results in one block. Each column and dictionary goes by the offset in the block."""

    verdicts: bytes  # the code of each, plus CACHED
    seconds: bytes  # 16-bit floats
    reasons: dict[int, str]
    metrics: dict[int, dict[str, float]]
    long_seconds: dict[int, float]  # those that do not fit the column

    def seconds_at(self, offset: int) -> float:
        return self.long_seconds.get(offset) or float(struct.unpack_from("<e", self.seconds, 2 * offset)[0])


def pack_details(
    verdicts: bytes, seconds: Sequence[float], reasons: dict[int, str], metrics: dict[int, dict[str, float]]
) -> bytes:
    long = {offset: each for offset, each in enumerate(seconds) if not 0 <= each <= _MAX_SECONDS}
    if long:
        seconds = [0.0 if offset in long else each for offset, each in enumerate(seconds)]
    column = struct.pack(f"<{len(seconds)}e", *seconds)
    return zlib.compress(msgpack.encode(BlockDetails(verdicts, column, reasons, metrics, long)), 1)


def unpack_details(data: bytes) -> BlockDetails:
    return msgpack.decode(zlib.decompress(data), type=BlockDetails)


def pack_counts(passes: Sequence[int], failures: Sequence[int]) -> bytes:
    return zlib.compress(struct.pack(f"<{2 * len(passes)}I", *passes, *failures))


def unpack_counts(data: bytes) -> tuple[bytes, bytes]:
    """Returns the columns of passed and of failed attempts, as little-endian 32-bit numbers."""
    both = zlib.decompress(data)
    return both[: len(both) // 2], both[len(both) // 2 :]


def count_at(column: bytes, offset: int) -> int:
    return int.from_bytes(column[4 * offset : 4 * offset + 4], "little")


def past_runs(database: Database) -> list[PastRun]:
    """Returns the runs in the history, oldest first."""
    rows = database.rows(list[tuple[bytes]], "SELECT facts FROM past_runs ORDER BY run")
    decode = msgpack.Decoder(PastRun).decode
    try:
        return [decode(facts) for (facts,) in rows]
    except UNDECODABLE:
        raise database.damaged() from None


def rows_of_block(database: Database, block: int, with_details: bool) -> Iterator[tuple[int, bytes, bytes]]:
    """Yields the run, the counts and the details of each row, oldest first."""
    details = "details" if with_details else "x''"
    query = f"SELECT run, counts, {details} FROM past_results WHERE block = ? AND run > ? ORDER BY run LIMIT ?"
    after = 0
    while rows := database.rows(list[tuple[int, bytes, bytes]], query, (block, after, _ROWS_PER_QUERY)):
        if rows[-1][0] <= after:
            raise database.damaged()
        after = rows[-1][0]
        yield from rows


def ids_between(database: Database, first: int, end: int) -> dict[int, str]:
    query = "SELECT number, id FROM past_ids WHERE number >= ? AND number < ?"
    return dict(database.rows(list[tuple[int, str]], query, (first, end)))


def block_count(database: Database) -> int:
    return database.rows(list[tuple[int]], "SELECT ifnull(max(number), -1) FROM past_ids")[0][0] // BLOCK_SIZE + 1
