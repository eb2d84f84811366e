"""Captures one output stream of a task in bounded memory."""

import io
import time
from typing import IO

from covey.model.attempt import Contents, StoredOutput, add_content
from covey.model.text import size

KEPT_AT_EACH_END = 1 << 20
MAX_JUDGED = 4 << 30


class OutputCapture:
    """The head and the tail of a stream. A stream that is judged also goes whole to a nameless file."""

    __slots__ = ("_data", "_spool", "_spool_folder", "problem", "size", "written_at")

    def __init__(self, spool_folder: bytes | None = None) -> None:
        self.size = 0
        self.written_at = 0.0
        self.problem = ""
        """Why the whole stream cannot be judged."""
        self._data = bytearray()
        self._spool_folder = spool_folder
        self._spool: IO[bytes] | None = None

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self.written_at = time.monotonic()
        self._data += chunk
        if self.size > 2 * KEPT_AT_EACH_END:
            if self._spool_folder is not None and not self.problem:
                self._add_to_spool(chunk, self._spool_folder)
            if len(self._data) > 4 * KEPT_AT_EACH_END:
                del self._data[KEPT_AT_EACH_END:-KEPT_AT_EACH_END]

    def _add_to_spool(self, chunk: bytes, folder: bytes) -> None:
        import tempfile

        try:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (see `close`)
                chunk = bytes(self._data)
            self._spool.write(chunk)
            self._spool.flush()
        except OSError as error:
            self.problem = f"cannot hold {size(self.size)} of output for judging: {error.strerror}"
        if self.size > MAX_JUDGED:
            self.problem = f"more than {size(MAX_JUDGED)} of output, which is the limit for judging"

    def tail(self, most: int) -> bytes:
        return bytes(self._data[-most:])

    def drop_tail(self, count: int) -> None:
        self.size -= count
        del self._data[len(self._data) - count :]
        if self._spool:
            self._spool.truncate(self.size)

    def whole(self) -> IO[bytes]:
        return self._spool or io.BytesIO(self._data)

    def store(self, contents: Contents) -> StoredOutput | None:
        """Adds the head and the tail to `contents`, and returns the reference to them."""
        if not self.size:
            return None
        return StoredOutput(add_content(contents, self.kept()), self.size, self.size > 2 * KEPT_AT_EACH_END)

    def kept(self) -> bytes:
        """Returns the whole stream, or its head and its tail with a mark between them."""
        left_out = self.size - 2 * KEPT_AT_EACH_END
        data = bytes(self._data)
        if left_out <= 0:
            return data
        return data[:KEPT_AT_EACH_END] + f"\n[covey: {left_out:,} bytes cut here]\n".encode() + data[-KEPT_AT_EACH_END:]

    def close(self) -> None:
        if self._spool:
            try:
                self._spool.close()
            except OSError:  # what a full disk left in the buffer; `problem` has said so
                return
