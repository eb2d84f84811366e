"""All that expanding a suite reads of the world. A server's copy of a suite gets the client's answers instead."""

import os

from covey.model.text import to_bytes, to_text
from covey.suite.files import ErrorFactory, read_list
from covey.system.walk import OnError


class NotRecorded(Exception):
    """The answer would need a source that this selection had no reason to read."""


class SourceReader:
    def glob(self, root: str, pattern: str, on_error: OnError) -> list[str]:
        from covey.system.walk import glob

        return [*map(to_text, glob(to_bytes(pattern), to_bytes(root), on_error=on_error).paths)]

    def lines(self, root: str, path: str, label: str, complain: ErrorFactory) -> list[str] | None:
        """None if there is no such file."""
        return read_list(os.path.join(root, path), label, complain)

    def output(self, root: str, argv: list[bytes], complain: ErrorFactory) -> list[str]:
        from covey.suite.source_command import output_lines

        return output_lines(argv, to_bytes(root), complain)
