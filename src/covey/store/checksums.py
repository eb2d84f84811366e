"""A checksum within a row, since SQLite does not notice damage to the values that it holds.

It is one more key of a MessagePack map in the row. A reader that does not know the key passes over it, so it needs no
new format of the store, and a row without it is taken on trust.
"""

import zlib

_LONG_MAP = b"\xde"
_KEY = b"\xa3crc\xce"
"""The key `crc`, and the mark of a 32-bit number."""
_FIRST_ENTRY = 3 + len(_KEY) + 4


def with_checksum(encoded: bytes, rest_of_row: bytes = b"") -> bytes:
    """Adds the checksum of a map and of the rest of its row to the map. Any other value is returned as it is."""
    if encoded[0] & 0xF0 == 0x80:
        count = encoded[0] & 0x0F
        entries = encoded[1:]
    elif encoded.startswith(_LONG_MAP):
        count = int.from_bytes(encoded[1:3])
        entries = encoded[3:]
    else:
        return encoded
    checksum = zlib.crc32(entries, zlib.crc32(rest_of_row))
    return b"".join((_LONG_MAP, (count + 1).to_bytes(2), _KEY, checksum.to_bytes(4), entries))


def without_checksum(stored: bytes, rest_of_row: bytes = b"") -> bytes:
    """Returns the map as it was given. Raises ValueError if the checksum does not hold."""
    if not stored.startswith(_KEY, 3) or not stored.startswith(_LONG_MAP):
        return stored
    entries = stored[_FIRST_ENTRY:]
    if zlib.crc32(entries, zlib.crc32(rest_of_row)).to_bytes(4) != stored[_FIRST_ENTRY - 4 : _FIRST_ENTRY]:
        raise ValueError("the checksum does not hold")
    return _LONG_MAP + (int.from_bytes(stored[1:3]) - 1).to_bytes(2) + entries


def rest_of_result(id: str, verdict: str, reason: str, attempts: bytes) -> bytes:
    """A result's checksum is in its task, and covers these too. Its position is left out, since a resume moves it."""
    return f"{id}\0{verdict}\0{reason}\0".encode() + attempts
