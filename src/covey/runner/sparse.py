"""Writes a file so that its long runs of zeros take no room, as in the disk image that it may be a copy of."""

import os
from typing import IO

_BLOCK = 1 << 16
_ZEROS = bytes(_BLOCK)


def write_sparsely(file: IO[bytes], data: bytes) -> None:
    """Appends the data. The file is as long as it should be when this returns."""
    view = memoryview(data)
    ends_in_hole = False
    for start in range(0, len(data), _BLOCK):
        ends_in_hole = data.startswith(_ZEROS, start)
        if ends_in_hole:
            file.seek(_BLOCK, os.SEEK_CUR)
        else:
            file.write(view[start : start + _BLOCK])
    if ends_in_hole:
        file.truncate()


def copy_sparsely(source: IO[bytes], target: IO[bytes]) -> None:
    while chunk := source.read(16 * _BLOCK):
        write_sparsely(target, chunk)
